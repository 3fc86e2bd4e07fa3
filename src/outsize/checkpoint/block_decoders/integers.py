"""Decodes the formats whose levels are evenly spaced integers."""

import torch
from torch import Tensor

from outsize.checkpoint.block_decoders.fields import (
    centered,
    dequantize,
    float16_at,
    join_bits,
    unpack,
)


def decode_q8_0(blocks: Tensor) -> Tensor:
    """Scale (2), signed levels (32)."""
    return dequantize(blocks[:, 2:].view(torch.int8), float16_at(blocks, 0))


def decode_q4_0(blocks: Tensor) -> Tensor:
    """Scale (2), 4-bit levels (16)."""
    levels = centered(unpack(blocks[:, 2:], 4, 16), 8)
    return dequantize(levels, float16_at(blocks, 0))


def decode_q4_1(blocks: Tensor) -> Tensor:
    """Scale (2), offset to add (2), 4-bit levels (16)."""
    levels = unpack(blocks[:, 4:], 4, 16)
    return dequantize(levels, float16_at(blocks, 0), -float16_at(blocks, 2))


def _five_bit_levels(data: Tensor) -> Tensor:
    """Unpack the levels of Q5_0 and Q5_1: their high bits (4), then their low four bits (16)."""
    return join_bits(unpack(data[:, 4:], 4, 16), unpack(data[:, :4], 1, 1), 4)


def decode_q5_0(blocks: Tensor) -> Tensor:
    """Scale (2), 5-bit levels (20)."""
    levels = centered(_five_bit_levels(blocks[:, 2:]), 16)
    return dequantize(levels, float16_at(blocks, 0))


def decode_q5_1(blocks: Tensor) -> Tensor:
    """Scale (2), offset to add (2), 5-bit levels (20)."""
    levels = _five_bit_levels(blocks[:, 4:])
    return dequantize(levels, float16_at(blocks, 0), -float16_at(blocks, 2))


def decode_q2_k(blocks: Tensor) -> Tensor:
    """4-bit scales and minimums (16), 2-bit levels (64), the factor of each of those two (2, 2)."""
    levels = unpack(blocks[:, 16:80], 2, 32)
    scales = float16_at(blocks, 80) * (blocks[:, :16] & 15)
    minimums = float16_at(blocks, 82) * (blocks[:, :16] >> 4)
    return dequantize(levels, scales, minimums)


def decode_q3_k(blocks: Tensor) -> Tensor:
    """Levels' high bits (32) and low two bits (64), 6-bit scales (12), the scales' factor (2)."""
    scales = join_bits(unpack(blocks[:, 96:104], 4, 8), unpack(blocks[:, 104:108], 2, 4), 4)
    scales = float16_at(blocks, 108) * centered(scales, 32)
    levels = join_bits(unpack(blocks[:, 32:96], 2, 32), unpack(blocks[:, :32], 1, 32), 2)
    levels = centered(levels, 4)
    return dequantize(levels, scales)


def _scales_and_minimums(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Decode the first 16 bytes of Q4_K and Q5_K: two factors, then 8 scales and 8 minimums.

    Those have six bits each. The first four of each kind lie in the low bits of a byte. The other
    four have their high bits in the rest of those bytes, and their low bits in the last four.
    """
    scale_bytes = blocks[:, 4:8]
    minimum_bytes = blocks[:, 8:12]
    low_bits = blocks[:, 12:16]
    scales = torch.cat([scale_bytes & 63, join_bits(low_bits & 15, scale_bytes >> 6, 4)], 1)
    minimums = torch.cat([minimum_bytes & 63, join_bits(low_bits >> 4, minimum_bytes >> 6, 4)], 1)
    return float16_at(blocks, 0) * scales, float16_at(blocks, 2) * minimums


def decode_q4_k(blocks: Tensor) -> Tensor:
    """Scales and minimums (16), 4-bit levels (128)."""
    levels = unpack(blocks[:, 16:], 4, 32)
    scales, minimums = _scales_and_minimums(blocks)
    return dequantize(levels, scales, minimums)


def decode_q5_k(blocks: Tensor) -> Tensor:
    """Scales and minimums (16), levels' high bits (32) and low four bits (128)."""
    levels = join_bits(unpack(blocks[:, 48:], 4, 32), unpack(blocks[:, 16:48], 1, 32), 4)
    scales, minimums = _scales_and_minimums(blocks)
    return dequantize(levels, scales, minimums)


def decode_q6_k(blocks: Tensor) -> Tensor:
    """Levels' low four bits (128) and high two (64), signed scales (16), the scales' factor (2)."""
    levels = join_bits(unpack(blocks[:, :128], 4, 64), unpack(blocks[:, 128:192], 2, 32), 4)
    levels = centered(levels, 32)
    scales = float16_at(blocks, 208) * blocks[:, 192:208].view(torch.int8)
    return dequantize(levels, scales)


def decode_q1_0(blocks: Tensor) -> Tensor:
    """Scale (2), a bit for each value, which is set if it is positive (16)."""
    return dequantize(centered(2 * unpack(blocks[:, 2:], 1), 1), float16_at(blocks, 0))


def decode_q2_0(blocks: Tensor) -> Tensor:
    """Scale (2), 2-bit levels in order (16)."""
    return dequantize(centered(unpack(blocks[:, 2:], 2), 1), float16_at(blocks, 0))


def _base_three_digits(data: Tensor, num_digits: int) -> Tensor:
    """Return the first digit of every byte, then the second, and so on.

    A byte is a fraction of 256, so multiplying it by three drops its first digit.
    """
    powers = 3 ** torch.arange(num_digits, dtype=torch.uint8, device=data.device)
    fractions = (data[:, None, :] * powers[:, None]).flatten(1)
    return (fractions.short() * 3 >> 8).to(torch.uint8)


def decode_tq1_0(blocks: Tensor) -> Tensor:
    """Five levels to a byte (32, 16), four levels to a byte (4), scale (2)."""
    digits = [
        _base_three_digits(blocks[:, :32], 5),
        _base_three_digits(blocks[:, 32:48], 5),
        _base_three_digits(blocks[:, 48:52], 4),
    ]
    return dequantize(centered(torch.cat(digits, 1), 1), float16_at(blocks, 52))


def decode_tq2_0(blocks: Tensor) -> Tensor:
    """2-bit levels (64), scale (2)."""
    return dequantize(centered(unpack(blocks[:, :64], 2, 32), 1), float16_at(blocks, 64))
