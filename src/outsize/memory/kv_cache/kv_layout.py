"""How keys and values are laid out in a layer that is spilled, quantized or evicted from.

A cell is one head's key and value for one token, and a row is one token's cells. So a page is one
run of bytes, and adding a token is one short write.
"""

from typing import NamedTuple

import torch

from outsize.utils.integers import round_up

_SCALE_BYTES = 8  # at the end of an int8 cell: a float32 for the key, and one for the value
_SCALE_ALIGNMENT_BYTES = 4
_MIN_MAGNITUDE = 1e-30  # keeps the scale of an all-zero key from being zero
_INT8_MAX = 127
_ROW_ALIGNMENT_BYTES = 128  # makes a page of rows suit direct reads
_CACHE_SET_STRIDE_BYTES = 4096  # addresses this far apart compete for one set of the CPU's cache


class KVShape(NamedTuple):
    """The shape and type of one layer's keys and values, for one token."""

    heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    window: int | None = None
    """How many of the latest tokens the layer attends to, or None for all of them."""
    int8: bool = False
    is_latent: bool = False
    """Whether each value is the start of its key, and so takes no memory of its own."""

    @property
    def cell_bytes(self) -> int:
        """The bytes of one head's key and value."""
        num_values = self.key_dim if self.is_latent else self.key_dim + self.value_dim
        if self.int8:
            return round_up(num_values, _SCALE_ALIGNMENT_BYTES) + _SCALE_BYTES
        return num_values * self.dtype.itemsize

    @property
    def num_bytes(self) -> int:
        """The bytes of all heads' cells, without padding."""
        return self.heads * self.cell_bytes

    @property
    def row_bytes(self) -> int:
        """The bytes of a row, with its padding."""
        num_bytes = self.num_bytes
        if num_bytes % _CACHE_SET_STRIDE_BYTES == 0:
            # Otherwise one head's cells would all fall in the same cache sets.
            return num_bytes + _ROW_ALIGNMENT_BYTES
        return round_up(num_bytes, _ROW_ALIGNMENT_BYTES)

    def cells(self, rows: torch.Tensor) -> torch.Tensor:
        """View the bytes of some rows as [slots, heads, cell_bytes]."""
        unpadded = rows.view(-1, self.row_bytes)[:, : self.num_bytes]
        return unpadded.view(-1, self.heads, self.cell_bytes)

    def encode(self, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Return [tokens, row_bytes] bytes that hold [heads, tokens, dim] keys and values."""
        rows = keys.new_zeros((keys.shape[1], self.row_bytes), dtype=torch.uint8)
        stored_keys, stored_values = self._view_keys_and_values(rows)
        if self.int8:
            key_scales, value_scales = self._view_scales(rows)
            _quantize(keys, stored_keys, key_scales)
            _quantize(values, stored_values, value_scales)
        else:
            stored_keys.copy_(keys)
            stored_values.copy_(values)
        return rows

    def decode(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the rows' keys and values as [heads, slots, dim]: views, unless they are int8."""
        keys, values = self._view_keys_and_values(rows)
        if not self.int8:
            return keys, values
        key_scales, value_scales = self._view_scales(rows)
        return (keys * key_scales).to(self.dtype), (values * value_scales).to(self.dtype)

    def _view_keys_and_values(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        stored_dtype = torch.int8 if self.int8 else self.dtype
        cells = self.cells(rows).view(stored_dtype).transpose(0, 1)  # [heads, slots, numbers]
        keys = cells[..., : self.key_dim]
        value_start = 0 if self.is_latent else self.key_dim
        values = cells[..., value_start : value_start + self.value_dim]
        return keys, values

    def _view_scales(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """View the keys' scales and the values' scales, each as [heads, slots, 1]."""
        scales = self.cells(rows)[..., -_SCALE_BYTES:].view(torch.float32)
        return scales.transpose(0, 1).chunk(2, -1)


def _quantize(vectors: torch.Tensor, levels_out: torch.Tensor, scales_out: torch.Tensor) -> None:
    """Round each vector to int8, with a scale of its own."""
    scales = vectors.abs().amax(-1, keepdim=True).float().clamp_(min=_MIN_MAGNITUDE) / _INT8_MAX
    scales_out.copy_(scales)
    levels_out.copy_((vectors / scales).round_())
