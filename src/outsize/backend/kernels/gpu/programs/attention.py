"""Paged attention.

A row is one head of one token. The heads that share keys are neighbouring rows, so they share each
read of those keys. ../attention_table.py describes the layout of `table`.
"""

import triton
import triton.language as tl

# These change from call to call, and Triton would compile again whenever one of them is 1 or a
# multiple of 16.
_TABLE_SIZES = ["num_tokens", "num_spans", "pages_offset", "page_shift"]


@triton.jit
def _load_slots(pages, page_stride, positions, mask, page_shift):
    """Return the slots of the keys at `positions` of a sequence, from its page table."""
    page = tl.load(pages + (positions >> page_shift) * page_stride, mask, 0).to(tl.int64)
    return (page << page_shift) + (positions & ((1 << page_shift) - 1))


@triton.jit
def _load_vectors(starts, is_wanted, DIM: tl.constexpr, PADDED_DIM: tl.constexpr):
    """Load [len(starts), PADDED_DIM], with zeros past `DIM` and in the rows that are not wanted."""
    dims = tl.arange(0, PADDED_DIM)[None, :]
    mask = is_wanted[:, None]
    if DIM != PADDED_DIM:
        mask = mask & (dims < DIM)
    return tl.load(starts[:, None] + dims, mask, 0.0)


@triton.jit
def _products(q, k, sums=None):
    # Without "ieee", float32 would be rounded to tf32.
    return tl.dot(q, tl.trans(k), sums, input_precision="ieee")


@triton.jit
def _masked_scores(
    products,
    positions,
    first_keys,
    last_keys,
    slope,
    scale,
    softcap,
    HAS_SOFTCAP: tl.constexpr,
    HAS_ALIBI: tl.constexpr,
):
    """Return the scores as [rows, keys], with -inf where a row does not see a key."""
    scores = products * scale
    if HAS_SOFTCAP:
        # Both of these are tanh(x). Near zero the formula loses digits, and the series does not.
        x = scores / softcap
        square = x * x
        series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
        formula = 1 - 2 / (tl.exp(tl.minimum(2 * x, 60.0)) + 1)
        scores = softcap * tl.where(square < 0.04, series, formula)
    if HAS_ALIBI:
        distances = last_keys[:, None] - positions[None, :]
        scores -= slope[:, None] * distances.to(tl.float32)
    is_in_window = positions[None, :] >= first_keys[:, None]
    is_in_past = positions[None, :] <= last_keys[:, None]
    return tl.where(is_in_window & is_in_past, scores, -float("inf"))


