"""Says what little can be said of a log that has no known message about memory."""

import re
from collections.abc import Iterator

from outsize.tools.explain.failed_job import LOCAL_ENGINES, FailedJob
from outsize.tools.explain.frames import find_other_error
from outsize.tools.explain.gpu import model_size_evidence, site_evidence
from outsize.tools.explain.lines import any_of, squeeze
from outsize.tools.explain.local import full_device_evidence, oversized_load_evidence
from outsize.tools.explain.messages import OTHER_ERROR, PINNED_WARNING
from outsize.tools.explain.verdict import FAIR, GUESS, PROOF, STRONG, WEAK, Cause, Evidence

# No lack of memory raises these. It can be behind a RuntimeError, a ValueError or an OSError.
_PROGRAMMING_ERROR = re.compile(
    r"(Key|Type|Attribute|Name|Index|Syntax|ModuleNotFound|FileNotFound|Permission"
    r"|NotImplemented|UnboundLocal|Unicode\w+)Error"
)
_LOST_PEER = any_of(
    r"watchdog caught",
    r"nccl (error|timeout)",
    r"connection (reset|closed) by peer",
    r"actor died",
    r"worker\w* died",
)
_ENDS_AS_GPUS_CONNECT = (
    r"(is using nccl==[\d.]+|started a local ray instance\.?|init (start|complete))$"
)
_UNEXPLAINED_END = any_of(
    r"(failed to|error) load(ing)? (the )?model",
    r"has (terminated|crashed|unexpectedly stopped)",
    r"segmentation fault|core dumped|exit (code|status)",
)
_MAX_UNDECODED_SHARE = 0.1


def no_message_evidence(job: FailedJob) -> Iterator[Evidence]:
    """Yield `not_memory` if the log shows another cause, and otherwise `unknown`."""
    if not job.excerpt.before:
        yield Evidence(Cause.UNKNOWN, WEAK, "The log is empty.")
    elif _is_binary(job):
        yield Evidence(Cause.UNKNOWN, WEAK, "The file is not text.")
    elif error := find_other_error(job.excerpt):
        is_certain = _PROGRAMMING_ERROR.match(error) or OTHER_ERROR.search(squeeze(error))
        text = f"The log has no memory failure. Its first error is {error}"
        yield Evidence(Cause.NOT_MEMORY, PROOF if is_certain else STRONG, text)
    elif job.mentions(_LOST_PEER):
        text = "The log has no memory failure, but it lost touch with another process."
        yield Evidence(Cause.UNKNOWN, WEAK, text)
    elif PINNED_WARNING.search(job.excerpt.text) and not job.mentions(_UNEXPLAINED_END):
        text = "Failing to pin memory is only a warning: llama.cpp goes on with ordinary RAM."
        yield Evidence(Cause.NOT_MEMORY, FAIR, text)
    else:
        text = "The log has no message about memory that outsize knows, and no other error."
        yield Evidence(Cause.UNKNOWN, WEAK + GUESS, text)
        if job.engine in LOCAL_ENGINES and job.mentions(_UNEXPLAINED_END):
            yield from oversized_load_evidence(job)
        if job.num_shards > 1 and job.mentions(_ENDS_AS_GPUS_CONNECT):
            text = "It ends as the GPUs connect, where a broken link between them hangs."
            yield Evidence(Cause.PEER_ACCESS, WEAK, text)


def unplaced_evidence(job: FailedJob) -> Iterator[Evidence]:
    """Yield the evidence for a log that speaks of a lack of memory in words that are not known."""
    text = "The log suggests that memory ran out, but not which memory or what filled it."
    yield Evidence(Cause.UNKNOWN, WEAK, text)
    if job.engine in LOCAL_ENGINES:
        yield from full_device_evidence(job)
    else:
        yield from site_evidence(job)
        yield from model_size_evidence(job)
    last_line = job.excerpt.after[-1].text
    if _PROGRAMMING_ERROR.match(last_line) and len(job.excerpt.after) > 1:
        yield Evidence(Cause.NOT_MEMORY, STRONG, f"The job went on, and ended in {last_line:.200}")


def what_is_missing(job: FailedJob) -> str:
    """Return a question whose answer would make such a log tell more."""
    if not job.excerpt.before and not job.excerpt.after:
        return "What did the job write to standard error? Add 2>&1 to its command."
    if _is_binary(job):
        return "Is it an archive? Only gzip, xz and bzip2 are read, so unpack any other first."
    if job.mentions(_LOST_PEER):
        return (
            "What does the log of the first rank to stop say? This one may only have waited for it."
        )
    return "What was the job's exit code, and does `dmesg -T` show that it was killed?"


def _is_binary(job: FailedJob) -> bool:
    text = job.excerpt.text
    return text.count("\N{REPLACEMENT CHARACTER}") > _MAX_UNDECODED_SHARE * len(text)
