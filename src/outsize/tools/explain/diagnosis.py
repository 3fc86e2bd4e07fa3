"""Turns a log into its likely causes, their fixes, and the question that is left."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import IO

from outsize.planner.catalog.dimensions import Dimensions
from outsize.planner.catalog.machines import Machine
from outsize.tools.explain import local, startup
from outsize.tools.explain.commands import outsize_command
from outsize.tools.explain.excerpt import read_excerpt
from outsize.tools.explain.failed_job import GGML_ENGINES, FailedJob
from outsize.tools.explain.fixes.engines import engine_fixes
from outsize.tools.explain.gpu import gpu_evidence
from outsize.tools.explain.host import host_evidence
from outsize.tools.explain.messages import MessageKind
from outsize.tools.explain.unclear import no_message_evidence, unplaced_evidence, what_is_missing
from outsize.tools.explain.verdict import STRONG, Cause, Evidence, Finding, rank_causes


@dataclass(frozen=True)
class Diagnosis:
    """The answer of `outsize explain`, with the engine, model and hardware that it is based on."""

    causes: tuple[Finding, ...]
    """The likeliest causes, in order."""
    question: str | None
    """The one fact that would decide between them, where the log does not."""
    engine: str | None
    model: str | None
    hardware: str | None


def diagnose(
    log: IO[bytes],
    name: str | None = None,
    model: Dimensions | None = None,
    machine: Machine | None = None,
) -> Diagnosis:
    """Read a job's log, and explain why the job died.

    The model's `name`, its dimensions and the `machine` are taken from the log unless given.
    """
    job = FailedJob.from_excerpt(read_excerpt(log), name, model, machine)
    evidence = _EVIDENCE_BY_MESSAGE[job.message_kind](job)
    findings = tuple(_with_fixes(job, finding) for finding in rank_causes(evidence))
    return Diagnosis(
        causes=findings,
        question=_deciding_question(job, findings[0]),
        engine=job.engine,
        model=job.model_name,
        hardware=job.machine.name if job.machine else None,
    )


def _with_fixes(job: FailedJob, finding: Finding) -> Finding:
    fixes = engine_fixes(job, finding.cause)
    if command := outsize_command(job, finding.cause):
        fixes.append(command)
    return replace(finding, fixes=tuple(fixes))


def _bus_error_evidence(_: FailedJob) -> Iterator[Evidence]:
    text = (
        "It died of a bus error (exit code -7 or 135), as a process does when it writes to a full "
        "/dev/shm. Docker's has 64 MiB unless told otherwise."
    )
    yield Evidence(Cause.SHARED_MEMORY, STRONG, text)


def _stated_evidence(job: FailedJob) -> Iterable[Evidence]:
    return job.excerpt.message.evidence if job.excerpt.message else ()


def _gpu_driver_evidence(job: FailedJob) -> Iterable[Evidence]:
    return local.ggml_evidence(job) if job.engine in GGML_ENGINES else gpu_evidence(job)


_EVIDENCE_BY_MESSAGE: dict[MessageKind | None, Callable[[FailedJob], Iterable[Evidence]]] = {
    None: no_message_evidence,
    MessageKind.UNPLACED: unplaced_evidence,
    MessageKind.GPU_ALLOCATOR: gpu_evidence,
    MessageKind.GPU_DRIVER: _gpu_driver_evidence,
    MessageKind.CPU_ALLOCATOR: host_evidence,
    MessageKind.OOM_KILLER: host_evidence,
    MessageKind.KILLED: host_evidence,
    MessageKind.GGML: local.ggml_evidence,
    MessageKind.REFUSED_LOAD: local.refused_load_evidence,
    MessageKind.METAL_BUFFER: local.metal_buffer_evidence,
    MessageKind.FULL_DEVICE: local.full_device_evidence,
    MessageKind.SHORT_POOL: startup.short_pool_evidence,
    MessageKind.NO_POOL: startup.no_pool_evidence,
    MessageKind.BUSY_GPU: startup.busy_gpu_evidence,
    MessageKind.WARM_UP: startup.warm_up_evidence,
    MessageKind.BUS_ERROR: _bus_error_evidence,
    MessageKind.STATED: _stated_evidence,
}


def _deciding_question(job: FailedJob, likeliest: Finding) -> str | None:
    """Return what to ask the user to be sure of the cause, or None if nothing would help."""
    if likeliest.confidence == "high":
        return None
    is_guess = likeliest.confidence == "low"
    match job.message_kind:
        case None | MessageKind.UNPLACED if is_guess:
            return what_is_missing(job)
        case MessageKind.REFUSED_LOAD if is_guess:
            return "How large is the model's file, and how long a context was asked for?"
        case MessageKind.FULL_DEVICE | MessageKind.METAL_BUFFER:
            return "Does it still fail with a short prompt? If so, the weights are too large."
        case MessageKind.KILLED:
            return (
                "Does `dmesg -T | grep -i 'out of memory'` show the process? "
                "If not, something else killed it."
            )
        case MessageKind.BUS_ERROR:
            return "What does `df -h /dev/shm` show, where the job runs?"
        case MessageKind.BUSY_GPU:
            return "Which processes does `nvidia-smi` list before the job starts?"
        case MessageKind.WARM_UP if likeliest.cause is not Cause.NOT_MEMORY:
            return "Which exception comes before this message in the server's log?"
        case MessageKind.CPU_ALLOCATOR | MessageKind.OOM_KILLER if not job.ram_bytes:
            return "How much RAM may the job use? `free -h` and the container's limit say."
        case MessageKind.NO_POOL if is_guess:
            return "How much did the weights take? The server logs it just before this error."
        case MessageKind.GGML if is_guess:
            return "Which buffer was it? llama.cpp names it in the lines after this one."
        case MessageKind.GPU_ALLOCATOR | MessageKind.GPU_DRIVER:
            return _gpu_question(job, likeliest)
    return None


def _gpu_question(job: FailedJob, likeliest: Finding) -> str:
    if likeliest.cause in (Cause.OTHER_PROCESS, Cause.HOST_RAM) or not job.gpu:
        return (
            "Which processes does `nvidia-smi` list before the job starts, "
            "and how much do they hold?"
        )
    if likeliest.cause is Cause.FRAGMENTATION:
        return "Does it still fail with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True?"
    if not job.model:
        return (
            "Which model is it? Give --model with its hub id or its folder, "
            "and the sizes can be worked out."
        )
    if not (job.crash_site and job.crash_site.is_traced):
        return "Where did it fail? Give the traceback above the error."
    batch_is_known = job.settings.count("batch_size") and job.settings.count("seq_len")
    if likeliest.confidence == "low" and not batch_is_known:
        return "How many tokens were in the batch? Add the command that started the job to the log."
    return (
        "Does it still fail with one short sequence? "
        "If so, the model's own state is too large, not the batch."
    )
