"""The processes that train together, which may be only this one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

import torch

from outsize.distributed.devices import own_device
from outsize.distributed.rank_info import Place
from outsize.errors import InputError

T = TypeVar("T")


class Ranks(Protocol):
    """What training needs of a `Group`."""

    place: Place

    def gather(self, value: T) -> list[T]: ...
    def sum(self, *values: float) -> list[float]: ...
    def barrier(self) -> None: ...


class Alone:
    place = Place()

    def gather(self, value: T) -> list[T]:
        return [value]

    def sum(self, *values: float) -> list[float]:
        return list(values)

    def barrier(self) -> None:
        pass


@contextmanager
def joined(place: Place | None, device: str) -> Iterator[Ranks]:
    if place is None or place.world_size == 1:
        yield Alone()
        return
    from outsize.distributed.train_group import Group

    try:
        own = own_device(place, device)
    except InputError:
        with Group(place, torch.device("cpu")):  # so that each host says it once
            raise
    with Group(place, own) as group:
        yield group
