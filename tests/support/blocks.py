"""Random matrices in GGUF's block formats, with their values as the gguf library decodes them."""

import gguf
import numpy as np
import torch

from outsize.checkpoint.ggml_blocks import FORMATS

QUANTIZED = [name for name, each in FORMATS.items() if each.dtype is None]
_SCALE_OFFSETS = {
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
}


def random_blocks(name, rows, columns, seed=0):
    """Return a matrix's bytes and its values. The scales are of a usual size and either sign."""
    kind = gguf.GGMLQuantizationType[name]
    rng = np.random.default_rng(seed)
    values, num_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (rows * columns // values, num_bytes), dtype=np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = rng.integers(118, 123, len(blocks))
    else:
        for offset in _SCALE_OFFSETS.get(name, (0,)):
            scales = rng.normal(0, 1e-3, (len(blocks), 1)).astype(np.float16)
            blocks[:, offset : offset + 2] = scales.view(np.uint8)
    data = blocks.reshape(rows, -1)
    return torch.from_numpy(data), torch.from_numpy(gguf.dequantize(data, kind))
