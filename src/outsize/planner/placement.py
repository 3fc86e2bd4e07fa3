"""Gives each KV layer and each slab a home."""

from collections.abc import Sequence

from outsize.planner.inputs import SlabShape
from outsize.planner.kv import KVSizes
from outsize.planner.plan import MemoryItem, Tier
from outsize.utils.units import MiB

_SLAB_ALIGNMENT = 256


def padded(num_bytes: int) -> int:
    """What a resident slab takes."""
    return -(-num_bytes // _SLAB_ALIGNMENT) * _SLAB_ALIGNMENT


def spread(index: int) -> float:
    """Sorted by this, any first few lie evenly over a pass, so that the disk never idles."""
    return index * 0.6180339887498949 % 1


class Placement:
    """Starts with everything on disk. The KV cache goes first into each tier, since it is written as well as read."""

    def __init__(
        self, slabs: Sequence[SlabShape], kv: KVSizes, near: Tier, may_spill: bool
    ) -> None:
        self._slabs, self._kv, self._near = slabs, kv, near
        self._spills = may_spill and sum(kv.near_bytes) > kv.staging_bytes
        self.tiers = [Tier.DISK] * len(slabs)
        self.kv_tiers = [Tier.DISK if self._spills else near] * len(kv.near_bytes)

    def min_bytes(self, tier: Tier) -> int:
        """Of the KV cache."""
        if self._spills:
            return self._kv.staging_bytes if tier in (self._near, Tier.RAM) else 0
        return sum(self._kv.near_bytes) if tier is self._near else 0

    def fill(self, tier: Tier, room_bytes: int, ring_bytes: int) -> None:
        """Moves what it can from disk to `tier`. Where all that streams could stay, its buffers' room is used too."""
        if self._spills:
            sizes = self._kv.near_bytes if tier is self._near else self._kv.far_bytes
            layers = sorted(
                (index for index, home in enumerate(self.kv_tiers) if home is Tier.DISK), key=spread
            )
            if sum(sizes[index] for index in layers) <= room_bytes + self._kv.staging_bytes:
                room_bytes += self._kv.staging_bytes
            room_bytes = _move(
                self.kv_tiers, [(index, sizes[index]) for index in layers], tier, room_bytes
            )
            if Tier.DISK in self.kv_tiers:
                return
        slabs = self._slabs
        order = sorted(range(len(slabs)), key=lambda index: (-slabs[index].share, spread(index)))
        waiting = [
            (index, padded(slabs[index].num_bytes))
            for index in order
            if self.tiers[index] is Tier.DISK
        ]
        if (
            sum(num_bytes for index, num_bytes in waiting if slabs[index].share)
            <= room_bytes + ring_bytes
        ):
            room_bytes += ring_bytes
        _move(self.tiers, waiting, tier, room_bytes)

    def parts(self) -> list[MemoryItem]:
        kv, near = self._kv, self._near
        parts = [
            MemoryItem(home, "weights", padded(s.num_bytes))
            for s, home in zip(self._slabs, self.tiers, strict=True)
        ]
        for home, near_bytes, far_bytes in zip(
            self.kv_tiers, kv.near_bytes, kv.far_bytes, strict=True
        ):
            parts.append(MemoryItem(home, "KV cache", near_bytes if home is near else far_bytes))
        staging = {Tier.RAM} if Tier.DISK in self.kv_tiers else set()
        staging |= {near} if set(self.kv_tiers) - {near} else set()
        return parts + [
            MemoryItem(tier, "read-ahead", kv.staging_bytes) for tier in sorted(staging)
        ]

    def disk_bytes(self, with_weights: bool) -> int:
        """Of scratch files, with a little for the file system's own use."""
        on_disk = (
            p for p in self.parts() if p.tier is Tier.DISK and (with_weights or p.name != "weights")
        )
        num_bytes = sum(part.num_bytes for part in on_disk)
        return num_bytes and num_bytes + num_bytes // 500 + MiB


def _move(
    tiers: list[Tier], waiting: Sequence[tuple[int, int]], tier: Tier, room_bytes: int
) -> int:
    for index, num_bytes in waiting:
        if num_bytes > room_bytes:
            break
        tiers[index], room_bytes = tier, room_bytes - num_bytes
    return room_bytes
