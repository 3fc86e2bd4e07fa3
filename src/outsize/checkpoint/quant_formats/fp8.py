"""Reads FP8 checkpoints: 8-bit floats, with a scale for each matrix, row, column or block.

A weight's scales are under its name with `_scale` or `_scale_inv`. Despite its name, the second
multiplies just as the first does.
"""

from collections.abc import Iterator

from outsize.checkpoint.quant_formats.quant_config import QuantConfig
from outsize.checkpoint.quant_formats.quant_grid import QuantGrid
from outsize.checkpoint.quant_formats.raw_tensors import (
    ANY_MATRIX,
    EXPONENT_DTYPES,
    FLOAT_DTYPES,
    FP8_DTYPES,
    RawTensors,
    fit_grid,
)
from outsize.checkpoint.quant_formats.scaled_layout import ScaledLayout
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.errors import InputError

_ANY_STACK = (None, None, None)
_SCALE_DTYPES = FLOAT_DTYPES + EXPONENT_DTYPES
_MAX_STACKED_MATRICES = 1 << 18
"""In all of a model's stacks of experts. Each takes some RAM, which a bad header could exhaust."""


class Fp8Reader:
    """Combines each FP8 matrix, or stack of experts, with its scales."""

    def __init__(self, settings: QuantConfig) -> None:
        self._block_shape = settings.block_shape("weight_block_size")

    def take_weights(self, raw: RawTensors) -> Iterator[tuple[str, StoredTensor]]:
        """Take each quantized weight and its scales, and yield them as one tensor."""
        num_stacked = 0
        for key in _weight_keys(raw):
            levels = raw.take(key, FP8_DTYPES, ANY_MATRIX, _ANY_STACK)
            scales_key = self._scales_key(raw, key)
            if len(levels.shape) == 2:
                scales = raw.take(scales_key, _SCALE_DTYPES)
                yield key, self._matrix(levels, scales, scales_key)
                continue
            num_experts = levels.shape[0]
            num_stacked += num_experts
            if num_stacked > _MAX_STACKED_MATRICES:
                raise InputError(f"{levels.file} is damaged: {key} claims {num_experts:,} experts.")
            yield key, self._take_stack(raw, levels, scales_key)

    def _scales_key(self, raw: RawTensors, key: str) -> str:
        """Return the name of a weight's scales or, if it has none, the name that is expected."""
        for suffix in ("_scale_inv", "_scale"):
            if key + suffix in raw.remaining:
                return key + suffix
        return f"{key}_scale_inv" if self._block_shape else f"{key}_scale"

    def _take_stack(self, raw: RawTensors, levels: Extent, scales_key: str) -> StoredTensor:
        num_experts = levels.shape[0]
        shapes = ((num_experts,), (num_experts, None), (num_experts, None, None))
        scales = raw.take(scales_key, _SCALE_DTYPES, *shapes)
        experts = [
            self._matrix(levels.select(expert), scales.select(expert), scales_key)
            for expert in range(num_experts)
        ]
        return StoredTensor.stack(experts)

    def _matrix(self, levels: Extent, scales: Extent, scales_key: str) -> StoredTensor:
        rows, columns = levels.shape
        spans = [(rows, columns), (1, columns), (rows, 1)]
        if self._block_shape:
            spans.insert(0, self._block_shape)
        grid = fit_grid(scales_key, scales, levels.shape, spans)
        return ScaledLayout("FP8", (rows, columns), levels=QuantGrid(levels), scales=grid).tensor()


def _weight_keys(raw: RawTensors) -> list[str]:
    """Return the weights that are in FP8, and those whose scales say that they should be."""
    keys = [
        key
        for key, extent in raw.remaining.items()
        if extent.dtype in FP8_DTYPES and len(extent.shape) > 1
    ]
    keys += [f"{stem}.weight" for stem in raw.stems(".weight_scale", ".weight_scale_inv")]
    return list(dict.fromkeys(keys))
