"""Attention over the KV cache's pages.

A plain layer beside the processor takes one kernel call. For any other, a chunk attends to its own keys, and then to
its sequences' earlier ones a block at a time, and the parts are merged by their log-sum-exp. So earlier keys can be
fetched ahead, without waiting for the new ones to be written. A chunk with branches always takes that way.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

import torch

from outsize.backend.kernels.base import AttentionMetadata, Kernels, ScoreParams
from outsize.backend.kernels.gpu import TritonKernels
from outsize.backend.kernels.portable import add_key_weights
from outsize.memory.kv_cache.kv_cache import KVCache
from outsize.memory.kv_cache.kv_layout import KVShape
from outsize.memory.kv_cache.kv_prefetcher import KeyRange, KVBlock
from outsize.memory.kv_cache.page_pool import SequenceCache, Window
from outsize.memory.kv_cache.page_stores import PlainStore
from outsize.model.attention.eviction import Eviction
from outsize.model.attention.interface import ONE_PAGE_SHIFT, MaskRule, PagedKVRef
from outsize.model.chunk import Chunk, page_table
from outsize.planner.kv import PAGE_SHIFT, PAGE_TOKENS, pages_for


class _Cutting(NamedTuple):
    """Layers that agree in this have the same blocks."""

    window: Window
    in_place: bool


class _Sight(NamedTuple):
    """A block's tokens and what they see of it."""

    tokens: slice
    metadata: AttentionMetadata
    gaps: torch.Tensor
    """How far each is past its piece's last key."""
    unseen: torch.Tensor | None
    """Which see none of it, if any."""


@dataclass
class _Shared:
    """What the next layer can use again, if it has the same chunk and mask."""

    whole: AttentionMetadata
    own: AttentionMetadata
    sights: dict[KVBlock, _Sight] = field(default_factory=dict)
    evictions: dict[KVShape, Eviction] = field(default_factory=dict)


