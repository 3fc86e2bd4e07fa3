"""Reads the header of a safetensors file.

Such a file holds the header's length, then the header as JSON, and then the tensors' bytes.
"""

import json
from typing import IO, Any

import torch

from outsize.checkpoint.stored_tensor import Extent
from outsize.errors import InputError
from outsize.utils.units import MiB, format_size

LENGTH_BYTES = 8
"""The size of the little-endian number that starts the file."""

_MAX_HEADER_BYTES = 16 * MiB
"""Enough for about 100,000 tensors. Parsing takes many times this in RAM."""

_MAX_DIMENSIONS = 16

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}


def index_safetensors(path: str, file: IO[bytes], file_bytes: int) -> dict[str, Extent]:
    """Return the tensors in a safetensors file, which is open at its start."""
    header_bytes = int.from_bytes(file.read(LENGTH_BYTES), "little")
    if header_bytes > _MAX_HEADER_BYTES:
        raise InputError(
            f"{path} is damaged or not a safetensors file: it claims a header of "
            f"{header_bytes:,} bytes, and the limit is {format_size(_MAX_HEADER_BYTES)}."
        )
    data_offset = LENGTH_BYTES + header_bytes
    if data_offset > file_bytes:
        raise InputError(
            f"{path} is truncated: it ends inside its header, at {file_bytes:,} bytes. "
            "Download it again."
        )
    try:
        entries = json.loads(file.read(header_bytes)).items()
    except (ValueError, AttributeError, RecursionError):
        raise InputError(
            f"{path} is damaged or not a safetensors file: its header is not a JSON object."
        ) from None
    return {
        key: _to_extent(path, key, entry, data_offset)
        for key, entry in entries
        if key != "__metadata__"
    }


def _to_extent(path: str, key: str, entry: Any, data_offset: int) -> Extent:
    """Check one tensor's entry in the header, and return where the tensor is."""
    try:
        dtype_name = str(entry["dtype"])
        shape = list(entry["shape"])
        start, stop = entry["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise _invalid_entry(path, key) from None
    are_counts = all(type(number) is int and number >= 0 for number in (*shape, start, stop))
    if len(shape) > _MAX_DIMENSIONS or not are_counts:
        raise _invalid_entry(path, key)
    if dtype_name not in DTYPES:
        raise InputError(
            f"{path} stores {key} as {dtype_name:.40}, a type that outsize does not read."
        )
    extent = Extent.dense(path, data_offset + start, DTYPES[dtype_name], shape)
    if extent.num_bytes != stop - start:
        raise InputError(
            f"{path} is damaged: {key} has shape {shape}, which takes {extent.num_bytes:,} bytes, "
            f"but the header gives it {stop - start:,}."
        )
    return extent


def _invalid_entry(path: str, key: str) -> InputError:
    return InputError(f"{path} is damaged: its header has no valid shape and offsets for {key}.")
