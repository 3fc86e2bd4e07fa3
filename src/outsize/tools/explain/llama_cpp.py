"""Finds which of its buffers llama.cpp could not allocate."""

from collections.abc import Iterator
from typing import NamedTuple

from outsize.tools.explain.factors import shape_evidence
from outsize.tools.explain.failed_job import FailedJob
from outsize.tools.explain.figures import GGML_PADDING_BYTES
from outsize.tools.explain.frames import SiteKind
from outsize.tools.explain.lines import phrase
from outsize.tools.explain.verdict import FAIR, GUESS, STRONG, WEAK, Cause, Evidence
from outsize.utils.units import KiB, format_size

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
        Cause.KV_CACHE, "the KV cache", r"kv_cache_init|buffer for kv cache|self-attention cache"
    ),
    _Buffer(
        Cause.ACTIVATIONS,
        "a pass's working memory",
        r"compute (pp )?buffers|gallocr_reserve|graph_reserve",
    ),
    _Buffer(
        Cause.WEIGHTS,
        "the weights",
        r"error loading model|unable to allocate \w{1,12} buffer|load_tensors",
    ),
)


def llama_cpp_evidence(job: FailedJob) -> Iterator[Evidence]:
    """Yield the evidence for a failed allocation in llama.cpp."""
    sized_buffer = f"{format_size(job.allocation.num_bytes)} buffer" if job.allocation else "buffer"
    if named := _find_named_buffer(job.message):
        text = f"llama.cpp could not allocate the {sized_buffer} for {named.description}."
        yield Evidence(named.cause, STRONG + WEAK, text)
    elif job.site is SiteKind.KV:
        text = f"The {sized_buffer} failed as llama.cpp made its KV cache."
        yield Evidence(Cause.KV_CACHE, FAIR, text)

    yield from shape_evidence(job)
    if job.allocation:
        yield from _multiple_of_context(job, job.allocation.num_bytes)
    for cause in (Cause.WEIGHTS, Cause.KV_CACHE):
        yield Evidence(cause, GUESS, f"llama.cpp could not allocate a {sized_buffer}.")


def _find_named_buffer(message: str) -> _Buffer | None:
    """Return the buffer that is named first in the lines after the allocator's."""
    positions = {}
    for buffer in _BUFFERS:
        if match := phrase(buffer.pattern).search(message):
            positions[buffer] = match.start()
    return min(positions, key=lambda buffer: positions[buffer], default=None)


def _multiple_of_context(job: FailedJob, buffer_bytes: int) -> Iterator[Evidence]:
    """Yield evidence for the KV cache if the buffer has a round size for each token."""
    stated_tokens = job.settings.count("seq_len")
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