class PagedAttention:
    """`cpu_kernels` serve the blocks that the plan leaves in RAM when there is a GPU."""

    def __init__(self, cache: KVCache, kernels: Kernels, cpu_kernels: Kernels | None) -> None:
        self._cache, self._kernels, self._cpu_kernels = cache, kernels, cpu_kernels
        self._tally = (
            kernels.add_key_weights if isinstance(kernels, TritonKernels) else add_key_weights
        )
        self._cuttings = {
            self._cutting(n)
            for n, store in cache.stores.items()
            if not isinstance(store, PlainStore)
        }
        self._all_cuttings = set(map(self._cutting, cache.stores))
        self._blocks: dict[tuple[Chunk, _Cutting], list[KVBlock]] = {}
        self._latest: _Shared | None = None
        self._slots: dict[tuple[Chunk, Window, torch.device], torch.Tensor] = {}

    def _cutting(self, layer: int) -> _Cutting:
        return _Cutting(self._cache.shapes[layer].window, self._cache.is_read_in_place(layer))

    def begin_pass(self, chunks: Sequence[Chunk]) -> None:
        self._latest = None
        self._blocks.clear()
        self._slots.clear()
        firsts: dict[SequenceCache, int] = {}
        for chunk in chunks:
            firsts = {span.seq_cache: span.start for span in chunk.spans} | firsts
            for cutting in self._all_cuttings if chunk.has_branches else self._cuttings:
                self._blocks[chunk, cutting] = list(self._cut(chunk, cutting, firsts))
        fetched = [cutting for cutting in self._cuttings if not cutting.in_place]
        self._cache.expect(
            {
                c.window: [block for chunk in chunks for block in self._blocks[chunk, c]]
                for c in fetched
            }
        )

    def _cut(
        self, chunk: Chunk, cutting: _Cutting, firsts: dict[SequenceCache, int]
    ) -> Iterator[KVBlock]:
        """`firsts` has where each sequence stood when the pass began."""
        block, room, window = None, 0, cutting.window
        max_pages = sys.maxsize if cutting.in_place else self._cache.layout.block_pages
        for index, span in enumerate(chunk.spans):
            count, on_cpu = span.seq_cache.num_slots(window, span.start), len(span.token_ids) == 1
            on_cpu &= self._cpu_kernels is not None and not cutting.in_place
            page = max(0, span.start - window + 1) >> PAGE_SHIFT if window else 0
            while page * PAGE_TOKENS < count:
                if (
                    not block
                    or not room
                    or block.on_cpu != on_cpu
                    or block.pieces[-1].span != index - 1
                ):
                    yield from [block] if block else []
                    block, room = KVBlock(chunk, on_cpu, []), max_pages
                stop = min(page + room, pages_for(count))
                keys = range(page * PAGE_TOKENS, min(count, stop * PAGE_TOKENS))
                block.pieces.append(KeyRange(index, keys, span.seq_cache.pages[window][page:stop]))
                changed_from = (
                    0 if count < span.start else firsts[span.seq_cache]
                )  # eviction writes anywhere
                block.is_fresh |= span.start > firsts[span.seq_cache] and keys.stop > changed_from
                page, room = stop, room - (stop - page)
        yield from [block] if block else []

    def append(
        self, chunk: Chunk, layer: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[PagedKVRef, PagedKVRef]:
        """Stores [heads, tokens, dim] keys and values. With eviction, that waits until they have their scores."""
        store, shape = self._cache.stores[layer], self._cache.shapes[layer]
        if isinstance(store, PlainStore):
            if (slots := self._slots.get(key := (chunk, shape.window, keys.device))) is None:
                slots = self._slots[key] = torch.tensor(chunk.slots(shape.window)).to(
                    keys.device, non_blocking=True
                )
            values = values.to(keys.dtype)
            for pool, own in ((store.keys, keys), (store.values, values)):
                pool.index_copy_(1, slots, own[:, chunk.cached_rows] if chunk.has_branches else own)
            keys, values = (keys, values) if chunk.has_branches else (store.keys, store.values)
            return PagedKVRef(keys, layer), PagedKVRef(values, layer)
        rows = shape.encode(keys, values)
        if layer not in self._cache.tallies:
            store.write(
                chunk.slots(shape.window), rows[chunk.cached_rows] if chunk.has_branches else rows
            )
        keys, values = shape.decode(
            rows
        )  # so that a key counts the same in its own chunk as in later ones
        return PagedKVRef(keys, layer, rows), PagedKVRef(values, layer)

    def attend(
        self,
        chunk: Chunk,
        queries: torch.Tensor,
        keys: PagedKVRef,
        values: PagedKVRef,
        mask: MaskRule,
        score_params: ScoreParams,
        log_sums: torch.Tensor | None,
    ) -> torch.Tensor:
        layer, window = keys.layer, self._cache.shapes[keys.layer].window
        whole = mask.paged(chunk, window)
        if keys.rows is None and not chunk.has_branches:
            return self._kernels.attend(
                queries, keys.pool, values.pool, whole, score_params, log_sums
            )
        if not self._latest or self._latest.whole is not whole:
            self._latest = _Shared(
                whole, _tree_keys(chunk, whole) if chunk.has_branches else _own_keys(whole)
            )
        sums = queries.new_empty((chunk.num_tokens, len(queries)), dtype=torch.float32)
        out = self._kernels.attend(
            queries, keys.pool, values.pool, self._latest.own, score_params, sums
        )
        blocks = self._blocks[chunk, self._cutting(layer)]
        total = out.float() if blocks else out
        for block in blocks:
            self._add_block(chunk, layer, block, queries, self._latest, score_params, total, sums)
        if layer in self._cache.tallies:
            self._evict(chunk, queries, keys, self._latest, score_params, sums)
        if log_sums is not None:
            log_sums.copy_(sums)
        return out.copy_(total)

    def _sight(
        self, chunk: Chunk, layer: int, block: KVBlock, pages: list[int], shared: _Shared
    ) -> _Sight:
        if not self._cache.is_read_in_place(layer):  # such blocks are too many to remember
            return _block_keys(chunk, block, pages, shared.whole)
        if block not in shared.sights:
            shared.sights[block] = _block_keys(chunk, block, pages, shared.whole)
        return shared.sights[block]

    def _add_block(
        self,
        chunk: Chunk,
        layer: int,
        block: KVBlock,
        queries: torch.Tensor,
        shared: _Shared,
        score_params: ScoreParams,
        total: torch.Tensor,
        total_sums: torch.Tensor,
    ) -> None:
        kernels, device, slopes = self._kernels, queries.device, score_params.slopes
        if block.on_cpu and self._cpu_kernels and self._cache.is_far(layer):
            kernels, device = self._cpu_kernels, torch.device("cpu")
            score_params = replace(score_params, slopes=None if slopes is None else slopes.cpu())
        with self._cache.reading(layer, block) as (keys, values, pages):
            tokens, metadata, gaps, unseen = self._sight(chunk, layer, block, pages, shared)
            part = queries[:, tokens].to(device)
            sums = part.new_empty((part.shape[1], len(part)), dtype=torch.float32)
            out = kernels.attend(part, keys, values, metadata, score_params, sums).to(total)
        sums, earlier_sums = sums.to(total.device), total_sums[tokens]
        if slopes is not None:
            sums -= gaps.to(sums)[:, None] * slopes
        if unseen is not None:
            sums.masked_fill_(unseen.to(sums.device)[:, None], -torch.inf)
        total[tokens].lerp_(out, torch.sigmoid(sums - earlier_sums)[..., None])
        torch.logaddexp(earlier_sums, sums, out=earlier_sums)

    def _evict(
        self,
        chunk: Chunk,
        queries: torch.Tensor,
        keys: PagedKVRef,
        shared: _Shared,
        score_params: ScoreParams,
        log_sums: torch.Tensor,
    ) -> None:
        """Goes over the keys again, now that each softmax's sum is known, to tally the attention that they received."""
        cache, layer, scores = self._cache, keys.layer, self._cache.tallies[keys.layer][0]
        new_scores = scores.new_zeros(keys.pool.shape[:2])
        self._tally(
            queries, keys.pool, shared.own, score_params, log_sums, new_scores, shared.own.pages
        )
        for block in self._blocks[chunk, self._cutting(layer)]:
            with cache.reading(layer, block) as (old_keys, _, pages):
                tokens, metadata, _, _ = self._sight(chunk, layer, block, pages, shared)
                in_place = cache.is_read_in_place(layer)
                tiers = (
                    metadata.pages
                    if in_place
                    else page_table([piece.pages for piece in block.pieces])
                )
                self._tally(
                    queries[:, tokens],
                    old_keys,
                    metadata,
                    score_params,
                    log_sums[tokens],
                    scores,
                    tiers,
                )
        if (shape := cache.shapes[layer]) not in shared.evictions:
            shared.evictions[shape] = Eviction(chunk, shape, scores.device)
        assert keys.rows is not None
        shared.evictions[shape].keep_heavy_hitters(cache, layer, keys.rows, new_scores)


def _own_keys(whole: AttentionMetadata) -> AttentionMetadata:
    """Over the chunk's own keys, counted along the chunk."""
    starts = whole.span_starts
    last = torch.arange(len(whole.last_keys), dtype=torch.int32)
    first = torch.maximum(
        last - whole.last_keys + whole.first_keys, starts[:-1].repeat_interleave(starts.diff())
    )
    return AttentionMetadata(
        first, last, starts, starts.new_zeros((len(starts) - 1, 1)), ONE_PAGE_SHIFT
    )


def _tree_keys(chunk: Chunk, whole: AttentionMetadata) -> AttentionMetadata:
    """Over the chunk's own keys. Each branch is a sequence of its own, whose pages are the single keys on its path."""
    starts, pages, origins = [], [], []
    for span, start in zip(chunk.spans, chunk.starts, strict=False):
        starts += [start, *range(start + len(span.positions), start + len(span.token_ids))]
        pages += [
            [start + number for number in path]
            for path in (range(len(span.positions)), *span.paths)
        ]
        origins += [span.start] * len(span.token_ids)
    origin, bounds = (
        torch.tensor(values, dtype=torch.int32) for values in (origins, [*starts, chunk.num_tokens])
    )
    return AttentionMetadata(
        (whole.first_keys - origin).clamp(min=0),
        whole.last_keys - origin,
        bounds,
        page_table(pages),
        0,
    )


def _block_keys(chunk: Chunk, block: KVBlock, pages: list[int], whole: AttentionMetadata) -> _Sight:
    pieces = block.pieces
    starts = whole.span_starts[pieces[0].span : pieces[-1].span + 2]
    tokens = slice(chunk.starts[pieces[0].span], chunk.starts[pieces[-1].span + 1])
    bounds = torch.tensor(
        [(piece.keys.start, len(piece.keys) - 1) for piece in pieces], dtype=torch.int32
    )
    offsets, last = bounds.repeat_interleave(starts.diff(), 0).T.contiguous()
    first = whole.first_keys[tokens] - offsets
    places = accumulate((len(piece.pages) for piece in pieces), initial=0)
    table = page_table(
        [pages[at : at + len(piece.pages)] for piece, at in zip(pieces, places, strict=False)]
    )
    metadata = AttentionMetadata(
        first.clamp(min=0).minimum(last), last, starts - starts[0], table, PAGE_SHIFT
    )
    unseen = first > last
    return _Sight(
        tokens, metadata, whole.last_keys[tokens] - offsets - last, unseen if unseen.any() else None
    )
