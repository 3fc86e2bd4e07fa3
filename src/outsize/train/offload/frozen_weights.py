"""Moves frozen weights from the model's files to their tier, and from there into a unit buffer.

Packed (quantized) weights stay packed in their tier, and are dequantized only on that last step.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch

from outsize.checkpoint.quant_layout import PackedExtent
from outsize.checkpoint.slabs import cut
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.checkpoint.weight_files import ALIGNMENT, WeightFiles
from outsize.planner.training.plan import expanded_values, whole_pages
from outsize.train.offload.expert_loader import ExpertKey
from outsize.train.offload.regions import IOBuffers, IOTask, MemoryRegion, piecewise_tasks
from outsize.train.unit_layout import Unit, UnitMember
from outsize.utils.integers import ceil_div, round_down, round_up

_SLAB_ALIGNMENT_BYTES = 64
# Cuts whose parts add up to no more than this multiple of the whole count as equally good.
_NEGLIGIBLE_GROWTH = 1.05


class _Slab(NamedTuple):
    """A part of a frozen weight that fits one of a worker's buffers."""

    member: UnitMember
    extent: Extent
    region_offset: int
    """Where its unit's region has it, if its member is packed."""

    @property
    def packed_bytes(self) -> int:
        """Return the room that it takes among the packed slabs of a region."""
        if not self.member.is_packed:
            return 0
        return round_up(self.extent.num_bytes, _SLAB_ALIGNMENT_BYTES)


class FrozenWeights:
    """Makes the tasks that move each unit's frozen weights.

    A unit's region starts with its plain weights, laid out as in a unit buffer. The slabs of its
    packed weights follow, as they are stored. A unit whose tier is the disk has no region, and is
    read straight from the model's files.
    """

    def __init__(self, stored: Mapping[str, StoredTensor], piece_bytes: int) -> None:
        self._stored = stored
        self._piece_bytes = piece_bytes

    def resident_bytes(self, unit: Unit) -> int:
        """Return the size of the region that keeps a unit's frozen weights in RAM or VRAM."""
        packed_bytes = sum(slab.packed_bytes for slab in self._packed_slabs(unit))
        return unit.plain_bytes + whole_pages(packed_bytes)

    def fill_tasks(self, unit: Unit, files: WeightFiles, region: MemoryRegion) -> list[IOTask]:
        """Return the tasks that read a unit's frozen weights from `files` into its region."""
        tasks: list[IOTask] = []
        for slab in self._slabs(unit):
            if slab.member.is_packed:
                tasks.append(partial(_store_packed, files, slab, region))
            else:
                tasks.append(partial(self._load_from_files, files, slab, region.data))
        return tasks

    def load_tasks(
        self, unit: Unit, files: WeightFiles, region: MemoryRegion | None, weights: torch.Tensor
    ) -> list[IOTask]:
        """Return the tasks that put a unit's frozen weights, less its experts, into `weights`."""
        tasks: list[IOTask] = []
        if region:
            tasks += piecewise_tasks(
                region.fetch, weights[: unit.unrouted_bytes], self._piece_bytes
            )
        for slab in self._packed_slabs(unit) if region else self._slabs(unit):
            if not slab.member.is_routed:
                tasks.append(self._load_task(slab, files, region, weights))
        return tasks

    def expert_tasks(
        self, unit: Unit, files: WeightFiles, region: MemoryRegion | None, weights: torch.Tensor
    ) -> dict[ExpertKey, list[IOTask]]:
        """Return, for each matrix of a frozen expert, the tasks that put it into `weights`."""
        tasks = defaultdict[ExpertKey, list[IOTask]](list)
        routed = [member for member in unit.members if member.is_routed]
        if not routed:
            return tasks
        for slab in self._packed_slabs(unit) if region else self._slabs(unit):
            if slab.member.is_routed:
                key = (slab.member.name, slab.extent.origin[0])
                tasks[key].append(self._load_task(slab, files, region, weights))
        for member in routed:
            if region and not member.is_packed:
                matrix_bytes = member.num_bytes // member.shape[0]
                for expert in range(member.shape[0]):
                    offset = member.weights_offset + expert * matrix_bytes
                    target = weights[offset : offset + matrix_bytes]
                    tasks[member.name, expert].append(partial(region.fetch, offset, target))
        return tasks

    def _load_task(
        self, slab: _Slab, files: WeightFiles, region: MemoryRegion | None, weights: torch.Tensor
    ) -> IOTask:
        if region:
            return partial(self._load_from_region, region, slab, weights)
        return partial(self._load_from_files, files, slab, weights)

    def _slabs(self, unit: Unit) -> Iterator[_Slab]:
        region_offset = unit.plain_bytes
        for member in unit.members:
            is_frozen = member.state_position is None
            if not is_frozen:
                continue
            for extent in self._cut_member(member):
                slab = _Slab(member, extent, region_offset)
                yield slab
                region_offset += slab.packed_bytes

    def _packed_slabs(self, unit: Unit) -> list[_Slab]:
        if not unit.packed_values:  # This saves cutting up the plain weights at every load.
            return []
        return [slab for slab in self._slabs(unit) if slab.member.is_packed]

    def _cut_member(self, member: UnitMember) -> Iterator[Extent]:
        """Yield where the files have a member, in parts that each fit a worker's buffer."""
        max_bytes = self._piece_bytes - 2 * ALIGNMENT  # A direct read is widened at both ends.
        stored = self._stored[member.name].narrow(0, member.first_row, member.shape[0])
        for extent in _split_by_expert(stored) if member.is_routed else stored.extents:
            if isinstance(extent, PackedExtent):
                yield from _split_packed(extent, _stored_bytes, max_bytes)
            else:
                yield from cut(extent, max_bytes)

    def _load_from_files(
        self, files: WeightFiles, slab: _Slab, weights: torch.Tensor, buffers: IOBuffers
    ) -> None:
        data = files.fetch(slab.extent, buffers.in_ram, direct=True)
        if weights.device != data.device:  # So that the GPU dequantizes, casts and lays it out.
            data = buffers.on_device[0][: len(data)].copy_(data, non_blocking=True)
        self._decode(slab, data, weights, buffers.on_gpu)

    def _load_from_region(
        self, region: MemoryRegion, slab: _Slab, weights: torch.Tensor, buffers: IOBuffers
    ) -> None:
        staging = buffers.on_device[0][: slab.extent.num_bytes]
        with region.borrow(slab.region_offset, staging, buffers, write_back=False) as data:
            self._decode(slab, data, weights, buffers.on_gpu)

    def _decode(self, slab: _Slab, data: torch.Tensor, weights: torch.Tensor, on_gpu: bool) -> None:
        """Turn a slab's stored bytes, `data`, into its values in the buffer `weights`."""
        weight = slab.member.weight_in(weights)
        extent = slab.extent
        if not isinstance(extent, PackedExtent):
            weight[extent.place].copy_(extent.view(data))
            return
        packed = extent.operand(data)
        max_values = expanded_values(self._piece_bytes, on_gpu)
        for part in _split_packed(extent, _decoded_values, max_values):
            weight[part.place].copy_(packed.expand(part))


