"""The requests that a plan has to hold, and what the process takes for them besides the model."""

import gc
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from outsize.backend.device import host
from outsize.backend.device.factory import CUDA_HOST_BYTES
from outsize.backend.kernels import compiled, portable
from outsize.backend.kernels.factory import uses_triton
from outsize.inference.request import SCORE_BYTES_PER_VOCABULARY_ENTRY
from outsize.inference.sampling import BYTES_PER_VOCABULARY_ENTRY
from outsize.inference.tokenizer.tokenizer import BYTES_PER_PROMPT_TOKEN
from outsize.model.attention.eviction import BYTES_PER_KEY
from outsize.model.compatibility import ExecutionMode
from outsize.model.traced_model import TracedModel
from outsize.options import Options
from outsize.planner.gpu_info import Gpu, GpuInfo
from outsize.planner.hardware import Hardware
from outsize.planner.inputs import MemoryUsage, Overheads
from outsize.planner.kv import EVICTION_STEP
from outsize.planner.planner import slab_bytes
from outsize.utils.units import KiB, MiB

# What a run adds to the process that tracing cannot see, measured with benchmarks/bounds.py.
_CODE_BYTES = (
    14 * MiB
)  # pages of torch's libraries that are first touched, small objects, reader threads
_THREAD_BYTES = 256 * KiB
_MODULE_BYTES = 256 * KiB  # for each block's Python objects
_SLAB_BYTES = 2 * KiB
_SEQUENCE_BYTES = 16 * KiB
_HELD_TOKEN_BYTES = 128  # its number and its piece of text, as Python objects
_GENERAL_PATH_BYTES = (
    32 * MiB
)  # the scratch and caches of torch's own matmul, convolution and attention
_CUDA_CODE_BYTES = 256 * MiB  # kernels are loaded on first use, into RAM and VRAM alike
_TRITON_BYTES = (
    256 * MiB
)  # of RAM, for its compiler and the programs that it starts. Its kernels are small


@dataclass(frozen=True)
class Workload:
    context_tokens: int
    """The longest prompt with its answer."""
    longest_prompt: int
    typical_prompt: int
    typical_answer: int = 1
    rows: int = 1
    scores: bool = False
    """Whether every token of a prompt may need its logits."""
    is_open: bool = False
    """Whether more prompts will be tokenized once the model is loaded."""
    held_bytes: int = 0
    """RAM that the caller will take for rows and results."""
    is_served: bool = False
    """Whether requests come at any time, with `rows` at once at most."""
    draft: MemoryUsage | None = None
    """What rank 0 keeps for a draft model. The plan fills it in."""

    @classmethod
    def any_prompt(cls, context_tokens: int, *, scores: bool = False) -> Self:
        longest = max(1, context_tokens - 1)
        return cls(context_tokens, longest, longest, scores=scores, is_open=True)

    @classmethod
    def of(cls, lengths: Iterable[tuple[int, int]]) -> Self:
        """From each row's prompt and new tokens."""
        rows = context = longest = prompts = answers = 0
        for prompt, answer in lengths:
            rows, prompts, answers = rows + 1, prompts + prompt, answers + answer
            context, longest = max(context, prompt + answer), max(longest, prompt)
        return cls(
            context,
            longest,
            -(-prompts // max(1, rows)),
            -(-answers // max(1, rows)),
            rows,
            is_open=True,
        )

    def holds(self, other: "Workload") -> bool:
        sizes = ("context_tokens", "longest_prompt", "rows", "scores", "held_bytes")
        return all(getattr(self, size) >= getattr(other, size) for size in sizes)

    def result_bytes(self) -> int:
        """To keep every row's answer in memory."""
        return self.rows * (
            _SEQUENCE_BYTES + (self.typical_prompt + self.typical_answer) * _HELD_TOKEN_BYTES
        )


def model_object_bytes(traced_model: TracedModel) -> int:
    return len(traced_model.usage.blocks) * _MODULE_BYTES + len(traced_model.shares) * _SLAB_BYTES


def measure_overheads(
    workload: Workload,
    traced_model: TracedModel,
    options: Options,
    hardware: Hardware,
    gpu: Gpu | None,
    startup_peak_bytes: int,
) -> Overheads:
    gc.collect()
    host.trim_heap()
    threads, vocabulary = hardware.threads, traced_model.vocabulary_size
    runtime_bytes = (
        host.resident_bytes() + _CODE_BYTES + threads * _THREAD_BYTES + workload.held_bytes
    )
    runtime_bytes += model_object_bytes(traced_model)
    runtime_bytes += vocabulary * BYTES_PER_VOCABULARY_ENTRY
    runtime_bytes += workload.is_open * workload.context_tokens * BYTES_PER_PROMPT_TOKEN
    sequence_bytes = _SEQUENCE_BYTES + workload.context_tokens * _HELD_TOKEN_BYTES
    cpu_bytes = (
        compiled.workspace_bytes(threads)
        if hardware.kernels
        else portable.workspace_bytes(on_gpu=False)
    )
    workspace_bytes = _lossy_bytes(workload, traced_model, options, hardware)
    workspace_bytes += workload.scores * vocabulary * SCORE_BYTES_PER_VOCABULARY_ENTRY
    if gpu:
        # As much again for torch's allocator, which rounds sizes up and splits blocks.
        workspace_bytes = 2 * (workspace_bytes + portable.workspace_bytes(on_gpu=True))
        runtime_bytes += (
            _CUDA_CODE_BYTES + cpu_bytes + _lossy_bytes(workload, traced_model, options, hardware)
        )
        runtime_bytes += (
            uses_triton(gpu) * _TRITON_BYTES + isinstance(gpu, GpuInfo) * CUDA_HOST_BYTES
        )
        context_bytes = gpu.context_bytes + _CUDA_CODE_BYTES
        return Overheads(
            runtime_bytes, workspace_bytes, context_bytes, startup_peak_bytes, sequence_bytes
        )
    workspace_bytes += cpu_bytes + (
        0 if traced_model.mode is ExecutionMode.PACKED else _GENERAL_PATH_BYTES
    )
    return Overheads(runtime_bytes, workspace_bytes, 0, startup_peak_bytes, sequence_bytes)


def _lossy_bytes(
    workload: Workload, traced_model: TracedModel, options: Options, hardware: Hardware
) -> int:
    num_bytes = 0
    if (
        options.kv_dtype == "int8"
    ):  # a block, its keys in float32, and all of it in the model's type
        num_bytes += slab_bytes(hardware) * (3 + traced_model.dtype.itemsize)
    if kept := options.kept_tokens(workload.longest_prompt):
        heads = max((shape.heads for shape in traced_model.usage.kv.values()), default=0)
        num_bytes += heads * (min(kept, workload.context_tokens) + EVICTION_STEP) * BYTES_PER_KEY
        num_bytes += 0 if hardware.gpu else portable.workspace_bytes(on_gpu=False)
    return num_bytes
