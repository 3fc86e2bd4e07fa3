"""Parses the start of one GGUF file: its metadata, and where its tensors are.

Every count and length is checked before it is used, so a damaged file cannot exhaust memory.
"""

import struct
from dataclasses import dataclass, replace
from math import prod
from typing import IO, Any

from outsize.checkpoint.ggml_blocks import FORMATS, BlockFormat
from outsize.checkpoint.gguf.metadata import (
    ARRAY_TYPE,
    MAGIC,
    NUMBER_FORMATS,
    STRING_LENGTH,
    STRING_TYPE,
    GgufArray,
    GgufMetadata,
)
from outsize.checkpoint.stored_tensor import Shape
from outsize.errors import InputError
from outsize.utils.integers import round_up
from outsize.utils.units import KiB, MiB, format_size

_GGML_TYPE_NAMES = {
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
"""All of ggml's tensor types, so that one which outsize does not read can be named."""

_UINT32 = "<I"
_UINT64 = "<Q"
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT_BYTES = 32

_MAX_HEADER_BYTES = 48 * MiB
"""The largest vocabularies take 16 MiB."""
_MAX_TENSORS = 1 << 16
_MAX_KEYS = 1 << 16
_MAX_ARRAY_ITEMS = 1 << 21
_MAX_NAME_BYTES = 256
_MAX_DIMENSIONS = 4
_READ_BYTES = 256 * KiB


@dataclass(frozen=True, slots=True)
class GgufTensor:
    """A tensor as the file has it."""

    name: str
    file: str
    offset: int
    ggml_type: int
    shape: Shape
    """In torch's order, which is the reverse of the header's."""

    @property
    def format(self) -> BlockFormat:
        """Its block format. Raises `InputError` if outsize does not read it."""
        format_name = _GGML_TYPE_NAMES.get(self.ggml_type, f"type {self.ggml_type}")
        if format_name not in FORMATS:
            raise InputError(
                f"{self.file} stores {self.name} as {format_name}, which outsize does not read. "
                f"Choose a file made of {', '.join(FORMATS)}."
            )
        return FORMATS[format_name]

    @property
    def num_bytes(self) -> int:
        """Its size in the file."""
        return self.format.stored_bytes(prod(self.shape))

    def misshapen(self) -> InputError:
        """Return the error to raise if its shape or format is not as its model needs."""
        return InputError(
            f"{self.file} has {self.name} as {self.format.name} of shape {list(self.shape)}, "
            "which does not fit the rest of the model."
        )


@dataclass(frozen=True)
class GgufHeader:
    """What the start of one file says."""

    metadata: GgufMetadata
    tensors: tuple[GgufTensor, ...]
    file_bytes: int

    def check_tensors(self) -> None:
        """Raise `InputError` unless every tensor is whole, and in a format that outsize reads."""
        path = self.metadata.path
        for tensor in self.tensors:
            if 0 in tensor.shape or tensor.shape[-1] % tensor.format.num_values:
                problem = f"{tensor.name} is {tensor.format.name} of shape {list(tensor.shape)}"
                raise _damaged(path, problem)
        needed_bytes = max((tensor.offset + tensor.num_bytes for tensor in self.tensors), default=0)
        if needed_bytes > self.file_bytes:
            raise _truncated(path, self.file_bytes, f"needs {needed_bytes:,}")


def read_header(path: str, file: IO[bytes], file_bytes: int) -> GgufHeader:
    """Parse the header of a GGUF file, which is open at its start."""
    reader = _HeaderReader(path, file, file_bytes)
    reader.check_magic_and_version()
    num_tensors = reader.read_count("tensors", _MAX_TENSORS)
    num_keys = reader.read_count("keys", _MAX_KEYS)
    values = {}
    for _ in range(num_keys):
        key = reader.read_string(_MAX_NAME_BYTES)
        values[key] = reader.read_value(key)
    metadata = GgufMetadata(path, values)
    listed_tensors = [reader.read_tensor() for _ in range(num_tensors)]

    alignment = metadata.count("general.alignment", _DEFAULT_ALIGNMENT_BYTES)
    data_offset = round_up(reader.position, alignment)
    tensors = []
    for tensor in listed_tensors:
        if tensor.offset % alignment or not tensor.name.isprintable():
            raise _damaged(path, f"it has a tensor {tensor.name!r} at {tensor.offset:,}")
        tensors.append(replace(tensor, offset=data_offset + tensor.offset))
    return GgufHeader(metadata, tuple(tensors), file_bytes)


class _HeaderReader:
    """Reads a header's fields in order, and no more of the file than they need."""

    def __init__(self, path: str, file: IO[bytes], file_bytes: int) -> None:
        self._path = path
        self._file = file
        self._file_bytes = file_bytes
        self._data = bytearray()
        self.position = 0

    def _advance(self, num_bytes: int) -> int:
        """Move past `num_bytes`, making sure that `_data` has them. Return where they start."""
        start = self.position
        self.position += num_bytes
        if self.position > len(self._data):
            self._read_more()
        return start

    def _read_more(self) -> None:
        if self.position > _MAX_HEADER_BYTES:
            problem = f"it is longer than {format_size(_MAX_HEADER_BYTES)}, which no real one is"
            raise _damaged(self._path, problem)
        self._data += self._file.read(max(_READ_BYTES, self.position - len(self._data)))
        if self.position > len(self._data):
            raise _truncated(self._path, self._file_bytes, "goes on past them")

    def _read_field(self, struct_format: str) -> Any:
        start = self._advance(struct.calcsize(struct_format))
        return struct.unpack_from(struct_format, self._data, start)[0]

    def check_magic_and_version(self) -> None:
        """Read the file's first eight bytes, and raise unless outsize can read the rest."""
        if self._read_field("4s") != MAGIC:
            raise InputError(
                f"{self._path} is not a GGUF file: it does not start with those four letters. "
                "Download it again."
            )
        version = self._read_field(_UINT32)
        is_byte_swapped = version != 0 and version & 0xFFFF == 0
        if is_byte_swapped:
            raise InputError(
                f"{self._path} is big-endian. Convert it with llama.cpp's gguf_convert_endian.py."
            )
        if version not in _VERSIONS:
            raise InputError(
                f"{self._path} is in version {version} of GGUF. outsize reads versions 2 and 3."
            )

    def read_count(self, things: str, limit: int, struct_format: str = _UINT64) -> int:
        """Read how many `things` follow, which must be no more than `limit`."""
        count: int = self._read_field(struct_format)
        if count > limit:
            raise _damaged(self._path, f"it counts {count:,} {things}")
        return count

    def read_string(self, max_bytes: int) -> str:
        """Read a string of at most `max_bytes`."""
        start = self._advance(self.read_count("bytes in one string", max_bytes))
        return self._data[start : self.position].decode(errors="replace")

    def read_value(self, key: str) -> Any:
        """Read the type and the value that follow `key`."""
        value_type = self._read_field(_UINT32)
        if value_type in NUMBER_FORMATS:
            return self._read_field(NUMBER_FORMATS[value_type])
        if value_type == STRING_TYPE:
            return self.read_string(_MAX_HEADER_BYTES)
        if value_type == ARRAY_TYPE:
            return self._read_array(key)
        raise _damaged(self._path, f"{key!r} has values of type {value_type}")

    def _read_array(self, key: str) -> GgufArray:
        item_type = self._read_field(_UINT32)
        if item_type != STRING_TYPE and item_type not in NUMBER_FORMATS:
            raise _damaged(self._path, f"{key!r} has values of type {item_type}")
        count = self.read_count(f"items in {key!r}", _MAX_ARRAY_ITEMS)
        start = self.position
        if item_type == STRING_TYPE:
            for _ in range(count):
                length_offset = self._advance(STRING_LENGTH.size)
                (num_bytes,) = STRING_LENGTH.unpack_from(self._data, length_offset)
                self._advance(num_bytes)
        else:
            self._advance(count * struct.calcsize(NUMBER_FORMATS[item_type]))
        return GgufArray(item_type, count, bytes(self._data[start : self.position]), start)

    def read_tensor(self) -> GgufTensor:
        """Read one tensor's entry. Its offset still counts from the end of the header."""
        name = self.read_string(_MAX_NAME_BYTES)
        num_dims = self.read_count(f"dimensions in {name!r}", _MAX_DIMENSIONS, _UINT32)
        sizes = [self._read_field(_UINT64) for _ in range(num_dims)]
        ggml_type = self._read_field(_UINT32)
        offset = self._read_field(_UINT64)
        shape = tuple(reversed(sizes)) if sizes else (1,)
        return GgufTensor(name, file=self._path, offset=offset, ggml_type=ggml_type, shape=shape)


def _damaged(path: str, problem: str) -> InputError:
    return InputError(f"{path} has a damaged header: {problem}. Download it again.")


def _truncated(path: str, file_bytes: int, need: str) -> InputError:
    return InputError(
        f"{path} is truncated: it has {file_bytes:,} bytes, and its header {need}. "
        "Download it again."
    )
