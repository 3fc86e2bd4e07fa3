"""Keeps each slab in the tier that the plan gave it, and brings it to the processor when asked."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch

from outsize.backend.device.base import Accelerator
from outsize.backend.device.host import HostBuffer, allocate_host
from outsize.checkpoint.stored_tensor import Extent
from outsize.checkpoint.weight_files import WeightFiles
from outsize.memory.prefetch_ring import PrefetchRing, Slot
from outsize.memory.weights.disk_stream import DiskStream
from outsize.planner.placement import padded
from outsize.planner.plan import ExecutionLayout, Tier
from outsize.planner.planner import RING_SLOTS
from outsize.utils.reporter import Advance

_NUM_LOADING_THREADS = 3


class WeightStore:
    """Allocates, once, all the memory that the layout gives to weights.

    A slab is either in `resident`, or has to be acquired from `ring`. Without a GPU, that ring
    reads from disk. With one, it copies to VRAM from RAM, or from a second ring that reads.

    Args:
        files: Where the slabs are read from.
        tiers: The tier of every slab.
        cycle: The slabs, in the order in which a forward step multiplies by them.
        layout: The number and size of the rings' slots, and how to read.
        gpu: The GPU that multiplies, if there is one.
    """

    def __init__(
        self,
        files: WeightFiles,
        tiers: Mapping[Extent, Tier],
        cycle: Sequence[Extent],
        layout: ExecutionLayout,
        gpu: Accelerator | None,
    ) -> None:
        self.files = files
        self._cycle = cycle
        self._layout = layout
        self._gpu = gpu
        self.cpu_multiplies = False
        """Whether, beside a GPU, the CPU multiplies by the slabs in RAM in this forward step."""

        ram_slabs = [slab for slab, tier in tiers.items() if tier is Tier.RAM]
        self._ram_arena = HostBuffer(_arena_bytes(ram_slabs))
        self.in_ram = _divide_arena(self._ram_arena.tensor, ram_slabs)
        """The bytes of each slab that is kept in RAM."""
        self.resident = self.in_ram
        """The bytes of each slab that is kept beside the processor: in VRAM, if there is a GPU."""
        staging = allocate_host(layout.ram_slots * layout.slot_bytes)
        self._ram_slots = staging.view(-1, layout.slot_bytes).unbind()
        self._open_disk_stream([slab for slab in cycle if tiers[slab] is Tier.DISK])
        if gpu:
            gpu.pin(staging)
            gpu.pin(self._ram_arena.tensor, in_pieces=True)
            self._allocate_vram(gpu, [slab for slab, tier in tiers.items() if tier is Tier.VRAM])

    def _open_disk_stream(self, cycle: Sequence[Extent]) -> None:
        self.disk = DiskStream(
            files=self.files,
            cycle=cycle,
            buffers=self._ram_slots,
            io=self._layout.io,
        )
        self.ring = self.disk.ring
        self.ring.skipped = self.in_ram

    def _allocate_vram(self, gpu: Accelerator, vram_slabs: Sequence[Extent]) -> None:
        """Make room for the resident slabs, and for the ring that brings the others to the GPU."""
        slot_bytes = self._layout.slot_bytes
        self.resident = _divide_arena(gpu.allocate(_arena_bytes(vram_slabs)), vram_slabs)
        slots = gpu.allocate(self._layout.vram_slots * slot_bytes).view(-1, slot_bytes).unbind()
        self.ring = PrefetchRing(
            cycle=[slab for slab in self._cycle if slab not in self.resident],
            buffers=slots,
            fill=self._copy_to_gpu,
            num_workers=1,
            fence=gpu.fence,
        )

    def _copy_to_gpu(self, slab: Extent, slot: Slot) -> torch.Tensor:
        assert self._gpu
        target = slot.buffer[: slab.num_bytes]
        is_on_disk = slab not in self.in_ram
        source = self.disk.ring.acquire(slab) if is_on_disk else self.in_ram[slab]
        self._gpu.copy(target, source, after=slot.last_use).synchronize()
        if is_on_disk:
            self.disk.ring.release()
        return target

    def load(self, advance: Advance) -> None:
        """Read the slabs that are kept in RAM and VRAM, taking no memory beyond the layout's."""
        pool = ThreadPoolExecutor(_NUM_LOADING_THREADS)
        try:
            reads = pool.map(self.files.read, self.in_ram, self.in_ram.values())
            for slab, _ in zip(self.in_ram, reads, strict=True):
                advance(slab.num_bytes)
        finally:
            pool.shutdown(cancel_futures=True)
        if self._gpu:
            for slab, data in self.resident.items():
                self.load_to_gpu(slab, data)
                advance(slab.num_bytes)

    def load_to_gpu(self, slab: Extent, target: torch.Tensor) -> None:
        """Read a plain or packed slab to the start of `target`, in VRAM, while loading."""
        assert self._gpu
        for extent, offset in slab.reads:
            self._load_extent(self._gpu, extent, target[offset:][: extent.num_bytes])

    def _load_extent(self, gpu: Accelerator, extent: Extent, target: torch.Tensor) -> None:
        """Read an extent into VRAM through one slot, which an embedding's slab can exceed."""
        staging = self._ram_slots[0]
        for start in range(0, extent.num_bytes, len(staging)):
            piece = target[start : start + len(staging)]
            source = extent
            if len(piece) < extent.num_bytes:
                source = Extent.dense(extent.file, extent.offset + start, torch.uint8, piece.shape)
            self.files.read(source, staging)
            gpu.copy(piece, staging[: len(piece)]).synchronize()

    def begin_step(self, num_tokens: int) -> None:
        """Choose how to read, and where to multiply, in a step of so many tokens."""
        self.disk.begin_step()
        if self._gpu:
            self.cpu_multiplies = num_tokens <= self._layout.cpu_tokens
            self.ring.skipped = self.in_ram if self.cpu_multiplies else ()

    def expect(self, slabs: Sequence[Extent]) -> None:
        """Start to stream slabs that are in no tier's plan, ahead of those that are."""
        if self._gpu:
            # Only the worker that copies to the GPU may use the disk's ring.
            self.ring.run_between_fills(partial(self.disk.ring.expect, slabs))
        self.ring.expect(slabs)

    @property
    def gpu(self) -> Accelerator | None:
        """The GPU that multiplies, if there is one."""
        return self._gpu

    @property
    def holds_all_matrices(self) -> bool:
        """Whether every slab that is multiplied by is resident."""
        return all(slab in self.resident for slab in self._cycle)

    def holding(self, slabs: Sequence[Extent]) -> AbstractContextManager[None]:
        """Return a context in which those of `slabs` that are streamed stay in the ring."""
        streamed = [
            slab
            for slab in dict.fromkeys(slabs)
            if slab not in self.resident and slab not in self.ring.skipped
        ]
        return self.ring.holding(streamed) if streamed else nullcontext()

    def shed(self, num_bytes: int) -> int:
        """Give back about `num_bytes` of RAM by streaming more slabs. Return the bytes freed.

        Call it between forward steps, and only without a GPU.
        """
        candidates = [slab for slab in self.in_ram if slab.num_bytes < self._layout.slot_bytes]
        new_ring_bytes = 0 if self._ram_slots else RING_SLOTS * self._layout.slot_bytes
        if sum(slab.num_bytes for slab in candidates) <= 2 * new_ring_bytes:
            return 0
        freed_bytes = self._free_evenly(candidates, num_bytes + new_ring_bytes)
        self.disk.ring.close()
        if new_ring_bytes:
            self._ram_slots = allocate_host(new_ring_bytes).view(RING_SLOTS, -1).unbind()
        bytes_read = self.disk.bytes_read
        self._open_disk_stream([slab for slab in self._cycle if slab not in self.in_ram])
        self.disk.add_bytes_read(bytes_read)
        return freed_bytes - new_ring_bytes

    def _free_evenly(self, slabs: Sequence[Extent], wanted_bytes: int) -> int:
        """Free some of `slabs`, spread evenly over the forward step. Return the bytes freed."""
        total_bytes = sum(slab.num_bytes for slab in slabs)
        freed_bytes = 0
        seen_bytes = 0
        for slab in slabs:
            seen_bytes += slab.num_bytes
            if freed_bytes * total_bytes < seen_bytes * wanted_bytes:
                self._ram_arena.give_back(self.in_ram.pop(slab))
                freed_bytes += slab.num_bytes
        return freed_bytes

    def close(self) -> None:
        """Stop the threads that fetch slabs."""
        self.ring.close()
        self.disk.ring.close()


def _arena_bytes(slabs: Sequence[Extent]) -> int:
    return sum(padded(slab.num_bytes) for slab in slabs)


def _divide_arena(arena: torch.Tensor, slabs: Sequence[Extent]) -> dict[Extent, torch.Tensor]:
    """Return each slab's part of `arena`, laying them out one after another."""
    parts = {}
    start = 0
    for slab in slabs:
        parts[slab] = arena[start : start + slab.num_bytes]
        start += padded(slab.num_bytes)
    return parts
