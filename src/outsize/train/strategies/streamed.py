"""Training on one device, with the state wherever there is room for it."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path

import torch

from outsize.backend.device import host
from outsize.backend.probe import cpu_kernels
from outsize.model.loaded_ops import load_whole_tensors
from outsize.planner.training.plan import TrainPlan, piece_bytes
from outsize.train.initial_state import InitialState
from outsize.train.linear_ops import LinearOps
from outsize.train.offload.layerwise_pass import LayerwisePass
from outsize.train.offload.regions import IOBuffers, Task
from outsize.train.offload.state_store import TrainStateStore
from outsize.train.offload.unit_prefetcher import UnitBuffer, UnitLoad, UnitPrefetcher, finish
from outsize.train.setup import TrainSetup
from outsize.train.strategy import AdamWStep, MicroBatch, StateEntry, TensorValues, TrainBatch
from outsize.train.units import StatePiece, Unit


class StreamedStrategy:
    """Implements `Learner`. `working` is a folder from which the state's file can be renamed into a checkpoint."""

    def __init__(
        self, setup: TrainSetup, plan: TrainPlan, origin: InitialState, working: Path | None
    ) -> None:
        units, gpu, trace = setup.units, setup.environment.gpu, setup.trace(plan.seq_len)
        self._units, self._plan, self._order, self._device = (
            units,
            plan,
            trace.order,
            setup.device,
        )
        self._poll: Callable[[], None] = lambda: None
        self._piece_bytes = piece_bytes(setup.environment.hardware)
        with ExitStack() as stack:
            stack.callback(gc.collect)  # modules and their seams point at each other
            if gpu:
                stack.callback(gpu.release)
                gpu.limit(plan.budget.vram[0])
            state = TrainStateStore(
                units,
                trace.shapes,
                plan.layout,
                origin.files,
                gpu,
                setup.environment.scratch,
                working,
            )
            self._state = stack.enter_context(closing(state))
            prefetcher = UnitPrefetcher(
                units, trace.shapes, plan.layout, state, gpu, self._piece_bytes
            )
            self._prefetcher = stack.enter_context(closing(prefetcher))
            training_model = units.new_student()
            load_whole_tensors(
                training_model.meta_model, units.fixed, origin.stored, origin.files, self._device
            )
            self._products = products = LinearOps(
                None if gpu else cpu_kernels(setup.environment.hardware.threads)
            )
            self._sweep = LayerwisePass(
                units, training_model, products, self._device, bool(gpu), self._visit
            )
            self._sweep.unneeded = trace.unneeded
            tasks = [
                partial(state.fill, unit, piece, origin.read, origin.sections)
                for unit, piece in self._pieces()
            ]
            fills = (task for unit in units.all for task in state.frozen_fills(unit))
            self._run_all("Loading", [*tasks, *fills], setup)
            self._resources = stack.pop_all()

    @property
    def is_whole(self) -> bool:
        return not self._prefetcher.unfinished_updates

    def _pieces(self) -> list[tuple[Unit, StatePiece]]:
        return [(unit, piece) for unit in self._units.all for piece in unit.pieces]

    def _run_all(self, label: str, tasks: Iterable[Task], setup: TrainSetup) -> None:
        futures = self._prefetcher.submit(tasks, (), self._prefetcher.fence())
        with setup.reporter.progress(label, len(futures) * self._piece_bytes) as advance:
            for future in futures:
                future.result()
                advance(self._piece_bytes)

    def _visit(self, visit: UnitLoad) -> AbstractContextManager[UnitBuffer]:
        self._poll()
        return self._prefetcher.visit(visit)

    def _passes(self, batch: TrainBatch) -> list[list[MicroBatch]]:
        """Shorter rows than the plan's go more at a time."""
        layout, (num_rows, num_tokens) = self._plan.layout, batch.labels.shape
        chunk_rows, pass_rows = (
            rows * self._plan.rows_per_row(num_tokens)
            for rows in (layout.chunk_rows, layout.pass_rows)
        )
        rows = range(num_rows)
        return [
            batch.chunks(chunk_rows, self._device, rows[first : first + pass_rows])
            for first in rows[::pass_rows]
        ]

    def _run(self, batch: TrainBatch, weight: float | None, seed: int) -> float:
        learns = weight is not None
        order, loss = [visit for visit in self._order if learns or not visit.backward], 0.0
        for chunks in self._passes(batch):
            with (
                self._reusing_memory() as self._products.before,
                self._prefetcher.passing(order, learns) as outer,
            ):
                loss += float(self._sweep.run(chunks, outer, weight, seed))
        return loss

    def _reusing_memory(self) -> AbstractContextManager[Callable[[], None]]:
        if self._plan.planned_peak.vram:
            return nullcontext(lambda: None)
        return host.reusing_memory(self._plan.planned_peak.ram - self._plan.layout.reserve_bytes)

    def gradients(
        self, batch: TrainBatch, weight: float, seed: int, poll: Callable[[], None]
    ) -> tuple[float, float]:
        self._prefetcher.squares.clear()
        self._poll = poll
        loss = self._run(batch, weight, seed)
        squares = [
            future.result() for futures in self._prefetcher.squares.values() for future in futures
        ]
        return loss, float(torch.stack(squares).sum())

    def loss(self, batch: TrainBatch, poll: Callable[[], None]) -> float:
        self._poll = poll
        return self._run(batch, None, 0)

    def update(self, update: AdamWStep) -> None:
        assert not self._prefetcher.updates
        self._state.prepare_to_update()
        self._prefetcher.updates = dict.fromkeys(self._units.all, update)

    def masters(self) -> Iterator[TensorValues]:
        self._prefetcher.apply_updates()

        def read(unit: Unit, piece: StatePiece, bench: IOBuffers) -> torch.Tensor:
            with self._state.borrow(self._state.sections[unit][0], piece, 0, bench) as data:
                return bench.in_ram[: len(data)].copy_(data).view(torch.float32)

        for unit, piece in self._pieces():
            values = self._prefetcher.submit([partial(read, unit, piece)])[0].result()
            yield from (
                TensorValues(member.name, first, values[place])
                for member, first, place in piece.overlaps(unit.members)
            )

    def write_state(self, path: Path) -> tuple[list[StateEntry], int]:
        self._prefetcher.apply_updates()
        file = self._state.begin_saving(path)
        finish(
            self._prefetcher.submit(
                partial(self._state.save, unit, piece, file) for unit, piece in self._pieces()
            )
        )
        self._state.end_saving(file, path)
        return self._state.entries(), self._state.section_values

    def disk_bytes(self) -> int:
        return self._state.disk_bytes()

    def close(self) -> None:
        del self._state, self._prefetcher, self._sweep, self._products
        self._resources.close()
