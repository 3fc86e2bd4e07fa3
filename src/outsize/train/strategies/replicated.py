"""LoRA on a packed base over several ranks. FSDP2 would shard it expanded, so each rank streams all of it instead."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from outsize.backend.device.host import allocate_host
from outsize.planner.training.plan import StateKind, TrainPlan
from outsize.train.initial_state import InitialState
from outsize.train.offload.unit_prefetcher import finish
from outsize.train.setup import TrainSetup
from outsize.train.strategies.streamed import StreamedStrategy
from outsize.train.strategy import MicroBatch, StateEntry, TensorValues, TrainBatch, sum_of_squares


class ReplicatedStrategy(StreamedStrategy):
    """Every rank has the whole adapter and takes the same updates, so the first speaks for all."""

    def __init__(self, setup: TrainSetup, plan: TrainPlan, origin: InitialState) -> None:
        super().__init__(setup, plan, origin, None)
        self._ranks, self._is_first = setup.ranks, setup.ranks.place.rank == 0
        self._buffer = (setup.environment.gpu.allocate if setup.environment.gpu else allocate_host)(
            self._piece_bytes
        )

    def _passes(self, batch: TrainBatch) -> list[list[MicroBatch]]:
        """The ranks poll together at each visit, so one with fewer passes adds some that have nothing to learn."""
        passes = super()._passes(batch)
        return passes + [[MicroBatch.blank(self._device)]] * (
            max(self._ranks.gather(len(passes))) - len(passes)
        )

    def gradients(
        self, batch: TrainBatch, weight: float, seed: int, poll: Callable[[], None]
    ) -> tuple[float, float]:
        place, squares = self._ranks.place, []
        loss, _ = super().gradients(batch, weight, seed * place.world_size + place.rank, poll)
        for unit, piece in self._pieces():
            region, data = (
                self._state.regions[unit, StateKind.GRADIENTS],
                self._buffer[: 4 * piece.length],
            )
            finish(
                self._prefetcher.submit(
                    [partial(region.fetch, 4 * piece.start, data)], (), self._prefetcher.fence()
                )
            )
            dist.all_reduce(values := data.view(torch.float32))
            squares.append(sum_of_squares(values))
            finish(
                self._prefetcher.submit(
                    [partial(region.store, 4 * piece.start, data)], (), self._prefetcher.fence()
                )
            )
        return loss, float(torch.stack(squares).sum()) if self._is_first else 0.0

    def masters(self) -> Iterator[TensorValues]:
        return super().masters() if self._is_first else iter(())

    def write_state(self, path: Path) -> tuple[list[StateEntry], int]:
        if self._is_first:
            return super().write_state(path)
        path.touch()
        return [], 0

    def close(self) -> None:
        del self._buffer
        super().close()
