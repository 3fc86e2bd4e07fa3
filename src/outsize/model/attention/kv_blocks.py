"""Cuts the keys that a chunk attends to into parts, and says what each token sees of each part.

One part is the chunk's own keys. The others are blocks of the keys that were cached before it.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from outsize.backend.kernels.base import AttentionMetadata
from outsize.memory.kv_cache.kv_prefetcher import KeyRange, KVBlock
from outsize.memory.kv_cache.page_pool import SequenceCache, Window, first_visible_page
from outsize.model.attention.interface import ONE_PAGE_SHIFT
from outsize.model.chunk import Chunk, page_table
from outsize.planner.kv import PAGE_SHIFT, PAGE_TOKENS, pages_for


class BlockView(NamedTuple):
    """The tokens of a chunk that attend to one block, and what they see of it."""

    tokens: slice
    metadata: AttentionMetadata
    distances: torch.Tensor
    """[tokens]: how far each is past its last key in the block, which ALiBi has to allow for."""
    sees_nothing: torch.Tensor | None
    """[tokens]: whose window begins after the block. It is None if nobody's does."""


def cut_into_blocks(
    chunk: Chunk,
    window: Window,
    step_starts: Mapping[SequenceCache, int],
    *,
    max_pages: int,
    cpu_decodes: bool,
) -> list[KVBlock]:
    """Return the blocks that cover the keys which a chunk's sequences cached before it.

    Args:
        chunk: Whose tokens attend.
        window: Of the layers that the blocks are for.
        step_starts: Each sequence's length when this forward step began.
        max_pages: The most pages in one block.
        cpu_decodes: Whether the CPU attends for spans of a single token.
    """
    blocks: list[KVBlock] = []
    free_pages = 0  # in the last block
    for span_index, span in enumerate(chunk.spans):
        num_keys = span.seq_cache.num_slots(window, span.start)
        on_cpu = cpu_decodes and len(span.token_ids) == 1
        step_start = step_starts[span.seq_cache]
        follows_earlier_chunk = span.start > step_start
        # A sequence with fewer keys than tokens has been evicted from, which writes anywhere.
        first_changed_key = 0 if num_keys < span.start else step_start

        page = first_visible_page(window, span.start)
        while page * PAGE_TOKENS < num_keys:
            if not free_pages or not _can_extend(blocks[-1], span_index, on_cpu):
                blocks.append(KVBlock(chunk, on_cpu, key_ranges=[]))
                free_pages = max_pages
            stop_page = min(page + free_pages, pages_for(num_keys))
            keys = range(page * PAGE_TOKENS, min(num_keys, stop_page * PAGE_TOKENS))
            pages = span.seq_cache.pages[window][page:stop_page]
            blocks[-1].key_ranges.append(KeyRange(span_index, keys, pages))
            if follows_earlier_chunk and keys.stop > first_changed_key:
                blocks[-1].is_fresh = True
            free_pages -= stop_page - page
            page = stop_page
    return blocks


def _can_extend(block: KVBlock, span_index: int, on_cpu: bool) -> bool:
    """Return whether a span can join a block, which one processor takes for adjacent tokens."""
    return block.on_cpu == on_cpu and block.key_ranges[-1].span_index == span_index - 1


def own_keys_metadata(chunk: Chunk, all_keys: AttentionMetadata) -> AttentionMetadata:
    """Narrow `all_keys`, which is over the sequences' pages, to the chunk's own keys."""
    if chunk.has_branches:
        return _tree_metadata(chunk, all_keys)
    # Keys are counted along the chunk, so a token's last key is its own row.
    span_starts = all_keys.span_starts
    rows = torch.arange(len(all_keys.last_keys), dtype=torch.int32)
    window_starts = rows - all_keys.last_keys + all_keys.first_keys
    own_span_starts = span_starts[:-1].repeat_interleave(span_starts.diff())
    return AttentionMetadata(
        first_keys=torch.maximum(window_starts, own_span_starts),
        last_keys=rows,
        span_starts=span_starts,
        pages=span_starts.new_zeros((len(chunk.spans), 1)),
        page_shift=ONE_PAGE_SHIFT,
    )


def _tree_metadata(chunk: Chunk, all_keys: AttentionMetadata) -> AttentionMetadata:
    """Make each branch token a sequence of its own, whose pages are the single keys on its path."""
    sequence_starts = []
    key_rows = []
    span_positions = []  # for each token, the position at which its span begins
    for span, start in zip(chunk.spans, chunk.starts, strict=False):
        num_cached = len(span.positions)
        sequence_starts.append(start)
        key_rows.append(list(range(start, start + num_cached)))
        for index, path in enumerate(span.branch_paths, start=num_cached):
            sequence_starts.append(start + index)
            key_rows.append([start + ancestor for ancestor in path])
        span_positions += [span.start] * len(span.token_ids)
    offsets = torch.tensor(span_positions, dtype=torch.int32)
    return AttentionMetadata(
        first_keys=(all_keys.first_keys - offsets).clamp(min=0),
        last_keys=all_keys.last_keys - offsets,
        span_starts=torch.tensor([*sequence_starts, chunk.num_tokens], dtype=torch.int32),
        pages=page_table(key_rows),
        page_shift=0,
    )


def view_block(
    chunk: Chunk, block: KVBlock, pages: list[int], all_keys: AttentionMetadata
) -> BlockView:
    """Narrow `all_keys` to one block. `pages` says where the block's pages have been put."""
    first_span = block.key_ranges[0].span_index
    stop_span = block.key_ranges[-1].span_index + 1
    tokens = slice(chunk.starts[first_span], chunk.starts[stop_span])
    span_starts = all_keys.span_starts[first_span : stop_span + 1]

    pages_by_span = []
    bounds_by_span = []
    first_page = 0
    for key_range in block.key_ranges:
        pages_by_span.append(pages[first_page : first_page + len(key_range.pages)])
        first_page += len(key_range.pages)
        bounds_by_span.append((key_range.keys.start, len(key_range.keys) - 1))

    # From here on, each token's keys are counted from the start of its span's range.
    bounds = torch.tensor(bounds_by_span, dtype=torch.int32)
    range_starts, last_keys = bounds.repeat_interleave(span_starts.diff(), 0).T.contiguous()
    first_keys = all_keys.first_keys[tokens] - range_starts
    sees_nothing = first_keys > last_keys
    metadata = AttentionMetadata(
        # The kernels need a key for every token, so one that sees nothing is given the last.
        first_keys=first_keys.clamp(min=0).minimum(last_keys),
        last_keys=last_keys,
        span_starts=span_starts - span_starts[0],
        pages=page_table(pages_by_span),
        page_shift=PAGE_SHIFT,
    )
    return BlockView(
        tokens=tokens,
        metadata=metadata,
        distances=all_keys.last_keys[tokens] - range_starts - last_keys,
        sees_nothing=sees_nothing if sees_nothing.any() else None,
    )
