"""A cache file's format: a fixed header, tensors on whole pages, and then a table of them in JSON."""

import json
import os
import struct
import zlib
from dataclasses import asdict, dataclass
from typing import IO, Any, Self

from outsize.utils.units import MiB

VERSION = 1
_MAGIC = b"outsizeQ"
_HEADER = struct.Struct(
    "<8sIQII"
)  # the magic and version, and the table's offset, length and CRC-32
_MAX_TABLE_BYTES = 16 * MiB


class UnusableCache(Exception):
    """Its text follows "The cache of a model"."""


@dataclass(frozen=True)
class QuantCacheTable:
    model: str
    quantize: str
    made: int
    """In seconds. It is also the file's modification time, until something else writes to it."""
    files: list[list[Any]]
    """The name, size and modification time of each source file."""
    samples: int
    """A CRC-32 of a little of each source tensor."""
    tensors: dict[str, list[Any]]
    """Each one's format, shape, whether it is transposed, its offset, and CRC-32s of it and of its two ends."""

    def write(self, file: IO[bytes], offset: int) -> None:
        text = json.dumps(asdict(self), separators=(",", ":")).encode()
        file.seek(offset)
        file.write(text)
        file.seek(0)
        file.write(_HEADER.pack(_MAGIC, VERSION, offset, len(text), zlib.crc32(text)))

    @classmethod
    def read(cls, file: IO[bytes]) -> Self:
        head, file_bytes = file.read(_HEADER.size), os.fstat(file.fileno()).st_size
        if len(head) < _HEADER.size:
            raise UnusableCache(f"is truncated: it has {file_bytes:,} bytes")
        magic, version, offset, length, crc = _HEADER.unpack(head)
        if magic == _MAGIC and version != VERSION:
            raise UnusableCache(f"has format version {version}, which this release does not read")
        if magic != _MAGIC or length > _MAX_TABLE_BYTES:
            raise UnusableCache("has a damaged header")
        if file_bytes < offset + length:
            raise UnusableCache(f"is truncated: it has {file_bytes:,} of {offset + length:,} bytes")
        file.seek(offset)
        if zlib.crc32(text := file.read(length)) != crc:
            raise UnusableCache("has a damaged header")
        try:
            table = cls(**json.loads(text))
            if all(isinstance(getattr(table, name), kind) for name, kind in _TYPES.items()):
                return table
        except (ValueError, TypeError, RecursionError):
            pass
        raise UnusableCache("has a damaged header")


_TYPES = {"model": str, "quantize": str, "made": int, "files": list, "tensors": dict}
