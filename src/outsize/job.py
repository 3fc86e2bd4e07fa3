"""Gathers what the planner needs from the checkpoint and the machine, and starts the engine on its plan."""

import gc
import shlex
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

from outsize.checkpoint.folder import FORMATS, read_json
from outsize.checkpoint.source import open_source
from outsize.device import host
from outsize.device.choose import choose_accelerator
from outsize.errors import BudgetError, InputError
from outsize.generate.engine import Engine
from outsize.generate.sampling import BYTES_PER_VOCABULARY_ENTRY, Sampling
from outsize.generate.tokenizer import BYTES_PER_PROMPT_TOKEN, Tokenizer
from outsize.hardware import limits
from outsize.hardware.probe import cache_folder, cpu_kernels, probe, ram_total_and_free
from outsize.kernels import compiled, portable
from outsize.model import config as configs
from outsize.model.blueprint import Blueprint
from outsize.model.routes import Route, routes_for
from outsize.options import Options
from outsize.planner.inputs import Footprint, Job, Overheads
from outsize.planner.plan import Plan
from outsize.planner.planner import make_plan, slab_bytes
from outsize.planner.shortfall import describe_shortfall
from outsize.reporter import Reporter
from outsize.units import GiB, KiB, MiB, format_size, parse_size

_UNSTATED_CONTEXT = 1 << 20
_OPEN_CONTEXTS = range(512, 8192)  # where the context starts when no prompt or option sets it

