"""A checkpoint in a folder: its config, which files hold its weights, and what is in them."""

import fnmatch
import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

from outsize.checkpoint.pickles import index_pickle
from outsize.checkpoint.quant_formats.methods import (
    SETTINGS_FILES,
    combine_quantized,
    settings_from_config,
    settings_from_file,
)
from outsize.checkpoint.safetensors import index_safetensors
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.errors import InputError
from outsize.utils.units import MiB, format_size

FORMATS = "safetensors, GGUF, pytorch_model*.bin and metaseq's .pt files"
"""The formats that outsize reads, in words for a message."""

MAX_LAYERS = 2000
"""A config that states more is refused as damaged, since building its model would take too long."""

TOKENIZER_FILES = (
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "*.model",
    "chat_template.j*",
)
"""Glob patterns for the files that make up a tokenizer."""

_ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""transformers' names for a weight file or a list of them, in order of preference."""

_UNLISTED_WEIGHT_FILES = ("[!.]*.safetensors", "pytorch_model*.bin")
"""Glob patterns for shards that have lost their index, and for renamed files."""

_OTHER_FORMATS = {
    ".ggml": "GGML",
    ".onnx": "ONNX",
    ".h5": "TensorFlow",
    ".msgpack": "Flax",
    ".npz": "NumPy",
    ".pth": "raw PyTorch",
    ".pt": "raw PyTorch",
    ".ckpt": "Lightning or TensorFlow",
}
_LFS_POINTER = b"version https://git-lfs"
_MAX_JSON_BYTES = 4 * MiB
_MAX_JSON_DEPTH = 40  # Copying or comparing a value takes several frames for each level.
_MAX_INDEX_BYTES = 32 * MiB


def refuse_lfs_pointer(name: str | Path, head: bytes) -> None:
    """Raise `InputError` if a file whose first bytes are `head` is a Git LFS pointer."""
    if head.startswith(_LFS_POINTER):
        raise InputError(
            f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )


def refuse_other_formats(model: str, names: Collection[str]) -> None:
    """Raise `InputError` if any of these files is in a known format that outsize does not read."""
    for name in sorted(names):
        format_name = _OTHER_FORMATS.get(Path(name).suffix)
        if format_name:
            raise InputError(
                f"{model} is in {format_name} format ({name}). outsize reads {FORMATS}."
            )


def refuse_truncated(path: str, tensors: Mapping[str, Extent], file_bytes: int) -> None:
    """Raise `InputError` if any of a file's tensors ends after the file does."""
    needed_bytes = max((extent.offset + extent.num_bytes for extent in tensors.values()), default=0)
    if needed_bytes > file_bytes:
        raise InputError(
            f"{path} is truncated: it has {file_bytes:,} bytes, "
            f"and its header needs {needed_bytes:,}. Download it again."
        )


def read_json(
    path: Path, max_bytes: int = _MAX_JSON_BYTES, open_file: Callable[[], IO[bytes]] | None = None
) -> dict[str, Any]:
    """Read a JSON object of at most `max_bytes`, or raise `InputError`.

    If `open_file` is given, it opens the file, and `path` only names it in messages.
    """
    try:
        file = open_file() if open_file else path.open("rb")
        with file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    refuse_lfs_pointer(path, data)
    if len(data) > max_bytes:
        raise InputError(f"{path} is larger than {format_size(max_bytes)}, which no real one is.")
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object.")
    if _is_nested_too_deeply(value):
        raise InputError(f"{path} is nested more than {_MAX_JSON_DEPTH} deep, as no real one is.")
    return value


def _is_nested_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_JSON_DEPTH):
        containers = [item for item in level if isinstance(item, dict | list)]
        members = (item.values() if isinstance(item, dict) else item for item in containers)
        level = list(chain.from_iterable(members))
    return bool(level)


def read_generation_config_file(folder: Path) -> dict[str, Any]:
    """Return the fields of a folder's generation_config.json, if it has one."""
    path = folder / "generation_config.json"
    return read_json(path) if path.exists() else {}


@contextmanager
def open_weight_file(
    path: str, open_file: Callable[[], IO[bytes]]
) -> Iterator[tuple[IO[bytes], int]]:
    """Open a weight file to parse its header, and yield it with its size in bytes.

    Any `OSError` in the block becomes an `InputError` that names `path`.
    """
    try:
        with open_file() as file:
            file_bytes = file.seek(0, os.SEEK_END)
            file.seek(0)
            refuse_lfs_pointer(path, file.read(len(_LFS_POINTER)))
            file.seek(0)
            yield file, file_bytes
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


