"""Finds other ways to run a job, and what each costs in speed and in quality."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from outsize.errors import InputError
from outsize.planner.catalog.drafts import typical_draft
from outsize.planner.inputs import MemoryUsage
from outsize.planner.plan import Plan
from outsize.planner.training.plan import TrainPlan
from outsize.tools.advice.plan_request import Estimator, Outcome, PlanRequest
from outsize.utils.units import size_flag

_SAME_RESULTS = "the same results"
_MIN_NOTICEABLE_SPEEDUP = 1.05
_TYPICAL_LORA_RANK = 16
_LARGER_BATCH_FACTOR = 16
_WEIGHTS_PER_NOTABLE_KV_BYTE = 20  # Shrinking a KV cache under 5% of the weights gains little.


@dataclass(frozen=True)
class Alternative:
    """Another way to run the job. `plan --json` prints these fields."""

    name: str
    command: str
    tokens_per_second: float
    quality: str
    planned_peak: MemoryUsage


@dataclass(frozen=True)
class _Candidate:
    """A variation of the job that has yet to be planned."""

    name: str
    request: PlanRequest
    quality: str = _SAME_RESULTS
    must_be_faster: bool = True
    """Whether it costs quality or more memory, and so is worth showing only for its speed."""
    must_beat_previous: bool = False
    """Whether it costs more than the last alternative, and so must be faster than that too."""


def find_alternatives(
    estimator: Estimator, request: PlanRequest, outcome: Outcome
) -> list[Alternative]:
    """Return the variations of a job that fit, given the job's own outcome.

    One that is lossy or takes more memory must also be faster, or fit where the job does not.
    """
    noticeably_faster_rate = outcome.plan.tokens_per_second * _MIN_NOTICEABLE_SPEEDUP
    alternatives: list[Alternative] = []
    for candidate in _candidates(request, outcome):
        try:
            plan = estimator.attempt(candidate.request).plan
        except InputError:  # The model does not allow it.
            continue
        is_faster = not outcome.plan.fits or plan.tokens_per_second > noticeably_faster_rate
        if candidate.must_beat_previous and alternatives:
            is_faster &= plan.tokens_per_second > alternatives[-1].tokens_per_second
        if plan.fits and (is_faster or not candidate.must_be_faster):
            alternative = Alternative(
                name=candidate.name,
                command=plan.command,
                tokens_per_second=plan.tokens_per_second,
                quality=candidate.quality,
                planned_peak=plan.planned_peak,
            )
            alternatives.append(alternative)
    return alternatives


def _candidates(request: PlanRequest, outcome: Outcome) -> Iterator[_Candidate]:
    """Yield the variations that are worth planning, in the order in which they are shown."""
    plan = outcome.plan
    assert isinstance(plan, Plan | TrainPlan)
    yield from _other_resources(request, plan, outcome.is_resident)
    yield from _quantized_weights(request, plan)
    if isinstance(plan, Plan):
        yield from _other_generation_modes(request, plan)
    elif not outcome.is_resident:
        yield from _larger_steps(request, plan)
        yield from _lora(request)


def _other_resources(
    request: PlanRequest, plan: Plan | TrainPlan, is_resident: bool
) -> Iterator[_Candidate]:
    """Yield the job with the least memory, with all that is free, and on one rank."""
    same_split = request.with_split_of(plan)
    if plan.fits and plan.minimum.vram:
        smallest = same_split.with_options(vram=size_flag(max(plan.minimum.vram)))
        yield _Candidate("the least VRAM", smallest, must_be_faster=False)
    elif plan.fits:
        smallest = same_split.with_options(ram=size_flag(plan.minimum.ram))
        yield _Candidate("the least RAM", smallest, must_be_faster=False)
    if not is_resident and (request.options.ram or request.options.vram):
        yield _Candidate("all that is free", request.with_options(ram=None, vram=None))
    if plan.ranks > 1:
        name = "one GPU" if plan.budget.vram else "one rank"
        yield _Candidate(name, request.on_one_rank(), must_be_faster=False)


def _quantized_weights(request: PlanRequest, plan: Plan | TrainPlan) -> Iterator[_Candidate]:
    trains_all_weights = request.train_config is not None and not request.train_config.lora
    if request.options.quantizes or trains_all_weights:
        return
    same_split = request.with_split_of(plan)
    int8 = same_split.with_options(quantize="int8")
    yield _Candidate("int8 weights", int8, "lossy: weights are rounded")
    int4 = same_split.with_options(quantize="int4")
    yield _Candidate("int4 weights", int4, "lossy: weights are rounded coarsely")


def _larger_steps(request: PlanRequest, plan: TrainPlan) -> Iterator[_Candidate]:
    """Yield training with more rows for each time that the state moves, and on more hosts too."""
    assert request.train_config
    num_rows = _LARGER_BATCH_FACTOR * plan.batch
    larger = replace(request, train_config=replace(request.train_config, batch=num_rows))
    quality = "trains the same weights, in fewer and larger steps"
    yield _Candidate(f"a batch of {num_rows}", larger, quality)
    machine = request.machine
    if machine and len(machine.cards) > 1 and not request.options.ranks:
        doubled = replace(machine, hosts=2 * machine.hosts)
        name = f"a batch of {num_rows} on {doubled.hosts} hosts"
        yield _Candidate(name, replace(larger, machine=doubled), quality, must_beat_previous=True)


def _lora(request: PlanRequest) -> Iterator[_Candidate]:
    """Yield the training of an adapter in place of fine-tuning all the weights."""
    train_config = request.train_config
    if train_config and not train_config.lora and not train_config.from_scratch:
        with_lora = replace(request, train_config=replace(train_config, lora=_TYPICAL_LORA_RANK))
        yield _Candidate("LoRA", with_lora, "trains a small adapter, which learns less")


def _other_generation_modes(request: PlanRequest, plan: Plan) -> Iterator[_Candidate]:
    """Yield the job with a draft model, with the other kind of parallelism, and with less KV."""
    options = request.options
    same_split = request.with_split_of(plan)

    is_one_row = (request.num_rows or 1) == 1
    if options.draft == "auto" and not options.evicts and is_one_row:
        draft_name = typical_draft(request.model)
        if draft_name:
            yield _Candidate("a draft", same_split.with_options(draft=draft_name))

    if plan.ranks > 1:
        parallel = "pipeline" if plan.parallel == "tensor" else "tensor"
        other_split = same_split.with_options(parallel=parallel)
        yield _Candidate(f"{parallel} parallel", other_split, must_be_faster=False)

    kv_bytes = sum(part.num_bytes for part in plan.parts if part.name == "KV cache")
    is_kv_notable = kv_bytes > plan.weights_bytes // _WEIGHTS_PER_NOTABLE_KV_BYTE
    if not options.is_lossy and (is_kv_notable or not plan.fits):
        int8_kv = same_split.with_options(kv_dtype="int8")
        yield _Candidate("an int8 KV cache", int8_kv, "lossy: keys and values are rounded")
        evicting = same_split.with_options(kv_evict="h2o")
        yield _Candidate("KV eviction", evicting, "lossy: most of the context is forgotten")
