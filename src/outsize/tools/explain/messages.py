"""Finds the message that an engine, a launcher or the kernel wrote when memory ran out."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate, pairwise

from outsize.tools.explain.lines import LogLine, any_of, phrase, squeeze


class MessageKind(Enum):
    """A family of messages that are read in the same way."""

    GPU_ALLOCATOR = auto()
    """PyTorch could not allocate on a GPU, and gives its figures."""
    CPU_ALLOCATOR = auto()
    """An allocation in RAM was refused."""
    GGML = auto()
    """llama.cpp could not allocate a buffer."""
    SHORT_POOL = auto()
    """A server's KV pool cannot hold one sequence of the whole context."""
    NO_POOL = auto()
    """A server has nothing left for a KV pool."""
    BUSY_GPU = auto()
    """A server found less free memory than it expected as it started."""
    PEER_ACCESS = auto()
    """One GPU could not map another's memory."""
    SHARED_MEMORY = auto()
    """/dev/shm was full."""
    OOM_KILLER = auto()
    """The kernel or a scheduler says that it killed the process for lack of RAM."""
    GPU_DRIVER = auto()
    """A GPU had no memory left, and the message gives no figures."""
    WARM_UP = auto()
    """TGI failed in its warm-up."""
    BUS_ERROR = auto()
    """The process died of SIGBUS."""
    KILLED = auto()
    """The process died of SIGKILL, and the message does not say why."""


_EXPLICIT_MESSAGES = {
    MessageKind.GPU_ALLOCATOR: any_of(
        r"out of memory\W{0,3} tried to allocate \d",
        r"mps backend out of memory",
        r"allocation on device \d* would exceed allowed memory",
    ),
    MessageKind.CPU_ALLOCATOR: any_of(
        r"defaultcpuallocator: (can't allocate|not enough) memory",
        r"unable to mmap \d+ bytes(?=.{0,300} cannot allocate memory)",
        r"unable to allocate [\d.]+ [kmgt]ib for an array",
    ),
    MessageKind.GGML: any_of(
        r"failed to allocate buffer of size \d",
        r"allocating [\d.]+ mib on device \d+: \w{1,20} failed",
        r"failed to allocate (buffer for kv cache|compute (pp )?buffers)",
        r"unable to allocate \w{1,12} buffer",
        r"ggml_\w{1,60}: (failed to allocate|insufficient memory"
        r"|device memory allocation of size \d+ failed)",
    ),
    MessageKind.SHORT_POOL: (
        r"larger than the (maximum number of tokens that can be stored in|available) kv cache"
    ),
    MessageKind.NO_POOL: any_of(
        r"no available memory for the cache blocks",
        r"(reserved for kv cache is|kv cache memory:) -\d",
        r"not enough memory\. please try to increase --mem-fraction-static",
    ),
    MessageKind.BUSY_GPU: any_of(
        r"on startup is less than desired gpu memory",
        r"error in memory profiling",
        r"the memory capacity is unbalanced",
    ),
    MessageKind.PEER_ACCESS: any_of(
        r"peer access is not supported",
        r"peer mapping resources exhausted",
        r"errorpeeraccessunsupported",
    ),
    MessageKind.SHARED_MEMORY: any_of(
        r"error while (creating|attaching to) shared memory segment",
        r"posix_fallocate failed",
        r"(insufficient|out of) shared memory",
        r"failed to extend /dev/shm",
        r"/dev/shm.{0,80} no space left",
        r"unable to (write to file|allocate shared memory\W*(shm\W*)?for file) </torch_",
    ),
    MessageKind.OOM_KILLER: any_of(
        r"out of memory: kill(ed)? process",
        r"invoked oom-killer",
        r"oom-kill:constraint",
        r"detected \d+ oom[-_]kill",
        r"task \d+: out of memory",
        r"exceeded (job|step) memory limit",
        r"oomkilled(?!\W{0,3}false)",
        r"due to (the node running low on memory|memory pressure)",
        r"rayoutofmemoryerror",
    ),
}
_TERSE_MESSAGES = {
    MessageKind.GPU_DRIVER: any_of(
        r"(cuda|hip|xpu|npu) (runtime )?(error|failure)?\W{0,3}\d?\W{0,3} out of memory",
        r"cuda_?error_?(out_of_memory|memoryallocation)",
        r"cublas_status_alloc_failed",
        r"hiperroroutofmemory",
        r"(torch|cuda)\.outofmemoryerror",
    ),
    MessageKind.CPU_ALLOCATOR: any_of(
        r"std::bad_alloc",
        r"(?<!outof)memoryerror(?!\))",
        r"(errno 12\]|error:) cannot allocate memory",
    ),
}
_EXIT_CODE = r"(exit|return) (ed with )?(code|status)\W{0,3}"
_INDIRECT_MESSAGES = {
    MessageKind.WARM_UP: r"not enough memory to handle \d+",
    MessageKind.BUS_ERROR: any_of(
        rf"{_EXIT_CODE}(-7|135)(?!\d)",
        r"signal:? (7 \()?sigbus",
        r"(?<!d)bus error",
    ),
    MessageKind.KILLED: any_of(
        rf"{_EXIT_CODE}(-9|137)(?!\d)",
        r"exited \(137\)",
        r"signal:? (9 \()?(sigkill|killed)",
        r"signal 9(?!\d)",
        r"<signals\.sigkill",
    ),
}
# A vaguer message counts only where the log has no clearer one, since it is often an echo.
_PATTERNS_BY_VAGUENESS = [
    {kind: phrase(pattern) for kind, pattern in messages.items()}
    for messages in (_EXPLICIT_MESSAGES, _TERSE_MESSAGES, _INDIRECT_MESSAGES)
]

