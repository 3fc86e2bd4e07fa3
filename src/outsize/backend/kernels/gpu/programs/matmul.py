"""Multiplies by weights as they are stored: `matvec` for a few rows, and `matmul` for more.

Both take a `Projection` from ../matmul.py as `PROJECTION`. It is a weight `up`, which may have a
`gate` beside it and an activation after it. Sums are in float32, and use no atomics.
`IS_RAGGED` says that the outputs do not fill their last tile.

With `addresses`, there is one such projection for each expert. That table has a row for each
expert, which holds where its weights are, or zeros if they are not in VRAM. Each of the router's
choices then has a row of `out`, and `CHOICES_PER_ROW` of them share a row of `x`.
"""

import triton
import triton.language as tl

from outsize.backend.kernels.gpu.programs.weights import load_tile

_SIZES = ["num_rows", "num_outputs", "out_stride"]
_UNALIGNED = ["out", "up_bias", "gate_bias", "addresses", "choices", "order", "starts"]


@triton.jit
def _activate(gate, up, ACTIVATION: tl.constexpr):
    """Compute what `Activation` in native_experts.py describes."""
    if ACTIVATION.limit is not None:  # These comparisons let a NaN through.
        gate = tl.where(gate > ACTIVATION.limit, ACTIVATION.limit, gate)
        up = tl.where(up > ACTIVATION.limit, ACTIVATION.limit, up)
        up = tl.where(up < -ACTIVATION.limit, -ACTIVATION.limit, up)
    if ACTIVATION.nonlinearity == "SWISH":
        gate *= tl.sigmoid(ACTIVATION.alpha * gate)
    elif ACTIVATION.nonlinearity == "GELU_TANH":
        gate *= tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate))
    else:
        gate = tl.where(gate < 0, 0.0, gate * gate)
    return gate * (up + ACTIVATION.up_shift)


@triton.jit
def _finish(up, gate, up_bias, gate_bias, expert, outputs, PROJECTION: tl.constexpr):
    """Add the biases to the sums, and apply the activation."""
    bias_index = expert * PROJECTION.bias_expert_stride + outputs * PROJECTION.bias_stride
    if up_bias is not None:
        up += tl.load(up_bias + bias_index).to(tl.float32)
    if gate_bias is not None:
        gate += tl.load(gate_bias + bias_index).to(tl.float32)
    if PROJECTION.gate is not None:
        up = _activate(gate, up, PROJECTION.activation)
    elif PROJECTION.activation is not None:
        up = _activate(up, tl.full(up.shape, 1.0, tl.float32), PROJECTION.activation)
    return up


