"""How many guessed tokens a pass may verify, and what a draft is expected to gain."""

from math import log2

from outsize.planner.cost_model import CostModel
from outsize.planner.inputs import InferenceJob, ModelShapes
from outsize.planner.plan import VerifyCosts

MAX_TOKENS, MAX_UNDRAFTED_TOKENS = 64, 16
_SIZES = 1, 2, 3, 4, 6, 8, 16, 32, 48, 64  # the CPU's kernels take over 8 tokens in tiles
_MIN_DRAFTED_TOKENS = 8
_DRAFTED_SHARE, UNDRAFTED_SHARE = 1 / 4, 1 / 32  # of spare memory
# For each doubling of a pass, with a small model of the same family as the draft. docs/speculation.md has the method.
_TOKENS_GAINED, _CHAIN_TOKENS_GAINED, _DRAFT_STEPS = 0.7, 0.4, 1.3


def min_guess_bytes(shapes: ModelShapes, job: InferenceJob) -> int:
    """For their logits."""
    return (
        0
        if job.draft_seconds is None
        else max(0, _MIN_DRAFTED_TOKENS - job.batch) * shapes.sequence_bytes
    )


def more_guess_bytes(
    shapes: ModelShapes, job: InferenceJob, streamed: CostModel, spare_bytes: int
) -> int:
    """A share of what is spare, up to all that could be used while the weights are read."""
    if not job.speculates:
        return 0
    most, share = MAX_UNDRAFTED_TOKENS, UNDRAFTED_SHARE
    if job.draft_seconds is not None:
        rates = _rates(
            shapes, {size: streamed.verify(size, False) for size in _SIZES}, job.draft_seconds
        )
        most, share = max(rates, key=rates.__getitem__), _DRAFTED_SHARE
    wanted_bytes = (most - job.batch) * shapes.sequence_bytes - min_guess_bytes(shapes, job)
    return max(0, min(wanted_bytes, int(spare_bytes * share)))


def prices(
    shapes: ModelShapes, job: InferenceJob, speed: CostModel, guess_bytes: int, chunk_tokens: int
) -> VerifyCosts | None:
    most = min(job.batch + guess_bytes // max(1, shapes.sequence_bytes), chunk_tokens)
    sizes = [size for size in _SIZES if size <= most]
    if not job.speculates or len(sizes) < 2:
        return None
    cold, warm = ({size: speed.verify(size, cached) for size in sizes} for cached in (False, True))
    return VerifyCosts(cold, warm, job.draft_seconds)


def expected_gain(
    shapes: ModelShapes, guesses: VerifyCosts | None, cached: bool
) -> tuple[float, float]:
    """For a lone answer: how many times faster it is, and its tokens in a pass."""
    if not guesses or guesses.draft_seconds is None:
        return 1, 1
    rates = _rates(shapes, guesses.warm if cached else guesses.cold, guesses.draft_seconds)
    size = max(rates, key=rates.__getitem__)
    return rates[size] / rates[1], _tokens(shapes, size)


def _tokens(shapes: ModelShapes, size: int) -> float:
    return 1 + (_CHAIN_TOKENS_GAINED if shapes.hf_cache_bytes else _TOKENS_GAINED) * log2(size)


def _rates(
    shapes: ModelShapes, seconds: dict[int, float], draft_seconds: float
) -> dict[int, float]:
    return {
        n: _tokens(shapes, n) / (own + _DRAFT_STEPS * log2(n) * draft_seconds)
        for n, own in seconds.items()
    }
