"""GGUF's block formats: each row is a run of blocks, and each block holds a few values with their scales."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from outsize.checkpoint.quant_layout import Box, QuantLayout, scaled
from outsize.checkpoint.stored_tensor import Extent

FP4_VALUES = 0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6


def _half(blocks: Tensor, at: int) -> Tensor:
    return (
        blocks[:, at : at + 2]
        .clone(memory_format=torch.contiguous_format)
        .view(torch.float16)
        .float()
    )


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold that many values in their lowest bits, then as many in the next bits, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return ((data.reshape(len(data), -1, 1, run) >> shifts[:, None]) & ((1 << bits) - 1)).flatten(1)


def _grouped(levels: Tensor, scales: Tensor, minimums: Tensor | None = None) -> Tensor:
    values = levels.float().reshape(*scales.shape, -1).mul_(scales[..., None])
    return values if minimums is None else values.sub_(minimums[..., None])


def _five_bits(b: Tensor, at: int) -> Tensor:
    return _fields(b[:, at + 4 :], 4, 16) | _fields(b[:, at : at + 4], 1, 1) << 4


def _k_scales(b: Tensor) -> tuple[Tensor, Tensor]:
    """Eight scales and eight minimums of six bits, in twelve bytes."""
    scales, minimums, rest = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    return (
        _half(b, 0) * torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1),
        _half(b, 2) * torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], 1),
    )


def _q2_k(b: Tensor) -> Tensor:
    return _grouped(
        _fields(b[:, 16:80], 2, 32),
        _half(b, 80) * (b[:, :16] & 15),
        _half(b, 82) * (b[:, :16] >> 4),
    )


def _q3_k(b: Tensor) -> Tensor:
    scales = (_fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4).view(torch.int8) - 32
    levels = (_fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2).view(torch.int8) - 4
    return _grouped(levels, _half(b, 108) * scales)


def _q5_k(b: Tensor) -> Tensor:
    return _grouped(_fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4, *_k_scales(b))


def _q6_k(b: Tensor) -> Tensor:
    levels = (_fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4).view(torch.int8) - 32
    return _grouped(levels, _half(b, 208) * b[:, 192:208].view(torch.int8))


def _mxfp4(b: Tensor) -> Tensor:
    table = torch.tensor(FP4_VALUES, device=b.device)
    return table[_fields(b[:, 1:], 4, 16).int()].mul_(torch.exp2(b[:, :1].float() - 127))


class BlockFormat(NamedTuple):
    name: str
    values: int
    num_bytes: int
    decode: Callable[[Tensor], Tensor]
    """From [blocks, bytes]."""
    dtype: torch.dtype | None = None
    """Of a format that is not quantized."""


def _plain(name: str, dtype: torch.dtype) -> BlockFormat:
    return BlockFormat(name, 1, dtype.itemsize, lambda b: b.clone().view(dtype).float(), dtype)


FORMATS = {
    each.name: each
    for each in (
        _plain("F32", torch.float32),
        _plain("F16", torch.float16),
        _plain("BF16", torch.bfloat16),
        BlockFormat("Q8_0", 32, 34, lambda b: _grouped(b[:, 2:].view(torch.int8), _half(b, 0))),
        BlockFormat(
            "Q4_0",
            32,
            18,
            lambda b: _grouped(_fields(b[:, 2:], 4, 16).view(torch.int8) - 8, _half(b, 0)),
        ),
        BlockFormat(
            "Q4_1", 32, 20, lambda b: _grouped(_fields(b[:, 4:], 4, 16), _half(b, 0), -_half(b, 2))
        ),
        BlockFormat(
            "Q5_0", 32, 22, lambda b: _grouped(_five_bits(b, 2).view(torch.int8) - 16, _half(b, 0))
        ),
        BlockFormat(
            "Q5_1", 32, 24, lambda b: _grouped(_five_bits(b, 4), _half(b, 0), -_half(b, 2))
        ),
        BlockFormat("Q2_K", 256, 84, _q2_k),
        BlockFormat("Q3_K", 256, 110, _q3_k),
        BlockFormat("Q4_K", 256, 144, lambda b: _grouped(_fields(b[:, 16:], 4, 32), *_k_scales(b))),
        BlockFormat("Q5_K", 256, 176, _q5_k),
        BlockFormat("Q6_K", 256, 210, _q6_k),
        BlockFormat("MXFP4", 32, 17, _mxfp4),
    )
}


class BlockLayout(QuantLayout):
    """`places` has the file and offset of its rows. With two, its rows come from each in turn.

    With `head_rows`, each head of so many rows is stored with its two halves interleaved, as llama.cpp's RoPE has
    them. `shift` is added to every value.
    """

    def __init__(
        self,
        format: BlockFormat,
        shape: tuple[int, int],
        *places: tuple[str, int],
        head_rows: int = 0,
        shift: float = 0,
    ) -> None:
        self.name, self.format, self.shape, self.head_rows, self.shift = (
            format.name,
            format,
            shape,
            head_rows,
            shift,
        )
        stored = shape[0] // len(places), shape[1] // format.values * format.num_bytes
        self.parts = tuple(
            Extent.dense(file, offset, torch.uint8, stored) for file, offset in places
        )
        self.step = head_rows or len(places), format.values

    def windows(self, box: Box) -> tuple[Box, ...]:
        count = len(self.parts)
        return (
            Box(
                scaled(box.rows, count),
                scaled(box.columns, self.format.values, self.format.num_bytes),
            ),
        ) * count

    def decode(self, cells: Sequence[Tensor], box: Box) -> Tensor:
        rows = cells[0] if len(cells) == 1 else torch.stack(list(cells), 1).flatten(0, 1)
        if self.head_rows:
            rows = rows.unflatten(0, (-1, self.head_rows // 2, 2)).transpose(1, 2)
        values = self.format.decode(rows.reshape(-1, self.format.num_bytes)).reshape(
            -1, len(box.columns)
        )
        return values + self.shift if self.shift else values
