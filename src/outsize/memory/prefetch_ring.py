"""A few fixed buffers into which slabs are fetched, ahead of the matmuls that need them."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch

from outsize.backend.device.base import Fence
from outsize.backend.device.host import yield_to_arithmetic
from outsize.checkpoint.stored_tensor import Extent


@dataclass
class Slot:
    """A buffer that is filled again and again."""

    buffer: torch.Tensor
    last_use: Fence | None = None
    """The GPU work that has to finish before the buffer is overwritten."""


class _Fetch(NamedTuple):
    """A slab that is in a slot, or on its way there."""

    slab: Extent
    slot: Slot
    data: Future[torch.Tensor]


class PrefetchRing:
    """Fetches slabs in the order of `cycle`, running on from one forward step into the next.

    Asking for them in any other order is as correct, only slower. One thread at a time may use it.

    Args:
        cycle: The slabs, in the order in which a forward step needs them.
        buffers: One for each slab that may be fetched or in use at once.
        fill: Fetches a slab into a slot, on a worker thread, and returns its bytes there.
        num_workers: How many fetches may run at once.
        fence: Marks the GPU work that has been queued so far.
    """

    def __init__(
        self,
        cycle: Sequence[Extent],
        buffers: Sequence[torch.Tensor],
        fill: Callable[[Extent, Slot], torch.Tensor],
        num_workers: int,
        fence: Callable[[], Fence | None] = lambda: None,
    ) -> None:
        self._cycle = cycle
        self._fill = fill
        self._fence = fence
        self._positions = {slab: position for position, slab in enumerate(cycle)}
        self._chosen: deque[Extent] = deque()
        """Slabs of the chosen experts, which are fetched before the cycle goes on."""
        self._next_position = 0
        self._free_slots = [Slot(buffer) for buffer in buffers]
        self._fetches: deque[_Fetch] = deque()
        """In the order of their use."""
        self._held: dict[Extent, _Fetch] = {}
        self._workers = ThreadPoolExecutor(num_workers, "outsize-ring", yield_to_arithmetic)
        self.skipped: Collection[Extent] = ()
        """Slabs not to fetch ahead. Any thread may set this."""

    def acquire(self, slab: Extent) -> torch.Tensor:
        """Wait for the slab, and return its bytes. They are valid until `release`."""
        if self._held:
            return self._held[slab].data.result()
        self._seek(slab)
        return self._fetches[0].data.result()

    def release(self) -> None:
        """Give up the slab that was acquired last, so that its slot can take another."""
        if not self._held:
            self._discard(self._fetches.popleft())
            self._fetch_ahead()

    @contextmanager
    def holding(self, slabs: Sequence[Extent]) -> Iterator[None]:
        """Keep these slabs, and serve no others, so that each is used many times for one read."""
        self._seek(slabs[0])
        num_started = self._count_started(slabs)
        if num_started < len(slabs):
            while len(self._fetches) > num_started:
                self._discard(self._fetches.pop())
            self._restart_at(slabs[num_started:])
        self._held = {fetch.slab: fetch for fetch in islice(self._fetches, len(slabs))}
        try:
            yield
        finally:
            self._held = {}
        for _ in slabs:
            self.release()

    def expect(self, slabs: Sequence[Extent]) -> None:
        """Fetch `slabs`, which are not in the cycle, and then take the cycle up where it was."""
        while self._fetches:
            fetch = self._fetches.pop()
            self._next_position = self._positions.get(fetch.slab, self._next_position)
            self._discard(fetch)
        self._chosen = deque(slabs)
        self._fetch_ahead()

    def run_between_fills(self, task: Callable[[], None]) -> None:
        """Have the ring's only worker run `task`, before any fill that is asked for later."""
        self._workers.submit(task)

    def close(self) -> None:
        """Cancel the fetches that have not begun, and wait for the others."""
        self._workers.shutdown(cancel_futures=True)

    def _count_started(self, slabs: Sequence[Extent]) -> int:
        """Return how many of `slabs`, from the first on, are already being fetched in order."""
        count = 0
        for fetch, slab in zip(self._fetches, slabs, strict=False):
            if fetch.slab != slab:
                break
            count += 1
        return count

    def _seek(self, slab: Extent) -> None:
        """Make `slab` the first of the fetches, discarding any that come before it."""
        while self._fetches and self._fetches[0].slab != slab:
            self._discard(self._fetches.popleft())
        if self._fetches:
            self._fetch_ahead()
        elif slab in self._chosen:
            while self._chosen.popleft() != slab:
                pass
            self._start_fetch(slab)
            self._fetch_ahead()
        else:
            self._restart_at([slab])

    def _restart_at(self, slabs: Sequence[Extent]) -> None:
        """Fetch `slabs`, and go on through the cycle from the last of them."""
        self._chosen.clear()
        for slab in slabs:
            self._start_fetch(slab)
        self._next_position = self._positions.get(slabs[-1], -1) + 1
        self._fetch_ahead()

    def _fetch_ahead(self) -> None:
        """Start to fill every free slot with the slabs that come next."""
        while self._chosen and self._free_slots:
            self._start_fetch(self._chosen.popleft())
        for _ in self._cycle:  # One lap at most, since every slab may be skipped.
            if not self._free_slots:
                return
            slab = self._cycle[self._next_position % len(self._cycle)]
            self._next_position += 1
            if slab not in self.skipped:
                self._start_fetch(slab)

    def _start_fetch(self, slab: Extent) -> None:
        slot = self._free_slots.pop()
        data = self._workers.submit(self._fill, slab, slot)
        self._fetches.append(_Fetch(slab, slot, data))

    def _discard(self, fetch: _Fetch) -> None:
        """Free a fetch's slot, once no worker is writing to it."""
        if not fetch.data.done() and not fetch.data.cancel():
            wait([fetch.data])
        fetch.slot.last_use = self._fence()
        self._free_slots.append(fetch.slot)
