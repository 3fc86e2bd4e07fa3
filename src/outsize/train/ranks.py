"""The processes that train together, which may be only this one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

import torch

from outsize.distributed.devices import own_device
from outsize.distributed.rank_info import RankInfo
from outsize.errors import InputError

T = TypeVar("T")


class TrainRanks(Protocol):
    """What training needs of a `TrainGroup`."""

    place: RankInfo

    def gather(self, value: T) -> list[T]: ...
    def sum(self, *values: float) -> list[float]: ...
    def barrier(self) -> None: ...


class SingleProcess:
    place = RankInfo()

    def gather(self, value: T) -> list[T]:
        return [value]

    def sum(self, *values: float) -> list[float]:
        return list(values)

    def barrier(self) -> None:
        pass


@contextmanager
def joined(place: RankInfo | None, device: str) -> Iterator[TrainRanks]:
    if place is None or place.world_size == 1:
        yield SingleProcess()
        return
    from outsize.distributed.train_group import TrainGroup

    try:
        own = own_device(place, device)
    except InputError:
        with TrainGroup(place, torch.device("cpu")):  # so that each host says it once
            raise
    with TrainGroup(place, own) as group:
        yield group
