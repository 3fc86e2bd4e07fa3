"""Describes quantized matrices, which stay packed on disk and in memory until a piece is needed.

A `PackedExtent` is a view of the float32 matrix that the files stand for. So it can be cut, joined
and transposed like any other extent, and only reading it has to know the format.

Three words recur. A *part* is one stored tensor of the matrix, such as its integers or its scales.
A *cell* is one element of a part. A *window* is the rectangle of a part's cells that is needed to
decode a given rectangle (a *box*) of the matrix's values.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

import torch

from outsize.checkpoint.stored_tensor import Extent, Shape, StoredTensor
from outsize.utils.integers import ceil_div, round_down, round_up

_PART_ALIGNMENT_BYTES = 16
"""In memory, each part's window starts on a multiple of this, so that any dtype can view it."""


class Box(NamedTuple):
    """A rectangle of a matrix."""

    rows: range
    columns: range


def cell_range(values: range, values_per_group: int, cells_per_group: int = 1) -> range:
    """Return the cells that hold `values`, where each group of values takes so many cells."""
    first_group = values.start // values_per_group
    stop_group = ceil_div(values.stop, values_per_group)
    return range(first_group * cells_per_group, stop_group * cells_per_group)


class QuantLayout(ABC):
    """How one quantized matrix is stored, and how to decode it.

    The leading dimensions of a stack of matrices are folded into its rows.
    """

    name: str
    """The format's name, as the user sees it."""
    shape: tuple[int, int]
    parts: tuple[Extent, ...]
    """The stored tensors, each dense and 2-D. The largest comes first."""
    step: tuple[int, int] = (1, 1)
    """A box starts on multiples of these rows and columns, and ends on them or at the edge."""

    @abstractmethod
    def windows(self, box: Box) -> tuple[Box, ...]:
        """Return the cells of each part that `box` needs. A smaller box never needs others."""

    @abstractmethod
    def decode(self, cells: Sequence[torch.Tensor], box: Box) -> torch.Tensor:
        """Return the values of `box` in float32, given the cells of each of its windows.

        The cells may be strided, and on any device. Temporaries may take up to three times the
        result's memory.
        """

    def tensor(self, shape: Sequence[int] | None = None) -> StoredTensor:
        """Return the whole matrix, or with `shape` the stack that its rows unfold into."""
        whole = Extent.dense(self.parts[0].file, 0, torch.float32, shape or self.shape)
        assert prod(whole.shape) == prod(self.shape)
        assert whole.shape[-1] == self.shape[1]
        no_pitch = 0
        extent = PackedExtent(
            whole.file, 0, whole.dtype, whole.shape, whole.strides, whole.origin, no_pitch, self
        )
        return StoredTensor.of(extent)


