"""Finds what filled a GPU, from the allocator's figures, the traceback and the model's size."""

from collections.abc import Iterator

from outsize.tools.explain.factors import shape_evidence
from outsize.tools.explain.failed_job import FailedJob
from outsize.tools.explain.figures import GpuSnapshot
from outsize.tools.explain.frames import SiteKind
from outsize.tools.explain.verdict import FAIR, GUESS, PROOF, STRONG, WEAK, Cause, Evidence
from outsize.utils.units import GiB, format_size

# A parameter's weight, gradient, float32 master weight and two moments.
_ADAM_BYTES_PER_PARAMETER = 16

# Weights that take more than this share of a GPU leave too little to run in.
_MAX_WEIGHTS_SHARE = 0.88

# Evidence counts for this much less when it comes from the last lines and not from a traceback.
_UNTRACED_FACTOR = 0.8

# And this much less when it is about a small tensor, which only happened to come next.
_LAST_STRAW_FACTOR = 0.6

# The size of the largest common GPU.
_LARGE_VRAM_BYTES = 80 * GiB

# The cause that each crash site points to, and how strongly.
_SITE_CAUSES = {
    SiteKind.LOAD: (Cause.WEIGHTS, STRONG),
    SiteKind.SAVE: (Cause.WEIGHTS, STRONG),
    SiteKind.OPTIMIZER: (Cause.OPTIMIZER_STATE, STRONG),
    SiteKind.KV: (Cause.KV_CACHE, STRONG),
    SiteKind.LOGITS: (Cause.LOGITS, STRONG),
    SiteKind.SCORES: (Cause.ATTENTION_SCORES, STRONG),
    SiteKind.GRAPHS: (Cause.ACTIVATIONS, FAIR),
    SiteKind.BACKWARD: (Cause.ACTIVATIONS, WEAK),
    SiteKind.FORWARD: (Cause.ACTIVATIONS, WEAK),
}


def gpu_evidence(job: FailedJob) -> list[Evidence]:
    """Return all the evidence for a job that ran out of memory on a GPU."""
    evidence = [*site_evidence(job), *shape_evidence(job)]
    if job.gpu and job.allocation and not job.allocation_is_large:
        evidence = [_as_last_straw(job, item) for item in evidence]
    evidence += model_size_evidence(job)
    evidence += _guess_from_size(job)
    if job.gpu and job.allocation:
        asked_bytes = job.allocation.num_bytes
        evidence += _other_processes(job.gpu, asked_bytes)
        evidence += _refusal_by_driver(job.gpu, asked_bytes)
        gaps = list(_fragmentation(job.gpu, asked_bytes, is_large=job.allocation_is_large))
        if gaps and job.allocation_is_large and all(item.weight <= GUESS for item in evidence):
            # Gaps are only half of it, since a smaller tensor would have fitted one.
            evidence[0] = evidence[0]._replace(weight=WEAK)
        evidence += gaps
    return evidence


def site_evidence(job: FailedJob) -> Iterator[Evidence]:
    """Yield what the place where the job died points to."""
    site = job.crash_site
    if site is None:
        return
    cause, weight = _SITE_CAUSES[site.kind]
    if site.is_traced:
        yield Evidence(cause, weight, f"The traceback ends in {site.kind.value}.")
    else:
        text = f"The last lines before the failure speak of {site.kind.value}."
        yield Evidence(cause, weight * _UNTRACED_FACTOR, text)


