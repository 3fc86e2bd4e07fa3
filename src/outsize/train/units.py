"""Groups a model's weights into units, and lays out each unit's buffers and state."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import prod
from typing import NamedTuple

import torch

from outsize.checkpoint.quant_layout import PackedExtent
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.model.lora import Lora
from outsize.model.meta_model import MetaModel
from outsize.model.ops import UnsupportedModel
from outsize.model.traced_model import TracedModel
from outsize.model.training_model import TrainingModel
from outsize.planner.plan import PAGE_BYTES
from outsize.planner.training.plan import whole_pages

_ALIGNED_VALUES = 64
_PAGE_VALUES = PAGE_BYTES // 4


class UnitMember(NamedTuple):
    """A tensor, or some rows of one."""

    name: str
    first_row: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    loaded_at: int = 0
    """In bytes."""
    state_at: int | None = None
    """In values, or None if it is frozen."""
    is_packed: bool = False
    """Frozen and quantized, so that only a bay has it expanded."""

    @property
    def first(self) -> int:
        return self.first_row * prod(self.shape[1:])

    @property
    def length(self) -> int:
        return prod(self.shape)

    def weight(self, loaded: torch.Tensor) -> torch.Tensor:
        return (
            loaded[self.loaded_at :][: self.length * self.dtype.itemsize]
            .view(self.dtype)
            .view(self.shape)
        )

    def gradient(self, gradients: torch.Tensor) -> torch.Tensor | None:
        return (
            None
            if self.state_at is None
            else gradients[self.state_at :][: self.length].view(self.shape)
        )


class StatePiece(NamedTuple):
    """Whole pages of a unit's state that are alike, and are moved and updated together."""

    start: int
    length: int
    loaded_at: int
    dtype: torch.dtype
    decays: bool

    def overlaps(self, members: Sequence[UnitMember]) -> Iterator[tuple[UnitMember, int, slice]]:
        """The members in it, with the number of their first value in it, and where in it they lie."""
        for member in members:
            if member.state_at is not None:
                start = max(self.start, member.state_at)
                stop = min(self.start + self.length, member.state_at + member.length)
                if start < stop:
                    yield (
                        member,
                        member.first + start - member.state_at,
                        slice(start - self.start, stop - self.start),
                    )


