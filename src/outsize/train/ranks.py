"""The processes that train together, which may be only this one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

import torch

from outsize.errors import InputError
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

    count = 0 if device == "cpu" else torch.cuda.device_count()
    has_own = count == 1 and "SLURM_GPUS_PER_TASK" in os.environ  # each task then sees only its own
    index = 0 if has_own else place.local_rank
    with Group(place, torch.device("cuda", index) if index < count else torch.device("cpu")) as group:
        if 0 < count < place.local_size and not has_own:
            raise InputError(f"This host has {place.local_size} ranks, and GPUs for {count}. Each needs its own.")
        yield group
