"""Reads bitsandbytes' checkpoints: NF4 and FP4, and the 8-bit form.

A 4-bit matrix is flattened, and stored under its `weight` with these suffixes:

    (none)             two indices to a byte, the first in the high bits
    .quant_map         the 16 values that they choose from
    .absmax            a scale for each block
    .quant_state.*     JSON with the matrix's shape and the size of a block

With double quantization, `absmax` is itself bytes that choose from `.nested_quant_map`, and has
`.nested_absmax` for its scales. An 8-bit matrix has the largest magnitude of each row in `SCB`.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from outsize.checkpoint.quant_formats.quant_config import QuantConfig
from outsize.checkpoint.quant_formats.raw_tensors import (
    ANY_MATRIX,
    FLOAT_DTYPES,
    RawTensors,
    reshaped,
)
from outsize.checkpoint.quant_layout import Box, QuantLayout, cell_range
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.errors import InputError
from outsize.utils.integers import ceil_div

_STATE_SUFFIXES = {".quant_state.bitsandbytes__nf4": "NF4", ".quant_state.bitsandbytes__fp4": "FP4"}
_MAX_STATE_BYTES = 4096
_FLOAT32 = (torch.float32,)
_MAX_INT8_LEVEL = 127


class _QuantState(NamedTuple):
    """What a 4-bit matrix's JSON says. Without double quantization, the last two are 0."""

    rows: int
    columns: int
    block_values: int
    nested_block_values: int
    nested_offset: float


class BitsAndBytesReader:
    """Combines the tensors of each matrix. They say all that the settings do."""

    def __init__(self, settings: QuantConfig) -> None:
        self._states_by_kind: dict[tuple[str, int], _QuantState] = {}

    def take_weights(self, raw: RawTensors) -> Iterator[tuple[str, StoredTensor]]:
        """Take each quantized matrix's tensors, and yield it as [outputs, inputs]."""
        for suffix, name in _STATE_SUFFIXES.items():
            for key in raw.stems(suffix):
                state = self._take_state(raw, key, key + suffix)
                yield key, CodebookLayout(name, state, _take_parts(raw, key, state)).tensor()
        for stem in raw.stems(".SCB"):
            levels = raw.take(f"{stem}.weight", (torch.int8,), ANY_MATRIX)
            magnitudes = raw.take(f"{stem}.SCB", FLOAT_DTYPES, levels.shape[:1])
            yield f"{stem}.weight", RowwiseInt8Layout(levels, magnitudes).tensor()

    def _take_state(self, raw: RawTensors, key: str, state_key: str) -> _QuantState:
        """Read a matrix's JSON.

        On the hub each takes a request. A plan needs only the shapes, so one matrix stands in
        there for those of the same size in other layers and experts.
        """
        extent = raw.take(state_key, (torch.uint8,), [None])
        levels = raw.remaining.get(key)
        kind = (re.sub(r"\.\d+\.", ".", key), levels.num_bytes if levels else 0)
        if raw.is_local(extent) or kind not in self._states_by_kind:
            state = _parse_state(raw.read_start(extent, _MAX_STATE_BYTES))
            if state is None:
                raise InputError(f"{extent.file} is damaged: {state_key} describes no matrix.")
            self._states_by_kind[kind] = state
        return self._states_by_kind[kind]


def _parse_state(data: bytes) -> _QuantState | None:
    try:
        fields = json.loads(data)
        rows, columns = fields["shape"]
        sizes = (rows, columns, fields["blocksize"])
        nested_size = fields.get("nested_blocksize", 0)
        nested_offset = float(fields.get("nested_offset", 0))
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    if not all(type(size) is int for size in (*sizes, nested_size)):
        return None
    if min(sizes) < 1 or nested_size < 0:
        return None
    return _QuantState(*sizes, nested_size, nested_offset)


