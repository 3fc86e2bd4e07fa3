"""Keeps together what a generation job needs in order to plan and start, again and again."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from outsize.backend.device import host
from outsize.distributed.peaks import RankPeak, sum_peaks
from outsize.distributed.processes import threads_each
from outsize.distributed.rank_info import RankInfo, shared_rank_info
from outsize.distributed.worker_group import WorkerGroup
from outsize.errors import InputError
from outsize.inference.engine import Engine
from outsize.inference.parallel.rank_pool import RankPool
from outsize.inference.startup.budget import require_feasible
from outsize.inference.startup.draft_model import DraftModel
from outsize.inference.startup.mtp_planning import require_mtp_head
from outsize.inference.startup.planning import affordable_kv_tokens, make_plan
from outsize.inference.startup.prompt_caching import require_prompt_cache_applies
from outsize.inference.startup.setup import Setup, peak_bytes_above, prepare
from outsize.inference.startup.start import start_engine
from outsize.inference.startup.workload import Workload
from outsize.model.compatibility import ExecutionMode
from outsize.options import Options
from outsize.planner.catalog.machines import Machine
from outsize.planner.inputs import MemoryUsage
from outsize.planner.plan import Plan
from outsize.planner.shortfall import describe_shortfall
from outsize.utils.host_limits import core_quota
from outsize.utils.reporter import Reporter

# Where the context starts when neither a prompt nor --context sets it.
_MIN_OPEN_CONTEXT_TOKENS = 512
_MAX_OPEN_CONTEXT_TOKENS = 8192


@dataclass(frozen=True)
class EngineBuilder:
    """A setup with its ranks and its draft model, on rank 0. Get one from `open_builder`."""

    setup: Setup
    ranks: RankPool
    draft_model: DraftModel | None = None

    def with_options(self, options: Options, machine: Machine | None = None) -> Self:
        """Return a builder on the same ranks for other options, and refuse any that cannot work."""
        setup = self.setup.with_options(options, machine)
        _require_lossy_options_apply(setup)
        if options.draft == "mtp":
            require_mtp_head(setup)
        if setup.prompt_cache_bytes:
            require_prompt_cache_applies(setup)
        draft_model = self.draft_model if options.draft == self.setup.options.draft else None
        if options.has_draft and draft_model is None:
            earlier_peak_bytes = host.peak_resident_bytes()
            draft_model = DraftModel.open(setup)
            peak_bytes = peak_bytes_above(earlier_peak_bytes) or setup.startup_peak_bytes
            setup = replace(setup, startup_peak_bytes=peak_bytes)
        self.ranks.require_usable(setup)
        return replace(self, setup=setup, draft_model=draft_model)

    def plan(self, workload: Workload) -> Plan:
        """Return the plan for a workload, whether or not it fits."""
        return make_plan(self.setup, workload, self.ranks, self.draft_model)

    def open_workload(self, held_bytes: int = 0) -> Workload:
        """Return a workload for whatever prompts may come, with a context that suits the budget."""
        if self.setup.options.context:
            return Workload.any_prompt(self.setup.options.context, held_bytes=held_bytes)
        limit = self.setup.context_limit
        least_tokens = min(limit, _MIN_OPEN_CONTEXT_TOKENS)
        shortest = self.plan(Workload.any_prompt(least_tokens, held_bytes=held_bytes))
        affordable_tokens = _MIN_OPEN_CONTEXT_TOKENS + affordable_kv_tokens(shortest)
        context_tokens = min(affordable_tokens, _MAX_OPEN_CONTEXT_TOKENS, limit)
        return Workload.any_prompt(context_tokens, held_bytes=held_bytes)

    def require(self, plan: Plan) -> None:
        """Raise unless the plan can be carried out."""
        require_feasible(self.setup, plan, describe_shortfall)

    def start(self, plan: Plan) -> Engine:
        """Load the model by a plan. The caller closes the engine."""
        return start_engine(self.setup, plan, self.ranks, self.draft_model)

    def measured_peak(self, engine: Engine) -> MemoryUsage:
        """Return the most memory that the engine's ranks have held."""
        if self.ranks.are_started:
            peak = self.ranks.executor(self.setup).measured_peak(engine)
        else:
            gpu = self.setup.environment.gpu
            peak = sum_peaks([RankPeak.own(RankInfo(), gpu, engine.runner.disk_bytes())])
        return replace(peak, disk=peak.disk + self.setup.made_quant_cache_bytes)


@contextmanager
def open_builder(
    model: str | Path,
    options: Options,
    reporter: Reporter,
    *,
    planning_only: bool = False,
    machine: Machine | None = None,
) -> Iterator[EngineBuilder]:
    """Prepare a generation job. Any other ranks that it joins or starts end with the block."""
    with closing(RankPool()) as ranks:
        rank_info = None if planning_only else shared_rank_info(options.ranks, by_default=False)
        if rank_info:
            ranks.adopt(WorkerGroup.join(rank_info, reporter))
        num_ranks = options.ranks or 1
        # Ranks that we start will share the cores, so speeds are measured on one rank's share.
        shares_cores = num_ranks > 1 and not ranks.are_started
        threads = threads_each(num_ranks, core_quota())
        with host.using_threads(threads) if shares_cores else nullcontext():
            setup = prepare(model, options, reporter, planning_only=planning_only, machine=machine)
        yield EngineBuilder(setup, ranks).with_options(options)


def _require_lossy_options_apply(setup: Setup) -> None:
    model_type = setup.bundle.config.model_type
    usage = setup.traced_model.usage
    if setup.options.is_lossy and setup.traced_model.mode is not ExecutionMode.PACKED:
        raise InputError(
            f"{model_type} models keep a cache of their own, "
            "so --kv-dtype and --kv-keep cannot be used."
        )
    has_index = any(shape.group_tokens for shape in usage.slot_arrays.values())
    is_latent = any(shape.is_latent for shape in usage.kv.values())
    if setup.options.is_lossy and is_latent:
        raise InputError(
            f"{model_type} models cache their keys compressed already, "
            "so --kv-dtype and --kv-keep cannot be used."
        )
    if setup.options.evicts and has_index:
        raise InputError(
            f"{model_type} models choose their own keys, "
            "so --kv-evict and --kv-keep cannot be used."
        )
    if setup.options.evicts and (usage.has_alibi or usage.lent_layers):
        reason = "use ALiBi" if usage.has_alibi else "share keys between layers"
        raise InputError(
            f"{model_type} models {reason}, so --kv-evict and --kv-keep cannot be used."
        )
