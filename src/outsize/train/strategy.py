"""The vocabulary of training, and what both ways of running it provide."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import torch

from outsize.train.data.token_dataset import NO_LOSS

SECTIONS = 3
"""Of the state: master weights, then AdamW's first moments, then its second."""

Read = Callable[[int, str, int, torch.Tensor], None]
"""Fills a flat tensor from a section of the starting state, given a tensor's name and the first value wanted."""


class MicroBatch(NamedTuple):
    """The rows of one forward call."""

    input_ids: torch.Tensor  # [rows, tokens]
    places: torch.Tensor  # of the tokens that have a target, counted row by row
    targets: torch.Tensor
    first_row: int

    @classmethod
    def of(
        cls, input_ids: torch.Tensor, labels: torch.Tensor, first_row: int, device: torch.device
    ) -> Self:
        shifted = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=NO_LOSS).flatten()
        places = (shifted != NO_LOSS).nonzero()[:, 0]
        return cls(input_ids.to(device), places.to(device), shifted[places].to(device), first_row)

    @classmethod
    def blank(cls, device: torch.device) -> Self:
        """It has nothing to learn."""
        return cls.of(torch.ones((1, 2), dtype=torch.long), torch.full((1, 2), NO_LOSS), 0, device)


class TrainBatch(NamedTuple):
    """One rank's rows of a step, on the CPU. Labels are as transformers takes them."""

    input_ids: torch.Tensor
    labels: torch.Tensor

    def chunks(
        self, chunk_rows: int, device: torch.device, rows: range | None = None
    ) -> list[MicroBatch]:
        rows = rows or range(len(self.labels))
        parts = (slice(first, min(first + chunk_rows, rows.stop)) for first in rows[::chunk_rows])
        return [
            MicroBatch.of(self.input_ids[part], self.labels[part], part.start, device)
            for part in parts
        ]


class TensorValues(NamedTuple):
    """A run of one tensor's values, counted row by row. It is valid until the next is asked for."""

    name: str
    first: int
    values: torch.Tensor


class StateEntry(NamedTuple):
    """Where a run of one tensor's values lies in each section of a state file."""

    name: str
    first: int
    length: int
    position: int


@dataclass(frozen=True)
class AdamWStep:
    """One step of AdamW."""

    number: int
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    divisor: float
    """Of the gradients, which undoes loss scaling and does the clipping."""

    def apply(
        self,
        master: torch.Tensor,
        first: torch.Tensor,
        second: torch.Tensor,
        gradient: torch.Tensor,
        decays: bool,
    ) -> None:
        """It overwrites `gradient` too."""
        number, divisor = (master.new_full((), value) for value in (self.number, self.divisor))
        torch._fused_adamw_(
            [master],
            [gradient],
            [first],
            [second],
            [],
            [number],
            lr=self.lr,
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=self.weight_decay * decays,
            eps=self.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=divisor,
        )


def sum_of_squares(values: torch.Tensor) -> torch.Tensor:
    """Of a flat tensor, in float64. One long sum in float32 would lose the small terms."""
    whole = len(values) // 1024 * 1024
    norms = [
        torch.linalg.vector_norm(part, dim=-1)
        for part in (values[:whole].view(-1, 1024), values[None, whole:])
    ]
    return torch.cat(norms).double().square().sum()


def seed_dropout(device: torch.device, *place: int | str) -> None:
    """What is dropped depends only on the place, so a recomputation or a resumed run drops the same."""
    seed = zlib.crc32(repr(place).encode())
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda" and torch.cuda.is_initialized():
        torch.cuda.default_generators[device.index].manual_seed(seed)


class TrainStrategy(Protocol):
    """Holds the state. With several ranks, all of them make each call."""

    @property
    def is_whole(self) -> bool:
        """False once a failed transfer may have left an update half done."""

    def gradients(
        self, batch: TrainBatch, weight: float, seed: int, poll: Callable[[], None]
    ) -> tuple[float, float]:
        """This rank's summed loss, and its part of the squared norm of the gradient of `weight` times every rank's.

        `poll` is called now and then, and may raise. The state is then as it was.
        """

    def loss(self, batch: TrainBatch, poll: Callable[[], None]) -> float:
        """Summed, and without dropout."""

    def update(self, update: AdamWStep) -> None:
        """Uses the last gradients. It may be put off until the weights are next needed."""

    def masters(self) -> Iterator[TensorValues]:
        """All the trained values on the first rank, a few MiB at a time, and none on the others."""

    def write_state(self, path: Path) -> tuple[list[StateEntry], int]:
        """Makes a file of this rank's state. Returns what is in it, and the number of values in a section."""

    def disk_bytes(self) -> int: ...

    def close(self) -> None: ...
