"""Finds what did not fit in llama.cpp, Ollama, LM Studio or MLX, which give no traceback."""

from collections.abc import Iterator
from typing import NamedTuple

from outsize.tools.explain.failed_job import FailedJob
from outsize.tools.explain.figures import GGML_PADDING_BYTES
from outsize.tools.explain.frames import SiteKind
from outsize.tools.explain.gpu import site_evidence
from outsize.tools.explain.lines import any_of, phrase
from outsize.tools.explain.verdict import FAIR, GUESS, STRONG, WEAK, Cause, Evidence
from outsize.utils.units import GiB, KiB, format_size

_DEFAULT_STEP_TOKENS = 512
_TYPICAL_HEADS = 32
_SCORE_BYTES = 4

# From this length, a prompt's attention takes more than a model's other working memory.
_LONG_PROMPT_TOKENS = 8192

# A usual context and the working memory add no more than this to the weights.
_USUAL_OVERHEAD_SHARE = 0.5
_USUAL_OVERHEAD_BYTES = 2 * GiB

# Few people try weights that are larger than this.
_LARGE_WEIGHTS_BYTES = 64 * GiB
_TYPICAL_RAM_BYTES = 16 * GiB

# Frames of llama.cpp's allocations while it computes, and what its servers log by then.
_IS_COMPUTING = any_of(
    r"ggml_cuda_pool|cumemcreate|ggml_cuda_device_malloc|launch_fattn|cublascreate",
    r"prompt processing|server is listening|runner started in",
)

# Where the log does not give the context, it is taken to be a multiple of this.
_TYPICAL_CONTEXT_TOKENS = 8192

# What a token takes in a KV cache is usually a multiple of this.
_KV_TOKEN_ROUNDING_BYTES = 4 * KiB


class _Buffer(NamedTuple):
    """One of llama.cpp's buffers, and the words with which it reports that one failed."""

    cause: Cause
    description: str
    pattern: str


_BUFFERS = (
    _Buffer(
        Cause.KV_CACHE,
        "the KV cache",
        r"kv_cache_init|buffer for (kv|rs) cache|self-attention cache",
    ),
    _Buffer(Cause.LOGITS, "the logits", r"output buffer"),
    _Buffer(
        Cause.ACTIVATIONS,
        "a pass's working memory",
        r"compute (pp |tg )?buffers|gallocr_reserve|graph_reserve|(allocate|reserve) graph",
    ),
    _Buffer(
        Cause.WEIGHTS,
        "the weights",
        r"error loading model|unable to allocate \w{1,12} buffer|load_tensors|clip_(init|model)",
    ),
)


def ggml_evidence(job: FailedJob) -> Iterator[Evidence]:
    """Yield the evidence for a buffer that llama.cpp, or an engine built on it, did not get."""
    sized_buffer = f"{format_size(job.allocation.num_bytes)} buffer" if job.allocation else "buffer"
    named = _find_named_buffer(job.message)
    if named is None:
        if job.site is SiteKind.KV and not job.local.kv_bytes:
            text = f"The {sized_buffer} failed as llama.cpp made its KV cache."
            yield Evidence(Cause.KV_CACHE, FAIR, text)
        if job.allocation:
            yield from _multiple_of_context(job, job.allocation.num_bytes)
        yield from full_device_evidence(job)
        return

    text = f"llama.cpp could not allocate the {sized_buffer} for {named.description}."
    if named.cause is Cause.ACTIVATIONS:
        yield from _compute_buffer(job, text)
    else:
        yield Evidence(named.cause, STRONG + WEAK, text)
    if named.cause is Cause.WEIGHTS and job.mentions(r"unable to allocate (cpu|\w+_host)"):
        yield Evidence(Cause.HOST_RAM, FAIR, "That buffer is in the host's RAM, not on a GPU.")
    if named.cause is not Cause.WEIGHTS:  # What was allocated before may have left it no room.
        yield from (item._replace(weight=WEAK) for item in _largest_part(job))
    yield from _other_processes(job)


