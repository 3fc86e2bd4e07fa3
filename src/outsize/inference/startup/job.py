"""Plans generation, and starts the engine on its plan."""

import shlex
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import torch

from outsize.backend.device import host
from outsize.backend.device.cuda import other_cards
from outsize.distributed.peaks import RankPeak, sum_peaks
from outsize.distributed.processes import threads_each
from outsize.distributed.rank_info import RankInfo, is_launched, shared_rank_info, too_many_ranks
from outsize.distributed.worker_group import WorkerGroup
from outsize.errors import InputError
from outsize.inference.engine import Engine
from outsize.inference.generation_request import GenerationRequest
from outsize.inference.parallel.distributed_executor import DistributedExecutor
from outsize.inference.parallel.parallel_planner import ParallelPlanner, SimulatedRanks
from outsize.inference.sampling import SamplingParams
from outsize.inference.startup.basis import Basis
from outsize.inference.startup.draft_model import DraftModel
from outsize.inference.startup.worker import Worker
from outsize.inference.startup.workload import Workload
from outsize.inference.tokenizer.detokenizer import Detokenizer
from outsize.inference.tokenizer.tokenizer import Prompt
from outsize.model.compatibility import ExecutionMode
from outsize.options import Options, require_positive
from outsize.planner.catalog.machines import Machine
from outsize.planner.gpu_info import GpuInfo
from outsize.planner.inputs import InferenceJob, MemoryUsage, ShardSpec
from outsize.planner.plan import Plan
from outsize.planner.planner import make_plan
from outsize.planner.shortfall import describe_shortfall
from outsize.utils.host_limits import core_quota
from outsize.utils.reporter import Reporter

DEFAULT_NEW_TOKENS = 512
_OPEN_CONTEXTS = range(512, 8192)  # where the context starts when no prompt or option sets it


