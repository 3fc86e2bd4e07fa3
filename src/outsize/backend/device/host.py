"""RAM: buffers that the OS sees exactly as planned, and the process's own footprint."""

import contextlib
import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from math import prod
from pathlib import Path

import psutil
import torch

from outsize.utils.units import KiB, MiB

_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD, _M_ARENA_MAX = -3, -1, -8
_HUGE_PAGE_BYTES = 2 * MiB


class HostBuffer:
    """Page-aligned bytes, as direct reads need. They return to the OS when the last view of `tensor` is gone."""

    def __init__(self, num_bytes: int) -> None:
        mapped_bytes = (
            num_bytes + _HUGE_PAGE_BYTES
        )  # to start on a huge page; the rest is never touched
        if sys.platform == "win32":
            self._pages = mmap.mmap(-1, mapped_bytes)
        else:
            self._pages = mmap.mmap(-1, mapped_bytes, flags=mmap.MAP_PRIVATE)
        mapped = torch.frombuffer(self._pages, dtype=torch.uint8)
        start = -mapped.data_ptr() % _HUGE_PAGE_BYTES
        self._advise("MADV_HUGEPAGE", start, num_bytes)
        self._advise(
            "MADV_DONTFORK"
        )  # a fork during a direct read could otherwise divert it to the child's copy
        self.tensor = mapped[start : start + num_bytes]

    def give_back(self, part: torch.Tensor) -> None:
        """Returns the whole pages of a slice of `tensor` to the OS. Their contents are lost."""
        start, num_bytes = int(part.storage_offset()), len(part)
        first = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE
        length = (start + num_bytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
        if length > 0:
            self._advise("MADV_NOHUGEPAGE")  # or the kernel fills the hole again
            self._advise("MADV_DONTNEED", first, length)

    def _advise(self, advice: str, *span: int) -> None:
        with contextlib.suppress(AttributeError, OSError):
            self._pages.madvise(getattr(mmap, advice), *span)


def allocate_host(num_bytes: int) -> torch.Tensor:
    """Zeroed bytes, claimed now: Linux grants RAM it does not have, and would otherwise find out mid-answer."""
    return HostBuffer(num_bytes).tensor.zero_()


def new_empty(like: torch.Tensor, *shape: int) -> torch.Tensor:
    """`like.new_empty(shape)`, on huge pages if it is large: faults on small ones take a tenth of prefill's time."""
    num_bytes = prod(shape) * like.itemsize
    if num_bytes < _HUGE_PAGE_BYTES or not like.is_cpu:
        return like.new_empty(shape)
    return HostBuffer(num_bytes).tensor.view(like.dtype).view(shape)


def yield_to_arithmetic() -> None:
    """Stops this thread from taking the core of the one that wakes it, while the other cores wait for that one."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def compute_alone() -> None:
    """For a thread that works beside the arithmetic: its torch operations start no team of threads of their own."""
    yield_to_arithmetic()
    torch.get_num_threads()  # or the thread's first operation would undo what follows
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).omp_set_num_threads(1)


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    """For torch's own operations. The process may be a user's, so the setting does not outlast the block."""
    if (earlier := torch.get_num_threads()) == count:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(earlier)


def steady_allocator() -> None:
    """Makes glibc hand large blocks straight back, so that a peak repeats from run to run."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, 256 * KiB)
        libc.mallopt(_M_TRIM_THRESHOLD, 2048 * KiB)
        libc.mallopt(_M_ARENA_MAX, 2)


@contextlib.contextmanager
def reusing_memory(max_bytes: int) -> Iterator[Callable[[], None]]:
    """Keeps freed blocks for a while: faulting them in again takes a third of a training step.

    Holes then pile up, so call what it yields often. That returns them whenever more than `max_bytes` is resident.
    """
    if not (libc := _glibc()):
        yield lambda: None
        return

    def check() -> None:
        if int(os.pread(sizes.fileno(), 64, 0).split()[1]) * mmap.PAGESIZE > max_bytes:
            libc.malloc_trim(0)

    with Path("/proc/self/statm").open("rb", buffering=0) as sizes:
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * MiB)
        libc.mallopt(_M_TRIM_THRESHOLD, 1024 * MiB)
        try:
            yield check
        finally:
            steady_allocator()
            libc.malloc_trim(0)


def trim_heap() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    if sys.platform != "linux":
        return None
    libc = ctypes.CDLL(None)
    return libc if hasattr(libc, "gnu_get_libc_version") else None


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def private_bytes() -> int:
    """Resident memory without mapped files, which the OS counts as available already."""
    memory = psutil.Process().memory_info()
    return memory.rss - int(getattr(memory, "shared", 0))


def peak_resident_bytes() -> int:
    if sys.platform == "linux":  # ru_maxrss would start at the parent's peak
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * KiB
        return resident_bytes()
    elif sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
