"""A cache file's format: a fixed header, tensors on whole pages, and then a table of them in JSON.

The table is checked by hand, since importing pydantic would add 7 MiB to every quantized run.
"""

import json
import os
import struct
import zlib
from dataclasses import asdict, dataclass
from typing import IO, Any, Self

from outsize.utils.units import MiB

_VERSION = 1
_MAGIC = b"outsizeQ"
_HEADER = struct.Struct("<8sIQII")
"""The magic and the version, and then the table's offset, length and CRC-32."""
_MAX_TABLE_BYTES = 16 * MiB
_FIELD_TYPES = {"model": str, "quantize": str, "made": int, "files": list, "tensors": dict}
_DAMAGED_HEADER = "has a damaged header"


class UnusableCache(Exception):
    """A cache is stale or damaged. The message completes a sentence that starts "The cache"."""


@dataclass(frozen=True)
class QuantCacheTable:
    """What a cache was made from, and what it holds. The names of these fields are stored."""

    model: str
    quantize: str
    made: int
    """When, in seconds. It is also the file's modification time, until something writes to it."""
    files: list[list[Any]]
    """The name, size and modification time of each of the model's files."""
    samples: int
    """A CRC-32 of a little of each source tensor."""
    tensors: dict[str, list[Any]]
    """The fields of each one's `PlacedTensor`, then CRC-32s of all of it and of its two ends."""

    def write(self, file: IO[bytes], offset: int) -> None:
        """Write the table at `offset`, and then the header that points to it."""
        text = json.dumps(asdict(self), separators=(",", ":")).encode()
        file.seek(offset)
        file.write(text)
        file.seek(0)
        file.write(_HEADER.pack(_MAGIC, _VERSION, offset, len(text), zlib.crc32(text)))

    @classmethod
    def read(cls, file: IO[bytes]) -> Self:
        """Read the table of a cache that is open at its start, or raise `UnusableCache`."""
        text = _read_table_text(file)
        try:
            table = cls(**json.loads(text))
        except (ValueError, TypeError, RecursionError):
            raise UnusableCache(_DAMAGED_HEADER) from None
        for name, field_type in _FIELD_TYPES.items():
            if not isinstance(getattr(table, name), field_type):
                raise UnusableCache(_DAMAGED_HEADER)
        return table


def _read_table_text(file: IO[bytes]) -> bytes:
    """Check the header, and return the bytes that it points to."""
    header = file.read(_HEADER.size)
    file_bytes = os.fstat(file.fileno()).st_size
    if len(header) < _HEADER.size:
        raise UnusableCache(f"is truncated: it has {file_bytes:,} bytes")
    magic, version, table_offset, table_bytes, table_crc = _HEADER.unpack(header)
    if magic != _MAGIC:
        raise UnusableCache(_DAMAGED_HEADER)
    if version != _VERSION:
        raise UnusableCache(f"has format version {version}, which this release does not read")
    if table_bytes > _MAX_TABLE_BYTES:
        raise UnusableCache(_DAMAGED_HEADER)
    needed_bytes = table_offset + table_bytes
    if file_bytes < needed_bytes:
        raise UnusableCache(f"is truncated: it has {file_bytes:,} of {needed_bytes:,} bytes")
    file.seek(table_offset)
    text = file.read(table_bytes)
    if zlib.crc32(text) != table_crc:
        raise UnusableCache(_DAMAGED_HEADER)
    return text
