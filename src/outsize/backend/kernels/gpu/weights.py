"""Describes a weight's bytes to the Triton programs, without copying them.

A `WeightFormat` is a compile-time constant, and all its offsets count from one address. So the
same compiled program serves a slab wherever it lies, and every expert of a layer.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch

from outsize.checkpoint.ggml_blocks import FORMATS, BlockLayout
from outsize.checkpoint.quant_formats.quant_grid import SCATTERED, NumberEncoding, QuantGrid
from outsize.checkpoint.quant_formats.scaled_layout import ScaledLayout
from outsize.checkpoint.quant_layout import PackedTensor

GROUP_INPUTS = 16
"""The programs decode so many of a row's values at a time."""

_MAX_BYTES = 2**31  # Offsets are int32.
_ALIGNMENT_BYTES = 4
_TRITON_DTYPES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.int8: "int8",
    torch.uint8: "uint8",
    torch.int32: "int32",
    torch.int64: "int64",
}


@dataclass(frozen=True)
class GridSide:
    """Says that output or input `i` has the number `(i + phase) // span` along this side."""

    stride: int
    """In cells."""
    span: int = 1
    phase: int = 0


_WHOLE_SIDE = GridSide(stride=0, span=GROUP_INPUTS)


@dataclass(frozen=True)
class GridFormat:
    """The window of a `QuantGrid`, or the values of a plain weight."""

    offset: int
    dtype: str
    outputs: GridSide
    inputs: GridSide
    bits: int = 0
    is_packed_along_inputs: bool = False
    encoding: str = NumberEncoding.PLAIN.name
    word_addend: int = 0

    @property
    def has_words_for_groups(self) -> bool:
        """Whether these are levels of which each group of inputs has whole words to itself."""
        if self.inputs.span != 1 or self.outputs.span != 1 or self.outputs.phase:
            return False
        if self.bits and not self.is_packed_along_inputs:
            return False
        if self.dtype == "int32":
            return self.bits in (2, 4, 8) and self.encoding == "PLAIN"
        is_bytewise = self.encoding == "FP4" or self.dtype in ("int8", "fp8e4nv")
        return is_bytewise and self.inputs.stride == 1 and self.outputs.stride % 4 == 0


@dataclass(frozen=True)
class BlockRows:
    """The rows of a `BlockLayout`."""

    name: str
    num_values: int
    num_bytes: int
    row_bytes: int
    head_rows: int = 0
    odd_rows_offset: int = 0


@dataclass(frozen=True)
class WeightFormat:
    """Says that a value is `(level - middle - zero) * scale * factor / divisor`.

    The levels come from `blocks` or from `levels`. Output `i` is the stored row `first_output +
    i * output_step`.
    """

    name: str
    num_inputs: int
    blocks: BlockRows | None = None
    levels: GridFormat | None = None
    zeros: GridFormat | None = None
    scales: GridFormat | None = None
    factors: GridFormat | None = None
    divisors: GridFormat | None = None
    group_index: GridFormat | None = None
    middle: int = 0
    first_output: int = 0
    output_step: int = 1

    @property
    def loads_whole_groups(self) -> bool:
        """Whether each thread decodes whole groups, rather than a few values of several."""
        if self.blocks:
            return FORMATS[self.blocks.name].dtype is None
        return bool(self.levels and self.levels.has_words_for_groups and not self.group_index)

    @property
    def has_inputs_first(self) -> bool:
        """Whether neighbours in memory belong to different outputs."""
        return self.levels is not None and self.levels.outputs.stride < self.levels.inputs.stride


class GpuWeight(NamedTuple):
    """An [outputs, inputs] weight in VRAM."""

    source: torch.Tensor | PackedTensor
    """The same weight as the portable kernels take it."""
    format: WeightFormat
    data: torch.Tensor
    """It starts at the address that the format's offsets count from."""

    @property
    def num_outputs(self) -> int:
        """The number of rows."""
        return len(self.source)

    @property
    def codebook(self) -> torch.Tensor | None:
        """An IQ format's levels, beside the weight."""
        blocks = self.format.blocks
        return _codebook(blocks.name, self.data.device) if blocks else None


@cache
def _codebook(format_name: str, device: torch.device) -> torch.Tensor | None:
    codebook = FORMATS[format_name].codebook
    return None if codebook is None else torch.from_numpy(codebook).to(device)


