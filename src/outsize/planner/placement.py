"""Assigns each layer of the KV cache and each slab of weights to a tier."""

from collections import Counter
from collections.abc import Sequence

from outsize.planner import experts
from outsize.planner.hardware import Hardware
from outsize.planner.inputs import ModelShapes
from outsize.planner.kv import KVSizes
from outsize.planner.plan import ExpertPool, MemoryItem, Tier
from outsize.utils.integers import round_up
from outsize.utils.units import MiB

_SLAB_ALIGNMENT_BYTES = 256
_INVERSE_GOLDEN_RATIO = 0.6180339887498949


def device_tier(hardware: Hardware) -> Tier:
    """Return the tier that the model computes in: VRAM with a GPU, and otherwise RAM."""
    return Tier.VRAM if hardware.gpu else Tier.RAM


def padded(num_bytes: int) -> int:
    """Return the memory that a resident slab of `num_bytes` takes, with its alignment."""
    return round_up(num_bytes, _SLAB_ALIGNMENT_BYTES)


def spread_key(index: int) -> float:
    """Return a sort key under which any first few indices lie evenly over the whole range.

    Resident weights that are chosen in this order alternate with streamed ones, so the disk never
    idles during a forward step.
    """
    return index * _INVERSE_GOLDEN_RATIO % 1


def with_file_overhead(num_bytes: int) -> int:
    """Return the disk space for `num_bytes` of scratch files, with the file system's own use."""
    return num_bytes + num_bytes // 500 + MiB


