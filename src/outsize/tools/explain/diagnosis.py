"""From a log to its causes, their fixes, and the question that is left."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import IO

from outsize.planner.catalog.dimensions import Dimensions
from outsize.planner.catalog.machines import Machine
from outsize.tools.explain import startup
from outsize.tools.explain.commands import outsize_fixes
from outsize.tools.explain.excerpt import read_excerpt
from outsize.tools.explain.failed_job import FailedJob
from outsize.tools.explain.fixes import own_fixes
from outsize.tools.explain.frames import other_error
from outsize.tools.explain.gpu import gpu_clues
from outsize.tools.explain.host import host_clues
from outsize.tools.explain.messages import MessageKind
from outsize.tools.explain.verdict import PROOF, STRONG, WEAK, Cause, Evidence, Finding, rank

_LOST_PEER = r"watchdog caught|nccl (error|timeout)|connection (reset|closed) by peer|actor died|worker\w* died"
_HUNG = r"(is using nccl==[\d.]+|started a local ray instance\.?|init (start|complete))$"


@dataclass(frozen=True)
class Diagnosis:
    causes: tuple[Finding, ...]
    question: str | None
    """The one fact that would decide, where the log does not."""
    engine: str | None
    model: str | None
    hardware: str | None


def diagnose(
    log: IO[bytes],
    name: str | None = None,
    model: Dimensions | None = None,
    machine: Machine | None = None,
) -> Diagnosis:
    job = FailedJob.read(read_excerpt(log), name, model, machine)
    findings = tuple(
        replace(finding, fixes=(*own_fixes(job, finding.cause), *outsize_fixes(job, finding.cause)))
        for finding in rank(_READERS[job.kind](job))
    )
    hardware = job.machine.name if job.machine else None
    return Diagnosis(findings, _question(job, findings[0]), job.engine, job.model_name, hardware)


def _no_message(job: FailedJob) -> Iterator[Evidence]:
    if not job.excerpt.before:
        yield Evidence(Cause.NOT_MEMORY, WEAK, "The log is empty.")
    elif error := other_error(job.excerpt):
        yield Evidence(
            Cause.NOT_MEMORY, PROOF, f"The log has no memory failure. Its first error is {error}"
        )
    elif job.mentions(_LOST_PEER):
        yield Evidence(
            Cause.NOT_MEMORY,
            WEAK,
            "The log has no memory failure, but it lost touch with another process.",
        )
    else:
        yield Evidence(Cause.NOT_MEMORY, STRONG, "The log has no memory failure.")
        if job.split > 1 and job.mentions(_HUNG):
            yield Evidence(
                Cause.PEER_ACCESS,
                WEAK,
                "It ends as the GPUs connect, where a broken link between them hangs.",
            )


def _bus_error(job: FailedJob) -> Iterator[Evidence]:
    evidence = "It died of a bus error (exit code -7 or 135), as a process does when it writes to a full /dev/shm."
    yield Evidence(
        Cause.SHARED_MEMORY, STRONG, f"{evidence} Docker's has 64 MiB unless told otherwise."
    )


def _stated(cause: Cause, evidence: str) -> Callable[[FailedJob], list[Evidence]]:
    return lambda _: [Evidence(cause, PROOF, evidence)]


_READERS: dict[MessageKind | None, Callable[[FailedJob], Iterable[Evidence]]] = {
    None: _no_message,
    MessageKind.GPU_ALLOCATOR: gpu_clues,
    MessageKind.GPU_DRIVER: gpu_clues,
    MessageKind.CPU_ALLOCATOR: host_clues,
    MessageKind.OOM_KILLER: host_clues,
    MessageKind.KILLED: host_clues,
    MessageKind.GGML: startup.ggml_clues,
    MessageKind.SHORT_POOL: startup.short_pool_clues,
    MessageKind.NO_POOL: startup.no_pool_clues,
    MessageKind.BUSY_GPU: startup.busy_clues,
    MessageKind.WARM_UP: startup.warm_up_clues,
    MessageKind.BUS_ERROR: _bus_error,
    MessageKind.PEER_ACCESS: _stated(
        Cause.PEER_ACCESS, "One GPU could not map another's memory. Nothing was full."
    ),
    MessageKind.SHARED_MEMORY: _stated(
        Cause.SHARED_MEMORY, "The processes could not get the room they share in /dev/shm."
    ),
}


def _question(job: FailedJob, first: Finding) -> str | None:
    if first.confidence == "high":
        return None
    match job.kind:
        case None if not job.excerpt.before:
            return "What did the job write to standard error? Add 2>&1 to its command."
        case None if first.confidence == "low":
            return "What does the log of the first rank to stop say? This one may only have waited for it."
        case MessageKind.KILLED:
            return "Does `dmesg -T | grep -i 'out of memory'` show the process? If not, something else killed it."
        case MessageKind.BUS_ERROR:
            return "What does `df -h /dev/shm` show, where the job runs?"
        case MessageKind.BUSY_GPU:
            return "Which processes does `nvidia-smi` list before the job starts?"
        case MessageKind.WARM_UP if first.cause is not Cause.NOT_MEMORY:
            return "Which exception comes before this message in the server's log?"
        case MessageKind.CPU_ALLOCATOR | MessageKind.OOM_KILLER:
            return (
                None
                if job.ram_bytes
                else "How much RAM may the job use? `free -h` and the container's limit say."
            )
        case MessageKind.NO_POOL if first.confidence == "low":
            return "How much did the weights take? The server logs it just before this error."
        case MessageKind.GGML if first.confidence == "low":
            return "Which buffer was it? llama.cpp names it in the lines after this one."
        case MessageKind.GPU_ALLOCATOR | MessageKind.GPU_DRIVER:
            return _gpu_question(job, first)
    return None


def _gpu_question(job: FailedJob, first: Finding) -> str | None:
    if first.cause in (Cause.OTHER_PROCESS, Cause.HOST_RAM) or not job.card:
        return "Which processes does `nvidia-smi` list before the job starts, and how much do they hold?"
    if first.cause is Cause.FRAGMENTATION:
        return "Does it still fail with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True?"
    if not job.model:
        return "Which model is it? Give --model with its hub id or its folder, and the sizes can be worked out."
    if not (job.place and job.place.is_traced):
        return "Where did it fail? Give the traceback above the error."
    if (
        not (job.settings.count("rows") and job.settings.count("seq_len"))
        and first.confidence == "low"
    ):
        return "How many tokens were in the batch? Add the command that started the job to the log."
    return "Does it still fail with one short sequence? If so, the model's own state is too large, not the batch."