@triton.jit(do_not_specialize=_TABLE_SIZES, do_not_specialize_on_alignment=["log_sums", "slopes"])
def attend(
    queries,
    keys,
    values,
    out,
    log_sums,
    slopes,
    table,
    scale,
    softcap,
    query_head_stride,
    query_token_stride,
    key_head_stride,
    key_slot_stride,
    value_head_stride,
    value_slot_stride,
    num_tokens,
    num_spans,
    pages_offset,
    page_shift,
    GROUP_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    TAIL_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    HAS_SOFTCAP: tl.constexpr,
    HAS_ALIBI: tl.constexpr,
    MIN_SPLIT_KEYS: tl.constexpr,
):
    """Attend for one tile of rows, on a grid of (tiles, kv_heads, splits).

    Each split takes a share of the keys, and has its own part of `out` and of `log_sums`. A key has
    `KEY_DIM + TAIL_DIM` values, so that latent attention's 512 + 64 need no padding.
    """
    kv_head = tl.program_id(1).to(tl.int64)
    split = tl.program_id(2)
    spans = table + 2 * num_tokens
    tile = spans + 3 * (num_spans + 1) + 2 * tl.program_id(0)
    span = tl.load(tile)
    rows = tl.load(tile + 1) + tl.arange(0, TILE_ROWS)
    tokens = (rows // GROUP_SIZE).to(tl.int64)
    heads = kv_head * GROUP_SIZE + rows % GROUP_SIZE
    is_real_row = tokens < tl.load(spans + 3 * (span + 1))
    # The rows that only pad the tile see no keys.
    first_keys = tl.load(table + tokens, is_real_row, 1 << 30)
    last_keys = tl.load(table + num_tokens + tokens, is_real_row, -1)

    start = tl.min(first_keys)
    stop = tl.max(last_keys) + 1
    keys_per_split = tl.cdiv(tl.cdiv(stop - start, TILE_KEYS), tl.num_programs(2)) * TILE_KEYS
    keys_per_split = tl.maximum(keys_per_split, MIN_SPLIT_KEYS)
    start += split * keys_per_split
    stop = tl.minimum(stop, start + keys_per_split)

    query_starts = queries + heads * query_head_stride + tokens * query_token_stride
    q = _load_vectors(query_starts, is_real_row, KEY_DIM, PADDED_KEY_DIM)
    if TAIL_DIM:
        q_tail = _load_vectors(query_starts + KEY_DIM, is_real_row, TAIL_DIM, TAIL_DIM)
    slope = tl.load(slopes + heads) if HAS_ALIBI else 0.0
    pages = table + pages_offset + span
    keys += kv_head * key_head_stride
    values += kv_head * value_head_stride
    max_score = tl.full((TILE_ROWS,), -1e30, tl.float32)
    weight_sum = tl.zeros((TILE_ROWS,), tl.float32)
    value_sum = tl.zeros((TILE_ROWS, PADDED_VALUE_DIM), tl.float32)
    for first_position in range(start, stop, TILE_KEYS):
        positions = first_position + tl.arange(0, TILE_KEYS)
        is_real_key = positions < stop  # Other slots may hold anything, NaN included.
        slots = _load_slots(pages, num_spans, positions, is_real_key, page_shift)
        key_starts = keys + slots * key_slot_stride
        products = _products(q, _load_vectors(key_starts, is_real_key, KEY_DIM, PADDED_KEY_DIM))
        if TAIL_DIM:
            k_tail = _load_vectors(key_starts + KEY_DIM, is_real_key, TAIL_DIM, TAIL_DIM)
            products = _products(q_tail, k_tail, products)
        scores = _masked_scores(
            products,
            positions,
            first_keys,
            last_keys,
            slope,
            scale,
            softcap,
            HAS_SOFTCAP,
            HAS_ALIBI,
        )
        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp(scores - new_max_score[:, None])
        rescale = tl.exp(max_score - new_max_score)
        value_starts = values + slots * value_slot_stride
        v = _load_vectors(value_starts, is_real_key, VALUE_DIM, PADDED_VALUE_DIM)
        value_sum = tl.dot(
            weights.to(v.dtype), v, value_sum * rescale[:, None], input_precision="ieee"
        )
        max_score = new_max_score
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)

    # A split may hold none of a row's keys.
    weight_sum = tl.where(weight_sum == 0, 1.0, weight_sum)
    num_heads = GROUP_SIZE * tl.num_programs(1)
    out_rows = (split * num_tokens + tokens) * num_heads + heads
    dims = tl.arange(0, PADDED_VALUE_DIM)[None, :]
    tl.store(
        out + out_rows[:, None] * VALUE_DIM + dims,
        value_sum / weight_sum[:, None],
        is_real_row[:, None] & (dims < VALUE_DIM),
    )
    tl.store(log_sums + out_rows, max_score + tl.log(weight_sum), is_real_row)


