"""Parses the start of one GGUF file: its metadata, and where its tensors are."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import IO, Any

from outsize.checkpoint.ggml_blocks import FORMATS, BlockFormat
from outsize.checkpoint.stored_tensor import Shape
from outsize.errors import InputError
from outsize.utils.units import MiB, format_size

_TYPE_NAMES = {
    0: "F32",
    1: "F16",
    2: "Q4_0",
    3: "Q4_1",
    6: "Q5_0",
    7: "Q5_1",
    8: "Q8_0",
    9: "Q8_1",
    10: "Q2_K",
    11: "Q3_K",
    12: "Q4_K",
    13: "Q5_K",
    14: "Q6_K",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    20: "IQ4_NL",
    21: "IQ3_S",
    22: "IQ2_S",
    23: "IQ4_XS",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    30: "BF16",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    34: "TQ1_0",
    35: "TQ2_0",
    39: "MXFP4",
    40: "NVFP4",
    41: "Q1_0",
}
_NUMBERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_VERSIONS = 2, 3
_MAX_HEADER_BYTES = 48 * MiB  # the largest vocabularies take 16
_MAX_ENTRIES = 1 << 16
_MAX_ITEMS = 1 << 21
_READ_BYTES = MiB // 4
_REQUIRED: Any = object()


@dataclass(frozen=True)
class GgufArray:
    """Stays as its bytes, since a vocabulary takes ten times as much as Python's strings."""

    kind: int
    count: int
    data: bytes = field(repr=False)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        if self.kind != _STRING:
            yield from (
                value for (value,) in struct.iter_unpack("<" + _NUMBERS[self.kind], self.data)
            )
            return
        stop = 0
        for _ in range(self.count):
            start = stop + _LENGTH.size
            stop = start + _LENGTH.unpack_from(self.data, stop)[0]
            yield self.data[start:stop].decode(errors="replace")


@dataclass(frozen=True)
class GgufMetadata:
    path: str
    values: dict[str, Any]

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if key not in self.values:
            if default is _REQUIRED:
                raise InputError(f"{self.path} lacks {key}, which its model needs.")
            return default
        value = self.values[key]
        if type(value) is not kind and (type(value), kind) != (int, float):
            raise self.invalid(key)
        return value

    def count(self, key: str, default: Any = _REQUIRED, most: int = 1 << 20) -> int:
        value: int = self.get(key, int, default)
        if not 0 < value <= most:
            raise self.invalid(key)
        return value

    def array(self, key: str, *, of_text: bool = False, length: int | None = None) -> GgufArray:
        found: GgufArray = self.get(key, GgufArray)
        if (found.kind == _STRING) != of_text or length not in (None, found.count):
            raise self.invalid(key)
        return found

    def invalid(self, key: str) -> InputError:
        value = self.values.get(key, 0)
        found = f"a list of {value.count:,}" if isinstance(value, GgufArray) else repr(value)[:40]
        return InputError(f"{self.path} has {found} as its {key}, which outsize cannot use.")


@dataclass(frozen=True, slots=True)
class GgufTensor:
    """A tensor as the file has it. Its shape is in torch's order, which is the reverse of the header's."""

    name: str
    file: str
    offset: int
    kind: int
    shape: Shape

    @property
    def format(self) -> BlockFormat:
        name = _TYPE_NAMES.get(self.kind, f"type {self.kind}")
        if name not in FORMATS:
            raise InputError(
                f"{self.file} stores {self.name} as {name}, which outsize does not read. "
                f"Choose a file made of {', '.join(FORMATS)}."
            )
        return FORMATS[name]

    @property
    def num_bytes(self) -> int:
        return prod(self.shape) // self.format.values * self.format.num_bytes


@dataclass(frozen=True)
class GgufHeader:
    metadata: GgufMetadata
    entries: tuple[GgufTensor, ...]
    file_bytes: int

    def check_entries(self) -> None:
        """Raises unless every tensor is of a type that we read, and all there."""
        path = self.metadata.path
        for entry in self.entries:
            if 0 in entry.shape or entry.shape[-1] % entry.format.values:
                raise _damaged(
                    path, f"{entry.name} is {entry.format.name} of shape {list(entry.shape)}"
                )
        needed_bytes = max((entry.offset + entry.num_bytes for entry in self.entries), default=0)
        if needed_bytes > self.file_bytes:
            raise _truncated(path, self.file_bytes, f"needs {needed_bytes:,}")


