"""Loads each unit into a buffer before the device needs it, and stores its results afterwards.

With exact clipping, no weight can change until the whole gradient is known. So a unit's update is
put off until its next load, where it overlaps with the forward pass.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from outsize.backend.device.base import Accelerator, Fence
from outsize.planner.training.plan import (
    StateKind,
    TrainLayout,
    TrainShapes,
    UnitShape,
    whole_pages,
)
from outsize.train.offload.expert_loader import ExpertKey, ExpertLoader
from outsize.train.offload.io_workers import IOWorkers, wait_for_all
from outsize.train.offload.regions import IOBuffers, IOTask, allocate_on_device, piecewise_tasks
from outsize.train.offload.state_store import TrainStateStore
from outsize.train.strategy import AdamWStep
from outsize.train.unit_layout import StatePiece, Unit
from outsize.train.units import Units

# If a pass used this share of a block's experts, the next reads them before its router has run.
_MOSTLY_ROUTED_SHARE = 0.9

ReadValues = Callable[[str, int, torch.Tensor], None]
"""Fills a flat tensor with the values of the named weight, from the given index on."""


class UnitLoad(NamedTuple):
    """One use of a unit, in the forward or the backward pass."""

    unit: Unit
    backward: bool
    needs_weights: bool = True


@dataclass
class UnitBuffer:
    """Memory on the device for one loaded unit. In a backward pass its gradients start at zero."""

    weights: torch.Tensor  # bytes
    gradients: torch.Tensor  # float32
    inputs: torch.Tensor  # bytes
    input_bytes: int = 0
    """How much of `inputs` a block has filled in the forward pass."""
    loading: list[Future[Any]] = field(default_factory=list)
    """The tasks that are bringing in its next unit."""
    storing: list[Future[Any]] = field(default_factory=list)
    """The tasks that are taking out its last unit's saved inputs or gradients."""
    last_use: Fence | None = None
    """The end of the GPU's arithmetic on it, which those tasks must wait for."""
    experts: ExpertLoader | None = None
    """Brings in its unit's frozen experts, which `loading` leaves out."""


