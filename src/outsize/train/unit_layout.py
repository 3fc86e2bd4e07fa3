"""Lays out one unit: a group of weights that are loaded onto the device together.

A unit has two layouts. Its weights buffer holds all its weights in the dtypes that the model
computes in, and is addressed in bytes. Its state (master weights, moments and gradients) holds only
the trained ones, in float32, and is addressed in values.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from math import prod
from typing import NamedTuple, Self

import torch

from outsize.planner.plan import PAGE_BYTES
from outsize.planner.training.plan import whole_pages
from outsize.train.state_format import VALUE_BYTES
from outsize.utils.integers import round_up

_MEMBER_ALIGNMENT_VALUES = 64
_PAGE_VALUES = PAGE_BYTES // VALUE_BYTES


class UnitMember(NamedTuple):
    """A tensor, or consecutive rows of one, and where its unit keeps it."""

    name: str
    first_row: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    weights_offset: int = 0
    """Where it starts in the unit's weights buffer, in bytes."""
    state_position: int | None = None
    """Where it starts in the unit's state, in values, or None if it is frozen."""
    is_packed: bool = False
    """Whether it is frozen and quantized. Only a unit buffer then has it dequantized."""
    is_routed: bool = False
    """Whether it is a frozen stack of experts, of which only those that get tokens are loaded."""

    @property
    def first_value(self) -> int:
        """Return the index of its first value in the whole tensor, flattened."""
        return self.first_row * prod(self.shape[1:])

    @property
    def num_values(self) -> int:
        """Return how many values it has."""
        return prod(self.shape)

    @property
    def num_bytes(self) -> int:
        """Return its size in a weights buffer."""
        return self.num_values * self.dtype.itemsize

    def weight_in(self, weights: torch.Tensor) -> torch.Tensor:
        """Return its view of the unit's weights buffer."""
        data = weights[self.weights_offset : self.weights_offset + self.num_bytes]
        return data.view(self.dtype).view(self.shape)

    def gradient_in(self, gradients: torch.Tensor) -> torch.Tensor | None:
        """Return its view of the unit's gradients, or None if it is frozen."""
        if self.state_position is None:
            return None
        values = gradients[self.state_position : self.state_position + self.num_values]
        return values.view(self.shape)


class StatePiece(NamedTuple):
    """Whole pages of a unit's state that are moved and updated together."""

    position: int
    """Where it starts in the unit's state, in values."""
    num_values: int
    weights_offset: int
    """Where its values go in the unit's weights buffer, in bytes."""
    dtype: torch.dtype
    """What its master weights are cast to in the weights buffer."""
    decays: bool
    """Whether weight decay applies, as it does to matrices and not to vectors."""

    @property
    def state_offset(self) -> int:
        """Return where it starts in each kind of the unit's state, in bytes."""
        return VALUE_BYTES * self.position

    @property
    def state_bytes(self) -> int:
        """Return its size in each kind of the unit's state."""
        return VALUE_BYTES * self.num_values

    def weight_in(self, weights: torch.Tensor) -> torch.Tensor:
        """Return its flat view of the unit's weights buffer."""
        num_bytes = self.num_values * self.dtype.itemsize
        return weights[self.weights_offset : self.weights_offset + num_bytes].view(self.dtype)


class TensorOverlap(NamedTuple):
    """The values of one tensor that lie in a piece of the state."""

    name: str
    first_value: int
    """The index of the first of them in the whole tensor, flattened."""
    in_piece: slice


@dataclass(eq=False)
class Unit:
    """Weights that are loaded together. A unit is equal only to itself, so it can be a dict's key.

    Its weights buffer has the plain frozen weights first, then the packed ones, then the trained.
    """

    members: list[UnitMember] = field(default_factory=list)
    pieces: list[StatePiece] = field(default_factory=list)
    plain_bytes: int = 0
    """The size of the start of the weights buffer that is frozen and not packed."""
    unrouted_bytes: int = 0
    """The size of the start of that, which leaves out the experts."""
    weights_bytes: int = 0
    state_values: int = 0
    """The number of trained values, with their padding."""

    @classmethod
    def lay_out(
        cls, frozen: Sequence[UnitMember], trained: Sequence[UnitMember], piece_bytes: int
    ) -> Self:
        """Give each member its place, and cut the state into pieces of at most `piece_bytes`."""
        unit = cls()
        for member in sorted(frozen, key=lambda member: (member.is_packed, member.is_routed)):
            unit._add_frozen(member)
        for (_, decays), group in groupby(sorted(trained, key=_piece_kind), key=_piece_kind):
            unit._add_trained(list(group), decays, piece_bytes // VALUE_BYTES)
        return unit

    def _add_frozen(self, member: UnitMember) -> None:
        self.members.append(member._replace(weights_offset=self.weights_bytes))
        self.weights_bytes += whole_pages(member.num_bytes)
        if not member.is_packed:
            self.plain_bytes = self.weights_bytes
            if not member.is_routed:
                self.unrouted_bytes = self.weights_bytes

    def _add_trained(self, members: list[UnitMember], decays: bool, piece_values: int) -> None:
        """Append members that can share pieces, and the pieces that hold them."""
        dtype = members[-1].dtype
        num_values = 0
        for member in members:
            placed = member._replace(
                weights_offset=self.weights_bytes + num_values * dtype.itemsize,
                state_position=self.state_values + num_values,
            )
            self.members.append(placed)
            num_values += round_up(member.num_values, _MEMBER_ALIGNMENT_VALUES)
        num_values = round_up(num_values, _PAGE_VALUES)
        for start in range(0, num_values, piece_values):
            piece = StatePiece(
                position=self.state_values + start,
                num_values=min(piece_values, num_values - start),
                weights_offset=self.weights_bytes + start * dtype.itemsize,
                dtype=dtype,
                decays=decays,
            )
            self.pieces.append(piece)
        self.weights_bytes += num_values * dtype.itemsize
        self.state_values += num_values

    @property
    def packed_values(self) -> int:
        """Return how many values are dequantized each time that the unit is loaded."""
        return sum(member.num_values for member in self.members if member.is_packed)

    def tensors_in(self, piece: StatePiece) -> Iterator[TensorOverlap]:
        """Yield the part of each trained tensor that lies in one of the unit's pieces."""
        for member in self.members:
            if member.state_position is None:
                continue
            start = max(piece.position, member.state_position)
            stop = min(piece.position + piece.num_values, member.state_position + member.num_values)
            if start < stop:
                yield TensorOverlap(
                    name=member.name,
                    first_value=member.first_value + start - member.state_position,
                    in_piece=slice(start - piece.position, stop - piece.position),
                )


def _piece_kind(member: UnitMember) -> tuple[int, bool]:
    """Return what members must agree on to share a piece: a value's size, and weight decay."""
    is_matrix = len(member.shape) > 1
    return member.dtype.itemsize, is_matrix
