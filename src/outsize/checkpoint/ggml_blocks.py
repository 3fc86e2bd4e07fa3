"""Lists the block formats of GGUF files, and describes a matrix that is stored in one.

Each row of a matrix is a run of blocks, and each block holds a few values with their scales.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outsize.checkpoint.block_decoders import codebooks, floats, integers
from outsize.checkpoint.quant_layout import Box, QuantLayout, cell_range
from outsize.checkpoint.stored_tensor import Extent


class BlockFormat(NamedTuple):
    """One of ggml's tensor types. An unquantized type has blocks of a single value."""

    name: str
    type_id: int
    """Its number in a GGUF's header, by which the native kernels know it too."""
    num_values: int
    """In one block."""
    num_bytes: int
    """In one block."""
    decode: Callable[[Tensor], Tensor]
    """Takes [blocks, bytes], and returns the values in float32, in order, in any shape."""
    dtype: torch.dtype | None = None
    """The type of an unquantized format's values."""

    @property
    def codebook(self) -> NDArray[np.int8] | None:
        """The [entries, levels of an entry] that an IQ format's indices choose from."""
        return codebooks.codebook(self.name) if self.name.startswith("IQ") else None

    def stored_bytes(self, num_values: int) -> int:
        """Return the size of `num_values` values, which fill whole blocks."""
        return num_values // self.num_values * self.num_bytes


def _unquantized(name: str, type_id: int, dtype: torch.dtype) -> BlockFormat:
    def decode(blocks: Tensor) -> Tensor:
        return blocks.clone().view(dtype).float()

    return BlockFormat(
        name, type_id, num_values=1, num_bytes=dtype.itemsize, decode=decode, dtype=dtype
    )


FORMATS = {
    block_format.name: block_format
    for block_format in (
        _unquantized("F32", 0, torch.float32),
        _unquantized("F16", 1, torch.float16),
        _unquantized("BF16", 30, torch.bfloat16),
        _unquantized("I32", 26, torch.int32),
        # Each has its name, its number, and the values and bytes of a block.
        BlockFormat("Q4_0", 2, 32, 18, integers.decode_q4_0),
        BlockFormat("Q4_1", 3, 32, 20, integers.decode_q4_1),
        BlockFormat("Q5_0", 6, 32, 22, integers.decode_q5_0),
        BlockFormat("Q5_1", 7, 32, 24, integers.decode_q5_1),
        BlockFormat("Q8_0", 8, 32, 34, integers.decode_q8_0),
        BlockFormat("Q2_K", 10, 256, 84, integers.decode_q2_k),
        BlockFormat("Q3_K", 11, 256, 110, integers.decode_q3_k),
        BlockFormat("Q4_K", 12, 256, 144, integers.decode_q4_k),
        BlockFormat("Q5_K", 13, 256, 176, integers.decode_q5_k),
        BlockFormat("Q6_K", 14, 256, 210, integers.decode_q6_k),
        BlockFormat("IQ1_S", 19, 256, 50, codebooks.decode_iq1_s),
        BlockFormat("IQ1_M", 29, 256, 56, codebooks.decode_iq1_m),
        BlockFormat("IQ2_XXS", 16, 256, 66, codebooks.decode_iq2_xxs),
        BlockFormat("IQ2_XS", 17, 256, 74, codebooks.decode_iq2_xs),
        BlockFormat("IQ2_S", 22, 256, 82, codebooks.decode_iq2_s),
        BlockFormat("IQ3_XXS", 18, 256, 98, codebooks.decode_iq3_xxs),
        BlockFormat("IQ3_S", 21, 256, 110, codebooks.decode_iq3_s),
        BlockFormat("IQ4_NL", 20, 32, 18, codebooks.decode_iq4_nl),
        BlockFormat("IQ4_XS", 23, 256, 136, codebooks.decode_iq4_xs),
        BlockFormat("TQ1_0", 34, 256, 54, integers.decode_tq1_0),
        BlockFormat("TQ2_0", 35, 256, 66, integers.decode_tq2_0),
        BlockFormat("Q1_0", 41, 128, 18, integers.decode_q1_0),
        BlockFormat("Q2_0", 42, 64, 18, integers.decode_q2_0),
        BlockFormat("MXFP4", 39, 32, 17, floats.decode_mxfp4),
        BlockFormat("NVFP4", 40, 64, 36, floats.decode_nvfp4),
        BlockFormat("F8_E4M3", 43, 1, 1, floats.decode_f8_e4m3),
    )
}
"""The block formats that outsize reads, by name."""


class BlockLayout(QuantLayout):
    """A matrix in one of ggml's block formats.

    Each of `locations` is a file and the offset of rows in it. With two, the matrix's rows come
    from each in turn. With `head_rows`, each attention head of so many rows is stored with its two
    halves interleaved, as llama.cpp's RoPE has them. `restore` is applied to every value.

    `scales` is the `.scale` tensor that NVFP4 and F8_E4M3 come with. It has one number that
    multiplies the whole matrix, or one for each matrix of a stack.
    """

    def __init__(
        self,
        format: BlockFormat,
        shape: tuple[int, int],
        *locations: tuple[str, int],
        head_rows: int = 0,
        restore: Callable[[Tensor], Tensor] | None = None,
        scales: Extent | None = None,
    ) -> None:
        self.name = format.name
        self.format = format
        self.shape = shape
        self.head_rows = head_rows
        self.restore = restore
        part_shape = (shape[0] // len(locations), format.stored_bytes(shape[1]))
        self.parts = tuple(
            Extent.dense(file, offset, torch.uint8, part_shape) for file, offset in locations
        )
        self.step = (head_rows or len(locations), format.num_values)
        self._num_locations = len(locations)
        self.rows_per_scale = 0
        """The rows that each of `scales` is for, or 0 if there are none."""
        if scales:
            num_scales = prod(scales.shape)
            self.rows_per_scale = shape[0] // num_scales
            self.parts += (Extent.dense(scales.file, scales.offset, scales.dtype, (num_scales, 1)),)

    def windows(self, box: Box) -> tuple[Box, ...]:
        """Return the bytes that `box` needs, the same at each location, and its scales."""
        rows = cell_range(box.rows, self._num_locations)
        columns = cell_range(box.columns, self.format.num_values, self.format.num_bytes)
        windows = (Box(rows, columns),) * self._num_locations
        if self.rows_per_scale:
            windows += (Box(cell_range(box.rows, self.rows_per_scale), range(1)),)
        return windows

    def decode(self, cells: Sequence[Tensor], box: Box) -> Tensor:
        """Put the rows of bytes in the model's order, and return their values in float32."""
        rows = cells[0]
        if self._num_locations > 1:
            rows = torch.stack(list(cells[: self._num_locations]), 1).flatten(0, 1)
        if self.head_rows:
            rows = rows.unflatten(0, (-1, self.head_rows // 2, 2))  # [heads, pairs, 2, bytes]
            rows = rows.transpose(1, 2)
        values = self.format.decode(rows.reshape(-1, self.format.num_bytes))
        values = values.reshape(-1, len(box.columns))
        if self.rows_per_scale:
            first_row = box.rows.start % self.rows_per_scale
            row_numbers = torch.arange(first_row, first_row + len(values), device=values.device)
            values.mul_(cells[-1][row_numbers // self.rows_per_scale])
        return self.restore(values) if self.restore else values
