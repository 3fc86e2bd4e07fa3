"""Brings each unit to a bay before the processor needs it, and puts its results away afterwards.

With exact clipping no weight can change until the whole gradient is known. So a unit's update is put off until its
next visit, where it hides behind the forward pass.
"""

import queue
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from outsize.backend.device.base import Accelerator, Fence
from outsize.backend.device.host import allocate_host, compute_alone
from outsize.planner.training.plan import StateKind, TrainLayout, TrainShapes, whole_pages
from outsize.train.offload.regions import IOBuffers, Task, in_pieces
from outsize.train.offload.state_store import TrainStateStore
from outsize.train.strategy import AdamWStep
from outsize.train.units import StatePiece, Unit, Units


class UnitLoad(NamedTuple):
    unit: Unit
    backward: bool
    needs_weights: bool = True


@dataclass
class UnitBuffer:
    """A loaded unit. On the way back its gradients start at zero."""

    loaded: torch.Tensor
    gradients: torch.Tensor
    inputs: torch.Tensor
    input_bytes: int = 0
    """How many a forward visit left there."""
    filling: list[Future[Any]] = field(default_factory=list)
    emptying: list[Future[Any]] = field(default_factory=list)
    last_use: Fence | None = None


class UnitPrefetcher:
    def __init__(
        self,
        units: Units,
        shapes: TrainShapes,
        layout: TrainLayout,
        state: TrainStateStore,
        gpu: Accelerator | None,
        piece_bytes: int,
    ) -> None:
        self._state, self._gpu, self._piece_bytes, self._outer = (
            state,
            gpu,
            piece_bytes,
            units.outer,
        )
        allocate = gpu.allocate if gpu else allocate_host

        def bay(served: Sequence[Any]) -> UnitBuffer:
            kinds = (
                max(unit.bytes_of(kind, layout.pass_rows) for unit in served)
                for kind in (StateKind.GRADIENTS, StateKind.INPUTS)
            )
            loaded, gradients, inputs = map(
                allocate, (max(unit.loaded_bytes for unit in served), *kinds)
            )
            return UnitBuffer(loaded, gradients.zero_().view(torch.float32), inputs)

        self._outer_bay, self._bays = (
            bay(shapes.units[:1]),
            [bay(shapes.units[1:]) for _ in range(layout.bays)],
        )
        self._benches = queue.SimpleQueue[IOBuffers]()
        for _ in range(layout.workers):
            self._benches.put(IOBuffers(gpu, piece_bytes))
        self._workers = ThreadPoolExecutor(layout.workers, "outsize-train", compute_alone)
        self._ahead = deque[tuple[UnitLoad, UnitBuffer]]()
        self._order: Iterator[UnitLoad] = iter(())
        self._busy: dict[Unit, list[Future[Any]]] = {}
        self._input_bytes: dict[Unit, int] = {}
        self.updates: dict[Unit, AdamWStep] = {}
        """Those that have yet to be applied."""
        self.unfinished_updates: set[tuple[Unit, StatePiece]] = set()
        self.squares: dict[Unit, list[Future[torch.Tensor]]] = {}
        """Of each gradient piece that this step has so far. Clear it to start a new sum."""

    def submit(
        self, tasks: Iterable[Task], after: Sequence[Future[Any]] = (), fence: Fence | None = None
    ) -> list[Future[Any]]:
        def run(task: Task) -> Any:
            for future in after:  # they were submitted earlier, so a worker has them already
                future.result()
            bench = self._benches.get()
            try:
                with bench.working():
                    if fence:
                        fence.synchronize()
                    return task(bench)
            finally:
                self._benches.put(bench)

        return [self._workers.submit(run, task) for task in tasks]

    def fence(self) -> Fence | None:
        return self._gpu.fence() if self._gpu else None

    @contextmanager
    def passing(self, order: Sequence[UnitLoad], learns: bool) -> Iterator[UnitBuffer]:
        """Yields the bay of the unit that stays loaded. However the block ends, no transfer is left half done."""
        self._order, outer = iter(order), UnitLoad(self._outer, learns)
        try:
            for bay in (self._outer_bay, *self._bays):
                bay.last_use = self.fence()
            self._fill(self._outer_bay, outer)
            for bay in self._bays:
                self._send_next(bay)
            finish(self._outer_bay.filling)
            yield self._outer_bay
            assert not self._ahead, "a pass makes the visits that its trace did"
            self._empty(self._outer_bay, outer)
        except BaseException:
            wait([future for futures in self._busy.values() for future in futures])
            for bay in (self._outer_bay, *self._bays):
                bay.gradients.zero_()
            raise
        finally:
            self._ahead.clear()
            busy, self._busy = self._busy, {}
            finish([future for futures in busy.values() for future in futures])

    @contextmanager
    def visit(self, visit: UnitLoad) -> Iterator[UnitBuffer]:
        expected, bay = self._ahead.popleft()
        assert visit == expected, "a pass makes the visits that its trace did"
        finish(bay.filling + bay.emptying)
        bay.input_bytes = 0
        yield bay
        self._empty(bay, visit)
        self._send_next(bay)

    def _send_next(self, bay: UnitBuffer) -> None:
        if visit := next(self._order, None):
            self._fill(bay, visit)
            self._ahead.append((visit, bay))

    def _fill(self, bay: UnitBuffer, visit: UnitLoad) -> None:
        unit, state, tasks = visit.unit, self._state, list[Task]()
        if visit.needs_weights:
            tasks += self._loads(unit, bay.loaded) + state.frozen_loads(unit, bay.loaded)
        earlier = self._busy.get(unit, [])
        bay.filling = self.submit(tasks, earlier, bay.last_use)
        if visit.backward and (inputs := state.regions.get((unit, StateKind.INPUTS))):
            tasks = in_pieces(
                inputs.fetch, bay.inputs[: self._input_bytes[unit]], self._piece_bytes
            )
            bay.filling += self.submit(tasks, earlier + bay.emptying, bay.last_use)
        self._busy[unit] = earlier + bay.filling

    def _loads(self, unit: Unit, loaded: torch.Tensor | None) -> list[Task]:
        def load(piece: StatePiece, bench: IOBuffers) -> None:
            self._state.load(unit, piece, update, loaded, bench)
            self.unfinished_updates.discard((unit, piece))

        if update := self.updates.pop(unit, None):
            self.unfinished_updates.update((unit, piece) for piece in unit.pieces)
        return [partial(load, piece) for piece in unit.pieces]

    def _empty(self, bay: UnitBuffer, visit: UnitLoad) -> None:
        unit, state, earlier = visit.unit, self._state, self._busy.get(visit.unit, [])
        bay.last_use, bay.emptying = self.fence(), []
        if visit.backward:
            adds = unit in self.squares
            tasks = [
                partial(state.put_gradient, unit, piece, bay.gradients, adds)
                for piece in unit.pieces
            ]
            bay.emptying = self.squares[unit] = self.submit(tasks, earlier, bay.last_use)
        elif bay.input_bytes:
            self._input_bytes[unit] = whole_pages(bay.input_bytes)
            saved = bay.inputs[: self._input_bytes[unit]]
            stores = in_pieces(
                state.regions[unit, StateKind.INPUTS].store, saved, self._piece_bytes
            )
            bay.emptying = self.submit(stores, (), bay.last_use)
        self._busy[unit] = [
            future for future in earlier if not future.done() or future.exception()
        ] + bay.emptying

    def apply_updates(self) -> None:
        """For when no pass is coming."""
        tasks = [task for unit in list(self.updates) for task in self._loads(unit, None)]
        finish(self.submit(tasks, (), self.fence()))

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)


def finish(futures: Sequence[Future[Any]]) -> None:
    """Raises the first failure, once all have ended."""
    wait(futures)
    for future in futures:
        future.result()
