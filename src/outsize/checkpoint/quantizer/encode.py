"""Rounds values to Q8_0 and Q4_0, byte for byte as ggml's reference code does.

To bound its memory, a matrix is encoded in *bands* of whole rows, and each band is read and rounded
in *tiles* of some of its columns.
"""

from collections.abc import Iterator
from math import prod

import torch
from torch import Tensor

from outsize.checkpoint.ggml_blocks import FORMATS
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.checkpoint.weight_files import WeightFiles
from outsize.errors import InputError
from outsize.utils.units import MiB

BLOCK_VALUES = 32
"""How many values share a scale, in both formats."""

_TILE_VALUES = 1 << 18
_BAND_BYTES = 6 * MiB
_WORKING_BYTES_PER_VALUE = 32
"""A tile's value as it is read, in float32, and in the temporaries of rounding."""

WORKING_BYTES = _BAND_BYTES + _WORKING_BYTES_PER_VALUE * _TILE_VALUES
"""The most memory that encoding takes, whatever the matrix."""

_JUST_UNDER_HALF = 0.49999997
"""Adding this and truncating rounds a half away from zero, and nothing less than a half."""

_SCALE_BYTES = 2


def round_blocks(name: str, format: str, values: Tensor) -> tuple[Tensor, Tensor]:
    """Round float32 `values` of the weight `name` to "Q8_0" or "Q4_0", overwriting them.

    Returns the scales as float16 of shape [blocks, 1], and the levels as bytes [blocks, 32].
    """
    values = values.view(-1, BLOCK_VALUES)
    lows = values.amin(1, keepdim=True)
    highs = values.amax(1, keepdim=True)
    round_to_format = _round_q8_0 if format == "Q8_0" else _round_q4_0
    scales, levels = round_to_format(values, lows, highs)
    scales = scales.half()
    if not scales.isfinite().all():
        worst = max(float(lows.min()), float(highs.max()), key=abs)
        raise InputError(
            f"{name} holds {worst:g}, which cannot be quantized. Is the checkpoint damaged?"
        )
    return scales, levels


def _divide_in_place(values: Tensor, scales: Tensor) -> Tensor:
    """Multiply by each scale's reciprocal, as ggml does. A scale of zero gives zeros."""
    return values.mul_(scales.reciprocal().masked_fill_(scales == 0, 0))


def _round_q8_0(values: Tensor, lows: Tensor, highs: Tensor) -> tuple[Tensor, Tensor]:
    """Scale each block so that its largest magnitude is 127."""
    scales = torch.maximum(lows.abs(), highs.abs()) / 127
    levels = _divide_in_place(values, scales)
    levels.add_(levels.sign(), alpha=_JUST_UNDER_HALF)
    levels.nan_to_num_(nan=0, posinf=0, neginf=0)
    return scales, levels.to(torch.int8).view(torch.uint8)


def _round_q4_0(values: Tensor, lows: Tensor, highs: Tensor) -> tuple[Tensor, Tensor]:
    """Scale each block so that its value of largest magnitude is -8, and store levels plus 8."""
    peaks = torch.where(highs > -lows, highs, lows)
    # Of two with opposite signs, ggml takes the first. Finding it is slow, so only ties do that.
    tied_blocks = (highs == -lows).flatten().nonzero().flatten()
    first_peaks = values[tied_blocks].abs_().argmax(1, keepdim=True)
    peaks[tied_blocks] = values[tied_blocks].gather(1, first_peaks)
    scales = peaks / -8
    levels = _divide_in_place(values, scales)
    levels.add_(8.5)
    levels.nan_to_num_(nan=0, posinf=0, neginf=0)
    levels.clamp_(max=15)
    return scales, levels.to(torch.uint8)


def encode_tile(name: str, format: str, values: Tensor, out: Tensor) -> None:
    """Write the blocks for `values` to `out`, which is [rows, blocks, bytes]."""
    scales, levels = round_blocks(name, format, values)
    if format == "Q4_0":  # A block's first half goes in the low bits, and its second in the high.
        half = BLOCK_VALUES // 2
        levels = torch.add(levels[:, :half], levels[:, half:], alpha=16)
    num_rows, num_blocks, _ = out.shape
    out[..., :_SCALE_BYTES] = scales.view(torch.uint8).view(num_rows, num_blocks, _SCALE_BYTES)
    out[..., _SCALE_BYTES:] = levels.view(num_rows, num_blocks, -1)


def encode_bands(
    files: WeightFiles, name: str, source: StoredTensor, format: str
) -> Iterator[Tensor]:
    """Yield the rows of `source` in `format`, a band at a time, as bytes [rows, blocks, bytes].

    `source` is a matrix or a stack of them, with its inputs last. Each band overwrites the last.
    """
    num_rows, num_inputs = source.shape[-2:]
    blocks_per_row = num_inputs // BLOCK_VALUES
    block_bytes = FORMATS[format].num_bytes
    band_rows = _band_rows(source, row_bytes=blocks_per_row * block_bytes)
    tile_blocks = min(blocks_per_row, _TILE_VALUES // BLOCK_VALUES // band_rows)
    band_buffer = torch.empty((band_rows, blocks_per_row, block_bytes), dtype=torch.uint8)
    tile_buffer = torch.empty(_TILE_VALUES)

    for matrix in _matrices(source):
        for first_row in range(0, num_rows, band_rows):
            band = band_buffer[: num_rows - first_row]
            rows = matrix.narrow(-2, first_row, len(band))
            for first_block in range(0, blocks_per_row, tile_blocks):
                out = band[:, first_block : first_block + tile_blocks]
                tile = rows.narrow(-1, first_block * BLOCK_VALUES, out.shape[1] * BLOCK_VALUES)
                values = tile_buffer[: prod(tile.shape)].view(tile.shape)
                files.load(tile, values)
                encode_tile(name, format, values, out)
            yield band


def _band_rows(source: StoredTensor, row_bytes: int) -> int:
    """Return how many rows to encode at once, given the size of one when it is encoded."""
    num_rows, num_inputs = source.shape[-2:]
    row_stride, column_stride = source.extents[0].strides[-2:]
    if column_stride > row_stride:
        # Its rows are the file's columns. Some cost as much to read as all, so bands are tall.
        max_rows = min(_BAND_BYTES // row_bytes, _TILE_VALUES // BLOCK_VALUES)
    else:
        max_rows = _TILE_VALUES // num_inputs
    return min(num_rows, max(1, max_rows))


def _matrices(source: StoredTensor) -> Iterator[StoredTensor]:
    """Yield a matrix itself, or each matrix of a stack as a stack of one."""
    if len(source.shape) == 2:
        yield source
        return
    for index in range(source.shape[0]):
        yield source.narrow(0, index, 1)