def affordable_kv_tokens(plan: Plan) -> int:
    """The KV cache gets a quarter of what is spare, or half what the weights leave."""
    budget, least = plan.budget, plan.minimum
    spare_bytes = sum(budget.vram) - sum(least.vram) if budget.vram else budget.ram - least.ram
    kv_bytes = max(0, spare_bytes // 4, (spare_bytes - plan.weights_bytes) // 2)
    return kv_bytes // max(1, plan.kv_bytes_per_token) // 64 * 64


class Preparation(Basis):
    """On rank 0. Close it, since it may have started other ranks. A `workers` that is given stays the caller's."""

    def __init__(
        self,
        model: str | Path,
        options: Options,
        reporter: Reporter,
        *,
        planning_only: bool = False,
        workers: WorkerGroup | None = None,
        machine: Machine | None = None,
    ) -> None:
        self._workers, self._crew = workers, cast(DistributedExecutor | None, None)
        self._drafts: dict[object, DraftModel] = {}
        with ExitStack() as stack:
            if not (workers or planning_only) and (
                place := shared_rank_info(options.ranks, by_default=False)
            ):
                self._workers = stack.enter_context(closing(WorkerGroup.join(place, reporter)))
            shares_cores = (options.ranks or 1) > 1 and not self._workers
            with (
                host.using_threads(threads_each(options.ranks or 1, core_quota()))
                if shares_cores
                else nullcontext()
            ):
                super().__init__(
                    model, options, reporter, planning_only=planning_only, machine=machine
                )
            self._worker = Worker(self)
            self._splitter = ParallelPlanner(self, self._worker)
            self._take_options()
            self._resources = stack.pop_all()

    def reconsider(self, options: Options, machine: Machine | None) -> None:
        self.imagine(options, machine)
        self._take_options()

    def _take_options(self) -> None:
        self._check_lossy_options()
        if self.options.has_draft and self.options.draft not in self._drafts:
            self._drafts[self.options.draft] = DraftModel(self, self._planning_only)
        self._cards = self._usable_cards()
        self._count = self.options.ranks or (None if self._cards else 1)
        """Of ranks. Left open, the first plan that fits settles it."""
        self._check_ranks()

    def _usable_cards(self) -> list[GpuInfo]:
        """Besides our own. Unasked, none that lacks the model's dtype, and none that a launcher gave to others."""
        if self.machine and self.card:
            return list(self.machine.cards * self.machine.hosts)[1:]
        if not self.gpu or self._workers or (is_launched() and not self.options.ranks):
            return []
        needs_bfloat16 = self.traced_model.dtype is torch.bfloat16 and not self.options.ranks
        return [card for card in other_cards() if card.supports_bfloat16 or not needs_bfloat16]

    def _check_ranks(self) -> None:
        count, gpus = self._count, len(self._cards) + 1
        if count and self.card and not self._workers and count > gpus:
            raise too_many_ranks(count, gpus)
        if count and count > 1:
            self._splitter.require(count)
        elif count and self.options.parallel != "auto":
            self.reporter.warn("--parallel is ignored, since there is one rank.")

    def _check_lossy_options(self) -> None:
        options, usage, name = self.options, self.traced_model.usage, self.config.model_type
        if options.is_lossy and self.traced_model.mode is not ExecutionMode.PACKED:
            raise InputError(
                f"{name} models keep a cache of their own, so --kv-dtype and --kv-keep cannot be used."
            )
        if options.evicts and (usage.has_alibi or usage.lent_layers):
            reason = "use ALiBi" if usage.has_alibi else "share keys between layers"
            raise InputError(f"{name} models {reason}, so --kv-evict and --kv-keep cannot be used.")

    def answer(
        self, prompt: Prompt, raw: bool, sampling: SamplingParams, context_tokens: int | None = None
    ) -> GenerationRequest:
        """A request whose answer ends at the context, if not before."""
        tokenizer, context_tokens = self.tokenizer, context_tokens or self.context_limit
        token_ids = tokenizer.encode(
            prompt, raw=raw, max_num_tokens=context_tokens - 1, think=not sampling.no_think
        )
        continues = isinstance(prompt[0], int) or (
            isinstance(prompt, str) and (raw or not tokenizer.has_chat_template)
        )
        text = Detokenizer(
            tokenizer.decode, sampling.stop_strings, token_ids[-4:] if continues else ()
        )
        new_tokens = min(
            sampling.max_new_tokens or DEFAULT_NEW_TOKENS, context_tokens - len(token_ids)
        )
        return GenerationRequest(token_ids, new_tokens, sampling, self.eos_ids, text)

    def workload(
        self, prompt_tokens: int | None, new_tokens: int | None, rows: int | None = None
    ) -> Workload:
        """Prompts and answers of these lengths."""
        for name, value in {
            "prompt_tokens": prompt_tokens,
            "max_new_tokens": new_tokens,
            "batch": rows,
        }.items():
            require_positive(name, value)
        limit = self.context_limit
        if prompt_tokens and prompt_tokens >= limit:
            raise InputError(
                f"--prompt-tokens is {prompt_tokens:,}, and the context is {limit:,} with the answer."
            )
        prompt_tokens = prompt_tokens or min(64, max(1, limit - 1))
        new_tokens = max(
            1,
            min(
                new_tokens or self.sampling.max_new_tokens or DEFAULT_NEW_TOKENS,
                limit - prompt_tokens,
            ),
        )
        context_tokens = self.options.context or prompt_tokens + new_tokens
        return Workload(context_tokens, prompt_tokens, prompt_tokens, new_tokens, rows or 1)

    def open_workload(self) -> Workload:
        """Whatever prompts may come."""
        if self.options.context:
            return Workload.any_prompt(self.options.context)
        shortest = self.plan(Workload.any_prompt(min(self.context_limit, _OPEN_CONTEXTS.start)))
        num_tokens = _OPEN_CONTEXTS.start + affordable_kv_tokens(shortest)
        return Workload.any_prompt(min(num_tokens, _OPEN_CONTEXTS.stop, self.context_limit))

    def plan(self, workload: Workload) -> Plan:
        """Unless it is only planning, a plan that fits on several ranks starts them, and is made again with them."""
        options, name = self.options, shlex.quote(self.source.name)
        if options.evicts and not any(
            layer.tally_bytes for layer in self._worker.shapes(ShardSpec(), workload).kv_layers
        ):
            self.reporter.warn(
                "--kv-keep has no effect, since every layer keeps only its window anyway."
            )
        draft = self._drafts[options.draft].plan(workload) if options.has_draft else None
        job, workload = (
            self._job(workload, draft),
            replace(workload, draft=draft.planned_peak if draft else None),
        )
        plan = None if self._workers else self._plan_from_here(workload, job)
        if plan is None or (plan.ranks > 1 and plan.fits and not self._planning_only):
            crew = self._crew or self._gather_crew(plan.ranks if plan else 0)
            to_start_bytes = (
                plan.minimum.ram if plan else 0
            )  # with less, the ranks would not have been started
            plan = self._splitter.plan(crew, crew.count, workload, job)
            plan = replace(
                plan, minimum=replace(plan.minimum, ram=max(plan.minimum.ram, to_start_bytes))
            )
        if plan.fits and not self._planning_only:
            self._count = plan.ranks
        arguments = (
            f"batch {name} prompts.jsonl -o answers.jsonl" if job.rows > 1 else f"run {name}"
        )
        lacks_weights = self._is_random and not (options.random_weights or self.is_bundled)
        arguments += f" {options.flags()}".rstrip() + " --random-weights" * lacks_weights
        download_bytes = self.download_bytes() + (draft.download_bytes if draft else 0)
        plan = replace(plan, layout=replace(plan.layout, draft=draft))
        return replace(
            plan, download_bytes=download_bytes, command=self.launched(arguments, plan.ranks)
        )

    def _job(self, workload: Workload, draft: Plan | None) -> InferenceJob:
        options, batched = self.options, workload.rows > 1
        max_kept, typical_kept = map(
            options.kept_tokens, (workload.longest_prompt, workload.typical_prompt)
        )
        return InferenceJob(
            workload.context_tokens,
            workload.typical_prompt,
            options.io,
            options.random_weights,
            workload.typical_answer,
            workload.rows,
            kept_tokens=(max_kept, typical_kept) if max_kept and typical_kept else None,
            snapshots=self.traced_model.mode in (ExecutionMode.GENERAL, ExecutionMode.OWN_ATTENTION)
            and (batched or workload.is_open),
            is_served=workload.is_served,
            draft_seconds=1 / draft.tokens_per_second if draft else None,
            speculates=options.draft != "none"
            and not options.evicts
            and self.traced_model.mode is not ExecutionMode.UNCHUNKED,
        )

    def _plan_from_here(self, workload: Workload, job: InferenceJob) -> Plan:
        """Any other ranks are imagined."""
        count, worker = self._count, self._worker
        if count and count > 1:
            return self._splitter.plan(
                SimulatedRanks(self, worker, count, self._cards), count, workload, job
            )
        problem = (
            worker.shapes(ShardSpec(), workload),
            job,
            self.hardware,
            worker.overheads(workload),
        )
        alone = self.plan_within_what_is_free(
            partial(make_plan, *problem), self.budget(), self.free()
        )
        return alone if count else self._splitter.choose_count(alone, self._cards, workload, job)

    def _gather_crew(self, count: int) -> DistributedExecutor:
        gpus = []
        if not self._workers:
            gpus = (
                [self.gpu.torch_device.index, *(card.number for card in self._cards)]
                if self.gpu
                else []
            )
            self._workers = self._resources.enter_context(
                closing(WorkerGroup.spawn(count, core_quota(), self.reporter))
            )
        self._crew = DistributedExecutor(self._workers, self, self._worker, gpus)
        return self._crew

    def require(self, plan: Plan) -> None:
        self._require(plan, describe_shortfall)

    def start(self, plan: Plan) -> Engine:
        self.require(plan)
        if plan.layout.draft:
            self._drafts[self.options.draft].download()
        if self._crew:
            engine = self._crew.start(plan)
        else:
            self._worker.download()
            engine = Engine(
                self._worker.load(ShardSpec(), plan, self.reporter),
                plan,
                self.options,
                self.reporter,
            )
        with ExitStack() as undo:
            undo.callback(engine.close)
            if draft := plan.layout.draft:
                engine.add_draft(
                    partial(
                        self._drafts[self.options.draft].start, replace(draft, budget=plan.budget)
                    )
                )
            undo.pop_all()
        return engine

    def measured_peak(self, engine: Engine) -> MemoryUsage:
        if self._crew:
            peak = self._crew.measured_peak(engine)
        else:
            peak = sum_peaks([RankPeak.own(RankInfo(), self.gpu, engine.runner.disk_bytes())])
        return replace(peak, disk=peak.disk + self.made_cache_bytes)

    def close(self) -> None:
        """Ends any other ranks."""
        self._resources.close()
