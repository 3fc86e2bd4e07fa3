"""Plans requests for another engine, from a model's dimensions alone."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

from outsize.backend.device.cuda import other_cards
from outsize.backend.device.factory import choose_accelerator
from outsize.backend.probe import probe, ram_total_and_free
from outsize.checkpoint.bundled import open_for_planning
from outsize.distributed.rank_info import too_many_ranks
from outsize.errors import InputError
from outsize.inference.request_factory import DEFAULT_NEW_TOKENS
from outsize.inference.startup.environment import nearest_folder
from outsize.model.dimensions import read_dimensions
from outsize.options import Options, require_positive
from outsize.planner.catalog.machines import Machine
from outsize.planner.gpu_info import GpuInfo
from outsize.tools.advice.plan_request import Outcome, PlanRequest
from outsize.tools.estimators import llama_cpp, transformers, vllm
from outsize.tools.estimators.estimate import EngineEstimate, EngineQuery
from outsize.tools.estimators.ggml_model import read_ggml_model
from outsize.train.config import DEFAULT_SEQ_LEN
from outsize.utils.host_limits import cache_folder
from outsize.utils.reporter import Reporter
from outsize.utils.units import parse_size

_ESTIMATE_BY_ENGINE = {"vllm": vllm.advise, "transformers": transformers.advise}
_ADVISE_BY_GGML_ENGINE = {"llama.cpp": llama_cpp.advise, "ollama": llama_cpp.advise_ollama}
_ENGINE_NAME = re.compile(
    r"(?P<name>vllm|transformers|ollama|llama[-._ ]?cpp)"
    r"(?:[=@ -]+v?(?P<major>\d{1,4})\.(?P<minor>\d{1,4})\S*)?"
)
_DEFAULT_PROMPT_TOKENS = 64
_UNSTATED_CONTEXT_TOKENS = 2**20  # This is the limit for a model whose config gives none.
_BYTES_PER_WEIGHT = 2  # The engines load weights in 16 bits.


class EngineEstimator:
    """Plans for another engine. That is named as `vllm`, or with a version as `vllm==0.6.3`."""

    def __init__(self, engine: str, request: PlanRequest, reporter: Reporter) -> None:
        self.name, self._version = _parse_engine(engine)
        _require_supported_options(self.name, request.options)
        self._device = request.options.device
        self._reporter = reporter
        source = open_for_planning(
            request.model, request.options, reporter, is_elsewhere=request.machine is not None
        )
        self._estimate: Callable[[EngineQuery], EngineEstimate]
        if self.name in _ADVISE_BY_GGML_ENGINE:
            ggml_model = read_ggml_model(source, request.options.quantize)
            self.model = ggml_model.dimensions
            self.weights_bytes = ggml_model.weights_bytes
            self._estimate = partial(_ADVISE_BY_GGML_ENGINE[self.name], ggml_model)
        else:
            self.model = read_dimensions(source)
            self.weights_bytes = self.model.weights_bytes(_BYTES_PER_WEIGHT)
            self._estimate = _ESTIMATE_BY_ENGINE[self.name]
        self.context_limit = self.model.context or _UNSTATED_CONTEXT_TOKENS

    def attempt(self, request: PlanRequest) -> Outcome:
        """Estimate a request, whether or not it fits."""
        estimate = self._estimate(self._query(request))
        num_rows = request.num_rows or 1
        runs_enough_rows = not request.all_at_once or estimate.rows_at_once >= num_rows
        fits = estimate.fits and runs_enough_rows
        return Outcome(estimate, fits, is_resident=fits and not estimate.is_offloaded)

    def _query(self, request: PlanRequest) -> EngineQuery:
        """Check a request, and return it with its defaults filled in and its sizes in bytes."""
        options = request.options
        machine = request.machine or self._this_machine
        if options.device == "cpu":
            machine = replace(machine, cards=(), hardware=replace(machine.hardware, gpu=None))
        elif machine.with_other_gpus:
            machine = machine.with_other_gpus
        self._require_valid(request, machine)

        train_config = request.train_config
        if train_config:
            num_rows = train_config.batch
            prompt_tokens = train_config.seq_len or DEFAULT_SEQ_LEN
        else:
            num_rows = request.num_rows or 1
            prompt_tokens = request.prompt_tokens or _DEFAULT_PROMPT_TOKENS
        smallest_gpu_bytes = min((gpu.total_bytes for gpu in machine.cards), default=0)
        ram_bytes = _budget_bytes("--ram", options.ram, machine.hardware.cpu.total_bytes)
        if ram_bytes and machine.unified_bytes:  # The GPU has the rest of it.
            ram_bytes = min(ram_bytes, machine.hardware.cpu.free_bytes)
        return EngineQuery(
            model=self.model,
            machine=machine,
            rows=num_rows,
            prompt_tokens=prompt_tokens,
            new_tokens=request.new_tokens or DEFAULT_NEW_TOKENS,
            context_tokens=options.context,
            dtype=options.dtype,
            ranks=options.ranks,
            parallel=options.parallel,
            ram_bytes=ram_bytes,
            vram_bytes=_budget_bytes("--vram", options.vram, smallest_gpu_bytes),
            packs_kv=options.is_lossy,
            version=self._version,
            trains=train_config is not None,
            lora=train_config.lora if train_config else None,
        )

    def _require_valid(self, request: PlanRequest, machine: Machine) -> None:
        require_positive("prompt_tokens", request.prompt_tokens)
        require_positive("max_new_tokens", request.new_tokens)
        require_positive("batch", request.num_rows)
        options = request.options
        if options.ranks and machine.gpus and options.ranks > machine.gpus:
            raise too_many_ranks(options.ranks, machine.gpus)
        if options.context and options.context > self.context_limit and not options.random_weights:
            raise InputError(
                f"--context is {options.context:,}, "
                f"and {self.model.name} takes at most {self.context_limit:,} tokens."
            )

    @cached_property
    def _this_machine(self) -> Machine:
        """Measure this machine, and describe it as the catalog describes others."""
        _, free_ram_bytes = ram_total_and_free()
        gpu = choose_accelerator(self._device, free_ram_bytes, self._reporter)
        gpus = []
        if gpu:
            first = GpuInfo(0, gpu.name, gpu.total_bytes, gpu.free_bytes, gpu.supports_bfloat16)
            gpus = [first, *other_cards()]
        hardware = probe(gpu, nearest_folder(cache_folder()))
        return Machine("this machine", hardware, tuple(gpus), disk_bytes=0, is_measured=True)


def _parse_engine(engine: str) -> tuple[str, tuple[int, int] | None]:
    """Return the name in the value of --engine, and its major and minor version if it has one."""
    match = _ENGINE_NAME.fullmatch(engine.strip().lower())
    if not match:
        raise InputError(
            f"--engine is {engine!r}, and must be llama.cpp, ollama, vllm or transformers."
        )
    name = "llama.cpp" if match["name"].endswith("cpp") else match["name"]
    if match["major"] is None:
        return name, None
    return name, (int(match["major"]), int(match["minor"]))


def _require_supported_options(engine_name: str, options: Options) -> None:
    has_8_bit_kv_cache = engine_name != "transformers"
    if options.evicts or (options.is_lossy and not has_8_bit_kv_cache):
        raise InputError(
            f"{engine_name} has no such KV cache. Leave out --kv-evict, --kv-keep and --kv-dtype."
        )
    if options.quantizes and engine_name not in _ADVISE_BY_GGML_ENGINE:
        raise InputError(
            f"{engine_name} has no --quantize. "
            "Plan for what `outsize convert --quantize` writes instead."
        )


def _budget_bytes(flag_name: str, size: str | int | None, total_bytes: int) -> int | None:
    """Return a budget in bytes, or None if it is not given or the machine has no such memory."""
    if size is None or not total_bytes:
        return None
    return parse_size(size, option=flag_name, total_bytes=total_bytes)