def _split_by_expert(stack: StoredTensor) -> Iterator[Extent]:
    for extent in stack.extents:
        for index in range(extent.shape[0]):
            yield extent.narrow(0, index, 1)


def _store_packed(
    files: WeightFiles, slab: _Slab, region: MemoryRegion, buffers: IOBuffers
) -> None:
    data = files.fetch(slab.extent, buffers.in_ram, direct=True)
    region.store(slab.region_offset, data, buffers)


def _stored_bytes(extent: Extent) -> int:
    return extent.num_bytes


def _decoded_values(extent: Extent) -> int:
    """Return how many values must be dequantized to get those of a packed extent."""
    assert isinstance(extent, PackedExtent)
    rows, columns = extent.box
    return len(rows) * len(columns)


class _Cut(NamedTuple):
    """A way to split an extent: along `dim`, into parts of `part_length`. The least is the best."""

    total_size: float
    negated_stride: int
    dim: int
    part_length: int


def _split_packed(
    extent: Extent, measure: Callable[[Extent], int], max_size: int
) -> Iterator[Extent]:
    """Split a packed extent into parts that each `measure` at most `max_size`.

    Unlike `cut`, this gives a larger part only if that cannot be divided at all.
    """
    best_cut = _choose_cut(extent, measure, max_size)
    if best_cut is None:
        yield extent
        return
    length = extent.shape[best_cut.dim]
    for start in range(0, length, best_cut.part_length):
        part = extent.narrow(best_cut.dim, start, min(best_cut.part_length, length - start))
        yield from _split_packed(part, measure, max_size)


def _choose_cut(extent: Extent, measure: Callable[[Extent], int], max_size: int) -> _Cut | None:
    """Return how to cut a packed extent, or None if it is small enough or cannot be divided.

    The cut goes between stored rows, unless each part would then repeat much that the others have,
    such as all the scales.
    """
    assert isinstance(extent, PackedExtent)
    size = measure(extent)
    if size <= max_size:
        return None
    cuts = []
    for dim, (length, stride) in enumerate(zip(extent.shape, extent.strides, strict=True)):
        granule = _granule(extent, stride)
        if length <= granule:
            continue
        max_length = max(granule, round_down(length * max_size // size, granule))
        num_parts = ceil_div(length, max_length)
        part_length = round_up(ceil_div(length, num_parts), granule)
        total_size = measure(extent.narrow(dim, 0, part_length)) * length / part_length
        total_size = max(total_size, size * _NEGLIGIBLE_GROWTH)
        cuts.append(_Cut(total_size, -stride, dim, part_length))
    return min(cuts, default=None)


def _granule(extent: PackedExtent, stride: int) -> int:
    """Return the multiple at which the format can be cut, along the dimension with `stride`."""
    row_multiple, column_multiple = extent.packing.step
    width = extent.packing.shape[1]
    if stride == width:
        return row_multiple
    if stride < width:
        return column_multiple
    return 1
