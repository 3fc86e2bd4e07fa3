"""Checks the values of each `g_idx`, which says which group each of a matrix's inputs is in.

It is the one kind of tensor whose values say where to look, so a damaged one must be found before
a kernel follows it.
"""

import torch

from outsize.checkpoint.quant_formats.raw_tensors import (
    IgnoredGroupIndex,
    RawTensors,
    UsedGroupIndex,
)
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.checkpoint.weight_files import WeightFiles
from outsize.errors import InputError

_MAX_IGNORED_CHECKED = 16
"""A few are enough: a config that is wrong about act-order is wrong about every matrix."""


def check_group_indices(raw: RawTensors) -> None:
    """Raise `InputError` if a `g_idx` is damaged, or contradicts the config.

    Files that are still on the hub are left until they have been downloaded.
    """
    used = raw.used_group_indices
    ignored = raw.ignored_group_indices[:_MAX_IGNORED_CHECKED]
    extents = [index.extent for index in used] + [index.extent for index in ignored]
    if not all(map(raw.is_local, extents)):
        return
    with WeightFiles({extent.file for extent in extents}) as files:
        for used_index in used:
            _check_in_range(files, used_index)
        for ignored_index in ignored:
            _check_in_order(files, ignored_index, raw.model)


def _check_in_range(files: WeightFiles, index: UsedGroupIndex) -> None:
    groups = _read_groups(files, index.extent)
    out_of_range = groups[(groups < 0) | (groups >= index.num_groups)]
    if len(out_of_range):
        raise InputError(
            f"{index.extent.file} is damaged: {index.key} names group {int(out_of_range[0])}, "
            f"and the groups are 0 to {index.num_groups - 1}."
        )


def _check_in_order(files: WeightFiles, index: IgnoredGroupIndex, model: str) -> None:
    plain_order = torch.arange(index.extent.shape[0]) // index.group_size
    if not torch.equal(_read_groups(files, index.extent), plain_order):
        raise InputError(
            f"The quantization config of {model} has desc_act off, "
            f"but {index.key} is not in plain order. Set desc_act to true."
        )


def _read_groups(files: WeightFiles, extent: Extent) -> torch.Tensor:
    groups = torch.empty(extent.shape, dtype=torch.int64)
    files.load(StoredTensor.of(extent), groups)
    return groups
