"""Evicts keys by H2O (arXiv 2306.14048).

Each head keeps its latest keys, and the earlier ones that have received most attention. The
sequences of a chunk are dealt with together, and no tensor's shape depends on a score, so the host
never waits for a GPU.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import torch

from outsize.backend.kernels.portable import workspace_bytes
from outsize.memory.kv_cache.kv_cache import KeyStats, KVCache
from outsize.memory.kv_cache.kv_layout import KVShape
from outsize.memory.kv_cache.page_stores import DiskStore, PlainStore, RowStore
from outsize.model.chunk import Chunk, Span, page_table
from outsize.planner.kv import PAGE_SHIFT, PAGE_TOKENS

BYTES_PER_KEY = 48
"""The temporaries that eviction takes for each key of each head."""


@dataclass(frozen=True)
class _SpanSlots:
    """A span, and how many slots its sequence uses before and after it."""

    span: Span
    first_row: int
    """Of the span, in its chunk."""
    slots_before: int
    slots_after: int

    @property
    def num_tokens(self) -> int:
        return len(self.span.token_ids)

    @property
    def has_room(self) -> bool:
        """Whether every key of the sequence still has a slot after this span."""
        return self.slots_after == self.span.positions.stop

    @property
    def first_recent(self) -> int:
        """The position from which keys are kept for being recent, which half the slots are."""
        kept_tokens = self.span.seq_cache.kept_tokens
        assert kept_tokens
        num_heavy_hitters = kept_tokens // 2
        return self.span.positions.stop - (kept_tokens - num_heavy_hitters)


class Eviction:
    """Works out once where a chunk's keys may go, for every layer of one shape."""

    def __init__(self, chunk: Chunk, shape: KVShape, device: torch.device) -> None:
        spans = [
            _SpanSlots(
                span=span,
                first_row=first_row,
                slots_before=span.seq_cache.num_slots(None, span.start),
                slots_after=span.seq_cache.num_slots(None, span.positions.stop),
            )
            for span, first_row in zip(chunk.spans, chunk.starts, strict=False)
        ]
        with_room = [each for each in spans if each.has_room]
        full = [each for each in spans if not each.has_room]
        self._writers: list[_Appender | _Replacer] = []
        if with_room:
            self._writers.append(_Appender(with_room, device))
        for group in _group_by_length(full, shape, device):
            self._writers.append(_Replacer(group, shape.heads, device))

    def keep_heavy_hitters(
        self, cache: KVCache, layer: int, rows: torch.Tensor, new_scores: torch.Tensor
    ) -> None:
        """Put those of the chunk's keys that stay into free slots, or the slots of those that go.

        Keys hold their positions already, through RoPE or the embeddings, so their order in the
        slots does not matter. `rows` are the chunk's encoded keys and values, and `new_scores`, of
        [heads, tokens], is the attention that they have received.
        """
        store = cache.stores[layer]
        assert not isinstance(store, PlainStore)
        for writer in self._writers:
            writer.write(store, cache.key_stats[layer], rows, new_scores)


