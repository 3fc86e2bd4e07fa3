"""Loads the frozen experts of a unit as tokens are routed to them, so that no other is read."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from outsize.train.offload.io_workers import wait_for_all
from outsize.train.offload.regions import IOTask

ExpertKey = tuple[str, int]
"""The name of a stack, and the number of an expert in it."""


class ExpertLoader:
    """Fills in the experts' matrices of one load of a unit, each at most once.

    `tasks` has the work that loads each matrix, and `submit` hands such work to the workers.
    """

    def __init__(
        self,
        tasks: dict[ExpertKey, list[IOTask]],
        submit: Callable[[Sequence[IOTask]], list[Future[Any]]],
    ) -> None:
        self._tasks = tasks
        self._submit = submit
        self._started: dict[ExpertKey, list[Future[Any]]] = {}
        self.num_matrices = len(tasks)
        self.routed: dict[ExpertKey, None] = {}
        """The matrices that tokens were routed to, in order."""

    def route(self, keys: Iterable[ExpertKey]) -> None:
        """Note that tokens need these matrices, and start to load them."""
        for key in keys:
            self.start([key])
            if key in self._started:
                self.routed[key] = None

    def start(self, keys: Iterable[ExpertKey]) -> None:
        """Start to load these matrices, in order. Those that need no loading are passed over."""
        for key in keys:
            if key in self._tasks:
                self._started[key] = self._submit(self._tasks.pop(key))

    def wait(self, key: ExpertKey) -> None:
        """Return once a matrix is in the unit's buffer."""
        self.start([key])
        wait_for_all(self._started.get(key, ()))

    def finish(self) -> None:
        """Return once nothing is being written to the unit's buffer."""
        for futures in self._started.values():
            wait_for_all(futures)
