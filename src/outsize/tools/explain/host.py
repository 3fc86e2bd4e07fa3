"""What filled a host's RAM, or killed a process."""

from collections.abc import Iterator

from outsize.tools.explain.factors import factor_clues
from outsize.tools.explain.failed_job import FailedJob
from outsize.tools.explain.figures import find_size
from outsize.tools.explain.frames import SiteKind, other_error
from outsize.tools.explain.gpu import site_clues
from outsize.tools.explain.messages import MessageKind
from outsize.tools.explain.verdict import FAIR, PROOF, STRONG, WEAK, Cause, Evidence
from outsize.utils.units import GiB, format_size

_STEPPED = r"\W(loss|train_loss)\W{1,3}\d|(iter|step) \d+\W{1,3}loss"
_STOPPED = r"due to (time limit|preemption)|forcefully exiting via|oomkilled\W{1,3}false|liveness probe failed"
_TYPICAL_RAM_BYTES = 64 * GiB  # for each rank
_TENSORS = Cause.KV_CACHE, Cause.ATTENTION_SCORES, Cause.LOGITS


def host_clues(job: FailedJob) -> list[Evidence]:
    # What a log last spoke of says little of RAM, unless it was a cache that is made all at once.
    sites = (
        site_clues(job) if job.place and (job.place.is_traced or job.site is SiteKind.KV) else ()
    )
    # The first clue says that RAM ran out, and these say what took it, so each stands on the first.
    takers = [
        *_copies(job),
        *(clue for clue in (*sites, *factor_clues(job)) if clue.cause in _TENSORS),
    ]
    first = _shortage(job, is_sure=not takers)
    raised = [
        clue._replace(weight=clue.weight + WEAK) if clue.weight >= FAIR else clue for clue in takers
    ]
    return [first, *raised, *_stopped(job), *_too_large(job)]


def _shortage(job: FailedJob, *, is_sure: bool) -> Evidence:
    if job.kind is MessageKind.OOM_KILLER:
        held = find_size(job.excerpt.squeezed, "anon-rss: {}")
        evidence = "The process was killed for lack of host RAM" + (
            f", holding {format_size(held)}." if held else "."
        )
        if job.mentions("memory cgroup|constraint_memcg|oomkilled|slurm"):
            evidence += " The limit was its container's or its job's, not the machine's."
        return Evidence(Cause.HOST_RAM, PROOF if is_sure else STRONG, evidence)
    if job.kind is MessageKind.CPU_ALLOCATOR:
        size = f" {format_size(job.request.num_bytes)} of" if job.request else ""
        return Evidence(
            Cause.HOST_RAM,
            STRONG,
            f"The system refused{size} host RAM. No GPU's memory is involved.",
        )
    evidence = "It was killed by signal 9 (exit code -9 or 137), as the kernel does when host RAM runs out."
    return Evidence(Cause.HOST_RAM, FAIR, f"{evidence} A full GPU raises an error instead.")


def _copies(job: FailedJob) -> Iterator[Evidence]:
    """Unless told otherwise, each rank builds the whole model in RAM, and only then keeps its share."""
    ranks = job.local_ranks
    if ranks < 2 or job.mentions(_STEPPED) or job.site not in (None, SiteKind.LOAD):
        return
    if not job.model:
        evidence = f"At least {ranks} ranks share the host, and it died before any step. Each may have loaded a copy."
        yield Evidence(Cause.HOST_RAM_DUPLICATE_LOAD, FAIR if job.site else WEAK, evidence)
        return
    size = job.value_bytes if job.settings.words("dtype") or (job.engine and not job.trains) else 4
    copy_bytes = job.model.weights_bytes(size)
    evidence = f"{ranks} ranks x {format_size(copy_bytes)} (the model at {size} B a weight)"
    evidence += f" = {format_size(ranks * copy_bytes)} if each builds its own copy"
    if job.ram_bytes:
        if ranks * copy_bytes > 0.8 * job.ram_bytes > copy_bytes:
            yield Evidence(
                Cause.HOST_RAM_DUPLICATE_LOAD,
                STRONG,
                f"{evidence}, and the host has {format_size(job.ram_bytes)}.",
            )
    else:
        is_likely = job.site or copy_bytes > _TYPICAL_RAM_BYTES
        yield Evidence(Cause.HOST_RAM_DUPLICATE_LOAD, FAIR if is_likely else WEAK, f"{evidence}.")


def _too_large(job: FailedJob) -> Iterator[Evidence]:
    if (
        job.model
        and job.ram_bytes
        and (size := job.model.weights_bytes(job.value_bytes)) > 0.8 * job.ram_bytes
    ):
        evidence = f"One copy of the weights takes {format_size(size)}, and the host has {format_size(job.ram_bytes)}."
        yield Evidence(Cause.HOST_RAM, WEAK, evidence)
    if job.request and job.request.num_bytes > max(128 * GiB, job.ram_bytes or 0):
        evidence = (
            f"One tensor of {format_size(job.request.num_bytes)} suggests a length that is squared."
        )
        yield Evidence(Cause.ATTENTION_SCORES, WEAK, evidence)


def _stopped(job: FailedJob) -> Iterator[Evidence]:
    """Launchers and schedulers send the same signal as the kernel."""
    if job.kind is not MessageKind.KILLED:
        return
    if error := other_error(job.excerpt):
        yield Evidence(
            Cause.NOT_MEMORY,
            STRONG,
            f"Another error came first, and a launcher then kills the rest: {error}",
        )
    elif job.mentions(_STOPPED):
        yield Evidence(
            Cause.NOT_MEMORY, STRONG, "The log shows that a scheduler or a launcher stopped it."
        )
