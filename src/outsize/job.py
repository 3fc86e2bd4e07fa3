"""Plans generation, and starts the engine on its plan."""

import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path

from outsize.basis import Basis
from outsize.device import host
from outsize.errors import InputError
from outsize.generate.answer import Answer
from outsize.generate.engine import Engine, Machine
from outsize.generate.sampling import Sampling
from outsize.generate.text import TextStream
from outsize.generate.tokenizer import Prompt
from outsize.hardware.probe import cpu_kernels
from outsize.kernels.choose import gpu_kernels
from outsize.model.routes import Route
from outsize.options import Options, require_positive
from outsize.planner.inputs import Footprint, Job
from outsize.planner.kv import EVICTION_STEP
from outsize.planner.plan import Plan
from outsize.planner.planner import make_plan
from outsize.planner.shortfall import describe_shortfall
from outsize.reporter import Reporter
from outsize.workload import Workload, measure_overheads

DEFAULT_NEW_TOKENS = 512
_SMALLEST_CHUNK = 64
_OPEN_CONTEXTS = range(512, 8192)  # where the context starts when no prompt or option sets it


class Preparation(Basis):
    def __init__(self, model: str | Path, options: Options, reporter: Reporter, *, planning_only: bool = False) -> None:
        super().__init__(model, options, reporter, planning_only=planning_only)
        self._check_lossy_options()

    def _check_lossy_options(self) -> None:
        options, usage, name = self.options, self.blueprint.usage, self.config.model_type
        if options.is_lossy and self.blueprint.route is not Route.PACKED:
            raise InputError(f"{name} models keep a cache of their own, so --kv-dtype and --kv-keep cannot be used.")
        if options.evicts and (usage.has_alibi or usage.shares_kv):
            reason = "use ALiBi" if usage.has_alibi else "share keys between layers"
            raise InputError(f"{name} models {reason}, so --kv-evict and --kv-keep cannot be used.")

    def answer(self, prompt: Prompt, raw: bool, sampling: Sampling, context_tokens: int | None = None) -> Answer:
        """A request whose answer ends at the context, if not before."""
        tokenizer, context_tokens = self.tokenizer, context_tokens or self.context_limit
        token_ids = tokenizer.encode(prompt, raw=raw, most_tokens=context_tokens - 1)
        continues = isinstance(prompt[0], int) or (isinstance(prompt, str) and (raw or not tokenizer.has_chat_template))
        text = TextStream(tokenizer.decode, sampling.stop_strings, token_ids[-4:] if continues else ())
        new_tokens = min(sampling.max_new_tokens or DEFAULT_NEW_TOKENS, context_tokens - len(token_ids))
        return Answer(token_ids, new_tokens, sampling, self.eos_ids, text)

    def workload(self, prompt_tokens: int | None, new_tokens: int | None, rows: int | None = None) -> Workload:
        """Prompts and answers of these lengths."""
        for name, value in {"prompt_tokens": prompt_tokens, "max_new_tokens": new_tokens, "batch": rows}.items():
            require_positive(name, value)
        limit = self.context_limit
        if prompt_tokens and prompt_tokens >= limit:
            raise InputError(f"--prompt-tokens is {prompt_tokens:,}, and the context is {limit:,} with the answer.")
        prompt_tokens = prompt_tokens or min(64, max(1, limit - 1))
        new_tokens = max(
            1, min(new_tokens or self.sampling.max_new_tokens or DEFAULT_NEW_TOKENS, limit - prompt_tokens)
        )
        context_tokens = self.options.context or prompt_tokens + new_tokens
        return Workload(context_tokens, prompt_tokens, prompt_tokens, new_tokens, rows or 1)

    def open_workload(self) -> Workload:
        """Whatever prompts may come. The KV cache gets a quarter of what is spare, or half what the weights leave."""
        if self.options.context:
            return Workload.any_prompt(self.options.context)
        shortest = self.plan(Workload.any_prompt(min(self.context_limit, _OPEN_CONTEXTS.start)))
        budget, least = shortest.budget, shortest.minimum
        spare_bytes = budget.vram[0] - least.vram[0] if self.gpu else budget.ram - least.ram
        kv_bytes = max(0, spare_bytes // 4, (spare_bytes - shortest.weights_bytes) // 2)
        num_tokens = _OPEN_CONTEXTS.start + kv_bytes // max(1, shortest.kv_bytes_per_token) // 64 * 64
        return Workload.any_prompt(min(num_tokens, _OPEN_CONTEXTS.stop, self.context_limit))

    def _chunk_sizes(self, workload: Workload) -> range:
        route, most = self.blueprint.route, 2048 if self.gpu else 1024
        if route is Route.UNCHUNKED:
            return range(workload.longest_prompt, workload.longest_prompt + 1)
        if workload.rows == 1:
            most = min(workload.longest_prompt, EVICTION_STEP if self.options.evicts else most)
        elif route is not Route.PACKED:
            most = min(workload.context_tokens, most)
        return range(min(most, EVICTION_STEP if self.options.evicts else _SMALLEST_CHUNK), most + 1)

    def plan(self, workload: Workload) -> Plan:
        options, blueprint, batched = self.options, self.blueprint, workload.rows > 1
        context_tokens, sizes = workload.context_tokens, self._chunk_sizes(workload)
        shapes = blueprint.shapes(context_tokens, sizes, options, batched=batched, scores=workload.scores)
        most_kept, usually_kept = map(options.kept_tokens, (workload.longest_prompt, workload.usual_prompt))
        if options.evicts and not any(layer.tally_bytes for layer in shapes.kv_layers):
            self.reporter.warn("--kv-keep has no effect, since every layer keeps only its window anyway.")
        job = Job(
            context_tokens, workload.usual_prompt, options.io, options.random_weights, workload.usual_answer,
            workload.rows, kept_tokens=(most_kept, usually_kept) if most_kept and usually_kept else None,
            snapshots=blueprint.route in (Route.GENERAL, Route.OWN_ATTENTION) and (batched or workload.is_open),
        )  # fmt: skip
        overheads = measure_overheads(workload, blueprint, options, self.hardware, self.gpu, self._startup_peak)
        plan = self._plan_within_what_is_free(partial(make_plan, shapes, job, self.hardware, overheads))
        name = shlex.quote(self.source.name)
        command = f"outsize batch {name} prompts.jsonl -o answers.jsonl" if batched else f"outsize run {name}"
        command += f" {options.flags()}".rstrip() + " --random-weights" * (self._is_random > options.random_weights)
        return replace(plan, download_bytes=self._download_bytes(), command=command)

    def require(self, plan: Plan) -> None:
        self._require(plan, describe_shortfall)

    def start(self, plan: Plan) -> Engine:
        self.require(plan)
        self.download()
        gpu, threads = self.gpu, self.hardware.threads
        beside_gpu = cpu_kernels(threads) if gpu and plan.layout.kv.attends_on_cpu else None
        machine = Machine(gpu_kernels(gpu) if gpu else cpu_kernels(threads), beside_gpu, gpu, self.scratch)
        return Engine(self.blueprint, plan, self.options, machine, self.reporter)

    def measured_peak(self, engine: Engine) -> Footprint:
        vram = (self.gpu.peak_bytes(),) if self.gpu else ()
        return Footprint(host.peak_resident_bytes(), vram, engine.disk_bytes())
