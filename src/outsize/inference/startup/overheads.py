"""Measures what this process holds besides the model, and allows for what a run will add."""

import gc
from dataclasses import replace

from outsize.backend.device import host
from outsize.backend.device.factory import CUDA_HOST_BYTES
from outsize.backend.device.pinning import PAGE_TABLE_SHARE
from outsize.backend.kernels import compiled, portable
from outsize.backend.kernels.factory import uses_triton
from outsize.checkpoint.quantizer.cache_budget import with_quantizing
from outsize.inference.sampler import BYTES_PER_VOCABULARY_ENTRY
from outsize.inference.scoring_request import SCORE_BYTES_PER_VOCABULARY_ENTRY
from outsize.inference.startup.setup import Setup
from outsize.inference.startup.workload import Workload, sequence_bytes
from outsize.inference.tokenizer.tokenizer import BYTES_PER_PROMPT_TOKEN
from outsize.model.attention.eviction import BYTES_PER_KEY
from outsize.model.captured_steps import graph_bytes
from outsize.model.compatibility import ExecutionMode
from outsize.model.recorded_steps import recording_bytes
from outsize.model.traced_model import TracedModel
from outsize.planner.gpu_info import GpuInfo
from outsize.planner.inputs import Overheads
from outsize.planner.kv import EVICTION_STEP
from outsize.planner.planner import slab_bytes
from outsize.utils.units import KiB, MiB

# What a run adds to the process that tracing cannot see, measured with benchmarks/bounds.py.
_CODE_BYTES = 14 * MiB  # for newly touched pages of torch, small objects and reader threads
_THREAD_BYTES = 256 * KiB
_BLOCK_OBJECT_BYTES = 256 * KiB
_SLAB_OBJECT_BYTES = 2 * KiB
_EXPERT_TABLE_BYTES = 160
_TORCH_SCRATCH_BYTES = 32 * MiB  # for torch's own matmul, convolution and attention
_CUDA_CODE_BYTES = 256 * MiB  # Kernels are loaded on first use, into RAM and VRAM alike.
_TRITON_BYTES = 256 * MiB  # of RAM, for its compiler and the programs that it starts


def measure_overheads(setup: Setup, workload: Workload) -> Overheads:
    """Return all that the planner must count besides the weights, the cache and the activations."""
    gc.collect()
    host.trim_heap()
    traced_model = setup.traced_model
    hardware = setup.environment.hardware
    gpu = setup.environment.gpu_info

    runtime_bytes = host.resident_bytes() + _runtime_growth_bytes(setup, workload)
    lossy_kv_bytes = _lossy_kv_bytes(setup, workload)
    workspace_bytes = lossy_kv_bytes
    if workload.scores:
        workspace_bytes += traced_model.vocabulary_size * SCORE_BYTES_PER_VOCABULARY_ENTRY
    if hardware.kernels:
        cpu_workspace_bytes = compiled.workspace_bytes(hardware.threads)
    else:
        cpu_workspace_bytes = portable.workspace_bytes(on_gpu=False)

    gpu_context_bytes = 0
    if gpu:
        gpu_context_bytes = gpu.context_bytes + _CUDA_CODE_BYTES
        # It is doubled for torch's allocator, which rounds sizes up and splits blocks.
        workspace_bytes = 2 * (workspace_bytes + portable.workspace_bytes(on_gpu=True))
        runtime_bytes += _CUDA_CODE_BYTES + cpu_workspace_bytes + lossy_kv_bytes
        runtime_bytes += _page_table_bytes(setup)
        if uses_triton(gpu):
            runtime_bytes += _TRITON_BYTES
            if traced_model.mode is ExecutionMode.PACKED:
                workspace_bytes += graph_bytes(len(traced_model.usage.blocks))
        if isinstance(gpu, GpuInfo):  # CUDA has not started, so its RAM is not yet measured.
            runtime_bytes += CUDA_HOST_BYTES
    else:
        workspace_bytes += cpu_workspace_bytes
        if traced_model.mode is not ExecutionMode.PACKED or traced_model.usage.uses_torch_matmul:
            workspace_bytes += _TORCH_SCRATCH_BYTES

    overheads = Overheads(
        runtime_bytes=runtime_bytes,
        workspace_bytes=workspace_bytes,
        gpu_context_bytes=gpu_context_bytes,
        startup_peak_bytes=setup.startup_peak_bytes,
        sequence_bytes=sequence_bytes(workload.context_tokens) + workload.row_bytes,
    )
    if workload.draft:
        overheads = replace(
            overheads,
            draft_ram_bytes=workload.draft.ram,
            draft_vram_bytes=sum(workload.draft.vram),
        )
    return with_quantizing(overheads) if setup.quant_cache_bytes else overheads


def model_object_bytes(traced_model: TracedModel) -> int:
    """Return the RAM for the Python objects of a loaded model."""
    num_blocks = len(traced_model.usage.blocks)
    num_experts = sum(layer.num_experts for layer in traced_model.expert_layers)
    num_bytes = num_blocks * _BLOCK_OBJECT_BYTES + len(traced_model.shares) * _SLAB_OBJECT_BYTES
    return num_bytes + num_experts * _EXPERT_TABLE_BYTES


def _page_table_bytes(setup: Setup) -> int:
    """Return the most RAM that the GPU's driver could take to pin the weights."""
    weights_bytes = setup.traced_model.weights_bytes
    return int(PAGE_TABLE_SHARE * min(weights_bytes, setup.environment.hardware.cpu.total_bytes))


def _runtime_growth_bytes(setup: Setup, workload: Workload) -> int:
    traced_model = setup.traced_model
    num_bytes = _CODE_BYTES + setup.environment.hardware.threads * _THREAD_BYTES
    num_bytes += workload.held_bytes + model_object_bytes(traced_model)
    num_bytes += traced_model.vocabulary_size * BYTES_PER_VOCABULARY_ENTRY
    if traced_model.mode is ExecutionMode.PACKED:
        num_bytes += recording_bytes(len(traced_model.usage.blocks))
    if workload.is_open:
        num_bytes += workload.context_tokens * BYTES_PER_PROMPT_TOKEN
    return num_bytes


def _lossy_kv_bytes(setup: Setup, workload: Workload) -> int:
    """Return the working memory of --kv-dtype int8 and of eviction."""
    traced_model = setup.traced_model
    hardware = setup.environment.hardware
    num_bytes = 0
    if setup.options.kv_dtype == "int8":
        # A block of pages, its keys in float32, and all of it in the model's dtype.
        num_bytes += slab_bytes(hardware) * (3 + traced_model.dtype.itemsize)
    kept_tokens = setup.options.kept_tokens(workload.longest_prompt)
    if kept_tokens:
        num_heads = max((shape.heads for shape in traced_model.usage.kv.values()), default=0)
        num_keys = min(kept_tokens, workload.context_tokens) + EVICTION_STEP
        num_bytes += num_heads * num_keys * BYTES_PER_KEY
        if not hardware.gpu:
            num_bytes += portable.workspace_bytes(on_gpu=False)
    return num_bytes