@triton.jit
def _load_inputs(x, groups, WEIGHT: tl.constexpr):
    """Load a row's groups as [1, groups, 16], laid out among the threads as the weight's are."""
    first = 16 * groups[None, :, None]
    lane = tl.arange(0, 16)[None, None, :]
    is_real = first < WEIGHT.num_inputs
    if WEIGHT.loads_whole_groups:
        BITS: tl.constexpr = x.dtype.element_ty.primitive_bitwidth
        words = (x + first).to(tl.pointer_type(tl.uint64))
        word = tl.load(words, is_real, 0)
        for index in tl.static_range(1, BITS // 4):
            word = tl.where(lane * BITS // 64 == index, tl.load(words + index, is_real, 0), word)
        bits = (word >> (lane * BITS % 64).to(tl.uint64)).to(tl.uint16 if BITS == 16 else tl.uint32)
        inputs = bits.to(x.dtype.element_ty, bitcast=True)
    else:
        inputs = tl.load(x + first + lane, is_real, 0)
    return inputs.to(tl.float32)


@triton.jit
def _expert_weights(addresses, expert, PROJECTION: tl.constexpr):
    """Return where an expert's `up` and `gate` are, and whether they are anywhere."""
    row = addresses + expert * PROJECTION.addresses_per_expert
    up = tl.load(row + PROJECTION.up_column)
    gate = tl.load(row + PROJECTION.gate_column)
    up_data = tl.multiple_of(up.to(tl.pointer_type(tl.uint8)), 16)
    gate_data = tl.multiple_of(gate.to(tl.pointer_type(tl.uint8)), 16)
    return up_data, gate_data, up != 0


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_UNALIGNED)
def matvec(
    x,
    up_data,
    gate_data,
    up_codebook,
    gate_codebook,
    up_bias,
    gate_bias,
    out,
    addresses,
    choices,
    x_stride,
    out_stride,
    num_rows,
    num_outputs,
    PROJECTION: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    ADD: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
):
    """Compute some outputs of one row. The rows of a tile are neighbouring programs.

    The outputs of an expert that is not in VRAM are zero.
    """
    row = tl.program_id(0) % num_rows
    outputs = tl.program_id(0) // num_rows * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    weight_rows = tl.minimum(outputs, num_outputs - 1) if IS_RAGGED else outputs
    expert = 0
    is_present = True
    if addresses is not None:
        expert = tl.load(choices + row)
        up_data, gate_data, is_present = _expert_weights(addresses, expert, PROJECTION)

    result = tl.zeros((TILE_OUTPUTS,), tl.float32)
    if is_present:
        x_row = x + row // CHOICES_PER_ROW * x_stride
        up_sums = tl.zeros((TILE_OUTPUTS, TILE_GROUPS), tl.float32)
        gate_sums = tl.zeros((TILE_OUTPUTS, TILE_GROUPS), tl.float32)
        for first_group in range(0, PROJECTION.up.num_inputs // 16, TILE_GROUPS):
            groups = first_group + tl.arange(0, TILE_GROUPS)
            x_tile = _load_inputs(x_row, groups, PROJECTION.up)
            up = load_tile(up_data, up_codebook, weight_rows, groups, PROJECTION.up)
            up_sums += tl.sum(x_tile * up, 2)
            if PROJECTION.gate is not None:
                gate = load_tile(gate_data, gate_codebook, weight_rows, groups, PROJECTION.gate)
                gate_sums += tl.sum(x_tile * gate, 2)
        up_total = tl.sum(up_sums, 1)
        gate_total = tl.sum(gate_sums, 1)
        result = _finish(up_total, gate_total, up_bias, gate_bias, expert, weight_rows, PROJECTION)

    targets = out + row * out_stride + outputs
    if ADD:
        result += tl.load(targets, outputs < num_outputs).to(tl.float32)
    tl.store(targets, result, outputs < num_outputs)


@triton.jit
def _add_products(sums, x_tile, data, codebook, weight_rows, groups, WEIGHT: tl.constexpr):
    weights = load_tile(data, codebook, weight_rows, groups, WEIGHT).to(x_tile.dtype)
    weights = tl.reshape(weights, (weight_rows.shape[0], x_tile.shape[1]))
    return tl.dot(x_tile, tl.trans(weights), sums, input_precision="ieee")


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_UNALIGNED)
def matmul(
    x,
    up_data,
    gate_data,
    up_codebook,
    gate_codebook,
    up_bias,
    gate_bias,
    out,
    addresses,
    order,
    starts,
    x_stride,
    out_stride,
    num_rows,
    num_outputs,
    PROJECTION: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    ADD: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
):
    """Compute some outputs on a grid of (output tiles, row tiles), or (output tiles, experts).

    `order` lists the choices by expert, and `starts` says where in it each expert's begin. The
    outputs of an expert that is not in VRAM are left as they are.
    """
    outputs = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    weight_rows = tl.minimum(outputs, num_outputs - 1) if IS_RAGGED else outputs
    if addresses is None:
        expert = 0
        start = tl.program_id(1) * TILE_ROWS
        stop = tl.minimum(start + TILE_ROWS, num_rows)
    else:
        expert = tl.program_id(1)
        up_data, gate_data, is_present = _expert_weights(addresses, expert, PROJECTION)
        start = tl.load(starts + expert)
        stop = tl.where(is_present, tl.load(starts + expert + 1), start)

    for first_row in range(start, stop, TILE_ROWS):
        rows = first_row + tl.arange(0, TILE_ROWS)
        is_real_row = rows < stop
        rows = rows.to(tl.int64) if order is None else tl.load(order + rows, is_real_row, 0)
        x_rows = x + rows[:, None] // CHOICES_PER_ROW * x_stride
        up = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
        gate = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
        for first_group in range(0, PROJECTION.up.num_inputs // 16, TILE_GROUPS):
            groups = first_group + tl.arange(0, TILE_GROUPS)
            inputs = 16 * first_group + tl.arange(0, 16 * TILE_GROUPS)[None, :]
            is_real_input = is_real_row[:, None] & (inputs < PROJECTION.up.num_inputs)
            x_tile = tl.load(x_rows + inputs, is_real_input, 0)
            up = _add_products(up, x_tile, up_data, up_codebook, weight_rows, groups, PROJECTION.up)
            if PROJECTION.gate is not None:
                gate = _add_products(
                    gate, x_tile, gate_data, gate_codebook, weight_rows, groups, PROJECTION.gate
                )
        result = _finish(up, gate, up_bias, gate_bias, expert, weight_rows[None, :], PROJECTION)

        targets = out + rows[:, None] * out_stride + outputs[None, :]
        is_real = is_real_row[:, None] & (outputs[None, :] < num_outputs)
        if ADD:
            result += tl.load(targets, is_real).to(tl.float32)
        tl.store(targets, result, is_real)
