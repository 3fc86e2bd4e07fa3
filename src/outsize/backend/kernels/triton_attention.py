"""Paged attention in Triton. Only kernels/gpu.py imports it, since Triton may be missing.

A row is one head of one token. The heads that share keys are neighbouring rows, so they share each read of them.
`table` is int32, and holds one after another: each token's first key and its last key, each span's first token,
first key and last key, each tile's span and first row, and the page table.
"""

# Triton reads a kernel's annotations, and its values are no Python types.
# mypy: ignore-errors

import triton
import triton.language as tl

# These change from call to call, and Triton would compile again for each that is 1 or a multiple of 16.
_COUNTS = ["num_tokens", "num_spans", "pages_at", "num_pages", "page_shift"]


@triton.jit
def touch(flag):
    tl.store(flag, 1)


@triton.jit
def _slots(pages, numbers, wanted, page_shift):
    page = tl.load(pages + (numbers >> page_shift), wanted, 0).to(tl.int64)
    return (page << page_shift) + (numbers & ((1 << page_shift) - 1))


@triton.jit
def _vectors(starts, wanted, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """[len(starts), WIDTH], with zeros past `DIM` and where not `wanted`."""
    dims = tl.arange(0, WIDTH)[None, :]
    mask = wanted[:, None]
    if DIM != WIDTH:
        mask = mask & (dims < DIM)
    return tl.load(starts[:, None] + dims, mask, 0.0)


@triton.jit
def _scores(
    q, k, numbers, first, last, slope, scale, softcap, CAPPED: tl.constexpr, ALIBI: tl.constexpr
):
    scores = (
        tl.dot(q, tl.trans(k), input_precision="ieee") * scale
    )  # float32 would otherwise be rounded to tf32
    if CAPPED:
        x = scores / softcap
        square = x * x  # near zero the formula loses digits, and the series does not
        series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
        scores = softcap * tl.where(
            square < 0.04, series, 1 - 2 / (tl.exp(tl.minimum(2 * x, 60.0)) + 1)
        )
    if ALIBI:
        scores -= slope[:, None] * (last[:, None] - numbers[None, :]).to(tl.float32)
    return tl.where(
        (numbers[None, :] >= first[:, None]) & (numbers[None, :] <= last[:, None]),
        scores,
        -float("inf"),
    )


@triton.jit(do_not_specialize=_COUNTS, do_not_specialize_on_alignment=["log_sums", "slopes"])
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
    pages_at,
    num_pages,
    page_shift,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CAPPED: tl.constexpr,
    ALIBI: tl.constexpr,
):
    """The grid is (tiles, kv_heads, parts). Each part takes a share of the keys, and has its own `out` and sums."""
    kv_head, part = tl.program_id(1).to(tl.int64), tl.program_id(2)
    spans = table + 2 * num_tokens
    tile = spans + 3 * (num_spans + 1) + 2 * tl.program_id(0)
    span = tl.load(tile)
    rows = tl.load(tile + 1) + tl.arange(0, ROWS)
    tokens, heads = (rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    real = tokens < tl.load(spans + 3 * (span + 1))
    first, last = (
        tl.load(table + tokens, real, 1 << 30),
        tl.load(table + num_tokens + tokens, real, -1),
    )
    start, stop = tl.min(first), tl.max(last) + 1
    share = tl.cdiv(tl.cdiv(stop - start, KEYS), tl.num_programs(2)) * KEYS
    start += part * share
    stop = tl.minimum(stop, start + share)

    q = _vectors(
        queries + heads * query_head_stride + tokens * query_token_stride, real, KEY_DIM, KEY_WIDTH
    )
    slope = tl.load(slopes + heads) if ALIBI else 0.0
    pages = table + pages_at + span * num_pages
    keys += kv_head * key_head_stride
    values += kv_head * value_head_stride
    best, weight_sum = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, VALUE_WIDTH), tl.float32)
    for at in range(start, stop, KEYS):
        numbers = at + tl.arange(0, KEYS)
        wanted = numbers < stop  # other slots may hold anything, NaN included
        slots = _slots(pages, numbers, wanted, page_shift)
        k = _vectors(keys + slots * key_slot_stride, wanted, KEY_DIM, KEY_WIDTH)
        scores = _scores(q, k, numbers, first, last, slope, scale, softcap, CAPPED, ALIBI)
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, keep = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
        v = _vectors(values + slots * value_slot_stride, wanted, VALUE_DIM, VALUE_WIDTH)
        total = tl.dot(weights.to(v.dtype), v, total * keep[:, None], input_precision="ieee")
        best, weight_sum = new_best, weight_sum * keep + tl.sum(weights, 1)

    weight_sum = tl.where(weight_sum == 0, 1.0, weight_sum)  # a part may hold none of a row's keys
    places = (part * num_tokens + tokens) * (GROUP * tl.num_programs(1)) + heads
    dims = tl.arange(0, VALUE_WIDTH)[None, :]
    tl.store(
        out + places[:, None] * VALUE_DIM + dims,
        total / weight_sum[:, None],
        real[:, None] & (dims < VALUE_DIM),
    )
    tl.store(log_sums + places, best + tl.log(weight_sum), real)


@triton.jit(
    do_not_specialize=[*_COUNTS, "total_head_stride", "num_total_pages"],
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
    num_total_pages,
    num_tokens,
    num_spans,
    pages_at,
    num_pages,
    page_shift,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CAPPED: tl.constexpr,
    ALIBI: tl.constexpr,
):
    """The grid is (blocks of keys, kv_heads, spans). One program owns each total, so a run repeats to the bit."""
    kv_head, span = tl.program_id(1).to(tl.int64), tl.program_id(2)
    own = table + 2 * num_tokens + 3 * span
    start, last_key = tl.load(own + 1) + tl.program_id(0) * KEYS, tl.load(own + 2)
    if start <= last_key:
        numbers = start + tl.arange(0, KEYS)
        wanted = numbers <= last_key
        slots = _slots(table + pages_at + span * num_pages, numbers, wanted, page_shift)
        k = _vectors(
            keys + kv_head * key_head_stride + slots * key_slot_stride, wanted, KEY_DIM, KEY_WIDTH
        )
        received, stop = tl.zeros((KEYS,), tl.float32), tl.load(own + 3) * GROUP
        for at in range(tl.load(own) * GROUP, stop, ROWS):
            rows = at + tl.arange(0, ROWS)
            tokens, heads, real = (
                (rows // GROUP).to(tl.int64),
                kv_head * GROUP + rows % GROUP,
                rows < stop,
            )
            first, last = (
                tl.load(table + tokens, real, 1 << 30),
                tl.load(table + num_tokens + tokens, real, -1),
            )
            q = _vectors(
                queries + heads * query_head_stride + tokens * query_token_stride,
                real,
                KEY_DIM,
                KEY_WIDTH,
            )
            slope = tl.load(slopes + heads) if ALIBI else 0.0
            scores = _scores(q, k, numbers, first, last, slope, scale, softcap, CAPPED, ALIBI)
            sums = tl.load(log_sums + tokens * (GROUP * tl.num_programs(1)) + heads, real, 0.0)
            received += tl.sum(tl.exp(scores - sums[:, None]), 0)
        places = totals + kv_head * total_head_stride
        places += _slots(total_pages + span * num_total_pages, numbers, wanted, page_shift)
        tl.store(places, tl.load(places, wanted) + received, wanted)
