"""Loads a tile of any weight as float32, from its bytes as they are stored.

`WEIGHT` is a `WeightFormat` and `GRID` a `GridFormat`, both from ../weights.py.
"""

import triton
import triton.language as tl

from outsize.backend.kernels.gpu.programs.blocks import (
    bits_as_float16,
    decode_block,
    fp4_value,
    fp8_value,
    power_of_two,
    signed,
)


@triton.jit
def _load_unpacked(data, cells, DTYPE: tl.constexpr):
    if DTYPE == "exponent":
        numbers = power_of_two(tl.load(data + cells).to(tl.int32))
    elif DTYPE == "fp8e4nv":
        numbers = fp8_value(tl.load(data + cells).to(tl.int32))
    elif DTYPE == "fp8e5":
        numbers = bits_as_float16(tl.load(data + cells).to(tl.int32) << 8)
    else:
        numbers = tl.load(data.to(tl.pointer_type(tl.dtype(DTYPE))) + cells).to(tl.float32)
    return numbers


@triton.jit
def _load_packed(data, cells, index, stride, GRID: tl.constexpr):
    """Load field number `index` of the lines of words that start at `cells`."""
    if GRID.encoding == "FP4":
        byte = tl.load(data + cells + index // 2 * stride).to(tl.int32)
        numbers = fp4_value(byte >> index % 2 * 4)
    else:
        words = data.to(tl.pointer_type(tl.uint32)) + cells
        if 32 % GRID.bits == 0:
            place = index % (32 // GRID.bits)
            if GRID.encoding == "AWQ":
                place = place // 2 + place % 2 * 4
            word = tl.load(words + index // (32 // GRID.bits) * stride) + GRID.word_addend
            fields = word >> (place * GRID.bits).to(tl.uint32)
        else:
            first_bit = index * GRID.bits
            low_word = tl.load(words + first_bit // 32 * stride).to(tl.uint64)
            high_word = tl.load(words + (first_bit + GRID.bits - 1) // 32 * stride).to(tl.uint64)
            fields = (high_word << 32 | low_word) >> (first_bit % 32).to(tl.uint64)
            if GRID.encoding == "MINUS_ONE":
                fields += 1
        numbers = (fields.to(tl.int32) & ((1 << GRID.bits) - 1)).to(tl.float32)
    return numbers


@triton.jit
def _load_words(words, stride, lane, BITS: tl.constexpr):
    """Return a group's fields from the lowest bits up, loading each word once. See blocks.py."""
    word = tl.load(words)
    for index in tl.static_range(1, BITS // 2):
        word = tl.where(lane * BITS // 32 == index, tl.load(words + index * stride), word)
    return word >> lane * BITS % 32


@triton.jit
def _load_level_group(data, outputs, first, lane, GRID: tl.constexpr):
    """Load levels whose groups fill whole words."""
    words = (data + GRID.offset).to(tl.pointer_type(tl.int32))
    if GRID.dtype == "int32":
        words += outputs * GRID.outputs.stride + first * GRID.bits // 32 * GRID.inputs.stride
        fields = _load_words(words, GRID.inputs.stride, lane, GRID.bits)
        levels = (fields & ((1 << GRID.bits) - 1)).to(tl.float32)
    elif GRID.encoding == "FP4":
        words += outputs * (GRID.outputs.stride // 4) + first // 8
        levels = fp4_value(_load_words(words, 1, lane, 4))
    else:
        fields = _load_words(words + outputs * (GRID.outputs.stride // 4) + first // 4, 1, lane, 8)
        levels = signed(fields) if GRID.dtype == "int8" else fp8_value(fields)
    return levels


@triton.jit
def _load_grid(data, outputs, first, lane, group_index, GRID: tl.constexpr):
    """Load the levels, zeros or scales of a tile, in a shape that broadcasts to it."""
    output_index = (outputs + GRID.outputs.phase) // GRID.outputs.span
    if GRID.inputs.span == 0:
        input_index = group_index
    elif GRID.inputs.span % 16 == 0 and GRID.inputs.phase % 16 == 0:
        input_index = (first + GRID.inputs.phase) // GRID.inputs.span
    else:
        input_index = (first + lane + GRID.inputs.phase) // GRID.inputs.span
    data += GRID.offset
    output_cells = output_index * GRID.outputs.stride
    input_cells = input_index * GRID.inputs.stride
    if GRID.bits == 0:
        numbers = _load_unpacked(data, output_cells + input_cells, GRID.dtype)
    elif GRID.is_packed_along_inputs:
        numbers = _load_packed(data, output_cells, input_index, GRID.inputs.stride, GRID)
    else:
        numbers = _load_packed(data, input_cells, output_index, GRID.outputs.stride, GRID)
    return numbers


@triton.jit
def _load_blocks(data, codebook, outputs, first, lane, BLOCKS: tl.constexpr):
    rows = outputs
    if BLOCKS.head_rows:
        row_in_head = rows % BLOCKS.head_rows
        half = BLOCKS.head_rows // 2
        rows += row_in_head % half * 2 + row_in_head // half - row_in_head
    if BLOCKS.odd_rows_offset:
        data += rows % 2 * BLOCKS.odd_rows_offset
        rows //= 2
    block = data + rows * BLOCKS.row_bytes + first // BLOCKS.num_values * BLOCKS.num_bytes
    return decode_block(block, codebook, first % BLOCKS.num_values, lane, BLOCKS.name)


@triton.jit
def load_tile(data, codebook, outputs, groups, WEIGHT: tl.constexpr):
    """Return these rows and these groups of 16 inputs, as [outputs, groups, 16].

    Groups past the last one repeat it, so that no load needs a mask.
    """
    data = data.to(tl.pointer_type(tl.uint8))
    outputs = (WEIGHT.first_output + WEIGHT.output_step * outputs)[:, None, None]
    first = 16 * tl.minimum(groups, WEIGHT.num_inputs // 16 - 1)[None, :, None]
    lane = tl.arange(0, 16)[None, None, :]

    group_index = 0
    if WEIGHT.group_index is not None:
        group_index = _load_grid(data, 0, first, lane, 0, WEIGHT.group_index).to(tl.int32)
    if WEIGHT.blocks is not None:
        values = _load_blocks(data, codebook, outputs, first, lane, WEIGHT.blocks)
    elif WEIGHT.levels.has_words_for_groups:
        values = _load_level_group(data, outputs, first, lane, WEIGHT.levels)
    else:
        values = _load_grid(data, outputs, first, lane, group_index, WEIGHT.levels)
    if WEIGHT.middle:
        values -= WEIGHT.middle
    if WEIGHT.zeros is not None:
        values -= _load_grid(data, outputs, first, lane, group_index, WEIGHT.zeros)
    if WEIGHT.scales is not None:
        scales = _load_grid(data, outputs, first, lane, group_index, WEIGHT.scales)
        if WEIGHT.factors is not None:
            scales *= _load_grid(data, outputs, first, lane, group_index, WEIGHT.factors)
        if WEIGHT.divisors is not None:
            scales /= _load_grid(data, outputs, first, lane, group_index, WEIGHT.divisors)
        values *= scales
    return values


@triton.jit(do_not_specialize=["first_row", "num_rows"], do_not_specialize_on_alignment=["ids"])
def expand(
    data,
    codebook,
    ids,
    out,
    first_row,
    num_rows,
    WEIGHT: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
):
    """Decode the rows `ids`, or those from `first_row`, on a grid of (row tiles, input tiles)."""
    out_rows = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    groups = tl.program_id(1) * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
    rows = tl.minimum(out_rows, num_rows - 1)
    rows = first_row + rows if ids is None else tl.load(ids + rows).to(tl.int32)
    values = load_tile(data, codebook, rows, groups, WEIGHT)

    out_rows = out_rows.to(tl.int64)[:, None, None]
    inputs = 16 * groups[None, :, None] + tl.arange(0, 16)[None, None, :]
    is_real = (out_rows < num_rows) & (inputs < WEIGHT.num_inputs)
    tl.store(out + out_rows * WEIGHT.num_inputs + inputs, values, is_real)
