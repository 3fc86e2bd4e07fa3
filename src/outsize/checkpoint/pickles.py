"""Indexes files written by `torch.save`, zipped or in the older format, without running or loading anything."""

import io
import pickle
import re
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any, ClassVar, NamedTuple

import torch

from outsize.checkpoint.pickle_stub import PickleStub, fields_of
from outsize.checkpoint.stored_tensor import Extent
from outsize.errors import InputError, first_line
from outsize.utils.units import MiB

_MAX_PICKLE_BYTES = 8 * MiB  # about 50,000 tensors
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MEANT_TO_ACT = re.compile(
    r"(os|posix|nt|subprocess|socket|shutil|runpy)\..*|\w*builtin\w*\.(eval|exec|open|__import__)"
)
"""No trainer saves these. They would be inert here, but the user should know before trying another tool."""
_STORAGES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}


class _Storage(NamedTuple):
    key: str
    dtype: torch.dtype
    num_bytes: int


class _View(NamedTuple):
    storage: _Storage
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle._Unpickler):
    """Knows only dictionaries and tensors. The C unpickler would allocate whatever sizes a damaged file names."""

    dispatch: ClassVar[Any] = {
        code: load
        for code, load in pickle._Unpickler.dispatch.items()
        if code != pickle.BYTEARRAY8[0]
    }

    def __init__(self, name: str, file: IO[bytes]) -> None:
        super().__init__(file)
        self.name = name
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, start, shape, strides, *_: _View(
                storage, start, tuple(shape), tuple(strides)
            )
        if (module, name) in (("torch._utils", "_rebuild_parameter"), ("torch", "Size")):
            return lambda value, *_: value
        if module in ("torch", "torch.cuda") and name.removesuffix("Storage") in _STORAGES:
            return _STORAGES[name.removesuffix("Storage")]
        return self._unknown(module, name)

    def _unknown(self, module: str, name: str) -> Any:
        raise InputError(
            f"{self.name} asks to call {module}.{name}. outsize runs no code from a checkpoint, "
            "and reads only plain dictionaries of tensors."
        )

    def persistent_load(self, saved: Any) -> _Storage:
        _, dtype, key, _, num_elements, *view = saved
        if any(view):
            raise ValueError("it holds views of storages, from before PyTorch 0.4")
        return self.storages.setdefault(
            key, _Storage(key, dtype, int(num_elements) * dtype.itemsize)
        )


class _TrainingUnpickler(_Unpickler):
    """A trainer saves its own objects beside the weights. None of their classes is imported."""

    def _unknown(self, module: str, name: str) -> Any:
        return (
            super()._unknown(module, name)
            if _MEANT_TO_ACT.fullmatch(f"{module}.{name}")
            else PickleStub
        )


def index_pickle(
    name: str, file: IO[bytes], file_bytes: int, *, sizes_only: bool = False
) -> dict[str, Extent]:
    """With `sizes_only`, offsets may be a little short, which saves a remote file one request per tensor."""
    with _explaining(name, file_bytes):
        return _extents(name, *_read(_Unpickler, name, file, sizes_only))


def index_training_state(
    name: str, file: IO[bytes], file_bytes: int
) -> tuple[dict[str, Any], dict[str, Extent]]:
    """A trainer's dictionary, with `PickleStub` objects for its own, and the tensors of its "model"."""
    with _explaining(name, file_bytes):
        saved, offsets = _read(_TrainingUnpickler, name, file, sizes_only=False)
        state = fields_of(saved)
        return state, _extents(name, fields_of(state.get("model", state)), offsets)


@contextmanager
def _explaining(name: str, file_bytes: int) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError):
        raise
    except zipfile.BadZipFile:
        raise InputError(
            f"{name} is truncated or damaged ({file_bytes:,} bytes). Download it again."
        ) from None
    except Exception as error:  # a pickle can fail in any way that Python can
        raise InputError(
            f"{name} is truncated, damaged or not a PyTorch checkpoint: {first_line(error)}."
        ) from None


def _read(
    kind: type[_Unpickler], name: str, file: IO[bytes], sizes_only: bool
) -> tuple[Any, dict[str, int]]:
    zipped = file.read(4) == b"PK\x03\x04"
    file.seek(0)
    return _read_zip(kind, name, file, sizes_only) if zipped else _read_legacy(kind, name, file)


def _read_zip(
    kind: type[_Unpickler], name: str, file: IO[bytes], sizes_only: bool
) -> tuple[Any, dict[str, int]]:
    archive = zipfile.ZipFile(file)
    records = {record.filename.partition("/")[2]: record for record in archive.infolist()}
    if "byteorder" in records and archive.open(records["byteorder"]).read(8) != b"little":
        raise ValueError("it was saved on a big-endian machine")
    unpickler = kind(name, io.BytesIO(archive.open(records["data.pkl"]).read(_MAX_PICKLE_BYTES)))
    state, offsets = unpickler.load(), {}
    for key, storage in unpickler.storages.items():
        record = records[f"data/{key}"]
        if record.compress_type != zipfile.ZIP_STORED:
            raise InputError(
                f"{name} was compressed after saving, so it cannot be read in place. Save it again."
            )
        if record.file_size < storage.num_bytes:
            raise ValueError(f"storage {key} is shorter than its tensors")
        offsets[key] = record.header_offset
        if not sizes_only:
            file.seek(record.header_offset + 26)
            offsets[key] += 30 + sum(struct.unpack("<HH", file.read(4)))
    return state, offsets


def _read_legacy(kind: type[_Unpickler], name: str, file: IO[bytes]) -> tuple[Any, dict[str, int]]:
    """Five pickles, then each storage after an 8-byte count."""
    head = io.BytesIO(file.read(_MAX_PICKLE_BYTES))
    if _Unpickler(name, head).load() != _LEGACY_MAGIC:
        raise ValueError("it does not start as torch.save's files do")
    readers = [kind(name, head) for _ in range(4)]
    _version, _system, state, keys = (reader.load() for reader in readers)
    offsets, position = {}, head.tell()
    for key in keys:
        offsets[key] = position + 8
        position += 8 + readers[2].storages[key].num_bytes
    return state, offsets


def _extents(name: str, tensors: Any, offsets: dict[str, int]) -> dict[str, Extent]:
    return {
        key: _extent(name, key, view, offsets)
        for key, view in tensors.items()
        if isinstance(view, _View)
    }


def _extent(name: str, key: str, view: _View, offsets: dict[str, int]) -> Extent:
    storage, start, shape, strides = view
    if not isinstance(key, str) or not all(
        type(number) is int and number >= 0 for number in (start, *shape, *strides)
    ):
        raise ValueError(f"{key} has no valid shape")
    start_byte = start * storage.dtype.itemsize
    extent = replace(
        Extent.dense(name, offsets[storage.key] + start_byte, storage.dtype, shape), strides=strides
    )
    if start_byte + extent.num_bytes > storage.num_bytes:
        raise ValueError(f"{key} of shape {list(shape)} runs past its storage")
    return extent
