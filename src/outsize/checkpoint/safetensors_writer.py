"""Writes safetensors files a little at a time, in any order."""

import json
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Self

import torch

from outsize.checkpoint.safetensors import DTYPES
from outsize.checkpoint.scratch_file import ScratchFile
from outsize.checkpoint.slabs import cut
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.utils.units import GiB, MiB

_SHARD_BYTES = 5 * GiB
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class SafetensorsWriter:
    """Lays out files for tensors like these meta ones. Several come with transformers' index, unless `one_file`."""

    def __init__(
        self, folder: Path, tensors: Mapping[str, torch.Tensor], one_file: str | None = None
    ) -> None:
        self.index: dict[str, StoredTensor] = {}
        self._files: dict[str, ScratchFile] = {}
        shards = [list(tensors)] if one_file else list(_shards(tensors))
        for number, keys in enumerate(shards, 1):
            part = f"-{number:05}-of-{len(shards):05}" * (len(shards) > 1)
            keys = sorted(
                keys, key=lambda key: -tensors[key].itemsize
            )  # keeps every tensor aligned
            self._lay_out(
                folder, one_file or f"model{part}.safetensors", {key: tensors[key] for key in keys}
            )
        if len(shards) > 1:
            sizes = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
            names = {
                key: Path(stored.extents[0].file).name for key, stored in sorted(self.index.items())
            }
            listing = json.dumps({"metadata": sizes, "weight_map": names}, indent=2)
            (folder / "model.safetensors.index.json").write_text(listing + "\n")

    def _lay_out(self, folder: Path, name: str, tensors: Mapping[str, torch.Tensor]) -> None:
        entries, stop = {}, 0
        for key, tensor in tensors.items():
            span, stop = [stop, stop + tensor.nbytes], stop + tensor.nbytes
            entries[key] = {
                "dtype": _DTYPE_NAMES[tensor.dtype],
                "shape": list(tensor.shape),
                "data_offsets": span,
            }
        text = json.dumps(
            {"__metadata__": {"format": "pt"}} | entries, separators=(",", ":")
        ).encode()
        text += b" " * (-len(text) % 8)
        head = bytearray(len(text).to_bytes(8, "little") + text)
        file = ScratchFile(folder, len(head) + stop, name=name)
        self._files[file.path] = file
        file.write(0, torch.frombuffer(head, dtype=torch.uint8))
        offset = len(head)
        for key, tensor in tensors.items():
            self.index[key] = StoredTensor.of(
                Extent.dense(file.path, offset, tensor.dtype, tensor.shape)
            )
            offset += tensor.nbytes

    def write_run(self, stored: StoredTensor, first: int, values: torch.Tensor) -> None:
        """The inverse of `Files.load_run`, for a tensor that is made of parts of `index`."""
        for box, run in stored.boxes(first, len(values)):
            for extent in (piece for whole in box.extents for piece in cut(whole, MiB)):
                file, data = (
                    self._files[extent.file],
                    torch.empty(extent.num_bytes, dtype=torch.uint8),
                )
                if (
                    extent.num_bytes > prod(extent.shape) * extent.dtype.itemsize
                ):  # other values lie in its gaps
                    file.read(extent.offset, data)
                extent.view(data).copy_(values[run].view(box.shape)[extent.place])
                file.write(extent.offset, data)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        for file in self._files.values():
            if not failure:
                file.flush()
            file.close()


def _shards(tensors: Mapping[str, torch.Tensor]) -> Iterator[list[str]]:
    keys, num_bytes = list[str](), 0
    for key, tensor in tensors.items():
        if keys and num_bytes + tensor.nbytes > _SHARD_BYTES:
            yield keys
            keys, num_bytes = [], 0
        keys.append(key)
        num_bytes += tensor.nbytes
    yield keys
