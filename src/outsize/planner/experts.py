"""Sizes the caches of experts, and estimates how many of a step's experts they miss."""

from collections import defaultdict
from collections.abc import Sequence

from outsize.planner.inputs import ExpertShape
from outsize.planner.plan import PAGE_BYTES, ExpertPool
from outsize.utils.integers import round_up

# With fewer slots, nothing could be read while an expert is multiplied.
MIN_SLOTS = 2

# A pool should hold the choices of so many tokens in one layer: those in use, and those read ahead.
_WORKING_TOKENS = 2


def complete_bytes(layers: Sequence[ExpertShape]) -> int:
    """Return the memory that holds every expert."""
    return sum(layer.num_experts * layer.packed_slot_bytes for layer in layers)


def reserved_bytes(layers: Sequence[ExpertShape], room_bytes: int) -> int:
    """Return how much of a tier's room goes to experts even if other weights then have to stream.

    A small cache may hardly ever hit, but it lets experts be multiplied while others are read. It
    gets half of the room above a threshold, so that what is left never shrinks as the room grows.
    """
    if not layers:
        return 0
    slot_bytes = _common_slot_bytes(layers)
    offered_bytes = max(0, room_bytes - 2 * MIN_SLOTS * slot_bytes) // 2
    return min(offered_bytes, _working_slots(layers) * slot_bytes)


def pool_bytes(pools: Sequence[ExpertPool]) -> int:
    """Return the memory that the pools of one tier take."""
    return sum(pool.num_slots * pool.slot_bytes for pool in pools)


def make_pools(layers: Sequence[ExpertShape], room_bytes: int) -> tuple[ExpertPool, ...]:
    """Divide `room_bytes` into slots for experts. Return no pool if too few would fit.

    Layers whose experts are of one size share a pool, and each pool holds the same share of its
    experts. If that leaves any pool too small, all layers share one.
    """
    if complete_bytes(layers) <= room_bytes:
        return tuple(
            ExpertPool((index,), layer.packed_slot_bytes, layer.num_experts, is_complete=True)
            for index, layer in enumerate(layers)
        )
    by_size = defaultdict[int, list[int]](list)
    for index, layer in enumerate(layers):
        by_size[layer.padded_slot_bytes].append(index)
    padded_bytes = sum(layer.num_experts * layer.padded_slot_bytes for layer in layers)
    pools = []
    # The slots that are whole pages come first, so that they also start on one.
    for slot_bytes in sorted(by_size, reverse=True):
        num_experts = sum(layers[index].num_experts for index in by_size[slot_bytes])
        num_slots = num_experts * room_bytes // padded_bytes
        pools.append(ExpertPool(tuple(by_size[slot_bytes]), slot_bytes, num_slots))
    if min(pool.num_slots for pool in pools) >= _working_slots(layers):
        return tuple(pools)

    slot_bytes = _common_slot_bytes(layers)
    shared = ExpertPool(tuple(range(len(layers))), slot_bytes, room_bytes // slot_bytes)
    return (shared,) if shared.num_slots >= MIN_SLOTS else ()


def _working_slots(layers: Sequence[ExpertShape]) -> int:
    top_k = max(round(layer.num_experts * layer.share) for layer in layers)
    return max(MIN_SLOTS, _WORKING_TOKENS * top_k)


def _common_slot_bytes(layers: Sequence[ExpertShape]) -> int:
    slot_bytes = max(layer.padded_slot_bytes for layer in layers)
    return round_up(slot_bytes, PAGE_BYTES) if slot_bytes > PAGE_BYTES else slot_bytes


def held_bytes(layers: Sequence[ExpertShape], pools: Sequence[ExpertPool]) -> int:
    """Return the size of the experts that fill these pools, without their padding."""
    return sum(
        pool.num_slots * sum(layers[index].num_bytes for index in pool.layers) // len(pool.layers)
        for pool in pools
    )


def miss_rate(held_share: float, used_share: float) -> float:
    """Return the share of a step's experts that a cache lacks.

    Routers favour some experts, and return to recent ones, so a step of few tokens misses less
    than chance would have it. One that uses every expert gains nothing from that.

    Args:
        held_share: The share of all experts that the cache holds.
        used_share: The share of all experts that the step uses.
    """
    return (1 - held_share) * (1 - held_share * (1 - used_share))
