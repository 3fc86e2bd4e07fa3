"""What every job starts from: the model and its tokenizer, this machine, and the budget."""

import gc
import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from outsize.backend.device import host
from outsize.backend.device.base import Accelerator
from outsize.backend.device.factory import choose_accelerator
from outsize.backend.probe import probe, ram_total_and_free
from outsize.checkpoint.bundled import BundledSource, open_for_planning
from outsize.checkpoint.quantizer.cache_budget import (
    AnyPlan,
    beside_cache,
    describe_cache_shortfall,
)
from outsize.checkpoint.quantizer.scheme import QuantScheme
from outsize.checkpoint.resolve import open_source
from outsize.checkpoint.source import FORMATS, read_json
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.errors import BudgetError, InputError
from outsize.inference.sampling import SamplingParams
from outsize.inference.tokenizer.tokenizer import Tokenizer
from outsize.model import config as configs
from outsize.model.adapter import Adapter
from outsize.model.compatibility import modes_for
from outsize.model.traced_model import TracedModel
from outsize.model.weight_variants import WeightVariants, sample_digest, typical_stored_dtype
from outsize.options import Options
from outsize.planner.catalog.machines import Machine
from outsize.planner.gpu_info import Gpu
from outsize.planner.hardware import Hardware
from outsize.planner.inputs import MemoryUsage
from outsize.planner.planner import slab_bytes
from outsize.utils import host_limits
from outsize.utils.reporter import Reporter
from outsize.utils.units import GiB, MiB, format_size, parse_size

_UNTELLING = "_", "transformers_version"
_UNSTATED_CONTEXT = 1 << 20
_MAX_IMPORTS_BYTES, _MAX_TEXT_IMPORTS_BYTES = 768 * MiB, 64 * MiB


