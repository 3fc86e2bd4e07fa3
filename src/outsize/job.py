"""Gathers what the planner needs from the checkpoint and the machine, and starts the engine on its plan."""

import gc
import hashlib
import os
import shlex
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from outsize.checkpoint.files import Files
from outsize.checkpoint.folder import FORMATS, read_json
from outsize.checkpoint.source import open_source
from outsize.device import host
from outsize.device.choose import choose_accelerator
from outsize.errors import BudgetError, InputError
from outsize.generate.answer import Answer
from outsize.generate.engine import Engine, Machine
from outsize.generate.sampling import Sampling
from outsize.generate.text import TextStream
from outsize.generate.tokenizer import Prompt, Tokenizer
from outsize.hardware import limits
from outsize.hardware.probe import cache_folder, cpu_kernels, probe, ram_total_and_free
from outsize.kernels.choose import gpu_kernels
from outsize.model import config as configs
from outsize.model.blueprint import Blueprint
from outsize.model.routes import Route, routes_for
from outsize.options import Options, require_positive
from outsize.planner.inputs import Footprint, Job
from outsize.planner.kv import EVICTION_STEP
from outsize.planner.plan import Plan
from outsize.planner.planner import make_plan, slab_bytes
from outsize.planner.shortfall import describe_shortfall
from outsize.reporter import Reporter
from outsize.units import GiB, format_size, parse_size
from outsize.workload import Workload, measure_overheads

DEFAULT_NEW_TOKENS = 512
_SMALLEST_CHUNK = 64
_UNTELLING = "_", "transformers_version"
_UNSTATED_CONTEXT = 1 << 20
_OPEN_CONTEXTS = range(512, 8192)  # where the context starts when no prompt or option sets it


