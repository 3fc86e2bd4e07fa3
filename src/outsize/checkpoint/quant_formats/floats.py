"""Reads checkpoints in FP8 and FP4, whose tensors tell which of these each matrix is:

    FP8    8-bit floats, with a scale for each matrix, row, column or block
    MXFP4  two 4-bit floats to a byte, with a power of two for each 32
    NVFP4  the same, with an E4M3 scale for each 16, and one more in `weight_scale_2`

Every scale multiplies, even one that is called `weight_scale_inv`.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from outsize.checkpoint.quant_formats.quant_config import QuantConfig
from outsize.checkpoint.quant_formats.quant_grid import NumberEncoding, QuantGrid, Span
from outsize.checkpoint.quant_formats.raw_tensors import (
    ANY_MATRIX,
    EXPONENT_DTYPES,
    FLOAT_DTYPES,
    FP8_DTYPES,
    RawTensors,
    fit_grid,
    reshaped,
)
from outsize.checkpoint.quant_formats.scaled_layout import ScaledLayout
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.errors import InputError

_ANY_STACK = (None, None, None)
_FP4_DTYPES = (torch.uint8, torch.int8)
_MX_SPAN = (1, 32)
_NVFP4_SPAN = (1, 16)
_SIBLING_SCALE_NAMES = ("scale", "qscale_weight")
"""What DeepSeek and Mistral call the scales of a module's `weight`."""
_MAX_STACKED_MATRICES = 1 << 18
"""In all of a model's stacks of experts. Each takes some RAM, which a bad header could exhaust."""


class FloatReader:
    """Combines each matrix, or FP8 stack of experts, with its scales."""

    def __init__(self, settings: QuantConfig, default_block_shape: Span | None = None) -> None:
        self._block_shape = settings.block_shape("weight_block_size") or default_block_shape

    def take_weights(self, raw: RawTensors) -> Iterator[tuple[str, StoredTensor]]:
        """Take each quantized weight and its scales, and yield them as one tensor."""
        num_stacked = 0
        for key in _weight_keys(raw):
            levels = raw.take(key, FP8_DTYPES + _FP4_DTYPES, ANY_MATRIX, _ANY_STACK)
            scales_key = self._scales_key(raw, key)
            if levels.dtype in _FP4_DTYPES:
                yield key, _take_fp4(raw, key, levels, scales_key).tensor()
            elif len(levels.shape) == 2:
                scales = raw.take(scales_key, FLOAT_DTYPES + EXPONENT_DTYPES)
                yield key, self._fp8_matrix(levels, scales, scales_key)
            else:
                num_stacked += levels.shape[0]
                if num_stacked > _MAX_STACKED_MATRICES:
                    raise InputError(
                        f"{levels.file} is damaged: {key} claims {levels.shape[0]:,} experts."
                    )
                yield key, self._take_fp8_stack(raw, levels, scales_key)

    def _scales_key(self, raw: RawTensors, key: str) -> str:
        """Return the name of a weight's scales or, if it has none, the name that is expected."""
        candidates = [f"{key}_scale_inv", f"{key}_scale", f"{key}_weight_scale"]
        if key.endswith(".weight"):
            candidates += [key.removesuffix("weight") + name for name in _SIBLING_SCALE_NAMES]
        expected = candidates[0] if self._block_shape else candidates[1]
        return next((name for name in candidates if name in raw.remaining), expected)

    def _take_fp8_stack(self, raw: RawTensors, levels: Extent, scales_key: str) -> StoredTensor:
        num_experts = levels.shape[0]
        shapes = ((), (num_experts,), (num_experts, None), (num_experts, None, None))
        scales = raw.take(scales_key, FLOAT_DTYPES + EXPONENT_DTYPES, *shapes)
        experts = []
        for expert in range(num_experts):
            own_scales = scales.select(expert) if scales.shape else scales
            experts.append(self._fp8_matrix(levels.select(expert), own_scales, scales_key))
        return StoredTensor.stack(experts)

    def _fp8_matrix(self, levels: Extent, scales: Extent, scales_key: str) -> StoredTensor:
        rows, columns = levels.shape
        spans = [(rows, columns), (1, columns), (rows, 1)]
        if self._block_shape:
            spans.insert(0, self._block_shape)
        if scales.dtype in EXPONENT_DTYPES:
            spans.append(_MX_SPAN)
        if scales.shape[1::2] == (1, 1):  # ModelOpt keeps the dimensions within a block.
            scales = reshaped(scales, *scales.shape[::2])
        grid = fit_grid(scales_key, scales, levels.shape, spans)
        return ScaledLayout("FP8", (rows, columns), levels=QuantGrid(levels), scales=grid).tensor()


def _take_fp4(raw: RawTensors, key: str, pairs: Extent, scales_key: str) -> ScaledLayout:
    if len(pairs.shape) != 2:
        raise InputError(
            f"{pairs.file} stores {key} as one stack of experts in FP4. "
            "outsize reads FP4 experts that are stored one by one, and gpt-oss's in MXFP4."
        )
    shape = (pairs.shape[0], 2 * pairs.shape[1])
    levels = QuantGrid(replace(pairs, dtype=torch.uint8), bits=4, encoding=NumberEncoding.FP4)
    scales = raw.take(scales_key, (torch.float8_e4m3fn, *EXPONENT_DTYPES))
    if scales.dtype in EXPONENT_DTYPES:
        grid = fit_grid(scales_key, scales, shape, [_MX_SPAN])
        return ScaledLayout("MXFP4", shape, levels=levels, scales=grid)
    grid = fit_grid(scales_key, scales, shape, [_NVFP4_SPAN, _MX_SPAN])
    factor_key = f"{key}_scale_2"
    factors = fit_grid(factor_key, raw.take(factor_key, FLOAT_DTYPES), shape, [shape])
    return ScaledLayout("NVFP4", shape, levels=levels, scales=grid, factors=factors)


def _weight_keys(raw: RawTensors) -> list[str]:
    """Return the weights that are in FP8, and those whose scales say that they are quantized."""
    keys = [
        key
        for key, extent in raw.remaining.items()
        if extent.dtype in FP8_DTYPES and len(extent.shape) > 1 and not key.endswith("_scale")
    ]
    keys += [f"{stem}.weight" for stem in raw.stems(".weight_scale", ".weight_scale_inv")]
    keys += raw.stems("_weight_scale")
    # Some models have ordinary parameters by these names too.
    for stem in raw.stems(*(f".{name}" for name in _SIBLING_SCALE_NAMES)):
        weight = raw.remaining.get(f"{stem}.weight")
        if weight and weight.dtype in _FP4_DTYPES:
            keys.append(f"{stem}.weight")
    return list(dict.fromkeys(keys))
