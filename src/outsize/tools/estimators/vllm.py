"""Finds the flags with which vLLM fits a job."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from outsize.errors import InputError
from outsize.planner.catalog.dimensions import DTYPE_BYTES, Dimensions
from outsize.planner.inputs import MemoryUsage
from outsize.planner.plan import MemoryItem, Tier
from outsize.tools.estimators.estimate import EngineEstimate, EngineQuery, roofline
from outsize.tools.estimators.vllm_memory import (
    DEFAULT_UTILIZATION,
    MIN_USEFUL_CONTEXT_TOKENS,
    VllmAllocation,
    VllmSettings,
    allocate,
    longest_context,
)
from outsize.utils.units import GiB, format_size

# What is advised for a job that does not fit with vLLM's defaults.
_MAX_UTILIZATION = 0.95
_FEW_SEQUENCES = 16

_RAM_BYTES_PER_RANK = 3 * GiB


def advise(query: EngineQuery) -> EngineEstimate:
    """Try ever more changes to vLLM's defaults, and return the first that fits, or the last."""
    if query.trains:
        raise InputError("vLLM does not train.")
    if not query.machine.cards:
        raise InputError("--engine vllm needs a GPU: give --hardware.")
    gpu_bytes = min(gpu.total_bytes for gpu in query.machine.cards)
    for settings in _settings_to_try(query, gpu_bytes):
        allocation = allocate(query.model, gpu_bytes, settings)
        if allocation.fits:
            break
    return _describe(query, gpu_bytes, settings, allocation)


def _settings_to_try(query: EngineQuery, gpu_bytes: int) -> Iterator[VllmSettings]:
    """Yield settings from the fewest changes to the most.

    A context that the user did not ask for is shortened before anything else is changed.
    """
    max_utilization = _utilization_limit(query, gpu_bytes)
    first = _default_settings(query)
    if max_utilization is None:
        candidates = [first, replace(first, utilization=_MAX_UTILIZATION)]
    else:
        candidates = [replace(first, utilization=max_utilization)]
    last_resort = replace(candidates[-1], sequences=max(_FEW_SEQUENCES, query.rows))
    candidates.append(last_resort)

    if query.context_tokens:
        yield from candidates
        return
    needed_tokens = min(first.context_tokens, query.prompt_tokens + query.new_tokens)
    useful_tokens = max(needed_tokens, min(first.context_tokens, MIN_USEFUL_CONTEXT_TOKENS))
    for settings in candidates:
        min_tokens = needed_tokens if settings is last_resort else useful_tokens
        fitting_tokens = longest_context(query.model, gpu_bytes, settings)
        yield replace(settings, context_tokens=max(fitting_tokens, min_tokens))


def _utilization_limit(query: EngineQuery, gpu_bytes: int) -> float | None:
    """Return the share of each GPU that the budget or other processes leave, if they limit it."""
    if query.vram_bytes is not None:
        return min(1.0, round(query.vram_bytes / gpu_bytes, 3))
    free_bytes = min(gpu.free_bytes for gpu in query.machine.cards)
    free_percent = int(100 * free_bytes / gpu_bytes)
    free_share = free_percent / 100
    return free_share if free_share < DEFAULT_UTILIZATION else None


def _default_settings(query: EngineQuery) -> VllmSettings:
    """Return vLLM's defaults for the job, on all the GPUs that it may use."""
    num_gpus = query.ranks or query.machine.gpus
    tensor_ranks = _choose_tensor_ranks(query, num_gpus)
    # Unless it is given a dtype, vLLM halves even a float32 model.
    value_bytes = 2 if query.dtype == "auto" else DTYPE_BYTES[query.dtype]
    return VllmSettings(
        context_tokens=query.context_tokens or query.model.context or MIN_USEFUL_CONTEXT_TOKENS,
        tensor_ranks=tensor_ranks,
        stages=num_gpus // tensor_ranks,
        value_bytes=value_bytes,
        kv_value_bytes=1 if query.packs_kv else value_bytes,
        version=query.version,
    )


def _choose_tensor_ranks(query: EngineQuery, num_gpus: int) -> int:
    """Return the most GPUs of one host that the heads split over. Stages then use the rest."""
    model = query.model
    if query.parallel == "pipeline":
        return 1
    if query.parallel == "tensor":
        if not _heads_split_over(model, num_gpus):
            raise InputError(
                f"vLLM cannot split {model.heads} heads over {num_gpus} GPUs. Use --parallel auto."
            )
        return num_gpus
    sizes = range(1, len(query.machine.cards) + 1)
    return max(size for size in sizes if num_gpus % size == 0 and _heads_split_over(model, size))


