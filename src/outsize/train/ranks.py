"""The processes that train together, which may be only this one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

import torch

from outsize.errors import InputError
from outsize.launch.devices import own_device
from outsize.launch.place import Place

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
    from outsize.launch.group import Group

    try:
        own = own_device(place, device)
    except InputError:
        with Group(place, torch.device("cpu")):  # so that each host says it once
            raise
    with Group(place, own) as group:
        yield group
