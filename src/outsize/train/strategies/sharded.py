"""Training on several ranks with FSDP2. No rank ever holds more of the state than its own shard."""

import gc
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from outsize.checkpoint.scratch_file import ScratchFile
from outsize.planner.plan import runtime_vram_bytes
from outsize.planner.training.plan import TrainPlan
from outsize.train.initial_state import InitialState
from outsize.train.objectives import BackwardSettings
from outsize.train.setup import TrainSetup
from outsize.train.state_format import StateEntry, state_file_bytes, state_offset
from outsize.train.strategies.fsdp_model import shard_model
from outsize.train.strategy import (
    AdamWStep,
    MicroBatch,
    TensorValues,
    TrainBatch,
    seed_dropout,
    sum_of_squares,
)
from outsize.utils.integers import ceil_div
from outsize.utils.reporter import Reporter

_TRANSFER_VALUES = 1 << 20  # How many values are read, written or broadcast at a time.


class ShardedStrategy:
    """Implements `TrainStrategy` with every weight and its moments sharded by rows."""

    is_whole = True  # An update moves no data, so no failed transfer can interrupt one.

    def __init__(self, setup: TrainSetup, plan: TrainPlan, initial_state: InitialState) -> None:
        self._units = setup.units
        self._ranks = setup.ranks
        self._gpu = setup.environment.gpu
        self._device = setup.device
        self._plan = plan
        self._read_reference = initial_state.read_reference
        self._rank = self._ranks.place.rank
        self._world_size = self._ranks.place.world_size
        if self._gpu:
            self._gpu.limit(plan.budget.vram[0], runtime_vram_bytes(plan.parts))
        training_model = initial_state.build_model(self._device)
        self._model: Any = shard_model(
            self._units,
            training_model,
            device=self._device,
            world_size=self._world_size,
            offloaded={self._units.all[index] for index in plan.layout.offloaded_units},
        )
        self._parameters: dict[str, Any] = {}  # FSDP2's sharded tensors, by canonical name.
        for name in self._units.member_names:
            param_ref = training_model.meta_model.places[name]
            self._parameters[name] = getattr(param_ref.module, param_ref.attribute)
        self._moments: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self._load_state(initial_state, setup.reporter)

    def _local_weights(self, name: str) -> torch.Tensor:
        """Return this rank's shard of a weight, flattened."""
        values: torch.Tensor = self._parameters[name].detach().to_local().view(-1)
        return values

    def _local_sections(self, name: str) -> list[torch.Tensor]:
        """Return this rank's master weights and both moments, which are made on first use."""
        master = self._local_weights(name)
        if name not in self._moments:
            self._moments[name] = (torch.zeros_like(master), torch.zeros_like(master))
        return [master, *self._moments[name]]

    def _local_gradients(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the name and this rank's flattened shard of each gradient that there is."""
        for name in self._units.trained:
            gradient = self._parameters[name].grad
            if gradient is not None:
                yield name, gradient.to_local().view(-1)

    def _shard_span(self, name: str, rank: int) -> range:
        """Return which values of a flattened weight a rank has. FSDP2 deals out whole rows."""
        num_rows, *row_shape = self._parameters[name].shape
        rows_per_rank = ceil_div(num_rows, self._world_size)
        first_row = min(rank * rows_per_rank, num_rows)
        stop_row = min(first_row + rows_per_rank, num_rows)
        row_values = prod(row_shape)
        return range(first_row * row_values, stop_row * row_values)

    def _load_state(self, initial_state: InitialState, reporter: Reporter) -> None:
        """Fill this rank's shards, reading nothing that belongs to another rank."""
        total_bytes = sum(self._local_weights(name).nbytes for name in self._parameters)
        buffer = torch.empty(_TRANSFER_VALUES)
        with reporter.progress("Loading", total_bytes) as advance:
            for name in self._parameters:
                self._load_shard(name, initial_state, buffer)
                advance(self._local_weights(name).nbytes)

    def _load_shard(self, name: str, initial_state: InitialState, buffer: torch.Tensor) -> None:
        is_trained = name in self._units.trained
        has_moments = is_trained and initial_state.num_sections > 1
        sections = self._local_sections(name) if has_moments else [self._local_weights(name)]
        for section, shard in enumerate(sections):
            if is_trained:
                read = partial(initial_state.read, section, name)
            else:
                read = partial(initial_state.files.load_run, initial_state.stored[name])
            self._fill_shard(name, shard, read, buffer)

    def _fill_shard(
        self,
        name: str,
        shard: torch.Tensor,
        read: Callable[[int, torch.Tensor], None],
        buffer: torch.Tensor,
    ) -> None:
        """Fill this rank's part of a tensor. `read` takes an index in the whole, and a target."""
        shard_start = self._shard_span(name, self._rank).start
        for start in range(0, len(shard), _TRANSFER_VALUES):
            values = buffer[: len(shard) - start]
            read(shard_start + start, values)
            shard[start : start + len(values)] = values

    def _split(self, batch: TrainBatch) -> list[MicroBatch]:
        """Return the micro-batches, with dummies added so that every rank makes as many calls."""
        num_tokens = batch.labels.shape[1]
        max_rows = self._plan.layout.chunk_rows * self._plan.rows_per_row(num_tokens)
        micro_batches = batch.micro_batches(max_rows, self._device)
        num_missing = max(self._ranks.gather(len(micro_batches))) - len(micro_batches)
        return micro_batches + [MicroBatch.dummy(self._device)] * num_missing

    def gradients(
        self, batch: TrainBatch, settings: BackwardSettings, poll: Callable[[], None]
    ) -> tuple[torch.Tensor, float]:
        """Compute the gradients. Return the rows' losses, and this rank's shards' squared norm."""
        self._model.train(settings.dropout_seed is not None)
        self._model.zero_grad()
        # FSDP2 averages over the ranks.
        settings = replace(settings, loss_weight=settings.loss_weight * self._world_size)
        losses = []
        for micro_batch in self._split(batch):
            poll()
            seed_dropout(self._device, settings.dropout_seed, self._rank, micro_batch.first_row)
            with torch.enable_grad():
                own_losses = self._model(micro_batch)
                settings.backpropagate(own_losses, micro_batch.first_row)
            losses.append(own_losses.detach())
        squares = [sum_of_squares(gradient) for _, gradient in self._local_gradients()]
        return torch.cat(losses).cpu().double(), sum(map(float, squares))

    @torch.no_grad()
    def row_losses(
        self, batch: TrainBatch, poll: Callable[[], None], *, is_reference: bool = False
    ) -> torch.Tensor:
        """Return the summed cross-entropy of each of this rank's rows, without dropout."""
        self._model.eval()
        losses = []
        with self._using_reference_weights() if is_reference else nullcontext():
            for micro_batch in self._split(batch):
                poll()
                losses.append(self._model(micro_batch))
                # The root stays gathered for a backward pass, and none follows.
                self._model.reshard()
        return torch.cat(losses).cpu().double()

    @contextmanager
    def _using_reference_weights(self) -> Iterator[None]:
        """Make the model what it was before training. The masters wait in the gradients' room."""
        self._model.zero_grad()
        masters = {name: self._local_weights(name).clone() for name in self._units.trained}
        buffer = torch.empty(_TRANSFER_VALUES)
        try:
            for name in masters:
                read = partial(self._read_reference, name)
                self._fill_shard(name, self._local_weights(name), read, buffer)
            yield
        finally:
            for name, master in masters.items():
                self._local_weights(name).copy_(master)

    @torch.no_grad()
    def update(self, update: AdamWStep) -> None:
        """Update this rank's shards at once."""
        for name, gradient in self._local_gradients():
            if len(gradient) == 0:  # The weight has fewer rows than there are ranks.
                continue
            master, first_moment, second_moment = self._local_sections(name)
            is_matrix = self._parameters[name].ndim > 1
            update.apply(master, first_moment, second_moment, gradient, decays=is_matrix)

    def masters(self) -> Iterator[TensorValues]:
        """Broadcast each rank's trained weights in turn, and yield them on the first rank."""
        buffer = torch.empty(_TRANSFER_VALUES, device=self._device)
        for name in self._units.trained:
            for owner in range(self._world_size):
                yield from self._broadcast_shard(name, owner, buffer)

    def _broadcast_shard(
        self, name: str, owner: int, buffer: torch.Tensor
    ) -> Iterator[TensorValues]:
        span = self._shard_span(name, owner)
        for first in span[::_TRANSFER_VALUES]:
            values = buffer[: span.stop - first]
            if owner == self._rank:
                start = first - span.start
                values.copy_(self._local_weights(name)[start : start + len(values)])
            dist.broadcast(values, owner)
            if self._rank == 0:
                yield TensorValues(name, first, values.cpu())

    def write_state(self, path: Path) -> tuple[list[StateEntry], int]:
        """Write this rank's shards to `path`. Return the file's entries and a section's length."""
        entries = []
        section_values = 0
        for name in self._units.trained:
            span = self._shard_span(name, self._rank)
            if span:
                entry = StateEntry(
                    name=name, first=span.start, length=len(span), position=section_values
                )
                entries.append(entry)
                section_values += len(span)
        num_bytes = state_file_bytes(section_values)
        with closing(ScratchFile(path.parent, num_bytes, name=path.name)) as file:
            for entry in entries:
                self._write_shard(entry, file, section_values)
            file.flush()
        return entries, section_values

    def _write_shard(self, entry: StateEntry, file: ScratchFile, section_values: int) -> None:
        for section, shard in enumerate(self._local_sections(entry.name)):
            for start in range(0, len(shard), _TRANSFER_VALUES):
                data = shard[start : start + _TRANSFER_VALUES].cpu().view(torch.uint8)
                file.write(state_offset(section, section_values, entry.position + start), data)

    def disk_bytes(self) -> int:
        """Return 0, since the shards are all in memory."""
        return 0

    def close(self) -> None:
        """Free the memory."""
        del self._model, self._parameters, self._moments
        gc.collect()
        if self._gpu:
            self._gpu.release()
