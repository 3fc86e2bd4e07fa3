"""Random matrices in GGUF's block formats, with their values as the gguf library decodes them."""

import gguf
import numpy as np
import torch

from outsize.checkpoint.ggml_blocks import FORMATS

QUANTIZED = [name for name, each in FORMATS.items() if each.dtype is None]
_SCALES_AT = {
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
}


def random_blocks(name, rows, columns, seed=0):
    """Any bytes but the scales, which are of a usual size and either sign."""
    kind, chance = gguf.GGMLQuantizationType[name], np.random.default_rng(seed)
    values, num_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = chance.integers(0, 256, (rows * columns // values, num_bytes), dtype=np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = chance.integers(118, 123, len(blocks))
    else:
        for at in _SCALES_AT.get(name, (0,)):
            blocks[:, at : at + 2] = (
                chance.normal(0, 1e-3, (len(blocks), 1)).astype(np.float16).view(np.uint8)
            )
    data = blocks.reshape(rows, -1)
    return torch.from_numpy(data), torch.from_numpy(gguf.dequantize(data, kind))
