"""The interface between the training engine and its strategies, and the values that cross it."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import torch

from outsize.train.data.token_dataset import NO_LOSS
from outsize.train.objectives import BackwardSettings
from outsize.train.state_format import StateEntry
from outsize.utils.integers import round_down

_NORM_GROUP_VALUES = 1024


class MicroBatch(NamedTuple):
    """The rows that go through one call of the model's forward. A plan calls this a chunk."""

    input_ids: torch.Tensor  # [rows, tokens]
    target_positions: torch.Tensor  # [targets]: which tokens have one, counted row by row
    targets: torch.Tensor  # [targets]
    first_row: int
    """Where it starts in the rank's batch. This seeds its dropout."""
    is_dummy: bool = False

    @classmethod
    def from_labels(
        cls, input_ids: torch.Tensor, labels: torch.Tensor, first_row: int, device: torch.device
    ) -> Self:
        """Build a micro-batch on `device`, in which each token's target is the next label."""
        next_labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=NO_LOSS).flatten()
        positions = (next_labels != NO_LOSS).nonzero()[:, 0]
        return cls(
            input_ids=input_ids.to(device),
            target_positions=positions.to(device),
            targets=next_labels[positions].to(device),
            first_row=first_row,
        )

    @classmethod
    def dummy(cls, device: torch.device) -> Self:
        """Build a micro-batch with no targets, which keeps an idle rank in step with the others."""
        input_ids = torch.ones((1, 2), dtype=torch.long)
        labels = torch.full((1, 2), NO_LOSS)
        micro_batch = cls.from_labels(input_ids, labels, first_row=0, device=device)
        return micro_batch._replace(is_dummy=True)


class TrainBatch(NamedTuple):
    """One rank's rows of a step, on the CPU. Labels are not shifted, as in transformers."""

    input_ids: torch.Tensor  # [rows, tokens]
    labels: torch.Tensor  # [rows, tokens]

    def micro_batches(
        self, max_rows: int, device: torch.device, rows: range | None = None
    ) -> list[MicroBatch]:
        """Split the given `rows`, or all rows, into micro-batches of at most `max_rows`."""
        rows = rows or range(len(self.labels))
        micro_batches = []
        for first_row in rows[::max_rows]:
            own = slice(first_row, min(first_row + max_rows, rows.stop))
            micro_batches.append(
                MicroBatch.from_labels(self.input_ids[own], self.labels[own], first_row, device)
            )
        return micro_batches


class TensorValues(NamedTuple):
    """Consecutive values of a flattened tensor, starting at index `first`."""

    name: str
    first: int
    values: torch.Tensor


@dataclass(frozen=True)
class AdamWStep:
    """The settings of one step of AdamW, which is applied to the state a part at a time."""

    number: int
    """Counts the updates from 1, for the bias correction."""
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    divisor: float
    """What the gradients are divided by, which undoes loss scaling and does the clipping."""

    def apply(
        self,
        master: torch.Tensor,
        first_moment: torch.Tensor,
        second_moment: torch.Tensor,
        gradient: torch.Tensor,
        *,
        decays: bool,
    ) -> None:
        """Update the master weights and both moments in place. This overwrites `gradient` too."""
        torch._fused_adamw_(
            [master],
            [gradient],
            [first_moment],
            [second_moment],
            max_exp_avg_sqs=[],
            state_steps=[master.new_full((), self.number)],
            lr=self.lr,
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=self.weight_decay if decays else 0.0,
            eps=self.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=master.new_full((), self.divisor),
        )


def sum_of_squares(values: torch.Tensor) -> torch.Tensor:
    """Return the sum of the squares of a flat tensor, in float64.

    It adds up the norms of short groups, since one long sum in float32 would lose the small terms.
    """
    num_grouped = round_down(len(values), _NORM_GROUP_VALUES)
    groups = values[:num_grouped].view(-1, _NORM_GROUP_VALUES)
    remainder = values[None, num_grouped:]
    norms = [torch.linalg.vector_norm(part, dim=-1) for part in (groups, remainder)]
    return torch.cat(norms).double().square().sum()


def seed_dropout(device: torch.device, *location: int | str | None) -> None:
    """Seed torch's generators from a location in training, such as a step, a row and a block.

    A block that is computed again, or a run that is resumed, then drops the same values.
    """
    seed = zlib.crc32(repr(location).encode())
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda" and torch.cuda.is_initialized():
        torch.cuda.default_generators[device.index].manual_seed(seed)


class TrainStrategy(Protocol):
    """Holds the master weights and AdamW's moments, and computes with them.

    With several ranks, all of them must make each call.
    """

    @property
    def is_whole(self) -> bool:
        """Return False once a failed transfer may have left an update half done."""

    def gradients(
        self, batch: TrainBatch, settings: BackwardSettings, poll: Callable[[], None]
    ) -> tuple[torch.Tensor, float]:
        """Compute the gradient of the weighted loss of all the ranks' rows, and keep it.

        Return the summed cross-entropy of each of this rank's rows, on the CPU, and its share of
        the gradient's squared norm. `poll` is called from time to time, and may raise. The state
        is then as it was.
        """

    def row_losses(
        self, batch: TrainBatch, poll: Callable[[], None], *, is_reference: bool = False
    ) -> torch.Tensor:
        """Return the summed cross-entropy of each of this rank's rows, without dropout.

        With `is_reference`, the model is as it was before training. That takes no more memory.
        """

    def update(self, update: AdamWStep) -> None:
        """Apply the last gradients. This may be put off until the weights are next needed."""

    def masters(self) -> Iterator[TensorValues]:
        """Yield all trained weights on the first rank, a few MiB at a time, and none on the others.

        Each item is valid only until the next is asked for.
        """

    def write_state(self, path: Path) -> tuple[list[StateEntry], int]:
        """Write this rank's state file. Return its entries and the length of a section."""

    def disk_bytes(self) -> int:
        """Return the disk space that this rank's state takes."""

    def close(self) -> None:
        """Free the memory, and remove the scratch files."""
