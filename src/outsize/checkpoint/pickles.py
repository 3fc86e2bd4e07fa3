"""Finds the tensors in files that `torch.save` wrote, without running their code or loading them.

Both of its formats are read: the zip archive, and the legacy one from before PyTorch 1.6.
"""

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

_MAX_PICKLE_BYTES = 8 * MiB
"""Enough for about 50,000 tensors."""

_ZIP_MAGIC = b"PK\x03\x04"
_ZIP_RECORD_HEADER = struct.Struct("<26xHH")
"""What precedes each record. It ends with the lengths of a name and an extra field that follow."""

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_COUNT_BYTES = 8
"""In the legacy format, each storage's values follow a count of them."""

_MALICIOUS_CALLS = re.compile(
    r"(os|posix|nt|subprocess|socket|shutil|runpy)\..*|\w*builtin\w*\.(eval|exec|open|__import__)"
)
"""No trainer saves these. They would be harmless here, but not in the next tool that is tried."""

_STORAGE_DTYPES = {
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
    """What is unpickled instead of a storage."""

    key: str
    dtype: torch.dtype
    num_bytes: int


class _TensorView(NamedTuple):
    """What is unpickled instead of a tensor. `start` and `strides` count elements."""

    storage: _Storage
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Contents(NamedTuple):
    """The object that a file holds, and where in the file each storage starts."""

    saved: Any
    storage_offsets: dict[str, int]


class _Unpickler(pickle._Unpickler):
    """Knows only dictionaries and tensors.

    It is the pure Python unpickler, since the C one allocates whatever sizes a damaged file names.
    """

    # This opcode allocates the size that it names in Python too.
    dispatch: ClassVar[Any] = {
        opcode: load
        for opcode, load in pickle._Unpickler.dispatch.items()
        if opcode != pickle.BYTEARRAY8[0]
    }

    def __init__(self, path: str, file: IO[bytes]) -> None:
        super().__init__(file)
        self.path = path
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        # These are made afresh for each use, since a pickle can set attributes on what it is given.
        def rebuild_tensor(
            storage: Any, start: Any, shape: Any, strides: Any, *_: Any
        ) -> _TensorView:
            return _TensorView(storage, start, tuple(shape), tuple(strides))

        def first_argument(value: Any, *_: Any) -> Any:
            return value

        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return rebuild_tensor
        if (module, name) in (("torch._utils", "_rebuild_parameter"), ("torch", "Size")):
            return first_argument
        storage_type = name.removesuffix("Storage")
        if module in ("torch", "torch.cuda") and storage_type in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[storage_type]
        return self._find_unknown_class(module, name)

    def _find_unknown_class(self, module: str, name: str) -> Any:
        raise InputError(
            f"{self.path} asks to call {module}.{name}. outsize runs no code from a checkpoint, "
            "and reads only plain dictionaries of tensors."
        )

    def persistent_load(self, saved: Any) -> _Storage:
        _typename, dtype, key, _device, num_elements, *view_metadata = saved
        if any(view_metadata):
            raise ValueError("it holds views of storages, from before PyTorch 0.4")
        storage = _Storage(key, dtype, int(num_elements) * dtype.itemsize)
        return self.storages.setdefault(key, storage)


class _TrainingUnpickler(_Unpickler):
    """Also accepts the objects that a trainer saves beside the weights, as `PickleStub`s."""

    def _find_unknown_class(self, module: str, name: str) -> Any:
        if _MALICIOUS_CALLS.fullmatch(f"{module}.{name}"):
            return super()._find_unknown_class(module, name)
        return PickleStub


def index_pickle(
    path: str, file: IO[bytes], file_bytes: int, *, sizes_only: bool = False
) -> dict[str, Extent]:
    """Return the tensors in a file that holds a plain state dict.

    With `sizes_only`, offsets may be a little short, which saves a remote file a request a tensor.
    """
    with _explain_errors(path, file_bytes):
        contents = _read_contents(_Unpickler, path, file, sizes_only)
        return _to_extents(path, contents.saved, contents.storage_offsets)


def index_training_state(
    path: str, file: IO[bytes], file_bytes: int
) -> tuple[dict[str, Any], dict[str, Extent]]:
    """Return the dictionary that a trainer saved, and the tensors under its key "model".

    The trainer's own objects come as `PickleStub`s.
    """
    with _explain_errors(path, file_bytes):
        contents = _read_contents(_TrainingUnpickler, path, file, sizes_only=False)
        state = fields_of(contents.saved)
        state_dict = fields_of(state.get("model", state))
        return state, _to_extents(path, state_dict, contents.storage_offsets)


@contextmanager
def _explain_errors(path: str, file_bytes: int) -> Iterator[None]:
    """Turn any failure to parse the file into an `InputError`."""
    try:
        yield
    except (InputError, OSError):
        raise
    except zipfile.BadZipFile:
        raise InputError(
            f"{path} is truncated or damaged ({file_bytes:,} bytes). Download it again."
        ) from None
    except Exception as error:  # A pickle can fail in any way that Python can.
        raise InputError(
            f"{path} is truncated, damaged or not a PyTorch checkpoint: {first_line(error)}."
        ) from None


def _read_contents(
    unpickler_class: type[_Unpickler], path: str, file: IO[bytes], sizes_only: bool
) -> _Contents:
    is_zip = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
    file.seek(0)
    if is_zip:
        return _read_zip(unpickler_class, path, file, sizes_only)
    return _read_legacy(unpickler_class, path, file)


def _read_zip(
    unpickler_class: type[_Unpickler], path: str, file: IO[bytes], sizes_only: bool
) -> _Contents:
    """Read an archive of one folder, which holds `data.pkl` and a `data/KEY` for each storage."""
    archive = zipfile.ZipFile(file)
    records = {}
    for record in archive.infolist():
        _folder, _, name = record.filename.partition("/")
        records[name] = record
    if "byteorder" in records and archive.open(records["byteorder"]).read(8) != b"little":
        raise ValueError("it was saved on a big-endian machine")

    pickled = archive.open(records["data.pkl"]).read(_MAX_PICKLE_BYTES)
    unpickler = unpickler_class(path, io.BytesIO(pickled))
    saved = unpickler.load()

    offsets = {}
    for key, storage in unpickler.storages.items():
        record = records[f"data/{key}"]
        if record.compress_type != zipfile.ZIP_STORED:
            raise InputError(
                f"{path} was compressed after saving, so it cannot be read in place. Save it again."
            )
        if record.file_size < storage.num_bytes:
            raise ValueError(f"storage {key} is shorter than its tensors")
        offsets[key] = record.header_offset if sizes_only else _data_offset(file, record)
    return _Contents(saved, offsets)


def _data_offset(file: IO[bytes], record: zipfile.ZipInfo) -> int:
    """Return where a record's data starts, which only the header just before it says."""
    file.seek(record.header_offset)
    name_bytes, extra_bytes = _ZIP_RECORD_HEADER.unpack(file.read(_ZIP_RECORD_HEADER.size))
    return int(record.header_offset + _ZIP_RECORD_HEADER.size + name_bytes + extra_bytes)


def _read_legacy(unpickler_class: type[_Unpickler], path: str, file: IO[bytes]) -> _Contents:
    """Read five pickles, after which the storages follow one another."""
    head = io.BytesIO(file.read(_MAX_PICKLE_BYTES))
    if _Unpickler(path, head).load() != _LEGACY_MAGIC:
        raise ValueError("it does not start as torch.save's files do")
    _protocol_version = unpickler_class(path, head).load()
    _system_info = unpickler_class(path, head).load()
    unpickler = unpickler_class(path, head)
    saved = unpickler.load()
    storage_keys = unpickler_class(path, head).load()

    offsets = {}
    position = head.tell()
    for key in storage_keys:
        offsets[key] = position + _LEGACY_COUNT_BYTES
        position = offsets[key] + unpickler.storages[key].num_bytes
    return _Contents(saved, offsets)


def _to_extents(path: str, state_dict: Any, storage_offsets: dict[str, int]) -> dict[str, Extent]:
    """Return where each tensor of a state dict is, leaving out whatever else it holds."""
    return {
        key: _to_extent(path, key, view, storage_offsets)
        for key, view in state_dict.items()
        if isinstance(view, _TensorView)
    }


def _to_extent(path: str, key: str, view: _TensorView, storage_offsets: dict[str, int]) -> Extent:
    numbers = (view.start, *view.shape, *view.strides)
    are_counts = all(type(number) is int and number >= 0 for number in numbers)
    if not isinstance(key, str) or not are_counts:
        raise ValueError(f"{key} has no valid shape")
    storage = view.storage
    start_bytes = view.start * storage.dtype.itemsize
    offset = storage_offsets[storage.key] + start_bytes
    extent = replace(Extent.dense(path, offset, storage.dtype, view.shape), strides=view.strides)
    if start_bytes + extent.num_bytes > storage.num_bytes:
        raise ValueError(f"{key} of shape {list(view.shape)} runs past its storage")
    return extent
