"""What a cache adds to a plan: its file, and the memory to make it."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from outsize.checkpoint.quantizer.encode import WORKING_BYTES
from outsize.planner.inputs import MemoryUsage, Overheads
from outsize.planner.plan import Plan
from outsize.planner.training.plan import TrainPlan
from outsize.utils.units import MiB, format_size, size_flag

AnyPlan = TypeVar("AnyPlan", Plan, TrainPlan)
CODE_BYTES = 6 * MiB  # of torch's, that stays mapped afterwards


def with_quantizing(overheads: Overheads) -> Overheads:
    """Even if the cache exists, since it may turn out stale. It is made before any weight is loaded."""
    runtime_bytes = overheads.runtime_bytes + CODE_BYTES
    peak_bytes = max(overheads.startup_peak_bytes, runtime_bytes + WORKING_BYTES)
    return replace(overheads, runtime_bytes=runtime_bytes, startup_peak_bytes=peak_bytes)


def beside_cache(
    make_plan: Callable[[MemoryUsage], AnyPlan], budget: MemoryUsage, cache_bytes: int
) -> AnyPlan:
    """Plans with the disk that the cache leaves, and then counts it in."""
    if not cache_bytes:
        return make_plan(budget)
    plan = make_plan(replace(budget, disk=max(0, budget.disk - cache_bytes)))
    peak, least = (
        replace(each, disk=each.disk + cache_bytes) for each in (plan.planned_peak, plan.minimum)
    )
    fits, budget = plan.fits and peak.disk <= budget.disk, replace(plan.budget, disk=budget.disk)
    return replace(plan, fits=fits, budget=budget, planned_peak=peak, minimum=least)


def describe_cache_shortfall(model: str, plan: Plan | TrainPlan, cache_bytes: int) -> str:
    return (
        f"{model} needs {format_size(cache_bytes)} of scratch disk for its quantized weights; "
        f"{format_size(plan.budget.disk)} may be used. Give it --disk {size_flag(plan.planned_peak.disk)} and a "
        "--scratch folder with that much free. `outsize cache` lists what other models take."
    )
