"""Decodes the block formats of GGUF files, as ggml defines them.

Each row of a matrix is a run of blocks, and each block holds a few values with their scales. A
value is its *level* (a small integer) times a scale, in some formats less a minimum.

Every decoder takes bytes of shape [blocks, bytes per block]. Its docstring lists a block's bytes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from outsize.checkpoint.quant_layout import Box, QuantLayout, cell_range
from outsize.checkpoint.stored_tensor import Extent

FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)
"""What each of the sixteen E2M1 codes stands for."""

EXPONENT_BIAS = 127
"""An E8M0 scale is two to the power of its byte less this."""


def _float16_at(blocks: Tensor, offset: int) -> Tensor:
    """Return the float16 at a byte offset of each block, as float32 of shape [blocks, 1]."""
    # The copy aligns it, since a block may start on an odd byte.
    pairs = blocks[:, offset : offset + 2].clone(memory_format=torch.contiguous_format)
    return pairs.view(torch.float16).float()


def _unpack(data: Tensor, bits: int, run_bytes: int) -> Tensor:
    """Return the fields of `bits` bits in `data`, a byte for each.

    Each run of `run_bytes` holds that many fields in its lowest bits, then as many in the next
    bits, and so on.
    """
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    runs = data.reshape(len(data), -1, 1, run_bytes)
    mask = (1 << bits) - 1
    return ((runs >> shifts[:, None]) & mask).flatten(1)


def _join_bits(low: Tensor, high: Tensor, low_bits: int) -> Tensor:
    """Join fields whose low and high bits are stored apart."""
    return low | (high << low_bits)


def _centered(levels: Tensor, middle: int) -> Tensor:
    """Return unsigned levels as signed ones, in which `middle` is zero."""
    return levels.view(torch.int8) - middle


def _dequantize(levels: Tensor, scales: Tensor, minimums: Tensor | None = None) -> Tensor:
    """Return `levels * scales - minimums`. Each scale is for an equal group of a block's levels."""
    values = levels.float().reshape(*scales.shape, -1)  # [blocks, groups, values per group]
    values.mul_(scales[..., None])
    if minimums is not None:
        values.sub_(minimums[..., None])
    return values


def _decode_q8_0(blocks: Tensor) -> Tensor:
    """Scale (2), signed levels (32)."""
    return _dequantize(blocks[:, 2:].view(torch.int8), _float16_at(blocks, 0))


def _decode_q4_0(blocks: Tensor) -> Tensor:
    """Scale (2), 4-bit levels (16)."""
    levels = _centered(_unpack(blocks[:, 2:], 4, 16), 8)
    return _dequantize(levels, _float16_at(blocks, 0))


def _decode_q4_1(blocks: Tensor) -> Tensor:
    """Scale (2), offset to add (2), 4-bit levels (16)."""
    levels = _unpack(blocks[:, 4:], 4, 16)
    return _dequantize(levels, _float16_at(blocks, 0), -_float16_at(blocks, 2))


def _five_bit_levels(data: Tensor) -> Tensor:
    """Unpack the levels of Q5_0 and Q5_1: their high bits (4), then their low four bits (16)."""
    return _join_bits(_unpack(data[:, 4:], 4, 16), _unpack(data[:, :4], 1, 1), 4)


def _decode_q5_0(blocks: Tensor) -> Tensor:
    """Scale (2), 5-bit levels (20)."""
    levels = _centered(_five_bit_levels(blocks[:, 2:]), 16)
    return _dequantize(levels, _float16_at(blocks, 0))


def _decode_q5_1(blocks: Tensor) -> Tensor:
    """Scale (2), offset to add (2), 5-bit levels (20)."""
    levels = _five_bit_levels(blocks[:, 4:])
    return _dequantize(levels, _float16_at(blocks, 0), -_float16_at(blocks, 2))


def _decode_q2_k(blocks: Tensor) -> Tensor:
    """4-bit scales and minimums (16), 2-bit levels (64), the factor of each of those two (2, 2)."""
    levels = _unpack(blocks[:, 16:80], 2, 32)
    scales = _float16_at(blocks, 80) * (blocks[:, :16] & 15)
    minimums = _float16_at(blocks, 82) * (blocks[:, :16] >> 4)
    return _dequantize(levels, scales, minimums)


def _decode_q3_k(blocks: Tensor) -> Tensor:
    """Levels' high bits (32) and low two bits (64), 6-bit scales (12), the scales' factor (2)."""
    scales = _join_bits(_unpack(blocks[:, 96:104], 4, 8), _unpack(blocks[:, 104:108], 2, 4), 4)
    scales = _float16_at(blocks, 108) * _centered(scales, 32)
    levels = _join_bits(_unpack(blocks[:, 32:96], 2, 32), _unpack(blocks[:, :32], 1, 32), 2)
    levels = _centered(levels, 4)
    return _dequantize(levels, scales)