class Basis:
    """Everything short of reading weights. For `planning_only`, a config is enough, and the budget may be imaginary.

    So may the `machine`. `card` then describes its first GPU, and `gpu`, which this process would start, is None.
    A draft stands `beside` another model, and shares its devices.
    """

    def __init__(
        self,
        model: str | Path,
        options: Options,
        reporter: Reporter,
        *,
        planning_only: bool = False,
        reads_text: bool = True,
        machine: Machine | None = None,
        beside: "Basis | None" = None,
    ) -> None:
        self.model, self.options, self.reporter, self._planning_only = (
            model,
            options,
            reporter,
            planning_only,
        )
        self.machine = machine
        host.steady_allocator()
        self._earlier_peak = host.peak_resident_bytes()
        self.unshared_bytes = max(0, host.private_bytes() - _MAX_IMPORTS_BYTES)
        """At least this much of the process is the caller's own, or text that another rank would not load."""
        self._asked_ram_bytes = self._ram_budget(
            machine.hardware.cpu.free_bytes if machine else ram_total_and_free()[1]
        )
        self._read_config(is_elsewhere=bool(machine or beside))
        modes = modes_for(self.config.model_type)
        self.context_limit = self._context_limit()
        index = None if options.random_weights else self.source.index() or None
        if index is None and not (options.random_weights or planning_only):
            raise InputError(
                f"{model} has no weights ({FORMATS}). To try it without them, add --random-weights."
            )
        self._is_random = index is None
        self._was_remote = bool(self.download_bytes())  # another process may do the downloading
        if reads_text:
            before_bytes = host.private_bytes()
            self._read_text_files()
            host.trim_heap()
            self.unshared_bytes += max(
                0, host.private_bytes() - before_bytes - _MAX_TEXT_IMPORTS_BYTES
            )
        self._adapter = (
            Adapter(open_source(options.adapter, options.download_dir, reporter))
            if options.adapter
            else None
        )

        self.gpu: Accelerator | None = beside.gpu if beside else None
        if not (machine or beside):
            self.gpu = choose_accelerator(options.device, self._asked_ram_bytes, reporter)
        self.card: Gpu | None = self.gpu
        self.scratch = Path(options.scratch or host_limits.cache_folder()).expanduser().absolute()
        if machine:
            self.imagine(options, machine)
        elif beside:
            self.hardware: Hardware = beside.hardware
        else:
            weight_file = Path(next(iter(index.values())).extents[0].file) if index else None
            folder = nearest_folder(self.scratch) if options.random_weights else self.source.path
            self.hardware = probe(
                self.gpu, weight_file if weight_file and weight_file.exists() else folder
            )
        if options.vram is not None and not self.card:
            reporter.warn("--vram is ignored, since the job runs on the CPU.")
        if not (self.card or self.hardware.kernels or beside):
            reporter.warn(
                "The native kernels are not built, so this is the slower path. Reinstall with a C++ compiler."
            )
        dtype = self._choose_dtype(typical_stored_dtype(index or {}))
        lora = self._adapter.lora if self._adapter else None
        is_published = (machine or self.is_bundled) and not options.random_weights
        plain = TracedModel(
            self.source.name,
            self.config,
            self._with_adapter(index),
            dtype,
            modes,
            slab_bytes(self.hardware),
            lora,
            configs.stated_dtype(self.config) if is_published else None,
            None if index else QuantScheme.stated(self.source.config_fields()),
        )
        self.storage = WeightVariants(plain, self.scratch, reporter)
        self.storage.traced_model(options.quantize)
        self.note_startup_peak()

    def note_startup_peak(self) -> None:
        peak_bytes = host.peak_resident_bytes()
        self.startup_peak = (
            peak_bytes if peak_bytes > self._earlier_peak else 0
        )  # else it is the caller's own

    @property
    def traced_model(self) -> TracedModel:
        return self.storage.traced_model(self.options.quantize)

    @property
    def cache_bytes(self) -> int:
        """On disk, for --quantize, whether or not it is made yet."""
        return 0 if self.options.random_weights else self.storage.cache_bytes(self.options.quantize)

    @property
    def made_cache_bytes(self) -> int:
        return self.cache_bytes and self.storage.cache(self.options.quantize).disk_bytes()

    def _read_config(self, is_elsewhere: bool) -> None:
        model, options, reporter = self.model, self.options, self.reporter
        if self._planning_only:
            self.source = open_for_planning(model, options, reporter, is_elsewhere=is_elsewhere)
        else:
            self.source = open_source(model, options.download_dir, reporter)
        self.is_bundled = isinstance(self.source, BundledSource)
        self.config = configs.read_config(self.source)

    def imagine(self, options: Options, machine: Machine | None) -> None:
        """Later plans are for these. The model stays as it was traced, so they must keep its dtype and device."""
        self.options, self.machine = options, machine
        self.context_limit = self._context_limit()
        if machine:
            if options.device == "cuda" and not machine.cards:
                raise InputError(f"--device cuda cannot be used: {machine.name} has no GPU.")
            self.card = machine.cards[0] if machine.cards and options.device != "cpu" else None
            self.hardware = (
                machine.hardware if self.card else replace(machine.hardware, gpu=None, link=None)
            )
        self._asked_ram_bytes = self._ram_budget(self.hardware.cpu.free_bytes)

    def host_ranks(self, ranks: int) -> int:
        """How many of them a host has."""
        return min(ranks, len(self.machine.cards)) if self.machine and self.card else ranks

    def launched(self, arguments: str, ranks: int) -> str:
        """The command that starts a job on its ranks."""
        if (local := self.host_ranks(ranks)) == ranks:
            return f"outsize {arguments}"
        hosts = f"--nnodes {ranks // local} --nproc-per-node {local} --node-rank $NODE --master-addr $FIRST_HOST"
        return f"torchrun {hosts} -m outsize {arguments}"

    def _with_adapter(
        self, index: dict[str, StoredTensor] | None
    ) -> dict[str, StoredTensor] | None:
        return index | self._adapter.index if index and self._adapter else index

    def _ram_budget(self, free_bytes: int) -> int:
        total_bytes = (
            self.machine.hardware.cpu.total_bytes if self.machine else ram_total_and_free()[0]
        )
        if self.options.ram is None:
            return free_bytes - min(free_bytes // 16, 2 * GiB)
        return parse_size(self.options.ram, option="--ram", total_bytes=total_bytes)

    def _context_limit(self) -> int:
        asked = self.options.context
        if asked and self.options.random_weights:
            configs.stretch_context(self.config, asked)
        limit = configs.context_limit(self.config)
        if asked and limit and asked > limit and not self.options.random_weights:
            raise InputError(
                f"--context is {asked:,}, and {self.source.name} takes at most {limit:,} tokens."
            )
        return asked or self.longest_context

    @property
    def longest_context(self) -> int:
        """Whatever --context says."""
        return configs.context_limit(self.config) or _UNSTATED_CONTEXT

    def _read_text_files(self) -> None:
        options, path = self.options, self.source.path / "generation_config.json"
        self.tokenizer_source = source = (
            open_source(options.tokenizer, options.download_dir, self.reporter)
            if options.tokenizer
            else self.source
        )
        self.tokenizer = Tokenizer(
            source, self.config, own=source is self.source, random_weights=options.random_weights
        )
        settings = read_json(path) if path.exists() else {}
        try:
            self.sampling = SamplingParams.from_generation_config(settings)
        except (InputError, TypeError) as error:
            raise InputError(f"{path} is not valid: {error}") from None
        text = self.config.get_text_config(decoder=True)
        stated = settings.get(
            "eos_token_id",
            getattr(self.config, "eos_token_id", getattr(text, "eos_token_id", None)),
        )
        self.eos_ids = {*(stated if isinstance(stated, list) else [stated])} - {None}
        if self.tokenizer.eos_id is not None and (
            self.tokenizer.has_chat_template or not self.eos_ids
        ):
            self.eos_ids.add(
                self.tokenizer.eos_id
            )  # a chat model's config often names only the base model's

    def _typical_dtype(self, stored: torch.dtype | None) -> torch.dtype:
        if self.options.dtype != "auto":
            asked: torch.dtype = getattr(torch, self.options.dtype)
            return asked
        usable = stored if stored in (torch.bfloat16, torch.float16) else None
        return configs.stated_dtype(self.config) or usable or torch.float32

    def _choose_dtype(self, stored: torch.dtype | None) -> torch.dtype:
        dtype = self._typical_dtype(stored)
        if (
            self.options.dtype == "auto"
            and dtype is torch.bfloat16
            and self.card
            and not self.card.supports_bfloat16
        ):
            self.reporter.warn(
                f"The {self.card.name} has no bfloat16, so it computes in float32, which cannot overflow."
            )
            return torch.float32
        return dtype

    def vram_budget(self, free_bytes: int, total_bytes: int) -> int:
        asked = (
            free_bytes - min(free_bytes // 32, GiB)
            if self.options.vram is None
            else self.options.vram
        )
        return parse_size(asked, option="--vram", total_bytes=total_bytes)

    def budget(self) -> MemoryUsage:
        vram = (self.vram_budget(self.card.free_bytes, self.card.total_bytes),) if self.card else ()
        total_bytes, disk_bytes = (
            (self.machine.disk_bytes,) * 2 if self.machine else self._disk_total_and_free()
        )
        if self.options.disk is not None:
            disk_bytes = min(
                disk_bytes, parse_size(self.options.disk, option="--disk", total_bytes=total_bytes)
            )
        return MemoryUsage(self._asked_ram_bytes, vram, disk_bytes)

    def _disk_total_and_free(self) -> tuple[int, int]:
        folder = nearest_folder(self.scratch)
        disk = shutil.disk_usage(folder)
        free_bytes = 0 if host_limits.is_in_ram(folder) else max(0, disk.free - GiB)
        if not self._is_random and folder.stat().st_dev == self.source.path.stat().st_dev:
            free_bytes = max(0, free_bytes - self.source.download_bytes())
        return disk.total, free_bytes + (self.made_cache_bytes and self.cache_bytes)

    def free(self) -> MemoryUsage:
        return MemoryUsage(
            self.hardware.cpu.free_bytes, (self.card.free_bytes,) if self.card else ()
        )

    def plan_within_what_is_free(
        self, make_plan: Callable[[MemoryUsage], AnyPlan], budget: MemoryUsage, free: MemoryUsage
    ) -> AnyPlan:
        plan = beside_cache(make_plan, budget, self.cache_bytes)
        if plan.fits and not plan.planned_peak.within(replace(free, disk=budget.disk)):
            found = f"{format_size(free.ram)} of RAM" + "".join(
                f" and {format_size(n)} of VRAM" for n in free.vram
            )
            where = f"on {self.machine.name}" if self.machine else "here"
            self.reporter.warn(
                f"The budget is more than is free {where} ({found}), and a run keeps to what is."
            )
            if not self._planning_only:
                vram = tuple(
                    min(asked, there * 15 // 16)
                    for asked, there in zip(budget.vram, free.vram, strict=True)
                )
                budget = MemoryUsage(min(budget.ram, free.ram * 15 // 16), vram, budget.disk)
                plan = beside_cache(make_plan, budget, self.cache_bytes)
        return plan

    def download_bytes(self) -> int:
        return 0 if self._is_random else self.source.download_bytes()

    def _require(self, plan: AnyPlan, shortfall: Callable[[str, AnyPlan], str]) -> None:
        """Raises unless the plan can be carried out."""
        lacks_only_disk = replace(plan.planned_peak, disk=0).within(plan.budget)
        if (
            not plan.fits
            and lacks_only_disk
            and not self.machine
            and host_limits.is_in_ram(nearest_folder(self.scratch))
        ):
            raise BudgetError(
                f"Files in {self.scratch} are kept in RAM. Give --scratch a folder on a disk."
            )
        if not plan.fits and lacks_only_disk and plan.budget.disk < self.cache_bytes:
            raise BudgetError(describe_cache_shortfall(self.source.name, plan, self.cache_bytes))
        if not plan.fits:
            raise BudgetError(shortfall(self.source.name, plan))
        if self.machine:
            return
        if plan.download_bytes:
            self.source.check_space()
        writes = plan.planned_peak.disk > (self.made_cache_bytes and self.cache_bytes)
        if writes and not os.access(nearest_folder(self.scratch), os.W_OK):
            raise InputError(f"Cannot write to {self.scratch}. Choose another --scratch.")

    def download(self, *, quantize: bool = True) -> bool:
        """Makes the weights local, and then any cache of them. Returns whether the blueprint has changed."""
        if has_changed := not self._is_random and (self.source.download() or self._was_remote):
            self._was_remote = False
            self.storage.locate(self._with_adapter(self.source.index()))
        if (
            has_changed := (quantize and self.storage.provide_cache(self.options.quantize))
            or has_changed
        ):
            gc.collect()
            host.trim_heap()
        return has_changed

    def identity(self) -> list[Any]:
        """What tells this model from another, wherever it lies: its config, tokenizer and a little of each tensor."""
        config = {
            k: v for k, v in self.source.config_fields().items() if not k.startswith(_UNTELLING)
        }
        index = {} if self._is_random else self._with_adapter(self.source.index()) or {}
        scales = [sorted(self._adapter.lora.modules.items())] if self._adapter else []
        return [config, self.tokenizer.identity(), sample_digest(index), *scales]


def nearest_folder(path: Path) -> Path:
    """The scratch folder is made only if it is needed."""
    found = next(folder for folder in (path, *path.parents) if folder.exists())
    if not found.is_dir():
        raise InputError(f"Cannot use {path} as --scratch: {found} is not a folder.")
    return found
