"""Copies tensors from one checkpoint to another, a few MiB at a time, merging in any adapter."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod

import torch

from outsize.checkpoint.safetensors_writer import SafetensorsWriter
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.checkpoint.weight_files import WeightFiles
from outsize.errors import InputError
from outsize.tools.convert.lora_delta import LoraDelta
from outsize.utils.integers import round_down
from outsize.utils.reporter import Advance

_RUN_VALUES = 1 << 20  # How many consecutive values are in memory at a time.
# Those values as read and as written, in up to float64, and the masks that find an overflow.
COPY_WORKING_BYTES = 24 * _RUN_VALUES


@dataclass(frozen=True)
class TensorCopier:
    """Reads from `files` and writes to `writer`, and tells `advance` how many bytes it wrote."""

    files: WeightFiles
    writer: SafetensorsWriter
    advance: Advance
    _last_factors: dict[StoredTensor, torch.Tensor] = field(default_factory=dict)

    def copy(self, name: str, source: StoredTensor, target: StoredTensor) -> None:
        """Copy a tensor, casting it to the target's dtype. `name` is for errors."""
        num_values = prod(source.shape)
        buffer = torch.empty(min(_RUN_VALUES, num_values), dtype=source.extents[0].dtype)
        for first in range(0, num_values, _RUN_VALUES):
            values = buffer[: num_values - first]
            self.files.load_run(source, first, values)
            self._cast_and_write(name, target, first, values)

    def merge(
        self, name: str, source: StoredTensor, target: StoredTensor, delta: LoraDelta
    ) -> None:
        """Copy a weight with `delta` added. The sum is in float32, and is rounded once."""
        num_columns = source.shape[-1]
        for first_row, rows in self.read_rows(source, delta):
            self._cast_and_write(name, target, first_row * num_columns, rows.view(-1))

    def read_rows(
        self, source: StoredTensor, delta: LoraDelta | None, row_multiple: int = 1
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield a matrix plus any `delta` in float32, some rows at a time, with the first's index.

        The rows come in multiples of `row_multiple`, and are valid until the next are asked for.
        The rows of a stack of experts are numbered through all its matrices.
        """
        if len(source.shape) == 2:
            source = StoredTensor.stack([source])
        num_experts, num_rows, num_columns = source.shape
        max_rows = max(row_multiple, round_down(_RUN_VALUES // num_columns, row_multiple))
        buffer = torch.empty(min(num_rows, max_rows), num_columns)
        for expert in range(num_experts):
            matrix = source.narrow(0, expert, 1)
            for first_row in range(0, num_rows, len(buffer)):
                rows = buffer[: num_rows - first_row]
                self.files.load(matrix.narrow(1, first_row, len(rows)), rows[None])
                if delta:
                    self._add_delta(rows, delta, expert, first_row)
                yield expert * num_rows + first_row, rows

    def _add_delta(self, rows: torch.Tensor, delta: LoraDelta, expert: int, first_row: int) -> None:
        """Add to some rows of one matrix. The factors stay loaded until another's are needed."""
        if delta.left not in self._last_factors:
            self._last_factors.clear()
            for factor in (delta.left, delta.right):
                self._last_factors[factor] = self._load_float32(factor).view(-1, *factor.shape[-2:])
        left = self._last_factors[delta.left][delta.first_expert + expert]
        right = self._last_factors[delta.right][delta.first_expert + expert]
        own_left = left.narrow(0, delta.first_row + first_row, len(rows))
        rows.addmm_(own_left, right, alpha=delta.scale)

    def write_rows(self, key: str, first_row: int, rows: torch.Tensor) -> None:
        """Write rows of the output tensor `key` that already have its dtype."""
        target = self.writer.index[key]
        self.writer.write_run(target, first_row * target.shape[-1], rows.flatten())
        self.advance(rows.nbytes)

    def _load_float32(self, stored: StoredTensor) -> torch.Tensor:
        tensor = torch.empty(stored.shape)
        self.files.load(stored, tensor)
        return tensor

    def _cast_and_write(
        self, name: str, target: StoredTensor, first: int, values: torch.Tensor
    ) -> None:
        rounded = values.to(target.extents[0].dtype)
        if rounded.dtype != values.dtype:
            require_no_overflow(name, values, rounded)
        self.writer.write_run(target, first, rounded)
        self.advance(rounded.nbytes)


def require_no_overflow(name: str, values: torch.Tensor, rounded: torch.Tensor) -> None:
    """Raise `InputError` if rounding made a finite value infinite."""
    lowest, highest = rounded.aminmax()
    if lowest.isfinite() and highest.isfinite():
        return
    overflowed = rounded.isinf() & values.isfinite()
    if not overflowed.any():
        return
    value = float(values[overflowed.byte().argmax()])
    dtype_name = str(rounded.dtype).removeprefix("torch.")
    max_value = torch.finfo(rounded.dtype).max
    wider_dtypes = "bfloat16 or float32" if rounded.dtype == torch.float16 else "float32"
    raise InputError(
        f"{name} holds {value:g}, and {dtype_name} ends at {max_value:g}. "
        f"Use --dtype {wider_dtypes}."
    )
