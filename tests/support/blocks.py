"""Random matrices in GGUF's block formats, with their values as the gguf library decodes them."""

import gguf
import numpy as np
import torch

from outsize.checkpoint.ggml_blocks import FORMATS, BlockLayout

QUANTIZED = [name for name, each in FORMATS.items() if each.dtype is None]
_SCALE_OFFSETS = {
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
}


def random_blocks(name, rows, columns, seed=0):
    """Return a matrix's bytes and its values. The scales are of a usual size and either sign."""
    block_format = FORMATS[name]
    rng = np.random.default_rng(seed)
    shape = (rows * columns // block_format.num_values, block_format.num_bytes)
    blocks = rng.integers(0, 256, shape, dtype=np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = rng.integers(118, 123, len(blocks))
    elif name == "NVFP4":
        blocks[:, :4] %= 32
    elif name == "F8_E4M3":
        blocks[blocks & 127 == 127] = 0  # These would be NaN.
    elif name == "IQ1_M":
        blocks[:, 55] = blocks[:, 55] & 0x8F | 0x10  # This is the top of its scales' factor.
    else:
        for offset in _SCALE_OFFSETS.get(name, (0,)):
            scales = rng.normal(0, 1e-3, (len(blocks), 1)).astype(np.float16)
            blocks[:, offset : offset + 2] = scales.view(np.uint8)
    values = _reference_values(name, blocks).reshape(rows, columns)
    return torch.from_numpy(blocks.reshape(rows, -1)), torch.from_numpy(values)


def _reference_values(name, blocks):
    """Decode with the gguf library, or by hand for the three types that its release lacks."""
    if name == "F8_E4M3":
        exponents = (blocks >> 3 & 15).astype(np.int32)
        mantissas = (blocks & 7) + 8 * (exponents > 0)
        magnitudes = np.ldexp(mantissas.astype(np.float32), np.maximum(exponents, 1) - 10)
        return np.where(blocks < 128, magnitudes, -magnitudes)
    if name in ("Q1_0", "Q2_0"):
        scales = blocks[:, :2].copy().view(np.float16).astype(np.float32)
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
        levels = 2 * bits if name == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2]
        return scales * (levels - 1)
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])


def block_operand(name, blocks, **layout):
    """Return [rows, bytes of a row] as the weight that `Kernels.prepare` takes."""
    block_format = FORMATS[name]
    shape = (len(blocks), blocks.shape[1] // block_format.num_bytes * block_format.num_values)
    (extent,) = BlockLayout(block_format, shape, ("", 0), **layout).tensor().extents
    return extent.operand(blocks.flatten())