def _take_parts(raw: RawTensors, key: str, state: _QuantState) -> tuple[Extent, ...]:
    """Take a 4-bit matrix's tensors, in the shapes and the order that `CodebookLayout` has."""
    rows, columns = state.rows, state.columns
    levels = raw.take(key, (torch.uint8, *FLOAT_DTYPES))  # Any dtype may hold the bytes.
    if columns % 2 or 2 * levels.num_bytes != rows * columns:
        raise InputError(
            f"{key} has {levels.num_bytes:,} bytes in {levels.file}, "
            f"which are not the rows of a {rows} by {columns} matrix in 4 bits."
        )
    num_blocks = ceil_div(rows * columns, state.block_values)
    scale_dtypes = (torch.uint8,) if state.nested_block_values else _FLOAT32
    vectors = [
        raw.take(f"{key}.absmax", scale_dtypes, [num_blocks]),
        raw.take(f"{key}.quant_map", _FLOAT32, [16]),
    ]
    if state.nested_block_values:
        num_nested_blocks = ceil_div(num_blocks, state.nested_block_values)
        vectors.append(raw.take(f"{key}.nested_absmax", _FLOAT32, [num_nested_blocks]))
        vectors.append(raw.take(f"{key}.nested_quant_map", _FLOAT32, [256]))
    pairs = reshaped(replace(levels, dtype=torch.uint8), rows, columns // 2)
    return pairs, *(reshaped(vector, 1, *vector.shape) for vector in vectors)


class CodebookLayout(QuantLayout):
    """A 4-bit matrix. Its blocks are counted through the flattened matrix, so may cross rows."""

    step = (1, 2)

    def __init__(self, name: str, state: _QuantState, parts: tuple[Extent, ...]) -> None:
        self.name = name
        self.shape = (state.rows, state.columns)
        self.parts = parts
        self._state = state

    def _blocks(self, rows: range) -> range:
        values = range(rows.start * self.shape[1], rows.stop * self.shape[1])
        return cell_range(values, self._state.block_values)

    def windows(self, box: Box) -> tuple[Box, ...]:
        """Return the bytes of `box`, the scales of its whole rows, and the codebooks."""
        blocks = self._blocks(box.rows)
        vectors = [blocks, range(16)]
        if self._state.nested_block_values:
            vectors += [cell_range(blocks, self._state.nested_block_values), range(256)]
        pairs = Box(box.rows, cell_range(box.columns, 2))
        return pairs, *(Box(range(1), cells) for cells in vectors)

    def decode(self, cells: Sequence[Tensor], box: Box) -> Tensor:
        """Return the values of `box` in float32."""
        pairs = cells[0]
        scales, codebook, *nested = (vector[0] for vector in cells[1:])
        blocks = self._blocks(box.rows)
        if nested:
            scales = self._decode_scales(scales, blocks, *nested)
        pairs_by_byte = torch.stack([codebook.repeat_interleave(16), codebook.repeat(16)], 1)
        values = pairs_by_byte.index_select(0, pairs.int().flatten()).view(len(pairs), -1)

        # The box is cut into the longest runs of a row that never cross the edge of a block.
        width, block_values = self.shape[1], self._state.block_values
        run_values = gcd(block_values, width, box.columns.start, box.columns.stop)
        rows = torch.arange(box.rows.start, box.rows.stop, device=pairs.device)
        columns = torch.arange(box.columns.start, box.columns.stop, run_values, device=pairs.device)
        run_blocks = (rows[:, None] * width + columns) // block_values - blocks.start
        values.view(len(pairs), -1, run_values).mul_(scales[run_blocks, None])
        return values

    def _decode_scales(
        self, indices: Tensor, blocks: range, nested_scales: Tensor, codebook: Tensor
    ) -> Tensor:
        size = self._state.nested_block_values
        positions = torch.arange(len(blocks), device=indices.device) + blocks.start % size
        scales = codebook[indices.int()] * nested_scales[positions // size]
        return scales + self._state.nested_offset


class RowwiseInt8Layout(QuantLayout):
    """An 8-bit matrix, in each row of which the level 127 stands for the largest magnitude."""

    name = "INT8"

    def __init__(self, levels: Extent, magnitudes: Extent) -> None:
        self.shape = (levels.shape[0], levels.shape[1])
        self.parts = (levels, reshaped(magnitudes, levels.shape[0], 1))

    def windows(self, box: Box) -> tuple[Box, ...]:
        """Return the levels of `box`, and the magnitudes of its rows."""
        return box, Box(box.rows, range(1))

    def decode(self, cells: Sequence[Tensor], box: Box) -> Tensor:
        """Return the values of `box` in float32."""
        levels, magnitudes = cells
        return levels.float().mul_(magnitudes).div_(_MAX_INT8_LEVEL)
