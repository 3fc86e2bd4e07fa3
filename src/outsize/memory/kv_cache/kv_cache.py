"""The paged KV cache of packed mode, with each layer in the tier that the plan gave it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from outsize.backend.device.base import Accelerator
from outsize.backend.device.host import allocate_host
from outsize.checkpoint.scratch_file import ScratchFile
from outsize.memory.kv_cache.kv_layout import KVShape
from outsize.memory.kv_cache.kv_prefetcher import KVBlock, KVPrefetcher
from outsize.memory.kv_cache.page_pool import Window
from outsize.memory.kv_cache.page_stores import DiskStore, PlainStore, RowStore
from outsize.planner.kv import PAGE_TOKENS
from outsize.planner.plan import ExecutionLayout, Tier

KEY_STATS_BYTES = 8  # for each head and slot: a float32 score and an int32 position


class KeyStats(NamedTuple):
    """What eviction needs to know of each cached key of one layer."""

    scores: torch.Tensor  # [heads, slots]: the attention that it has received
    positions: torch.Tensor  # [heads, slots]: where in its sequence it came from


class KVCache:
    """Allocates every layer's pages once, and serves blocks of them to attention.

    A layer is spilled if it is not beside the processor: in VRAM with a GPU, and otherwise in RAM.
    One that is not spilled, quantized or evicted from has a `PlainStore`. All others hold rows.
    """

    def __init__(
        self,
        shapes: Mapping[int, KVShape],
        layout: ExecutionLayout,
        evicts: bool,
        gpu: Accelerator | None,
        scratch: Path,
    ) -> None:
        self.shapes = shapes
        self.layout = layout.kv
        self._gpu = gpu
        self._nearest_tier = Tier.VRAM if gpu else Tier.RAM
        self._evicted_layers = [
            layer for layer, shape in shapes.items() if evicts and shape.window is None
        ]
        self.stores: dict[int, PlainStore | RowStore | DiskStore] = {}
        self.file: ScratchFile | None = None

        tiers = dict(zip(shapes, layout.kv.tiers, strict=False))  # The rest are of slots.
        for tier in set(tiers.values()):
            layers = [layer for layer in shapes if tiers[layer] is tier]
            if tier is Tier.DISK:
                self._store_on_disk(layers, scratch, direct=layout.io == "direct")
            else:
                self._store_in_memory(layers, tier)
        self.key_stats = {layer: self._allocate_key_stats(layer) for layer in self._evicted_layers}
        """Of the layers that are evicted from, and no others."""

        self._spilled = {
            layer: store
            for layer, store in sorted(self.stores.items())
            if tiers[layer] is not self._nearest_tier and not isinstance(store, PlainStore)
        }
        self._prefetcher: KVPrefetcher | None = None
        if self._spilled:
            self._prefetcher = KVPrefetcher(self._spilled, layout.kv.block_pages, gpu)

    def _num_slots(self, layer: int) -> int:
        return self.layout.pools[self.shapes[layer].window].num_pages * PAGE_TOKENS

    def _is_plain(self, layer: int, tier: Tier) -> bool:
        is_lossy = self.shapes[layer].int8 or layer in self._evicted_layers
        return tier is self._nearest_tier and not is_lossy

    def _layer_bytes(self, layer: int, tier: Tier) -> int:
        shape = self.shapes[layer]
        slot_bytes = shape.num_bytes if self._is_plain(layer, tier) else shape.row_bytes
        return self._num_slots(layer) * slot_bytes

    def _allocate(self, num_bytes: int, tier: Tier) -> torch.Tensor:
        if self._gpu and tier is Tier.VRAM:
            return self._gpu.allocate(num_bytes)
        arena = allocate_host(num_bytes)
        if self._gpu:
            self._gpu.pin(arena)
        return arena

    def _store_in_memory(self, layers: Sequence[int], tier: Tier) -> None:
        sizes = [self._layer_bytes(layer, tier) for layer in layers]
        arena = self._allocate(sum(sizes), tier)
        for layer, data in zip(layers, arena.split(sizes), strict=True):
            shape = self.shapes[layer]
            if self._is_plain(layer, tier):
                self.stores[layer] = PlainStore.from_bytes(data, shape)
            else:
                self.stores[layer] = RowStore(shape, data.view(self._num_slots(layer), -1))

    def _store_on_disk(self, layers: Sequence[int], scratch: Path, direct: bool) -> None:
        sizes = [self._layer_bytes(layer, Tier.DISK) for layer in layers]
        self.file = ScratchFile(scratch, sum(sizes), keep_cached=not direct)
        offset = 0
        for layer, num_bytes in zip(layers, sizes, strict=True):
            self.stores[layer] = DiskStore(self.shapes[layer], self.file, offset, direct)
            offset += num_bytes

    def _allocate_key_stats(self, layer: int) -> KeyStats:
        num_heads = self.shapes[layer].heads
        num_bytes = KEY_STATS_BYTES * num_heads * self._num_slots(layer)
        scores, positions = self._allocate(num_bytes, self._nearest_tier).view(2, num_heads, -1)
        return KeyStats(scores.view(torch.float32), positions.view(torch.int32))

    @property
    def bytes_read(self) -> int:
        """The bytes of keys and values that have been read from disk."""
        return self._prefetcher.bytes_read if self._prefetcher else 0

    def is_spilled(self, layer: int) -> bool:
        """Return whether the layer's pages are kept away from the processor."""
        return layer in self._spilled

    def is_read_in_place(self, layer: int) -> bool:
        """Return whether a block of this layer takes no memory, and so may be of any size."""
        return layer not in self._spilled and not self.shapes[layer].int8

    def _needs_fetch(self, layer: int, block: KVBlock) -> bool:
        if layer not in self._spilled:
            return False
        cpu_reads_ram = block.on_cpu and isinstance(self._spilled[layer], RowStore)
        return not cpu_reads_ram

    def prefetch(self, blocks: Mapping[Window, Sequence[KVBlock]]) -> None:
        """Start to fetch a forward step's blocks, which are given for each window."""
        if self._prefetcher:
            self._prefetcher.expect(
                (layer, block)
                for layer in self._spilled
                for block in blocks[self.shapes[layer].window]
                if self._needs_fetch(layer, block)
            )

    @contextmanager
    def reading(
        self, layer: int, block: KVBlock
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, list[int]]]:
        """Yield keys and values as [heads, slots, dim], and where in them the block's pages are."""
        store = self.stores[layer]
        shape = self.shapes[layer]
        if self._prefetcher and self._needs_fetch(layer, block):
            keys, values = shape.decode(self._prefetcher.acquire(layer, block))
            yield keys, values, list(range(len(block.pages)))
            self._prefetcher.release(layer, block)
            return

        assert not isinstance(store, DiskStore)
        if isinstance(store, PlainStore):
            yield store.keys, store.values, block.pages
        elif shape.int8:  # Decoding copies, so only the block's own pages are decoded.
            all_pages = store.rows.view(-1, PAGE_TOKENS * shape.row_bytes)
            keys, values = shape.decode(all_pages[block.pages])
            yield keys, values, list(range(len(block.pages)))
        else:
            keys, values = shape.decode(store.rows)
            yield keys, values, block.pages

    def close(self) -> None:
        """Stop the threads that fetch, and close the scratch file."""
        if self._prefetcher:
            self._prefetcher.close()
        if self.file:
            self.file.close()
