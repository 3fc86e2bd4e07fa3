"""The messages that engines, launchers and kernels write when memory runs out."""

import re
from bisect import bisect_right
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate

from outsize.explain.lines import Line, phrase, squeezed


class Kind(Enum):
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


# From those that say most. A vaguer one counts only where no clearer one follows, since it is often an echo.
_TIERS = (
    {
        Kind.GPU_ALLOCATOR: r"out of memory\W{0,3} tried to allocate \d|mps backend out of memory"
        r"|allocation on device \d* would exceed allowed memory",
        Kind.CPU_ALLOCATOR: r"defaultcpuallocator: (can't allocate|not enough) memory|unable to mmap \d+ bytes"
        r"(?=.{0,300} cannot allocate memory)|unable to allocate [\d.]+ [kmgt]ib for an array",
        Kind.GGML: r"failed to allocate buffer of size \d|allocating [\d.]+ mib on device \d+: \w+ failed"
        r"|failed to allocate (buffer for kv cache|compute (pp )?buffers)|unable to allocate \w{1,12} buffer"
        r"|ggml_\w+: (failed to allocate|insufficient memory|device memory allocation of size \d+ failed)",
        Kind.SHORT_POOL: r"larger than the (maximum number of tokens that can be stored in|available) kv cache",
        Kind.NO_POOL: r"no available memory for the cache blocks|reserved for kv cache is -\d|available kv cache memory: -\d"
        r"|not enough memory\. please try to increase --mem-fraction-static",
        Kind.BUSY_GPU: r"on startup is less than desired gpu memory|error in memory profiling"
        r"|the memory capacity is unbalanced",
        Kind.PEER_ACCESS: r"peer access is not supported|peer mapping resources exhausted|cudaerrorpeeraccessunsupported",
        Kind.SHARED_MEMORY: r"error while (creating|attaching to) shared memory segment|(insufficient|out of) shared memory"
        r"(?!,? required)|unable to (write to file|allocate shared memory\W*(shm\W*)?for file) </torch_"
        r"|failed to extend /dev/shm|posix_fallocate failed|/dev/shm.{0,80} no space left",
        Kind.OOM_KILLER: r"out of memory: kill(ed)? process|invoked oom-killer|oom-kill:constraint|detected \d+ oom[-_]kill"
        r"""|oomkilled(?!["':=]*false)|due to (the node running low on memory|memory pressure)|task \d+: out of memory"""
        r"|rayoutofmemoryerror|exceeded (job|step) memory limit",
    },
    {
        Kind.GPU_DRIVER: r"(cuda|hip|xpu|npu) (runtime )?(error|failure)?\W{0,3}\d?\W{0,3} out of memory"
        r"|cuda_?error_?(out_of_memory|memoryallocation)|cublas_status_alloc_failed|hiperroroutofmemory"
        r"|(torch|cuda)\.outofmemoryerror",
        Kind.CPU_ALLOCATOR: r"std::bad_alloc|(?<!outof)memoryerror(?!\))|(errno 12\]|error:) cannot allocate memory",
    },
    {
        Kind.WARM_UP: r"not enough memory to handle \d+",
        Kind.BUS_ERROR: r"(exit|return) ?(ed with )?(code|status)\W{0,3}(-7|135)(?!\d)|signal:? (7 \()?sigbus|bus error",
        Kind.KILLED: r"(exit|return) ?(ed with )?(code|status)\W{0,3}(-9|137)(?!\d)|exited \(137\)"
        r"|signals?\W{0,2} (9 \()?(sigkill|killed)|(signal|signaled to shutdown with signal) 9(?!\d)|<signals\.sigkill",
    },
)
_PATTERNS = [{kind: phrase(pattern) for kind, pattern in tier.items()} for tier in _TIERS]
_SHELL_KILLED = re.compile(r"(?:^|\d |\] ?|[:|] |\$ )Killed(?:: 9)?(?:$| {2,}| python| \S*[/.])|^Killed\b(?! process)")
_SURVIVED = re.compile(r"(?i)retrying|trying again|skipping (?:this |the )?batch|reducing (?:the )?batch|falling back")
_MESSAGE_CHARACTERS = 1500

# Each message has one of these, so the rest of a long log needs no closer look.
HINTS = (
    "of memory", "ofmemory", "_of_memory", "allocate memory", "to allocate", "kv cache (", "kv cache is", "kv cache memory",
    "cache blocks", "enough memory", "desired gpu", "memory profiling", "memory capacity", "peer ", "shared memory", "/shm",
    "</torch_", "fallocate", "oom-", "oom_", "kill", "on memory", "memory pressure", "memory limit", "alloc_failed",
    "bad_alloc", "memoryerror", "allowed memory", "sigbus", "bus error", "signal 9", "code", "exit status", "exited (",
)  # fmt: skip


@dataclass(frozen=True)
class Message:
    kind: Kind
    tier: int
    """0 is the clearest."""
    line: int
    text: str
    """Squeezed, from the start of its line, with what follows it from the same rank."""


def find_message(lines: list[Line], spare_characters: int = 0) -> Message | None:
    """The first of the clearest tier, with at least `spare_characters` after it."""
    parts = [squeezed(line.text) for line in lines]
    text, ends = "".join(parts), list(accumulate(map(len, parts)))
    for tier, patterns in enumerate(_PATTERNS):
        found = [
            (match.start(), kind)
            for kind, pattern in patterns.items()
            for match in pattern.finditer(text, 0, len(text) - spare_characters)
            if not _SURVIVED.search(lines[bisect_right(ends, match.start())].text[-_MESSAGE_CHARACTERS:])
        ]
        if Kind.KILLED in patterns:
            found += [(end - 1, Kind.KILLED) for end, line in zip(ends, lines, strict=True) if _is_killed(line)]
        if found:
            at, kind = min(found, key=lambda each: each[0])
            index = bisect_right(ends, at)
            own = (
                parts[n] for n in range(index, min(index + 60, len(lines))) if lines[n].source == lines[index].source
            )
            skipped = max(0, at - (ends[index] - len(parts[index])) - 300)  # a line may be as long as the log
            return Message(kind, tier, index, "".join(own)[skipped : skipped + _MESSAGE_CHARACTERS])
    return None


def _is_killed(line: Line) -> bool:
    return "Killed" in line.text and bool(_SHELL_KILLED.search(line.text) or line.text.endswith("Killed"))
