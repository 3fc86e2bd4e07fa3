"""Plans a brief with the planners that run jobs, or with an engine's arithmetic. Traces are kept between attempts."""

import re
import shlex
from dataclasses import replace
from functools import cached_property

from outsize.backend.device.cuda import other_cards
from outsize.backend.device.factory import choose_accelerator
from outsize.backend.probe import probe, ram_total_and_free
from outsize.checkpoint.bundled import open_for_planning
from outsize.distributed.rank_info import too_many_ranks
from outsize.errors import InputError
from outsize.inference.request_factory import DEFAULT_NEW_TOKENS, workload_for
from outsize.inference.startup.engine_builder import EngineBuilder, open_builder
from outsize.inference.startup.environment import nearest_folder
from outsize.model.dimensions import read_dimensions
from outsize.options import as_flags, require_positive
from outsize.planner.catalog.machines import Machine
from outsize.planner.gpu_info import GpuInfo
from outsize.planner.plan import Plan, Tier
from outsize.planner.training.plan import TrainPlan
from outsize.tools.advice.plan_request import Outcome, PlanRequest
from outsize.tools.estimators import transformers, vllm
from outsize.tools.estimators.estimate import EngineQuery
from outsize.train.config import DEFAULT_SEQ_LEN, training_ranks
from outsize.train.planning import plan_training, require_trainable_plan
from outsize.train.setup import TrainSetup, prepare_training
from outsize.utils.host_limits import cache_folder
from outsize.utils.reporter import Reporter
from outsize.utils.units import MiB, parse_size

_TYPICAL_DATA_BYTES = 16 * MiB
_ENGINES = {"vllm": vllm.advise, "transformers": transformers.advise}


def _kind(plan_request: PlanRequest) -> tuple[bool, ...]:
    """Briefs of one kind compute on the same device and in the same dtype."""
    return (
        tuple(card.supports_bfloat16 for card in plan_request.machine.cards[:1])
        if plan_request.machine
        else ()
    )


class GenerationEstimator:
    """Plans generation. It traces the model once for each kind of device."""

    def __init__(self, plan_request: PlanRequest, reporter: Reporter) -> None:
        self._reporter = reporter
        self._builders: dict[tuple[bool, ...], EngineBuilder] = {}
        self._first = self._builder(plan_request)
        self.setup = self._first.setup
        self.context_limit = self.setup.bundle.max_context
        self.weights_bytes = self.setup.traced_model.weights_bytes

    def _builder(self, plan_request: PlanRequest) -> EngineBuilder:
        kind = _kind(plan_request)
        options = plan_request.options
        machine = plan_request.machine
        if kind not in self._builders:
            with open_builder(
                plan_request.model, options, self._reporter, planning_only=True, machine=machine
            ) as builder:  # Planning starts no ranks, so the builder outlives the block.
                self._builders[kind] = builder
                return builder
        return self._builders[kind].with_options(options, machine)

    def require(self, plan: Plan) -> None:
        """Raise unless the plan for the user's own request can be carried out."""
        self._first.require(plan)

    def attempt(self, plan_request: PlanRequest) -> Outcome:
        builder = self._builder(plan_request)
        self.workload = workload_for(
            builder.setup, plan_request.prompt_tokens, plan_request.new_tokens, plan_request.rows
        )
        plan = builder.plan(replace(self.workload, is_served=plan_request.all_at_once))
        if plan_request.new_tokens:
            plan = replace(
                plan, command=f"{plan.command} --max-new-tokens {plan_request.new_tokens}"
            )
        fits = plan.fits and (plan.batch == plan_request.rows or not plan_request.all_at_once)
        return Outcome(
            plan,
            fits,
            fits and all(map(_is_resident, [m.plan for m in plan.layout.members] or [plan])),
        )


def _is_resident(plan: Plan) -> bool:
    layout = plan.layout
    near, slots = (
        (Tier.VRAM, layout.vram_slots) if plan.budget.vram else (Tier.RAM, layout.ram_slots)
    )
    return not slots and all(home is near for home in layout.kv.tiers)