# What a run adds to the process that tracing cannot see, measured with benchmarks/bounds.py.
_CODE_BYTES = 14 * MiB  # pages of torch's libraries that are first touched, small objects, reader threads
_THREAD_BYTES = 256 * KiB
_MODULE_BYTES = 256 * KiB  # for each block's Python objects
_SLAB_BYTES = 2 * KiB
_GENERAL_PATH_BYTES = 32 * MiB  # the scratch and caches of torch's own matmul, convolution and attention
_CUDA_CODE_BYTES = 256 * MiB  # kernels are loaded on first use, into RAM and VRAM alike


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
        self._scratch = self._scratch_folder() if options.random_weights else None
        weight_file = Path(next(iter(index.values())).file) if index else None
        local = weight_file if weight_file and weight_file.exists() else self._scratch or self.source.path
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
        self.vocabulary_size: int = text.vocab_size
        stated = settings.get("eos_token_id", getattr(self.config, "eos_token_id", getattr(text, "eos_token_id", None)))
        self.eos_ids = {*(stated if isinstance(stated, list) else [stated])} - {None}
        if self.tokenizer.eos_id is not None and (self.tokenizer.has_chat_template or not self.eos_ids):
            self.eos_ids.add(self.tokenizer.eos_id)  # a chat model's config often names only the base model's

    def _scratch_folder(self) -> Path:
        folder = Path(self.options.scratch or cache_folder()).expanduser()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot use {folder} as --scratch: {error.strerror}.") from None
        return folder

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

    def plan(self, prompt_tokens: int | None = None, new_tokens: int | None = None) -> Plan:
        """For one prompt and answer of these lengths or, with neither, for whatever prompts may come."""
        if prompt_tokens is None:
            context_tokens = self.options.context or self._open_context()
            return self.plan_context(context_tokens)
        context_tokens = self.options.context or min(self.context_limit, prompt_tokens + (new_tokens or 1))
        return self._plan(context_tokens, prompt_tokens, text_tokens=0)

    def plan_context(self, context_tokens: int) -> Plan:
        return self._plan(context_tokens, max(1, context_tokens - 1), text_tokens=context_tokens)

    def _open_context(self) -> int:
        """The KV cache gets a quarter of the spare memory, or all that the weights leave."""
        shortest = self.plan_context(min(self.context_limit, _OPEN_CONTEXTS.start))
        budget, least = shortest.budget, shortest.minimum
        spare_bytes = budget.vram[0] - least.vram[0] if self.gpu else budget.ram - least.ram
        kv_bytes = max(0, spare_bytes // 4, (spare_bytes - shortest.weights_bytes) // 2)
        num_tokens = _OPEN_CONTEXTS.start + kv_bytes // max(1, shortest.kv_bytes_per_token) // 64 * 64
        return min(num_tokens, _OPEN_CONTEXTS.stop, self.context_limit)

    def _plan(self, context_tokens: int, prompt_tokens: int, text_tokens: int) -> Plan:
        shapes = self.blueprint.shapes(context_tokens, prompt_tokens, most_chunk_tokens=2048 if self.gpu else 1024)
        job = Job(context_tokens, prompt_tokens, self.options.io, uses_scratch=self._scratch is not None)
        download_bytes = 0 if self._is_random else self.source.download_bytes()
        overheads, budget = self._overheads(text_tokens), self._budget()
        plan = make_plan(shapes, job, self.hardware, overheads, budget)
        free = Footprint(self.hardware.cpu.free_bytes, (self.gpu.free_bytes,) if self.gpu else (), budget.disk)
        if plan.fits and not plan.planned_peak.within(free):
            found = f"{format_size(free.ram)} of RAM" + "".join(f" and {format_size(n)} of VRAM" for n in free.vram)
            self._reporter.warn(f"The budget is more than is free here ({found}), and a run keeps to what is.")
            if not self._planning_only:
                vram = tuple(min(asked, there * 15 // 16) for asked, there in zip(budget.vram, free.vram, strict=True))
                budget = Footprint(min(budget.ram, free.ram * 15 // 16), vram, budget.disk)
                plan = make_plan(shapes, job, self.hardware, overheads, budget)
        command = f"outsize run {shlex.quote(self.source.name)} {self.options.flags()}".rstrip()
        if self._is_random and not self.options.random_weights:
            command += " --random-weights"
        return replace(plan, download_bytes=download_bytes, command=command)

    def _overheads(self, text_tokens: int) -> Overheads:
        gc.collect()
        host.trim_heap()
        blueprint, threads = self.blueprint, self.hardware.threads
        runtime_bytes = host.resident_bytes() + _CODE_BYTES + threads * _THREAD_BYTES
        runtime_bytes += len(blueprint.usage.blocks) * _MODULE_BYTES + len(blueprint.shares) * _SLAB_BYTES
        runtime_bytes += self.vocabulary_size * BYTES_PER_VOCABULARY_ENTRY + text_tokens * BYTES_PER_PROMPT_TOKEN
        if self.gpu:
            context_bytes = self.gpu.context_bytes + _CUDA_CODE_BYTES
            # As much again for torch's allocator, which rounds sizes up and splits blocks.
            workspace_bytes = 2 * portable.workspace_bytes(on_gpu=True)
            return Overheads(runtime_bytes + _CUDA_CODE_BYTES, workspace_bytes, context_bytes, self._startup_peak)
        native = self.hardware.kernels is not None
        workspace_bytes = compiled.workspace_bytes(threads) if native else portable.workspace_bytes(on_gpu=False)
        workspace_bytes += 0 if blueprint.route is Route.PACKED else _GENERAL_PATH_BYTES
        return Overheads(runtime_bytes, workspace_bytes, 0, self._startup_peak)

    def _budget(self) -> Footprint:
        options, vram = self.options, []
        if gpu := self.gpu:
            usual = gpu.free_bytes - min(gpu.free_bytes // 32, GiB)
            vram = [
                parse_size(
                    usual if options.vram is None else options.vram, option="--vram", total_bytes=gpu.total_bytes
                )
            ]
        disk = shutil.disk_usage(self._scratch or self.source.path)
        disk_bytes = 0 if self._scratch and limits.is_in_ram(self._scratch) else max(0, disk.free - GiB)
        if options.disk is not None:
            disk_bytes = min(disk_bytes, parse_size(options.disk, option="--disk", total_bytes=disk.total))
        return Footprint(self._asked_ram_bytes, tuple(vram), disk_bytes)

    def require(self, plan: Plan) -> None:
        """Raises unless the plan can be carried out."""
        if not plan.fits:
            if plan.planned_peak.disk and self._scratch and limits.is_in_ram(self._scratch):
                raise BudgetError(f"Files in {self._scratch} are kept in RAM. Give --scratch a folder on a disk.")
            raise BudgetError(describe_shortfall(self.source.name, plan))
        if plan.download_bytes:
            self.source.check_space()

    def start(self, plan: Plan) -> Engine:
        self.require(plan)
        if not self._is_random and self.source.download():
            self.blueprint.locate(self.source.index())
            gc.collect()
            host.trim_heap()
        kernels = portable.PortableKernels() if self.gpu else cpu_kernels(self.hardware.threads)
        return Engine(self.blueprint, plan, kernels, self.gpu, self._scratch, self._reporter)

    def measured_peak(self, plan: Plan) -> Footprint:
        vram = (self.gpu.peak_bytes(),) if self.gpu else ()
        return Footprint(host.peak_resident_bytes(), vram, plan.planned_peak.disk)