@dataclass(eq=False)
class Unit:
    """Weights that are loaded together. The frozen ones come first, and of those the plain ones."""

    members: list[UnitMember]
    pieces: list[StatePiece]
    plain_bytes: int
    """Of those that are frozen and not packed."""
    loaded_bytes: int
    num_trained: int

    @classmethod
    def of(
        cls, frozen: Sequence[UnitMember], trained: Sequence[UnitMember], piece_bytes: int
    ) -> "Unit":
        unit, step = cls([], [], 0, 0, 0), piece_bytes // 4
        for member in sorted(frozen, key=lambda member: member.is_packed):
            unit.members.append(member._replace(loaded_at=unit.loaded_bytes))
            unit.loaded_bytes += whole_pages(member.length * member.dtype.itemsize)
            unit.plain_bytes = unit.plain_bytes if member.is_packed else unit.loaded_bytes

        def kind(member: UnitMember) -> tuple[int, bool]:
            return member.dtype.itemsize, len(member.shape) > 1

        for (size, decays), group in groupby(sorted(trained, key=kind), kind):
            count = 0
            for member in group:
                at = {
                    "loaded_at": unit.loaded_bytes + count * size,
                    "state_at": unit.num_trained + count,
                }
                unit.members.append(member._replace(**at))  # type: ignore[arg-type]
                count += -(-member.length // _ALIGNED_VALUES) * _ALIGNED_VALUES
            count = -(-count // _PAGE_VALUES) * _PAGE_VALUES
            for start in range(0, count, step):
                place = (
                    unit.num_trained + start,
                    min(step, count - start),
                    unit.loaded_bytes + start * size,
                )
                unit.pieces.append(StatePiece(*place, member.dtype, decays))
            unit.loaded_bytes, unit.num_trained = (
                unit.loaded_bytes + count * size,
                unit.num_trained + count,
            )
        return unit

    @property
    def num_packed(self) -> int:
        return sum(member.length for member in self.members if member.is_packed)


class Units:
    """A unit for each block, several for each embedding and the head, and one, always loaded, for all else.

    Tied tensors go by the first of their names.
    """

    def __init__(self, traced_model: TracedModel, lora: Lora | None, piece_bytes: int) -> None:
        self.traced_model, self.lora, self.piece_bytes = traced_model, lora, piece_bytes
        training_model = self.new_student()
        places, self.ties = training_model.meta_model.places, training_model.meta_model.ties()
        added = lora.names() if lora else []
        self.matrices = [*traced_model.streamed, *added]
        """The names that are given a handle."""
        vectors = [
            name
            for name in traced_model.whole
            if places[name].is_parameter and places[name].meta.requires_grad
        ]
        self.vectors = [] if lora else vectors
        """Those that are trained as plain tensors."""
        self.fixed = [name for name in traced_model.whole if name not in self.vectors]
        self.trained = {
            self.ties[n][0]: places[n].meta.shape for n in added or [*self.matrices, *self.vectors]
        }
        self.head = self.ties[training_model.head_weight][0]
        packed = {
            n
            for n, t in self.stored().items()
            if lora and any(isinstance(e, PackedExtent) for e in t.extents)
        }
        members = {
            name: UnitMember(
                name,
                0,
                tuple(places[name].meta.shape),
                training_model.meta_model.dtype_of(name),
                is_packed=name in packed,
            )
            for name in (self.ties[name][0] for name in [*self.matrices, *self.vectors])
        }
        tables = self._table_names(training_model)
        owned: dict[str | None, list[UnitMember]] = defaultdict(list)
        for name in [name for name in members if name not in tables]:
            owned[training_model.block_of(self.ties[name])].append(members[name])

        def unit(own: Sequence[UnitMember]) -> Unit:
            frozen, trained = (
                [m for m in own if (m.name in self.trained) == wanted] for wanted in (False, True)
            )
            return Unit.of(frozen, trained, piece_bytes)

        self.outer = unit(owned[None])
        self.blocks = {name: unit(owned[name]) for name, _ in traced_model.usage.blocks}
        if not self.blocks or len(self.blocks) < len(traced_model.usage.blocks):
            raise UnsupportedModel("It does not go through its blocks once each.")
        max_bytes = max(block.loaded_bytes for block in self.blocks.values())
        self.tables = {
            name: [unit([part]) for part in _cut(members[name], max_bytes)] for name in tables
        }
        self.all = [
            self.outer,
            *(part for parts in self.tables.values() for part in parts),
            *self.blocks.values(),
        ]

    def stored(self) -> dict[str, StoredTensor]:
        """Where the files have each tensor, by its own name and by the first that it is tied to."""
        stored = self.traced_model.stored
        return {self.ties[name][0]: tensor for name, tensor in stored.items()} | stored

    def new_student(self, dtype: torch.dtype | None = None) -> TrainingModel:
        return TrainingModel(
            MetaModel(self.traced_model.config, dtype or self.traced_model.dtype, self.lora)
        )

    def _table_names(self, training_model: TrainingModel) -> list[str]:
        usage, ties = self.traced_model.usage, self.ties
        in_blocks = {
            ties[use.name][0] for _, stretch in usage.blocks for use in usage.uses[stretch]
        }
        products = {
            ties[u.name][0]
            for u in usage.uses
            if u.kind != "lookup" and u.name != training_model.head_weight
        }
        names = [
            ties[use.name][0]
            for use in usage.uses
            if use.kind == "lookup" or use.name == training_model.head_weight
        ]
        tables = [name for name in dict.fromkeys(names) if name not in in_blocks | products]
        if self.head not in tables:
            raise UnsupportedModel("It uses its head's weight for more than the logits.")
        return tables


def _cut(table: UnitMember, max_bytes: int) -> Iterator[UnitMember]:
    rows, width = table.shape
    count = -(-rows // max(16, max_bytes // (width * table.dtype.itemsize) // 16 * 16))
    step = -(-rows // (16 * count)) * 16
    return (
        table._replace(first_row=row, shape=(min(step, rows - row), width))
        for row in range(0, rows, step)
    )
