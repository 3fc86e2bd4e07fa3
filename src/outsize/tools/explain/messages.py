"""The messages that engines, launchers and kernels write when memory runs out."""

import re
from bisect import bisect_right
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate, pairwise

from outsize.tools.explain.lines import LogLine, phrase, squeezed


class MessageKind(Enum):
    GPU_ALLOCATOR = auto()
    CPU_ALLOCATOR = auto()
    GGML = auto()
    SHORT_POOL = auto()
    NO_POOL = auto()
    BUSY_GPU = auto()
    PEER_ACCESS = auto()
    SHARED_MEMORY = auto()
    OOM_KILLER = auto()
    GPU_DRIVER = auto()
    WARM_UP = auto()
    BUS_ERROR = auto()
    KILLED = auto()


_EXIT = r"(exit|return) (ed with )?(code|status)\W{0,3}"
# From those that say most. A vaguer one counts only where no clearer one follows, since it is often an echo.
_TIERS = (
    {
        MessageKind.GPU_ALLOCATOR: r"out of memory\W{0,3} tried to allocate \d|mps backend out of memory"
        r"|allocation on device \d* would exceed allowed memory",
        MessageKind.CPU_ALLOCATOR: r"defaultcpuallocator: (can't allocate|not enough) memory|unable to mmap \d+ bytes"
        r"(?=.{0,300} cannot allocate memory)|unable to allocate [\d.]+ [kmgt]ib for an array",
        MessageKind.GGML: r"failed to allocate buffer of size \d|allocating [\d.]+ mib on device \d+: \w{1,20} failed"
        r"|failed to allocate (buffer for kv cache|compute (pp )?buffers)|unable to allocate \w{1,12} buffer"
        r"|ggml_\w{1,60}: (failed to allocate|insufficient memory|device memory allocation of size \d+ failed)",
        MessageKind.SHORT_POOL: r"larger than the (maximum number of tokens that can be stored in|available) kv cache",
        MessageKind.NO_POOL: r"no available memory for the cache blocks|(reserved for kv cache is|kv cache memory:) -\d"
        r"|not enough memory\. please try to increase --mem-fraction-static",
        MessageKind.BUSY_GPU: r"on startup is less than desired gpu memory|error in memory profiling"
        r"|the memory capacity is unbalanced",
        MessageKind.PEER_ACCESS: r"peer access is not supported|peer mapping resources exhausted|errorpeeraccessunsupported",
        MessageKind.SHARED_MEMORY: r"error while (creating|attaching to) shared memory segment|posix_fallocate failed"
        r"|(insufficient|out of) shared memory|failed to extend /dev/shm|/dev/shm.{0,80} no space left"
        r"|unable to (write to file|allocate shared memory\W*(shm\W*)?for file) </torch_",
        MessageKind.OOM_KILLER: r"out of memory: kill(ed)? process|invoked oom-killer|oom-kill:constraint"
        r"|detected \d+ oom[-_]kill|task \d+: out of memory|exceeded (job|step) memory limit|oomkilled(?!\W{0,3}false)"
        r"|due to (the node running low on memory|memory pressure)|rayoutofmemoryerror",
    },
    {
        MessageKind.GPU_DRIVER: r"(cuda|hip|xpu|npu) (runtime )?(error|failure)?\W{0,3}\d?\W{0,3} out of memory"
        r"|cuda_?error_?(out_of_memory|memoryallocation)|cublas_status_alloc_failed|hiperroroutofmemory"
        r"|(torch|cuda)\.outofmemoryerror",
        MessageKind.CPU_ALLOCATOR: r"std::bad_alloc|(?<!outof)memoryerror(?!\))|(errno 12\]|error:) cannot allocate memory",
    },
    {
        MessageKind.WARM_UP: r"not enough memory to handle \d+",
        MessageKind.BUS_ERROR: rf"{_EXIT}(-7|135)(?!\d)|signal:? (7 \()?sigbus|(?<!d)bus error",
        MessageKind.KILLED: rf"{_EXIT}(-9|137)(?!\d)|exited \(137\)|signal:? (9 \()?(sigkill|killed)|signal 9(?!\d)"
        r"|<signals\.sigkill",
    },
)
_PATTERNS = [{kind: phrase(pattern) for kind, pattern in tier.items()} for tier in _TIERS]
_SHELL_KILLED = re.compile(r"Killed(?:: 9)?$|(?:^|\d )Killed(?: {2,}| python| \S{0,200}/)")
_NO_FAILURE = re.compile(
    r"(?i)retrying|trying again|(skipping|reducing) (this |the )?batch|falling back|of pinned memory|^(except|if|#) "
    r"|(avoid|prevent|cause|lead to|encounter|run into) (an? )?(CUDA|HIP) out of"
)
_MESSAGE_CHARACTERS = 1500

# Each message has one of these, so the rest of a long log needs no closer look.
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
    kind: MessageKind
    tier: int
    """0 is the clearest."""
    line: int
    text: str
    """Squeezed, from the start of its line, with what follows it from the same rank."""


def find_message(lines: list[LogLine], spare_characters: int = 0) -> LogMessage | None:
    """The first of the clearest tier, with at least `spare_characters` after it."""
    parts = [squeezed(line.text) for line in lines]
    # A number that ends a line must not run into one that starts the next.
    parts = [
        part + "|" * (part[-1:] + later[:1]).isdigit() for part, later in pairwise([*parts, "."])
    ]
    text, starts = "".join(parts), list(accumulate(map(len, parts), initial=0))
    for tier, patterns in enumerate(_PATTERNS):
        found = [
            (match.start(), kind)
            for kind, pattern in patterns.items()
            for match in pattern.finditer(text, 0, len(text) - spare_characters)
        ]
        if MessageKind.KILLED in patterns:
            found += [
                (starts[n], MessageKind.KILLED)
                for n, line in enumerate(lines)
                if _SHELL_KILLED.search(line.text)
            ]
        for at, kind in sorted(found, key=lambda each: each[0]):
            index = bisect_right(starts, at) - 1
            if not _NO_FAILURE.search(lines[index].text[-_MESSAGE_CHARACTERS:]):
                # A line may be as long as the log.
                return LogMessage(
                    kind, tier, index, _text_from(lines[index:], max(0, at - starts[index] - 300))
                )
    return None


def _text_from(lines: list[LogLine], start: int) -> str:
    own = (squeezed(line.text) for line in lines[:60] if line.source == lines[0].source)
    return "".join(own)[start : start + _MESSAGE_CHARACTERS]