def describe_weight(weight: torch.Tensor | PackedTensor) -> GpuWeight | None:
    """Describe an [outputs, inputs] weight, or return None if the programs cannot take it."""
    if isinstance(weight, PackedTensor):
        weight_format = _describe_packed(weight)
        data = weight.cells[0].view(torch.uint8)
        num_bytes = weight.extent.num_bytes
    else:
        weight_format = _describe_plain(weight)
        data = weight
        num_bytes = weight.nbytes
    if weight_format is None or weight.shape[1] % GROUP_INPUTS:
        return None
    if num_bytes >= _MAX_BYTES or data.data_ptr() % _ALIGNMENT_BYTES:
        return None
    return GpuWeight(weight, weight_format, data)


def _describe_plain(weight: torch.Tensor) -> WeightFormat | None:
    if weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return None
    outputs, inputs = map(GridSide, weight.stride())
    levels = GridFormat(0, _TRITON_DTYPES[weight.dtype], outputs, inputs)
    return WeightFormat(str(weight.dtype).removeprefix("torch."), weight.shape[1], levels=levels)


def _describe_packed(weight: PackedTensor) -> WeightFormat | None:
    layout = weight.extent.packing
    width = layout.shape[1]
    if weight.extent.strides not in ((width, 1), (1, width)):
        return None
    input_dim = 1 if weight.extent.strides == (width, 1) else 0
    output_dim = 1 - input_dim
    values = weight.extent.values
    if values[input_dim].start != weight.box[input_dim].start:
        return None
    weight_format: WeightFormat | None
    if type(layout) is BlockLayout and input_dim == 1 and not layout.restore:
        weight_format = _describe_blocks(weight, layout)
    elif type(layout) is ScaledLayout:
        weight_format = _describe_scaled(weight, layout, input_dim)
    else:
        return None
    first_output = values[output_dim].start - weight.box[output_dim].start
    return weight_format and replace(weight_format, first_output=first_output)


def _describe_blocks(weight: PackedTensor, layout: BlockLayout) -> WeightFormat:
    offsets = [offset for _, offset in weight.extent.reads]
    scales = None
    if layout.rows_per_scale:
        phase = weight.box.rows.start % layout.rows_per_scale
        outputs = GridSide(1, layout.rows_per_scale, phase)
        dtype = _TRITON_DTYPES[weight.cells[-1].dtype]
        scales = GridFormat(offsets.pop(), dtype, outputs, _WHOLE_SIDE)
    blocks = BlockRows(
        name=layout.format.name,
        num_values=layout.format.num_values,
        num_bytes=layout.format.num_bytes,
        row_bytes=weight.cells[0].stride(0),
        head_rows=layout.head_rows,
        odd_rows_offset=offsets[-1],
    )
    return WeightFormat(layout.name, weight.shape[1], blocks, scales=scales)


def _describe_scaled(
    weight: PackedTensor, layout: ScaledLayout, input_dim: int
) -> WeightFormat | None:
    grids: dict[QuantGrid | None, GridFormat | None] = {None: None}
    for grid, (window, offset) in zip(layout.grids, weight.extent.reads, strict=True):
        is_exponent = grid.encoding is NumberEncoding.EXPONENT
        dtype = "exponent" if is_exponent else _TRITON_DTYPES.get(window.dtype)
        if dtype is None or grid.span[1 - input_dim] == SCATTERED:
            return None
        sides = [
            _describe_side(grid, dim, weight.box[dim], window.strides[dim]) for dim in range(2)
        ]
        grids[grid] = GridFormat(
            offset=offset,
            dtype=dtype,
            outputs=sides[1 - input_dim],
            inputs=sides[input_dim],
            bits=grid.bits,
            is_packed_along_inputs=grid.packed_dim == input_dim,
            encoding=grid.encoding.name,
            word_addend=grid.word_addend,
        )
    return WeightFormat(
        name=layout.name,
        num_inputs=weight.shape[1],
        levels=grids[layout.levels],
        zeros=grids[layout.zeros],
        scales=grids[layout.scales],
        factors=grids[layout.factors],
        divisors=grids[layout.divisors],
        group_index=grids[layout.group_index],
        middle=layout.middle,
    )


def _describe_side(grid: QuantGrid, dim: int, values: range, stride: int) -> GridSide:
    span = grid.span[dim]
    if span == SCATTERED:
        return GridSide(stride, SCATTERED)
    numbers_per_unit = grid.packing_unit(dim).num_numbers
    if numbers_per_unit == 1 and values.start // span == (values.stop - 1) // span:
        return _WHOLE_SIDE
    return GridSide(stride, span, phase=values.start % (span * numbers_per_unit))
