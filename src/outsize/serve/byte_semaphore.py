"""Shares out among requests the RAM that the plan has set aside for them."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self


class ByteSemaphore:
    """A semaphore that counts bytes. Only the event loop's thread may use it."""

    def __init__(self, num_bytes: int) -> None:
        self._free_bytes = num_bytes
        self._waiters: deque[asyncio.Event] = deque()

    def try_acquire(self, num_bytes: int) -> bool:
        """Reserve `num_bytes` without waiting. Return False if too few are free."""
        if num_bytes > self._free_bytes:
            return False
        self._free_bytes -= num_bytes
        return True

    def release(self, num_bytes: int) -> None:
        """Give back bytes that were reserved earlier."""
        self._free_bytes += num_bytes
        self._wake_first_waiter()

    @asynccontextmanager
    async def hold(self, num_bytes: int) -> AsyncIterator[None]:
        """Wait until `num_bytes` are free, and keep them until the block ends."""
        await self._acquire(num_bytes)
        try:
            yield
        finally:
            self.release(num_bytes)

    async def _acquire(self, num_bytes: int) -> None:
        """Wait in line, so that small requests never keep a large one out."""
        wake_up = asyncio.Event()
        self._waiters.append(wake_up)
        try:
            while self._waiters[0] is not wake_up or not self.try_acquire(num_bytes):
                await wake_up.wait()
                wake_up.clear()
        finally:
            self._waiters.remove(wake_up)
            self._wake_first_waiter()

    def _wake_first_waiter(self) -> None:
        if self._waiters:
            self._waiters[0].set()


class Reservation:
    """A share of a semaphore that grows and shrinks, and is given back when its block ends."""

    def __init__(self, semaphore: ByteSemaphore) -> None:
        self._semaphore = semaphore
        self._held_bytes = 0

    def try_resize(self, num_bytes: int) -> bool:
        """Hold `num_bytes` in all, without waiting. Return False if too few are free."""
        if num_bytes <= self._held_bytes:
            self._semaphore.release(self._held_bytes - num_bytes)
        elif not self._semaphore.try_acquire(num_bytes - self._held_bytes):
            return False
        self._held_bytes = num_bytes
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.try_resize(0)
