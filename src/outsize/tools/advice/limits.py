"""The inverse questions: the longest context, the largest batch and the smallest hardware."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from outsize.errors import InputError
from outsize.planner.catalog.machines import Machine, find_machine, gpu_names
from outsize.tools.advice.plan_request import Estimator, Outcome, PlanRequest

_CONTEXT_STEP, _MAX_ROWS = 256, 256
_NEAR_ENOUGH = 1.03


@dataclass(frozen=True)
class Limit:
    value: int | str
    is_resident: bool
    """Whether nothing is streamed, spilled or offloaded."""
    tokens_per_second: float
    command: str

    @classmethod
    def of(cls, value: int | str, outcome: Outcome) -> "Limit":
        return cls(value, outcome.is_resident, outcome.plan.tokens_per_second, outcome.plan.command)


def find(
    question: str, estimator: Estimator, plan_request: PlanRequest, outcome: Outcome
) -> list[Limit]:
    """The resident answers come first."""
    if question == "hardware":
        return list(_smallest_machines(estimator, plan_request))
    settled = plan_request.settled(outcome.plan)
    if question == "batch":
        return _largest(lambda rows: estimator.attempt(settled.with_rows(rows)), 1, _MAX_ROWS, 1)
    least = min(
        estimator.context_limit,
        (plan_request.prompt_tokens or 0) // _CONTEXT_STEP * _CONTEXT_STEP + _CONTEXT_STEP,
    )
    return _largest(
        lambda n: estimator.attempt(settled.with_context(n)),
        least,
        estimator.context_limit,
        _CONTEXT_STEP,
    )


def _largest(attempt: Callable[[int], Outcome], least: int, most: int, step: int) -> list[Limit]:
    attempt = cache(attempt)
    goals: list[Callable[[int], bool]] = [
        lambda n: attempt(n).is_resident,
        lambda n: attempt(n).fits,
    ]
    sizes = dict.fromkeys(_bisect(holds, least, most, step) for holds in goals if holds(least))
    return [Limit.of(size, attempt(size)) for size in sizes]


def _bisect(holds: Callable[[int], bool], low: int, high: int, step: int) -> int:
    """It holds at `low`. The answer holds too, and is within a step or 3% of the largest that does."""
    if holds(high):
        return high
    while high - low > step and high > low * _NEAR_ENOUGH:
        middle = max(low + step, int((low * high) ** 0.5) // step * step)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def _smallest_machines(estimator: Estimator, plan_request: PlanRequest) -> Iterator[Limit]:
    """The smallest GPU that keeps the job resident, for each number of them. Then the smallest that runs it at all."""
    plan_request, card_bytes = plan_request.changed(ram=None, vram=None, parallel="auto"), 1 << 60
    for hosts, gpus in ((1, 1), (1, 2), (1, 4), (1, 8), (2, 8), (4, 8)):
        if hosts > 1 and card_bytes < 1 << 60:
            break
        machines = [
            m
            for m in _machines(hosts, gpus)
            if estimator.weights_bytes / m.gpus < m.cards[0].total_bytes < card_bytes
        ]
        for machine, outcome in _attempts(estimator, plan_request, machines):
            if outcome.is_resident:
                card_bytes = int(0.95 * machine.cards[0].total_bytes)
                yield Limit.of(machine.name, outcome)
                break
    for machine, outcome in _attempts(estimator, plan_request, _machines(1, 1)):
        if outcome.fits:
            yield from [Limit.of(machine.name, outcome)] * (not outcome.is_resident)
            break


def _machines(hosts: int, gpus: int) -> list[Machine]:
    machines = [find_machine(f"{hosts}x{gpus}x{name}") for name in gpu_names()]
    return sorted(machines, key=lambda machine: machine.cards[0].total_bytes)


def _attempts(
    estimator: Estimator, plan_request: PlanRequest, machines: list[Machine]
) -> Iterator[tuple[Machine, Outcome]]:
    for machine in machines:
        with suppress(InputError):  # the model does not split that way, or the GPU lacks its dtype
            ranks = machine.gpus if machine.gpus > 1 else None
            yield (
                machine,
                estimator.attempt(replace(plan_request.changed(ranks=ranks), machine=machine)),
            )
