"""From a log to its causes, their fixes, and the question that is left."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import IO

from outsize.planner.catalog.dimensions import Dimensions
from outsize.planner.catalog.machines import Machine
from outsize.tools.explain import startup
from outsize.tools.explain.commands import outsize_fixes
from outsize.tools.explain.excerpt import read_excerpt
from outsize.tools.explain.failed_job import Job
from outsize.tools.explain.fixes import own_fixes
from outsize.tools.explain.frames import other_error
from outsize.tools.explain.gpu import gpu_clues
from outsize.tools.explain.host import host_clues
from outsize.tools.explain.messages import Kind
from outsize.tools.explain.verdict import PROOF, STRONG, WEAK, Cause, Clue, Finding, rank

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
    log: IO[bytes], name: str | None = None, model: Dimensions | None = None, machine: Machine | None = None
) -> Diagnosis:
    job = Job.read(read_excerpt(log), name, model, machine)
    findings = tuple(
        replace(finding, fixes=(*own_fixes(job, finding.cause), *outsize_fixes(job, finding.cause)))
        for finding in rank(_READERS[job.kind](job))
    )
    hardware = job.machine.name if job.machine else None
    return Diagnosis(findings, _question(job, findings[0]), job.engine, job.model_name, hardware)


def _no_message(job: Job) -> Iterator[Clue]:
    if not job.excerpt.before:
        yield Clue(Cause.NOT_MEMORY, WEAK, "The log is empty.")
    elif error := other_error(job.excerpt):
        yield Clue(Cause.NOT_MEMORY, PROOF, f"The log has no memory failure. Its first error is {error}")
    elif job.mentions(_LOST_PEER):
        yield Clue(Cause.NOT_MEMORY, WEAK, "The log has no memory failure, but it lost touch with another process.")
    else:
        yield Clue(Cause.NOT_MEMORY, STRONG, "The log has no memory failure.")
        if job.split > 1 and job.mentions(_HUNG):
            yield Clue(Cause.PEER_ACCESS, WEAK, "It ends as the GPUs connect, where a broken link between them hangs.")


def _bus_error(job: Job) -> Iterator[Clue]:
    evidence = "It died of a bus error (exit code -7 or 135), as a process does when it writes to a full /dev/shm."
    yield Clue(Cause.SHARED_MEMORY, STRONG, f"{evidence} Docker's has 64 MiB unless told otherwise.")


def _stated(cause: Cause, evidence: str) -> Callable[[Job], list[Clue]]:
    return lambda _: [Clue(cause, PROOF, evidence)]


_READERS: dict[Kind | None, Callable[[Job], Iterable[Clue]]] = {
    None: _no_message,
    Kind.GPU_ALLOCATOR: gpu_clues,
    Kind.GPU_DRIVER: gpu_clues,
    Kind.CPU_ALLOCATOR: host_clues,
    Kind.OOM_KILLER: host_clues,
    Kind.KILLED: host_clues,
    Kind.GGML: startup.ggml_clues,
    Kind.SHORT_POOL: startup.short_pool_clues,
    Kind.NO_POOL: startup.no_pool_clues,
    Kind.BUSY_GPU: startup.busy_clues,
    Kind.WARM_UP: startup.warm_up_clues,
    Kind.BUS_ERROR: _bus_error,
    Kind.PEER_ACCESS: _stated(Cause.PEER_ACCESS, "One GPU could not map another's memory. Nothing was full."),
    Kind.SHARED_MEMORY: _stated(Cause.SHARED_MEMORY, "The processes could not get the room they share in /dev/shm."),
}


def _question(job: Job, first: Finding) -> str | None:
    if first.confidence == "high":
        return None
    match job.kind:
        case None if not job.excerpt.before:
            return "What did the job write to standard error? Add 2>&1 to its command."
        case None if first.confidence == "low":
            return "What does the log of the first rank to stop say? This one may only have waited for it."
        case Kind.KILLED:
            return "Does `dmesg -T | grep -i 'out of memory'` show the process? If not, something else killed it."
        case Kind.BUS_ERROR:
            return "What does `df -h /dev/shm` show, where the job runs?"
        case Kind.BUSY_GPU:
            return "Which processes does `nvidia-smi` list before the job starts?"
        case Kind.WARM_UP if first.cause is not Cause.NOT_MEMORY:
            return "Which exception comes before this message in the server's log?"
        case Kind.CPU_ALLOCATOR | Kind.OOM_KILLER:
            return None if job.ram_bytes else "How much RAM may the job use? `free -h` and the container's limit say."
        case Kind.NO_POOL if first.confidence == "low":
            return "How much did the weights take? The server logs it just before this error."
        case Kind.GGML if first.confidence == "low":
            return "Which buffer was it? llama.cpp names it in the lines after this one."
        case Kind.GPU_ALLOCATOR | Kind.GPU_DRIVER:
            return _gpu_question(job, first)
    return None


def _gpu_question(job: Job, first: Finding) -> str | None:
    if first.cause in (Cause.OTHER_PROCESS, Cause.HOST_RAM) or not job.card:
        return "Which processes does `nvidia-smi` list before the job starts, and how much do they hold?"
    if first.cause is Cause.FRAGMENTATION:
        return "Does it still fail with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True?"
    if not job.model:
        return "Which model is it? Give --model with its hub id or its folder, and the sizes can be worked out."
    if not (job.place and job.place.is_traced):
        return "Where did it fail? Give the traceback above the error."
    if not (job.settings.count("rows") and job.settings.count("seq_len")) and first.confidence == "low":
        return "How many tokens were in the batch? Add the command that started the job to the log."
    return "Does it still fail with one short sequence? If so, the model's own state is too large, not the batch."