def _group_by_length(
    spans: list[_SpanSlots], shape: KVShape, device: torch.device
) -> Iterator[list[_SpanSlots]]:
    """Yield spans of about one length, few enough to fit the kernels' workspace, which is idle."""

    def rounded_length(span: _SpanSlots) -> int:
        return 1 << (span.num_tokens - 1).bit_length()  # up to a power of two

    room_bytes = workspace_bytes(on_gpu=device.type != "cpu") // 2
    for num_tokens, group in groupby(sorted(spans, key=rounded_length), rounded_length):
        alike = list(group)
        old_keys_bytes = max(each.slots_after for each in alike) * BYTES_PER_KEY
        new_keys_bytes = num_tokens * (shape.cell_bytes + 2 * BYTES_PER_KEY)
        span_bytes = shape.heads * (old_keys_bytes + new_keys_bytes)
        group_size = max(1, room_bytes // span_bytes)
        for start in range(0, len(alike), group_size):
            yield alike[start : start + group_size]


class _Appender:
    """Writes the keys of spans whose sequences have room for them all."""

    def __init__(self, spans: list[_SpanSlots], device: torch.device) -> None:
        self._slot_list = Chunk(tuple(each.span for each in spans)).slots(None)
        rows: list[int] = []
        positions: list[int] = []
        for each in spans:
            rows += range(each.first_row, each.first_row + each.num_tokens)
            positions += each.span.positions
        # One copy to the device serves for all three.
        table = torch.tensor([self._slot_list, rows, positions]).to(device, non_blocking=True)
        self._slots = table[0]
        self._rows = table[1]
        self._positions = table[2].int()

    def write(
        self,
        store: RowStore | DiskStore,
        stats: KeyStats,
        rows: torch.Tensor,
        new_scores: torch.Tensor,
    ) -> None:
        """Store the spans' rows, scores and positions in their next free slots."""
        store.write(self._slot_list, rows[self._rows])
        stats.scores[:, self._slots] = new_scores[:, self._rows]
        stats.positions[:, self._slots] = self._positions


class _Replacer:
    """Writes the keys of spans that have more keys than slots, over those with the lowest scores.

    The spans are padded to one number of slots and one of tokens. Of a span's slots and tokens
    together, as many lose as there are tokens. Free slots and padded tokens always lose, and
    recent keys and padded slots never do.
    """

    def __init__(self, spans: list[_SpanSlots], num_heads: int, device: torch.device) -> None:
        self._num_tokens = max(each.num_tokens for each in spans)
        self._num_slots = max(each.slots_after for each in spans)
        table = [
            (
                each.first_row,
                each.num_tokens,
                each.span.start,
                each.slots_before,
                each.slots_after,
                each.first_recent,
            )
            for each in spans
        ]
        # One copy to the device serves for all six columns, each of [spans, 1].
        columns = torch.tensor(table).to(device, non_blocking=True).T[..., None]
        first_rows, lengths, first_positions = columns[:3]
        self._slots_before, self._slots_after, self._first_recent = columns[3:]
        pages = page_table([each.span.seq_cache.pages[None] for each in spans])
        self._pages = pages.to(device, non_blocking=True)
        self._heads = torch.arange(num_heads, device=device)[:, None, None]
        self._token_indices = torch.arange(self._num_tokens, device=device)

        # The rest are [spans, tokens]. A padded token repeats its span's last.
        self._is_padding = self._token_indices >= lengths
        offsets = self._token_indices.minimum(lengths - 1)
        self._rows = first_rows + offsets
        self._positions = (first_positions + offsets).int()

    def write(
        self,
        store: RowStore | DiskStore,
        stats: KeyStats,
        rows: torch.Tensor,
        new_scores: torch.Tensor,
    ) -> None:
        """Store the cells, scores and positions of the new keys that win a slot, for each head."""
        slot_indices = torch.arange(self._num_slots, device=stats.scores.device)
        # A padded slot repeats the last, so that it is never another sequence's.
        own = slot_indices.minimum(self._slots_after - 1)
        slots = self._pages.gather(1, own >> PAGE_SHIFT) * PAGE_TOKENS + own % PAGE_TOKENS
        priorities = stats.scores[:, slots]  # [heads, spans, slots]
        priorities.masked_fill_(stats.positions[:, slots] >= self._first_recent, torch.inf)

        if self._num_tokens == 1:  # No slot is free, and the new key is recent, so it stays.
            losers = priorities.argmin(-1, keepdim=True)
            winner_rows = self._rows
            winner_positions = self._positions
        else:
            priorities.masked_fill_(slot_indices >= self._slots_before, -torch.inf)
            priorities.masked_fill_(slot_indices >= self._slots_after, torch.inf)
            losers, winners = self._pair_up(priorities, new_scores[:, self._rows])
            winner_rows = self._rows.expand_as(winners).gather(2, winners)
            winner_positions = self._positions.expand_as(winners).gather(2, winners)

        heads = self._heads
        targets = slots.expand_as(priorities).gather(2, losers)
        store.write_cells(targets, heads, store.shape.cells(rows)[winner_rows, heads])
        stats.scores[heads, targets] = new_scores[heads, winner_rows]
        stats.positions[heads, targets] = winner_positions

    def _pair_up(
        self, slot_priorities: torch.Tensor, token_priorities: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the indices of the slots that lose, and of the tokens that take them.

        Both are [heads, spans, tokens]. Where there are fewer pairs, the last one is repeated.
        """
        token_priorities.masked_fill_(self._positions >= self._first_recent, torch.inf)
        token_priorities.masked_fill_(self._is_padding, -torch.inf)
        priorities = torch.cat([slot_priorities, token_priorities], 2)
        # Sorting puts the slots that lose before the tokens that do.
        losers = priorities.topk(self._num_tokens, largest=False, sorted=False).indices
        losers = losers.sort().values
        has_lost = torch.zeros_like(priorities, dtype=torch.uint8).scatter_(2, losers, 1)
        tokens_winners_first = has_lost[..., self._num_slots :].argsort(stable=True)

        num_pairs = (losers < self._num_slots).sum(2, keepdim=True)
        pairs = self._token_indices.minimum(num_pairs - 1).clamp_(min=0)
        # Scores that are NaN could leave no pair, and so no slot among the losers.
        lost_slots = losers.gather(2, pairs).clamp_(max=self._num_slots - 1)
        return lost_slots, tokens_winners_first.gather(2, pairs)
