"""Chooses the blocks of each stage of a pipeline."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple


class StageCapacity(NamedTuple):
    room_bytes: int
    near_rate: float
    far_rate: float
    """At which it gets through the bytes that have no room."""


def cut_stages(
    block_bytes: Sequence[int], capacities: Sequence[StageCapacity], last_cut: int
) -> list[range]:
    """At least a block each, and none begins after `last_cut`.

    It takes the least sum of squared times, which favours both a short trip for one token and even work for a batch.
    """
    edges, count = list(accumulate(block_bytes, initial=0)), len(block_bytes)

    def cost(capacity: StageCapacity, start: int, stop: int) -> float:
        num_bytes = edges[stop] - edges[start]
        overflow_bytes = max(0, num_bytes - max(0, capacity.room_bytes))
        return (num_bytes / capacity.near_rate + overflow_bytes / capacity.far_rate) ** 2

    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [0])}  # by where the stages so far end
    for stage, capacity in enumerate(capacities, 1):
        stops = [count] if stage == len(capacities) else range(stage, last_cut + 1)
        best = {
            stop: min(
                (sum_ + cost(capacity, at, stop), [*cuts, stop])
                for at, (sum_, cuts) in best.items()
                if at < stop
            )
            for stop in stops
        }
    cuts = best[count][1]
    return list(map(range, cuts, cuts[1:]))
