"""A few fixed buffers that run ahead of a pass, and on into the next."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

import torch

from outsize.backend.device.base import Fence
from outsize.backend.device.host import yield_to_arithmetic
from outsize.checkpoint.stored_tensor import Extent


@dataclass
class Slot:
    buffer: torch.Tensor
    last_use: Fence | None = None


class _Entry(NamedTuple):
    slab: Extent
    slot: Slot
    data: Future[torch.Tensor]


class PrefetchRing:
    """Fetches slabs in the order of `cycle`. Any other order is as correct, only slower.

    One thread at a time may use it. `fill` runs on a worker thread, and returns the slab's bytes within the slot.
    """

    def __init__(
        self,
        cycle: Sequence[Extent],
        buffers: Sequence[torch.Tensor],
        fill: Callable[[Extent, Slot], torch.Tensor],
        workers: int,
        fence: Callable[[], Fence | None] = lambda: None,
        routed: Collection[Extent] = (),
    ) -> None:
        self._cycle, self._fill, self._fence = cycle, fill, fence
        self._positions = {slab: position for position, slab in enumerate(cycle)}
        self._is_routed = [slab in routed for slab in cycle]
        self._stretches: dict[Extent, range] = {}
        self._chosen: deque[Extent] = deque()
        self._free = [Slot(buffer) for buffer in buffers]
        self._window: deque[_Entry] = deque()
        self._next = 0
        self._held: dict[Extent, _Entry] = {}
        self._workers = ThreadPoolExecutor(workers, "outsize-ring", yield_to_arithmetic)
        self.unwanted: Collection[Extent] = ()
        """Slabs not to fetch ahead. Any thread may set it, or the next."""
        self.is_patient = False
        """Whether to stop short of `routed` slabs, until it is told which to `expect`."""

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def expect(self, chosen: Sequence[Extent], among: Sequence[Extent]) -> None:
        """Of a stretch of routed slabs, the pass will need only these."""
        if among[0] not in self._stretches:
            own = [self._positions[slab] for slab in among if slab in self._positions]
            self._stretches[among[0]] = range(min(own, default=0), max(own, default=-1) + 1)
        stretch, start = (
            self._stretches[among[0]],
            0 if self.is_patient else self._next % max(1, len(self._cycle)),
        )
        if stretch and not self._held and (self.is_patient or start in stretch):
            begun = {entry.slab for entry in self._window}
            self._chosen = deque(
                s for s in chosen if self._positions.get(s, -1) >= start and s not in begun
            )
            self._next = stretch.stop
            self._top_up()

    def between_fills(self, task: Callable[[], None]) -> None:
        """Has a lone worker do this, before any fill that is asked for later."""
        self._workers.submit(task)

    def acquire(self, slab: Extent) -> torch.Tensor:
        """The slab's bytes, valid until `release`."""
        if self._held:
            return self._held[slab].data.result()
        self._seek(slab)
        return self._window[0].data.result()

    def release(self) -> None:
        if not self._held:
            self._drop(self._window.popleft())
            self._top_up()

    @contextmanager
    def holding(self, slabs: Sequence[Extent]) -> Iterator[None]:
        """Keeps these slabs, and serves no others, so that each can be used many times for one read."""
        self._seek(slabs[0])
        ready = len(
            list(
                takewhile(
                    lambda pair: pair[0].slab == pair[1], zip(self._window, slabs, strict=False)
                )
            )
        )
        if ready < len(slabs):
            while len(self._window) > ready:
                self._drop(self._window.pop())
            self._jump(slabs[ready:])
        self._held = {entry.slab: entry for entry in list(self._window)[: len(slabs)]}
        try:
            yield
        finally:
            self._held = {}
        for _ in slabs:
            self.release()

    def _seek(self, slab: Extent) -> None:
        """Makes `slab` the first of the window."""
        while self._window and self._window[0].slab != slab:
            self._drop(self._window.popleft())
        if self._window:
            self._top_up()
        elif slab in self._chosen:
            while self._chosen.popleft() != slab:
                pass
            self._fetch(slab)
            self._top_up()
        else:
            self._jump([slab])

    def _jump(self, slabs: Sequence[Extent]) -> None:
        self._chosen.clear()
        for slab in slabs:
            self._fetch(slab)
        self._next = self._positions.get(slabs[-1], -1) + 1
        self._top_up()

    def _top_up(self) -> None:
        for _ in self._cycle:
            if not self._free:
                return
            if self._chosen:
                slab = self._chosen.popleft()
            elif self.is_patient and self._is_routed[self._next % len(self._cycle)]:
                return
            else:
                slab = self._cycle[self._next % len(self._cycle)]
                self._next += 1
            if slab not in self.unwanted:
                self._fetch(slab)

    def _fetch(self, slab: Extent) -> None:
        slot = self._free.pop()
        self._window.append(_Entry(slab, slot, self._workers.submit(self._fill, slab, slot)))

    def _drop(self, entry: _Entry) -> None:
        if not entry.data.done() and not entry.data.cancel():
            wait([entry.data])
        entry.slot.last_use = self._fence()
        self._free.append(entry.slot)

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)
