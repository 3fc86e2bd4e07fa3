"""Works out the values of an engine's flags with which a failed job would have fitted."""

import re
from dataclasses import dataclass, replace

from outsize.planner.catalog.dimensions import Dimensions
from outsize.tools.estimators.vllm_memory import (
    MIN_USEFUL_CONTEXT_TOKENS,
    VllmSettings,
    longest_context,
)
from outsize.tools.explain.failed_job import FailedJob

FLEXGEN_DEFAULT_PROMPT_TOKENS = 512
FLEXGEN_DEFAULT_NEW_TOKENS = 32

# FlexGen computes in float16.
FLEXGEN_VALUE_BYTES = 2

# The share of a GPU that FlexGen's tensors can fill.
_FLEXGEN_USABLE_SHARE = 0.95

# A block holds its input, that input's norm, the queries, keys and values, and its output.
_HIDDEN_STATE_COPIES = 6

# The first and third numbers of this flag are the percentages of weights and KV cache on the GPU.
_FLEXGEN_PERCENT = re.compile(r"--percent\s*(?P<weights>\d{1,3})\s+\d+\s+(?P<cache>\d{1,3})\s")

_TENSOR_PARALLEL_SIZES = (1, 2, 4, 8)

# A log can state any context, and the search for one that fits takes time in proportion to it.
_MAX_CONTEXT_TOKENS = 1 << 20

# The most that the weights should take of each GPU, when more GPUs are advised.
_MAX_WEIGHTS_SHARE = 0.8


@dataclass(frozen=True)
class FlexGenJob:
    """What decides the memory that a FlexGen job takes on its GPU."""

    model: Dimensions
    prompt_tokens: int
    cached_tokens: int
    """The tokens in the KV cache for each row of a GPU batch, over all the GPU batches."""
    score_bytes: int
    """What each attention score takes, over the copies that are held at once."""
    weights_share: float = 1
    """The share of the weights that is on the GPU."""
    cache_share: float = 1
    """The share of the KV cache that is on the GPU."""

    @property
    def fixed_bytes(self) -> int:
        """What the job takes whatever its batch size."""
        return int(self.model.weights_bytes(FLEXGEN_VALUE_BYTES) * self.weights_share)

    @property
    def row_bytes(self) -> int:
        """What each row of a GPU batch adds at the peak, which is in the prefill."""
        model = self.model
        largest_bytes_per_token = max(
            model.heads * self.prompt_tokens * self.score_bytes,
            model.ffn * FLEXGEN_VALUE_BYTES,
            model.vocabulary * FLEXGEN_VALUE_BYTES,
        )
        hidden_bytes_per_token = _HIDDEN_STATE_COPIES * model.hidden * FLEXGEN_VALUE_BYTES
        activation_bytes = self.prompt_tokens * (largest_bytes_per_token + hidden_bytes_per_token)
        cache_bytes = model.kv_bytes(self.cached_tokens, FLEXGEN_VALUE_BYTES)
        return int(cache_bytes * self.cache_share) + activation_bytes

    def max_rows(self, vram_bytes: int) -> int:
        """Return the largest GPU batch that fits a GPU of `vram_bytes`."""
        room_bytes = int(vram_bytes * _FLEXGEN_USABLE_SHARE - self.fixed_bytes)
        return max(0, room_bytes // self.row_bytes)


def read_flexgen_job(job: FailedJob) -> FlexGenJob | None:
    """Return the settings of a job in FlexGen or in H2O's fork of it, if its model is known."""
    if not job.model:
        return None
    prompt_tokens = job.settings.count("seq_len") or FLEXGEN_DEFAULT_PROMPT_TOKENS
    new_tokens = job.settings.count("new_tokens") or FLEXGEN_DEFAULT_NEW_TOKENS
    cached_tokens = prompt_tokens + new_tokens
    score_bytes = 4
    if ratio := job.settings.number("heavy_hitter_ratio"):
        # H2O keeps twice its ratio of the prompt, and takes the softmax in float32.
        kept_tokens = 2 * int(ratio * prompt_tokens)
        if job.mentions("--hh-all"):
            cached_tokens = kept_tokens
        else:
            cached_tokens = min(kept_tokens, prompt_tokens) + new_tokens
        score_bytes = 8

    percent = _FLEXGEN_PERCENT.search(job.excerpt.text)
    return FlexGenJob(
        model=job.model,
        prompt_tokens=prompt_tokens,
        cached_tokens=cached_tokens * (job.settings.count("micro_batches") or 1),
        score_bytes=score_bytes,
        weights_share=int(percent["weights"]) / 100 if percent else 1,
        cache_share=int(percent["cache"]) / 100 if percent else 1,
    )


def smaller_batch_size(job: FailedJob) -> int | None:
    """Return a batch size to try, or None if the log gives none above 1.

    It is half the batch, or less if that is what lets a large failed tensor and one copy of it fit
    in the memory that was free.
    """
    batch_size = job.settings.count("batch_size")
    if not batch_size or batch_size == 1:
        return None
    if job.gpu and job.allocation and job.allocation_is_large:
        fitting_size = batch_size * job.gpu.free_bytes // (2 * job.allocation.num_bytes)
        return max(1, min(batch_size // 2, fitting_size))
    return batch_size // 2


def lower_batch_size(job: FailedJob, flag: str) -> str:
    """Return the advice to make the batch smaller, in an engine that sets it with `flag`."""
    if batch_size := smaller_batch_size(job):
        return f"set {flag} {batch_size}"
    if job.settings.count("batch_size"):
        return "shorten the sequences, since the batch is 1 already"
    return f"lower {flag}"


def fitting_vllm_settings(job: FailedJob) -> VllmSettings | None:
    """Return the fewest GPUs on which vLLM starts with a useful context, and the longest there.

    They are no fewer than the job had. It returns None if that cannot be worked out.
    """
    model = job.model
    vram_bytes = job.vram_bytes
    if not (model and vram_bytes) or job.has_uncounted_quantization:
        return None
    wanted_tokens = job.settings.count("seq_len") or model.context or MIN_USEFUL_CONTEXT_TOKENS
    for tensor_ranks in _TENSOR_PARALLEL_SIZES:
        if tensor_ranks < job.num_shards or model.heads % tensor_ranks:
            continue
        settings = VllmSettings(min(wanted_tokens, _MAX_CONTEXT_TOKENS), tensor_ranks)
        fitting_tokens = longest_context(model, vram_bytes, settings)
        if fitting_tokens >= min(wanted_tokens, MIN_USEFUL_CONTEXT_TOKENS):
            return replace(settings, context_tokens=fitting_tokens)
    return None


def larger_gpu_count(job: FailedJob) -> int:
    """Return at least twice the job's GPUs, or a power of two on which the weights leave room."""
    num_filled_gpus = 0
    if job.weights_bytes and job.vram_bytes:
        num_filled_gpus = int(job.weights_bytes / (_MAX_WEIGHTS_SHARE * job.vram_bytes))
    next_power_of_two = 1 << num_filled_gpus.bit_length()
    return max(2 * job.num_shards, next_power_of_two)
