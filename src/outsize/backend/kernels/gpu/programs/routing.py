"""The ends of a mixture of experts: choosing the experts, and adding up their outputs."""

import triton
import triton.language as tl

_RULED_OUT = tl.constexpr(-3e38)  # It is above the -inf of experts that are taken, or padding.


@triton.jit
def _first_largest(values, index):
    """Return the largest of `values`, and the lowest index that has it."""
    largest = tl.max(values)
    return largest, tl.min(tl.where(values == largest, index, values.shape[0]))


@triton.jit
def _keep_best_groups(ranks, experts, ROUTER: tl.constexpr):
    """Rule out all but the best groups. A group counts as much as its two best experts."""
    groups = experts // (ROUTER.experts // ROUTER.groups)
    group_ranks = tl.full(ranks.shape, -float("inf"), tl.float32)  # Each expert has its group's.
    for group in range(ROUTER.groups):
        members = tl.where(groups == group, ranks, -float("inf"))
        best, best_expert = _first_largest(members, experts)
        second = tl.max(tl.where(experts == best_expert, -float("inf"), members))
        group_ranks = tl.where(groups == group, best + second, group_ranks)
    kept = tl.where(experts < ROUTER.experts, _RULED_OUT, -float("inf"))
    for _ in range(ROUTER.top_groups):
        _, leader = _first_largest(group_ranks, experts)
        is_member = groups == leader // (ROUTER.experts // ROUTER.groups)
        kept = tl.where(is_member, ranks, kept)
        group_ranks = tl.where(is_member, -float("inf"), group_ranks)
    return kept


@triton.jit
def route(
    logits,
    bias,
    choices,
    weights,
    ROUTER: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
):
    """Choose one token's experts, as `RouterArgs` in native_experts.py describes.

    Even NaN logits give experts that exist, since the choices become addresses.
    """
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, PADDED_EXPERTS)
    is_real = experts < ROUTER.experts
    ranks = tl.load(logits + token * ROUTER.experts + experts, is_real, -float("inf"))
    ranks = ranks.to(tl.float32)
    if ROUTER.uses_sigmoid:
        scores = tl.sigmoid(ranks)
        ranks = scores
    else:
        scores = tl.exp(ranks - tl.max(ranks))
        scores /= tl.sum(scores)
    if bias is not None:
        ranks = scores + tl.load(bias + experts, is_real, 0)
    ranks = tl.where(is_real, tl.where(ranks > _RULED_OUT, ranks, _RULED_OUT), -float("inf"))
    if ROUTER.top_groups < ROUTER.groups:
        ranks = _keep_best_groups(ranks, experts, ROUTER)

    places = tl.arange(0, PADDED_TOP_K)
    chosen = tl.zeros((PADDED_TOP_K,), tl.int32)
    chosen_scores = tl.zeros((PADDED_TOP_K,), tl.float32)
    for place in range(ROUTER.top_k):
        _, expert = _first_largest(ranks, experts)
        score = tl.sum(tl.where(experts == expert, scores, 0.0))
        chosen = tl.where(places == place, expert, chosen)
        chosen_scores = tl.where(places == place, score, chosen_scores)
        ranks = tl.where(experts == expert, -float("inf"), ranks)
    if ROUTER.normalizes:
        chosen_scores /= tl.sum(chosen_scores) + 1e-20
    targets = token * ROUTER.top_k + places
    tl.store(choices + targets, chosen, places < ROUTER.top_k)
    tl.store(weights + targets, chosen_scores * ROUTER.scale, places < ROUTER.top_k)


@triton.jit
def sum_choices(
    outputs, weights, out, TOP_K: tl.constexpr, HIDDEN: tl.constexpr, TILE: tl.constexpr
):
    """Add up a token's weighted rows of `outputs`, on a grid of (tokens, tiles)."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    for place in tl.static_range(TOP_K):
        choice = token * TOP_K + place
        row = tl.load(outputs + choice * HIDDEN + columns, columns < HIDDEN, 0)
        total += row.to(tl.float32) * tl.load(weights + choice).to(tl.float32)
    tl.store(out + token * HIDDEN + columns, total, columns < HIDDEN)
