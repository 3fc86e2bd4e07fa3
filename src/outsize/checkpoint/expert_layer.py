"""Describes where one layer's experts are stored, without keeping an object for each of them."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import zip_longest
from math import prod
from typing import NamedTuple

from outsize.checkpoint.quant_layout import PackedExtent
from outsize.checkpoint.slabs import cut
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.checkpoint.weight_files import ALIGNMENT
from outsize.planner.inputs import ExpertShape
from outsize.utils.integers import round_up
from outsize.utils.units import KiB

MIN_DIRECT_BYTES = 64 * KiB
"""A smaller part is read through the page cache, since padding it to pages would waste too much."""

_PART_ALIGNMENT_BYTES = 64


class ExpertWeight(NamedTuple):
    """One part of an expert: one of its matrices, or some rows of one, such as its gate."""

    stack: str
    """The name of the 3-D weight that has this matrix for every expert."""
    extent: Extent


class FileRange(NamedTuple):
    """Consecutive bytes of a file."""

    file: str
    offset: int
    num_bytes: int


class ExpertLayer:
    """The stacked weights of one module of experts. An expert is read and cached as a whole.

    Args:
        name: The module's name.
        stacks: Its weights of [experts, rows, columns], by name, in the order of their use.
        share: The share of tokens that choose any one expert.
        slab_bytes: The most that a slab should take, if an expert has to stream in slabs.
    """

    def __init__(
        self, name: str, stacks: Mapping[str, StoredTensor], share: float, slab_bytes: int
    ) -> None:
        self.name = name
        self.stacks = stacks
        self.share = share
        self.num_experts = next(iter(stacks.values())).shape[0]
        self._slab_bytes = slab_bytes
        self._stacked = [
            ExpertWeight(stack, extent)
            for stack, tensor in stacks.items()
            for extent in tensor.extents
        ]
        self._by_expert = self._sort_by_expert()

        samples = [self.parts(expert) for expert in self._sample_experts()]
        sizes = [[part.extent.num_bytes for part in parts] for parts in samples]
        self.part_bytes = [max(each) for each in zip_longest(*sizes, fillvalue=0)]
        """The most that each part of any expert takes."""
        self.is_uniform = len({tuple(map(_format_of, parts)) for parts in samples}) == 1
        """Whether the experts differ only in their values."""

    def _sort_by_expert(self) -> list[list[ExpertWeight]] | None:
        """Return the extents that hold each expert, or None if all of them hold every expert."""
        if all(extent.shape[0] == self.num_experts for _, extent in self._stacked):
            return None
        by_expert: list[list[ExpertWeight]] = [[] for _ in range(self.num_experts)]
        for stacked in self._stacked:
            for expert in range(self.num_experts)[stacked.extent.place[0]]:
                by_expert[expert].append(stacked)
        return by_expert

    def _sample_experts(self) -> list[int]:
        """Return experts among which is one of every size and format."""
        if self._by_expert:
            return list(range(self.num_experts))
        return sorted({0, min(1, self.num_experts - 1), self.num_experts - 1})

    def num_parts(self, expert: int) -> int:
        """Return how many parts an expert is stored in."""
        return len(self._by_expert[expert] if self._by_expert else self._stacked)

    def part(self, expert: int, index: int) -> ExpertWeight:
        """Return one of an expert's parts, as a 2-D extent."""
        stack, stacked = (self._by_expert[expert] if self._by_expert else self._stacked)[index]
        return ExpertWeight(stack, stacked.select(expert - stacked.origin[0]))

    def parts(self, expert: int) -> list[ExpertWeight]:
        """Return all of an expert's parts, in the order of their use."""
        return [self.part(expert, index) for index in range(self.num_parts(expert))]

    def file_ranges(self, expert: int) -> list[FileRange] | None:
        """Return the bytes of each of an expert's parts, or None if one is not a single range."""
        if self._by_expert or self.num_experts < 2:
            return self._find_ranges(expert)
        first_ranges, second_ranges = self._first_ranges
        if first_ranges is None or second_ranges is None or not self.is_uniform:
            return None
        return [
            FileRange(file, offset + expert * (second.offset - offset), num_bytes)
            for (file, offset, num_bytes), second in zip(first_ranges, second_ranges, strict=True)
        ]

    @cached_property
    def _first_ranges(self) -> list[list[FileRange] | None]:
        """Those of the first two experts. In a stack, the others follow at the same distance."""
        return [self._find_ranges(0), self._find_ranges(1)]

    def _find_ranges(self, expert: int) -> list[FileRange] | None:
        ranges = []
        for _, extent in self.parts(expert):
            (stored, _), *other_reads = extent.reads
            if other_reads or stored.pitch or stored.offset % stored.dtype.itemsize:
                return None
            ranges.append(FileRange(stored.file, stored.offset, stored.num_bytes))
        return ranges

    def slabs(self, expert: int) -> Iterator[ExpertWeight]:
        """Yield an expert's parts, cut small enough for the prefetch ring."""
        for stack, extent in self.parts(expert):
            for slab in cut(extent, self._slab_bytes):
                yield ExpertWeight(stack, slab)

    @property
    def extents(self) -> list[Extent]:
        """The 3-D extents that hold all of the experts between them."""
        return [extent for _, extent in self._stacked]

    def part_offsets(self, *, is_padded: bool) -> list[int]:
        """Return where each part's room begins in a slot of the cache, and then the slot's size.

        In a padded slot, each large part has whole pages to itself, as a direct read needs them.
        """
        has_pages = is_padded and max(self.part_bytes) >= MIN_DIRECT_BYTES
        offsets = [0]
        for num_bytes in self.part_bytes:
            if has_pages:
                room_bytes = round_up(num_bytes, ALIGNMENT) + ALIGNMENT
            else:
                room_bytes = round_up(num_bytes, _PART_ALIGNMENT_BYTES)
            offsets.append(offsets[-1] + room_bytes)
        return offsets

    def shape(self) -> ExpertShape:
        """Return what the planner needs to know of this layer."""
        slabs = [slab for expert in self._sample_experts() for _, slab in self.slabs(expert)]
        return ExpertShape(
            num_experts=self.num_experts,
            share=self.share,
            num_weights=sum(prod(tensor.shape[1:]) for tensor in self.stacks.values()),
            num_bytes=sum(self.part_bytes),
            packed_slot_bytes=self.part_offsets(is_padded=False)[-1],
            padded_slot_bytes=self.part_offsets(is_padded=True)[-1],
            max_slab_bytes=max(slab.num_bytes for slab in slabs),
        )

    @property
    def num_bytes(self) -> int:
        """The size of all its experts."""
        return self.num_experts * sum(self.part_bytes)


def _format_of(part: ExpertWeight) -> tuple[object, ...]:
    """Return all that a kernel needs to know of a part, other than where it is."""
    stack, extent = part
    packing = extent.packing.name if isinstance(extent, PackedExtent) else None
    reads = [(raw.dtype, raw.shape) for raw, _ in extent.reads]
    return (stack, extent.shape, extent.strides, extent.origin, packing, *reads)
