"""What packed mode caches besides keys and values: recurrent states, and sparse layers' indexes.

Both are arrays of equal slots. A state has a slot for each sequence, and a few spare ones. An index
has a slot for each group of tokens, which lies in the KV page of the group's last token. So an
index is shared and freed along with the keys.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch

from outsize.backend.device.base import Accelerator
from outsize.backend.device.host import allocate_host
from outsize.backend.kernels.recurrent import NO_SLOT, StateSegments
from outsize.checkpoint.scratch_file import ScratchFile
from outsize.memory.kv_cache.page_stores import consecutive_runs
from outsize.planner.kv import PAGE_SHIFT, PAGE_TOKENS
from outsize.planner.plan import KVLayout, Tier
from outsize.utils.integers import ceil_div, round_up
from outsize.utils.units import MiB

_ALIGNMENT_BYTES = 64
_TRANSFER_BYTES = 4 * MiB  # The most that passes through RAM at once, between disk and a GPU.


class SlotArrayId(NamedTuple):
    """Names one of a layer's arrays, such as its convolution's window."""

    layer: int
    name: str


class SlotShape(NamedTuple):
    """What one slot of an array holds."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    group_tokens: int | None = None
    """How many tokens a slot of an index stands for. A state has None."""

    @property
    def num_bytes(self) -> int:
        """The bytes of one slot."""
        return prod(self.shape) * self.dtype.itemsize

    @property
    def slots_per_page(self) -> int:
        """How many of an index's groups can end in one KV page."""
        assert self.group_tokens
        return ceil_div(PAGE_TOKENS, self.group_tokens)

    @property
    def planned_bytes(self) -> int:
        """What a plan counts for each slot of a state, or for each page of an index."""
        num_slots = self.slots_per_page if self.group_tokens else 1
        return round_up(num_slots * self.num_bytes, _ALIGNMENT_BYTES)

    def slots_of_groups(self, pages: Sequence[int], groups: range) -> torch.Tensor:
        """Return where an index keeps some groups of the sequence that has `pages`."""
        assert self.group_tokens
        last_tokens = torch.arange(groups.start + 1, groups.stop + 1) * self.group_tokens - 1
        first_slots = torch.tensor(pages)[last_tokens >> PAGE_SHIFT] * self.slots_per_page
        return first_slots + last_tokens % PAGE_TOKENS // self.group_tokens


