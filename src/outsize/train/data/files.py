"""A source of training data from one file, or from a folder of text, JSON, CSV and Parquet."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from pathlib import Path

from outsize.errors import InputError
from outsize.train.data.documents import MAX_RECORD_BYTES, Document, estimate_bytes
from outsize.train.data.fingerprint import fingerprint
from outsize.train.data.folders import DataFile, find_files
from outsize.train.data.parquet import ParquetFile, RowGroups
from outsize.train.data.shapes import DataRules
from outsize.train.data.source import Bundle, bundle_bytes, count_sweeps, group_into_bundles
from outsize.train.data.text import TextFile
from outsize.utils.integers import ceil_div
from outsize.utils.reporter import Reporter
from outsize.utils.text_files import describe_encoding, is_unicode
from outsize.utils.units import MiB

_MAX_SCANNED_BYTES = 128 * MiB  # This much is read in a fraction of a second.
_BUFFER_BYTES = MiB
_MAX_JOINED_BYTES = 16 * MiB
_JOINED_BYTES_PER_SWEEP = 2 * MiB  # A window that shuffles rows holds about twice this.


class FileSource:
    """A `DataSource` of a file or a folder. It skips a folder's unusable files, and warns."""

    def __init__(self, path: Path, rules: DataRules, seq_len: int, reporter: Reporter) -> None:
        found = find_files(path, rules, seq_len)
        if not found.used:
            if found.skipped:
                raise InputError(
                    f"{path} has no file to train on. Skipped: {found.list_skipped()}."
                )
            raise InputError(f"{path} is empty.")
        if found.skipped:
            reporter.warn(f"Skipped in {path}: {found.list_skipped()}.")
        self.files = found.used
        for file in self.files:
            if isinstance(file, TextFile) and not is_unicode(file.encoding):
                reporter.warn(describe_encoding(str(file.path), file.encoding))

        self._readers = _make_readers(self.files, rules, seq_len)
        self._first_parts = [0, *accumulate(reader.num_parts for reader in self._readers)]
        self.num_parts = self._first_parts[-1]
        self.num_bundles = sum(reader.num_bundles for reader in self._readers)
        self.held_bytes = _held_bytes(self.files)

    def bundles(self, part: int) -> Iterator[Bundle]:
        """Yield the bundles of one part."""
        index = bisect_right(self._first_parts, part) - 1
        return self._readers[index].bundles(part - self._first_parts[index])

    def identity(self) -> str:
        """Return a fingerprint of the files' content."""
        return fingerprint([file.path for file in self.files])


class _SeekableFiles:
    """Files that are laid end to end and cut into equal ranges of bytes. A range is one bundle."""

    def __init__(self, files: Sequence[TextFile], seq_len: int) -> None:
        self._files = files
        self._file_starts = [0, *accumulate(file.num_bytes for file in files)]
        self._total_bytes = self._file_starts[-1]
        self.num_parts = ceil_div(self._total_bytes, bundle_bytes(seq_len))
        self.num_bundles = self.num_parts

    def bundles(self, part: int) -> Iterator[Bundle]:
        start = self._total_bytes * part // self.num_parts
        stop = self._total_bytes * (part + 1) // self.num_parts
        yield self._documents_between(start, stop)

    def _documents_between(self, start: int, stop: int) -> Iterator[Document]:
        first_file = bisect_right(self._file_starts, start) - 1
        last_file = bisect_right(self._file_starts, stop - 1) - 1
        for index in range(first_file, last_file + 1):
            file_start = self._file_starts[index]
            yield from self._files[index].documents_between(start - file_start, stop - file_start)


class _SequentialFile:
    """A file that can be read only from its start. Each part is a sweep over all of it."""

    def __init__(self, file: TextFile, seq_len: int) -> None:
        self._file = file
        self._seq_len = seq_len
        self.num_parts = count_sweeps(file.unpacked_bytes)
        self.num_bundles = 1 + file.unpacked_bytes // bundle_bytes(seq_len)

    def bundles(self, part: int) -> Iterator[Bundle]:
        documents = self._file.documents()
        return group_into_bundles(documents, self._seq_len, sweep=part, num_sweeps=self.num_parts)


class _JoinedRecords:
    """Files of records that are read as one stream. Each part is a sweep over all of it.

    The bundles then depend on the examples alone, and not on their shape or the files' format.
    """

    def __init__(self, files: Sequence[DataFile], seq_len: int) -> None:
        self._files = files
        self._seq_len = seq_len
        text_bytes = sum(map(estimate_bytes, self._documents()))
        self.num_parts = 1 + text_bytes // _JOINED_BYTES_PER_SWEEP
        self.num_bundles = 1 + text_bytes // bundle_bytes(seq_len)

    def bundles(self, part: int) -> Iterator[Bundle]:
        documents = self._documents()
        return group_into_bundles(documents, self._seq_len, sweep=part, num_sweeps=self.num_parts)

    def _documents(self) -> Iterator[Document]:
        return chain.from_iterable(file.documents() for file in self._files)


_Reader = _SeekableFiles | _SequentialFile | _JoinedRecords | RowGroups


def _make_readers(files: Sequence[DataFile], rules: DataRules, seq_len: int) -> list[_Reader]:
    """Return what reads the files. Records are joined if reading them several times is cheap."""
    readers: list[_Reader] = []
    record_files = [file for file in files if file.has_records]
    record_bytes = sum(file.unpacked_bytes for file in record_files)
    if rules.version > 1 and record_files and record_bytes <= _MAX_JOINED_BYTES:
        readers.append(_JoinedRecords(record_files, seq_len))
        files = [file for file in files if not file.has_records]
    text_files = [file for file in files if isinstance(file, TextFile)]
    readers.append(_SeekableFiles([file for file in text_files if file.can_seek], seq_len))
    readers += [_SequentialFile(file, seq_len) for file in text_files if not file.can_seek]
    return readers + _row_groups(files)


def _row_groups(files: Sequence[DataFile]) -> list[RowGroups]:
    return [run for file in files if isinstance(file, ParquetFile) for run in file.runs]


def _held_bytes(files: Sequence[DataFile]) -> int:
    """Return the most RAM that reading these files takes."""
    text_files = [file for file in files if isinstance(file, TextFile)]
    scan = sum(file.num_bytes for file in text_files if file.has_records) <= _MAX_SCANNED_BYTES
    record_bytes = max((file.max_record_bytes(scan=scan) for file in text_files), default=0)
    row_groups = _row_groups(files)
    if not row_groups:
        return _BUFFER_BYTES + record_bytes
    largest = max(row_groups, key=lambda groups: groups.num_bytes)
    readers_bytes = 2 * largest.measure_reader_bytes()  # Validation opens a second reader.
    return _BUFFER_BYTES + max(record_bytes, MAX_RECORD_BYTES) + readers_bytes