def model_size_evidence(job: FailedJob) -> Iterator[Evidence]:
    """Yield evidence that the model is too large for its GPUs, whatever the batch."""
    vram_bytes = job.vram_bytes
    weights_bytes = job.weights_bytes
    if not (job.model and vram_bytes and weights_bytes):
        return
    shard_bytes = weights_bytes // job.num_shards
    comparison = f"The weights take {format_size(weights_bytes)}"
    if job.num_shards > 1:
        comparison += f", or {format_size(shard_bytes)} on each of {job.num_shards} GPUs"
    comparison += f", and a GPU has {format_size(vram_bytes)}"

    # If a job got past loading more than fits, its weights must be split or quantized in a way
    # that the log omits.
    is_past_loading = job.site not in (None, SiteKind.LOAD, SiteKind.SAVE)
    is_contradicted = is_past_loading and shard_bytes > vram_bytes
    if shard_bytes > _MAX_WEIGHTS_SHARE * vram_bytes and not is_contradicted:
        yield Evidence(Cause.WEIGHTS, STRONG, f"{comparison}: no batch size or context makes room.")
        if job.gpu and job.gpu.allocated_bytes < 0.9 * shard_bytes:
            allocated = format_size(job.gpu.allocated_bytes)
            text = f"Only {allocated} had been allocated: it died while loading."
            yield Evidence(Cause.WEIGHTS, WEAK, text)
    elif job.trains:
        yield from _optimizer_state(job, job.model.parameters, vram_bytes)
    elif not is_past_loading and _may_load_in_float32(job) and 2 * shard_bytes > vram_bytes:
        text = f"{comparison}, but loaded in float32 they take twice that."
        yield Evidence(Cause.WEIGHTS, WEAK, text)


def _may_load_in_float32(job: FailedJob) -> bool:
    """Return whether the job may have used transformers with no dtype, which meant float32."""
    return job.engine in (None, "transformers") and not job.settings.words("dtype")


def _optimizer_state(job: FailedJob, num_parameters: int, vram_bytes: int) -> Iterator[Evidence]:
    """Yield evidence that training the whole model takes more than its GPUs have."""
    state_bytes = _ADAM_BYTES_PER_PARAMETER * num_parameters // job.num_shards
    if job.has_adapter or job.site is SiteKind.LOAD or state_bytes <= vram_bytes:
        return
    arithmetic = f"{num_parameters / 1e9:.1f}B parameters x {_ADAM_BYTES_PER_PARAMETER} B"
    if job.num_shards > 1:
        arithmetic += f" / {job.num_shards} GPUs"
    text = (
        f"Training with Adam holds {arithmetic} = {format_size(state_bytes)}, "
        f"and a GPU has {format_size(vram_bytes)}."
    )
    yield Evidence(Cause.OPTIMIZER_STATE, FAIR, text)


def _as_last_straw(job: FailedJob, item: Evidence) -> Evidence:
    """Weaken evidence about a small tensor, since on a full GPU whichever comes next fails."""
    if item.cause in (Cause.WEIGHTS, Cause.OPTIMIZER_STATE):  # These are made of small tensors.
        return item
    cause = item.cause
    if job.trains and cause is Cause.ATTENTION_SCORES:
        # Each block's scores are kept for the backward pass, among its other activations.
        cause = Cause.ACTIVATIONS
    return Evidence(cause, item.weight * _LAST_STRAW_FACTOR, item.text)


def _other_processes(gpu: GpuSnapshot, asked_bytes: int) -> Iterator[Evidence]:
    """Yield evidence that what others hold is much, and would have covered the allocation."""
    share = gpu.others_bytes / gpu.total_bytes
    lacking_bytes = asked_bytes - gpu.free_bytes
    if share <= 0.15 or gpu.others_bytes <= max(GiB, lacking_bytes):
        return
    others = format_size(gpu.others_bytes)
    total = format_size(gpu.total_bytes)

    if gpu.others_are_stated:
        if share > 0.5:
            weight = PROOF + FAIR
        elif share > 0.25:
            weight = STRONG + WEAK
        else:
            weight = FAIR
        text = f"Other processes hold {others} of the GPU's {total}."
    else:
        weight = STRONG + 2 * WEAK * share if share > 0.3 else FAIR
        reserved = format_size(gpu.allocated_bytes + gpu.idle_bytes)
        text = (
            f"{total} - {format_size(gpu.free_bytes)} free - {reserved} reserved "
            f"leaves about {others} that PyTorch does not hold."
        )
    yield Evidence(Cause.OTHER_PROCESS, weight, text)


