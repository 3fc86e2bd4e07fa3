"""FP8 and MXFP4: small floats, with a scale for each matrix, row or block."""

from collections.abc import Iterator

import torch

from outsize.checkpoint.quant_formats.quant_grid import NumberEncoding, QuantGrid
from outsize.checkpoint.quant_formats.raw_tensors import (
    EXPONENTS,
    FLOATS,
    FP8,
    QuantConfig,
    RawTensors,
    reshaped,
)
from outsize.checkpoint.quant_formats.scaled_layout import ScaledLayout
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.errors import InputError

_MAX_STACKED = 1 << 18  # matrices in all of a model's stacks of experts


class Fp8:
    """Despite its name, a `_scale_inv` multiplies just as a `_scale` does."""

    def __init__(self, settings: QuantConfig) -> None:
        self._block = settings.block("weight_block_size")

    def weights(self, raw: RawTensors) -> Iterator[tuple[str, StoredTensor]]:
        keys = [
            key for key, extent in raw.left.items() if extent.dtype in FP8 and len(extent.shape) > 1
        ]
        keys += [f"{stem}.weight" for stem in raw.stems(".weight_scale", ".weight_scale_inv")]
        num_stacked = 0
        for key in dict.fromkeys(keys):
            levels = raw.take(key, FP8, [None] * 2, [None] * 3)
            is_inverse = f"{key}_scale_inv" in raw.left or (
                self._block and f"{key}_scale" not in raw.left
            )
            name = f"{key}_scale_inv" if is_inverse else f"{key}_scale"
            if len(levels.shape) == 2:
                yield key, self._matrix(raw, name, levels, raw.take(name, FLOATS + EXPONENTS))
                continue
            count = levels.shape[0]
            if (num_stacked := num_stacked + count) > _MAX_STACKED:
                raise InputError(f"{levels.file} is damaged: {key} claims {count:,} experts.")
            scales = raw.take(name, FLOATS + EXPONENTS, [count], [count, None], [count, None, None])
            experts = [
                self._matrix(raw, name, levels.select(at), scales.select(at)) for at in range(count)
            ]
            yield key, StoredTensor.stack(experts)

    def _matrix(self, raw: RawTensors, name: str, levels: Extent, scales: Extent) -> StoredTensor:
        rows, columns = levels.shape
        spans = [self._block] if self._block else []
        table = raw.scales(
            name, scales, levels.shape, [*spans, (rows, columns), (1, columns), (rows, 1)]
        )
        return ScaledLayout("FP8", (rows, columns), QuantGrid(levels), table).tensor()


class Mxfp4:
    """gpt-oss's experts, which are stored [experts, outputs, inputs] and used with the last two swapped."""

    def __init__(self, settings: QuantConfig) -> None:
        pass

    def weights(self, raw: RawTensors) -> Iterator[tuple[str, StoredTensor]]:
        for stem in raw.stems("_blocks", "_scales"):
            levels = raw.take(f"{stem}_blocks", (torch.uint8,), [None, None, None, 16])
            scales = raw.take(f"{stem}_scales", EXPONENTS, levels.shape[:3])
            experts, outputs, blocks = scales.shape
            rows = experts * outputs
            packing = ScaledLayout(
                "MXFP4",
                (rows, 32 * blocks),
                QuantGrid(reshaped(levels, rows, 16 * blocks), bits=4, code=NumberEncoding.FP4),
                QuantGrid(reshaped(scales, rows, blocks), (1, 32), code=NumberEncoding.EXPONENT),
            )
            yield stem, packing.tensor((experts, outputs, 32 * blocks)).transpose(1, 2)
