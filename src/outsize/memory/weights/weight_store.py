"""Gives each slab its home, and brings it to the processor when asked."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate

import torch

from outsize.backend.device.base import Accelerator
from outsize.backend.device.host import HostBuffer, allocate_host
from outsize.checkpoint.random_weights import RandomFiles
from outsize.checkpoint.stored_tensor import Extent
from outsize.checkpoint.weight_files import WeightFiles
from outsize.memory.prefetch_ring import PrefetchRing, Slot
from outsize.memory.weights.disk_stream import DiskStream
from outsize.memory.weights.expert_cache_policy import ExpertCachePolicy
from outsize.planner.placement import padded
from outsize.planner.plan import ExecutionLayout, Tier
from outsize.planner.planner import RING_SLOTS
from outsize.utils.reporter import Advance

_MAX_WASTE = 0.1


def _share_out(arena: torch.Tensor, slabs: Sequence[Extent]) -> dict[Extent, torch.Tensor]:
    starts = accumulate((padded(slab.num_bytes) for slab in slabs), initial=0)
    return {
        slab: arena[start : start + slab.num_bytes]
        for slab, start in zip(slabs, starts, strict=False)
    }


class WeightStore:
    """Allocates everything that the layout names for weights, once. `cycle` is the order in which a pass multiplies."""

    def __init__(
        self,
        files: WeightFiles,
        tiers: Mapping[Extent, Tier],
        cycle: Sequence[Extent],
        shares: Mapping[Extent, float],
        layout: ExecutionLayout,
        gpu: Accelerator | None,
    ) -> None:
        self.files, self._cycle, self._layout, self._gpu = files, cycle, layout, gpu
        self._routed = {slab: share for slab, share in shares.items() if 0 < share < 1}
        self._min_share = min(self._routed.values(), default=1)
        far_experts = [slab for slab in self._routed if tiers[slab] is Tier.DISK]
        for path in {raw.file for slab in far_experts for raw, _ in slab.reads}:
            files[path].stop_reading_ahead()
        adapts = (
            far_experts and not gpu and not isinstance(files, RandomFiles)
        )  # which hold only the streamed slabs
        self._popularity = ExpertCachePolicy(self._routed) if adapts else None
        self.multiplies_in_ram = False
        """Whether this pass has the CPU multiply what is in RAM, beside a GPU."""
        in_ram, in_vram = (
            [slab for slab in tiers if tiers[slab] is tier] for tier in (Tier.RAM, Tier.VRAM)
        )
        self._arena = HostBuffer(sum(padded(slab.num_bytes) for slab in in_ram))
        self.in_ram = _share_out(self._arena.tensor, in_ram)
        self.resident = self.in_ram
        """The slabs that are beside the processor already."""
        staging = allocate_host(layout.ram_slots * layout.slot_bytes)
        self._ram_slots = staging.view(-1, layout.slot_bytes).unbind()
        self._stream_from_disk(
            [slab for slab in cycle if tiers[slab] is Tier.DISK or self._may_move(slab)]
        )
        if gpu:
            gpu.pin(self._arena.tensor)
            gpu.pin(staging)
            self.resident = _share_out(
                gpu.allocate(sum(padded(slab.num_bytes) for slab in in_vram)), in_vram
            )
            slots = (
                gpu.allocate(layout.vram_slots * layout.slot_bytes)
                .view(-1, layout.slot_bytes)
                .unbind()
            )
            far = [slab for slab in cycle if slab not in self.resident]
            self.ring = PrefetchRing(far, slots, self._copy, 1, gpu.fence, self._routed)

    @property
    def adapts(self) -> bool:
        """Whether experts change places."""
        return self._popularity is not None

    def _may_move(self, slab: Extent) -> bool:
        return self.adapts and slab in self._routed

    def _stream_from_disk(self, cycle: Sequence[Extent]) -> None:
        self.disk = DiskStream(self.files, cycle, self._ram_slots, self._layout.io, self._routed)
        self.ring = self.disk.ring
        self.ring.unwanted = self.in_ram

    def begin_pass(self, num_tokens: int) -> None:
        """Experts are read before they are chosen only if nearly all will be."""
        self.disk.begin_pass()
        self.ring.is_patient = self.disk.ring.is_patient = (
            1 - self._min_share
        ) ** num_tokens > _MAX_WASTE
        if self._popularity:
            self._popularity.begin_pass(self.in_ram)
        if self._gpu:
            self.multiplies_in_ram = num_tokens <= self._layout.cpu_tokens
            self.ring.unwanted = self.in_ram if self.multiplies_in_ram else ()

    def expect(self, chosen: Sequence[Extent], among: Sequence[Extent]) -> None:
        """`PrefetchRing.expect`."""
        if not self.streams or among[0] not in self._routed:
            return
        if self._popularity and self.ring.is_patient:
            self._popularity.count(chosen)
        if self._gpu:
            self.ring.between_fills(partial(self.disk.ring.expect, chosen, among))
        self.ring.expect(chosen, among)

    def promote(self, slab: Extent, data: torch.Tensor) -> Extent | None:
        """Keeps a slab that has just been read, if it has earned another's place. Returns that other."""
        idle = (
            self._popularity.displaced_by(slab)
            if self._popularity and self.ring.is_patient
            else None
        )
        if idle is None or idle not in self.in_ram or self.ring.is_holding:
            return None
        self.in_ram[slab] = self.in_ram.pop(idle).copy_(data)
        return idle

    @property
    def streams(self) -> bool:
        return bool(self._layout.vram_slots if self._gpu else self._ram_slots)

    def load(self, advance: Advance) -> None:
        """Reads the resident slabs. It takes no memory beyond the layout's."""
        pool = ThreadPoolExecutor(3)
        try:
            reads = pool.map(self.files.read, self.in_ram, self.in_ram.values())
            for slab, _ in zip(self.in_ram, reads, strict=True):
                advance(slab.num_bytes)
        finally:
            pool.shutdown(cancel_futures=True)
        if self._gpu:
            staging = self._ram_slots[0]
            for slab, data in self.resident.items():
                for raw, at in slab.reads:
                    for start in range(
                        0, raw.num_bytes, len(staging)
                    ):  # a table that is read by row can exceed a slot
                        piece = data[at:][start : min(raw.num_bytes, start + len(staging))]
                        run = Extent.dense(raw.file, raw.offset + start, torch.uint8, piece.shape)
                        self.files.read(raw if len(piece) == raw.num_bytes else run, staging)
                        self._gpu.copy(piece, staging[: len(piece)]).synchronize()
                advance(slab.num_bytes)

    def _copy(self, slab: Extent, slot: Slot) -> torch.Tensor:
        assert self._gpu
        data, from_disk = slot.buffer[: slab.num_bytes], slab not in self.in_ram
        source = self.disk.ring.acquire(slab) if from_disk else self.in_ram[slab]
        self._gpu.copy(data, source, after=slot.last_use).synchronize()
        if from_disk:
            self.disk.ring.release()
        return data

    def holding(self, slabs: Sequence[Extent]) -> AbstractContextManager[None]:
        streamed = [
            slab
            for slab in dict.fromkeys(slabs)
            if not (slab in self.resident or slab in self.ring.unwanted)
        ]
        return self.ring.holding(streamed) if streamed else nullcontext()

    def shed(self, num_bytes: int) -> int:
        """Streams about this much more from disk, and returns the RAM. Call it between passes, with no GPU."""
        slabs = [slab for slab in self.in_ram if slab.num_bytes < self._layout.slot_bytes]
        ring_bytes = 0 if self._ram_slots else RING_SLOTS * self._layout.slot_bytes
        total_bytes = sum(slab.num_bytes for slab in slabs)
        if total_bytes <= 2 * ring_bytes:
            return 0
        freed_bytes = seen_bytes = 0
        for slab in slabs:  # evenly over the pass
            seen_bytes += slab.num_bytes
            if freed_bytes * total_bytes < seen_bytes * (num_bytes + ring_bytes):
                self._arena.give_back(self.in_ram.pop(slab))
                freed_bytes += slab.num_bytes
        self.disk.ring.close()
        if ring_bytes:
            self._ram_slots = allocate_host(ring_bytes).view(RING_SLOTS, -1).unbind()
        bytes_read = self.disk.bytes_read
        self._stream_from_disk(
            [slab for slab in self._cycle if slab not in self.in_ram or self._may_move(slab)]
        )
        self.disk.count(bytes_read)
        return freed_bytes - ring_bytes

    def close(self) -> None:
        self.ring.close()
        self.disk.ring.close()
