"""Chooses the flags with which a model fits in llama.cpp, or in Ollama, which is built on it."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from outsize.errors import InputError
from outsize.planner.inputs import MemoryUsage
from outsize.planner.plan import MemoryItem, Tier
from outsize.tools.estimators.estimate import EngineEstimate, EngineQuery, Speed
from outsize.tools.estimators.ggml_model import GgmlModel
from outsize.tools.estimators.llama_cpp_memory import (
    CONTEXT_ROUNDING_TOKENS,
    STEP_TOKENS,
    DeviceBuffers,
    LlamaCppSettings,
    allocate,
    kv_token_bytes,
)
from outsize.utils.integers import ceil_div, round_up
from outsize.utils.units import GiB, MiB

# Without --context, it starts at the first of these and doubles while that costs no speed.
_MIN_CONTEXT_TOKENS = 4096
_MAX_CONTEXT_TOKENS = 32768

# What llama.cpp does not log: the driver's context and the kernels' own pools.
_GPU_RUNTIME_BYTES = GiB
_GPU_HOST_RUNTIME_BYTES = 512 * MiB

# llama-server keeps up to this much of earlier prompts in RAM, unless it is told otherwise.
_PROMPT_CACHE_BYTES = 8 * GiB

_NOTICEABLE_GAIN = 1.1


def advise(model: GgmlModel, query: EngineQuery) -> EngineEstimate:
    """Estimate a job in llama-server."""
    fitter = _Fitter(model, query, splits_layers=True)
    layout = fitter.best_layout()
    settings = layout.settings
    words = [f"--ctx-size {settings.context_tokens * query.rows}", f"--parallel {query.rows}"]
    words.append(f"--n-gpu-layers {settings.gpu_layers}")
    if settings.cpu_expert_layers:
        words.append(f"--n-cpu-moe {settings.cpu_expert_layers}")
    if len(query.machine.cards) > 1 and layout.gpus:
        words.append(f"--tensor-split {','.join(str(gpu.num_layers) for gpu in layout.gpus)}")
    words.append("--flash-attn on")
    if settings.packs_kv:
        words.append("--cache-type-k q8_0 --cache-type-v q8_0")
    spare_bytes = query.ram_budget_bytes - layout.peak.ram
    if spare_bytes < _PROMPT_CACHE_BYTES:
        words.append(f"--cache-ram {max(0, spare_bytes) // GiB * 1024}")
    flags = " ".join(words)
    return fitter.estimate(layout, flags, f"llama-server {_model_flag(model)} {flags}")


def advise_ollama(model: GgmlModel, query: EngineQuery) -> EngineEstimate:
    """Estimate a job in Ollama, whose settings can only put whole layers on a GPU."""
    fitter = _Fitter(model, query, splits_layers=False)
    layout = fitter.best_layout()
    settings = layout.settings
    flags = (
        f"OLLAMA_CONTEXT_LENGTH={settings.context_tokens} OLLAMA_NUM_PARALLEL={query.rows} "
        "OLLAMA_FLASH_ATTENTION=1"
    )
    if settings.packs_kv:
        flags += " OLLAMA_KV_CACHE_TYPE=q8_0"
    estimate = fitter.estimate(layout, flags, f"{flags} ollama serve")
    note = f"Ollama places the layers itself. To fix them, set num_gpu to {settings.gpu_layers}."
    return replace(estimate, notes=(*estimate.notes, note))


def _model_flag(model: GgmlModel) -> str:
    """Return the flag that names the model, or a placeholder if it is no GGUF that has a name."""
    name = model.dimensions.name
    if model.assumed_type is None and Path(name).is_file():
        return f"--model {shlex.quote(name)}"
    is_on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", name) and not Path(name).exists()
    return f"-hf {name}" if is_on_hub and model.assumed_type is None else "--model MODEL.gguf"


@dataclass(frozen=True)
class _Layout:
    """One choice of flags, and the buffers that it leads to."""

    settings: LlamaCppSettings
    host: DeviceBuffers
    gpus: list[DeviceBuffers]

    @property
    def host_runtime_bytes(self) -> int:
        """The RAM that is in no buffer."""
        return _GPU_HOST_RUNTIME_BYTES if self.gpus else 0

    @property
    def peak(self) -> MemoryUsage:
        """All the memory that it takes."""
        vram = tuple(gpu.total_bytes + _GPU_RUNTIME_BYTES for gpu in self.gpus)
        return MemoryUsage(self.host.total_bytes + self.host_runtime_bytes, vram)


class _Fitter:
    """Puts as much of a model on the GPUs as fits. With `splits_layers`, experts leave first."""

    def __init__(self, model: GgmlModel, query: EngineQuery, *, splits_layers: bool) -> None:
        if query.trains:
            raise InputError(
                "llama.cpp and Ollama are not planned for training. Leave out --engine."
            )
        self._model = model
        self._query = query
        self._splits_layers = splits_layers
        cards = query.machine.cards[: query.ranks]
        self._vram_budget = tuple(query.vram_bytes or card.free_bytes for card in cards)

    def best_layout(self) -> _Layout:
        """Return the fastest layout that the GPUs hold, with the context that was asked or fits."""
        query = self._query
        if query.context_tokens:
            return self._fill_gpus(query.context_tokens, query.packs_kv)
        limit = query.model.context or _MAX_CONTEXT_TOKENS
        needed_tokens = query.prompt_tokens + query.new_tokens
        shortest = min(limit, round_up(needed_tokens, CONTEXT_ROUNDING_TOKENS))
        best = self._fill_gpus(max(shortest, min(limit, _MIN_CONTEXT_TOKENS)), query.packs_kv)
        if not self._fits(best):
            return self._fill_gpus(shortest, query.packs_kv)
        while (num_tokens := 2 * best.settings.context_tokens) <= min(limit, _MAX_CONTEXT_TOKENS):
            longer = self._layout(replace(best.settings, context_tokens=num_tokens))
            if not self._fits(longer):
                break
            best = longer
        return best

    def estimate(self, layout: _Layout, flags: str, command: str) -> EngineEstimate:
        """Describe a layout."""
        settings = layout.settings
        parts = _parts(Tier.RAM, layout.host, layout.host_runtime_bytes)
        if layout.gpus:
            fullest = max(layout.gpus, key=lambda gpu: gpu.total_bytes)
            parts = _parts(Tier.VRAM, fullest, _GPU_RUNTIME_BYTES) + parts
        speed, bottleneck = self._speed(layout)
        return EngineEstimate(
            fits=self._fits(layout),
            flags=flags,
            command=command,
            weights_bytes=self._model.weights_bytes,
            kv_bytes_per_token=sum(kv_token_bytes(each, settings) for each in self._model.layers),
            context_tokens=settings.context_tokens,
            rows_at_once=self._query.rows,
            budget=MemoryUsage(self._query.ram_budget_bytes, self._vram_budget[: len(layout.gpus)]),
            planned_peak=layout.peak,
            minimum=layout.peak,
            parts=tuple(part for part in parts if part.num_bytes),
            first_token_seconds=speed.first_token_seconds,
            tokens_per_second=speed.tokens_per_second,
            bottleneck=bottleneck,
            notes=tuple(self._notes(layout)),
            kv_cache_tokens=settings.context_tokens * settings.num_sequences,
            is_offloaded=self._is_offloaded(layout),
        )

    def _is_offloaded(self, layout: _Layout) -> bool:
        return bool(self._vram_budget) and layout.host.read_bytes > 0

    def _layout(self, settings: LlamaCppSettings) -> _Layout:
        return _Layout(settings, *allocate(self._model, settings, len(self._vram_budget)))

    def _fits(self, layout: _Layout) -> bool:
        return self._fits_gpus(layout) and layout.peak.ram <= self._query.ram_budget_bytes

    def _fits_gpus(self, layout: _Layout) -> bool:
        pairs = zip(layout.peak.vram, self._vram_budget, strict=False)
        return all(peak_bytes <= budget_bytes for peak_bytes, budget_bytes in pairs)

    def _fill_gpus(self, context_tokens: int, packs_kv: bool) -> _Layout:
        on_cpu = LlamaCppSettings(
            context_tokens=context_tokens, num_sequences=self._query.rows, packs_kv=packs_kv
        )
        layouts = map(self._layout, self._candidates(on_cpu))
        return next(layout for layout in layouts if self._fits_gpus(layout))

    def _candidates(self, on_cpu: LlamaCppSettings) -> Iterator[LlamaCppSettings]:
        """Yield settings from the fastest to the one that uses no GPU."""
        if self._vram_budget:
            num_layers = len(self._model.layers)
            has_experts = any(layer.expert_bytes for layer in self._model.layers)
            movable = num_layers if has_experts and self._splits_layers else 0
            for count in range(movable):
                yield replace(on_cpu, gpu_layers=num_layers + 1, cpu_expert_layers=count)
            for count in range(num_layers + 1, 0, -1):
                yield replace(on_cpu, gpu_layers=count, cpu_expert_layers=movable)
        yield on_cpu

    def _speed(self, layout: _Layout) -> tuple[Speed, str]:
        """Return the best speed, and what limits it. The devices work one after another."""
        query = self._query
        hardware = query.machine.hardware
        device = hardware.gpu if layout.gpus and hardware.gpu else hardware.cpu
        token_seconds = 2 * query.model.active_parameters / device.flop_rate
        gpu_seconds = sum(gpu.read_bytes for gpu in layout.gpus) / device.memory_rate
        cpu_seconds = layout.host.read_bytes / hardware.cpu.memory_rate
        reading_seconds = gpu_seconds + cpu_seconds

        prefill_seconds = max(reading_seconds, query.prompt_tokens * token_seconds)
        if layout.gpus and layout.host.read_bytes:
            num_steps = ceil_div(query.prompt_tokens, STEP_TOKENS)
            prefill_seconds += num_steps * layout.host.weights_bytes / device.feed_rate
        step_seconds = max(reading_seconds, query.rows * token_seconds)
        bottleneck = "memory bandwidth"
        if step_seconds > reading_seconds:
            bottleneck = "arithmetic"
        elif cpu_seconds > gpu_seconds > 0:
            bottleneck = "CPU's memory bandwidth"
        return Speed(prefill_seconds, query.rows / step_seconds), bottleneck

    def _notes(self, layout: _Layout) -> Iterator[str]:
        settings = layout.settings
        if file_type := self._model.assumed_type:
            yield (
                f"These are the sizes of a {file_type} GGUF. Name a real one to be exact, or give "
                "--quantize int8 or int4 for Q8_0 or Q4_K_M (lossy)."
            )
        if self._query.machine.hosts > 1:
            yield "It runs on one of the hosts."
        if self._is_offloaded(layout) and not settings.packs_kv:
            packed = self._fill_gpus(settings.context_tokens, packs_kv=True)
            gain = (
                self._speed(packed)[0].tokens_per_second / self._speed(layout)[0].tokens_per_second
            )
            if gain > _NOTICEABLE_GAIN:
                yield f"A q8_0 cache (lossy) would be {gain:.2g}x as fast: --kv-dtype int8."


def _parts(tier: Tier, buffers: DeviceBuffers, runtime_bytes: int) -> list[MemoryItem]:
    return [
        MemoryItem(tier, "runtime", runtime_bytes),
        MemoryItem(tier, "weights", buffers.weights_bytes),
        MemoryItem(tier, "KV cache", buffers.cache_bytes),
        MemoryItem(tier, "working", buffers.compute_bytes),
    ]