class TrainingEstimator:
    """Plans training. It traces the model once for each kind of device and rank of adapter."""

    def __init__(self, plan_request: PlanRequest, reporter: Reporter) -> None:
        self._reporter = reporter
        self._setups: dict[object, TrainSetup] = {}
        self.setup = self._setup(plan_request)
        self.context_limit = self.setup.context_limit
        self.weights_bytes = self.setup.traced_model.weights_bytes

    def _setup(self, plan_request: PlanRequest) -> TrainSetup:
        train_config = plan_request.train_config
        assert train_config
        kind = (_kind(plan_request), train_config.lora)
        if kind not in self._setups:
            self._setups[kind] = prepare_training(
                plan_request.model,
                plan_request.options,
                train_config,
                self._reporter,
                planning_only=True,
                machine=plan_request.machine,
            )
        setup = self._setups[kind].with_options(plan_request.options, plan_request.machine)
        return setup.with_sizes(batch=train_config.batch, seq_len=train_config.seq_len)

    def require(self, plan: TrainPlan) -> None:
        """Raise unless the plan for the user's own request can be carried out."""
        require_trainable_plan(self.setup, plan)

    def attempt(self, plan_request: PlanRequest) -> Outcome:
        setup = self._setup(plan_request)
        ranks = training_ranks(plan_request.options, plan_request.machine)
        local = setup.environment.ranks_per_host(ranks)
        plan = plan_training(setup, _TYPICAL_DATA_BYTES, hosts=(ranks // local, local))
        options = replace(
            plan_request.options, ranks=ranks if ranks > 1 else plan_request.options.ranks
        )
        flags = filter(
            None,
            [
                options.flags(),
                as_flags(plan_request.train_config),
                as_flags(plan_request.loop_config),
            ],
        )
        arguments = " ".join(
            [f"train {shlex.quote(setup.bundle.source.name)} --data DATA --out DIR", *flags]
        )
        plan, near = (
            replace(plan, command=setup.environment.launch_command(arguments, ranks)),
            Tier.VRAM if setup.environment.gpu_info else Tier.RAM,
        )
        is_near = not plan.layout.offloads and all(
            t is near for tiers in plan.layout.tiers for t in tiers.values()
        )
        return Outcome(plan, plan.fits, plan.fits and is_near)


class EngineEstimator:
    """Named as `vllm`, or with its version as `vllm==0.6.3`."""

    def __init__(self, name: str, plan_request: PlanRequest, reporter: Reporter) -> None:
        match = re.fullmatch(
            rf"({'|'.join(_ENGINES)})(?:[=@ -]+v?(\d{{1,4}})\.(\d{{1,4}})\S*)?",
            name.strip().lower(),
        )
        if not match:
            raise InputError(f"--engine is {name!r}, and must be {' or '.join(_ENGINES)}.")
        if plan_request.options.evicts or (plan_request.options.is_lossy and match[1] != "vllm"):
            raise InputError(
                f"{match[1]} has no such KV cache. Leave out --kv-evict, --kv-keep and --kv-dtype."
            )
        if plan_request.options.quantizes:
            raise InputError(
                f"{match[1]} has no --quantize. Plan for what `outsize convert --quantize` writes instead."
            )
        self.name, self._version = match[1], (int(match[2]), int(match[3])) if match[2] else None
        self._options, self._reporter = plan_request.options, reporter
        self.model = read_dimensions(
            open_for_planning(
                plan_request.model,
                plan_request.options,
                reporter,
                is_elsewhere=bool(plan_request.machine),
            )
        )
        self.context_limit, self.weights_bytes = (
            self.model.context or 1 << 20,
            self.model.weights_bytes(2),
        )

    @cached_property
    def _here(self) -> Machine:
        gpu = choose_accelerator(self._options.device, ram_total_and_free()[1], self._reporter)
        cards = (
            [
                GpuInfo(0, gpu.name, gpu.total_bytes, gpu.free_bytes, gpu.supports_bfloat16),
                *other_cards(),
            ]
            if gpu
            else []
        )
        return Machine(
            "this machine",
            probe(gpu, nearest_folder(cache_folder())),
            tuple(cards),
            0,
            is_measured=True,
        )

    def attempt(self, plan_request: PlanRequest) -> Outcome:
        advice = _ENGINES[self.name](self._question(plan_request))
        fits = advice.fits and (
            advice.rows_at_once >= (plan_request.rows or 1) or not plan_request.all_at_once
        )
        return Outcome(advice, fits, fits)

    def _question(self, plan_request: PlanRequest) -> EngineQuery:
        options, train_config, machine = (
            plan_request.options,
            plan_request.train_config,
            plan_request.machine or self._here,
        )
        for name, value in {
            "prompt_tokens": plan_request.prompt_tokens,
            "max_new_tokens": plan_request.new_tokens,
            "batch": plan_request.rows,
        }.items():
            require_positive(name, value)
        if options.device == "cpu":
            machine = replace(machine, cards=(), hardware=replace(machine.hardware, gpu=None))
        if options.ranks and options.ranks > machine.gpus > 0:
            raise too_many_ranks(options.ranks, machine.gpus)
        if options.context and options.context > self.context_limit and not options.random_weights:
            raise InputError(
                f"--context is {options.context:,}, and {self.model.name} takes at most {self.context_limit:,} tokens."
            )
        ram_bytes, vram_bytes = (
            None
            if size is None or not total
            else parse_size(size, option=option, total_bytes=total)
            for option, size, total in (
                ("--ram", options.ram, machine.hardware.cpu.total_bytes),
                (
                    "--vram",
                    options.vram,
                    min((card.total_bytes for card in machine.cards), default=0),
                ),
            )
        )
        return EngineQuery(
            model=self.model,
            machine=machine,
            rows=train_config.batch if train_config else plan_request.rows or 1,
            prompt_tokens=train_config.seq_len or DEFAULT_SEQ_LEN
            if train_config
            else plan_request.prompt_tokens or 64,
            new_tokens=plan_request.new_tokens or DEFAULT_NEW_TOKENS,
            context_tokens=options.context,
            dtype=options.dtype,
            ranks=options.ranks,
            parallel=options.parallel,
            ram_bytes=ram_bytes,
            vram_bytes=vram_bytes,
            packs_kv=options.is_lossy,
            version=self._version,
            trains=bool(train_config),
            lora=train_config.lora if train_config else None,
        )