def _heads_split_over(model: Dimensions, num_ranks: int) -> bool:
    """Return whether the heads divide evenly. KV heads may be replicated evenly instead."""
    if model.heads % num_ranks:
        return False
    return model.kv_heads % num_ranks == 0 or num_ranks % model.kv_heads == 0


def _describe(
    query: EngineQuery, gpu_bytes: int, settings: VllmSettings, allocation: VllmAllocation
) -> EngineEstimate:
    """Return the estimate for the settings that were chosen."""
    num_gpus = settings.tensor_ranks * settings.stages
    ram_bytes = min(num_gpus, len(query.machine.cards)) * _RAM_BYTES_PER_RANK
    share_bytes = int(gpu_bytes * settings.utilization)
    parts = (
        MemoryItem(Tier.VRAM, "runtime", allocation.non_torch_bytes),
        MemoryItem(Tier.VRAM, "weights", allocation.weights_bytes),
        MemoryItem(Tier.VRAM, "KV cache", max(allocation.pool_bytes, allocation.request_bytes)),
        MemoryItem(Tier.VRAM, "working", allocation.activation_bytes),
        MemoryItem(Tier.RAM, "runtime", ram_bytes),
    )
    if settings.stages == 1:
        weights_bytes = allocation.weights_bytes * num_gpus
    else:  # The stages differ, and only the first was worked out.
        weights_bytes = query.model.weights_bytes(settings.value_bytes)

    speed = roofline(query, weights_bytes, settings.tensor_ranks)
    flags = _flags(query, settings)
    sequence_tokens = query.context_tokens or query.prompt_tokens + query.new_tokens
    return EngineEstimate(
        fits=allocation.fits and ram_bytes <= query.ram_budget_bytes,
        flags=flags,
        command=f"vllm serve {shlex.quote(query.model.name)} {flags}",
        weights_bytes=weights_bytes,
        kv_bytes_per_token=allocation.token_bytes * num_gpus,
        context_tokens=settings.context_tokens,
        rows_at_once=allocation.kv_cache_tokens // sequence_tokens,
        budget=MemoryUsage(query.ram_budget_bytes, (share_bytes,) * num_gpus),
        planned_peak=MemoryUsage(ram_bytes, (max(share_bytes, allocation.min_bytes),) * num_gpus),
        minimum=MemoryUsage(ram_bytes, (allocation.min_bytes,) * num_gpus),
        parts=parts,
        first_token_seconds=speed.first_token_seconds,
        tokens_per_second=speed.tokens_per_second,
        bottleneck="memory bandwidth",
        notes=tuple(_notes(query, gpu_bytes, settings, allocation)),
        kv_cache_tokens=allocation.kv_cache_tokens,
    )


def _flags(query: EngineQuery, settings: VllmSettings) -> str:
    """Return the context's flag, and those of the settings that differ from vLLM's defaults."""
    flags = []
    if settings.tensor_ranks > 1:
        flags.append(f"--tensor-parallel-size {settings.tensor_ranks}")
    if settings.stages > 1:
        flags.append(f"--pipeline-parallel-size {settings.stages}")
    if query.dtype != "auto" or query.usable_dtype != query.model.dtype:
        flags.append(f"--dtype {query.usable_dtype}")
    flags.append(f"--max-model-len {settings.context_tokens}")
    if settings.utilization not in (0, DEFAULT_UTILIZATION):
        flags.append(f"--gpu-memory-utilization {settings.utilization}")
    if settings.sequences:
        flags.append(f"--max-num-seqs {settings.sequences}")
    if query.packs_kv:
        flags.append("--kv-cache-dtype fp8")
    return " ".join(flags)


def _notes(
    query: EngineQuery, gpu_bytes: int, settings: VllmSettings, allocation: VllmAllocation
) -> Iterator[str]:
    if allocation.fits:
        num_requests = allocation.pool_bytes / max(1, allocation.request_bytes)
        yield (
            f"Its pool holds {allocation.kv_cache_tokens:,} tokens: "
            f"{num_requests:.1f} requests of {settings.context_tokens:,}."
        )
    num_gpus = settings.tensor_ranks * settings.stages
    if num_gpus == 1:
        return
    if allocation.weights_bytes * num_gpus > gpu_bytes * DEFAULT_UTILIZATION:
        size = format_size(query.model.weights_bytes(settings.value_bytes))
        yield f"By default it uses one GPU, and would put all {size} of weights there."
    if not query.machine.has_peer_access:
        yield "These GPUs have no peer access. If start-up fails or hangs, set NCCL_P2P_DISABLE=1."
