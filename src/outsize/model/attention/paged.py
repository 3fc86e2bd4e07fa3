"""Attention over the pages of the KV cache.

A plain layer beside the processor takes one kernel call. In any other, a chunk attends to its own
keys, and then to its sequences' earlier ones a block at a time, and the parts are merged by their
log-sum-exp. So earlier keys can be fetched ahead, without waiting for the new ones to be written.
A chunk with branches is always done in parts, since its branch tokens are not cached.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from outsize.backend.kernels.base import AttentionMetadata, Kernels, ScoreParams
from outsize.backend.kernels.gpu import TritonKernels
from outsize.backend.kernels.gpu.uploads import Uploads
from outsize.backend.kernels.portable import add_key_weights
from outsize.backend.kernels.portable_pointwise import store_kv
from outsize.memory.kv_cache.kv_cache import KVCache
from outsize.memory.kv_cache.kv_layout import KVShape
from outsize.memory.kv_cache.kv_prefetcher import KVBlock
from outsize.memory.kv_cache.page_pool import SequenceCache, Window
from outsize.memory.kv_cache.page_stores import PlainStore
from outsize.model.attention.eviction import Eviction
from outsize.model.attention.interface import MaskRule
from outsize.model.attention.kv_blocks import (
    BlockView,
    cut_into_blocks,
    own_keys_metadata,
    view_block,
)
from outsize.model.attention.sparse import KeyPart, SelectedKeys, SparseAttention, merge_softmax
from outsize.model.chunk import Chunk, page_table
from outsize.model.ops import PagedKVRef
from outsize.planner.kv import pages_for


class _LayerKind(NamedTuple):
    """Layers that agree in this have their keys cut into the same blocks."""

    window: Window
    is_read_in_place: bool


@dataclass(frozen=True)
class _ChunkState:
    """What has been worked out for one chunk under one mask, which the next layer can use again."""

    chunk: Chunk
    all_keys: AttentionMetadata
    own_keys: AttentionMetadata
    block_views: dict[KVBlock, BlockView] = field(default_factory=dict)
    evictions: dict[KVShape, Eviction] = field(default_factory=dict)


class PagedAttention:
    """Stores keys and values in a `KVCache`, and attends over them.

    `cpu_kernels` serve the blocks that the plan leaves in RAM when there is a GPU.
    """

    def __init__(self, cache: KVCache, kernels: Kernels, cpu_kernels: Kernels | None) -> None:
        self._cache = cache
        self._kernels = kernels
        self._cpu_kernels = cpu_kernels
        self._add_key_weights = (
            kernels.attention.add_key_weights
            if isinstance(kernels, TritonKernels)
            else add_key_weights
        )
        self._store_kv = (
            kernels.pointwise.store_kv if isinstance(kernels, TritonKernels) else store_kv
        )
        self._uploads = kernels.uploads if isinstance(kernels, TritonKernels) else Uploads()
        self._kinds = {
            layer: _LayerKind(shape.window, cache.is_read_in_place(layer))
            for layer, shape in cache.shapes.items()
        }
        self._all_kinds = set(self._kinds.values())
        self._row_kinds = {
            self._kinds[layer]
            for layer, store in cache.stores.items()
            if not isinstance(store, PlainStore)
        }
        # The rest lasts for one forward step.
        self._blocks: dict[tuple[Chunk, _LayerKind], list[KVBlock]] = {}
        self._latest_state: _ChunkState | None = None

    @property
    def cache(self) -> KVCache:
        """The cache that it reads and writes."""
        return self._cache

    def begin_pass(self, chunks: Sequence[Chunk]) -> None:
        """Cut a forward step's earlier keys into blocks, and start to fetch the spilled ones."""
        self._latest_state = None
        self._blocks.clear()
        step_starts: dict[SequenceCache, int] = {}
        for chunk in chunks:
            for span in chunk.spans:
                step_starts.setdefault(span.seq_cache, span.start)
            for kind in self._all_kinds if chunk.has_branches else self._row_kinds:
                in_place = kind.is_read_in_place
                self._blocks[chunk, kind] = cut_into_blocks(
                    chunk,
                    kind.window,
                    step_starts,
                    max_pages=sys.maxsize if in_place else self._cache.layout.block_pages,
                    cpu_decodes=self._cpu_kernels is not None and not in_place,
                )
        blocks_by_window = {
            kind.window: [block for chunk in chunks for block in self._blocks[chunk, kind]]
            for kind in self._row_kinds
            if not kind.is_read_in_place
        }
        self._cache.prefetch(blocks_by_window)

    def store_kv(
        self, chunk: Chunk, layer: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[PagedKVRef, PagedKVRef]:
        """Cache [heads, tokens, dim] keys and values, and return what `attend` takes for them.

        With eviction, writing them is left to `attend`, which finds out which are worth keeping.
        """
        store = self._cache.stores[layer]
        shape = self._cache.shapes[layer]
        if isinstance(store, PlainStore):
            slots = self._uploads.get(chunk, _pack_slots, shape.window, device=keys.device)
            values = values.to(keys.dtype)
            if chunk.has_branches:
                cached = (keys[:, chunk.cached_rows], values[:, chunk.cached_rows])
                self._store_kv(*cached, store.keys, store.values, slots)
                return PagedKVRef(keys, layer), PagedKVRef(values, layer)
            self._store_kv(keys, values, store.keys, store.values, slots)
            return PagedKVRef(store.keys, layer), PagedKVRef(store.values, layer)

        rows = shape.encode(keys, values)
        if layer not in self._cache.key_stats:
            store.write(
                chunk.slots(shape.window), rows[chunk.cached_rows] if chunk.has_branches else rows
            )
        # Decoding makes an int8 key count the same in its own chunk as in later ones.
        keys, values = shape.decode(rows)
        return PagedKVRef(keys, layer, rows), PagedKVRef(values, layer)

    def attend(
        self,
        chunk: Chunk,
        queries: torch.Tensor,  # [heads, tokens, key_dim]
        keys: PagedKVRef,
        values: PagedKVRef,
        mask: MaskRule | SelectedKeys,
        score_params: ScoreParams,
        log_sums: torch.Tensor | None,  # [tokens, heads]: receives each softmax's log-sum-exp
    ) -> torch.Tensor:
        """Return attention's output as [tokens, heads, value_dim]."""
        if isinstance(mask, SelectedKeys):
            attention = SparseAttention(queries, mask, score_params, values.tensor.shape[2])
            for part in self._key_parts(chunk, keys, values):
                is_beside_gpu = part.keys.is_cpu and not queries.is_cpu
                attention.add(part, (self._cpu_kernels if is_beside_gpu else None) or self._kernels)
            if log_sums is not None:
                log_sums.copy_(attention.log_sums)
            return attention.out.to(queries.dtype)

        layer = keys.layer
        all_keys = mask.paged_metadata(chunk, self._cache.shapes[layer].window)
        if keys.rows is None and not chunk.has_branches:
            return self._kernels.attend(
                queries, keys.tensor, values.tensor, all_keys, score_params, log_sums
            )

        state = self._state_for(chunk, all_keys)
        total_log_sums = queries.new_empty((chunk.num_tokens, len(queries)), dtype=torch.float32)
        out = self._kernels.attend(
            queries, keys.tensor, values.tensor, state.own_keys, score_params, total_log_sums
        )
        blocks = self._blocks[chunk, self._kinds[layer]]
        total = out.float() if blocks else out
        for block in blocks:
            self._merge_block(
                state, layer, block, queries, score_params, total=total, log_sums=total_log_sums
            )
        if layer in self._cache.key_stats:
            self._evict(state, queries, keys, score_params, log_sums=total_log_sums)
        if log_sums is not None:
            log_sums.copy_(total_log_sums)
        return out.copy_(total)

    def _key_parts(self, chunk: Chunk, keys: PagedKVRef, values: PagedKVRef) -> Iterator[KeyPart]:
        """Yield all the keys of the chunk's sequences. A part lasts until the next is asked for."""
        layer = keys.layer
        span_rows = list(map(range, chunk.starts, chunk.starts[1:]))
        if keys.rows is None:
            for span, rows in zip(chunk.spans, span_rows, strict=True):
                length = span.positions.stop
                pages = span.seq_cache.pages[None][: pages_for(length)]
                yield KeyPart(keys.tensor, values.tensor, rows, range(length), pages)
            return

        for span, rows in zip(chunk.spans, span_rows, strict=True):
            own = slice(rows.start, rows.stop)
            yield KeyPart(keys.tensor[:, own], values.tensor[:, own], rows, span.positions)
        for block in self._blocks[chunk, self._kinds[layer]]:
            with self._cache.reading(layer, block) as (block_keys, block_values, pages):
                for key_range in block.key_ranges:
                    rows = span_rows[key_range.span_index]
                    yield KeyPart(block_keys, block_values, rows, key_range.keys, pages)
                    pages = pages[len(key_range.pages) :]

    def _state_for(self, chunk: Chunk, all_keys: AttentionMetadata) -> _ChunkState:
        if not self._latest_state or self._latest_state.all_keys is not all_keys:
            self._latest_state = _ChunkState(chunk, all_keys, own_keys_metadata(chunk, all_keys))
        return self._latest_state

    def _view_block(
        self, state: _ChunkState, layer: int, block: KVBlock, pages: list[int]
    ) -> BlockView:
        if not self._cache.is_read_in_place(layer):  # Such blocks are too many to remember.
            return view_block(state.chunk, block, pages, state.all_keys)
        if block not in state.block_views:
            state.block_views[block] = view_block(state.chunk, block, pages, state.all_keys)
        return state.block_views[block]

    def _merge_block(
        self,
        state: _ChunkState,
        layer: int,
        block: KVBlock,
        queries: torch.Tensor,
        score_params: ScoreParams,
        *,
        total: torch.Tensor,
        log_sums: torch.Tensor,
    ) -> None:
        """Attend to one block, and fold the result into the running `total` and its `log_sums`."""
        kernels = self._kernels
        device = queries.device
        slopes = score_params.slopes
        if block.on_cpu and self._cpu_kernels and self._cache.is_spilled(layer):
            kernels = self._cpu_kernels
            device = torch.device("cpu")
            if slopes is not None:
                score_params = replace(score_params, slopes=slopes.cpu())

        with self._cache.reading(layer, block) as (keys, values, pages):
            view = self._view_block(state, layer, block, pages)
            block_queries = queries[:, view.tokens].to(device)
            num_heads, num_tokens, _ = block_queries.shape
            block_log_sums = block_queries.new_empty((num_tokens, num_heads), dtype=torch.float32)
            block_out = kernels.attend(
                block_queries, keys, values, view.metadata, score_params, block_log_sums
            ).to(total)
        block_log_sums = block_log_sums.to(total.device)
        if slopes is not None:  # The kernel measured distances from the block's last key.
            block_log_sums -= view.distances.to(block_log_sums)[:, None] * slopes
        if view.sees_nothing is not None:
            block_log_sums.masked_fill_(view.sees_nothing.to(total.device)[:, None], -torch.inf)

        merge_softmax(total[view.tokens], log_sums[view.tokens], block_out, block_log_sums)

    def _evict(
        self,
        state: _ChunkState,
        queries: torch.Tensor,
        keys: PagedKVRef,
        score_params: ScoreParams,
        log_sums: torch.Tensor,
    ) -> None:
        """Add up the attention that each key has received, and store the chunk's keys that stay.

        It has to go over the keys again, since only now is each softmax's sum known.
        """
        layer = keys.layer
        scores = self._cache.key_stats[layer].scores
        own_keys = state.own_keys
        new_scores = scores.new_zeros(keys.tensor.shape[:2])  # [heads, tokens]
        self._add_key_weights(
            queries, keys.tensor, own_keys, score_params, log_sums, new_scores, own_keys.pages
        )
        for block in self._blocks[state.chunk, self._kinds[layer]]:
            with self._cache.reading(layer, block) as (block_keys, _, pages):
                view = self._view_block(state, layer, block, pages)
                # The scores stay in the pool's own pages, even when the keys have been fetched.
                score_pages = view.metadata.pages
                if not self._cache.is_read_in_place(layer):
                    score_pages = page_table([key_range.pages for key_range in block.key_ranges])
                self._add_key_weights(
                    queries[:, view.tokens],
                    block_keys,
                    view.metadata,
                    score_params,
                    log_sums[view.tokens],
                    scores,
                    score_pages,
                )

        shape = self._cache.shapes[layer]
        if shape not in state.evictions:
            state.evictions[shape] = Eviction(state.chunk, shape, scores.device)
        assert keys.rows is not None
        state.evictions[shape].keep_heavy_hitters(self._cache, layer, keys.rows, new_scores)


def _pack_slots(chunk: Chunk, window: Window) -> torch.Tensor:
    return torch.tensor(chunk.slots(window))
