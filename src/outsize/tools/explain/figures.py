"""The numbers in an allocator's message."""

from dataclasses import dataclass

from outsize.tools.explain.lines import phrase
from outsize.utils.units import GiB, MiB

SIZE = r"(-?\d{1,18}(?:\.\d{1,9})?) (bytes|[kmgt]i?b)"
_CONTEXT_BYTES = 3 * GiB // 4
_ABSURD_BYTES = 1 << 60  # WSL reports 2^64 bytes for what it cannot count


def to_bytes(number: str, unit: str) -> int:
    """PyTorch and the kernel write GB and kB for binary units."""
    return int(float(number) * (1 << 10 * "bkmgt".index(unit[0])))


def find_size(text: str, *patterns: str) -> int | None:
    """The size at the {} of the first pattern that squeezed `text` has."""
    for pattern in patterns:
        if match := phrase(pattern.replace("{}", SIZE)).search(text):
            size = to_bytes(match[1], match[2])
            return size if size < _ABSURD_BYTES else None
    return None


def find_count(text: str, pattern: str) -> int | None:
    match = phrase(pattern.replace("{}", r"(\d{1,18})")).search(text)
    return int(match[1]) if match else None


@dataclass(frozen=True)
class FailedAllocation:
    """The allocation that failed. Its message is rounded, so its true size is only known to lie in a range."""

    num_bytes: int
    min_bytes: int
    max_bytes: int

    def could_be(self, num_bytes: int) -> bool:
        return self.min_bytes <= num_bytes <= self.max_bytes


def read_request(text: str) -> FailedAllocation | None:
    if exact := find_count(text, r"(?:of size|allocate|mmap) {} (?:bytes|(?![\d.]|[kmgt]i?b))"):
        return FailedAllocation(exact, exact - 4096, exact)  # ggml pads its buffers
    match = phrase(rf"(?:to allocate|allocating|requested :) {SIZE}").search(text)
    if not match or (size := to_bytes(match[1], match[2])) <= 0:
        return None
    error = 0 if match[2] == "mib" and size % MiB == 0 else to_bytes("0.005", match[2])
    return FailedAllocation(
        size, size - error - 2 * MiB + 1, size + error
    )  # PyTorch asks the driver for multiples of 2 MiB


@dataclass(frozen=True)
class GpuSnapshot:
    """A GPU's memory, as the allocator saw it."""

    total_bytes: int
    free_bytes: int
    allocated_bytes: int
    idle_bytes: int
    """Reserved by PyTorch, and in no tensor."""
    others_bytes: int
    """Held outside this process's allocator and context."""
    names_others: bool
    allowed_bytes: int | None


def read_card(text: str) -> GpuSnapshot | None:
    text = "triedtoallocate".join(
        text.split("triedtoallocate")[:2]
    )  # without the next rank's message
    total = find_size(
        text, "total capaci?ty of {}", "{} total capaci?ty", "max allowed: {}", "device limit : {}"
    )
    allocated = find_size(
        text, "{} (?:already allocated|is allocated by)", "(?:mps|currently) allocated : {}"
    )
    if not total or allocated is None:
        return None
    reserved = find_size(text, "{} reserved in total") or allocated
    idle = find_size(text, "{} is reserved by", "{} cached") or max(0, reserved - allocated)
    free = find_size(text, "{} (?:is )?free", r"free \(according to cuda\): {}")
    if free is None:
        free = max(0, total - allocated - idle - (find_size(text, "other allocations: {}") or 0))
    listed = [to_bytes(*size) for size in phrase(rf"process \d+ has {SIZE}").findall(text)]
    listed = [size for size in listed if size <= total]
    # In a container, the process appears under its host's number, as the least that holds all it has reserved.
    listed.append(find_size(text, "this process has {}") or 0)
    own = (
        listed[-1]
        if listed[-1] >= allocated
        else min((n for n in listed if n >= allocated + idle), default=None)
    )
    others = total - free - (own or allocated + idle + _CONTEXT_BYTES)
    return GpuSnapshot(
        total, free, allocated, idle, max(0, others), own is not None, find_size(text, "{} allowed")
    )