@triton.jit(
    do_not_specialize=["num_rows", "num_splits"], do_not_specialize_on_alignment=["log_sums"]
)
def merge_splits(
    split_out,
    split_log_sums,
    out,
    log_sums,
    num_rows,
    num_splits,
    VALUE_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    TILE_DIMS: tl.constexpr,
):
    """Weigh each split's output by its share of the softmax, on a grid of (rows, dim tiles)."""
    row = tl.program_id(0)
    dims = tl.program_id(1) * TILE_DIMS + tl.arange(0, TILE_DIMS)
    splits = tl.arange(0, MAX_SPLITS)
    split_rows = splits * num_rows + row
    own_log_sums = tl.load(split_log_sums + split_rows, splits < num_splits, -float("inf"))
    largest = tl.max(own_log_sums)
    weights = tl.exp(own_log_sums - largest)
    is_real = (splits < num_splits)[:, None] & (dims < VALUE_DIM)[None, :]
    values = tl.load(split_out + split_rows[:, None] * VALUE_DIM + dims[None, :], is_real, 0.0)
    total = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + row * VALUE_DIM + dims, total, dims < VALUE_DIM)
    tl.store(log_sums + row, largest + tl.log(tl.sum(weights)), tl.program_id(1) == 0)


@triton.jit(
    do_not_specialize=[*_TABLE_SIZES, "total_head_stride", "total_pages_per_span"],
    do_not_specialize_on_alignment=["log_sums", "slopes", "totals"],
)
def add_key_weights(
    queries,
    keys,
    log_sums,
    totals,
    total_pages,
    slopes,
    table,
    scale,
    softcap,
    query_head_stride,
    query_token_stride,
    key_head_stride,
    key_slot_stride,
    total_head_stride,
    total_pages_per_span,
    num_tokens,
    num_spans,
    pages_offset,
    page_shift,
    GROUP_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    HAS_SOFTCAP: tl.constexpr,
    HAS_ALIBI: tl.constexpr,
):
    """Add the attention weights that some keys receive, on a grid of (key tiles, kv_heads, spans).

    One program owns each of the `totals`, so a run repeats to the bit.
    """
    kv_head = tl.program_id(1).to(tl.int64)
    span = tl.program_id(2)
    span_entry = table + 2 * num_tokens + 3 * span
    first_position = tl.load(span_entry + 1) + tl.program_id(0) * TILE_KEYS
    span_last_key = tl.load(span_entry + 2)
    if first_position <= span_last_key:
        positions = first_position + tl.arange(0, TILE_KEYS)
        is_real_key = positions <= span_last_key
        pages = table + pages_offset + span
        slots = _load_slots(pages, num_spans, positions, is_real_key, page_shift)
        key_starts = keys + kv_head * key_head_stride + slots * key_slot_stride
        k = _load_vectors(key_starts, is_real_key, KEY_DIM, PADDED_KEY_DIM)

        received = tl.zeros((TILE_KEYS,), tl.float32)
        stop_row = tl.load(span_entry + 3) * GROUP_SIZE
        start_row = tl.load(span_entry) * GROUP_SIZE
        for first_row in range(start_row, stop_row, TILE_ROWS):
            rows = first_row + tl.arange(0, TILE_ROWS)
            tokens = (rows // GROUP_SIZE).to(tl.int64)
            heads = kv_head * GROUP_SIZE + rows % GROUP_SIZE
            is_real_row = rows < stop_row
            first_keys = tl.load(table + tokens, is_real_row, 1 << 30)
            last_keys = tl.load(table + num_tokens + tokens, is_real_row, -1)
            query_starts = queries + heads * query_head_stride + tokens * query_token_stride
            q = _load_vectors(query_starts, is_real_row, KEY_DIM, PADDED_KEY_DIM)
            slope = tl.load(slopes + heads) if HAS_ALIBI else 0.0
            scores = _masked_scores(
                _products(q, k),
                positions,
                first_keys,
                last_keys,
                slope,
                scale,
                softcap,
                HAS_SOFTCAP,
                HAS_ALIBI,
            )
            num_heads = GROUP_SIZE * tl.num_programs(1)
            row_log_sums = tl.load(log_sums + tokens * num_heads + heads, is_real_row, 0.0)
            received += tl.sum(tl.exp(scores - row_log_sums[:, None]), 0)

        targets = totals + kv_head * total_head_stride
        span_total_pages = total_pages + span * total_pages_per_span
        targets += _load_slots(span_total_pages, 1, positions, is_real_key, page_shift)
        tl.store(targets, tl.load(targets, is_real_key) + received, is_real_key)
