"""Finds why a server refused to start: its KV pool was too small, or its GPU was in use."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from outsize.tools.estimators.vllm_memory import DEFAULT_UTILIZATION
from outsize.tools.explain.failed_job import FailedJob
from outsize.tools.explain.figures import find_count, find_size, to_bytes
from outsize.tools.explain.frames import find_other_error
from outsize.tools.explain.gpu import model_size_evidence
from outsize.tools.explain.lines import phrase
from outsize.tools.explain.verdict import FAIR, GUESS, PROOF, STRONG, WEAK, Cause, Evidence
from outsize.utils.units import format_size

# With a pool smaller than this, the weights are to blame as well as the context.
_MIN_USEFUL_POOL_TOKENS = 1024

# How to start a sentence about each thing that vLLM's memory profile lists.
_PROFILE_SUBJECTS = {
    Cause.WEIGHTS: "The weights take",
    Cause.ACTIVATIONS: "Its largest step takes",
    Cause.OTHER_PROCESS: "Memory outside PyTorch, such as other processes', takes",
}


@dataclass(frozen=True)
class LoggedKVPool:
    """What vLLM says of a KV pool that cannot hold the context."""

    context_tokens: int | None
    fitting_tokens: int | None
    """The longest context that the pool would hold."""
    needed_bytes: int | None
    available_bytes: int | None


class StartupMemory(NamedTuple):
    """The memory that vLLM found on its GPU as it started."""

    free_bytes: int
    total_bytes: int


def read_kv_pool(job: FailedJob) -> LoggedKVPool:
    """Return the figures that the log has about vLLM's KV pool."""
    text = job.excerpt.squeezed
    context_tokens = find_count(text, r"max seq len \({}\)")
    needed_bytes = find_size(text, "{} kv cache is needed")
    available_bytes = find_size(text, r"available kv cache memory \({}")
    fitting_tokens = find_count(
        text, r"(?:stored in kv cache \(|estimated maximum model length is ){}"
    )
    if not fitting_tokens and context_tokens and needed_bytes and available_bytes:
        fitting_tokens = context_tokens * available_bytes // needed_bytes
    return LoggedKVPool(context_tokens, fitting_tokens, needed_bytes, available_bytes)


def read_startup_memory(job: FailedJob) -> StartupMemory | None:
    """Return the figures in vLLM's complaint that too little of the GPU is free."""
    pattern = phrase(r"\((?P<free>\d{1,6}\.?\d*)/(?P<total>[1-9]\d{0,5}\.?\d*) gib\) on startup")
    if match := pattern.search(job.excerpt.squeezed):
        return StartupMemory(to_bytes(match["free"], "gib"), to_bytes(match["total"], "gib"))
    return None


def short_pool_evidence(job: FailedJob) -> Iterator[Evidence]:
    """Yield the evidence for a server whose KV pool cannot hold one sequence of the context."""
    pool = read_kv_pool(job)
    if pool.context_tokens and pool.fitting_tokens:
        text = (
            f"The context is {pool.context_tokens:,} tokens, "
            f"and the KV pool holds {pool.fitting_tokens:,}."
        )
    else:
        text = "The KV pool cannot hold one sequence of the whole context."
    yield Evidence(Cause.KV_CACHE, PROOF, text)

    if pool.needed_bytes and pool.available_bytes:
        text = (
            f"One such sequence takes {format_size(pool.needed_bytes)}, "
            f"and the weights leave {format_size(pool.available_bytes)}."
        )
        yield Evidence(Cause.KV_CACHE, WEAK, text)
    elif job.model and pool.context_tokens:
        needed_bytes = job.model.kv_bytes(pool.context_tokens, job.value_bytes)
        text = f"One such sequence takes {format_size(needed_bytes)} of keys and values."
        yield Evidence(Cause.KV_CACHE, WEAK, text)

    if pool.fitting_tokens and pool.fitting_tokens < _MIN_USEFUL_POOL_TOKENS:
        text = "The weights leave too little for a context of any useful length."
        yield Evidence(Cause.WEIGHTS, FAIR, text)


