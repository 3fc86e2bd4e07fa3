"""Reads the data in its own order before training, to count what is usable and to show examples."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from outsize.train.data.documents import Document, InvalidRecord, TextDocument, estimate_bytes
from outsize.train.data.encoding import DocumentEncoder, Example
from outsize.train.data.files import FileSource
from outsize.train.data.source import DataSource
from outsize.train.data.tally import DataWarnings, Tally
from outsize.utils.units import MiB

# A job must start soon whatever the size of its data. So only the first part is tokenized, and
# only local files are read further.
_MAX_TOKENIZED_BYTES = 4 * MiB
_MAX_READ_BYTES = 256 * MiB
_MIN_RECORD_BYTES = 64


@dataclass
class Survey:
    """What a first reading of the data found."""

    total: Tally
    files: list[Tally] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    """The first examples, as many as were asked for."""
    is_complete: bool = True
    """Whether every record was read and checked in full. If not, the counts may be too low."""

    def require_usable(self) -> None:
        """Raise `InputError` if too much of any file is unusable, or of all of them together."""
        for tally in (*self.files, self.total):
            tally.require_usable()
        if not self.total.num_kept and self.is_complete:
            raise self.total.nothing_to_train_on()


def survey_data(
    source: DataSource,
    name: str,
    encoder: DocumentEncoder,
    warnings: DataWarnings,
    num_examples: int,
) -> Survey:
    """Count the records of the data that the user calls `name`, and keep its first examples."""
    survey = Survey(Tally(name))
    max_read_bytes = _MAX_READ_BYTES if isinstance(source, FileSource) else _MAX_TOKENIZED_BYTES
    read_bytes = 0
    tokenized_bytes = 0
    for file_name, documents in _files_of(source, name):
        survey.files.append(Tally(file_name))
        for document in documents:
            if read_bytes > max_read_bytes:
                survey.is_complete = False
                return survey
            num_bytes = max(_MIN_RECORD_BYTES, estimate_bytes(document))
            read_bytes += num_bytes

            needs_example = len(survey.examples) < num_examples
            result: Example | InvalidRecord | None = encoder.check(document)
            if not result and (needs_example or not isinstance(document, TextDocument)):
                if needs_example or tokenized_bytes < _MAX_TOKENIZED_BYTES:
                    tokenized_bytes += num_bytes
                    result = encoder.encode(document)
                else:
                    survey.is_complete = False
            if needs_example and isinstance(result, Example) and len(result.tokens):
                survey.examples.append(result)
            survey.total.add(document, result)
            survey.files[-1].add(document, result)
            warnings.report(document, result)
    return survey


def _files_of(source: DataSource, name: str) -> Iterator[tuple[str, Iterator[Document]]]:
    """Yield the name and the documents of each file. Data that is not files counts as one."""
    if isinstance(source, FileSource):
        for file in source.files:
            yield str(file.path), file.documents()
    else:
        bundles = chain.from_iterable(map(source.bundles, range(source.num_parts)))
        yield name, chain.from_iterable(bundles)
