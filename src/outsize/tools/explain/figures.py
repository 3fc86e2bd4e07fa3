"""Reads the numbers in an allocator's message. All the text here is squeezed (see `lines.py`)."""

from dataclasses import dataclass

from outsize.tools.explain.lines import phrase
from outsize.utils.units import GiB, KiB, MiB

# A number and its unit, as two groups.
_SIZE = r"(-?\d{1,18}(?:\.\d{1,9})?) (bytes|[kmgt]i?b)"

# What CUDA itself is taken to hold in a process, where the message does not say.
_CUDA_CONTEXT_BYTES = 3 * GiB // 4

# WSL reports 2^64 bytes for what it cannot count.
_ABSURD_BYTES = 1 << 60

# ggml pads a buffer by up to this much.
GGML_PADDING_BYTES = 4 * KiB

# PyTorch asks the driver for multiples of this.
_SEGMENT_ROUNDING_BYTES = 2 * MiB


def to_bytes(number: str, unit: str) -> int:
    """Convert a size to bytes. Every unit is binary, as PyTorch's GB and the kernel's kB are."""
    unit_bytes: int = 1024 ** "bkmgt".index(unit[0])
    return int(float(number) * unit_bytes)


def find_size(text: str, *patterns: str) -> int | None:
    """Return the size at the {} of the first pattern that `text` has, unless it is absurd."""
    for pattern in patterns:
        if match := phrase(pattern.replace("{}", _SIZE)).search(text):
            num_bytes = to_bytes(match[1], match[2])
            return num_bytes if num_bytes < _ABSURD_BYTES else None
    return None


def find_count(text: str, pattern: str) -> int | None:
    """Return the integer at the {} of `pattern`, if `text` has it."""
    match = phrase(pattern.replace("{}", r"(\d{1,18})")).search(text)
    return int(match[1]) if match else None


@dataclass(frozen=True)
class FailedAllocation:
    """The allocation that failed. Its message is rounded, so its tensor's size is only a range."""

    num_bytes: int
    """The size that the message states."""
    min_bytes: int
    max_bytes: int

    def could_be(self, num_bytes: int) -> bool:
        """Return whether a tensor of `num_bytes` would have given this message."""
        return self.min_bytes <= num_bytes <= self.max_bytes


def read_failed_allocation(message: str) -> FailedAllocation | None:
    """Return the allocation that an allocator's message reports, if it gives a size."""
    exact_bytes = find_count(
        message, r"(?:of size|allocate|allocating|mmap) {} (?:bytes|(?![\d.]|[kmgt]i?b))"
    )
    if exact_bytes:
        return FailedAllocation(exact_bytes, exact_bytes - GGML_PADDING_BYTES, exact_bytes)

    match = phrase(rf"(?:to allocate|allocating|requested :|size =|buffer size:) {_SIZE}").search(
        message
    )
    if not match:
        return None
    number, unit = match.groups()
    num_bytes = to_bytes(number, unit)
    if num_bytes <= 0:
        return None
    # The message rounds to two decimals, which loses nothing of a whole number of MiB.
    is_exact = unit == "mib" and num_bytes % MiB == 0
    error_bytes = 0 if is_exact else to_bytes("0.005", unit)
    return FailedAllocation(
        num_bytes=num_bytes,
        min_bytes=num_bytes - error_bytes - _SEGMENT_ROUNDING_BYTES + 1,
        max_bytes=num_bytes + error_bytes,
    )


@dataclass(frozen=True)
class GpuSnapshot:
    """A GPU's memory, as PyTorch's allocator saw it at the failure."""

    total_bytes: int
    free_bytes: int
    allocated_bytes: int
    """What this process's tensors held."""
    idle_bytes: int
    """What PyTorch had reserved, but was in no tensor."""
    others_bytes: int
    """What was held outside this process's allocator and CUDA context."""
    others_are_stated: bool
    """Whether the message gives this process's total, so that `others_bytes` is no estimate."""
    allowed_bytes: int | None
    """The limit that the process had set for itself, if any."""


def read_gpu_snapshot(message: str) -> GpuSnapshot | None:
    """Return the figures in any version of PyTorch's message, if it has the essential ones."""
    message = _without_later_failures(message)
    total_bytes = find_size(
        message,
        "total capaci?ty of {}",  # Some versions misspell it.
        "{} total capaci?ty",
        "max allowed: {}",
        "device limit : {}",
    )
    allocated_bytes = find_size(
        message, "{} (?:already allocated|is allocated by)", "(?:mps|currently) allocated : {}"
    )
    if not total_bytes or allocated_bytes is None:
        return None

    idle_bytes = find_size(message, "{} is reserved by", "{} cached")
    if not idle_bytes:
        stated_reserved_bytes = find_size(message, "{} reserved in total") or allocated_bytes
        idle_bytes = max(0, stated_reserved_bytes - allocated_bytes)
    reserved_bytes = allocated_bytes + idle_bytes

    free_bytes = find_size(message, "{} (?:is )?free", r"free \(according to cuda\): {}")
    if free_bytes is None:
        other_allocations_bytes = find_size(message, "other allocations: {}") or 0
        free_bytes = max(0, total_bytes - reserved_bytes - other_allocations_bytes)

    stated_own_bytes = _find_own_bytes(message, allocated_bytes, reserved_bytes, total_bytes)
    own_bytes = stated_own_bytes or reserved_bytes + _CUDA_CONTEXT_BYTES

    return GpuSnapshot(
        total_bytes=total_bytes,
        free_bytes=free_bytes,
        allocated_bytes=allocated_bytes,
        idle_bytes=idle_bytes,
        others_bytes=max(0, total_bytes - free_bytes - own_bytes),
        others_are_stated=stated_own_bytes is not None,
        allowed_bytes=find_size(message, "{} allowed"),
    )


def _without_later_failures(message: str) -> str:
    """Cut the text where the next rank's message begins."""
    marker = "triedtoallocate"
    return marker.join(message.split(marker)[:2])


def _find_own_bytes(
    message: str, allocated_bytes: int, reserved_bytes: int, total_bytes: int
) -> int | None:
    """Return all that this process held on the GPU, if the message says."""
    stated_bytes = find_size(message, "this process has {}") or 0
    if stated_bytes >= allocated_bytes:
        return stated_bytes
    # In a container, the process is listed under its number on the host. It is the smallest that
    # holds all that PyTorch has reserved.
    listed = phrase(rf"process \d+ has {_SIZE}").findall(message)
    sizes = [to_bytes(number, unit) for number, unit in listed]
    return min((size for size in sizes if reserved_bytes <= size <= total_bytes), default=None)