def _refusal_by_driver(gpu: GpuSnapshot, asked_bytes: int) -> Iterator[Evidence]:
    """Yield evidence that the allocation failed although the GPU clearly had room for it."""
    had_room = gpu.free_bytes > 1.1 * asked_bytes + GiB // 4
    if had_room and not gpu.allowed_bytes:
        text = (
            f"The driver refused {format_size(asked_bytes)} with {format_size(gpu.free_bytes)} "
            "free. Windows and WSL do so when the host's memory is short."
        )
        yield Evidence(Cause.HOST_RAM, WEAK + GUESS, text)


def _fragmentation(gpu: GpuSnapshot, asked_bytes: int, *, is_large: bool) -> Iterator[Evidence]:
    """Yield evidence that memory which PyTorch had reserved and left idle would have been enough.

    A few percent always lie idle. They could save one large tensor, but not the next of many small
    ones. The evidence is never proof, since only a second run can give that.
    """
    lacking_bytes = asked_bytes - gpu.free_bytes
    if gpu.idle_bytes < 2 * lacking_bytes or gpu.idle_bytes < gpu.total_bytes / 50:
        return
    idle_share = gpu.idle_bytes / gpu.total_bytes
    if idle_share > 0.1 and gpu.idle_bytes > asked_bytes:
        weight = STRONG if is_large else STRONG + WEAK
    elif is_large:
        weight = FAIR + GUESS
    else:
        return
    text = (
        f"PyTorch holds {format_size(gpu.idle_bytes)} in no tensor. "
        f"With the {format_size(gpu.free_bytes)} free, "
        f"that would cover the {format_size(asked_bytes)} it asked for."
    )
    yield Evidence(Cause.FRAGMENTATION, weight, text)


def _guess_from_size(job: FailedJob) -> Iterator[Evidence]:
    """Yield what the size of the allocation suggests by itself, from the likeliest cause."""
    allocation = job.allocation
    if allocation is None:
        text = "The GPU had no memory left, and the message gives no sizes."
        causes = [Cause.ACTIVATIONS if job.trains else Cause.WEIGHTS, Cause.OTHER_PROCESS]
    elif allocation.num_bytes >= GiB and job.allocation_is_large:
        size = format_size(allocation.num_bytes)
        text = f"One tensor of {size} is most often one that grows with the tokens."
        causes = _causes_of_large_tensor(job, allocation.num_bytes)
    else:
        text = f"It asked for only {format_size(allocation.num_bytes)}"
        if job.gpu:
            allocated = format_size(job.gpu.allocated_bytes)
            text += f", when tensors held {allocated} of {format_size(job.gpu.total_bytes)}"
        text += ": what came before had filled the GPU."
        causes = _causes_of_full_gpu(job)
    for position, cause in enumerate(causes):
        yield Evidence(cause, GUESS - position / 100, text)


def _causes_of_large_tensor(job: FailedJob, num_bytes: int) -> list[Cause]:
    # Heads and lengths are often powers of two, and vocabularies are not.
    is_round = num_bytes.bit_count() <= 2
    # Only a length that is squared outgrows the whole GPU.
    exceeds_gpu = num_bytes > (job.vram_bytes or _LARGE_VRAM_BYTES)
    if is_round or exceeds_gpu:
        return [Cause.ATTENTION_SCORES, Cause.LOGITS, Cause.ACTIVATIONS]
    return [Cause.LOGITS, Cause.ATTENTION_SCORES, Cause.ACTIVATIONS]


def _causes_of_full_gpu(job: FailedJob) -> list[Cause]:
    if job.trains and job.has_adapter:
        return [Cause.ACTIVATIONS, Cause.WEIGHTS]
    if job.trains:
        return [Cause.ACTIVATIONS, Cause.OPTIMIZER_STATE, Cause.WEIGHTS]
    # Loading frees nothing, so it leaves no idle gaps.
    if job.gpu and job.gpu.idle_bytes > job.gpu.total_bytes / 100:
        return [Cause.ACTIVATIONS, Cause.WEIGHTS, Cause.KV_CACHE]
    return [Cause.WEIGHTS, Cause.ACTIVATIONS, Cause.KV_CACHE]
