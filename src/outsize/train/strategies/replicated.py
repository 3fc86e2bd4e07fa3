"""LoRA on a quantized base model, over several ranks.

FSDP2 could shard the base only after dequantizing it, so each rank streams all of it instead.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from outsize.planner.training.plan import StateKind, TrainPlan
from outsize.train.initial_state import InitialState
from outsize.train.objectives import BackwardSettings
from outsize.train.offload.regions import allocate_on_device
from outsize.train.setup import TrainSetup
from outsize.train.state_format import StateEntry
from outsize.train.strategies.streamed import StreamedStrategy
from outsize.train.strategy import MicroBatch, TensorValues, TrainBatch, sum_of_squares
from outsize.train.unit_layout import StatePiece, Unit


class ReplicatedStrategy(StreamedStrategy):
    """Data-parallel training, in which the ranks sum their gradients.

    Every rank has the whole adapter and makes the same updates, so the first one saves for all.
    """

    def __init__(self, setup: TrainSetup, plan: TrainPlan, initial_state: InitialState) -> None:
        super().__init__(setup, plan, initial_state, working_folder=None)
        self._ranks = setup.ranks
        self._is_first_rank = self._ranks.place.rank == 0
        self._reduce_buffer = allocate_on_device(setup.environment.gpu, self._piece_bytes)

    def _split_into_passes(self, batch: TrainBatch) -> list[list[MicroBatch]]:
        """Add dummy passes until all ranks have as many, since they poll together at each load."""
        passes = super()._split_into_passes(batch)
        num_missing = max(self._ranks.gather(len(passes))) - len(passes)
        dummy_pass = [MicroBatch.dummy(self._device)]
        return passes + [dummy_pass] * num_missing

    def gradients(
        self, batch: TrainBatch, settings: BackwardSettings, poll: Callable[[], None]
    ) -> tuple[torch.Tensor, float]:
        """Compute the gradients, and sum them over the ranks.

        Return this rank's rows' losses, and the squared norm on the first rank or 0 on the others.
        """
        rank_info = self._ranks.place
        if settings.dropout_seed is not None:
            rank_seed = settings.dropout_seed * rank_info.world_size + rank_info.rank
            settings = replace(settings, dropout_seed=rank_seed)
        losses, _ = super().gradients(batch, settings, poll)
        squares = [self._all_reduce_gradient(unit, piece) for unit, piece in self._all_pieces()]
        if not self._is_first_rank:
            return losses, 0.0
        return losses, float(torch.stack(squares).sum())

    def _all_reduce_gradient(self, unit: Unit, piece: StatePiece) -> torch.Tensor:
        """Replace a piece's gradient with its sum over the ranks, and return its squared norm."""
        region = self._state.regions[unit, StateKind.GRADIENTS]
        workers = self._prefetcher.workers
        data = self._reduce_buffer[: piece.state_bytes]
        workers.run_all([partial(region.fetch, piece.state_offset, data)])
        values = data.view(torch.float32)
        dist.all_reduce(values)
        squares = sum_of_squares(values)
        workers.run_all([partial(region.store, piece.state_offset, data)])
        return squares

    def masters(self) -> Iterator[TensorValues]:
        """Yield the trained weights on the first rank, and nothing on the others."""
        if self._is_first_rank:
            return super().masters()
        return iter(())

    def write_state(self, path: Path) -> tuple[list[StateEntry], int]:
        """Write the whole state on the first rank, and an empty file on the others."""
        if self._is_first_rank:
            return super().write_state(path)
        path.touch()
        return [], 0

    def close(self) -> None:
        """Free the memory, and remove the scratch files."""
        del self._reduce_buffer
        super().close()
