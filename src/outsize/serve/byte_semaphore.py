"""Bytes that the plan has set aside, lent to requests."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class ByteSemaphore:
    """For the event loop's thread."""

    def __init__(self, num_bytes: int) -> None:
        self.free_bytes = num_bytes
        self._waiting: deque[asyncio.Event] = deque()

    def take(self, num_bytes: int) -> bool:
        """If there are so many. A negative number gives some back."""
        has_room = num_bytes <= self.free_bytes
        self.free_bytes -= num_bytes * has_room
        return has_room

    @asynccontextmanager
    async def lent(self, num_bytes: int) -> AsyncIterator[None]:
        """Waits its turn, so that small requests never keep a large one out."""
        self._waiting.append(turn := asyncio.Event())
        try:
            while self._waiting[0] is not turn or not self.take(num_bytes):
                await turn.wait()
                turn.clear()
        finally:
            self._waiting.remove(turn)
            self._wake_first()
        try:
            yield
        finally:
            self.take(-num_bytes)
            self._wake_first()

    def _wake_first(self) -> None:
        if self._waiting:
            self._waiting[0].set()
