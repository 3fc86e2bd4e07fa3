"""Plans requests with the planners that outsize's own jobs use.

Tracing a model is the slow part, so an estimator keeps its traces from one attempt to the next.
"""

import shlex
from dataclasses import replace

from outsize.inference.request_factory import workload_for
from outsize.inference.startup.engine_builder import EngineBuilder, open_builder
from outsize.inference.startup.setup import Setup
from outsize.inference.startup.workload import Workload
from outsize.options import as_flags
from outsize.planner.plan import Plan, Tier
from outsize.planner.training.plan import TrainPlan
from outsize.tools.advice.plan_request import AnyPlan, Outcome, PlanRequest
from outsize.train.config import training_ranks
from outsize.train.planning import plan_training, require_trainable_plan
from outsize.train.setup import TrainSetup, prepare_training
from outsize.utils.reporter import Reporter
from outsize.utils.units import MiB

_TYPICAL_DATA_BYTES = 16 * MiB  # This stands for the RAM of reading data, which a plan has none of.


class GenerationEstimator:
    """Plans generation. It traces the model once for each kind of device."""

    def __init__(self, request: PlanRequest, reporter: Reporter) -> None:
        self._reporter = reporter
        self._builders: dict[str, EngineBuilder] = {}
        self._first_builder = self._builder_for(request)
        self.setup = self._first_builder.setup
        self.context_limit = self.setup.bundle.max_context
        self.weights_bytes = self.setup.traced_model.weights_bytes

    def attempt(self, request: PlanRequest) -> Outcome:
        """Plan a request, whether or not it fits."""
        builder = self._builder_for(request)
        workload = request_workload(builder.setup, request)
        plan = builder.plan(replace(workload, is_served=request.all_at_once))
        if request.new_tokens:
            plan = replace(plan, command=f"{plan.command} --max-new-tokens {request.new_tokens}")
        runs_enough_rows = not request.all_at_once or plan.batch == request.num_rows
        fits = plan.fits and runs_enough_rows
        return Outcome(plan, fits, is_resident=fits and _is_generation_resident(plan))

    def require(self, plan: AnyPlan) -> None:
        """Raise unless the plan for the first request can be carried out."""
        assert isinstance(plan, Plan)
        self._first_builder.require(plan)

    def _builder_for(self, request: PlanRequest) -> EngineBuilder:
        kind = _device_kind(request)
        if kind in self._builders:
            return self._builders[kind].with_options(request.options, request.machine)
        # Planning starts no ranks, so the builder can outlive the block.
        with open_builder(
            request.model,
            request.options,
            self._reporter,
            planning_only=True,
            machine=request.machine,
        ) as builder:
            self._builders[kind] = builder
        return builder


class TrainingEstimator:
    """Plans training. It traces the model once for each kind of device and rank of adapter."""

    def __init__(self, request: PlanRequest, reporter: Reporter) -> None:
        self._reporter = reporter
        self._setups: dict[tuple[str, int | None], TrainSetup] = {}
        self.setup = self._setup_for(request)
        self.context_limit = self.setup.context_limit
        self.weights_bytes = self.setup.traced_model.weights_bytes

    def attempt(self, request: PlanRequest) -> Outcome:
        """Plan a request, whether or not it fits."""
        setup = self._setup_for(request)
        num_ranks = training_ranks(request.options, request.machine)
        ranks_per_host = setup.environment.ranks_per_host(num_ranks)
        num_hosts = num_ranks // ranks_per_host
        plan = plan_training(setup, _TYPICAL_DATA_BYTES, hosts=(num_hosts, ranks_per_host))
        plan = replace(plan, command=_train_command(setup, request, num_ranks))
        is_resident = plan.fits and _is_training_resident(setup, plan)
        return Outcome(plan, plan.fits, is_resident)

    def require(self, plan: AnyPlan) -> None:
        """Raise unless the plan for the first request can be carried out."""
        assert isinstance(plan, TrainPlan)
        require_trainable_plan(self.setup, plan)

    def _setup_for(self, request: PlanRequest) -> TrainSetup:
        train_config = request.train_config
        assert train_config
        key = (_device_kind(request), train_config.lora)
        if key not in self._setups:
            self._setups[key] = prepare_training(
                request.model,
                request.options,
                train_config,
                self._reporter,
                planning_only=True,
                machine=request.machine,
            )
        setup = self._setups[key].with_options(request.options, request.machine)
        return setup.with_sizes(batch=train_config.batch, seq_len=train_config.seq_len)


def estimator_for(
    request: PlanRequest, reporter: Reporter
) -> GenerationEstimator | TrainingEstimator:
    """Open the request's model, and return the estimator for its kind of job."""
    if request.train_config:
        return TrainingEstimator(request, reporter)
    return GenerationEstimator(request, reporter)


def request_workload(setup: Setup, request: PlanRequest) -> Workload:
    """Return the workload of a request for generation, with the model's defaults filled in."""
    return workload_for(setup, request.prompt_tokens, request.new_tokens, request.num_rows)


def _device_kind(request: PlanRequest) -> str:
    """Return a key that is the same for requests that compute on one kind of device and dtype."""
    if not request.machine or not request.machine.cards:
        return "no described GPU"
    if request.machine.cards[0].supports_bfloat16:
        return "a GPU with bfloat16"
    return "a GPU without bfloat16"


def _is_generation_resident(plan: Plan) -> bool:
    """Return whether every rank keeps its weights and its KV cache where it computes."""
    rank_plans = [member.plan for member in plan.layout.members] or [plan]
    return all(_is_rank_resident(rank_plan) for rank_plan in rank_plans)


def _is_rank_resident(plan: Plan) -> bool:
    layout = plan.layout
    compute_tier = Tier.VRAM if plan.budget.vram else Tier.RAM
    num_prefetch_slots = layout.vram_slots if compute_tier is Tier.VRAM else layout.ram_slots
    return not num_prefetch_slots and all(tier is compute_tier for tier in layout.kv.tiers)


def _is_training_resident(setup: TrainSetup, plan: TrainPlan) -> bool:
    """Return whether all the state of every unit stays where it is computed on."""
    if plan.layout.offloads:
        return False
    used_tiers: set[Tier] = set()
    for unit_tiers in plan.layout.tiers:
        used_tiers.update(unit_tiers.values())
    compute_tier = Tier.VRAM if setup.environment.gpu_info else Tier.RAM
    return used_tiers <= {compute_tier}


def _train_command(setup: TrainSetup, request: PlanRequest, num_ranks: int) -> str:
    """Return the command that carries out a request, with placeholders for its data and folder."""
    options = replace(request.options, ranks=num_ranks) if num_ranks > 1 else request.options
    parts = [
        f"train {shlex.quote(setup.bundle.source.name)} --data DATA --out DIR",
        options.flags(),
        as_flags(request.train_config),
        as_flags(request.loop_config),
    ]
    arguments = " ".join(part for part in parts if part)
    return setup.environment.launch_command(arguments, num_ranks)
