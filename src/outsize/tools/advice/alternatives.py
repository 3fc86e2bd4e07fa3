"""Other ways to run a job, with what each costs in speed and quality."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from outsize.errors import InputError
from outsize.planner.catalog.drafts import typical_draft
from outsize.planner.inputs import MemoryUsage
from outsize.planner.plan import Plan
from outsize.planner.training.plan import TrainPlan
from outsize.tools.advice.plan_request import Estimator, Outcome, PlanRequest
from outsize.utils.units import size_flag

_EXACT, _ALL_FREE, _DRAFTED = "the same results", "all that is free", "a draft"
_NOTICEABLE = 1.05
_TYPICAL_RANK = 16


@dataclass(frozen=True)
class Alternative:
    name: str
    command: str
    tokens_per_second: float
    quality: str
    planned_peak: MemoryUsage


def alternatives(
    estimator: Estimator, plan_request: PlanRequest, outcome: Outcome
) -> list[Alternative]:
    """Those that fit. A lossy one, or one with more memory, must be faster or fit where the job does not."""
    found, plan = [], outcome.plan
    for name, quality, other in _candidates(plan_request, outcome):
        with suppress(InputError):  # the model does not allow it
            own = estimator.attempt(other).plan
            is_faster = (
                not plan.fits or own.tokens_per_second > plan.tokens_per_second * _NOTICEABLE
            )
            if own.fits and (
                is_faster or (quality == _EXACT and name not in (_ALL_FREE, _DRAFTED))
            ):
                found.append(
                    Alternative(name, own.command, own.tokens_per_second, quality, own.planned_peak)
                )
    return found


def _candidates(
    plan_request: PlanRequest, outcome: Outcome
) -> Iterator[tuple[str, str, PlanRequest]]:
    plan, options = outcome.plan, plan_request.options
    assert isinstance(plan, Plan | TrainPlan)
    settled = plan_request.settled(plan)
    if plan.fits:
        least = (
            {"vram": size_flag(max(plan.minimum.vram))}
            if plan.minimum.vram
            else {"ram": size_flag(plan.minimum.ram)}
        )
        yield f"the least {next(iter(least)).upper()}", _EXACT, settled.changed(**least)
    if not outcome.is_resident and (options.ram or options.vram):
        yield _ALL_FREE, _EXACT, plan_request.changed(ram=None, vram=None)
    if plan.ranks > 1:
        yield (
            "one GPU" if plan.budget.vram else "one rank",
            _EXACT,
            plan_request.changed(ranks=1, parallel="auto"),
        )
    if not options.quantizes and (not plan_request.train_config or plan_request.train_config.lora):
        for bits, quality in (
            (8, "lossy: weights are rounded"),
            (4, "lossy: weights are rounded coarsely"),
        ):
            yield f"int{bits} weights", quality, settled.changed(quantize=f"int{bits}")
    if isinstance(plan, TrainPlan):
        if plan_request.train_config and not (
            plan_request.train_config.lora
            or plan_request.train_config.from_scratch
            or outcome.is_resident
        ):
            adapted = replace(
                plan_request, train_config=replace(plan_request.train_config, lora=_TYPICAL_RANK)
            )
            yield "LoRA", "trains a small adapter, which learns less", adapted
        return
    if (
        options.draft == "auto"
        and not options.evicts
        and (plan_request.rows or 1) == 1
        and (draft := typical_draft(plan_request.model))
    ):
        yield _DRAFTED, _EXACT, settled.changed(draft=draft)
    if plan.ranks > 1:
        other = "pipeline" if plan.parallel == "tensor" else "tensor"
        yield f"{other} parallel", _EXACT, settled.changed(parallel=other)
    kv_bytes = sum(part.num_bytes for part in plan.parts if part.name == "KV cache")
    if not options.is_lossy and (kv_bytes > plan.weights_bytes // 20 or not plan.fits):
        yield (
            "an int8 KV cache",
            "lossy: keys and values are rounded",
            settled.changed(kv_dtype="int8"),
        )
        yield (
            "KV eviction",
            "lossy: most of the context is forgotten",
            settled.changed(kv_evict="h2o"),
        )