class CheckpointSource:
    """A checkpoint in transformers' layout in a local folder, and the base of all other sources.

    `name` is what the user called it, and `path` is the folder with its config and tokenizer.
    `only` names the one weight file to read, if the user pointed at one.
    """

    def __init__(self, name: str, path: Path, only: str | None = None) -> None:
        self.name = name
        self.path = path
        self._only = only

    def names(self) -> Collection[str]:
        """Return the names of the checkpoint's files."""
        try:
            return {entry.name for entry in self.path.iterdir()}
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from None

    def open_file(self, name: str) -> IO[bytes]:
        """Open one of the checkpoint's files for reading."""
        return (self.path / name).open("rb")

    def config_fields(self) -> dict[str, Any]:
        """Return the fields of config.json, with any `quantization_config` at the top level."""
        names = self.names()
        if "config.json" not in names:
            refuse_other_formats(self.name, names)
            if "adapter_config.json" in names:
                raise InputError(
                    f"{self.name} is an adapter, not a whole model. "
                    "To run it, name its base model and add --adapter."
                )
            raise InputError(f"{self.name} has no config.json, so it is not a Hugging Face model.")
        fields = read_json(self.path / "config.json")
        settings = settings_from_config(fields) or self._read_settings_file()
        if settings:
            fields["quantization_config"] = settings
        return fields

    def generation_config(self) -> dict[str, Any]:
        """Return the model's defaults for generation, as the fields of a generation_config.json."""
        return read_generation_config_file(self.path)

    def _read_settings_file(self) -> dict[str, Any] | None:
        """Return the quantization settings that an old repository keeps in a file of their own."""
        name = self._first_present(SETTINGS_FILES)
        if name is None:
            return None
        fields = read_json(self.path / name, open_file=lambda: self.open_file(name))
        return settings_from_file(fields)

    def _first_present(self, candidates: Collection[str]) -> str | None:
        names = self.names()
        return next((name for name in candidates if name in names), None)

    def choose(self, name: str) -> None:
        """Make `name` the only weight file."""
        self._only = name

    def weight_files(self) -> list[str]:
        """Return the names of the files that hold the weights: none, if there is only a config."""
        entry = self._only or self._first_present(_ENTRY_FILES)
        if entry is None:
            return self._unlisted_weight_files()
        if entry.endswith(".json"):
            return self._listed_weight_files(entry)
        return [entry]

    def _unlisted_weight_files(self) -> list[str]:
        names = self.names()
        for pattern in _UNLISTED_WEIGHT_FILES:
            files = fnmatch.filter(names, pattern)
            if files:
                return sorted(files)
        refuse_other_formats(self.name, names)
        return []

    def _listed_weight_files(self, index_name: str) -> list[str]:
        """Return the shards that an index file lists, having checked that all are there."""
        index_path = self.path / index_name
        weight_map = read_json(index_path, _MAX_INDEX_BYTES).get("weight_map")
        listed = list(weight_map.values()) if isinstance(weight_map, dict) else []
        if not listed or not all(isinstance(name, str) for name in listed):
            raise InputError(f"{index_path} has no weight_map of tensor names to files.")
        files = sorted(set(listed))
        names = self.names()
        for name in files:
            leaves_folder = Path(name).is_absolute() or ".." in Path(name).parts
            if leaves_folder or not (name in names or (self.path / name).is_file()):
                raise InputError(
                    f"{self.name} lacks {name}, which {index_name} lists. Download it again."
                )
        return files

    def index(self) -> dict[str, StoredTensor]:
        """Return every stored tensor by name, from the files' headers.

        The tensors that make up a quantized matrix come as one weight.
        """
        tensors: dict[str, Extent] = {}
        for name in self.weight_files():
            for key, extent in self._read_header(name).items():
                if key not in tensors:
                    tensors[key] = extent
                elif not self._has_index_file():
                    raise InputError(
                        f"{self.name} has {key} in both {Path(tensors[key].file).name} and {name}. "
                        "Give the path of the weight file to use."
                    )
        is_adapter = self._only is not None and self._only.startswith("adapter_model.")
        is_model = "config.json" in self.names() and not is_adapter
        config = self.config_fields() if is_model else {}
        return combine_quantized(self.name, config, tensors, self._open_path)

    def _open_path(self, path: str) -> IO[bytes]:
        return self.open_file(Path(path).relative_to(self.path).as_posix())

    def check_tensors_used(self, model_names: Collection[str]) -> None:
        """Raise `InputError` for a tensor that matters, and is not among the model's.

        transformers itself passes over the spare tensors of its own checkpoints.
        """

    def _has_index_file(self) -> bool:
        index_names = [name for name in _ENTRY_FILES if name.endswith(".json")]
        return self._first_present(index_names) is not None

    def _read_header(self, name: str) -> dict[str, Extent]:
        """Return the tensors in one weight file."""
        path = str(self.path / name)
        with open_weight_file(path, lambda: self.open_file(name)) as (file, file_bytes):
            if name.endswith(".safetensors"):
                tensors = index_safetensors(path, file, file_bytes)
            else:
                is_remote = not Path(path).exists()
                tensors = index_pickle(path, file, file_bytes, sizes_only=is_remote)
        refuse_truncated(path, tensors, file_bytes)
        return tensors

    def download_bytes(self) -> int:
        """Return how much `download` has yet to fetch."""
        return 0

    def check_space(self) -> None:
        """Raise `BudgetError` if the disk has no room for `download`."""

    def download(self) -> bool:
        """Make every weight file local. Return whether any was not."""
        return False
