"""Describes a weight to the native kernels, whether it lies in RAM or in a file.

Nothing is copied. Each function returns None for a weight that the kernels cannot take as stored.
"""

from dataclasses import dataclass
from math import lcm

import torch

from outsize.backend.kernels import library
from outsize.backend.kernels.library import DTYPE_CODES, GroupsArgs, QuantizedWeightArgs, WeightArgs
from outsize.backend.kernels.native_scaled import describe_scaled_tensor, format_code
from outsize.checkpoint.ggml_blocks import BlockLayout
from outsize.checkpoint.quant_formats.scaled_layout import ScaledLayout
from outsize.checkpoint.quant_layout import PackedExtent, PackedTensor
from outsize.checkpoint.stored_tensor import Extent


@dataclass(frozen=True)
class InterleavedWeight:
    """An unquantized weight in which the two halves of each head are interleaved, as in GGUF."""

    stored: WeightArgs
    head_rows: int


NativeWeight = WeightArgs | QuantizedWeightArgs | InterleavedWeight


@dataclass(frozen=True)
class _StoredRows:
    """Where a weight's rows are: at an address, or else in an open file."""

    stride_bytes: int
    address: int | None = None
    odd_rows_address: int | None = None
    """Set if the odd rows are stored apart from the even ones."""
    factor_address: int | None = None
    """Set if a float32 multiplies the whole weight."""
    owner: PackedTensor | None = None
    """What keeps the memory at those addresses alive."""
    file: int = 0
    file_offset: int = 0


def has_native_format(slab: Extent) -> bool:
    """Return whether the kernels multiply by a slab's format as it is stored."""
    if not isinstance(slab, PackedExtent):
        return True
    if isinstance(slab.packing, ScaledLayout):
        return format_code(slab.packing) is not None
    return isinstance(slab.packing, BlockLayout)


def describe_tensor(weight: torch.Tensor) -> WeightArgs | None:
    """Describe an ordinary [outputs, inputs] tensor."""
    num_outputs, num_inputs = weight.shape
    strides = weight.stride()
    if weight.dtype not in DTYPE_CODES or 1 not in strides or num_inputs > library.MAX_INPUTS:
        return None
    args = WeightArgs(
        data=weight.data_ptr(),
        dtype=DTYPE_CODES[weight.dtype],
        outputs=num_outputs,
        inputs=num_inputs,
        output_stride=strides[0],
        input_stride=strides[1],
    )
    args.owner = weight  # This keeps the memory alive.
    return args


def describe_packed_tensor(weight: PackedTensor) -> NativeWeight | None:
    """Describe a weight that lies in RAM, quantized or with its rows in another order."""
    if isinstance(weight.extent.packing, ScaledLayout):
        return describe_scaled_tensor(weight)
    layout = _usable_layout(weight.extent)
    if layout is None:
        return None
    parts = list(weight.cells)
    scales = parts.pop() if layout.rows_per_scale else None
    if scales is not None and (scales.numel() > 1 or scales.dtype != torch.float32):
        return None
    address = parts[0].data_ptr()
    if dtype := layout.format.dtype:
        is_aligned = address % dtype.itemsize == 0
        if not (layout.head_rows and is_aligned) or scales is not None:
            return None
    rows = _StoredRows(
        stride_bytes=parts[0].stride(0),
        address=address,
        odd_rows_address=parts[1].data_ptr() if len(parts) > 1 else None,
        factor_address=None if scales is None else scales.data_ptr(),
        owner=weight,
    )
    return _describe_gguf_rows(layout, weight.extent, rows)


def describe_slab_in_file(descriptor: int, slab: Extent) -> NativeWeight | None:
    """Describe a slab that the kernels will read from an open file for themselves."""
    (stored, _), *other_reads = slab.reads
    _, num_inputs = slab.shape
    is_contiguous = not other_reads and not stored.pitch and stored.strides == (stored.shape[1], 1)
    if not is_contiguous or num_inputs > library.MAX_INPUTS_IN_FILE:
        return None
    row_bytes = stored.shape[1] * stored.dtype.itemsize
    rows = _StoredRows(row_bytes, file=descriptor, file_offset=stored.offset)
    if not isinstance(slab, PackedExtent):
        if stored.dtype not in DTYPE_CODES:
            return None
        return _describe_plain_rows(stored.dtype, slab, rows)

    layout = _usable_layout(slab)
    if layout is None:
        return None
    is_quantized = layout.format.dtype is None
    if is_quantized and _min_panel_rows(layout) * row_bytes > library.PANEL_BYTES:
        return None
    return _describe_gguf_rows(layout, slab, rows)


def _usable_layout(extent: PackedExtent) -> BlockLayout | None:
    """Return the extent's layout, if it is one of GGUF's and the kernels can take its rows."""
    layout = extent.packing
    if not isinstance(layout, BlockLayout) or layout.restore:
        return None
    if layout.format.dtype is None and extent.shape[1] % library.BLOCK_INPUTS:
        return None
    if _min_panel_rows(layout) > library.MAX_PANEL_ROWS or extent.shape[1] > library.MAX_INPUTS:
        return None
    is_row_major = extent.strides == (layout.shape[1], 1)
    has_whole_blocks = extent.values == extent.box
    return layout if is_row_major and has_whole_blocks else None


def _min_panel_rows(layout: BlockLayout) -> int:
    """Return the fewest rows that a thread can take at a time. It must take whole heads."""
    return lcm(library.PANEL_ROW_MULTIPLE, layout.head_rows or 1)


def _describe_gguf_rows(layout: BlockLayout, extent: Extent, rows: _StoredRows) -> NativeWeight:
    """Choose the kernel for a GGUF format, and fill in its arguments."""
    if dtype := layout.format.dtype:
        plain = _describe_plain_rows(dtype, extent, rows)
        return InterleavedWeight(plain, layout.head_rows) if layout.head_rows else plain
    num_outputs, num_inputs = extent.shape
    codebook = layout.format.codebook
    args = QuantizedWeightArgs(
        data=rows.address,
        odd_rows=rows.odd_rows_address,
        format=layout.format.type_id,
        outputs=num_outputs,
        inputs=num_inputs,
        stride_bytes=rows.stride_bytes,
        head_rows=layout.head_rows,
        file=rows.file,
        file_offset=rows.file_offset,
        codebook=None if codebook is None else codebook.ctypes.data,
        factor=rows.factor_address,
        groups=GroupsArgs(outputs=library.WHOLE_SIDE, inputs=library.WHOLE_SIDE),
    )
    args.owner = rows.owner
    return args


def _describe_plain_rows(dtype: torch.dtype, extent: Extent, rows: _StoredRows) -> WeightArgs:
    num_outputs, num_inputs = extent.shape
    args = WeightArgs(
        data=rows.address,
        dtype=DTYPE_CODES[dtype],
        outputs=num_outputs,
        inputs=num_inputs,
        output_stride=rows.stride_bytes // dtype.itemsize,
        input_stride=1,
        file=rows.file,
        file_offset=rows.file_offset,
    )
    args.owner = rows.owner
    return args