@dataclass(frozen=True)
class PackedExtent(Extent):
    """An extent of a quantized matrix.

    `offset` and `strides` count along the float32 matrix that it stands for, while `num_bytes` and
    `reads` describe what is really stored.
    """

    # It needs a default only because the field before it has one.
    packing: QuantLayout = None  # type: ignore[assignment]

    def _with_geometry(
        self, offset: int, shape: Shape, strides: Shape, origin: Shape
    ) -> "PackedExtent":
        no_pitch = 0
        return PackedExtent(
            self.file, offset, self.dtype, shape, strides, origin, no_pitch, self.packing
        )

    @property
    def values(self) -> Box:
        """The smallest box of the matrix that holds all of this extent's values."""
        width = self.packing.shape[1]
        top, left = divmod(self.offset // self.dtype.itemsize, width)
        elements_down = 0
        elements_across = 0
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride >= width:
                elements_down += (size - 1) * stride
            else:
                elements_across += (size - 1) * stride
        bottom = top + elements_down // width
        right = left + elements_across
        return Box(range(top, bottom + 1), range(left, right + 1))

    @property
    def box(self) -> Box:
        """The smallest box that holds all of this extent's values and can be decoded."""
        rows, columns = self.values
        row_step, column_step = self.packing.step
        height, width = self.packing.shape
        return Box(_widened(rows, row_step, height), _widened(columns, column_step, width))

    def min_length(self, dim: int) -> int:
        """Return the fewest indices of `dim` that can be decoded without their neighbours."""
        row_step, column_step = self.packing.step
        width = self.packing.shape[1]
        if self.strides[dim] == width:
            return row_step
        if self.strides[dim] < width:
            return column_step
        return 1  # This dimension counts the matrices of a stack.

    @cached_property
    def reads(self) -> tuple[tuple[Extent, int], ...]:
        """The window of each part, with its offset among this extent's bytes."""
        reads = []
        offset = 0
        for part, window in zip(self.packing.parts, self.packing.windows(self.box), strict=True):
            raw = _window_extent(part, window)
            reads.append((raw, offset))
            offset += round_up(raw.num_bytes, _PART_ALIGNMENT_BYTES)
        return tuple(reads)

    @cached_property
    def num_bytes(self) -> int:
        """The memory that it takes while it is packed."""
        if 0 in self.shape:
            return 0
        last_read, offset = self.reads[-1]
        return offset + last_read.num_bytes

    def operand(self, data: torch.Tensor) -> "PackedTensor":
        """Return this extent, still packed, sharing the memory of `data`."""
        cells = tuple(raw.view(data[offset:]) for raw, offset in self.reads)
        return PackedTensor(self, self.box, cells)

    def view(self, data: torch.Tensor) -> torch.Tensor:
        """Return this extent's values in float32. Unlike a plain extent's, they are a copy."""
        return self.operand(data).expand(self)


@dataclass(frozen=True, eq=False)
class PackedTensor:
    """A packed extent in memory. It stands in for a tensor that is used a few rows at a time."""

    extent: PackedExtent
    box: Box
    cells: tuple[torch.Tensor, ...]
    """The window of each part for `box`."""
    dtype = None

    @property
    def shape(self) -> Shape:
        """The shape of the values that it stands for."""
        return self.extent.shape

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def T(self) -> "PackedTensor":
        """The transpose, which shares the same cells."""
        extent = self.extent
        transposed = extent._with_geometry(
            extent.offset, extent.shape[::-1], extent.strides[::-1], extent.origin[::-1]
        )
        return PackedTensor(transposed, self.box, self.cells)

    def __getitem__(self, rows: slice) -> torch.Tensor:
        start, stop, _ = rows.indices(len(self))
        return self.expand(self.extent.narrow(0, start, stop - start))

    def expand(self, part: Extent) -> torch.Tensor:
        """Decode a part of this tensor's extent to float32."""
        assert isinstance(part, PackedExtent)
        box = part.box
        decoded = part.packing.decode(self._cells_for(box), box)

        # The box may be larger than the part, and the part may be transposed or a stack.
        rows, columns = part.values
        corner = decoded[rows.start - box.rows.start :, columns.start - box.columns.start :]
        row_stride, column_stride = corner.stride()
        width = part.packing.shape[1]
        strides = []
        for stride in part.strides:
            if stride >= width:
                strides.append(stride // width * row_stride)
            else:
                strides.append(stride * column_stride)
        return corner.as_strided(part.shape, strides)

    def _cells_for(self, box: Box) -> list[torch.Tensor]:
        """Return views of the cells that decoding `box`, which lies inside `self.box`, needs."""
        layout = self.extent.packing
        views = []
        for cells, wanted, held in zip(
            self.cells, layout.windows(box), layout.windows(self.box), strict=True
        ):
            rows = _relative_slice(wanted.rows, held.rows)
            columns = _relative_slice(wanted.columns, held.columns)
            views.append(cells[rows, columns])
        return views


def _widened(indices: range, step: int, size: int) -> range:
    """Widen a range to whole steps, but not past `size`."""
    return range(round_down(indices.start, step), min(round_up(indices.stop, step), size))


def _window_extent(part: Extent, window: Box) -> Extent:
    """Return the extent that reads one window of a part, and none of the cells beside it."""
    rows, columns = window
    cell_bytes = part.dtype.itemsize
    part_width = part.shape[1]
    offset = part.offset + (rows.start * part_width + columns.start) * cell_bytes
    extent = Extent.dense(part.file, offset, part.dtype, (len(rows), len(columns)))
    if len(columns) < part_width and len(rows) > 1:
        return replace(extent, pitch=part_width * cell_bytes)
    return extent


def _relative_slice(inner: range, outer: range) -> slice:
    return slice(inner.start - outer.start, inner.stop - outer.start)
