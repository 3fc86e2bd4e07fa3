"""Reads the records of a Parquet file, a page at a time.

A Parquet file is a series of row groups. Each holds a column chunk for every column, and a column
chunk is a series of pages, which are compressed one by one.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from outsize.errors import InputError, first_line
from outsize.train.data.documents import Document, InvalidRecord
from outsize.train.data.extras import import_extra
from outsize.train.data.shapes import DataRules
from outsize.train.data.source import Bundle, bundle_bytes, count_sweeps, group_into_bundles
from outsize.train.data.turns import without_nulls
from outsize.utils.json_records import JsonRecord
from outsize.utils.units import KiB, MiB

_MAGIC = b"PAR1\x15"  # The format's signature, and the first byte of a page's header.
_BUFFER_BYTES = 64 * KiB
_MAX_BATCH_ROWS = 64
_MIN_BUNDLES_PER_RUN = 4
# pyarrow ends a page once it has this size, but looks at the size only after this many values.
_PAGE_BYTES = MiB
_VALUES_PER_SIZE_CHECK = 1024
_PAGES_HELD = 3  # A reader holds a page as stored, the same page unpacked, and the dictionary.
_MEASUREMENT_MARGIN = 1.25


class RowGroups:
    """A run of neighbouring row groups, which can be read only from its start, and so in sweeps.

    `indices` are the groups' numbers in the file's `metadata`, and `rows_before` counts the rows of
    all earlier groups.
    """

    def __init__(
        self,
        path: Path,
        metadata: Any,
        rules: DataRules,
        *,
        indices: range,
        rows_before: int,
        seq_len: int,
    ) -> None:
        self._path = path
        self._rules = rules
        self._indices = indices
        self._rows_before = rows_before
        self._seq_len = seq_len

        chunks = [
            chunk for index in indices for chunk in _used_column_chunks(metadata, index, rules)
        ]
        self.num_rows = sum(metadata.row_group(index).num_rows for index in indices)
        self.num_bytes = sum(chunk.total_uncompressed_size for chunk in chunks)
        self.num_parts = count_sweeps(self.num_bytes)
        self.num_bundles = 1 + self.num_bytes // bundle_bytes(seq_len)

        self._columns = sorted({_column_name(chunk) for chunk in chunks})
        rows_per_buffer = _BUFFER_BYTES * self.num_rows // (1 + self.num_bytes)
        self._batch_rows = min(_MAX_BATCH_ROWS, 1 + rows_per_buffer)
        self._page_bytes = max(map(_estimate_page_bytes, chunks))

    def bundles(self, part: int) -> Iterator[Bundle]:
        """Yield the bundles of one sweep."""
        documents = self.documents()
        return group_into_bundles(documents, self._seq_len, sweep=part, num_sweeps=self.num_parts)

    def measure_reader_bytes(self) -> int:
        """Return the RAM that one reader takes.

        The file's footer does not give the sizes of pages, and some writers make them huge. So this
        opens the first page to see.
        """
        arrow = _import_arrow(self._path)
        before_bytes = arrow.total_allocated_bytes()
        documents = self.documents()  # The name keeps the reader open while it is measured.
        next(documents, None)
        measured_bytes = arrow.total_allocated_bytes() - before_bytes
        return int(max(_PAGES_HELD * self._page_bytes, _MEASUREMENT_MARGIN * measured_bytes))

    def documents(self) -> Iterator[Document]:
        """Yield the document of each row."""
        arrow = _import_arrow(self._path)
        row_number = self._rows_before
        try:
            with arrow.parquet.ParquetFile(
                self._path, buffer_size=_BUFFER_BYTES, pre_buffer=False
            ) as file:
                batches = file.iter_batches(
                    batch_size=self._batch_rows,
                    row_groups=self._indices,
                    columns=self._columns,
                    use_threads=False,
                )
                for batch in batches:
                    for index in range(len(batch)):
                        row_number += 1
                        yield self._read_row(batch, index, row_number)
        except (OSError, arrow.ArrowException) as error:
            raise InputError(
                f"Cannot read {self._path} after row {row_number:,}: {first_line(error)}"
            ) from None

    def _read_row(self, batch: Any, index: int, row_number: int) -> Document:
        location = partial(self._describe_row, row_number)
        try:
            fields = {name: batch[name][index].as_py() for name in self._columns}
        except UnicodeError:
            return InvalidRecord("It is not valid UTF-8.", location)
        return self._rules.to_document(JsonRecord(row_number, without_nulls(fields)), location)

    def _describe_row(self, row_number: int) -> str:
        return f"row {row_number:,} of {self._path}"


class ParquetFile:
    """A Parquet file whose footer has been read."""

    has_records = True

    def __init__(self, path: Path, rules: DataRules, seq_len: int) -> None:
        self.path = path
        self.runs = list(_read_row_groups(path, rules, seq_len))
        self.unpacked_bytes = sum(run.num_bytes for run in self.runs)

    def documents(self) -> Iterator[Document]:
        """Yield all the file's documents."""
        for run in self.runs:
            yield from run.documents()


