"""Reads the header of a safetensors file."""

import json
from typing import IO, Any

import torch

from outsize.checkpoint.stored_tensor import Extent
from outsize.errors import InputError
from outsize.utils.units import MiB, format_size

MAX_HEADER_BYTES = 16 * MiB  # about 100,000 tensors; parsing takes many times this in RAM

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


def index_safetensors(name: str, file: IO[bytes], file_bytes: int) -> dict[str, Extent]:
    header_bytes = int.from_bytes(file.read(8), "little")
    if header_bytes > MAX_HEADER_BYTES:
        raise InputError(
            f"{name} is damaged or not a safetensors file: it claims a header of {header_bytes:,} bytes, "
            f"and the limit is {format_size(MAX_HEADER_BYTES)}."
        )
    if 8 + header_bytes > file_bytes:
        raise InputError(
            f"{name} is truncated: it ends inside its header, at {file_bytes:,} bytes. Download it again."
        )
    try:
        entries = json.loads(file.read(header_bytes)).items()
    except (ValueError, AttributeError, RecursionError):
        raise InputError(
            f"{name} is damaged or not a safetensors file: its header is not a JSON object."
        ) from None
    return {
        key: _extent(name, key, entry, 8 + header_bytes)
        for key, entry in entries
        if key != "__metadata__"
    }


def _extent(name: str, key: str, entry: Any, data_offset: int) -> Extent:
    try:
        dtype, shape, (start, stop) = (
            str(entry["dtype"]),
            list(entry["shape"]),
            entry["data_offsets"],
        )
        if len(shape) > 16 or not all(
            type(number) is int and number >= 0 for number in (*shape, start, stop)
        ):
            raise ValueError
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"{name} is damaged: its header has no valid shape and offsets for {key}."
        ) from None
    if dtype not in DTYPES:
        raise InputError(f"{name} stores {key} as {dtype:.40}, a type that outsize does not read.")
    extent = Extent.dense(name, data_offset + start, DTYPES[dtype], shape)
    if extent.num_bytes != stop - start:
        raise InputError(
            f"{name} is damaged: {key} has shape {shape}, which takes {extent.num_bytes:,} bytes, "
            f"but the header gives it {stop - start:,}."
        )
    return extent
