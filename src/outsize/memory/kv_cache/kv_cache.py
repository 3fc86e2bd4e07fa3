"""The KV cache of the packed path: allocates each layer's pages in its home, once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from outsize.backend.device.base import Accelerator
from outsize.backend.device.host import allocate_host
from outsize.checkpoint.scratch_file import ScratchFile
from outsize.memory.kv_cache.kv_layout import KVShape
from outsize.memory.kv_cache.kv_prefetcher import KVBlock, KVPrefetcher
from outsize.memory.kv_cache.page_stores import DiskStore, PlainStore, RowStore
from outsize.planner.kv import PAGE_TOKENS
from outsize.planner.plan import ExecutionLayout, Tier

TALLY_BYTES = 8  # for each head and slot: a float32 score and an int32 position


class KVCache:
    def __init__(
        self,
        shapes: Mapping[int, KVShape],
        layout: ExecutionLayout,
        evicts: bool,
        gpu: Accelerator | None,
        scratch: Path,
    ) -> None:
        self.shapes, self.layout, self._gpu = shapes, layout.kv, gpu
        near, allocate = (Tier.VRAM, gpu.allocate) if gpu else (Tier.RAM, allocate_host)
        tiers = dict(zip(shapes, layout.kv.tiers, strict=True))
        slots = {
            layer: layout.kv.pools[shape.window].num_pages * PAGE_TOKENS
            for layer, shape in shapes.items()
        }
        evicted = [layer for layer, shape in shapes.items() if evicts and shape.window is None]
        plain = {
            layer
            for layer in shapes
            if tiers[layer] is near and not shapes[layer].int8 and layer not in evicted
        }
        sizes = {
            layer: slots[layer] * (s.num_bytes if layer in plain else s.row_bytes)
            for layer, s in shapes.items()
        }
        self.stores: dict[int, PlainStore | RowStore | DiskStore] = {}
        self.file: ScratchFile | None = None
        for tier in set(tiers.values()):
            own = {layer: sizes[layer] for layer in shapes if tiers[layer] is tier}
            if tier is Tier.DISK:
                self._place_on_disk(own, scratch, direct=layout.io == "direct")
                continue
            arena = (allocate if tier is near else allocate_host)(sum(own.values()))
            if gpu and tier is Tier.RAM:
                gpu.pin(arena)
            for layer, data in zip(own, arena.split(list(own.values())), strict=True):
                rows = (
                    None if layer in plain else RowStore(shapes[layer], data.view(slots[layer], -1))
                )
                self.stores[layer] = rows or PlainStore.over(data, shapes[layer])
        self.tallies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """For eviction: the attention that each key has received, and its position, as [heads, slots]."""
        for layer in evicted:
            scores, positions = allocate(TALLY_BYTES * shapes[layer].heads * slots[layer]).view(
                2, -1, 4 * slots[layer]
            )
            self.tallies[layer] = scores.view(torch.float32), positions.view(torch.int32)
        self._far = {
            n: s
            for n, s in sorted(self.stores.items())
            if tiers[n] is not near and not isinstance(s, PlainStore)
        }
        self._stager = KVPrefetcher(self._far, layout.kv.block_pages, gpu) if self._far else None

    def _place_on_disk(self, sizes: Mapping[int, int], scratch: Path, direct: bool) -> None:
        self.file, offset = ScratchFile(scratch, sum(sizes.values()), keep_cached=not direct), 0
        for layer, num_bytes in sizes.items():
            self.stores[layer] = DiskStore(self.shapes[layer], self.file, offset, direct)
            offset += num_bytes

    @property
    def bytes_read(self) -> int:
        return self._stager.bytes_read if self._stager else 0

    def is_far(self, layer: int) -> bool:
        return layer in self._far

    def is_read_in_place(self, layer: int) -> bool:
        """Whether a block of it takes no memory, and so may be of any size."""
        return layer not in self._far and not self.shapes[layer].int8

    def _is_staged(self, layer: int, block: KVBlock) -> bool:
        return layer in self._far and not (block.on_cpu and isinstance(self._far[layer], RowStore))

    def expect(self, blocks: Mapping[int | None, Sequence[KVBlock]]) -> None:
        """Starts to fetch a pass's blocks, which are given for each window."""
        if self._stager:
            reads = (
                (layer, block) for layer in self._far for block in blocks[self.shapes[layer].window]
            )
            self._stager.expect(read for read in reads if self._is_staged(*read))

    @contextmanager
    def reading(
        self, layer: int, block: KVBlock
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, list[int]]]:
        """Keys and values as [heads, slots, dim], and where in them each of the block's pages is."""
        store, shape, pages = self.stores[layer], self.shapes[layer], block.pages
        if self._stager and self._is_staged(layer, block):
            yield *shape.decode(self._stager.take(layer, block)), list(range(len(pages)))
            self._stager.done(layer, block)
            return
        assert not isinstance(store, DiskStore)
        if isinstance(store, PlainStore):
            yield store.keys, store.values, pages
        elif shape.int8:
            yield (
                *shape.decode(store.rows.view(-1, PAGE_TOKENS * shape.row_bytes)[pages]),
                list(range(len(pages))),
            )
        else:
            yield *shape.decode(store.rows), pages

    def close(self) -> None:
        if self._stager:
            self._stager.close()
        if self.file:
            self.file.close()
