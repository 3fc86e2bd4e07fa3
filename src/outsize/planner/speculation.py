"""Plans speculative decoding: how many draft tokens a step may verify, and what that should gain.

Verifying a draft token takes memory for its logits. Draft tokens come from a draft model or, if
there is none, from n-grams of the text so far.
"""

from math import log2
from typing import NamedTuple

from outsize.planner.cost_model import CostModel
from outsize.planner.inputs import InferenceJob, ModelShapes
from outsize.planner.plan import VerifyCosts

# The most tokens that a forward step verifies, with a draft model and without one.
MAX_TOKENS = 64
MAX_UNDRAFTED_TOKENS = 16

# A model's own head drafts a chain of at most this many tokens. Each is taken to follow the one
# before with this chance, which is below the 85% that DeepSeek V3's report gives for the first.
MAX_MTP_TOKENS = 3
_MTP_ACCEPTANCE = 0.7

# The share of spare memory that speculation may take, with a draft model and without one.
_DRAFT_MODEL_MEMORY_SHARE = 1 / 4
NGRAM_MEMORY_SHARE = 1 / 32

# The step sizes that are priced. They thin out above 8, where the CPU's kernels work in tiles.
_VERIFY_TOKENS = (1, 2, 3, 4, 6, 8, 16, 32, 48, 64)

# With a draft model, even the smallest plan has room to verify this many tokens.
_MIN_DRAFT_MODEL_TOKENS = 8

# What each doubling of a step's size gains and costs, when the draft model is a small model of the
# same family. docs/speculative-decoding.md has the method.
_TREE_TOKENS_PER_DOUBLING = 0.7
_CHAIN_TOKENS_PER_DOUBLING = 0.4
_DRAFT_STEPS_PER_DOUBLING = 1.3


class ExpectedGain(NamedTuple):
    """What speculation is expected to do for a single sequence."""

    speedup: float
    tokens_per_step: float


NO_GAIN = ExpectedGain(speedup=1, tokens_per_step=1)


def min_verify_bytes(shapes: ModelShapes, job: InferenceJob) -> int:
    """Return the memory for draft tokens' logits that even the smallest plan must have."""
    if job.draft_seconds is None:
        return 0
    return max(0, _MIN_DRAFT_MODEL_TOKENS - job.batch) * shapes.sequence_bytes


def extra_verify_bytes(
    shapes: ModelShapes, job: InferenceJob, streamed_costs: CostModel, spare_bytes: int
) -> int:
    """Return how much of `spare_bytes` to spend on draft tokens, beyond `min_verify_bytes`.

    It is a share of what is spare, up to all that a step could use while it waits for its weights.
    `streamed_costs` times the job with all its weights on disk.
    """
    if not job.speculates:
        return 0
    if job.draft_seconds is None:
        max_tokens = MAX_UNDRAFTED_TOKENS
        share = NGRAM_MEMORY_SHARE
    else:
        seconds = {
            size: streamed_costs.verify_seconds(size, is_cached=False) for size in _VERIFY_TOKENS
        }
        rates = _token_rates(shapes, seconds, job.draft_seconds, uses_mtp=job.uses_mtp)
        max_tokens = max(rates, key=lambda size: rates[size])
        share = _DRAFT_MODEL_MEMORY_SHARE
    wanted_bytes = (max_tokens - job.batch) * shapes.sequence_bytes - min_verify_bytes(shapes, job)
    return max(0, min(wanted_bytes, int(spare_bytes * share)))


def price_verification(
    shapes: ModelShapes,
    job: InferenceJob,
    costs: CostModel,
    *,
    verify_bytes: int,
    chunk_tokens: int,
) -> VerifyCosts | None:
    """Time each size of step that `verify_bytes` has room for. Return None if it will not be used.

    That is when the job does not speculate, or there is no room for a single draft token.
    """
    max_draft_tokens = verify_bytes // max(1, shapes.sequence_bytes)
    max_tokens = min(job.batch + max_draft_tokens, chunk_tokens)
    sizes = [size for size in _VERIFY_TOKENS if size <= max_tokens]
    if not job.speculates or len(sizes) < 2:
        return None
    return VerifyCosts(
        cold={size: costs.verify_seconds(size, is_cached=False) for size in sizes},
        warm={size: costs.verify_seconds(size, is_cached=True) for size in sizes},
        draft_seconds=job.draft_seconds,
        uses_mtp=job.uses_mtp,
    )


def expected_gain(
    shapes: ModelShapes, verify_costs: VerifyCosts | None, *, is_cached: bool
) -> ExpectedGain:
    """Return what a draft model should gain at the best step size. N-grams are not counted on."""
    if verify_costs is None or verify_costs.draft_seconds is None:
        return NO_GAIN
    seconds = verify_costs.warm if is_cached else verify_costs.cold
    uses_mtp = verify_costs.uses_mtp
    rates = _token_rates(shapes, seconds, verify_costs.draft_seconds, uses_mtp=uses_mtp)
    best_size = max(rates, key=lambda size: rates[size])
    tokens_per_step = _expected_tokens(shapes, best_size, uses_mtp=uses_mtp)
    return ExpectedGain(rates[best_size] / rates[1], tokens_per_step)


def _expected_tokens(shapes: ModelShapes, size: int, *, uses_mtp: bool) -> float:
    """Return how many tokens a step should yield if it verifies `size` of them."""
    if uses_mtp:
        return sum(_MTP_ACCEPTANCE**depth for depth in range(min(size, MAX_MTP_TOKENS + 1)))
    if not shapes.verifies_trees:
        return 1 + _CHAIN_TOKENS_PER_DOUBLING * log2(size)
    return 1 + _TREE_TOKENS_PER_DOUBLING * log2(size)


def _token_rates(
    shapes: ModelShapes, verify_seconds: dict[int, float], draft_seconds: float, *, uses_mtp: bool
) -> dict[int, float]:
    """Return the tokens a second at each step size, counting the draft model's time."""
    rates = {}
    for size, seconds in verify_seconds.items():
        num_drafts = size - 1 if uses_mtp else _DRAFT_STEPS_PER_DOUBLING * log2(size)
        num_tokens = _expected_tokens(shapes, size, uses_mtp=uses_mtp)
        rates[size] = num_tokens / (seconds + num_drafts * draft_seconds)
    return rates
