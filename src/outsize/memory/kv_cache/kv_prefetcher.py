"""Brings spilled pages to attention a block at a time, ahead of their use."""

from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from outsize.backend.device.base import Accelerator
from outsize.backend.device.host import allocate_host, yield_to_arithmetic
from outsize.memory.kv_cache.page_stores import DiskStore, RowStore, runs
from outsize.memory.prefetch_ring import Slot
from outsize.planner.kv import PAGE_TOKENS, STAGING_SLOTS


class KeyRange(NamedTuple):
    """Some of the keys that one span's sequence had before it."""

    span: int
    keys: range  # from the start of a page
    pages: list[int]


@dataclass(eq=False)
class KVBlock:
    """The pieces of neighbouring spans of one chunk."""

    chunk: object
    on_cpu: bool
    pieces: list[KeyRange]
    is_fresh: bool = False
    """Whether an earlier chunk of the same pass writes to it, so that it cannot be read before its own chunk's turn."""

    @cached_property
    def pages(self) -> list[int]:
        return [page for piece in self.pieces for page in piece.pages]


class _Read(NamedTuple):
    layer: int
    block: KVBlock


class KVPrefetcher:
    """One thread at a time may use it. Any order of `take` is correct, but only the one given to `expect` is fast."""

    def __init__(
        self, stores: Mapping[int, RowStore | DiskStore], block_pages: int, gpu: Accelerator | None
    ) -> None:
        self._stores, self._gpu = stores, gpu
        slot_bytes = (
            block_pages * PAGE_TOKENS * max(store.shape.row_bytes for store in stores.values())
        )
        from_disk = any(isinstance(store, DiskStore) for store in stores.values())
        in_ram = allocate_host(STAGING_SLOTS * slot_bytes * from_disk)
        in_vram = in_ram
        if gpu:
            gpu.pin(in_ram)
            in_vram = gpu.allocate(STAGING_SLOTS * slot_bytes)
        buffers = (
            arena.view(STAGING_SLOTS, len(arena) // STAGING_SLOTS).unbind()
            for arena in (in_ram, in_vram)
        )
        self._free = [(host, Slot(near)) for host, near in zip(*buffers, strict=True)]
        self._in_use: tuple[torch.Tensor, Slot] | None = None
        self._waiting: deque[_Read] = deque()
        self._started: deque[tuple[_Read, tuple[torch.Tensor, Slot], Future[torch.Tensor]]] = (
            deque()
        )
        self._workers = ThreadPoolExecutor(1 if gpu else 2, "outsize-kv", yield_to_arithmetic)
        self.bytes_read = 0

    def expect(self, reads: Iterable[tuple[int, KVBlock]]) -> None:
        """Starts on a pass's reads."""
        self._forget_started()
        self._waiting = deque(_Read(*read) for read in reads)
        self._top_up(None)

    def take(self, layer: int, block: KVBlock) -> torch.Tensor:
        """The block's rows, page after page. They are valid until `done`."""
        read = _Read(layer, block)
        self._top_up(read)
        if not self._started or self._started[0][0] != read:
            self._forget_started()
            if read in self._waiting:
                self._waiting.remove(read)
            self._waiting.appendleft(read)
            self._top_up(read)
        _, self._in_use, rows = self._started.popleft()
        return rows.result()

    def done(self, layer: int, block: KVBlock) -> None:
        self._release()
        self._top_up(_Read(layer, block))

    def _release(self) -> None:
        if self._in_use:
            self._in_use[1].last_use = self._gpu.fence() if self._gpu else None
            self._free.append(self._in_use)
            self._in_use = None

    def _top_up(self, current: _Read | None) -> None:
        while self._free and self._waiting:
            layer, block = read = self._waiting[0]
            if block.is_fresh and not (
                current and current.layer == layer and current.block.chunk is block.chunk
            ):
                return
            slot, store = self._free.pop(), self._stores[layer]
            self.bytes_read += (
                len(block.pages)
                * PAGE_TOKENS
                * store.shape.row_bytes
                * isinstance(store, DiskStore)
            )
            self._started.append(
                (read, slot, self._workers.submit(self._fetch, store, block, *slot))
            )
            self._waiting.popleft()

    def _forget_started(self) -> None:
        self._release()
        while self._started:
            read, slot, rows = self._started.pop()
            wait([rows])
            self._free.append(slot)
            self._waiting.appendleft(read)

    def _fetch(
        self, store: RowStore | DiskStore, block: KVBlock, host: torch.Tensor, near: Slot
    ) -> torch.Tensor:
        pages, page_bytes = block.pages, PAGE_TOKENS * store.shape.row_bytes
        if isinstance(store, DiskStore):
            store.read(pages, host)
            if not self._gpu or block.on_cpu:
                return host[: len(pages) * page_bytes]
            sources = [(0, host[: len(pages) * page_bytes])]
        else:
            sources = [
                (place * page_bytes, store.pages(page, count)) for place, page, count in runs(pages)
            ]
        assert self._gpu
        for copied in [
            self._gpu.copy(near.buffer[at : at + len(data)], data, near.last_use)
            for at, data in sources
        ]:
            copied.synchronize()
        return near.buffer[: len(pages) * page_bytes]

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)
