"""Finds what filled a host's RAM, or what else killed a process."""

from collections.abc import Iterator

from outsize.tools.explain.factors import shape_evidence
from outsize.tools.explain.failed_job import LOCAL_ENGINES, FailedJob
from outsize.tools.explain.figures import find_size
from outsize.tools.explain.frames import SiteKind, find_other_error
from outsize.tools.explain.gpu import site_evidence
from outsize.tools.explain.lines import any_of
from outsize.tools.explain.local import oversized_load_evidence
from outsize.tools.explain.messages import MessageKind
from outsize.tools.explain.verdict import FAIR, PROOF, STRONG, WEAK, Cause, Evidence
from outsize.utils.units import GiB, format_size

_FINISHED_A_STEP = r"\W(loss|train_loss)\W{1,3}\d|(iter|step) \d+\W{1,3}loss"
_STOPPED_ON_PURPOSE = any_of(
    r"due to (time limit|preemption)",
    r"forcefully exiting via",
    r"oomkilled\W{1,3}false",
    r"(liveness|startup) probe failed",
)
_TENSOR_CAUSES = (Cause.KV_CACHE, Cause.ATTENTION_SCORES, Cause.LOGITS)

# Weights that take more than this share of a host's RAM are taken to fill it.
_MAX_RAM_SHARE = 0.8

# What is assumed where the log does not give the size of the RAM.
_TYPICAL_RAM_BYTES_PER_RANK = 64 * GiB
_LARGE_RAM_BYTES = 128 * GiB


def host_evidence(job: FailedJob) -> list[Evidence]:
    """Return all the evidence for a job that was refused RAM, or was killed."""
    consumers = [*_duplicate_loads(job), *_large_tensors(job)]
    evidence = [_shortage(job, has_consumers=bool(consumers))]
    # The shortage shows that RAM ran out and the consumers show what took it, so it supports them.
    for item in consumers:
        support = WEAK if item.weight >= FAIR else 0
        evidence.append(item._replace(weight=item.weight + support))
    evidence += _other_reasons_to_kill(job)
    evidence += _too_large_for_ram(job)
    return evidence


def _shortage(job: FailedJob, *, has_consumers: bool) -> Evidence:
    """Return what the message itself shows. It is not proof if a more exact cause is in sight."""
    if job.message_kind is MessageKind.OOM_KILLER:
        text = "The process was killed for lack of host RAM"
        held_bytes = find_size(job.excerpt.squeezed, "anon-rss: {}")
        text += f", holding {format_size(held_bytes)}." if held_bytes else "."
        if job.mentions("memory cgroup|constraint_memcg|oomkilled|slurm"):
            text += " The limit was its container's or its job's, not the machine's."
        return Evidence(Cause.HOST_RAM, STRONG if has_consumers else PROOF, text)

    if job.message_kind is MessageKind.CPU_ALLOCATOR:
        amount = f"{format_size(job.allocation.num_bytes)} of " if job.allocation else ""
        text = f"The system refused {amount}host RAM. No GPU's memory is involved."
        return Evidence(Cause.HOST_RAM, STRONG, text)

    text = (
        "It was killed by signal 9 (exit code -9 or 137), as the kernel does when host RAM runs "
        "out. A full GPU raises an error instead."
    )
    return Evidence(Cause.HOST_RAM, FAIR, text)


def _large_tensors(job: FailedJob) -> list[Evidence]:
    """Return evidence that a tensor which grows with the tokens took the RAM."""
    if job.engine in LOCAL_ENGINES and job.local.kv_bytes:
        return list(oversized_load_evidence(job))
    evidence: list[Evidence] = []
    # What a log last spoke of says little about RAM, unless it is a cache, which is made at once.
    if job.crash_site and (job.crash_site.is_traced or job.site is SiteKind.KV):
        evidence += site_evidence(job)
    evidence += shape_evidence(job)
    return [item for item in evidence if item.cause in _TENSOR_CAUSES]


def _duplicate_loads(job: FailedJob) -> Iterator[Evidence]:
    """Yield evidence that the ranks' copies of the model filled the host.

    Unless it is told otherwise, each rank builds the whole model in RAM before it keeps its share.
    """
    num_ranks = job.local_ranks
    if num_ranks < 2 or job.mentions(_FINISHED_A_STEP) or job.site not in (None, SiteKind.LOAD):
        return
    was_loading = job.site is SiteKind.LOAD
    if not job.model:
        text = (
            f"At least {num_ranks} ranks share the host, and it died before any step. "
            "Each may have loaded a copy."
        )
        yield Evidence(Cause.HOST_RAM_DUPLICATE_LOAD, FAIR if was_loading else WEAK, text)
        return

    # Inference engines load in 16 bits. Anything else is in float32 unless it is given a dtype.
    is_known_inference = job.engine is not None and not job.trains
    value_bytes = job.value_bytes if is_known_inference or job.settings.words("dtype") else 4
    copy_bytes = job.model.weights_bytes(value_bytes)
    arithmetic = (
        f"{num_ranks} ranks x {format_size(copy_bytes)} (the model at {value_bytes} B a weight) "
        f"= {format_size(num_ranks * copy_bytes)} if each builds its own copy"
    )
    if not job.ram_bytes:
        is_likely = was_loading or copy_bytes > _TYPICAL_RAM_BYTES_PER_RANK
        yield Evidence(Cause.HOST_RAM_DUPLICATE_LOAD, FAIR if is_likely else WEAK, f"{arithmetic}.")
    elif copy_bytes < _MAX_RAM_SHARE * job.ram_bytes < num_ranks * copy_bytes:
        text = f"{arithmetic}, and the host has {format_size(job.ram_bytes)}."
        yield Evidence(Cause.HOST_RAM_DUPLICATE_LOAD, STRONG, text)


def _too_large_for_ram(job: FailedJob) -> Iterator[Evidence]:
    """Yield evidence that the weights, or the failed tensor, fill the RAM by themselves."""
    if job.model and job.ram_bytes and not job.has_uncounted_quantization:
        weights_bytes = job.model.weights_bytes(job.value_bytes)
        if weights_bytes > _MAX_RAM_SHARE * job.ram_bytes:
            text = (
                f"One copy of the weights takes {format_size(weights_bytes)}, "
                f"and the host has {format_size(job.ram_bytes)}."
            )
            yield Evidence(Cause.HOST_RAM, WEAK, text)
    if job.allocation and job.allocation.num_bytes > max(_LARGE_RAM_BYTES, job.ram_bytes or 0):
        size = format_size(job.allocation.num_bytes)
        text = f"One tensor of {size} suggests a length that is squared."
        yield Evidence(Cause.ATTENTION_SCORES, WEAK, text)


def _other_reasons_to_kill(job: FailedJob) -> Iterator[Evidence]:
    """Yield evidence that a launcher or a scheduler sent the same signal as the kernel would."""
    if job.message_kind is not MessageKind.KILLED:
        return
    if error := find_other_error(job.excerpt):
        text = f"Another error came first, and a launcher then kills the rest: {error}"
        yield Evidence(Cause.NOT_MEMORY, STRONG, text)
    elif job.mentions(_STOPPED_ON_PURPOSE):
        text = "The log shows that a scheduler or a launcher stopped it."
        yield Evidence(Cause.NOT_MEMORY, STRONG, text)