class Placement:
    """The tier of every slab and KV layer, while a plan is being made.

    Everything starts on disk, and `fill` moves it up. The KV cache goes into each tier before the
    weights do, since it is written as well as read.
    """

    def __init__(
        self, shapes: ModelShapes, kv: KVSizes, device: Tier, *, may_offload_kv: bool
    ) -> None:
        self._slabs = shapes.slabs
        self._experts = shapes.experts
        self.all_experts_bytes = sum(each.num_experts * each.num_bytes for each in shapes.experts)
        self.expert_pools: dict[Tier, tuple[ExpertPool, ...]] = {Tier.VRAM: (), Tier.RAM: ()}
        self._kv = kv
        self._device = device
        # A cache that is smaller than the buffers for offloading it always stays on the device.
        self._offloads_kv = may_offload_kv and sum(kv.device_bytes) > kv.staging_bytes
        first_kv_tier = Tier.DISK if self._offloads_kv else device
        self.slab_tiers = [Tier.DISK] * len(shapes.slabs)
        self.kv_tiers = [first_kv_tier] * len(kv.device_bytes)

    def min_kv_bytes(self, tier: Tier) -> int:
        """Return the least memory that the KV cache needs in `tier`."""
        if self._offloads_kv:
            return self._kv.staging_bytes if tier in (self._device, Tier.RAM) else 0
        return sum(self._kv.device_bytes) if tier is self._device else 0

    def fill(self, tier: Tier, room_bytes: int, ring_bytes: int) -> None:
        """Move KV layers, and then slabs, from disk to `tier` while they fit in `room_bytes`.

        `ring_bytes` is what has been set aside in the tier for streaming weights. Streaming needs
        no buffers if everything can stay, so their room is used too when that makes it possible.
        """
        if self._offloads_kv:
            room_bytes = self._fill_with_kv(tier, room_bytes)
            if Tier.DISK in self.kv_tiers:
                return
        self._fill_with_weights(tier, room_bytes, ring_bytes)

    def _fill_with_kv(self, tier: Tier, room_bytes: int) -> int:
        """Move KV layers to `tier`, and return the room that is left."""
        sizes = self._kv.device_bytes if tier is self._device else self._kv.offloaded_bytes
        on_disk = sorted(_indices_on_disk(self.kv_tiers), key=spread_key)
        if sum(sizes[index] for index in on_disk) <= room_bytes + self._kv.staging_bytes:
            room_bytes += self._kv.staging_bytes
        candidates = [(index, sizes[index]) for index in on_disk]
        return _move(self.kv_tiers, candidates, tier, room_bytes)

    def _fill_with_weights(self, tier: Tier, room_bytes: int, ring_bytes: int) -> None:
        """Move to `tier` the matrices that every token uses, then experts, and then tables."""
        layers = () if self.holds_all_experts else self._experts
        matrices = self._slabs_on_disk(are_multiplied=True)
        matrices_bytes = sum(num_bytes for _, num_bytes in matrices)
        complete_bytes = experts.complete_bytes(layers)
        reserved_bytes = experts.reserved_bytes(layers, room_bytes)
        needs_ring = tier is Tier.VRAM or not experts.make_pools(layers, reserved_bytes)
        if matrices_bytes + complete_bytes <= room_bytes + ring_bytes:
            reserved_bytes = complete_bytes
            room_bytes += ring_bytes
        elif not needs_ring and matrices_bytes + reserved_bytes <= room_bytes + ring_bytes:
            room_bytes += ring_bytes

        left_bytes = _move(self.slab_tiers, matrices, tier, room_bytes - reserved_bytes)
        if matrices_bytes > room_bytes - reserved_bytes:
            left_bytes = 0
        self.expert_pools[tier] = experts.make_pools(layers, reserved_bytes + left_bytes)
        left_bytes += reserved_bytes - complete_bytes
        _move(self.slab_tiers, self._slabs_on_disk(are_multiplied=False), tier, left_bytes)

    def _slabs_on_disk(self, *, are_multiplied: bool) -> list[tuple[int, int]]:
        """Return the index and size of the matrices' slabs or the tables', in the order to keep."""
        slabs = self._slabs
        on_disk = sorted(_indices_on_disk(self.slab_tiers), key=spread_key)
        return [
            (index, padded(slabs[index].num_bytes))
            for index in on_disk
            if bool(slabs[index].share) == are_multiplied
        ]

    @property
    def holds_all_experts(self) -> bool:
        """Whether no expert ever has to be read from disk."""
        pools = [pool for pools in self.expert_pools.values() for pool in pools]
        return not self._experts or any(pool.is_complete for pool in pools)

    @property
    def streams_experts(self) -> bool:
        """Whether missed experts go through the prefetch ring, for lack of a cache in RAM."""
        return not self.holds_all_experts and not self.expert_pools[Tier.RAM]

    def held_expert_bytes(self, *tiers: Tier) -> int:
        """Return the size of the experts that the caches in these tiers hold between them."""
        held_bytes = sum(experts.held_bytes(self._experts, self.expert_pools[t]) for t in tiers)
        return min(held_bytes, self.all_experts_bytes)

    def memory_items(self) -> list[MemoryItem]:
        """Return what the weights, the KV cache and its staging buffers take in each tier."""
        weights_bytes = Counter[Tier]()
        for slab, tier in zip(self._slabs, self.slab_tiers, strict=True):
            weights_bytes[tier] += padded(slab.num_bytes)
        for tier, pools in self.expert_pools.items():
            weights_bytes[tier] += experts.pool_bytes(pools)
        held_bytes = self.held_expert_bytes(*self.expert_pools)
        weights_bytes[Tier.DISK] += self.all_experts_bytes - held_bytes
        items = [MemoryItem(tier, "weights", size) for tier, size in weights_bytes.items()]

        for index, tier in enumerate(self.kv_tiers):
            sizes = self._kv.device_bytes if tier is self._device else self._kv.offloaded_bytes
            items.append(MemoryItem(tier, "KV cache", sizes[index]))

        staging_tiers = set()
        if Tier.DISK in self.kv_tiers:
            staging_tiers.add(Tier.RAM)
        if self.has_offloaded_kv():
            staging_tiers.add(self._device)
        for tier in sorted(staging_tiers):
            items.append(MemoryItem(tier, "read-ahead", self._kv.staging_bytes))
        return items

    def has_offloaded_kv(self) -> bool:
        """Return whether any layer of the KV cache is away from the device."""
        return any(tier is not self._device for tier in self.kv_tiers)

    def streamed_tiers(self) -> set[Tier]:
        """Return the tiers that weights stream from through the prefetch ring."""
        placed = zip(self._slabs, self.slab_tiers, strict=True)
        tiers = {tier for slab, tier in placed if slab.share}
        if self.streams_experts:
            tiers.add(Tier.DISK)
        return tiers - {self._device}

    def scratch_bytes(self, *, with_weights: bool) -> int:
        """Return the disk space for scratch files. Weights need none if they are read in place."""
        on_disk = [item for item in self.memory_items() if item.tier is Tier.DISK]
        if not with_weights:
            on_disk = [item for item in on_disk if item.name != "weights"]
        num_bytes = sum(item.num_bytes for item in on_disk)
        if with_weights and not self.holds_all_experts:  # Any expert may be evicted.
            num_bytes += self.held_expert_bytes(*self.expert_pools)
        return with_file_overhead(num_bytes) if num_bytes else 0


def _indices_on_disk(tiers: Sequence[Tier]) -> list[int]:
    return [index for index, tier in enumerate(tiers) if tier is Tier.DISK]


def _move(
    tiers: list[Tier], candidates: Sequence[tuple[int, int]], tier: Tier, room_bytes: int
) -> int:
    """Put candidates (an index and a size each) in `tier` until one does not fit.

    It updates `tiers`, and returns the room that is left.
    """
    for index, num_bytes in candidates:
        if num_bytes > room_bytes:
            break
        tiers[index] = tier
        room_bytes -= num_bytes
    return room_bytes
