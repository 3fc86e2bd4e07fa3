"""The small operations between the matmuls. Each is one launch in place of several of torch's."""

import triton
import triton.language as tl


@triton.jit
def touch(flag):
    """Write one number. Launching this starts Triton's runtime."""
    tl.store(flag, 1)


@triton.jit
def _load_float(at, mask):
    return tl.load(at, mask, 0).to(tl.float32)


@triton.jit(do_not_specialize=["num_heads"])
def rms_norm(
    x,
    weight,
    gate,
    out,
    token_stride,
    head_stride,
    num_heads,
    epsilon,
    shift,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
):
    """Normalize one row of an `x` of [tokens, heads, width]. `gate` and `out` are contiguous."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED_WIDTH)
    is_real = columns < WIDTH
    x += row // num_heads * token_stride + row % num_heads * head_stride
    values = _load_float(x + columns, is_real)
    values *= 1 / tl.sqrt(tl.sum(values * values) / WIDTH + epsilon)
    values *= _load_float(weight + columns, is_real) + shift
    if gate is not None:
        gates = _load_float(gate + row * WIDTH + columns, is_real)
        values *= gates * tl.sigmoid(gates)
    tl.store(out + row * WIDTH + columns, values, is_real)


@triton.jit(do_not_specialize=["size"])
def silu_gate(gate, up, out, size, TILE: tl.constexpr):
    """Compute `silu(gate) * up`."""
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    gates = _load_float(gate + index, index < size)
    values = gates * tl.sigmoid(gates) * _load_float(up + index, index < size)
    tl.store(out + index, values, index < size)


@triton.jit
def _rotate_head(x, cos, sin, out, ROTATION: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr):
    pairs = tl.arange(0, TILE)
    is_pair = pairs < ROTATION.pairs
    if ROTATION.reads_neighbours:
        first = _load_float(x + 2 * pairs, is_pair)
        second = _load_float(x + 2 * pairs + 1, is_pair)
    else:
        first = _load_float(x + pairs, is_pair)
        second = _load_float(x + ROTATION.pairs + pairs, is_pair)
    new_first = first * _load_float(cos + pairs, is_pair)
    new_first -= second * _load_float(sin + pairs, is_pair)
    new_second = second * _load_float(cos + ROTATION.second_angle + pairs, is_pair)
    new_second += first * _load_float(sin + ROTATION.second_angle + pairs, is_pair)
    if ROTATION.writes_neighbours:
        tl.store(out + 2 * pairs, new_first, is_pair)
        tl.store(out + 2 * pairs + 1, new_second, is_pair)
    else:
        tl.store(out + pairs, new_first, is_pair)
        tl.store(out + ROTATION.pairs + pairs, new_second, is_pair)
    if 2 * ROTATION.pairs < DIM:
        rest = 2 * ROTATION.pairs + tl.arange(0, TILE)
        tl.store(out + rest, tl.load(x + rest, rest < DIM), rest < DIM)


@triton.jit
def rotate(
    queries,
    keys,
    cos,
    sin,
    out_queries,
    out_keys,
    query_head_stride,
    query_token_stride,
    key_head_stride,
    key_token_stride,
    ROTATION: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
):
    """Apply RoPE on a grid of (tokens, query heads + key heads), into [tokens, heads, dim]."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    cos += token * ROTATION.angle_stride
    sin += token * ROTATION.angle_stride
    if head < QUERY_HEADS:
        x = queries + token * query_token_stride + head * query_head_stride
        out = out_queries + (token * QUERY_HEADS + head) * DIM
        _rotate_head(x, cos, sin, out, ROTATION, DIM, TILE)
    else:
        x = keys + token * key_token_stride + (head - QUERY_HEADS) * key_head_stride
        out = out_keys + (token * KEY_HEADS + head - QUERY_HEADS) * DIM
        _rotate_head(x, cos, sin, out, ROTATION, DIM, TILE)


@triton.jit
def _copy_vector(source, source_strides, target, target_strides, slot, DIM, TILE: tl.constexpr):
    head = tl.program_id(1).to(tl.int64)
    dims = tl.arange(0, TILE)
    source += head * source_strides[0] + tl.program_id(0).to(tl.int64) * source_strides[1]
    target += head * target_strides[0] + slot * target_strides[1]
    tl.store(target + dims, tl.load(source + dims, dims < DIM), dims < DIM)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def store_kv(
    keys,
    values,
    cached_keys,
    cached_values,
    slots,
    key_strides,
    value_strides,
    cached_key_strides,
    cached_value_strides,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILE: tl.constexpr,
):
    """Write a key and a value to their slot, on a grid of (tokens, heads)."""
    slot = tl.load(slots + tl.program_id(0)).to(tl.int64)
    _copy_vector(keys, key_strides, cached_keys, cached_key_strides, slot, KEY_DIM, TILE)
    _copy_vector(values, value_strides, cached_values, cached_value_strides, slot, VALUE_DIM, TILE)


@triton.jit
def best_token(logits, out, row_stride, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    """Find a row's first largest logit, or -1 if that is not finite or any is NaN."""
    logits += tl.program_id(0).to(tl.int64) * row_stride
    best = tl.full((TILE,), -float("inf"), tl.float32)
    best_ids = tl.zeros((TILE,), tl.int32)
    for first in range(0, VOCABULARY, TILE):
        ids = first + tl.arange(0, TILE)
        values = tl.load(logits + ids, ids < VOCABULARY, -float("inf")).to(tl.float32)
        values = tl.where(values != values, float("inf"), values)
        best_ids = tl.where(values > best, ids, best_ids)
        best = tl.maximum(best, values)
    largest = tl.max(best)
    token = tl.min(tl.where(best == largest, best_ids, VOCABULARY))
    tl.store(out + tl.program_id(0), tl.where(tl.abs(largest) < float("inf"), token, -1))


@triton.jit
def matvec_heads(
    x,
    weights,
    out,
    x_strides,
    weight_strides,
    out_strides,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
):
    """Multiply a head by its own matrix, on a grid of (tokens, heads, output tiles)."""
    token = tl.program_id(0)
    head = tl.program_id(1)
    inputs = tl.arange(0, TILE_INPUTS)[None, :]
    outputs = tl.program_id(2) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    values = _load_float(x + token * x_strides[0] + head * x_strides[1] + inputs, inputs < INPUTS)
    cells = outputs[:, None] * weight_strides[1] + inputs * weight_strides[2]
    is_real = (outputs[:, None] < OUTPUTS) & (inputs < INPUTS)
    sums = tl.sum(values * _load_float(weights + head * weight_strides[0] + cells, is_real), 1)
    out += token * out_strides[0] + head * out_strides[1]
    tl.store(out + outputs, sums, outputs < OUTPUTS)