def _compute_buffer(job: FailedJob, text: str) -> Iterator[Evidence]:
    """Tell a compute buffer that is mostly attention scores from one that is not."""
    log = job.local
    if job.allocation and log.context_tokens and not log.has_flash_attention:
        step_tokens = min(log.step_tokens or _DEFAULT_STEP_TOKENS, log.context_tokens)
        row_bytes = step_tokens * log.context_tokens * _SCORE_BYTES
        num_heads = job.allocation.num_bytes // row_bytes  # The buffer has room for so many.
        stated_heads = log.num_heads or _TYPICAL_HEADS
        fewest_heads = stated_heads if log.num_heads else stated_heads // 4
        if fewest_heads <= num_heads <= 2 * stated_heads:
            scores = (
                f"Without flash attention, each head's scores take {step_tokens:,} x "
                f"{log.context_tokens:,} tokens x 4 B = {format_size(row_bytes)} of it."
            )
            yield Evidence(Cause.ATTENTION_SCORES, STRONG + WEAK, f"{text} {scores}")
            yield Evidence(Cause.ACTIVATIONS, FAIR, text)
            return
    yield Evidence(Cause.ACTIVATIONS, STRONG, text)
    if not job.allocation or job.allocation.num_bytes < _USUAL_OVERHEAD_BYTES:
        yield Evidence(Cause.WEIGHTS, WEAK, "It comes last, in what the layers on the GPU leave.")
    elif not log.has_flash_attention:
        text = "Without flash attention, so large a buffer is mostly attention scores."
        yield Evidence(Cause.ATTENTION_SCORES, WEAK, text)


def full_device_evidence(job: FailedJob) -> Iterator[Evidence]:
    """Yield the evidence for a GPU that ran out of memory, where no buffer is named."""
    if job.crash_site and job.crash_site.is_traced:
        yield from site_evidence(job)
    if job.trains:
        text = "Training keeps the activations of every layer, which grow with the batch's tokens."
        yield Evidence(Cause.ACTIVATIONS, FAIR, text)

    prompt_tokens = job.local.prompt_tokens or 0
    if prompt_tokens >= _LONG_PROMPT_TOKENS:
        text = f"The model had loaded, and then failed on a prompt of {prompt_tokens:,} tokens."
        # llama.cpp allocates its KV cache before any prompt, and MLX as the prompt is read.
        if job.engine == "MLX":
            yield Evidence(Cause.ATTENTION_SCORES, FAIR + GUESS, text)
            yield Evidence(Cause.KV_CACHE, FAIR, text)
        else:
            yield Evidence(Cause.ACTIVATIONS, FAIR, text)
    elif job.engine != "MLX" and job.mentions(_IS_COMPUTING):
        text = "The model had loaded, and left too little for the buffers that computing takes."
        yield Evidence(Cause.ACTIVATIONS, FAIR, text)

    yield from _largest_part(job)
    yield from _other_processes(job)
    text = "The memory ran out, and the log does not say which part was being allocated."
    causes = [Cause.WEIGHTS, Cause.KV_CACHE, Cause.OTHER_PROCESS]
    for position, cause in enumerate(causes):
        yield Evidence(cause, GUESS - position / 100, text)


def metal_buffer_evidence(job: FailedJob) -> Iterator[Evidence]:
    """Yield the evidence for one tensor that is larger than Metal allows."""
    size = f" of {format_size(job.allocation.num_bytes)}" if job.allocation else ""
    text = (
        f"One tensor{size} passed Metal's limit for a buffer, which is about half of the memory. "
        "Such a tensor most often has a length that is squared."
    )
    yield Evidence(Cause.ATTENTION_SCORES, STRONG, text)
    yield Evidence(Cause.LOGITS, WEAK, "The logits of a whole prompt can be as large.")
    if job.crash_site and job.crash_site.is_traced:
        yield from site_evidence(job)


def refused_load_evidence(job: FailedJob) -> Iterator[Evidence]:
    """Yield the evidence for an engine that expected the model not to fit, and so did not try."""
    log = job.local
    needed_bytes = log.needed_bytes
    need = format_size(needed_bytes) if needed_bytes else "more than is free"
    text = f"The engine expected to need {need}"
    if log.available_bytes:
        text += f", and found {format_size(log.available_bytes)}"
    yield Evidence(Cause.WEIGHTS, WEAK + GUESS, f"{text}.")

    if needed_bytes and log.weights_bytes:
        weights = f"The weights take about {format_size(log.weights_bytes)} of that"
        usual_bytes = log.weights_bytes * (1 + _USUAL_OVERHEAD_SHARE) + _USUAL_OVERHEAD_BYTES
        if needed_bytes > usual_bytes:
            text = f"{weights}, and the rest grows with the context{_context_words(job)}."
            yield Evidence(Cause.KV_CACHE, STRONG + WEAK, text)
        else:
            yield Evidence(Cause.WEIGHTS, FAIR, f"{weights}.")
    elif (log.likely_kv_bytes or 0) > (needed_bytes or _LARGE_WEIGHTS_BYTES) / 4:
        text = f"Much of that is for the context{_context_words(job)}."
        yield Evidence(Cause.KV_CACHE, STRONG, text)
    elif not needed_bytes or needed_bytes > _TYPICAL_RAM_BYTES:
        text = "The estimate includes a KV cache for the whole context."
        yield Evidence(Cause.KV_CACHE, WEAK + GUESS / 2, text)

    if needed_bytes and log.ram_bytes and needed_bytes < 0.7 * log.ram_bytes:
        text = (
            f"The host has {format_size(log.ram_bytes)}, which would do. Other programs hold it, "
            "or a container's page cache is counted as used."
        )
        yield Evidence(Cause.HOST_RAM, STRONG + WEAK, text)
    else:
        yield Evidence(Cause.HOST_RAM, WEAK, "What does not fit on a GPU has to fit in free RAM.")


