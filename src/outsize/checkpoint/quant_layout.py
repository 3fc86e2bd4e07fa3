"""Quantized matrices, which stay packed in their files and in memory, and are expanded a piece at a time.

A `PackedExtent` is a view of the float32 matrix that the files stand for. So it can be cut, joined and transposed like
any other extent, and only reading it has to know the format.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

import torch

from outsize.checkpoint.stored_tensor import Extent, Shape, StoredTensor

PART_ALIGNMENT = 16


class Box(NamedTuple):
    rows: range
    columns: range


def scaled(values: range, per_group: int, cells: int = 1) -> range:
    """The cells that hold these values, where each group of so many values has so many cells."""
    return range(values.start // per_group * cells, -(-values.stop // per_group) * cells)


class QuantLayout(ABC):
    """How one matrix is stored. The leading dimensions of a stack of matrices are folded into its rows."""

    name: str
    shape: tuple[int, int]
    parts: tuple[Extent, ...]
    """Dense and 2-D, such as the integers and their scales. The largest comes first."""
    step: tuple[int, int] = (1, 1)
    """A box starts on multiples of these rows and columns, and ends on them or at the matrix's edge."""

    @abstractmethod
    def windows(self, box: Box) -> tuple[Box, ...]:
        """The cells of each part that a box of values needs. A smaller box never needs others."""

    @abstractmethod
    def decode(self, cells: Sequence[torch.Tensor], box: Box) -> torch.Tensor:
        """The box's values in float32, from its windows, which may be strided and on any device.

        Its temporaries may take three times the result's memory.
        """

    def tensor(self, shape: Sequence[int] | None = None) -> StoredTensor:
        """All of it, in its own shape or with its rows unfolded."""
        whole = Extent.dense(self.parts[0].file, 0, torch.float32, shape or self.shape)
        assert prod(whole.shape) == prod(self.shape) and whole.shape[-1] == self.shape[1]
        return StoredTensor.of(
            PackedExtent(
                whole.file, 0, whole.dtype, whole.shape, whole.strides, whole.origin, 0, self
            )
        )


@dataclass(frozen=True)
class PackedExtent(Extent):
    """`offset` and `strides` count along the float32 matrix, and `num_bytes` and `reads` are what is stored."""

    packing: QuantLayout = None  # type: ignore[assignment]

    def _viewed(self, offset: int, shape: Shape, strides: Shape, origin: Shape) -> "PackedExtent":
        return PackedExtent(self.file, offset, self.dtype, shape, strides, origin, 0, self.packing)

    @property
    def values(self) -> Box:
        """The least that holds it."""
        width = self.packing.shape[1]
        top, left = divmod(self.offset // self.dtype.itemsize, width)
        reaches = [
            ((size - 1) * stride, stride >= width)
            for size, stride in zip(self.shape, self.strides, strict=True)
        ]
        down, across = (
            sum(reach for reach, is_down in reaches if is_down == wanted)
            for wanted in (True, False)
        )
        return Box(range(top, top + down // width + 1), range(left, left + across + 1))

    @property
    def box(self) -> Box:
        """The least that can be decoded."""
        sides = zip(self.values, self.packing.step, self.packing.shape, strict=True)
        return Box(
            *(
                scaled(side, step, step)[: size - side.start // step * step]
                for side, step, size in sides
            )
        )

    @cached_property
    def reads(self) -> tuple[tuple[Extent, int], ...]:
        reads, at = [], 0
        for part, (rows, columns) in zip(
            self.packing.parts, self.packing.windows(self.box), strict=True
        ):
            size, width = part.dtype.itemsize, part.shape[1]
            offset = part.offset + (rows.start * width + columns.start) * size
            raw = Extent.dense(part.file, offset, part.dtype, (len(rows), len(columns)))
            reads.append(
                (
                    replace(raw, pitch=width * size)
                    if len(columns) < width and len(rows) > 1
                    else raw,
                    at,
                )
            )
            at += -(-raw.num_bytes // PART_ALIGNMENT) * PART_ALIGNMENT
        return tuple(reads)

    @cached_property
    def num_bytes(self) -> int:
        last, at = self.reads[-1]
        return 0 if 0 in self.shape else at + last.num_bytes

    def operand(self, data: torch.Tensor) -> "PackedTensor":
        return PackedTensor(self, self.box, tuple(raw.view(data[at:]) for raw, at in self.reads))

    def view(self, data: torch.Tensor) -> torch.Tensor:
        """A copy, unlike a plain extent's."""
        return self.operand(data).expand(self)


@dataclass(frozen=True, eq=False)
class PackedTensor:
    """A packed extent in memory. It stands in for a tensor of which kernels take a few rows at a time."""

    extent: PackedExtent
    box: Box
    cells: tuple[torch.Tensor, ...]
    dtype = None

    @property
    def shape(self) -> Shape:
        return self.extent.shape

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def T(self) -> "PackedTensor":
        own = self.extent
        return PackedTensor(
            own._viewed(own.offset, own.shape[::-1], own.strides[::-1], own.origin[::-1]),
            self.box,
            self.cells,
        )

    def __getitem__(self, rows: slice) -> torch.Tensor:
        start, stop, _ = rows.indices(len(self))
        return self.expand(self.extent.narrow(0, start, stop - start))

    def expand(self, part: Extent) -> torch.Tensor:
        """The values of a part of its extent, in float32."""
        assert isinstance(part, PackedExtent)
        packing, box, (rows, columns) = part.packing, part.box, part.values
        cells = [
            held[_within(own.rows, whole.rows), _within(own.columns, whole.columns)]
            for held, own, whole in zip(
                self.cells, packing.windows(box), packing.windows(self.box), strict=True
            )
        ]
        corner = packing.decode(cells, box)[
            rows.start - box.rows.start :, columns.start - box.columns.start :
        ]
        width, (down, across) = packing.shape[1], corner.stride()
        return corner.as_strided(
            part.shape, [s // width * down if s >= width else s * across for s in part.strides]
        )


def _within(inner: range, outer: range) -> slice:
    return slice(inner.start - outer.start, inner.stop - outer.start)