class UnitPrefetcher:
    """Cycles the units through a few buffers, in the order that the trace recorded."""

    def __init__(
        self,
        units: Units,
        shapes: TrainShapes,
        layout: TrainLayout,
        *,
        state: TrainStateStore,
        gpu: Accelerator | None,
        piece_bytes: int,
    ) -> None:
        self._units = units
        self._state = state
        self._piece_bytes = piece_bytes
        outer_shape, *other_shapes = shapes.units
        self._outer_buffer = _allocate_buffer([outer_shape], layout.pass_rows, gpu)
        self._cycled_buffers = [
            _allocate_buffer(other_shapes, layout.pass_rows, gpu) for _ in range(layout.bays)
        ]
        self._all_buffers = [self._outer_buffer, *self._cycled_buffers]
        self.workers = IOWorkers(layout.workers, gpu, piece_bytes)
        self._upcoming_loads: Iterator[UnitLoad] = iter(())
        self._started_loads = deque[tuple[UnitLoad, UnitBuffer]]()
        # The tasks on each unit's state that may still be running, or that have failed.
        self._unit_tasks: dict[Unit, list[Future[Any]]] = {}
        self._saved_input_bytes: dict[Unit, int] = {}
        self._routed_experts: dict[Unit, list[ExpertKey]] = {}  # When each last ran.
        self._read_reference: ReadValues | None = None
        self._deferred_updates: dict[Unit, AdamWStep] = {}
        self._unfinished_updates: set[tuple[Unit, StatePiece]] = set()
        # The sum of squares of each piece's gradient, for the units that have one in this step.
        self._gradient_squares: dict[Unit, list[Future[torch.Tensor]]] = {}

    @contextmanager
    def running_pass(
        self, load_order: Sequence[UnitLoad], backward: bool, read_reference: ReadValues | None
    ) -> Iterator[UnitBuffer]:
        """Start prefetching, and yield the buffer of the outer unit, which stays loaded.

        The block must call `load` with exactly the loads in `load_order`. `backward` says whether
        it computes gradients. However it ends, no transfer is left half done. Any
        `read_reference` supplies the trained weights, in the place of the state.
        """
        self._read_reference = read_reference
        self._upcoming_loads = iter(load_order)
        outer_load = UnitLoad(self._units.outer, backward)
        try:
            for buffer in self._all_buffers:
                buffer.last_use = self.workers.fence()
            self._start_loading(self._outer_buffer, outer_load)
            for buffer in self._cycled_buffers:
                self._prefetch_next(buffer)
            wait_for_all(self._outer_buffer.loading)
            yield self._outer_buffer
            assert not self._started_loads, "a pass makes the loads that its trace did"
            self._start_storing(self._outer_buffer, outer_load)
        except BaseException:
            wait(self._outstanding_tasks())
            for buffer in self._all_buffers:
                buffer.gradients.zero_()
            raise
        finally:
            self._started_loads.clear()
            outstanding = self._outstanding_tasks()
            self._unit_tasks = {}
            wait_for_all(outstanding)

    def _outstanding_tasks(self) -> list[Future[Any]]:
        return [future for futures in self._unit_tasks.values() for future in futures]

    @contextmanager
    def load(self, load: UnitLoad) -> Iterator[UnitBuffer]:
        """Wait for the pass's next unit, and yield its buffer, which is reused afterwards."""
        expected_load, buffer = self._started_loads.popleft()
        assert load == expected_load, "a pass makes the loads that its trace did"
        wait_for_all(buffer.loading + buffer.storing)
        buffer.input_bytes = 0
        yield buffer
        self._start_storing(buffer, load)
        self._prefetch_next(buffer)

    def _prefetch_next(self, buffer: UnitBuffer) -> None:
        load = next(self._upcoming_loads, None)
        if load is not None:
            self._start_loading(buffer, load)
            self._started_loads.append((load, buffer))

    def _start_loading(self, buffer: UnitBuffer, load: UnitLoad) -> None:
        """Queue the tasks that bring in a unit's weights and, for a backward pass, its inputs."""
        unit = load.unit
        earlier = self._unit_tasks.get(unit, [])
        weight_tasks = self._weight_tasks(unit, buffer.weights) if load.needs_weights else []
        buffer.loading = self.workers.submit(weight_tasks, after=earlier, fence=buffer.last_use)

        input_region = self._state.regions.get((unit, StateKind.INPUTS))
        if load.backward and input_region:
            inputs = buffer.inputs[: self._saved_input_bytes[unit]]
            input_tasks = piecewise_tasks(input_region.fetch, inputs, self._piece_bytes)
            # The inputs of the buffer's last unit may still be on their way out.
            buffer.loading += self.workers.submit(
                input_tasks, after=earlier + buffer.storing, fence=buffer.last_use
            )
        self._unit_tasks[unit] = earlier + buffer.loading

        submit = partial(self._submit_for_unit, unit, buffer.last_use)
        buffer.experts = ExpertLoader(self._state.expert_load_tasks(unit, buffer.weights), submit)
        routed = self._routed_experts.get(unit, [])
        if load.backward or len(routed) >= _MOSTLY_ROUTED_SHARE * buffer.experts.num_matrices:
            buffer.experts.start(routed)

    def _submit_for_unit(
        self, unit: Unit, fence: Fence | None, tasks: Sequence[IOTask]
    ) -> list[Future[Any]]:
        futures = self.workers.submit(tasks, fence=fence)
        # The old list is what earlier tasks wait for, so it must not grow.
        self._unit_tasks[unit] = self._unit_tasks[unit] + futures
        return futures

    def _weight_tasks(self, unit: Unit, weights: torch.Tensor) -> list[IOTask]:
        tasks: list[IOTask]
        if read := self._read_reference:
            tasks = [partial(_load_reference, read, unit, piece, weights) for piece in unit.pieces]
        else:
            tasks = self._trained_load_tasks(unit, weights)
        return tasks + self._state.frozen_load_tasks(unit, weights)

    def _trained_load_tasks(self, unit: Unit, weights: torch.Tensor | None) -> list[IOTask]:
        """Return tasks that apply a unit's deferred update, and cast it into `weights` if given."""
        update = self._deferred_updates.pop(unit, None)
        if update is not None:
            self._unfinished_updates.update((unit, piece) for piece in unit.pieces)

        def load_piece(piece: StatePiece, buffers: IOBuffers) -> None:
            self._state.load_piece(unit, piece, update, weights, buffers)
            self._unfinished_updates.discard((unit, piece))

        return [partial(load_piece, piece) for piece in unit.pieces]

    def _start_storing(self, buffer: UnitBuffer, load: UnitLoad) -> None:
        """Queue the tasks that move a unit's gradients or saved inputs to their tier."""
        unit = load.unit
        assert buffer.experts
        self._routed_experts[unit] = list(buffer.experts.routed)
        buffer.experts.finish()
        earlier = self._unit_tasks.get(unit, [])
        buffer.last_use = self.workers.fence()
        buffer.storing = []
        if load.backward:
            buffer.storing = self._store_gradients(unit, buffer, after=earlier)
        elif buffer.input_bytes:
            buffer.storing = self._store_inputs(unit, buffer)
        # A task that failed stays listed, so that the end of the pass raises its error.
        unsettled = [future for future in earlier if not future.done() or future.exception()]
        self._unit_tasks[unit] = unsettled + buffer.storing

    def _store_gradients(
        self, unit: Unit, buffer: UnitBuffer, after: Sequence[Future[Any]]
    ) -> list[Future[Any]]:
        accumulate = unit in self._gradient_squares
        tasks = [
            partial(self._state.store_gradient, unit, piece, buffer.gradients, accumulate)
            for piece in unit.pieces
        ]
        self._gradient_squares[unit] = self.workers.submit(tasks, after, fence=buffer.last_use)
        return self._gradient_squares[unit]

    def _store_inputs(self, unit: Unit, buffer: UnitBuffer) -> list[Future[Any]]:
        num_bytes = whole_pages(buffer.input_bytes)
        self._saved_input_bytes[unit] = num_bytes
        region = self._state.regions[unit, StateKind.INPUTS]
        tasks = piecewise_tasks(region.store, buffer.inputs[:num_bytes], self._piece_bytes)
        return self.workers.submit(tasks, fence=buffer.last_use)

    def reset_gradients(self) -> None:
        """Make each unit's next gradients replace the stored ones, instead of adding to them."""
        self._gradient_squares.clear()

    def squared_gradient_norm(self) -> float:
        """Return the squared norm of the gradients that were stored since `reset_gradients`."""
        squares = [
            future.result() for futures in self._gradient_squares.values() for future in futures
        ]
        return float(torch.stack(squares).sum())

    def defer_update(self, update: AdamWStep) -> None:
        """Apply `update` to each unit when that is next loaded."""
        assert not self._deferred_updates
        self._deferred_updates = dict.fromkeys(self._units.all, update)

    def apply_deferred_updates(self) -> None:
        """Bring the state up to date at once, for when no pass is coming."""
        tasks = []
        for unit in list(self._deferred_updates):
            tasks += self._trained_load_tasks(unit, weights=None)
        self.workers.run_all(tasks)

    @property
    def has_unfinished_updates(self) -> bool:
        """Return whether an update has started and not ended. Between passes, it has failed."""
        return bool(self._unfinished_updates)

    def close(self) -> None:
        """Stop the worker threads."""
        self.workers.close()
        for buffer in self._all_buffers:
            buffer.experts = None  # It points back at this object.


def _load_reference(
    read: ReadValues, unit: Unit, piece: StatePiece, weights: torch.Tensor, buffers: IOBuffers
) -> None:
    """Put a piece's weights into the buffer `weights` as they were before training."""
    values = buffers.in_ram[: piece.state_bytes].zero_().view(torch.float32)
    for name, first_value, in_piece in unit.tensors_in(piece):
        read(name, first_value, values[in_piece])
    piece.weight_in(weights).copy_(values)


def _allocate_buffer(
    shapes: Sequence[UnitShape], pass_rows: int, gpu: Accelerator | None
) -> UnitBuffer:
    """Allocate a buffer that can hold any of these units."""
    weights_bytes = max(shape.loaded_bytes for shape in shapes)
    gradient_bytes = max(shape.bytes_of(StateKind.GRADIENTS, pass_rows) for shape in shapes)
    input_bytes = max(shape.bytes_of(StateKind.INPUTS, pass_rows) for shape in shapes)
    return UnitBuffer(
        weights=allocate_on_device(gpu, weights_bytes),
        gradients=allocate_on_device(gpu, gradient_bytes).zero_().view(torch.float32),
        inputs=allocate_on_device(gpu, input_bytes),
    )
