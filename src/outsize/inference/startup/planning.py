"""Plans a generation job: gathers the planner's inputs, on one rank or several."""

import shlex
from dataclasses import replace
from functools import partial

from outsize.inference.parallel.parallel_planner import ParallelPlanner, SimulatedRanks
from outsize.inference.parallel.rank_pool import RankPool
from outsize.inference.startup.budget import budget_of, plan_within_free_memory
from outsize.inference.startup.draft_model import DraftModel
from outsize.inference.startup.mtp_planning import plan_with_or_without_head
from outsize.inference.startup.overheads import measure_overheads
from outsize.inference.startup.rank_loader import shard_shapes
from outsize.inference.startup.setup import Setup
from outsize.inference.startup.workload import Workload
from outsize.model.compatibility import ExecutionMode
from outsize.planner import planner
from outsize.planner.inputs import InferenceJob, ShardSpec
from outsize.planner.plan import Plan
from outsize.utils.integers import round_down

_KV_TOKENS_STEP = 64


def make_plan(
    setup: Setup, workload: Workload, ranks: RankPool, draft_model: DraftModel | None = None
) -> Plan:
    """Decide where every byte of the job goes. A plan that does not fit says so in `fits`.

    Unless the job is only being planned, a plan that fits on several ranks starts them, and is
    made again from what they measure.
    """
    if setup.options.evicts:
        _warn_if_nothing_is_evicted(setup, workload)
    draft_plan = draft_model.plan(setup, workload) if draft_model else None
    job = _describe_job(setup, workload, draft_plan)
    workload = replace(workload, draft=draft_plan.planned_peak if draft_plan else None)

    if ranks.are_started:
        plan = _plan_with_real_ranks(setup, workload, job, ranks)
    else:
        plan = _plan_from_this_rank(setup, workload, job, ranks)
        if plan.ranks > 1 and plan.fits and not setup.planning_only:
            ranks.spawn(setup, plan.ranks)
            ram_to_start_bytes = plan.minimum.ram  # With less, they would not have been started.
            plan = _plan_with_real_ranks(setup, workload, job, ranks)
            min_ram_bytes = max(plan.minimum.ram, ram_to_start_bytes)
            plan = replace(plan, minimum=replace(plan.minimum, ram=min_ram_bytes))
    if plan.fits and not setup.planning_only:
        ranks.settled_count = plan.ranks

    download_bytes = setup.bundle.download_bytes()
    if draft_plan:
        download_bytes += draft_plan.download_bytes
    return replace(
        plan,
        layout=replace(plan.layout, draft=draft_plan),
        download_bytes=download_bytes,
        command=_command(setup, workload, plan),
    )


def affordable_kv_tokens(plan: Plan) -> int:
    """Return the KV cache for a quarter of the spare memory, or half of what the weights leave."""
    if plan.budget.vram:
        spare_bytes = sum(plan.budget.vram) - sum(plan.minimum.vram)
    else:
        spare_bytes = plan.budget.ram - plan.minimum.ram
    kv_bytes = max(0, spare_bytes // 4, (spare_bytes - plan.weights_bytes) // 2)
    return round_down(kv_bytes // max(1, plan.kv_bytes_per_token), _KV_TOKENS_STEP)


def _warn_if_nothing_is_evicted(setup: Setup, workload: Workload) -> None:
    layers = shard_shapes(setup, ShardSpec(), workload).kv_layers
    if not any(layer.tally_bytes for layer in layers):
        setup.reporter.warn(
            "--kv-keep has no effect, since every layer keeps only its window anyway."
        )


def _describe_job(setup: Setup, workload: Workload, draft_plan: Plan | None) -> InferenceJob:
    options = setup.options
    mode = setup.traced_model.mode
    max_kept = options.kept_tokens(workload.longest_prompt)
    typical_kept = options.kept_tokens(workload.typical_prompt)
    has_later_prompts = workload.rows > 1 or workload.is_open or setup.prompt_cache_bytes > 0
    can_speculate = mode is not ExecutionMode.UNCHUNKED and not options.evicts
    return InferenceJob(
        context_tokens=workload.context_tokens,
        prompt_tokens=workload.typical_prompt,
        io=options.io,
        uses_scratch=options.random_weights,
        new_tokens=workload.typical_answer,
        rows=workload.rows,
        kept_tokens=(max_kept, typical_kept) if max_kept and typical_kept else None,
        snapshots=mode is not ExecutionMode.UNCHUNKED and has_later_prompts,
        is_served=workload.is_served,
        speculates=can_speculate and options.draft != "none",
        draft_seconds=1 / draft_plan.tokens_per_second if draft_plan else None,
    )


def _plan_from_this_rank(
    setup: Setup, workload: Workload, job: InferenceJob, ranks: RankPool
) -> Plan:
    """Plan with any other ranks simulated, and choose their number if that is open."""
    other_gpus = ranks.other_gpus(setup)
    num_ranks = 1 if setup.prompt_cache_bytes else ranks.count(setup)
    if num_ranks and num_ranks > 1:
        simulated = SimulatedRanks(setup, num_ranks, other_gpus)
        return ParallelPlanner(setup, workload, job).plan(simulated)

    alone = plan_with_or_without_head(setup, job, partial(_plan_one_rank, setup, workload))
    if num_ranks == 1 or setup.options.draft == "mtp":
        return alone
    return ParallelPlanner(setup, workload, job).choose_num_ranks(alone, other_gpus)


def _plan_one_rank(
    setup: Setup, workload: Workload, shard_spec: ShardSpec, job: InferenceJob
) -> Plan:
    shapes = shard_shapes(setup, shard_spec, workload)
    overheads = measure_overheads(setup, workload)
    plan_for = partial(planner.make_plan, shapes, job, setup.environment.hardware, overheads)
    free = setup.environment.free_memory()
    plan = plan_within_free_memory(setup, plan_for, budget_of(setup), free)
    return replace(plan, layout=replace(plan.layout, has_mtp_head=shard_spec.has_mtp_head))


def _plan_with_real_ranks(
    setup: Setup, workload: Workload, job: InferenceJob, ranks: RankPool
) -> Plan:
    return ParallelPlanner(setup, workload, job).plan(ranks.executor(setup))


def _command(setup: Setup, workload: Workload, plan: Plan) -> str:
    """Return the command that would run the planned job."""
    bundle = setup.bundle
    name = shlex.quote(bundle.source.name)
    words = [f"batch {name} prompts.jsonl -o answers.jsonl" if workload.rows > 1 else f"run {name}"]
    flags = setup.options.flags()
    if flags:
        words.append(flags)
    if not (bundle.has_weights or setup.options.random_weights or bundle.is_bundled):
        words.append("--random-weights")
    return setup.environment.launch_command(" ".join(words), plan.ranks)
