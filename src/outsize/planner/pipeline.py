"""Chooses which of a model's blocks each stage of a pipeline runs."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple


class StageCapacity(NamedTuple):
    """How much of a model a stage can keep resident, and how fast it gets through its weights."""

    room_bytes: int
    resident_rate: float
    """The bytes a second that it multiplies."""
    streaming_rate: float
    """The bytes a second at which it fetches the weights that it has no room for."""

    def seconds(self, num_bytes: int) -> float:
        """Return the time that one token takes in this stage, if its blocks have `num_bytes`."""
        streamed_bytes = max(0, num_bytes - max(0, self.room_bytes))
        return num_bytes / self.resident_rate + streamed_bytes / self.streaming_rate


class _Partition(NamedTuple):
    """The first few stages of a pipeline. The better of two partitions compares as smaller."""

    cost: float
    boundaries: tuple[int, ...]
    """The first block of each stage, and then the block after the last stage."""


def cut_stages(
    block_bytes: Sequence[int], capacities: Sequence[StageCapacity], last_cut: int
) -> list[range]:
    """Return each stage's blocks. Each has at least one, and none starts after `last_cut`.

    The cuts minimize the sum of the stages' squared times, which favours both a short trip for one
    token and even work for a batch. They are found by dynamic programming, a stage at a time.
    """
    num_blocks = len(block_bytes)
    bytes_before = list(accumulate(block_bytes, initial=0))

    def add_stage(partition: _Partition, capacity: StageCapacity, stop: int) -> _Partition:
        start = partition.boundaries[-1]
        seconds = capacity.seconds(bytes_before[stop] - bytes_before[start])
        return _Partition(partition.cost + seconds**2, (*partition.boundaries, stop))

    # The best partition so far, for each block at which its last stage can stop.
    best = [_Partition(0.0, (0,))]
    for num_stages, capacity in enumerate(capacities, 1):
        is_last = num_stages == len(capacities)
        stops = [num_blocks] if is_last else range(num_stages, last_cut + 1)
        extended = []
        for stop in stops:
            shorter = [partition for partition in best if partition.boundaries[-1] < stop]
            extended.append(min(add_stage(partition, capacity, stop) for partition in shorter))
        best = extended
    return [range(start, stop) for start, stop in pairwise(best[0].boundaries)]