class SlotCache:
    """Allocates every array once, in the tier that the plan gave it.

    The layout lists the tiers of the arrays last, after those of the layers of keys and values.
    """

    def __init__(
        self,
        shapes: Mapping[SlotArrayId, SlotShape],
        layout: KVLayout,
        gpu: Accelerator | None,
        scratch: Path,
    ) -> None:
        self.shapes = shapes
        self.file: ScratchFile | None = None
        self.bytes_read = 0
        """From disk."""
        self._gpu = gpu
        self._device = gpu.torch_device if gpu else torch.device("cpu")
        self._layout = layout
        self._in_memory: dict[SlotArrayId, torch.Tensor] = {}
        self._file_offsets: dict[SlotArrayId, int] = {}

        own_tiers = layout.tiers[len(layout.tiers) - len(shapes) :]
        tiers = dict(zip(shapes, own_tiers, strict=True))
        nearest_tier = Tier.VRAM if gpu else Tier.RAM
        self._spilled = {array for array, tier in tiers.items() if tier is not nearest_tier}
        for tier in set(own_tiers):
            arrays = [array for array in shapes if tiers[array] is tier]
            if tier is Tier.DISK:
                self._store_on_disk(arrays, scratch)
            else:
                self._store_in_memory(arrays, tier)

    def _num_slots(self, array: SlotArrayId) -> int:
        shape = self.shapes[array]
        if shape.group_tokens:
            return self._layout.pools[None].num_pages * shape.slots_per_page
        return self._layout.num_sequence_caches

    def _array_bytes(self, array: SlotArrayId) -> int:
        return self._num_slots(array) * self.shapes[array].num_bytes

    def _store_in_memory(self, arrays: Sequence[SlotArrayId], tier: Tier) -> None:
        sizes = [round_up(self._array_bytes(array), _ALIGNMENT_BYTES) for array in arrays]
        if self._gpu and tier is Tier.VRAM:
            arena = self._gpu.allocate(sum(sizes))
        else:
            arena = allocate_host(sum(sizes))
        for array, padded in zip(arrays, arena.split(sizes), strict=True):
            shape = self.shapes[array]
            values = padded[: self._array_bytes(array)].view(shape.dtype)
            self._in_memory[array] = values.view(self._num_slots(array), *shape.shape)

    def _store_on_disk(self, arrays: Sequence[SlotArrayId], scratch: Path) -> None:
        num_bytes = 0
        for array in arrays:
            self._file_offsets[array] = num_bytes
            num_bytes += self._array_bytes(array)
        self.file = ScratchFile(scratch, num_bytes)

    def read(self, array: SlotArrayId, slots: torch.Tensor) -> torch.Tensor:
        """Return a copy of some slots, beside the processor. `slots` is on the CPU."""
        if array not in self._spilled:
            return self._in_memory[array].index_select(0, slots.to(self._device))
        shape = self.shapes[array]
        values = torch.empty((len(slots), *shape.shape), dtype=shape.dtype, device=self._device)
        for first_slot, part in self._transfers(array, slots, values):
            if array in self._in_memory:
                part.copy_(self._in_memory[array][first_slot : first_slot + len(part)])
                continue
            assert self.file
            in_ram = torch.empty_like(part, device="cpu") if self._gpu else part
            self.file.read(self._file_offset(array, first_slot), _as_bytes(in_ram))
            self.bytes_read += in_ram.nbytes
            part.copy_(in_ram)
        return values

    def write(self, array: SlotArrayId, slots: torch.Tensor, values: torch.Tensor) -> None:
        """Put one of `values` in each of `slots`, which is on the CPU."""
        if array not in self._spilled:
            self._in_memory[array].index_copy_(0, slots.to(self._device), values.to(self._device))
            return
        for first_slot, part in self._transfers(array, slots, values):
            if array in self._in_memory:
                self._in_memory[array][first_slot : first_slot + len(part)] = part
            else:
                assert self.file
                in_ram = part.cpu().contiguous()
                self.file.write(self._file_offset(array, first_slot), _as_bytes(in_ram))

    def _transfers(
        self, array: SlotArrayId, slots: torch.Tensor, values: torch.Tensor
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Cut `values` into parts that lie in consecutive slots, each with its first slot."""
        max_slots = max(1, _TRANSFER_BYTES // self.shapes[array].num_bytes)
        for run in consecutive_runs(slots.tolist()):
            run_values = values[run.start : run.start + run.length]
            for index, part in enumerate(run_values.split(max_slots)):
                yield run.first + index * max_slots, part

    def _file_offset(self, array: SlotArrayId, slot: int) -> int:
        return self._file_offsets[array] + slot * self.shapes[array].num_bytes

    @contextmanager
    def editing_states(
        self, array: SlotArrayId, segments: StateSegments
    ) -> Iterator[tuple[torch.Tensor, StateSegments]]:
        """Yield states beside the processor for a kernel to update, and their segments."""
        if array not in self._spilled:
            yield self._in_memory[array], segments
            return
        targets = {segment.target for segment in segments}
        sources = {segment.source for segment in segments} - {NO_SLOT}
        slots = [*sorted(targets), *sorted(sources - targets)]
        index_of = {slot: index for index, slot in enumerate(slots)} | {NO_SLOT: NO_SLOT}
        renumbered = [
            segment._replace(source=index_of[segment.source], target=index_of[segment.target])
            for segment in segments
        ]
        states = self.read(array, torch.tensor(slots))
        yield states, StateSegments(renumbered)
        self.write(array, torch.tensor(slots[: len(targets)]), states[: len(targets)])

    def close(self) -> None:
        """Close the scratch file."""
        if self.file:
            self.file.close()


def _as_bytes(values: torch.Tensor) -> torch.Tensor:
    return values.view(-1).view(torch.uint8)
