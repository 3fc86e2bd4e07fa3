"""Describes one stored tensor of a quantized matrix, such as its levels, zeros or scales.

Each is a grid of *numbers*, and each number is for a *span* of the matrix's values. The numbers may
be packed as bit *fields*, several to a *cell*, which is one element of the stored tensor.
"""

from dataclasses import dataclass
from enum import Enum, auto
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from outsize.checkpoint.block_decoders.floats import EXPONENT_BIAS, FP4_VALUES
from outsize.checkpoint.quant_layout import Box, cell_range
from outsize.checkpoint.stored_tensor import Extent
from outsize.utils.integers import ceil_div

Span = tuple[int, int]
"""How many rows and columns of a matrix one number is for."""

SCATTERED = 0
"""The side of a span whose members may be anywhere, as GPTQ's act-order leaves them."""

WORD_BITS = 32


class NumberEncoding(Enum):
    """How cells hold their numbers."""

    PLAIN = auto()
    """As they are or, if packed, from the lowest bits up."""
    AWQ = auto()
    """A word holds its four even fields, and then its four odd ones."""
    MINUS_ONE = auto()
    """Each is stored less one, as the zeros of GPTQ's first format are."""
    FP4 = auto()
    """A byte holds two E2M1 floats."""
    EXPONENT = auto()
    """A byte holds the biased exponent of a power of two."""


class PackingUnit(NamedTuple):
    """The fewest numbers that fill whole cells, and how many cells those are."""

    num_numbers: int
    num_cells: int


_UNPACKED = PackingUnit(num_numbers=1, num_cells=1)


@dataclass(frozen=True, slots=True)
class QuantGrid:
    """A 2-D grid of numbers in a file, each of which is for a `span` of a matrix."""

    extent: Extent
    span: Span = (1, 1)
    bits: int = 0
    """The width of each number if they are packed, or 0 if each has a cell of its own."""
    packed_dim: int = 1
    encoding: NumberEncoding = NumberEncoding.PLAIN

    @property
    def word_addend(self) -> int:
        """What to add to a word of whole fields before they are read.

        GPTQModel subtracts from whole words, so a zero of 0 has borrowed from the next field.
        """
        if self.encoding is not NumberEncoding.MINUS_ONE:
            return 0
        return 0xFFFFFFFF // ((1 << self.bits) - 1)  # It has a one in each field.

    def packing_unit(self, dim: int) -> PackingUnit:
        """Return how numbers fill cells along `dim`."""
        if not self.bits or dim != self.packed_dim:
            return _UNPACKED
        cell_bits = 8 * self.extent.dtype.itemsize
        common_bits = gcd(cell_bits, self.bits)
        return PackingUnit(cell_bits // common_bits, self.bits // common_bits)

    def window(self, box: Box) -> Box:
        """Return the cells that hold the numbers for a box of the matrix."""
        return Box(self._cells_along(0, box.rows), self._cells_along(1, box.columns))

    def _cells_along(self, dim: int, values: range) -> range:
        size = self.extent.shape[dim]
        if self.span[dim] == SCATTERED:
            return range(size)
        numbers = cell_range(values, self.span[dim])
        unit = self.packing_unit(dim)
        cells = cell_range(numbers, unit.num_numbers, unit.num_cells)
        return range(cells.start, min(cells.stop, size))

    def decode(self, cells: Tensor, box: Box, group_index: Tensor | None = None) -> Tensor:
        """Return the numbers for `box` in float32, given the cells of its window.

        Along a scattered side, there is one for each entry of `group_index`.
        """
        if SCATTERED in self.span:
            assert group_index is not None
            cells = cells.index_select(self.span.index(SCATTERED), group_index)
        if self.encoding is NumberEncoding.EXPONENT:
            return torch.exp2(cells.view(torch.uint8).float() - EXPONENT_BIAS)
        if not self.bits:
            return cells.float()
        dim = self.packed_dim
        wanted = cell_range(box[dim], self.span[dim])
        first = wanted.start % self.packing_unit(dim).num_numbers
        return self._unpack(cells).narrow(dim, first, len(wanted)).float()

    def _unpack(self, cells: Tensor) -> Tensor:
        """Return every number in `cells`, each as an element of its own."""
        if self.encoding is NumberEncoding.FP4:
            return _unpack_fp4(cells)
        if WORD_BITS % self.bits:
            return self._unpack_straddling(cells)
        return self._unpack_aligned(cells)

    def _unpack_aligned(self, words: Tensor) -> Tensor:
        """Unpack fields of which each word holds a whole number."""
        dim = self.packed_dim
        mask = (1 << self.bits) - 1
        if self.word_addend:
            words = words + self.word_addend
        positions = torch.arange(WORD_BITS // self.bits, dtype=torch.int32, device=words.device)
        if self.encoding is NumberEncoding.AWQ:
            positions = positions // 2 + positions % 2 * 4
        shifts = _along(self.bits * positions, dim)
        fields = (words.unsqueeze(dim + 1) >> shifts).bitwise_and_(mask)
        return fields.flatten(dim, dim + 1)

    def _unpack_straddling(self, words: Tensor) -> Tensor:
        """Unpack fields that may run on from one word into the next."""
        dim = self.packed_dim
        unit = self.packing_unit(dim)
        last_word = words.shape[dim] - 1
        num_fields = ceil_div(words.shape[dim], unit.num_cells) * unit.num_numbers
        start_bits = self.bits * torch.arange(num_fields, dtype=torch.int32, device=words.device)
        first_words = start_bits // WORD_BITS
        shifts = _along(start_bits % WORD_BITS, dim)
        bits_in_first_word = (WORD_BITS - shifts).clamp_(max=self.bits)

        fields = words.index_select(dim, first_words.clamp(max=last_word))
        fields.bitwise_right_shift_(shifts).bitwise_and_((1 << bits_in_first_word) - 1)
        next_words = words.index_select(dim, (first_words + 1).clamp_(max=last_word))
        fields.bitwise_or_(next_words.bitwise_left_shift_(bits_in_first_word))
        if self.encoding is NumberEncoding.MINUS_ONE:
            fields.add_(1)
        return fields.bitwise_and_((1 << self.bits) - 1)


def _unpack_fp4(cells: Tensor) -> Tensor:
    """Return the two floats in each byte, the one in its low bits first."""
    values = torch.tensor(FP4_VALUES, device=cells.device)
    pairs_by_byte = torch.stack([values.repeat(16), values.repeat_interleave(16)], 1)  # [256, 2]
    return pairs_by_byte.index_select(0, cells.int().flatten()).view(len(cells), -1)


def _along(vector: Tensor, dim: int) -> Tensor:
    """Shape a vector to broadcast as a column (`dim` 0) or as a row (`dim` 1)."""
    return vector[:, None] if dim == 0 else vector