def _damaged(path: str, problem: str) -> InputError:
    return InputError(f"{path} has a damaged header: {problem}. Download it again.")


def _truncated(path: str, file_bytes: int, need: str) -> InputError:
    return InputError(
        f"{path} is truncated: it has {file_bytes:,} bytes, and its header {need}. Download it again."
    )


class _Cursor:
    def __init__(self, path: str, file: IO[bytes], file_bytes: int) -> None:
        self._path, self._file, self._file_bytes = path, file, file_bytes
        self._data, self.at = bytearray(), 0

    def _skip(self, num_bytes: int) -> int:
        """Returns where those bytes start."""
        start, self.at = self.at, self.at + num_bytes
        if self.at > len(self._data):
            if self.at > _MAX_HEADER_BYTES:
                raise _damaged(
                    self._path,
                    f"it is longer than {format_size(_MAX_HEADER_BYTES)}, which no real one is",
                )
            self._data += self._file.read(max(_READ_BYTES, self.at - len(self._data)))
            if self.at > len(self._data):
                raise _truncated(self._path, self._file_bytes, "goes on past them")
        return start

    def number(self, code: str) -> Any:
        return struct.unpack_from("<" + code, self._data, self._skip(struct.calcsize("<" + code)))[
            0
        ]

    def count(self, things: str, most: int, code: str = "Q") -> int:
        count: int = self.number(code)
        if count > most:
            raise _damaged(self._path, f"it counts {count:,} {things}")
        return count

    def text(self, max_bytes: int = 256) -> str:
        return self._data[
            self._skip(self.count("bytes in one string", max_bytes)) : self.at
        ].decode(errors="replace")

    def value(self, key: str) -> Any:
        kind = self.number("I")
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.text(_MAX_HEADER_BYTES)
        if kind != _ARRAY or ((kind := self.number("I")) != _STRING and kind not in _NUMBERS):
            raise _damaged(self._path, f"{key!r} has values of type {kind}")
        count, start = self.count(f"items in {key!r}", _MAX_ITEMS), self.at
        if kind == _STRING:
            for _ in range(count):
                self._skip(_LENGTH.unpack_from(self._data, self._skip(_LENGTH.size))[0])
        else:
            self._skip(count * struct.calcsize("<" + _NUMBERS[kind]))
        return GgufArray(kind, count, bytes(self._data[start : self.at]))


def _check_version(path: str, cursor: _Cursor) -> None:
    if cursor.number("4s") != b"GGUF":
        raise InputError(
            f"{path} is not a GGUF file: it does not start with those four letters. Download it again."
        )
    version = cursor.number("I")
    if version and not version & 0xFFFF:
        raise InputError(
            f"{path} is big-endian. Convert it with llama.cpp's gguf_convert_endian.py."
        )
    if version not in _VERSIONS:
        raise InputError(f"{path} is in version {version} of GGUF. outsize reads versions 2 and 3.")


def read_header(path: str, file: IO[bytes], file_bytes: int) -> GgufHeader:
    cursor = _Cursor(path, file, file_bytes)
    _check_version(path, cursor)
    num_tensors, num_keys = (
        cursor.count("tensors", _MAX_ENTRIES),
        cursor.count("keys", _MAX_ENTRIES),
    )
    metadata = GgufMetadata(
        path, {(key := cursor.text()): cursor.value(key) for _ in range(num_keys)}
    )
    listed = []
    for _ in range(num_tensors):
        name = cursor.text()
        sizes = [cursor.number("Q") for _ in range(cursor.count(f"dimensions in {name!r}", 4, "I"))]
        listed.append(
            (name, tuple(reversed(sizes)) or (1,), cursor.number("I"), cursor.number("Q"))
        )
    alignment = metadata.count("general.alignment", 32)
    start = -(-cursor.at // alignment) * alignment
    for name, _, _, offset in listed:
        if offset % alignment or not name.isprintable():
            raise _damaged(path, f"it has a tensor {name!r} at {offset:,}")
    entries = tuple(
        GgufTensor(name, path, start + offset, kind, shape) for name, shape, kind, offset in listed
    )
    return GgufHeader(metadata, entries, file_bytes)
