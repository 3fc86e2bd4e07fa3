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
    """The collective operations that training needs. Every rank must make each call."""

    place: RankInfo

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in the order of the ranks."""

    def sum(self, *values: float) -> list[float]:
        """Return each of `values` summed over the ranks."""

    def barrier(self) -> None:
        """Wait until every rank has got here."""


class SingleProcess:
    """Implements `TrainRanks` for a process that trains alone."""

    place = RankInfo()

    def gather(self, value: T) -> list[T]:
        """Return a list of `value` alone."""
        return [value]

    def sum(self, *values: float) -> list[float]:
        """Return `values` as they are."""
        return list(values)

    def barrier(self) -> None:
        """Return at once."""


@contextmanager
def joined(rank_info: RankInfo | None, device: str) -> Iterator[TrainRanks]:
    """Join the job's other ranks, if it has any, until the block ends.

    `device` is the value of --device, from which each rank finds its own.
    """
    if rank_info is None or rank_info.world_size == 1:
        yield SingleProcess()
        return
    from outsize.distributed.train_group import TrainGroup

    try:
        torch_device = own_device(rank_info, device)
    except InputError:
        # Raised inside a group, the error is reported once for each host instead of each rank.
        with TrainGroup(rank_info, torch.device("cpu")):
            raise
    with TrainGroup(rank_info, torch_device) as group:
        yield group
