"""Checks each `g_idx`, the one kind of tensor whose values say where to look, before a kernel follows it."""

from pathlib import Path

import torch

from outsize.checkpoint.quant_formats.raw_tensors import RawTensors
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.checkpoint.weight_files import WeightFiles
from outsize.errors import InputError

_SAMPLES = 16  # a config that is wrong about act-order is wrong about every matrix


def check_orders(raw: RawTensors) -> None:
    """Files still on the hub are left until they have been downloaded."""
    unused = raw.unused_orders[:_SAMPLES]
    paths = {extent.file for _, extent, _ in raw.orders + unused}
    if not all(Path(path).exists() for path in paths):
        return
    with WeightFiles(paths) as files:
        for key, extent, count in raw.orders:
            groups = _read(files, extent)
            if len(wrong := groups[(groups < 0) | (groups >= count)]):
                raise InputError(
                    f"{extent.file} is damaged: {key} names group {int(wrong[0])}, and the groups are 0 to {count - 1}."
                )
        for key, extent, group_size in unused:
            if not torch.equal(_read(files, extent), torch.arange(extent.shape[0]) // group_size):
                raise InputError(
                    f"The quantization config of {raw.model} has desc_act off, but {key} is not in plain order. "
                    "Set desc_act to true."
                )


def _read(files: WeightFiles, extent: Extent) -> torch.Tensor:
    groups = torch.empty(extent.shape, dtype=torch.int64)
    files.load(StoredTensor.of(extent), groups)
    return groups