# A shell's "Killed" is told from prose by its case and spacing, so it is not matched squeezed.
_SHELL_KILLED = re.compile(r"Killed(?:: 9)?$|(?:^|\d )Killed(?: {2,}| python| \S{0,200}/)")

# Lines that speak of memory without the job having died: recoveries, source code and advice.
_NOT_A_FAILURE = re.compile(
    any_of(
        r"retrying",
        r"trying again",
        r"(skipping|reducing) (this |the )?batch",
        r"falling back",
        r"of pinned memory",
        r"^(except|if|#) ",
        r"(avoid|prevent|cause|lead to|encounter|run into) (an? )?(CUDA|HIP) out of",
    ),
    re.IGNORECASE,
)

# A line may be as long as the log, so a message's text is limited, before its match and in all.
_LEAD_CHARACTERS = 300
_MESSAGE_CHARACTERS = 1500
_MESSAGE_LINES = 60

# Every message has one of these in lower case, so text with none of them needs no closer look.
HINTS = (
    "of memory",
    "ofmemory",
    "_of_memory",
    "allocate memory",
    "to allocate",
    "stored in kv",
    "kv cache is",
    "kv cache memory",
    "cache blocks",
    "enough memory",
    "desired gpu",
    "memory profiling",
    "memory capacity",
    "peer ",
    "shared memory",
    "/shm",
    "</torch_",
    "fallocate",
    "oom-kill",
    "oom_kill",
    "killed",
    "sigkill",
    "memory limit",
    "alloc_failed",
    "bad_alloc",
    "memoryerror",
    "memoryalloc",
    "allowed memory",
    "sigbus",
    "bus error",
    "signal 9",
    "exit",
    "return code",
    "returncode",
)


@dataclass(frozen=True)
class LogMessage:
    """A message that reports a failure."""

    kind: MessageKind
    vagueness: int
    """0 for the messages that say most, and more for those that may only echo another."""
    line_index: int
    text: str
    """The squeezed message from the start of its line, with what the same rank wrote next."""


def find_message(lines: Sequence[LogLine], ignored_tail_characters: int = 0) -> LogMessage | None:
    """Return the first of the clearest messages in `lines`, or None if there is none.

    The last `ignored_tail_characters` of the squeezed text are not searched.
    """
    squeezed_lines = _squeeze_lines(lines)
    text = "".join(squeezed_lines)
    line_starts = list(accumulate(map(len, squeezed_lines), initial=0))
    stop = len(text) - ignored_tail_characters

    for vagueness, patterns in enumerate(_PATTERNS_BY_VAGUENESS):
        matches: list[tuple[int, MessageKind]] = []
        for kind, pattern in patterns.items():
            matches += [(match.start(), kind) for match in pattern.finditer(text, 0, stop)]
        if MessageKind.KILLED in patterns:
            for index, line in enumerate(lines):
                if _SHELL_KILLED.search(line.text):
                    matches.append((line_starts[index], MessageKind.KILLED))

        for position, kind in sorted(matches, key=lambda match: match[0]):
            index = bisect_right(line_starts, position) - 1
            if not _NOT_A_FAILURE.search(lines[index].text[-_MESSAGE_CHARACTERS:]):
                message_text = _message_text(lines, index, position - line_starts[index])
                return LogMessage(kind, vagueness, index, message_text)
    return None


def _squeeze_lines(lines: Sequence[LogLine]) -> list[str]:
    """Squeeze each line. A bar keeps a number at its end from running into the next line's."""
    texts = [squeeze(line.text) for line in lines]
    squeezed_lines = []
    for text, next_text in pairwise([*texts, "."]):
        joins_numbers = (text[-1:] + next_text[:1]).isdigit()
        squeezed_lines.append(f"{text}|" if joins_numbers else text)
    return squeezed_lines


def _message_text(lines: Sequence[LogLine], index: int, offset: int) -> str:
    """Return the squeezed text of the message that matched `offset` characters into a line."""
    source = lines[index].source
    following = lines[index : index + _MESSAGE_LINES]
    text = "".join(squeeze(line.text) for line in following if line.source == source)
    start = max(0, offset - _LEAD_CHARACTERS)
    return text[start : start + _MESSAGE_CHARACTERS]