def oversized_load_evidence(job: FailedJob) -> Iterator[Evidence]:
    """Yield evidence that a job which gave no reason for its end was too large for the machine."""
    log = job.local
    capacity_bytes = (log.ram_bytes or job.ram_bytes or _LARGE_WEIGHTS_BYTES) + (
        log.vram_bytes or 0
    )
    kv_bytes = log.likely_kv_bytes or 0
    if kv_bytes > _LARGE_WEIGHTS_BYTES or (log.weights_bytes or 0) + kv_bytes > capacity_bytes:
        yield from _largest_part(job)


def _largest_part(job: FailedJob) -> Iterator[Evidence]:
    """Yield evidence for the weights, the KV cache or both, by their shares of the memory."""
    weights_bytes = job.local.weights_bytes or 0
    kv_bytes = job.local.likely_kv_bytes or 0
    is_cache_large = kv_bytes > (weights_bytes / 3 or _USUAL_OVERHEAD_BYTES)
    if is_cache_large:
        about = "" if job.local.kv_bytes else "about "
        text = f"The KV cache takes {about}{format_size(kv_bytes)}{_context_words(job)}."
        is_largest = kv_bytes > weights_bytes > 0
        yield Evidence(Cause.KV_CACHE, STRONG if is_largest else FAIR, text)
    if weights_bytes > kv_bytes:
        text = f"The weights take about {format_size(weights_bytes)}"
        vram_bytes = job.local.vram_bytes or job.vram_bytes
        text += f", and a GPU has {format_size(vram_bytes)}." if vram_bytes else "."
        fills_gpu = vram_bytes is not None and weights_bytes > 0.85 * vram_bytes
        yield Evidence(Cause.WEIGHTS, FAIR if fills_gpu else WEAK, text)


def _context_words(job: FailedJob) -> str:
    num_tokens = job.local.context_tokens
    return f" ({num_tokens:,} tokens in all)" if num_tokens else ""


def _other_processes(job: FailedJob) -> Iterator[Evidence]:
    """Yield evidence that most of the GPU was in use before the model was loaded."""
    total_bytes = job.local.vram_bytes or job.vram_bytes
    free_bytes = job.local.free_vram_bytes
    if total_bytes and free_bytes is not None and free_bytes < total_bytes / 2:
        text = (
            f"Only {format_size(free_bytes)} of the GPU's {format_size(total_bytes)} was free "
            "before the model was loaded."
        )
        yield Evidence(Cause.OTHER_PROCESS, STRONG + WEAK + GUESS, text)


def _find_named_buffer(message: str) -> _Buffer | None:
    """Return the buffer that is named first in the lines after the allocator's."""
    positions = {}
    for buffer in _BUFFERS:
        if match := phrase(buffer.pattern).search(message):
            positions[buffer] = match.start()
    return min(positions, key=lambda buffer: positions[buffer], default=None)


def _multiple_of_context(job: FailedJob, buffer_bytes: int) -> Iterator[Evidence]:
    """Yield evidence for the KV cache if the buffer has a round size for each token."""
    stated_tokens = job.local.context_tokens
    context_tokens = stated_tokens or _TYPICAL_CONTEXT_TOKENS
    padding_bytes = buffer_bytes % (context_tokens * _KV_TOKEN_ROUNDING_BYTES)
    if padding_bytes > GGML_PADDING_BYTES:
        return
    if stated_tokens:
        token_bytes = (buffer_bytes - padding_bytes) // stated_tokens
        shape = f"{stated_tokens:,} tokens x {format_size(token_bytes)}"
    else:
        shape = "a round number"
    text = (
        f"The {format_size(buffer_bytes)} buffer is {shape}, as a KV cache is and weights are not."
    )
    yield Evidence(Cause.KV_CACHE, WEAK, text)
