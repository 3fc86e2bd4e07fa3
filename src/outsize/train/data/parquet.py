"""Reads the `text` or `messages` of a Parquet file, a page at a time."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from outsize.errors import InputError, first_line
from outsize.train.data.extras import import_extra
from outsize.train.data.source import (
    COLUMNS,
    Bundle,
    Document,
    InvalidRecord,
    bundle_bytes,
    bundled,
    document_of,
    num_sweeps,
)
from outsize.utils.json_records import JsonRecord, key_of
from outsize.utils.units import KiB, MiB

_BUFFER_BYTES = 64 * KiB
_MAX_BATCH_ROWS = 64
_PAGE_BYTES, _PAGE_VALUES = (
    MiB,
    1024,
)  # pyarrow ends a page at this size, but looks only after this many values


class RowGroups:
    """Some neighbouring row groups. They can be read only from their start."""

    def __init__(
        self, path: Path, metadata: Any, groups: range, first_row: int, seq_len: int
    ) -> None:
        self._path, self._groups, self._first_row, self._seq_len = path, groups, first_row, seq_len
        chunks = [chunk for group in groups for chunk in _chunks(metadata, group)]
        self.num_rows = sum(metadata.row_group(group).num_rows for group in groups)
        self.num_bytes = sum(chunk.total_uncompressed_size for chunk in chunks)
        self.num_parts, self.num_bundles = (
            num_sweeps(self.num_bytes),
            1 + self.num_bytes // bundle_bytes(seq_len),
        )
        self._columns = sorted({chunk.path_in_schema.partition(".")[0] for chunk in chunks})
        self._batch_rows = min(
            _MAX_BATCH_ROWS, 1 + _BUFFER_BYTES * self.num_rows // (1 + self.num_bytes)
        )
        self._page_bytes = max(
            min(size, _PAGE_BYTES + _PAGE_VALUES * size // max(1, chunk.num_values))
            for chunk in chunks
            for size in [chunk.total_uncompressed_size]
        )

    def bundles(self, part: int) -> Iterator[Bundle]:
        return bundled(self._documents(), self._seq_len, part, self.num_parts)

    def reader_bytes(self) -> int:
        """Pages have no size in the footer, and some writers make them huge, so this opens the first to see."""
        arrow = _arrow(self._path)
        before, documents = arrow.total_allocated_bytes(), self._documents()
        next(documents, None)
        # A page as stored and unpacked, beside the dictionary.
        return int(max(3 * self._page_bytes, 1.25 * (arrow.total_allocated_bytes() - before)))

    def _documents(self) -> Iterator[Document]:
        arrow, number = _arrow(self._path), self._first_row
        try:
            with arrow.parquet.ParquetFile(
                self._path, buffer_size=_BUFFER_BYTES, pre_buffer=False
            ) as file:
                for batch in file.iter_batches(
                    self._batch_rows, self._groups, self._columns, use_threads=False
                ):
                    for at in range(len(batch)):
                        number += 1
                        place = partial("row {:,} of {}".format, number, self._path)
                        try:
                            fields = {name: batch[name][at].as_py() for name in self._columns}
                        except UnicodeError:
                            yield InvalidRecord("It is not valid UTF-8.", place)
                        else:
                            yield document_of(JsonRecord(number, fields), place)
        except (OSError, arrow.ArrowException) as error:
            raise InputError(
                f"Cannot read {self._path} after row {number:,}: {first_line(error)}"
            ) from None


def row_groups_of(path: Path, seq_len: int) -> Iterator[RowGroups]:
    """Small groups are joined, since each would end in a padded row."""
    arrow = _arrow(path)
    # Arrow's own allocator keeps tens of MiB that nothing uses.
    arrow.set_memory_pool(arrow.system_memory_pool())
    try:
        metadata = arrow.parquet.read_metadata(path)
    except (OSError, arrow.ArrowException) as error:
        raise InputError(f"{path} is not a whole Parquet file: {first_line(error)}") from None
    names = metadata.schema.to_arrow_schema().names
    if not {"text", "messages"} & set(map(key_of, names)):
        raise InputError(
            f"{path} has no column named text or messages. It has: {', '.join(names)[:200]}."
        )
    first = first_row = num_bytes = 0
    for group in range(metadata.num_row_groups):
        num_bytes += sum(chunk.total_uncompressed_size for chunk in _chunks(metadata, group))
        if num_bytes >= 4 * bundle_bytes(seq_len) or group == metadata.num_row_groups - 1:
            groups = RowGroups(path, metadata, range(first, group + 1), first_row, seq_len)
            yield groups
            first, first_row, num_bytes = group + 1, first_row + groups.num_rows, 0


def _chunks(metadata: Any, group: int) -> list[Any]:
    chunks = map(metadata.row_group(group).column, range(metadata.num_columns))
    return [chunk for chunk in chunks if key_of(chunk.path_in_schema.partition(".")[0]) in COLUMNS]


def _arrow(path: Path) -> Any:
    import_extra("pyarrow.parquet", "parquet", f"Reading {path}")
    return import_extra("pyarrow", "parquet", f"Reading {path}")