def no_pool_evidence(job: FailedJob) -> Iterator[Evidence]:
    """Yield the evidence for a server that had no memory left for a KV pool at all."""
    log = job.excerpt.squeezed
    profile = {
        Cause.WEIGHTS: find_size(
            log, "model weights take {}", "(?:model loading|loading model weights) took {}"
        ),
        Cause.ACTIVATIONS: find_size(log, "activation peak memory takes {}"),
        Cause.OTHER_PROCESS: find_size(log, "non_torch_memory takes {}"),
    }
    pool_bytes = find_size(log, "reserved for kv cache is {}", "available kv cache memory: {}")
    yield from _profile_evidence(job, profile, pool_bytes)
    if not profile[Cause.WEIGHTS]:
        yield from model_size_evidence(job)

    text = (
        "After the weights and one trial step, nothing of the engine's share of the GPU was left "
        "for the KV cache"
    )
    text += f": it lacked {format_size(-pool_bytes)}." if pool_bytes and pool_bytes < 0 else "."
    yield Evidence(Cause.WEIGHTS, WEAK, text)
    text = "The trial step grows with the context and the number of sequences."
    yield Evidence(Cause.ACTIVATIONS, GUESS, text)
    text = "What other processes hold counts against that share."
    yield Evidence(Cause.OTHER_PROCESS, GUESS, text)


def _profile_evidence(
    job: FailedJob, profile: dict[Cause, int | None], pool_bytes: int | None
) -> Iterator[Evidence]:
    """Yield each part of vLLM's memory profile that takes much of what the engine may use."""
    sizes = {cause: num_bytes for cause, num_bytes in profile.items() if num_bytes is not None}
    if pool_bytes is not None and len(sizes) == len(profile):
        usable_bytes = pool_bytes + sum(sizes.values())
    else:
        utilization = job.settings.number("utilization") or DEFAULT_UTILIZATION
        usable_bytes = int((job.vram_bytes or 0) * utilization)
    if usable_bytes <= 0:
        return

    for cause, num_bytes in sizes.items():
        share = num_bytes / usable_bytes
        if share <= 0.2:
            continue
        # The weights are expected to take most of it, and the others are not.
        if cause is Cause.WEIGHTS:
            weight = STRONG if share > 0.7 else WEAK
        else:
            weight = FAIR if share > 0.3 else WEAK
        text = (
            f"{_PROFILE_SUBJECTS[cause]} {format_size(num_bytes)} "
            f"of the {format_size(usable_bytes)} that the engine may use."
        )
        yield Evidence(cause, weight, text)


def busy_gpu_evidence(job: FailedJob) -> Iterator[Evidence]:
    """Yield the evidence for a server that found too little of its GPU free."""
    memory = read_startup_memory(job)
    if memory is None:
        text = "The GPU's free memory was not what the engine expected as it started."
        yield Evidence(Cause.OTHER_PROCESS, STRONG, text)
        return
    text = (
        f"Before it loaded anything, {format_size(memory.total_bytes - memory.free_bytes)} "
        f"of the GPU's {format_size(memory.total_bytes)} was in use."
    )
    is_much_in_use = memory.free_bytes < 0.85 * memory.total_bytes
    yield Evidence(Cause.OTHER_PROCESS, PROOF if is_much_in_use else STRONG, text)


def warm_up_evidence(job: FailedJob) -> Iterator[Evidence]:
    """Yield the evidence for TGI and its forks, which blame memory for any error in a warm-up."""
    if error := find_other_error(job.excerpt):
        text = f"The server blames memory for any error in its warm-up. Its own was {error}"
        yield Evidence(Cause.NOT_MEMORY, STRONG, text)
    yield from model_size_evidence(job)
    text = "The server failed in a trial pass over its largest batch of prompts."
    yield Evidence(Cause.ACTIVATIONS, WEAK, text)
    text = "It gives this message for any error there, and the log shows no allocator's."
    yield Evidence(Cause.NOT_MEMORY, GUESS, text)
