"""The layers that carry a state, as ../../recurrent.py defines them.

A program owns some channels of the state, and takes them through all the segments in order.
`table` holds the number of segments, and then each one's start, stop, source and target.
"""

import triton
import triton.language as tl


@triton.jit
def _segment(table, index):
    entry = table + 1 + 4 * index
    source = tl.load(entry + 2).to(tl.int64)
    target = tl.load(entry + 3).to(tl.int64)
    return tl.load(entry), tl.load(entry + 1), source, target


@triton.jit
def _conv_inputs(x, x_stride, window, source, start, tokens, is_real, WIDTH, CHANNELS):
    """Load the inputs of `tokens`. Those before the segment's start come from its state."""
    is_new = tokens >= start
    new = tl.load(x + tokens.to(tl.int64) * x_stride, is_real & is_new, 0)
    earlier = window + (tokens - start + WIDTH - 1) * CHANNELS
    return tl.where(is_new, new, tl.load(earlier, is_real & ~is_new & (source >= 0), 0))


@triton.jit(do_not_specialize_on_alignment=["table"])
def causal_conv(
    x,
    weight,
    bias,
    states,
    out,
    table,
    x_stride,
    slot_stride,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
):
    """Convolve some channels over time. A tile must have room for the tokens of a state."""
    channels = tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    rows = tl.arange(0, TILE_TOKENS)[:, None]
    is_channel = channels < CHANNELS
    x += channels
    for index in range(tl.load(table)):
        start, stop, source, target = _segment(table, index)
        window = states + source * slot_stride + channels
        for first in range(start, stop, TILE_TOKENS):
            tokens = first + rows
            is_real = is_channel & (tokens < stop)
            total = tl.zeros((TILE_TOKENS, TILE_CHANNELS), tl.float32)
            for tap in tl.static_range(WIDTH):
                earlier = tokens + tap - (WIDTH - 1)
                inputs = _conv_inputs(
                    x, x_stride, window, source, start, earlier, is_real, WIDTH, CHANNELS
                )
                taps = tl.load(weight + channels * WIDTH + tap, is_channel, 0)
                total += inputs.to(tl.float32) * taps.to(tl.float32)
            if bias is not None:
                total += tl.load(bias + channels, is_channel, 0).to(tl.float32)
            if SILU:
                total *= tl.sigmoid(total)
            tl.store(out + tokens.to(tl.int64) * CHANNELS + channels, total, is_real)

        is_kept = is_channel & (rows < WIDTH - 1)
        latest = stop - (WIDTH - 1) + rows
        kept = _conv_inputs(x, x_stride, window, source, start, latest, is_kept, WIDTH, CHANNELS)
        tl.debug_barrier()  # The target may be the source, and the next segment's too.
        tl.store(states + target * slot_stride + rows * CHANNELS + channels, kept, is_kept)
        tl.debug_barrier()


@triton.jit
def _load_head(vectors, strides, token, head, dims, is_real):
    at = vectors + token * strides[0] + head * strides[1] + dims * strides[2]
    return tl.load(at, is_real, 0).to(tl.float32)


@triton.jit
def _unit_length(vector, NORM_EPSILON: tl.constexpr):
    return vector / tl.sqrt(tl.sum(vector * vector) + NORM_EPSILON)


@triton.jit(do_not_specialize_on_alignment=["table"])
def linear_attention(
    queries,
    keys,
    values,
    log_decay,
    beta,
    states,
    out,
    table,
    query_strides,
    key_strides,
    value_strides,
    decay_strides,
    beta_strides,
    slot_stride,
    scale,
    GROUP_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILE_VALUES: tl.constexpr,
    IS_DELTA_RULE: tl.constexpr,
    NORM_EPSILON: tl.constexpr,
):
    """Take some columns of a head's state through the tokens, on a grid of (heads, value tiles).

    Queries and keys are given length 1 if there is a `NORM_EPSILON`.
    """
    head = tl.program_id(0)
    key_dims = tl.arange(0, PADDED_KEY_DIM)
    value_dims = tl.program_id(1) * TILE_VALUES + tl.arange(0, TILE_VALUES)
    is_key = key_dims < KEY_DIM
    is_value = value_dims < VALUE_DIM
    is_state = is_key[:, None] & is_value[None, :]
    states += (head * KEY_DIM + key_dims[:, None]) * VALUE_DIM + value_dims[None, :]
    for index in range(tl.load(table)):
        start, stop, source, target = _segment(table, index)
        state = tl.load(states + source * slot_stride, is_state & (source >= 0), 0.0)
        for token in range(start, stop):
            query = _load_head(queries, query_strides, token, head // GROUP_SIZE, key_dims, is_key)
            key = _load_head(keys, key_strides, token, head // GROUP_SIZE, key_dims, is_key)
            value = _load_head(values, value_strides, token, head, value_dims, is_value)
            decay = tl.exp(_load_head(log_decay, decay_strides, token, head, key_dims, is_key))
            step = tl.load(beta + token * beta_strides[0] + head * beta_strides[1]).to(tl.float32)
            if NORM_EPSILON is not None:
                query = _unit_length(query, NORM_EPSILON)
                key = _unit_length(key, NORM_EPSILON)
            state *= decay[:, None]
            if IS_DELTA_RULE:
                value -= tl.sum(state * key[:, None], 0)
            state += key[:, None] * (step * value)[None, :]
            output = scale * tl.sum(state * query[:, None], 0)
            row = token * tl.num_programs(0) + head
            tl.store(out + row * VALUE_DIM + value_dims, output, is_value)
        tl.store(states + target * slot_stride, state, is_state)
        tl.debug_barrier()  # The next segment may read it.


@triton.jit(do_not_specialize_on_alignment=["table"])
def selective_scan(
    x,
    step,
    a,
    b,
    c,
    states,
    out,
    table,
    slot_stride,
    CHANNELS: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    PADDED_STATE_SIZE: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
):
    """Take some channels of Mamba's state through the tokens."""
    channels = tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    rows = tl.arange(0, PADDED_STATE_SIZE)
    is_channel = channels < CHANNELS
    is_row = rows < STATE_SIZE
    is_state = is_row[:, None] & is_channel[None, :]
    cells = rows[:, None] * CHANNELS + channels[None, :]
    rates = tl.load(a + cells, is_state, 0.0)
    for index in range(tl.load(table)):
        start, stop, source, target = _segment(table, index)
        state = tl.load(states + source * slot_stride + cells, is_state & (source >= 0), 0.0)
        for token in range(start, stop):
            steps = tl.load(step + token * CHANNELS + channels, is_channel, 0.0)
            inputs = steps * tl.load(x + token * CHANNELS + channels, is_channel, 0.0)
            writes = tl.load(b + token * STATE_SIZE + rows, is_row, 0.0)
            reads = tl.load(c + token * STATE_SIZE + rows, is_row, 0.0)
            state = state * tl.exp(steps[None, :] * rates) + writes[:, None] * inputs[None, :]
            output = tl.sum(state * reads[:, None], 0)
            tl.store(out + token * CHANNELS + channels, output, is_channel)
        tl.store(states + target * slot_stride + cells, state, is_state)
        tl.debug_barrier()  # The next segment may read it.
