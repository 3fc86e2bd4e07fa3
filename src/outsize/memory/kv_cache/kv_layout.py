"""How keys and values are laid out in a layer that is spilled, quantized or evicted from.

A cell is one head's key and value for one token, and a row is one token's cells. So a page is one run of bytes, and
adding a token is one short write.
"""

from typing import NamedTuple

import torch

_SCALE_BYTES = 8  # of a quantized cell: a float32 for the key, and one for the value


class KVShape(NamedTuple):
    """One layer's keys and values for one token."""

    heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    window: int | None = None
    int8: bool = False

    @property
    def cell_bytes(self) -> int:
        width = self.key_dim + self.value_dim
        return -(-width // 4) * 4 + _SCALE_BYTES if self.int8 else width * self.dtype.itemsize

    @property
    def num_bytes(self) -> int:
        return self.heads * self.cell_bytes

    @property
    def row_bytes(self) -> int:
        """Padded so that a page suits direct reads, and one head's cells do not all fall in the same cache sets."""
        return -(-self.num_bytes // 128) * 128 + 128 * (self.num_bytes % 4096 == 0)

    def cells(self, rows: torch.Tensor) -> torch.Tensor:
        """A view of rows' bytes as [slots, heads, cell_bytes]."""
        return rows.view(-1, self.row_bytes)[:, : self.num_bytes].view(
            -1, self.heads, self.cell_bytes
        )

    def encode(self, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Rows' bytes for [heads, tokens, dim] keys and values."""
        rows = keys.new_zeros((keys.shape[1], self.row_bytes), dtype=torch.uint8)
        for index, (target, part) in enumerate(zip(self._split(rows), (keys, values), strict=True)):
            if self.int8:
                scale = part.abs().amax(-1, keepdim=True).float().clamp_(min=1e-30) / 127
                self._scales(rows)[index].copy_(scale)
                part = (part / scale).round_()
            target.copy_(part)
        return rows

    def decode(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values as [heads, slots, dim]. Unless quantized, they are views."""
        keys, values = self._split(rows)
        if not self.int8:
            return keys, values
        key_scales, value_scales = self._scales(rows)
        return (keys * key_scales).to(self.dtype), (values * value_scales).to(self.dtype)

    def _split(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        numbers = self.cells(rows).view(torch.int8 if self.int8 else self.dtype).transpose(0, 1)
        return numbers[..., : self.key_dim], numbers[
            ..., self.key_dim : self.key_dim + self.value_dim
        ]

    def _scales(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (
            self.cells(rows)[..., -_SCALE_BYTES:].view(torch.float32).transpose(0, 1).chunk(2, -1)
        )
