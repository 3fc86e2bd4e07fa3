"""Brings spilled KV pages to attention a block at a time, ahead of their use."""

from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from outsize.backend.device.base import Accelerator
from outsize.backend.device.host import allocate_host, yield_to_arithmetic
from outsize.memory.kv_cache.page_stores import DiskStore, RowStore, consecutive_runs
from outsize.memory.prefetch_ring import Slot
from outsize.planner.kv import PAGE_TOKENS, STAGING_SLOTS


class KeyRange(NamedTuple):
    """Some of the keys that a sequence had cached before one span of it."""

    span_index: int
    """Of the span, in its chunk."""
    keys: range
    """Counted along the sequence's slots. It begins at the start of a page."""
    pages: list[int]


@dataclass(eq=False)
class KVBlock:
    """The cached keys that one attention call covers: a range for each of some adjacent spans."""

    chunk: object
    """Whose spans they are. Only its identity matters here."""
    on_cpu: bool
    """Whether the CPU attends to it, in a layer that is not in VRAM."""
    key_ranges: list[KeyRange]
    is_fresh: bool = False
    """Whether an earlier chunk of the same step writes to it, so that it cannot be read early."""

    @cached_property
    def pages(self) -> list[int]:
        """The pages of all its ranges, in order."""
        return [page for key_range in self.key_ranges for page in key_range.pages]


class _Read(NamedTuple):
    """One layer's pages of a block."""

    layer: int
    block: KVBlock


class _Staging(NamedTuple):
    """The buffers that one block passes through. Without a GPU, they are the same memory."""

    in_ram: torch.Tensor
    on_device: Slot


class _PageFetch(NamedTuple):
    """A read that has been handed to a worker."""

    read: _Read
    staging: _Staging
    rows: Future[torch.Tensor]


class KVPrefetcher:
    """Fetches blocks of at most `block_pages` from the `stores` of the spilled layers.

    Any order of `acquire` is correct, but only the one given to `expect` is fast. One thread at a
    time may use it.
    """

    def __init__(
        self, stores: Mapping[int, RowStore | DiskStore], block_pages: int, gpu: Accelerator | None
    ) -> None:
        self._stores = stores
        self._gpu = gpu
        self._free = self._allocate_staging(block_pages)
        self._in_use: _Staging | None = None
        self._waiting: deque[_Read] = deque()
        self._started: deque[_PageFetch] = deque()
        self._workers = ThreadPoolExecutor(1 if gpu else 2, "outsize-kv", yield_to_arithmetic)
        self.bytes_read = 0
        """From disk."""

    def _allocate_staging(self, block_pages: int) -> list[_Staging]:
        max_row_bytes = max(store.shape.row_bytes for store in self._stores.values())
        arena_bytes = STAGING_SLOTS * block_pages * PAGE_TOKENS * max_row_bytes
        reads_disk = any(isinstance(store, DiskStore) for store in self._stores.values())
        ram_arena = allocate_host(arena_bytes if reads_disk else 0)
        device_arena = ram_arena
        if self._gpu:
            self._gpu.pin(ram_arena)
            device_arena = self._gpu.allocate(arena_bytes)
        buffers = zip(_split_arena(ram_arena), _split_arena(device_arena), strict=True)
        return [_Staging(in_ram, Slot(on_device)) for in_ram, on_device in buffers]

    def expect(self, reads: Iterable[tuple[int, KVBlock]]) -> None:
        """Start on a forward step's reads, each of which is a layer and a block."""
        self._undo_started()
        self._waiting = deque(_Read(layer, block) for layer, block in reads)
        self._fetch_ahead(current=None)

    def acquire(self, layer: int, block: KVBlock) -> torch.Tensor:
        """Wait for a block, and return its rows, page after page. They last until `release`."""
        read = _Read(layer, block)
        self._fetch_ahead(read)
        if not self._started or self._started[0].read != read:
            self._undo_started()
            if read in self._waiting:
                self._waiting.remove(read)
            self._waiting.appendleft(read)
            self._fetch_ahead(read)
        fetch = self._started.popleft()
        self._in_use = fetch.staging
        return fetch.rows.result()

    def release(self, layer: int, block: KVBlock) -> None:
        """Give up the block that was acquired last, so that its buffers can take another."""
        self._free_staging_in_use()
        self._fetch_ahead(_Read(layer, block))

    def close(self) -> None:
        """Cancel the fetches that have not begun, and wait for the others."""
        self._workers.shutdown(cancel_futures=True)

    def _free_staging_in_use(self) -> None:
        if self._in_use:
            self._in_use.on_device.last_use = self._gpu.fence() if self._gpu else None
            self._free.append(self._in_use)
            self._in_use = None

    def _fetch_ahead(self, current: _Read | None) -> None:
        """Start the next reads, as far as buffers allow. `current` is where attention has got."""
        while self._free and self._waiting:
            read = self._waiting[0]
            if read.block.is_fresh and not _is_same_turn(read, current):
                return
            staging = self._free.pop()
            store = self._stores[read.layer]
            if isinstance(store, DiskStore):
                self.bytes_read += len(read.block.pages) * PAGE_TOKENS * store.shape.row_bytes
            rows = self._workers.submit(self._fetch, store, read.block, staging)
            self._started.append(_PageFetch(read, staging, rows))
            self._waiting.popleft()

    def _undo_started(self) -> None:
        """Free every buffer, and put the reads that had started back among those that wait."""
        self._free_staging_in_use()
        while self._started:
            fetch = self._started.pop()
            wait([fetch.rows])
            self._free.append(fetch.staging)
            self._waiting.appendleft(fetch.read)

    def _fetch(
        self, store: RowStore | DiskStore, block: KVBlock, staging: _Staging
    ) -> torch.Tensor:
        """Bring a block's rows to the processor that attends to it. This runs on a worker."""
        page_bytes = PAGE_TOKENS * store.shape.row_bytes
        block_bytes = len(block.pages) * page_bytes
        if isinstance(store, DiskStore):
            store.read(block.pages, staging.in_ram)
            if not self._gpu or block.on_cpu:
                return staging.in_ram[:block_bytes]
            sources_by_offset = {0: staging.in_ram[:block_bytes]}
        else:
            sources_by_offset = {
                run.start * page_bytes: store.view_pages(run.first, run.length)
                for run in consecutive_runs(block.pages)
            }

        assert self._gpu
        slot = staging.on_device
        copies = [
            self._gpu.copy(slot.buffer[offset : offset + len(source)], source, slot.last_use)
            for offset, source in sources_by_offset.items()
        ]
        for copy in copies:
            copy.synchronize()
        return slot.buffer[:block_bytes]


def _split_arena(arena: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return arena.view(STAGING_SLOTS, len(arena) // STAGING_SLOTS).unbind()


def _is_same_turn(read: _Read, current: _Read | None) -> bool:
    """Return whether attention has reached this read's layer and chunk."""
    if current is None:
        return False
    return current.layer == read.layer and current.block.chunk is read.block.chunk
