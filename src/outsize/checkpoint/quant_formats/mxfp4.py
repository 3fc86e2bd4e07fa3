"""Reads gpt-oss's MXFP4 experts: 4-bit floats, with a power of two for each block of 32.

Each stack of experts is stored in two tensors:

    NAME_blocks  [experts, outputs, blocks, 16]   two levels to a byte
    NAME_scales  [experts, outputs, blocks]
"""

from collections.abc import Iterator

import torch

from outsize.checkpoint.quant_formats.quant_config import QuantConfig
from outsize.checkpoint.quant_formats.quant_grid import NumberEncoding, QuantGrid
from outsize.checkpoint.quant_formats.raw_tensors import EXPONENT_DTYPES, RawTensors, reshaped
from outsize.checkpoint.quant_formats.scaled_layout import ScaledLayout
from outsize.checkpoint.stored_tensor import StoredTensor

_BLOCK_VALUES = 32
_BLOCK_BYTES = 16


class Mxfp4Reader:
    """Combines each stack of experts with its scales. The method has no settings."""

    def __init__(self, settings: QuantConfig) -> None:
        pass

    def take_weights(self, raw: RawTensors) -> Iterator[tuple[str, StoredTensor]]:
        """Take each stack's tensors, and yield it as [experts, inputs, outputs], as it is used."""
        for stem in raw.stems("_blocks", "_scales"):
            yield stem, _take_stack(raw, stem).transpose(1, 2)


def _take_stack(raw: RawTensors, stem: str) -> StoredTensor:
    levels = raw.take(f"{stem}_blocks", (torch.uint8,), [None, None, None, _BLOCK_BYTES])
    scales = raw.take(f"{stem}_scales", EXPONENT_DTYPES, levels.shape[:3])
    num_experts, num_outputs, num_blocks = scales.shape
    num_rows = num_experts * num_outputs
    num_inputs = num_blocks * _BLOCK_VALUES
    levels = reshaped(levels, num_rows, num_blocks * _BLOCK_BYTES)
    scales = reshaped(scales, num_rows, num_blocks)
    layout = ScaledLayout(
        "MXFP4",
        (num_rows, num_inputs),
        levels=QuantGrid(levels, bits=4, encoding=NumberEncoding.FP4),
        scales=QuantGrid(scales, span=(1, _BLOCK_VALUES), encoding=NumberEncoding.EXPONENT),
    )
    return layout.tensor((num_experts, num_outputs, num_inputs))
