"""Frozen weights, from their files to their homes and into a bay. Packed ones are expanded only on that last step."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch

from outsize.checkpoint.quant_layout import PackedExtent
from outsize.checkpoint.slabs import cut
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.checkpoint.weight_files import ALIGNMENT, WeightFiles
from outsize.planner.training.plan import expanded_values, whole_pages
from outsize.train.offload.regions import IOBuffers, MemoryRegion, Task, in_pieces
from outsize.train.units import Unit, UnitMember

_SLAB_ALIGNMENT = 64
_NEAR_ENOUGH = 1.05


class _Slab(NamedTuple):
    member: UnitMember
    extent: Extent
    held_at: int
    """Where its unit's home has it, if its member is packed."""

    @property
    def held_bytes(self) -> int:
        return (
            -(-self.extent.num_bytes // _SLAB_ALIGNMENT) * _SLAB_ALIGNMENT * self.member.is_packed
        )


class FrozenWeights:
    """A unit's home starts with its plain weights, as a bay has them. The slabs of its packed ones follow, as stored.

    A unit whose home is the disk is read in place.
    """

    def __init__(self, stored: Mapping[str, StoredTensor], piece_bytes: int) -> None:
        self._stored, self._piece_bytes = stored, piece_bytes

    def _slabs(self, unit: Unit) -> Iterator[_Slab]:
        held_at, max_bytes = unit.plain_bytes, self._piece_bytes - 2 * ALIGNMENT
        for member in (member for member in unit.members if member.state_at is None):
            for whole in (
                self._stored[member.name].narrow(0, member.first_row, member.shape[0]).extents
            ):
                is_packed = isinstance(whole, PackedExtent)
                for extent in (
                    _split(whole, attrgetter("num_bytes"), max_bytes)
                    if is_packed
                    else cut(whole, max_bytes)
                ):
                    yield (slab := _Slab(member, extent, held_at))
                    held_at += slab.held_bytes

    def held_bytes(self, unit: Unit) -> int:
        packed_bytes = sum(slab.held_bytes for slab in self._slabs(unit)) if unit.num_packed else 0
        return unit.plain_bytes + whole_pages(packed_bytes)

    def fills(self, unit: Unit, files: WeightFiles, home: MemoryRegion) -> list[Task]:
        def fill(slab: _Slab, bench: IOBuffers) -> None:
            if slab.member.is_packed:
                home.store(slab.held_at, files.fetch(slab.extent, bench.in_ram, direct=True), bench)
            else:
                self._read(files, slab, home.data, bench)

        return [partial(fill, slab) for slab in self._slabs(unit)]

    def loads(
        self, unit: Unit, files: WeightFiles, home: MemoryRegion | None, loaded: torch.Tensor
    ) -> list[Task]:
        if not home:
            return [partial(self._read, files, slab, loaded) for slab in self._slabs(unit)]

        def load(slab: _Slab, bench: IOBuffers) -> None:
            with home.borrow(
                slab.held_at, bench.spares[0][: slab.extent.num_bytes], bench, changes=False
            ) as data:
                self._expand(slab, data, loaded, bench)

        packed = (
            [slab for slab in self._slabs(unit) if slab.member.is_packed] if unit.num_packed else []
        )
        return in_pieces(home.fetch, loaded[: unit.plain_bytes], self._piece_bytes) + [
            partial(load, s) for s in packed
        ]

    def _read(
        self, files: WeightFiles, slab: _Slab, loaded: torch.Tensor, bench: IOBuffers
    ) -> None:
        data = files.fetch(slab.extent, bench.in_ram, direct=True)
        if loaded.device != data.device:  # so that it is expanded, cast and laid out there
            data = bench.spares[0][: len(data)].copy_(data, non_blocking=True)
        self._expand(slab, data, loaded, bench)

    def _expand(
        self, slab: _Slab, data: torch.Tensor, loaded: torch.Tensor, bench: IOBuffers
    ) -> None:
        weight, extent = slab.member.weight(loaded), slab.extent
        if isinstance(extent, PackedExtent):
            packed = extent.operand(data)
            for part in _split(
                extent, _decoded_values, expanded_values(self._piece_bytes, bench.has_gpu)
            ):
                weight[part.place].copy_(packed.expand(part))
        else:
            weight[extent.place].copy_(extent.view(data))


def _decoded_values(extent: Extent) -> int:
    assert isinstance(extent, PackedExtent)
    rows, columns = extent.box
    return len(rows) * len(columns)


def _split(extent: Extent, measure: Callable[[Extent], int], most: int) -> Iterator[Extent]:
    """Unlike `cut`, it never gives a part that measures more than `most`, short of one that cannot be divided.

    It cuts between stored rows, unless each part would then repeat much that the others have, such as all the scales.
    """
    assert isinstance(extent, PackedExtent)
    whole, (rows, columns), width, ways = (
        measure(extent),
        extent.packing.step,
        extent.packing.shape[1],
        [],
    )
    for dim, (size, stride) in enumerate(
        zip(extent.shape, extent.strides, strict=True) if whole > most else ()
    ):
        if size > (least := rows if stride == width else columns if stride < width else 1):
            count = -(-size // max(least, size * most // whole // least * least))
            step = -(-size // (count * least)) * least
            in_all = measure(extent.narrow(dim, 0, step)) * size / step
            ways.append((max(in_all, whole * _NEAR_ENOUGH), -stride, dim, step))
    if not ways:
        yield extent
        return
    *_, dim, step = min(ways)
    for start in range(0, extent.shape[dim], step):
        yield from _split(
            extent.narrow(dim, start, min(step, extent.shape[dim] - start)), measure, most
        )
