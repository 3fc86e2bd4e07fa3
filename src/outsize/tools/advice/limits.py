"""Answers `plan --find`: the longest context, the largest batch, or the smallest hardware."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

from outsize.errors import InputError
from outsize.planner.catalog.machines import Machine, find_machine, gpu_names
from outsize.tools.advice.plan_request import Estimator, Outcome, PlanRequest
from outsize.utils.integers import round_down

_CONTEXT_STEP_TOKENS = 256
_MAX_ROWS = 256
_NEAR_ENOUGH_RATIO = 1.03  # A search ends when its bounds are this close.
# The numbers of hosts, and of GPUs on each, that are tried.
_CLUSTER_SHAPES = ((1, 1), (1, 2), (1, 4), (1, 8), (2, 8), (4, 8))
_CLEARLY_SMALLER_SHARE = 0.95  # More GPUs are worth showing only if each is clearly smaller.


@dataclass(frozen=True)
class Limit:
    """One answer to `--find`. `plan --json` prints these fields."""

    value: int | str
    """A number of tokens, a number of rows, or the name of a machine."""
    is_resident: bool
    """Whether nothing is streamed, spilled or offloaded."""
    tokens_per_second: float
    command: str

    @classmethod
    def of(cls, value: int | str, outcome: Outcome) -> Self:
        """Return the limit `value`, with the figures of the plan that reaches it."""
        return cls(
            value=value,
            is_resident=outcome.is_resident,
            tokens_per_second=outcome.plan.tokens_per_second,
            command=outcome.plan.command,
        )


def find_limits(
    question: str, estimator: Estimator, request: PlanRequest, outcome: Outcome
) -> list[Limit]:
    """Return a job's limits in "context", "batch" or "hardware". The resident ones come first."""
    if question == "hardware":
        return _smallest_machines(estimator, request)
    same_split = request.with_split_of(outcome.plan)
    if question == "batch":
        return _largest_sizes(
            lambda num_rows: estimator.attempt(same_split.with_rows_at_once(num_rows)),
            min_size=1,
            max_size=_MAX_ROWS,
            step=1,
        )
    prompt_tokens = request.prompt_tokens or 0
    past_prompt_tokens = round_down(prompt_tokens, _CONTEXT_STEP_TOKENS) + _CONTEXT_STEP_TOKENS
    return _largest_sizes(
        lambda num_tokens: estimator.attempt(same_split.with_context(num_tokens)),
        min_size=min(past_prompt_tokens, estimator.context_limit),
        max_size=estimator.context_limit,
        step=_CONTEXT_STEP_TOKENS,
    )


def _largest_sizes(
    attempt: Callable[[int], Outcome], *, min_size: int, max_size: int, step: int
) -> list[Limit]:
    """Return the largest size that is resident and, if it differs, the largest that fits at all."""
    outcome_at = cache(attempt)

    def is_resident(size: int) -> bool:
        return outcome_at(size).is_resident

    def fits(size: int) -> bool:
        return outcome_at(size).fits

    sizes = []
    for holds in (is_resident, fits):
        if holds(min_size):
            size = _bisect(holds, low=min_size, high=max_size, step=step)
            if size not in sizes:
                sizes.append(size)
    return [Limit.of(size, outcome_at(size)) for size in sizes]


def _bisect(holds: Callable[[int], bool], *, low: int, high: int, step: int) -> int:
    """Return a size for which `holds` is true, within a step or 3% of the largest up to `high`.

    It must be true for `low`.
    """
    if holds(high):
        return high
    while high - low > step and high > low * _NEAR_ENOUGH_RATIO:
        geometric_mean = math.isqrt(low * high)
        middle = max(low + step, round_down(geometric_mean, step))
        if holds(middle):
            low = middle
        else:
            high = middle
    return low


def _smallest_machines(estimator: Estimator, request: PlanRequest) -> list[Limit]:
    """Return the smallest machines that keep the job resident, and any smaller GPU that streams."""
    request = request.with_options(ram=None, vram=None, parallel="auto")
    limits = _smallest_resident_machines(estimator, request)
    single_gpus = _machines_by_size(num_hosts=1, gpus_per_host=1)
    for machine, outcome in _attempts(estimator, request, single_gpus):
        if outcome.fits:
            if not outcome.is_resident:  # A resident one is listed already.
                limits.append(Limit.of(machine.name, outcome))
            break
    return limits


def _smallest_resident_machines(estimator: Estimator, request: PlanRequest) -> list[Limit]:
    """Return, for each number of GPUs, the smallest kind that keeps the job resident."""
    limits: list[Limit] = []
    max_gpu_bytes = math.inf
    for num_hosts, gpus_per_host in _CLUSTER_SHAPES:
        if num_hosts > 1 and limits:  # Several hosts are a last resort.
            break
        min_gpu_bytes = estimator.weights_bytes / (num_hosts * gpus_per_host)
        machines = [
            machine
            for machine in _machines_by_size(num_hosts, gpus_per_host)
            if min_gpu_bytes < _gpu_bytes(machine) < max_gpu_bytes
        ]
        for machine, outcome in _attempts(estimator, request, machines):
            if outcome.is_resident:
                limits.append(Limit.of(machine.name, outcome))
                max_gpu_bytes = int(_CLEARLY_SMALLER_SHARE * _gpu_bytes(machine))
                break
    return limits


def _machines_by_size(num_hosts: int, gpus_per_host: int) -> list[Machine]:
    """Return a machine of this shape for each GPU in the catalog, the smallest GPU first."""
    machines = [find_machine(f"{num_hosts}x{gpus_per_host}x{name}") for name in gpu_names()]
    return sorted(machines, key=_gpu_bytes)


def _gpu_bytes(machine: Machine) -> int:
    return machine.cards[0].total_bytes


def _attempts(
    estimator: Estimator, request: PlanRequest, machines: list[Machine]
) -> Iterator[tuple[Machine, Outcome]]:
    """Plan the job on all the GPUs of each machine in turn, and skip those that cannot run it."""
    for machine in machines:
        num_ranks = machine.gpus if machine.gpus > 1 else None
        request_there = replace(request.with_options(ranks=num_ranks), machine=machine)
        try:
            outcome = estimator.attempt(request_there)
        except InputError:  # The model does not split that way, or the GPU lacks its dtype.
            continue
        yield machine, outcome
