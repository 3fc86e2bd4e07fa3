"""Chooses how many sequences run at once, by comparing the plans for each batch size."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from outsize.planner.inputs import InferenceJob, ModelShapes
from outsize.planner.plan import Plan

# The batch sizes that are tried.
_BATCHES = (1, 2, 4, 6, 8, 12, 16, 20, 24, 32, 40, 48, 64, 96, 128, 192, 256)

# A choice that takes less memory wins if it is within this factor of the fastest.
SPEED_TOLERANCE = 1.01


def with_best_batch(
    shapes: ModelShapes, job: InferenceJob, plan_for: Callable[[InferenceJob], Plan]
) -> Plan:
    """Plan the job at each batch size, and return the smallest that is about as fast as any."""
    # A chunk keeps half of its tokens for prompts.
    max_decoding = max(1, shapes.chunks[-1].num_tokens // 2)
    max_batch = min(job.rows, max_decoding, _BATCHES[-1])
    batches = [batch for batch in _BATCHES if batch < max_batch]
    batches.append(max_batch)

    if job.is_served:
        # Clients would rather share a step than wait, so a server takes the largest that fits.
        for batch in reversed(batches):
            plan = plan_for(replace(job, batch=batch, rows=batch))
            if plan.fits:
                break
        return plan
    plans = [plan_for(replace(job, batch=batch)) for batch in batches]
    return first_fast_enough(plans, SPEED_TOLERANCE)


def first_fast_enough(plans: Sequence[Plan], slack: float) -> Plan:
    """Return the first plan that fits and is within a factor of `slack` of the fastest that does.

    If none fits, return the first of all.
    """
    fitting = [plan for plan in plans if plan.fits]
    fastest_rate = max((plan.tokens_per_second for plan in fitting), default=0)
    for plan in fitting:
        if plan.tokens_per_second * slack >= fastest_rate:
            return plan
    return plans[0]
