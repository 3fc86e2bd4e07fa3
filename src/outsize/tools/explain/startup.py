"""Servers that refuse to start, because their pool for the KV cache would be too small."""

from collections.abc import Iterator
from dataclasses import dataclass

from outsize.tools.explain.factors import factor_clues
from outsize.tools.explain.failed_job import FailedJob
from outsize.tools.explain.figures import find_count, find_size, to_bytes
from outsize.tools.explain.frames import SiteKind, other_error
from outsize.tools.explain.gpu import size_clues
from outsize.tools.explain.lines import phrase
from outsize.tools.explain.verdict import FAIR, GUESS, PROOF, STRONG, WEAK, Cause, Evidence
from outsize.utils.units import MiB, format_size

_GGML_BUFFERS = {
    Cause.KV_CACHE: (r"kv_cache_init|buffer for kv cache|self-attention cache", "the KV cache"),
    Cause.ACTIVATIONS: (
        r"compute (pp )?buffers|gallocr_reserve|graph_reserve",
        "a pass's working memory",
    ),
    Cause.WEIGHTS: (
        r"error loading model|unable to allocate \w{1,12} buffer|load_tensors",
        "the weights",
    ),
}


@dataclass(frozen=True)
class LoggedKVPool:
    """What vLLM says of its KV pool."""

    context_tokens: int | None
    fitting_tokens: int | None
    needed_bytes: int | None
    available_bytes: int | None


def read_pool(job: FailedJob) -> LoggedKVPool:
    text = job.excerpt.squeezed
    context = find_count(text, r"max seq len \({}\)")
    needed, available = (
        find_size(text, "{} kv cache is needed"),
        find_size(text, r"available kv cache memory \({}"),
    )
    fitting = find_count(text, r"(?:stored in kv cache \(|estimated maximum model length is ){}")
    if not fitting and context and needed and available:
        fitting = context * available // needed
    return LoggedKVPool(context, fitting, needed, available)


def read_free_memory(job: FailedJob) -> tuple[int, int] | None:
    """The free and total bytes that vLLM found at its start."""
    match = phrase(r"\((\d{1,6}\.?\d*)/([1-9]\d{0,5}\.?\d*) gib\) on startup").search(
        job.excerpt.squeezed
    )
    return (to_bytes(match[1], "g"), to_bytes(match[2], "g")) if match else None


def short_pool_clues(job: FailedJob) -> Iterator[Evidence]:
    pool = read_pool(job)
    evidence = "The KV pool cannot hold one sequence of the whole context."
    if pool.context_tokens and pool.fitting_tokens:
        evidence = f"The context is {pool.context_tokens:,} tokens, and the KV pool holds {pool.fitting_tokens:,}."
    yield Evidence(Cause.KV_CACHE, PROOF, evidence)
    if pool.needed_bytes and pool.available_bytes:
        needed, left = format_size(pool.needed_bytes), format_size(pool.available_bytes)
        yield Evidence(
            Cause.KV_CACHE, WEAK, f"One such sequence takes {needed}, and the weights leave {left}."
        )
    elif job.model and pool.context_tokens:
        needed = format_size(job.model.kv_bytes(pool.context_tokens, job.value_bytes))
        yield Evidence(
            Cause.KV_CACHE, WEAK, f"One such sequence takes {needed} of keys and values."
        )
    if pool.fitting_tokens and pool.fitting_tokens < 1024:
        yield Evidence(
            Cause.WEIGHTS, FAIR, "The weights leave too little for a context of any useful length."
        )


