"""Rounds values to Q8_0 and Q4_0, byte for byte as ggml's reference code does."""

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
_TILE_VALUES = 1 << 18
_BAND_BYTES = 6 * MiB
WORKING_BYTES = _BAND_BYTES + 32 * _TILE_VALUES  # a tile as read, in float32, and its temporaries
_UNDER_HALF = 0.49999997  # adding it and truncating rounds a half away from zero, and nothing less


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    return values.mul_(scales.reciprocal().masked_fill_(scales == 0, 0))


def _q8_0(values: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    scales = torch.maximum(low.abs(), high.abs()) / 127
    levels = _scaled(values, scales)
    return scales, levels.add_(levels.sign(), alpha=_UNDER_HALF).nan_to_num_(0, 0, 0).to(
        torch.int8
    ).view(torch.uint8)


def _q4_0(values: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The value of most magnitude becomes -8. Of two, it is the first, and finding that is slow."""
    peaks, ties = torch.where(high > -low, high, low), (high == -low).flatten().nonzero().flatten()
    peaks[ties] = values[ties].gather(1, values[ties].abs_().argmax(1, keepdim=True))
    scales = peaks / -8
    levels = _scaled(values, scales).add_(8.5).nan_to_num_(0, 0, 0).clamp_(max=15)
    return scales, levels.to(torch.uint8)


def round_blocks(name: str, format: str, values: Tensor) -> tuple[Tensor, Tensor]:
    """Each block's scale in float16, and a byte for each of its levels. It overwrites the float32 `values`."""
    values = values.view(-1, BLOCK_VALUES)
    low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    scales, levels = (_q8_0 if format == "Q8_0" else _q4_0)(values, low, high)
    if not (scales := scales.half()).isfinite().all():
        worst = max(float(low.min()), float(high.max()), key=abs)
        raise InputError(
            f"{name} holds {worst:g}, which cannot be quantized. Is the checkpoint damaged?"
        )
    return scales, levels


def _encode(name: str, format: str, values: Tensor, out: Tensor) -> None:
    """`out` is [rows, blocks, bytes]."""
    scales, levels = round_blocks(name, format, values)
    if format == "Q4_0":
        levels = torch.add(levels[:, :16], levels[:, 16:], alpha=16)
    out[..., :2], out[..., 2:] = (
        scales.view(torch.uint8).view(*out.shape[:2], 2),
        levels.view(*out.shape[:2], -1),
    )


def bands(files: WeightFiles, name: str, source: StoredTensor, format: str) -> Iterator[Tensor]:
    """The rows of `source`, whose inputs come last, as bytes [rows, blocks, bytes]. Each band overwrites the last."""
    *lead, num_rows, width = source.shape
    blocks, block_bytes = width // BLOCK_VALUES, FORMATS[format].num_bytes
    # Some columns of a file cost as much to read as all, so a transposed matrix is taken in few, tall bands.
    is_transposed = source.extents[0].strides[-1] > source.extents[0].strides[-2]
    tall = min(_BAND_BYTES // (blocks * block_bytes), _TILE_VALUES // BLOCK_VALUES)
    height = min(num_rows, max(1, tall if is_transposed else _TILE_VALUES // width))
    step = min(blocks, _TILE_VALUES // BLOCK_VALUES // height)
    band, tile = (
        torch.empty((height, blocks, block_bytes), dtype=torch.uint8),
        torch.empty(_TILE_VALUES),
    )
    for matrix in (source.narrow(0, index, 1) for index in range(lead[0])) if lead else [source]:
        for top in range(0, num_rows, height):
            rows = matrix.narrow(-2, top, count := min(height, num_rows - top))
            for left in range(0, blocks, step):
                part = rows.narrow(-1, left * BLOCK_VALUES, min(step, blocks - left) * BLOCK_VALUES)
                files.load(part, values := tile[: prod(part.shape)].view(part.shape))
                _encode(name, format, values, band[:count, left : left + step])
            yield band[:count]
