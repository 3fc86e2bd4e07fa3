"""A checkpoint in a folder: which files hold its weights, and what is in them."""

import fnmatch
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from outsize.checkpoint.pickles import index_pickle
from outsize.checkpoint.quant_formats.methods import (
    SETTINGS_FILES,
    from_settings_file,
    read_weights,
    stated_settings,
)
from outsize.checkpoint.safetensors import index_safetensors
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.errors import InputError
from outsize.utils.units import MiB, format_size

FORMATS = "safetensors, GGUF, pytorch_model*.bin and metaseq's .pt files"
TOKENIZER_FILES = (
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "*.model",
    "chat_template.j*",
)
_ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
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


def refuse_lfs_pointer(name: str | Path, head: bytes) -> None:
    if head.startswith(_LFS_POINTER):
        raise InputError(
            f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )


def refuse_other_formats(model: str, names: Collection[str]) -> None:
    for name in sorted(names):
        if kind := _OTHER_FORMATS.get(Path(name).suffix):
            raise InputError(f"{model} is in {kind} format ({name}). outsize reads {FORMATS}.")


def read_json(
    path: Path, max_bytes: int = 4 * MiB, open_file: Callable[[], IO[bytes]] | None = None
) -> dict[str, Any]:
    try:
        with open_file() if open_file else path.open("rb") as file:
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
    return value


@contextmanager
def reading(path: str, open_file: Callable[[], IO[bytes]]) -> Iterator[tuple[IO[bytes], int]]:
    """A weight file at its start, and its size."""
    try:
        with open_file() as file:
            file_bytes = file.seek(0, 2)
            file.seek(0)
            refuse_lfs_pointer(path, file.read(len(_LFS_POINTER)))
            file.seek(0)
            yield file, file_bytes
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def refuse_truncated(path: str, tensors: Mapping[str, Extent], file_bytes: int) -> None:
    needed_bytes = max((extent.offset + extent.num_bytes for extent in tensors.values()), default=0)
    if needed_bytes > file_bytes:
        raise InputError(
            f"{path} is truncated: it has {file_bytes:,} bytes, and its header needs {needed_bytes:,}. "
            "Download it again."
        )


class CheckpointSource:
    """`path` holds the config and tokenizer. `only` names the one weight file that the user pointed at."""

    def __init__(self, name: str, path: Path, only: str | None = None) -> None:
        self.name, self.path, self._only = name, path, only

    def names(self) -> Collection[str]:
        try:
            return {entry.name for entry in self.path.iterdir()}
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from None

    def config_fields(self) -> dict[str, Any]:
        """As a config.json has them."""
        names = self.names()
        if "config.json" in names:
            fields = read_json(self.path / "config.json")
            settings = stated_settings(fields) or self._settings_file()
            return fields | {"quantization_config": settings} if settings else fields
        refuse_other_formats(self.name, names)
        if "adapter_config.json" in names:
            raise InputError(
                f"{self.name} is an adapter, not a whole model. To run it, name its base model and add --adapter."
            )
        raise InputError(f"{self.name} has no config.json, so it is not a Hugging Face model.")

    def _settings_file(self) -> dict[str, Any] | None:
        name = next((name for name in SETTINGS_FILES if name in self.names()), None)
        return (
            from_settings_file(read_json(self.path / name, open_file=lambda: self._open(name)))
            if name
            else None
        )

    def choose(self, name: str) -> None:
        """Makes this the only weight file."""
        self._only = name

    def weight_files(self) -> list[str]:
        """Empty when there is only a config."""
        names = self.names()
        entry = self._only or next((name for name in _ENTRY_FILES if name in names), None)
        if entry is None:
            for pattern in (
                "[!.]*.safetensors",
                "pytorch_model*.bin",
            ):  # shards that lost their index, or renamed files
                if files := sorted(fnmatch.filter(names, pattern)):
                    return files
            refuse_other_formats(self.name, names)
            return []
        if not entry.endswith(".json"):
            return [entry]
        shards = read_json(self.path / entry, 32 * MiB).get("weight_map")
        if (
            not isinstance(shards, dict)
            or not shards
            or not all(isinstance(name, str) for name in shards.values())
        ):
            raise InputError(f"{self.path / entry} has no weight_map of tensor names to files.")
        files = sorted(set(shards.values()))
        for name in files:
            inside = not Path(name).is_absolute() and ".." not in Path(name).parts
            if not inside or not (name in names or (self.path / name).is_file()):
                raise InputError(
                    f"{self.name} lacks {name}, which {entry} lists. Download it again."
                )
        return files

    def index(self) -> dict[str, StoredTensor]:
        """Every stored tensor, from the files' headers. The parts of a quantized matrix come as one weight."""
        tensors: dict[str, Extent] = {}
        for name in self.weight_files():
            for key, extent in self._index_file(name).items():
                if tensors.setdefault(key, extent) is not extent and not self._has_index_file():
                    raise InputError(
                        f"{self.name} has {key} in both {Path(tensors[key].file).name} and {name}. "
                        "Give the path of the weight file to use."
                    )
        is_model = "config.json" in self.names() and not (self._only or "").startswith(
            "adapter_model."
        )
        return read_weights(self.name, self.config_fields() if is_model else {}, tensors)

    def _has_index_file(self) -> bool:
        return any(name in self.names() for name in _ENTRY_FILES if name.endswith(".json"))

    def _index_file(self, name: str) -> dict[str, Extent]:
        path = str(self.path / name)
        with reading(path, lambda: self._open(name)) as (file, file_bytes):
            if name.endswith(".safetensors"):
                tensors = index_safetensors(path, file, file_bytes)
            else:
                tensors = index_pickle(path, file, file_bytes, sizes_only=not Path(path).exists())
        refuse_truncated(path, tensors, file_bytes)
        return tensors

    def _open(self, name: str) -> IO[bytes]:
        return (self.path / name).open("rb")

    def download_bytes(self) -> int:
        """What `download` has yet to fetch."""
        return 0

    def check_space(self) -> None:
        """Raises if the disk has no room for `download`."""

    def download(self) -> bool:
        """Makes every weight file local, and says whether any was not."""
        return False
