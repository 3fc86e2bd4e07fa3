"""Hands direct reads to Linux's asynchronous I/O, so that no thread has to wake up to start one.

While the kernels keep every core busy, a reading thread waits for its turn, and the disk with it.
"""

import ctypes
import errno
import os
import platform
import sys
from collections.abc import Sequence
from ctypes import c_int64, c_long, c_uint32, c_uint64
from typing import NamedTuple, Self


class _Syscalls(NamedTuple):
    setup: int
    destroy: int
    submit: int
    get_events: int


_SYSCALLS = {"x86_64": _Syscalls(206, 207, 209, 208), "aarch64": _Syscalls(0, 1, 2, 4)}


class _Request(ctypes.Structure):
    """`struct iocb` in linux/aio_abi.h. An operation of zero is a read."""

    _fields_ = (
        ("tag", c_uint64),
        ("key_and_flags", c_uint64),
        ("operation_and_priority", c_uint32),
        ("descriptor", c_uint32),
        ("address", c_uint64),
        ("num_bytes", c_uint64),
        ("offset", c_int64),
        ("reserved", c_uint64 * 2),
    )


class _Event(ctypes.Structure):
    """`struct io_event` in the same header."""

    _fields_ = (("tag", c_uint64), ("request", c_uint64), ("result", c_int64), ("extra", c_int64))


class DirectRead(NamedTuple):
    """Whole pages to read from a file that is open for direct I/O."""

    tag: int
    descriptor: int
    offset: int
    num_bytes: int
    address: int


class AsyncReads:
    """A queue of up to `capacity` reads in the kernel. One thread at a time may use it."""

    def __init__(self, syscalls: _Syscalls, capacity: int) -> None:
        self._syscalls = syscalls
        self._syscall = ctypes.CDLL(None, use_errno=True).syscall
        self._syscall.argtypes = [c_long] * 6
        self._syscall.restype = c_long
        self._context = c_uint64()
        self._events = (_Event * capacity)()
        self.capacity = capacity
        self.num_in_flight = 0
        if self._syscall(syscalls.setup, capacity, ctypes.addressof(self._context), 0, 0, 0) < 0:
            raise _last_error()

    @classmethod
    def open(cls, capacity: int) -> Self | None:
        """Return a queue, or None if this system has none to give."""
        syscalls = _SYSCALLS.get(platform.machine()) if sys.platform == "linux" else None
        try:
            return cls(syscalls, capacity) if syscalls else None
        except OSError:
            return None

    def submit(self, reads: Sequence[DirectRead]) -> int:
        """Start the reads in order. Return how many were taken, since the kernel may refuse one."""
        reads = reads[: self.capacity - self.num_in_flight]
        requests = [
            _Request(tag, 0, 0, descriptor, address, num_bytes, offset)
            for tag, descriptor, offset, num_bytes, address in reads
        ]
        pointers = (c_uint64 * len(requests))(*map(ctypes.addressof, requests))
        num_taken = max(
            0, self._call(self._syscalls.submit, len(requests), ctypes.addressof(pointers))
        )
        self.num_in_flight += num_taken
        return num_taken

    def take_finished(self, *, wait: bool) -> list[tuple[int, int]]:
        """Return the tag of each read that has ended, with its bytes or a negative errno."""
        events = ctypes.addressof(self._events)
        count = self._call(self._syscalls.get_events, int(wait), self.capacity, events)
        if count < 0 and ctypes.get_errno() != errno.EINTR:
            raise _last_error()
        finished = [(event.tag, event.result) for event in self._events[: max(0, count)]]
        self.num_in_flight -= len(finished)
        return finished

    def close(self) -> None:
        """Wait until nothing more will be written to memory, and give the queue back."""
        self._call(self._syscalls.destroy, 0, 0)

    def _call(self, number: int, first: int, second: int, third: int = 0) -> int:
        result: int = self._syscall(number, self._context.value, first, second, third, 0)
        return result


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
