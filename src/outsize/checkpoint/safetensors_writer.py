"""Writes safetensors files a little at a time, in any order."""

import json
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Any, Self

import torch

from outsize.checkpoint.safetensors import DTYPES, LENGTH_BYTES
from outsize.checkpoint.scratch_file import ScratchFile
from outsize.checkpoint.slabs import cut
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.utils.integers import round_up
from outsize.utils.units import GiB, MiB

_SHARD_BYTES = 5 * GiB
_WRITE_BYTES = MiB
_DATA_ALIGNMENT_BYTES = 8
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class SafetensorsWriter:
    """Creates files with room for some tensors, whose values are then written with `write_run`.

    Only the shapes and dtypes of `tensors` are used, so they may be on the meta device. They all
    go in `one_file` if that is named. Otherwise they are sharded and indexed as transformers does.
    """

    def __init__(
        self, folder: Path, tensors: Mapping[str, torch.Tensor], one_file: str | None = None
    ) -> None:
        self.index: dict[str, StoredTensor] = {}
        """Where each tensor goes."""
        self._files: dict[str, ScratchFile] = {}
        if one_file:
            self._create_file(folder, one_file, tensors)
            return
        shards = list(_split_into_shards(tensors))
        if len(shards) == 1:
            self._create_file(folder, "model.safetensors", tensors)
            return
        for number, shard in enumerate(shards, 1):
            self._create_file(folder, f"model-{number:05}-of-{len(shards):05}.safetensors", shard)
        self._write_index_file(folder, sum(tensor.nbytes for tensor in tensors.values()))

    def _create_file(self, folder: Path, name: str, tensors: Mapping[str, torch.Tensor]) -> None:
        """Write one file's header, and add its tensors to `index`."""
        # With the widest dtypes first, every tensor is aligned.
        ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))
        header = _encode_header(ordered)
        data_bytes = sum(tensor.nbytes for tensor in ordered.values())
        file = ScratchFile(folder, len(header) + data_bytes, name=name)
        self._files[file.path] = file
        file.write(0, torch.frombuffer(header, dtype=torch.uint8))
        offset = len(header)
        for key, tensor in ordered.items():
            extent = Extent.dense(file.path, offset, tensor.dtype, tensor.shape)
            self.index[key] = StoredTensor.of(extent)
            offset += tensor.nbytes

    def _write_index_file(self, folder: Path, total_bytes: int) -> None:
        weight_map = {key: Path(self.index[key].extents[0].file).name for key in sorted(self.index)}
        fields = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(fields, indent=2) + "\n")

    def write_run(self, stored: StoredTensor, first: int, values: torch.Tensor) -> None:
        """Write flat `values` into the flattened tensor from index `first` on.

        This is the inverse of `WeightFiles.load_run`. `stored` is made of parts of `index`.
        """
        for box, run in stored.boxes(first, len(values)):
            box_values = values[run].view(box.shape)
            for extent in box.extents:
                for piece in cut(extent, _WRITE_BYTES):
                    self._write_extent(piece, box_values[piece.place])

    def _write_extent(self, extent: Extent, values: torch.Tensor) -> None:
        file = self._files[extent.file]
        data = torch.empty(extent.num_bytes, dtype=torch.uint8)
        has_gaps = extent.num_bytes > prod(extent.shape) * extent.dtype.itemsize
        if has_gaps:  # Other values lie in them, and must be written back as they are.
            file.read(extent.offset, data)
        extent.view(data).copy_(values)
        file.write(extent.offset, data)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for file in self._files.values():
            if error_type is None:
                file.flush()
            file.close()


def _encode_header(tensors: Mapping[str, torch.Tensor]) -> bytearray:
    """Return all that precedes the data in a file that holds these tensors, in this order."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for key, tensor in tensors.items():
        entries[key] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text = text.ljust(round_up(len(text), _DATA_ALIGNMENT_BYTES))
    return bytearray(len(text).to_bytes(LENGTH_BYTES, "little") + text)


def _split_into_shards(tensors: Mapping[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    """Group tensors in order, so that only a lone tensor takes more than `_SHARD_BYTES`."""
    shard: dict[str, torch.Tensor] = {}
    shard_bytes = 0
    for key, tensor in tensors.items():
        if shard and shard_bytes + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard = {}
            shard_bytes = 0
        shard[key] = tensor
        shard_bytes += tensor.nbytes
    yield shard
