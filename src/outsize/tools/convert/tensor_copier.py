"""Moves a tensor's values from one checkpoint to another, with an adapter's update if it has one."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import torch

from outsize.checkpoint.safetensors_writer import SafetensorsWriter
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.checkpoint.weight_files import WeightFiles
from outsize.errors import InputError
from outsize.utils.reporter import Advance

_RUN_VALUES = 1 << 20
RUN_BYTES = (
    24 * _RUN_VALUES
)  # a run as read and as written, in up to float64, and the masks that find an overflow


@dataclass(frozen=True)
class LoraDelta:
    """Adds `scale * left @ right` to a matrix."""

    left: StoredTensor
    right: StoredTensor
    scale: float

    @property
    def working_bytes(self) -> int:
        return 4 * (prod(self.left.shape) + prod(self.right.shape))


@dataclass(frozen=True)
class TensorCopier:
    files: WeightFiles
    writer: SafetensorsWriter
    advance: Advance

    def copy(self, name: str, source: StoredTensor, target: StoredTensor) -> None:
        num_values = prod(source.shape)
        run = torch.empty(min(_RUN_VALUES, num_values), dtype=source.extents[0].dtype)
        for first in range(0, num_values, _RUN_VALUES):
            values = run[: num_values - first]
            self.files.load_run(source, first, values)
            self._write(name, target, first, values)

    def merge(
        self, name: str, source: StoredTensor, target: StoredTensor, update: LoraDelta
    ) -> None:
        """The sum is in float32, and is rounded once."""
        for row, values in self.rows(source, update):
            self._write(name, target, row * source.shape[1], values.view(-1))

    def rows(
        self, source: StoredTensor, update: LoraDelta | None, multiple: int = 1
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """A multiple of so many at a time, in float32, with the number of the first."""
        if update:
            left, right = torch.empty(update.left.shape), torch.empty(update.right.shape)
            self.files.load(update.left, left)
            self.files.load(update.right, right)
        num_rows, num_columns = source.shape
        run = torch.empty(
            min(num_rows, max(1, _RUN_VALUES // num_columns // multiple) * multiple), num_columns
        )
        for row in range(0, num_rows, len(run)):
            rows = run[: num_rows - row]
            self.files.load(source.narrow(0, row, len(rows)), rows)
            if update:
                rows.addmm_(left[row : row + len(rows)], right, alpha=update.scale)
            yield row, rows

    def _write(self, name: str, target: StoredTensor, first: int, values: torch.Tensor) -> None:
        rounded = values.to(dtype := target.extents[0].dtype)
        if dtype != values.dtype and not all(bound.isfinite() for bound in rounded.aminmax()):
            lost = rounded.isinf() & values.isfinite()
            if lost.any():
                value, word = float(values[lost.byte().argmax()]), str(dtype).removeprefix("torch.")
                wider = "bfloat16 or float32" if dtype == torch.float16 else "float32"
                raise InputError(
                    f"{name} holds {value:g}, and {word} ends at {torch.finfo(dtype).max:g}. Use --dtype {wider}."
                )
        self.writer.write_run(target, first, rounded)
        self.advance(rounded.nbytes)
