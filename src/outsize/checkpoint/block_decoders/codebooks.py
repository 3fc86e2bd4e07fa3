"""Decodes the IQ formats, which look their levels up in codebooks from the gguf package.

An entry of a codebook has the levels of 8 neighbouring values in IQ1 and IQ2, of 4 in IQ3, and of
one in IQ4. In IQ2 and IQ3 these are magnitudes, and the signs are stored apart.
"""

from functools import cache

import gguf.quants
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outsize.checkpoint.block_decoders.fields import (
    centered,
    dequantize,
    float16_at,
    join_bits,
    unpack,
)


@cache
def codebook(format_name: str) -> NDArray[np.int8]:
    """Return an IQ format's [entries, levels of an entry]. It lives as long as the process."""
    if format_name.startswith("IQ4"):
        return np.array(gguf.quants.IQ4_NL.kvalues, dtype=np.int8)[:, None]
    reference = getattr(gguf.quants, format_name)
    reference.init_grid()
    return np.ascontiguousarray(reference.grid[0, 0], dtype=np.int8)


def _look_up(format_name: str, indices: Tensor) -> Tensor:
    """Return the levels of the entries at [blocks, entries], as [blocks, values]."""
    entries = torch.from_numpy(codebook(format_name)).to(indices.device)
    return entries.index_select(0, indices.flatten().int()).view(len(indices), -1)


def _indices(low_bytes: Tensor, high_bits: Tensor) -> Tensor:
    return join_bits(low_bytes.int(), high_bits.int(), 8)


def _words(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Return bytes as wider integers. The copy aligns them."""
    return data.clone(memory_format=torch.contiguous_format).view(dtype).int()


def _fields(words: Tensor, bits: int) -> Tensor:
    """Return the four lowest fields of each word, in order."""
    shifts = bits * torch.arange(4, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts & (1 << bits) - 1).flatten(1)


def _with_signs(magnitudes: Tensor, sign_bytes: Tensor) -> Tensor:
    """Negate each level whose bit is set."""
    is_negative = unpack(sign_bytes, 1).view(torch.int8)
    return magnitudes * (1 - 2 * is_negative)


def _with_eighth_sign(seven_signs: Tensor) -> Tensor:
    """Complete each byte of signs, of which an even number are always negative."""
    parity = seven_signs
    for shift in (4, 2, 1):
        parity = parity ^ (parity >> shift)
    return join_bits(seven_signs, parity & 1, 7).to(torch.uint8)


def _odd_scales(factor: Tensor, stored: Tensor) -> Tensor:
    """Return the scales that small integers stand for: 1, 3, 5 and so on, times `factor`."""
    return factor * (2 * stored + 1)


def _decode_xxs(name: str, factor: Tensor, indices: Tensor, words: Tensor) -> Tensor:
    """Decode IQ2_XXS or IQ3_XXS, in which a word has 32 values' signs and then their scale."""
    levels = _with_signs(_look_up(name, indices), _with_eighth_sign(_fields(words, 7)))
    return dequantize(levels, _odd_scales(factor, words >> 28 & 15))


def decode_iq2_xxs(blocks: Tensor) -> Tensor:
    """The scales' factor (2), then for each 32 values: indices (4), signs and a scale (4)."""
    groups = blocks[:, 2:].unflatten(1, (8, 2, 4))
    words = _words(groups[:, :, 1].flatten(1), torch.int32)
    return _decode_xxs("IQ2_XXS", float16_at(blocks, 0) / 8, groups[:, :, 0].flatten(1), words)


def decode_iq3_xxs(blocks: Tensor) -> Tensor:
    """The scales' factor (2), indices (64), signs and a scale for each 32 values (32)."""
    words = _words(blocks[:, 66:], torch.int32)
    return _decode_xxs("IQ3_XXS", float16_at(blocks, 0) / 4, blocks[:, 2:66], words)


def decode_iq2_xs(blocks: Tensor) -> Tensor:
    """The scales' factor (2), a 9-bit index and 7 signs for 8 values (64), 4-bit scales (8)."""
    words = _words(blocks[:, 2:66], torch.int16)
    levels = _with_signs(_look_up("IQ2_XS", words & 511), _with_eighth_sign(words >> 9 & 127))
    return dequantize(levels, _odd_scales(float16_at(blocks, 0) / 8, unpack(blocks[:, 66:], 4)))


def decode_iq2_s(blocks: Tensor) -> Tensor:
    """The scales' factor (2), indices (32), signs (32), high index bits (8), 4-bit scales (8)."""
    indices = _indices(blocks[:, 2:34], unpack(blocks[:, 66:74], 2))
    levels = _with_signs(_look_up("IQ2_S", indices), blocks[:, 34:66])
    return dequantize(levels, _odd_scales(float16_at(blocks, 0) / 8, unpack(blocks[:, 74:], 4)))


def decode_iq3_s(blocks: Tensor) -> Tensor:
    """The scales' factor (2), indices (64), high index bits (8), signs (32), 4-bit scales (4)."""
    indices = _indices(blocks[:, 2:66], unpack(blocks[:, 66:74], 1))
    levels = _with_signs(_look_up("IQ3_S", indices), blocks[:, 74:106])
    return dequantize(levels, _odd_scales(float16_at(blocks, 0), unpack(blocks[:, 106:], 4)))


def _iq1_levels(indices: Tensor, is_lowered: Tensor) -> Tensor:
    """Return IQ1's levels, each group of which is raised or lowered by an eighth."""
    levels = _look_up("IQ1_S", indices).float().view(*is_lowered.shape, -1)
    return levels.add_(0.125 - 0.25 * is_lowered[..., None])


def decode_iq1_s(blocks: Tensor) -> Tensor:
    """The scales' factor (2), indices (32), a 16-bit word for each 32 values (16).

    A word has the high three bits of four indices, a 3-bit scale, and a bit that lowers the levels.
    """
    words = _words(blocks[:, 34:], torch.int16)
    levels = _iq1_levels(_indices(blocks[:, 2:34], _fields(words, 3)), words >> 15 & 1)
    return dequantize(levels, _odd_scales(float16_at(blocks, 0), words >> 12 & 7))


def decode_iq1_m(blocks: Tensor) -> Tensor:
    """Indices (32), three high bits of each and one that lowers its levels (16), four words (8).

    A word has four 3-bit scales, and then a nibble of the scales' float16 factor.
    """
    nibbles = unpack(blocks[:, 32:48], 4)
    levels = _iq1_levels(_indices(blocks[:, :32], nibbles & 7), nibbles >> 3)
    factor_nibbles = blocks[:, 49::2] >> 4
    factor = float16_at(join_bits(factor_nibbles[:, ::2], factor_nibbles[:, 1::2], 4), 0)
    return dequantize(levels, _odd_scales(factor, _fields(_words(blocks[:, 48:], torch.int16), 3)))


def decode_iq4_nl(blocks: Tensor) -> Tensor:
    """Scale (2), 4-bit indices (16)."""
    return dequantize(_look_up("IQ4_NL", unpack(blocks[:, 2:], 4, 16)), float16_at(blocks, 0))


def decode_iq4_xs(blocks: Tensor) -> Tensor:
    """The scales' factor (2), scales' high two bits (2) and low four (4), 4-bit indices (128)."""
    scales = centered(join_bits(unpack(blocks[:, 4:8], 4), unpack(blocks[:, 2:4], 2), 4), 32)
    levels = _look_up("IQ4_XS", unpack(blocks[:, 8:], 4, 16))
    return dequantize(levels, float16_at(blocks, 0) * scales)