def no_pool_clues(job: FailedJob) -> Iterator[Evidence]:
    text = job.excerpt.squeezed
    parts = {
        Cause.WEIGHTS: find_size(
            text, "model weights take {}", "(?:model loading|loading model weights) took {}"
        ),
        Cause.ACTIVATIONS: find_size(text, "activation peak memory takes {}"),
        Cause.OTHER_PROCESS: find_size(text, "non_torch_memory takes {}"),
    }
    names = (
        "The weights take",
        "Its largest step takes",
        "Memory outside PyTorch, such as other processes', takes",
    )
    rest = find_size(text, "reserved for kv cache is {}", "available kv cache memory: {}")
    if rest is not None and all(size is not None for size in parts.values()):
        share_bytes = rest + sum(filter(None, parts.values()))
    else:
        share_bytes = int((job.vram_bytes or 0) * (job.settings.number("utilization") or 0.9))
    for (cause, size), name in zip(parts.items(), names, strict=True):
        if size and share_bytes > 0 and (share := size / share_bytes) > 0.2:
            # The weights are expected to take most, and the others are not.
            weight = (
                (STRONG if share > 0.7 else WEAK)
                if cause is Cause.WEIGHTS
                else FAIR
                if share > 0.3
                else WEAK
            )
            evidence = f"{name} {format_size(size)} of the {format_size(share_bytes)} that the engine may use."
            yield Evidence(cause, weight, evidence)
    if not parts[Cause.WEIGHTS]:
        yield from size_clues(job)
    evidence = "After the weights and one trial step, nothing of the engine's share of the GPU was left for the KV cache"
    evidence += f": it lacked {format_size(-rest)}." if rest and rest < 0 else "."
    yield Evidence(Cause.WEIGHTS, WEAK, evidence)
    yield Evidence(
        Cause.ACTIVATIONS,
        GUESS,
        "The trial step grows with the context and the number of sequences.",
    )
    yield Evidence(
        Cause.OTHER_PROCESS, GUESS, "What other processes hold counts against that share."
    )


def busy_clues(job: FailedJob) -> Iterator[Evidence]:
    if not (sizes := read_free_memory(job)):
        yield Evidence(
            Cause.OTHER_PROCESS,
            STRONG,
            "The GPU's free memory was not what the engine expected as it started.",
        )
        return
    free, total = sizes
    evidence = f"Before it loaded anything, {format_size(total - free)} of the GPU's {format_size(total)} was in use."
    yield Evidence(Cause.OTHER_PROCESS, PROOF if free < 0.85 * total else STRONG, evidence)


def warm_up_clues(job: FailedJob) -> Iterator[Evidence]:
    """TGI and its forks say that memory was short after any error in their warm-up."""
    if error := other_error(job.excerpt):
        yield Evidence(
            Cause.NOT_MEMORY,
            STRONG,
            f"The server blames memory for any error in its warm-up. Its own was {error}",
        )
    yield from size_clues(job)
    yield Evidence(
        Cause.ACTIVATIONS,
        WEAK,
        "The server failed in a trial pass over its largest batch of prompts.",
    )
    yield Evidence(
        Cause.NOT_MEMORY,
        GUESS,
        "It gives this message for any error there, and the log shows no allocator's.",
    )


def ggml_clues(job: FailedJob) -> Iterator[Evidence]:
    """llama.cpp names the buffer in the lines after the allocator's."""
    size = f"{format_size(job.request.num_bytes)} " if job.request else ""
    named = [
        (m.start(), cause)
        for cause, (text, _) in _GGML_BUFFERS.items()
        if (m := phrase(text).search(job.message))
    ]
    if named:
        cause = min(named)[1]
        yield Evidence(
            cause,
            STRONG + WEAK,
            f"llama.cpp could not allocate the {size}buffer for {_GGML_BUFFERS[cause][1]}.",
        )
    elif job.site is SiteKind.KV:
        yield Evidence(
            Cause.KV_CACHE, FAIR, f"The {size}buffer failed as llama.cpp made its KV cache."
        )
    yield from factor_clues(job)
    context = job.settings.count("seq_len") or 8192
    if job.request and (excess := job.request.num_bytes % (context * MiB // 256)) <= 4096:
        each = format_size((job.request.num_bytes - excess) // context)
        stated = (
            f"{context:,} tokens x {each}" if job.settings.count("seq_len") else "a round number"
        )
        yield Evidence(
            Cause.KV_CACHE,
            WEAK,
            f"The {size}buffer is {stated}, as a KV cache is and weights are not.",
        )
    for cause in (Cause.WEIGHTS, Cause.KV_CACHE):
        yield Evidence(cause, GUESS, f"llama.cpp could not allocate a {size}buffer.")
