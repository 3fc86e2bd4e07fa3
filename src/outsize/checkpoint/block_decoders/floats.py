"""Decodes the formats whose levels are floats of 4 or 8 bits."""

import torch
from torch import Tensor

from outsize.checkpoint.block_decoders.fields import dequantize, unpack

FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)
"""What each of the sixteen E2M1 codes stands for."""

EXPONENT_BIAS = 127
"""An E8M0 scale is two to the power of its byte less this."""


def _fp4_values(codes: Tensor) -> Tensor:
    table = torch.tensor(FP4_VALUES, device=codes.device)
    return table.index_select(0, codes.flatten().int())


def decode_mxfp4(blocks: Tensor) -> Tensor:
    """The scale's exponent (1), FP4 codes (16)."""
    scales = torch.exp2(blocks[:, :1].float() - EXPONENT_BIAS)
    return dequantize(_fp4_values(unpack(blocks[:, 1:], 4, 16)), scales)


def decode_nvfp4(blocks: Tensor) -> Tensor:
    """An E4M3 scale for each 16 values (4), FP4 codes (32)."""
    # ggml ignores a scale's sign, and reads NaN as zero.
    scales = decode_f8_e4m3(blocks[:, :4] & 127).nan_to_num_(nan=0)
    return dequantize(_fp4_values(unpack(blocks[:, 4:], 4, 8)), scales)


def decode_f8_e4m3(blocks: Tensor) -> Tensor:
    """One float (1). Its scale is in another tensor."""
    return blocks.view(torch.float8_e4m3fn).float()
