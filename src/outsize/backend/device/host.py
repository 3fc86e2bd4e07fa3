"""The host's RAM and threads: buffers that take exactly their planned size, and our footprint."""

import contextlib
import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path

import psutil
import torch

from outsize.utils.integers import round_down, round_up
from outsize.utils.units import GiB, KiB, MiB

_HUGE_PAGE_BYTES = 2 * MiB
_PARALLEL_ELEMENTS = 1 << 17  # torch shares an operation on so many among its threads.

# The parameters of glibc's mallopt, as malloc.h numbers them.
_M_TRIM_THRESHOLD = -1  # Free space of this size at the top of the heap returns to the OS.
_M_MMAP_THRESHOLD = -3  # A block of this size is mapped on its own, and unmapped when freed.
_M_ARENA_MAX = -8  # The threads share at most so many heaps.


class HostBuffer:
    """Page-aligned bytes, as direct reads need them.

    They return to the OS when the last view of `tensor` is gone.
    """

    def __init__(self, num_bytes: int) -> None:
        # The extra bytes let the tensor start on a huge page. They are never touched.
        mapped_bytes = num_bytes + _HUGE_PAGE_BYTES
        if sys.platform == "win32":
            self._mapping = mmap.mmap(-1, mapped_bytes)
        else:
            self._mapping = mmap.mmap(-1, mapped_bytes, flags=mmap.MAP_PRIVATE)
        mapped = torch.frombuffer(self._mapping, dtype=torch.uint8)
        start = round_up(mapped.data_ptr(), _HUGE_PAGE_BYTES) - mapped.data_ptr()
        self._advise("MADV_HUGEPAGE", start, num_bytes)
        # A fork during a direct read could otherwise divert the data to the child's copy.
        self._advise("MADV_DONTFORK")
        self.tensor = mapped[start : start + num_bytes]

    def give_back(self, part: torch.Tensor) -> None:
        """Return the whole pages of a slice of `tensor` to the OS. Their contents are lost."""
        offset = int(part.storage_offset())
        start = round_up(offset, mmap.PAGESIZE)
        stop = round_down(offset + len(part), mmap.PAGESIZE)
        if stop > start:
            self._advise("MADV_NOHUGEPAGE")  # The kernel would otherwise fill the hole again.
            self._advise("MADV_DONTNEED", start, stop - start)

    def _advise(self, advice: str, *start_and_length: int) -> None:
        """Call madvise on a range, or on the whole mapping, if this OS knows the advice."""
        with contextlib.suppress(AttributeError, OSError):
            self._mapping.madvise(getattr(mmap, advice), *start_and_length)


def allocate_host(num_bytes: int) -> torch.Tensor:
    """Return a page-aligned uint8 tensor of zeros, all of whose pages are resident.

    Linux grants RAM that it does not have, and would otherwise find that out in mid-answer.
    """
    return HostBuffer(num_bytes).tensor.zero_()


def new_empty(like: torch.Tensor, *shape: int) -> torch.Tensor:
    """Return `like.new_empty(shape)`, on huge pages if it is large.

    Faults on small pages would take a tenth of prefill's time.
    """
    num_bytes = prod(shape) * like.itemsize
    # Whatever is watching torch's operations, such as a recorder, has to see the allocation.
    if num_bytes < _HUGE_PAGE_BYTES or not like.is_cpu or torch._C._len_torch_dispatch_stack():
        return like.new_empty(shape)
    return HostBuffer(num_bytes).tensor.view(like.dtype).view(shape)


def yield_to_arithmetic() -> None:
    """Keep the calling thread from preempting the compute thread that wakes it.

    The other compute threads would all have to wait for that one.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def compute_alone() -> None:
    """Make the calling thread a background one, whose torch operations start no more threads."""
    yield_to_arithmetic()
    # This makes torch set the thread up now. Its first operation would otherwise undo the limit.
    torch.get_num_threads()
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).omp_set_num_threads(1)


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Run torch's operations on `count` threads, only in the block: the process may be a user's."""
    previous_count = torch.get_num_threads()
    if previous_count == count:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


class IdleThreads:
    """Decides whether torch's threads spin or sleep between two kernels.

    Spinning starts the next kernel sooner, but during a wait for the disk it takes the cores from
    whatever serves the reads. GNU OpenMP has no switch for that once it runs. It does stop spinning
    while it has more threads than cores, so this keeps a second, idle team of them.
    """

    def __init__(self) -> None:
        self._second_team: ThreadPoolExecutor | None = None

    def let_sleep(self, may_sleep: bool) -> None:
        """Have the threads sleep when they are idle, or go back to spinning."""
        if may_sleep and not self._second_team:
            self._second_team = ThreadPoolExecutor(1, "outsize-idle")
            self._second_team.submit(lambda: torch.ones(_PARALLEL_ELEMENTS, dtype=torch.uint8))
        elif not may_sleep and self._second_team:
            self._second_team.shutdown()
            self._second_team = None


def steady_allocator() -> None:
    """Make glibc hand large blocks straight back to the OS, so that peaks repeat between runs."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, 256 * KiB)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * MiB)
        libc.mallopt(_M_ARENA_MAX, 2)


@contextlib.contextmanager
def reusing_memory(max_bytes: int) -> Iterator[Callable[[], None]]:
    """Make glibc keep freed blocks, since faulting them in again takes a third of a training step.

    Holes then pile up in the heap, so call the yielded function often. It returns them to the OS
    whenever more than `max_bytes` are resident.
    """
    libc = _glibc()
    if libc is None:
        yield lambda: None
        return

    def trim_if_needed() -> None:
        num_resident_pages = int(os.pread(statm.fileno(), 64, 0).split()[1])
        if num_resident_pages * mmap.PAGESIZE > max_bytes:
            libc.malloc_trim(0)

    with Path("/proc/self/statm").open("rb", buffering=0) as statm:
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * MiB)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 * GiB)
        try:
            yield trim_if_needed
        finally:
            steady_allocator()
            libc.malloc_trim(0)


def trim_heap() -> None:
    """Return the heap's free pages to the OS."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    """Return the C library if it is glibc, the only one whose allocator we tune."""
    if sys.platform != "linux":
        return None
    libc = ctypes.CDLL(None)
    return libc if hasattr(libc, "gnu_get_libc_version") else None


def resident_bytes() -> int:
    """Return the RAM that this process holds now."""
    return psutil.Process().memory_info().rss


def private_bytes() -> int:
    """Return `resident_bytes` without mapped files, which the OS counts as available already."""
    memory = psutil.Process().memory_info()
    return memory.rss - int(getattr(memory, "shared", 0))


def peak_resident_bytes() -> int:
    """Return the most RAM that this process has held."""
    if sys.platform == "linux":  # Here ru_maxrss would start at the parent's peak.
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * KiB
        return resident_bytes()
    elif sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