def _scales_and_minimums(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Decode the first 16 bytes of Q4_K and Q5_K: two factors, then 8 scales and 8 minimums.

    Those have six bits each. The first four of each kind lie in the low bits of a byte. The other
    four have their high bits in the rest of those bytes, and their low bits in the last four.
    """
    scale_bytes = blocks[:, 4:8]
    minimum_bytes = blocks[:, 8:12]
    low_bits = blocks[:, 12:16]
    scales = torch.cat([scale_bytes & 63, _join_bits(low_bits & 15, scale_bytes >> 6, 4)], 1)
    minimums = torch.cat([minimum_bytes & 63, _join_bits(low_bits >> 4, minimum_bytes >> 6, 4)], 1)
    return _float16_at(blocks, 0) * scales, _float16_at(blocks, 2) * minimums


def _decode_q4_k(blocks: Tensor) -> Tensor:
    """Scales and minimums (16), 4-bit levels (128)."""
    levels = _unpack(blocks[:, 16:], 4, 32)
    scales, minimums = _scales_and_minimums(blocks)
    return _dequantize(levels, scales, minimums)


def _decode_q5_k(blocks: Tensor) -> Tensor:
    """Scales and minimums (16), levels' high bits (32) and low four bits (128)."""
    levels = _join_bits(_unpack(blocks[:, 48:], 4, 32), _unpack(blocks[:, 16:48], 1, 32), 4)
    scales, minimums = _scales_and_minimums(blocks)
    return _dequantize(levels, scales, minimums)


def _decode_q6_k(blocks: Tensor) -> Tensor:
    """Levels' low four bits (128) and high two (64), signed scales (16), the scales' factor (2)."""
    levels = _join_bits(_unpack(blocks[:, :128], 4, 64), _unpack(blocks[:, 128:192], 2, 32), 4)
    levels = _centered(levels, 32)
    scales = _float16_at(blocks, 208) * blocks[:, 192:208].view(torch.int8)
    return _dequantize(levels, scales)


def _decode_mxfp4(blocks: Tensor) -> Tensor:
    """The scale's exponent (1), FP4 codes (16)."""
    table = torch.tensor(FP4_VALUES, device=blocks.device)
    values = table[_unpack(blocks[:, 1:], 4, 16).int()]
    return values.mul_(torch.exp2(blocks[:, :1].float() - EXPONENT_BIAS))


class BlockFormat(NamedTuple):
    """One of ggml's tensor types. An unquantized type has blocks of a single value."""

    name: str
    num_values: int
    """In one block."""
    num_bytes: int
    """In one block."""
    decode: Callable[[Tensor], Tensor]
    """Takes [blocks, bytes], and returns the values in float32, in order, in any shape."""
    dtype: torch.dtype | None = None
    """The type of an unquantized format's values."""

    def stored_bytes(self, num_values: int) -> int:
        """Return the size of `num_values` values, which fill whole blocks."""
        return num_values // self.num_values * self.num_bytes


def _unquantized(name: str, dtype: torch.dtype) -> BlockFormat:
    def decode(blocks: Tensor) -> Tensor:
        return blocks.clone().view(dtype).float()

    return BlockFormat(name, num_values=1, num_bytes=dtype.itemsize, decode=decode, dtype=dtype)


FORMATS = {
    block_format.name: block_format
    for block_format in (
        _unquantized("F32", torch.float32),
        _unquantized("F16", torch.float16),
        _unquantized("BF16", torch.bfloat16),
        BlockFormat("Q8_0", num_values=32, num_bytes=34, decode=_decode_q8_0),
        BlockFormat("Q4_0", num_values=32, num_bytes=18, decode=_decode_q4_0),
        BlockFormat("Q4_1", num_values=32, num_bytes=20, decode=_decode_q4_1),
        BlockFormat("Q5_0", num_values=32, num_bytes=22, decode=_decode_q5_0),
        BlockFormat("Q5_1", num_values=32, num_bytes=24, decode=_decode_q5_1),
        BlockFormat("Q2_K", num_values=256, num_bytes=84, decode=_decode_q2_k),
        BlockFormat("Q3_K", num_values=256, num_bytes=110, decode=_decode_q3_k),
        BlockFormat("Q4_K", num_values=256, num_bytes=144, decode=_decode_q4_k),
        BlockFormat("Q5_K", num_values=256, num_bytes=176, decode=_decode_q5_k),
        BlockFormat("Q6_K", num_values=256, num_bytes=210, decode=_decode_q6_k),
        BlockFormat("MXFP4", num_values=32, num_bytes=17, decode=_decode_mxfp4),
    )
}
"""The block formats that outsize reads, by name."""


class BlockLayout(QuantLayout):
    """A matrix in one of ggml's block formats.

    Each of `locations` is a file and the offset of rows in it. With two, the matrix's rows come
    from each in turn. With `head_rows`, each attention head of so many rows is stored with its two
    halves interleaved, as llama.cpp's RoPE has them. `shift` is added to every value.
    """

    def __init__(
        self,
        format: BlockFormat,
        shape: tuple[int, int],
        *locations: tuple[str, int],
        head_rows: int = 0,
        shift: float = 0,
    ) -> None:
        self.name = format.name
        self.format = format
        self.shape = shape
        self.head_rows = head_rows
        self.shift = shift
        part_shape = (shape[0] // len(locations), format.stored_bytes(shape[1]))
        self.parts = tuple(
            Extent.dense(file, offset, torch.uint8, part_shape) for file, offset in locations
        )
        self.step = (head_rows or len(locations), format.num_values)

    def windows(self, box: Box) -> tuple[Box, ...]:
        """Return the bytes that `box` needs, which are the same in each part."""
        num_parts = len(self.parts)
        rows = cell_range(box.rows, num_parts)
        columns = cell_range(box.columns, self.format.num_values, self.format.num_bytes)
        return (Box(rows, columns),) * num_parts

    def decode(self, cells: Sequence[Tensor], box: Box) -> Tensor:
        """Put the rows of bytes in the model's order, and return their values in float32."""
        rows = cells[0]
        if len(cells) > 1:
            rows = torch.stack(list(cells), 1).flatten(0, 1)
        if self.head_rows:
            rows = rows.unflatten(0, (-1, self.head_rows // 2, 2))  # [heads, pairs, 2, bytes]
            rows = rows.transpose(1, 2)
        values = self.format.decode(rows.reshape(-1, self.format.num_bytes))
        values = values.reshape(-1, len(box.columns))
        if self.shift:
            return values + self.shift
        return values
