"""The layout that all these formats come down to: levels, less their zeros, times their scales."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

from torch import Tensor

from outsize.checkpoint.quant_formats.quant_grid import SCATTERED, NumberEncoding, QuantGrid
from outsize.checkpoint.quant_layout import Box, QuantLayout

_INPUT_ROW_STEP = 32
"""So many levels of any width fill whole words, and the native kernels take as many at a time."""


class ScaledLayout(QuantLayout):
    """A matrix in which each value is `(level - middle - zero) * scale * factor / divisor`.

    Where groups are scattered, `group_index` says which group each input is in.
    """

    def __init__(
        self,
        name: str,
        shape: tuple[int, int],
        *,
        levels: QuantGrid,
        scales: QuantGrid,
        middle: int = 0,
        zeros: QuantGrid | None = None,
        factors: QuantGrid | None = None,
        divisors: QuantGrid | None = None,
        group_index: QuantGrid | None = None,
    ) -> None:
        self.name = name
        self.shape = shape
        self.levels = levels
        self.scales = scales
        self.middle = middle
        self.zeros = zeros
        self.factors = factors
        self.divisors = divisors
        self.group_index = group_index
        grids = (levels, zeros, scales, factors, divisors, group_index)
        self.grids = tuple(grid for grid in grids if grid is not None)
        self.parts = tuple(grid.extent for grid in self.grids)
        # Not a group's size: 128 rows of a wide matrix are more than a kernel may expand at once.
        row_step = _INPUT_ROW_STEP if self.has_inputs_first else 1
        self.step = (row_step, levels.packing_unit(1).num_numbers)

    @property
    def has_inputs_first(self) -> bool:
        """Whether it is stored as [inputs, outputs], as GPTQ and AWQ are."""
        return self.levels.packed_dim == 0 or self.levels.encoding is NumberEncoding.AWQ

    def windows(self, box: Box) -> tuple[Box, ...]:
        """Return the cells of each grid that `box` needs."""
        return tuple(grid.window(box) for grid in self.grids)

    def decode(self, cells: Sequence[Tensor], box: Box) -> Tensor:
        """Return the values of `box` in float32."""
        group_index = cells[-1].flatten() if self.group_index else None
        windows = iter(cells)  # In the order of `grids`.
        values = self.levels.decode(next(windows), box)
        if self.middle:
            values.sub_(self.middle)
        for grid, operation in (
            (self.zeros, Tensor.sub_),
            (self.scales, Tensor.mul_),
            (self.factors, Tensor.mul_),
            (self.divisors, Tensor.div_),
        ):
            if grid is not None:
                numbers = grid.decode(next(windows), box, group_index)
                _apply_by_span(operation, values, numbers, grid, box)
                del numbers  # Scattered ones are as large as `values`.
        return values


def _apply_by_span(
    operation: Callable[[Tensor, Tensor], Tensor],
    values: Tensor,
    numbers: Tensor,
    grid: QuantGrid,
    box: Box,
) -> None:
    """Apply each number of a grid to the values of `box` that it spans, in place."""
    row_runs = _runs_of_equal_spans(box.rows, grid.span[0])
    column_runs = _runs_of_equal_spans(box.columns, grid.span[1])
    for (rows, grid_rows), (columns, grid_columns) in product(row_runs, column_runs):
        run_numbers = numbers[grid_rows, grid_columns]
        num_down, num_across = run_numbers.shape
        # [spans down, rows of a span, spans across, columns of a span]
        tiles = values[rows, columns].unflatten(1, (num_across, -1)).unflatten(0, (num_down, -1))
        operation(tiles, run_numbers[:, None, :, None])


def _runs_of_equal_spans(side: range, span: int) -> Iterator[tuple[slice, slice]]:
    """Cut one side of a box into the end of a span, whole spans, and the start of a span.

    Each run comes as a slice of the box's values, and a slice of the numbers for them.
    """
    if span == SCATTERED:  # The numbers have been gathered, one for each value.
        span = 1
    head_values = min(len(side), -side.start % span)
    num_whole_spans, tail_values = divmod(len(side) - head_values, span)
    runs = ((head_values, 1), (num_whole_spans * span, num_whole_spans), (tail_values, 1))
    first_value = 0
    first_number = 0
    for num_values, num_numbers in runs:
        if num_values:
            values = slice(first_value, first_value + num_values)
            numbers = slice(first_number, first_number + num_numbers)
            yield values, numbers
            first_value = values.stop
            first_number = numbers.stop
