"""Adds what a quantized cache costs to a plan: its file, and the memory to build it."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from outsize.checkpoint.quantizer.encode import WORKING_BYTES
from outsize.planner.inputs import MemoryUsage, Overheads
from outsize.planner.plan import Plan
from outsize.planner.training.plan import TrainPlan
from outsize.utils.units import MiB, format_size, size_flag

AnyPlan = TypeVar("AnyPlan", Plan, TrainPlan)

CODE_BYTES = 6 * MiB
"""The code of torch's that quantizing runs, which stays mapped afterwards."""


def with_quantizing(overheads: Overheads) -> Overheads:
    """Add the memory to build a cache, which happens before any weight is loaded.

    It is counted even if the cache exists, since that may turn out to be stale.
    """
    runtime_bytes = overheads.runtime_bytes + CODE_BYTES
    peak_bytes = max(overheads.startup_peak_bytes, runtime_bytes + WORKING_BYTES)
    return replace(overheads, runtime_bytes=runtime_bytes, startup_peak_bytes=peak_bytes)


def beside_cache(
    make_plan: Callable[[MemoryUsage], AnyPlan], budget: MemoryUsage, cache_bytes: int
) -> AnyPlan:
    """Make a plan with the disk that a cache leaves, and then add the cache to its figures."""
    if not cache_bytes:
        return make_plan(budget)
    plan = make_plan(replace(budget, disk=max(0, budget.disk - cache_bytes)))
    peak = replace(plan.planned_peak, disk=plan.planned_peak.disk + cache_bytes)
    minimum = replace(plan.minimum, disk=plan.minimum.disk + cache_bytes)
    return replace(
        plan,
        fits=plan.fits and peak.disk <= budget.disk,
        budget=replace(plan.budget, disk=budget.disk),
        planned_peak=peak,
        minimum=minimum,
    )


def describe_cache_shortfall(model: str, plan: Plan | TrainPlan, cache_bytes: int) -> str:
    """Return the message for a plan that does not fit because the cache takes too much disk."""
    return (
        f"{model} needs {format_size(cache_bytes)} of scratch disk for its quantized weights; "
        f"{format_size(plan.budget.disk)} may be used. "
        f"Give it --disk {size_flag(plan.planned_peak.disk)} and a --scratch folder with that much "
        "free. `outsize cache` lists what other models take."
    )
