"""One stored tensor of a quantized matrix: which cells belong to which values, and how they hold their numbers."""

from dataclasses import dataclass
from enum import Enum, auto
from math import gcd

import torch
from torch import Tensor

from outsize.checkpoint.ggml_blocks import FP4_VALUES
from outsize.checkpoint.quant_layout import Box, scaled
from outsize.checkpoint.stored_tensor import Extent

Span = tuple[int, int]
SCATTERED = 0
"""The span of a group whose members may be anywhere, as act-order leaves them."""


class NumberEncoding(Enum):
    PLAIN = auto()
    AWQ = auto()  # a word holds its four even fields, then its four odd ones
    LESS_ONE = auto()  # the zeros of GPTQ's first format
    FP4 = auto()
    EXPONENT = auto()  # of a power of two, plus 127


@dataclass(frozen=True, slots=True)
class QuantGrid:
    """A grid of numbers, each for a `span` of rows and columns. With `bits`, they are packed along `axis`."""

    extent: Extent
    span: Span = (1, 1)
    bits: int = 0
    axis: int = 1
    code: NumberEncoding = NumberEncoding.PLAIN

    def unit(self, dim: int) -> tuple[int, int]:
        """The fewest numbers that fill whole cells, and those cells."""
        if not self.bits or dim != self.axis:
            return 1, 1
        cell_bits = 8 * self.extent.dtype.itemsize
        return cell_bits // gcd(cell_bits, self.bits), self.bits // gcd(cell_bits, self.bits)

    def window(self, box: Box) -> Box:
        sides = []
        for dim, (side, span, size) in enumerate(
            zip(box, self.span, self.extent.shape, strict=True)
        ):
            cells = (
                range(size) if span == SCATTERED else scaled(scaled(side, span), *self.unit(dim))
            )
            sides.append(range(cells.start, min(cells.stop, size)))
        return Box(*sides)

    def numbers(self, cells: Tensor, box: Box, groups: Tensor | None = None) -> Tensor:
        """The box's part of the grid in float32, from its window. Scattered ones come one for each of `groups`."""
        if SCATTERED in self.span:
            assert groups is not None
            cells = cells.index_select(self.span.index(SCATTERED), groups)
        if self.code is NumberEncoding.EXPONENT:
            return torch.exp2(cells.view(torch.uint8).float() - 127)
        if not self.bits:
            return cells.float()
        wanted = scaled(box[self.axis], self.span[self.axis])
        return (
            self._unpack(cells)
            .narrow(self.axis, wanted.start % self.unit(self.axis)[0], len(wanted))
            .float()
        )

    def _unpack(self, cells: Tensor) -> Tensor:
        bits, axis, mask = self.bits, self.axis, (1 << self.bits) - 1
        if self.code is NumberEncoding.FP4:
            values = torch.tensor(FP4_VALUES, device=cells.device)
            pairs = torch.stack(
                [values.repeat(16), values.repeat_interleave(16)], 1
            )  # by the byte that holds them
            return pairs.index_select(0, cells.int().flatten()).view(len(cells), -1)
        if 32 % bits:
            fields = _straddling(cells, bits, axis, *self.unit(axis))
            return fields.add_(int(self.code is NumberEncoding.LESS_ONE)).bitwise_and_(mask)
        if (
            self.code is NumberEncoding.LESS_ONE
        ):  # GPTQModel subtracts from whole words, so a zero of 0 has borrowed
            cells = cells + 0xFFFFFFFF // mask
        places = torch.arange(32 // bits, dtype=torch.int32, device=cells.device)
        shifts = bits * (
            places // 2 + places % 2 * 4 if self.code is NumberEncoding.AWQ else places
        )
        return (
            (cells.unsqueeze(axis + 1) >> _along(shifts, axis))
            .bitwise_and_(mask)
            .flatten(axis, axis + 1)
        )


def _along(values: Tensor, axis: int) -> Tensor:
    return values if axis else values[:, None]


def _straddling(words: Tensor, bits: int, axis: int, num_fields: int, num_words: int) -> Tensor:
    """Fields that run on from one word into the next, with whatever lies above each still there."""
    size = words.shape[axis]
    starts = bits * torch.arange(
        -(-size // num_words) * num_fields, dtype=torch.int32, device=words.device
    )
    first, shifts = starts // 32, _along(starts % 32, axis)
    low_bits = (32 - shifts).clamp_(max=bits)
    fields = words.index_select(axis, first.clamp(max=size - 1)).bitwise_right_shift_(shifts)
    rest = words.index_select(axis, (first + 1).clamp_(max=size - 1)).bitwise_left_shift_(low_bits)
    return fields.bitwise_and_((1 << low_bits) - 1).bitwise_or_(rest)
