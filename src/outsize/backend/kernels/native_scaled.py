"""Describes a quantized weight from safetensors to the native kernels, without copying it.

native/quantized_groups.h takes those stored as [outputs, inputs], and quantized_columns.h those
stored as [inputs, outputs]. What neither takes is left to the portable kernels.
"""

import torch

from outsize.backend.kernels import library
from outsize.backend.kernels.library import FormatCode, GroupsArgs, QuantizedWeightArgs
from outsize.checkpoint.quant_formats.quant_grid import NumberEncoding
from outsize.checkpoint.quant_formats.scaled_layout import ScaledLayout
from outsize.checkpoint.quant_layout import Box, PackedTensor

_NVFP4_GROUP_INPUTS = 16
_COLUMN_OUTPUT_MULTIPLE = 16
_WORD_OUTPUTS = 8
"""A word of zero points is for at most so many outputs."""


def format_code(layout: ScaledLayout) -> FormatCode | None:
    """Return the kernel for a layout, or None if there is none."""
    if layout.scales.extent.dtype not in library.SCALE_DTYPE_CODES:
        return None
    if layout.divisors and layout.factors:
        return None
    whole = layout.divisors or layout.factors
    if whole and (whole.extent.shape != (1, 1) or whole.extent.dtype != torch.float32):
        return None
    return _column_code(layout) if layout.has_inputs_first else _row_code(layout)


def _column_code(layout: ScaledLayout) -> FormatCode | None:
    num_groups = layout.scales.extent.shape[0]
    if layout.group_index:
        if num_groups > library.MAX_SCATTERED_GROUPS:
            return None
    elif layout.scales.span[0] % library.BLOCK_INPUTS:
        return None
    if layout.levels.encoding is NumberEncoding.AWQ:
        return FormatCode.AWQ_COLUMNS
    return {4: FormatCode.GPTQ4_COLUMNS, 8: FormatCode.GPTQ8_COLUMNS}.get(layout.levels.bits)


def _row_code(layout: ScaledLayout) -> FormatCode | None:
    levels = layout.levels
    group_outputs, group_inputs = layout.scales.span
    if layout.group_index or (layout.zeros and (not layout.zeros.bits or group_outputs > 1)):
        return None
    is_fp4 = levels.encoding is NumberEncoding.FP4
    if is_fp4 and group_inputs == _NVFP4_GROUP_INPUTS:
        return FormatCode.NVFP4_ROWS
    has_one_group = layout.scales.extent.shape[1] == 1
    if not has_one_group and (group_inputs < library.BLOCK_INPUTS or group_inputs.bit_count() > 1):
        return None
    if is_fp4:
        return FormatCode.MXFP4_ROWS
    if levels.bits:
        return {4: FormatCode.INT4_ROWS, 8: FormatCode.UINT8_ROWS}.get(levels.bits)
    codes = {torch.float8_e4m3fn: FormatCode.FP8_ROWS, torch.int8: FormatCode.INT8_ROWS}
    return codes.get(levels.extent.dtype)


def describe_scaled_tensor(weight: PackedTensor) -> QuantizedWeightArgs | None:
    """Describe an [outputs, inputs] weight in RAM, or return None if the kernels cannot take it."""
    layout = weight.extent.packing
    assert isinstance(layout, ScaledLayout)
    code = format_code(layout)
    if code is None or not _has_usable_geometry(weight, layout):
        return None
    cells = dict(zip(layout.grids, weight.cells, strict=True))
    whole = layout.divisors or layout.factors
    groups = (
        _column_groups(layout, weight.box)
        if layout.has_inputs_first
        else _row_groups(layout, weight.box)
    )
    groups.scales = cells[layout.scales].data_ptr()
    groups.scale_dtype = library.SCALE_DTYPE_CODES[layout.scales.extent.dtype]
    groups.scale_stride_bytes = _stride_bytes(cells[layout.scales])
    if layout.zeros:
        groups.zeros = cells[layout.zeros].data_ptr()
        groups.zero_stride_bytes = _stride_bytes(cells[layout.zeros])
        groups.zero_addend = layout.zeros.word_addend
    if layout.group_index:
        groups.index = cells[layout.group_index].data_ptr()
    args = QuantizedWeightArgs(
        data=cells[layout.levels].data_ptr(),
        format=code,
        outputs=weight.shape[0],
        inputs=weight.shape[1],
        stride_bytes=_stride_bytes(cells[layout.levels]),
        factor=cells[whole].data_ptr() if whole else None,
        factor_divides=layout.divisors is not None,
        groups=groups,
    )
    args.owner = weight  # This keeps the memory alive.
    return args


def _has_usable_geometry(weight: PackedTensor, layout: ScaledLayout) -> bool:
    """Return whether the weight is the right way round, and is cut where the kernels can start."""
    num_outputs, num_inputs = weight.shape
    rows, columns = weight.box
    if weight.extent.values != weight.box:
        return False
    if num_inputs % library.BLOCK_INPUTS or num_inputs > library.MAX_INPUTS:
        return False
    if layout.has_inputs_first:
        is_aligned = not (columns.start % _WORD_OUTPUTS or num_outputs % _COLUMN_OUTPUT_MULTIPLE)
        return is_aligned and weight.extent.strides == (1, layout.shape[1])
    if layout.zeros and rows.start % _WORD_OUTPUTS:
        return False
    is_aligned = layout.scales.extent.shape[1] == 1 or columns.start % layout.scales.span[1] == 0
    return is_aligned and weight.extent.strides == (layout.shape[1], 1)


def _row_groups(layout: ScaledLayout, box: Box) -> GroupsArgs:
    group_outputs, group_inputs = layout.scales.span
    has_one_group = layout.scales.extent.shape[1] == 1
    return GroupsArgs(
        outputs=group_outputs,
        inputs=library.WHOLE_SIDE if has_one_group else group_inputs,
        first_output=box.rows.start % group_outputs,
    )


def _column_groups(layout: ScaledLayout, box: Box) -> GroupsArgs:
    if layout.group_index:
        return GroupsArgs(count=layout.scales.extent.shape[0])
    group_inputs = layout.scales.span[0]
    return GroupsArgs(inputs=group_inputs, first_input=box.rows.start % group_inputs)


def _stride_bytes(cells: torch.Tensor) -> int:
    return cells.stride(0) * cells.element_size()
