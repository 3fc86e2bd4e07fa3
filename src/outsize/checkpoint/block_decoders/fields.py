"""Reads the fields of a block, and scales its levels."""

import torch
from torch import Tensor


def float16_at(blocks: Tensor, offset: int) -> Tensor:
    """Return the float16 at a byte offset of each block, as float32 of shape [blocks, 1]."""
    # The copy aligns it, since a block may start on an odd byte.
    pairs = blocks[:, offset : offset + 2].clone(memory_format=torch.contiguous_format)
    return pairs.view(torch.float16).float()


def unpack(data: Tensor, bits: int, run_bytes: int = 1) -> Tensor:
    """Return the fields of `bits` bits in `data`, a byte for each.

    Each run of `run_bytes` holds that many fields in its lowest bits, then as many in the next
    bits, and so on.
    """
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    runs = data.reshape(len(data), -1, 1, run_bytes)
    mask = (1 << bits) - 1
    return ((runs >> shifts[:, None]) & mask).flatten(1)


def join_bits(low: Tensor, high: Tensor, low_bits: int) -> Tensor:
    """Join fields whose low and high bits are stored apart."""
    return low | (high << low_bits)


def centered(levels: Tensor, middle: int) -> Tensor:
    """Return unsigned levels as signed ones, in which `middle` is zero."""
    return levels.view(torch.int8) - middle


def dequantize(levels: Tensor, scales: Tensor, minimums: Tensor | None = None) -> Tensor:
    """Return `levels * scales - minimums`. Each scale is for an equal group of a block's levels."""
    values = levels.float().reshape(*scales.shape, -1)  # [blocks, groups, values per group]
    values.mul_(scales[..., None])
    if minimums is not None:
        values.sub_(minimums[..., None])
    return values