def is_parquet(path: Path) -> bool:
    """Return whether a file is Parquet, by its name or by its first bytes."""
    with path.open("rb") as file:
        return path.suffix.lower() == ".parquet" or file.read(len(_MAGIC)) == _MAGIC


def _read_row_groups(path: Path, rules: DataRules, seq_len: int) -> Iterator[RowGroups]:
    """Read a file's footer, and yield its row groups in runs.

    Small groups are joined into one run, since each would otherwise end in a padded row.
    """
    metadata = _read_metadata(path)
    rules.require_data_columns(metadata.schema.to_arrow_schema().names, str(path))
    min_run_bytes = _MIN_BUNDLES_PER_RUN * bundle_bytes(seq_len)
    run_start = 0
    run_bytes = 0
    rows_before = 0
    for index in range(metadata.num_row_groups):
        chunks = _used_column_chunks(metadata, index, rules)
        run_bytes += sum(chunk.total_uncompressed_size for chunk in chunks)
        if run_bytes >= min_run_bytes or index == metadata.num_row_groups - 1:
            indices = range(run_start, index + 1)
            run = RowGroups(
                path, metadata, rules, indices=indices, rows_before=rows_before, seq_len=seq_len
            )
            yield run
            run_start = indices.stop
            run_bytes = 0
            rows_before += run.num_rows


def _read_metadata(path: Path) -> Any:
    arrow = _import_arrow(path)
    # Arrow's own allocator keeps tens of MiB that nothing uses.
    arrow.set_memory_pool(arrow.system_memory_pool())
    try:
        return arrow.parquet.read_metadata(path)
    except (OSError, arrow.ArrowException) as error:
        raise InputError(f"{path} is not a whole Parquet file: {first_line(error)}") from None


def _used_column_chunks(metadata: Any, group_index: int, rules: DataRules) -> list[Any]:
    row_group = metadata.row_group(group_index)
    chunks = (row_group.column(index) for index in range(metadata.num_columns))
    return [chunk for chunk in chunks if rules.is_used_column(_column_name(chunk))]


def _column_name(chunk: Any) -> str:
    """Return the top-level column of a chunk. A nested column has a chunk for each field."""
    return str(chunk.path_in_schema).partition(".")[0]


def _estimate_page_bytes(chunk: Any) -> int:
    """Return the size of a column chunk's largest page, if pyarrow wrote it."""
    chunk_bytes: int = chunk.total_uncompressed_size
    overshoot_bytes: int = _VALUES_PER_SIZE_CHECK * chunk_bytes // max(1, chunk.num_values)
    return min(chunk_bytes, _PAGE_BYTES + overshoot_bytes)


def _import_arrow(path: Path) -> Any:
    """Return pyarrow, with its `parquet` module loaded."""
    purpose = f"Reading {path}"
    import_extra("pyarrow.parquet", extra="parquet", purpose=purpose)
    return import_extra("pyarrow", extra="parquet", purpose=purpose)