class Preparation:
    """Everything short of reading weights. For `planning_only`, a config is enough, and the budget may be imaginary."""

    def __init__(self, model: str | Path, options: Options, reporter: Reporter, *, planning_only: bool = False) -> None:
        self.options, self._reporter, self._planning_only = options, reporter, planning_only
        host.steady_allocator()
        self._earlier_peak = host.peak_resident_bytes()
        self._asked_ram_bytes = self._ram_budget()
        self.source = open_source(model, options.download_dir, reporter)
        self.config = configs.read_config(self.source)
        routes = routes_for(self.config.model_type)
        self.context_limit = self._context_limit()
        index = None if options.random_weights else self.source.index() or None
        if index is None and not (options.random_weights or planning_only):
            raise InputError(f"{model} has no weights ({FORMATS}). To try it without them, add --random-weights.")
        self._is_random = index is None
        self._read_text_files()

        self.gpu = choose_accelerator(options.device, self._asked_ram_bytes, reporter)
        if options.vram is not None and not self.gpu:
            reporter.warn("--vram is ignored, since the job runs on the CPU.")
        self._scratch = Path(options.scratch or cache_folder()).expanduser().absolute()
        weight_file = Path(next(iter(index.values())).file) if index else None
        folder = _nearest_folder(self._scratch) if options.random_weights else self.source.path
        local = weight_file if weight_file and weight_file.exists() else folder
        self.hardware = probe(self.gpu, local)
        if not self.gpu and not self.hardware.kernels:
            reporter.warn(
                "The native kernels are not built, so this is the slower path. Reinstall with a C++ compiler."
            )
        stored = Counter[torch.dtype]()
        for extent in (index or {}).values():
            stored[extent.dtype] += extent.num_bytes
        dtype = self._choose_dtype(max(stored, key=stored.__getitem__, default=None))
        self.blueprint = Blueprint(self.source.name, self.config, index, dtype, routes, slab_bytes(self.hardware))
        self._check_lossy_options()
        peak_bytes = host.peak_resident_bytes()
        self._startup_peak = peak_bytes if peak_bytes > self._earlier_peak else 0  # else it is the caller's own

    def _ram_budget(self) -> int:
        total_bytes, free_bytes = ram_total_and_free()
        if self.options.ram is None:
            return free_bytes - min(free_bytes // 16, 2 * GiB)
        return parse_size(self.options.ram, option="--ram", total_bytes=total_bytes)

    def _context_limit(self) -> int:
        asked = self.options.context
        if asked and self.options.random_weights:
            configs.stretch_context(self.config, asked)
        limit = configs.context_limit(self.config)
        if asked and limit and asked > limit and not self.options.random_weights:
            raise InputError(f"--context is {asked:,}, and {self.source.name} takes at most {limit:,} tokens.")
        return asked or limit or _UNSTATED_CONTEXT

    def _read_text_files(self) -> None:
        options, path = self.options, self.source.path / "generation_config.json"
        source = (
            open_source(options.tokenizer, options.download_dir, self._reporter) if options.tokenizer else self.source
        )
        self.tokenizer = Tokenizer(
            source, self.config, own=source is self.source, random_weights=options.random_weights
        )
        settings = read_json(path) if path.exists() else {}
        try:
            self.sampling = Sampling.from_generation_config(settings)
        except (InputError, TypeError) as error:
            raise InputError(f"{path} is not valid: {error}") from None
        text = self.config.get_text_config(decoder=True)
        stated = settings.get("eos_token_id", getattr(self.config, "eos_token_id", getattr(text, "eos_token_id", None)))
        self.eos_ids = {*(stated if isinstance(stated, list) else [stated])} - {None}
        if self.tokenizer.eos_id is not None and (self.tokenizer.has_chat_template or not self.eos_ids):
            self.eos_ids.add(self.tokenizer.eos_id)  # a chat model's config often names only the base model's

    def _choose_dtype(self, stored: torch.dtype | None) -> torch.dtype:
        if self.options.dtype != "auto":
            asked: torch.dtype = getattr(torch, self.options.dtype)
            return asked
        usable = stored if stored in (torch.bfloat16, torch.float16) else None
        dtype = configs.stated_dtype(self.config) or usable or torch.float32
        if dtype is torch.bfloat16 and self.gpu and not self.gpu.supports_bfloat16:
            self._reporter.warn(
                f"The {self.gpu.name} has no bfloat16, so it computes in float32, which cannot overflow."
            )
            return torch.float32
        return dtype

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
            self._reporter.warn("--kv-keep has no effect, since every layer keeps only its window anyway.")
        job = Job(
            context_tokens, workload.usual_prompt, options.io, options.random_weights, workload.usual_answer,
            workload.rows, kept_tokens=(most_kept, usually_kept) if most_kept and usually_kept else None,
            snapshots=blueprint.route in (Route.GENERAL, Route.OWN_ATTENTION) and (batched or workload.is_open),
        )  # fmt: skip
        download_bytes, budget = 0 if self._is_random else self.source.download_bytes(), self._budget()
        overheads = measure_overheads(workload, blueprint, options, self.hardware, self.gpu, self._startup_peak)
        plan = make_plan(shapes, job, self.hardware, overheads, budget)
        free = Footprint(self.hardware.cpu.free_bytes, (self.gpu.free_bytes,) if self.gpu else (), budget.disk)
        if plan.fits and not plan.planned_peak.within(free):
            found = f"{format_size(free.ram)} of RAM" + "".join(f" and {format_size(n)} of VRAM" for n in free.vram)
            self._reporter.warn(f"The budget is more than is free here ({found}), and a run keeps to what is.")
            if not self._planning_only:
                vram = tuple(min(asked, there * 15 // 16) for asked, there in zip(budget.vram, free.vram, strict=True))
                budget = Footprint(min(budget.ram, free.ram * 15 // 16), vram, budget.disk)
                plan = make_plan(shapes, job, self.hardware, overheads, budget)
        name = shlex.quote(self.source.name)
        command = f"outsize batch {name} prompts.jsonl -o answers.jsonl" if batched else f"outsize run {name}"
        command += f" {options.flags()}".rstrip() + " --random-weights" * (self._is_random > options.random_weights)
        return replace(plan, download_bytes=download_bytes, command=command)

    def _budget(self) -> Footprint:
        options, vram = self.options, []
        if gpu := self.gpu:
            asked = gpu.free_bytes - min(gpu.free_bytes // 32, GiB) if options.vram is None else options.vram
            vram = [parse_size(asked, option="--vram", total_bytes=gpu.total_bytes)]
        folder = _nearest_folder(self._scratch)
        disk = shutil.disk_usage(folder)
        disk_bytes = 0 if limits.is_in_ram(folder) else max(0, disk.free - GiB)
        if not self._is_random and folder.stat().st_dev == self.source.path.stat().st_dev:
            disk_bytes = max(0, disk_bytes - self.source.download_bytes())
        if options.disk is not None:
            disk_bytes = min(disk_bytes, parse_size(options.disk, option="--disk", total_bytes=disk.total))
        return Footprint(self._asked_ram_bytes, tuple(vram), disk_bytes)

    def require(self, plan: Plan) -> None:
        """Raises unless the plan can be carried out."""
        lacks_only_disk = replace(plan.planned_peak, disk=0).within(plan.budget)
        if not plan.fits and lacks_only_disk and limits.is_in_ram(_nearest_folder(self._scratch)):
            raise BudgetError(f"Files in {self._scratch} are kept in RAM. Give --scratch a folder on a disk.")
        if not plan.fits:
            raise BudgetError(describe_shortfall(self.source.name, plan))
        if plan.download_bytes:
            self.source.check_space()
        if plan.planned_peak.disk and not os.access(_nearest_folder(self._scratch), os.W_OK):
            raise InputError(f"Cannot write to {self._scratch}. Choose another --scratch.")

    def download(self) -> None:
        if not self._is_random and self.source.download():
            self.blueprint.locate(self.source.index())
            gc.collect()
            host.trim_heap()

    def identity(self) -> list[Any]:
        """What tells this model from another, wherever it lies: its config, tokenizer and a little of each tensor."""
        config = {k: v for k, v in read_json(self.source.path / "config.json").items() if not k.startswith(_UNTELLING)}
        samples, data = hashlib.sha256(), torch.empty(64, dtype=torch.uint8)
        extents = [] if self._is_random else [extent for _, extent in sorted(self.source.index().items())]
        with Files({extent.file for extent in extents}) as files:
            for extent in extents:
                sample = data[: (extent.num_bytes + 1) // 2]
                files[extent.file].read(extent.offset + extent.num_bytes // 2, sample)
                samples.update(sample.numpy().data)
        return [config, self.tokenizer.identity(), samples.hexdigest()]

    def start(self, plan: Plan) -> Engine:
        self.require(plan)
        self.download()
        gpu, threads = self.gpu, self.hardware.threads
        beside_gpu = cpu_kernels(threads) if gpu and plan.layout.kv.attends_on_cpu else None
        machine = Machine(gpu_kernels(gpu) if gpu else cpu_kernels(threads), beside_gpu, gpu, self._scratch)
        return Engine(self.blueprint, plan, self.options, machine, self._reporter)

    def measured_peak(self, engine: Engine) -> Footprint:
        vram = (self.gpu.peak_bytes(),) if self.gpu else ()
        return Footprint(host.peak_resident_bytes(), vram, engine.disk_bytes())


def _nearest_folder(path: Path) -> Path:
    """The scratch folder is made only if it is needed."""
    found = next(folder for folder in (path, *path.parents) if folder.exists())
    if not found.is_dir():
        raise InputError(f"Cannot use {path} as --scratch: {found} is not a folder.")
    return found
