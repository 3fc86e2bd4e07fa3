"""Training on one device, with the state wherever there is room for it: VRAM, RAM or disk."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path

import torch

from outsize.backend.device import host
from outsize.backend.probe import cpu_kernels
from outsize.planner.plan import runtime_vram_bytes
from outsize.planner.training.plan import StateKind, TrainPlan, piece_bytes
from outsize.train.initial_state import InitialState
from outsize.train.linear_ops import LinearOps
from outsize.train.objectives import BackwardSettings
from outsize.train.offload.io_workers import wait_for_all
from outsize.train.offload.layerwise_pass import LayerwisePass
from outsize.train.offload.regions import IOTask
from outsize.train.offload.state_store import TrainStateStore
from outsize.train.offload.unit_prefetcher import ReadValues, UnitBuffer, UnitLoad, UnitPrefetcher
from outsize.train.setup import TrainSetup
from outsize.train.state_format import StateEntry
from outsize.train.strategy import AdamWStep, MicroBatch, TensorValues, TrainBatch
from outsize.train.unit_layout import StatePiece, Unit
from outsize.utils.reporter import Reporter


class StreamedStrategy:
    """Implements `TrainStrategy` by streaming the model through the device, one unit at a time.

    `working_folder` is a folder from which the state's file can be renamed into a checkpoint.
    """

    def __init__(
        self,
        setup: TrainSetup,
        plan: TrainPlan,
        initial_state: InitialState,
        working_folder: Path | None,
    ) -> None:
        units = setup.units
        gpu = setup.environment.gpu
        hardware = setup.environment.hardware
        trace = setup.trace(plan.seq_len)
        shapes = trace.shapes.for_layout(plan.layout)
        self._units = units
        self._plan = plan
        self._device = setup.device
        self._load_order = trace.load_order
        self._piece_bytes = piece_bytes(hardware)
        self._read_reference = initial_state.read_reference
        self._poll: Callable[[], None] = lambda: None
        with ExitStack() as stack:
            if gpu:
                stack.callback(gpu.release)
                gpu.limit(plan.budget.vram[0], runtime_vram_bytes(plan.parts))
            stack.callback(gc.collect)  # The modules and their hooks point at each other.
            self._state = TrainStateStore(
                units,
                shapes,
                plan.layout,
                files=initial_state.files,
                gpu=gpu,
                scratch_folder=setup.environment.scratch,
                working_folder=working_folder,
            )
            stack.enter_context(closing(self._state))
            self._prefetcher = UnitPrefetcher(
                units,
                shapes,
                plan.layout,
                state=self._state,
                gpu=gpu,
                piece_bytes=self._piece_bytes,
            )
            stack.enter_context(closing(self._prefetcher))
            training_model = initial_state.build_model(self._device)
            self._linear_ops = LinearOps(None if gpu else cpu_kernels(hardware.threads))
            self._layerwise_pass = LayerwisePass(
                units,
                training_model,
                self._linear_ops,
                device=self._device,
                on_gpu=bool(gpu),
                load_unit=self._load_unit,
                skippable_matmuls=trace.skippable_matmuls,
                max_saved_bytes={
                    unit: shape.bytes_of(StateKind.INPUTS, plan.layout.pass_rows)
                    for unit, shape in zip(units.all, shapes.units, strict=True)
                    if plan.layout.keeps_outputs
                },
            )
            self._load_state(initial_state, setup.reporter)
            self._resources = stack.pop_all()

    def _all_pieces(self) -> list[tuple[Unit, StatePiece]]:
        return [(unit, piece) for unit in self._units.all for piece in unit.pieces]

    def _load_state(self, initial_state: InitialState, reporter: Reporter) -> None:
        """Bring the initial state and the frozen weights to their tiers."""
        read = initial_state.read
        tasks: list[IOTask] = [
            partial(self._state.initialize_piece, unit, piece, read, initial_state.num_sections)
            for unit, piece in self._all_pieces()
        ]
        for unit in self._units.all:
            tasks += self._state.frozen_fill_tasks(unit)
        workers = self._prefetcher.workers
        futures = workers.submit(tasks, fence=workers.fence())
        with reporter.progress("Loading", len(futures) * self._piece_bytes) as advance:
            for future in futures:
                future.result()
                advance(self._piece_bytes)

    def _load_unit(self, load: UnitLoad) -> AbstractContextManager[UnitBuffer]:
        self._poll()
        return self._prefetcher.load(load)

    def _split_into_passes(self, batch: TrainBatch) -> list[list[MicroBatch]]:
        """Return the micro-batches of each pass. Rows shorter than planned go more at a time."""
        num_rows, num_tokens = batch.labels.shape
        rows_per_planned_row = self._plan.rows_per_row(num_tokens)
        micro_batch_rows = self._plan.layout.chunk_rows * rows_per_planned_row
        pass_rows = self._plan.layout.pass_rows * rows_per_planned_row
        passes = []
        for first_row in range(0, num_rows, pass_rows):
            rows = range(first_row, min(first_row + pass_rows, num_rows))
            passes.append(batch.micro_batches(micro_batch_rows, self._device, rows))
        return passes

    def _run_passes(
        self,
        batch: TrainBatch,
        backward: BackwardSettings | None,
        read_reference: ReadValues | None = None,
    ) -> torch.Tensor:
        """Return each row's summed cross-entropy. Given `backward`, store the gradients too."""
        load_order = [load for load in self._load_order if backward or not load.backward]
        losses = []
        for micro_batches in self._split_into_passes(batch):
            with (
                self._reusing_memory() as trim_heap_if_full,
                self._prefetcher.running_pass(load_order, bool(backward), read_reference) as outer,
            ):
                self._linear_ops.before_output = trim_heap_if_full
                losses += self._layerwise_pass.run(micro_batches, outer, backward).tolist()
        return torch.tensor(losses, dtype=torch.float64)

    def _reusing_memory(self) -> AbstractContextManager[Callable[[], None]]:
        """On a CPU, keep freed RAM for reuse. The block gets a function that trims any excess."""
        if self._plan.planned_peak.vram:
            return nullcontext(lambda: None)
        return host.reusing_memory(self._plan.planned_peak.ram - self._plan.layout.reserve_bytes)

    @property
    def is_whole(self) -> bool:
        """Return False once a failed transfer may have left an update half done."""
        return not self._prefetcher.has_unfinished_updates

    def gradients(
        self, batch: TrainBatch, settings: BackwardSettings, poll: Callable[[], None]
    ) -> tuple[torch.Tensor, float]:
        """Compute and store the gradients. Return the rows' losses, and the squared norm."""
        self._prefetcher.reset_gradients()
        self._poll = poll
        losses = self._run_passes(batch, settings)
        return losses, self._prefetcher.squared_gradient_norm()

    def row_losses(
        self, batch: TrainBatch, poll: Callable[[], None], *, is_reference: bool = False
    ) -> torch.Tensor:
        """Return each row's summed cross-entropy. The reference goes through the same buffers."""
        self._poll = poll
        read_reference = self._read_reference if is_reference else None
        return self._run_passes(batch, backward=None, read_reference=read_reference)

    def update(self, update: AdamWStep) -> None:
        """Arrange for each unit to be updated when it is next loaded."""
        self._state.prepare_to_update()
        self._prefetcher.defer_update(update)

    def masters(self) -> Iterator[TensorValues]:
        """Yield the trained weights, a piece at a time."""
        self._prefetcher.apply_deferred_updates()
        for unit, piece in self._all_pieces():
            read = partial(self._state.read_masters, unit, piece)
            [future] = self._prefetcher.workers.submit([read])
            values = future.result()
            for name, first_value, in_piece in unit.tensors_in(piece):
                yield TensorValues(name, first_value, values[in_piece])

    def write_state(self, path: Path) -> tuple[list[StateEntry], int]:
        """Write or rename the state file to `path`. Return its entries and a section's length."""
        self._prefetcher.apply_deferred_updates()
        state = self._state
        file = state.state_file.begin_saving(path)
        tasks = [partial(state.save_piece, unit, piece, file) for unit, piece in self._all_pieces()]
        wait_for_all(self._prefetcher.workers.submit(tasks))
        state.state_file.end_saving(file, path)
        return state.entries(), state.section_values

    def disk_bytes(self) -> int:
        """Return the disk space that the state takes."""
        return self._state.disk_bytes()

    def close(self) -> None:
        """Free the memory, and remove the scratch files."""
        # These must be unreachable by the time that the resources' garbage collection runs.
        del self._state, self._prefetcher, self._layerwise_pass, self._linear_ops
        self._resources.close()
