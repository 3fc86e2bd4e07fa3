"""The packing that all these formats come down to: levels, less their zeros, times their scales."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

from torch import Tensor

from outsize.checkpoint.quant_formats.quant_grid import QuantGrid
from outsize.checkpoint.quant_layout import Box, QuantLayout


class ScaledLayout(QuantLayout):
    """A value is `(level - middle - zero) * scale / divisor`. `groups` says which scattered group each input is in."""

    def __init__(
        self,
        name: str,
        shape: tuple[int, int],
        levels: QuantGrid,
        scales: QuantGrid,
        *,
        middle: int = 0,
        zeros: QuantGrid | None = None,
        divisors: QuantGrid | None = None,
        groups: QuantGrid | None = None,
    ) -> None:
        self.name, self.shape, self.middle = name, shape, middle
        self.levels, self.scales, self.zeros, self.divisors, self.groups = (
            levels,
            scales,
            zeros,
            divisors,
            groups,
        )
        self._tables = tuple(table for table in (levels, zeros, scales, divisors, groups) if table)
        self.parts = tuple(table.extent for table in self._tables)
        # Not a group's size: 128 rows of a wide matrix are more than a kernel may expand at once.
        self.step = levels.unit(0)[0], levels.unit(1)[0]

    def windows(self, box: Box) -> tuple[Box, ...]:
        return tuple(table.window(box) for table in self._tables)

    def decode(self, cells: Sequence[Tensor], box: Box) -> Tensor:
        held, groups = iter(cells), cells[-1].flatten() if self.groups else None
        values = self.levels.numbers(next(held), box)
        if self.middle:
            values.sub_(self.middle)
        for table, operation in (
            (self.zeros, Tensor.sub_),
            (self.scales, Tensor.mul_),
            (self.divisors, Tensor.div_),
        ):
            if table:
                _spread(operation, values, table.numbers(next(held), box, groups), table, box)
        return values


def _spread(
    operation: Callable[[Tensor, Tensor], Tensor],
    values: Tensor,
    numbers: Tensor,
    table: QuantGrid,
    box: Box,
) -> None:
    """Applies each number to the values that it spans, in place."""
    sides = (_runs(side, span or 1) for side, span in zip(box, table.span, strict=True))
    for (rows, down), (columns, across) in product(*sides):
        own = numbers[down, across]
        tiles = values[rows, columns].unflatten(1, (own.shape[1], -1)).unflatten(0, (len(own), -1))
        operation(tiles, own[:, None, :, None])


def _runs(side: range, span: int) -> Iterator[tuple[slice, slice]]:
    """The end of a span, then whole ones, then the start of one: each as its values and their numbers."""
    head = min(len(side), -side.start % span)
    whole, tail = divmod(len(side) - head, span)
    at = number = 0
    for length, count in ((head, 1), (whole * span, whole), (tail, 1)):
        if length:
            yield slice(at, at + length), slice(number, number + count)
            at, number = at + length, number + count
