"""H2O (arXiv 2306.14048): each head keeps its latest keys, and the earlier ones that have received most attention.

The sequences of a chunk are dealt with together, and no shape depends on a score, so the host never waits for a GPU.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch

from outsize.backend.kernels.portable import workspace_bytes
from outsize.memory.kv_cache.kv_cache import KVCache
from outsize.memory.kv_cache.kv_layout import KVShape
from outsize.memory.kv_cache.page_stores import DiskStore, PlainStore, RowStore
from outsize.model.chunk import Chunk, Span, page_table
from outsize.planner.kv import PAGE_SHIFT, PAGE_TOKENS

BYTES_PER_KEY = 48  # of temporaries, for each head


class _Member(NamedTuple):
    span: Span
    first_token: int  # in the chunk
    before: int  # slots in use
    after: int


class Eviction:
    """Where a chunk's keys may go, in any layer of this shape."""

    def __init__(self, chunk: Chunk, shape: KVShape, device: torch.device) -> None:
        members = [
            _Member(
                span,
                start,
                *(span.seq_cache.num_slots(None, at) for at in (span.start, span.positions.stop)),
            )
            for span, start in zip(chunk.spans, chunk.starts, strict=False)
        ]
        roomy = [member for member in members if member.after == member.span.positions.stop]
        full = [member for member in members if member.after < member.span.positions.stop]
        self._steps: list[_Admission | _Contest] = [_Admission(roomy, device)] if roomy else []
        self._steps += [
            _Contest(group, shape.heads, device) for group in _groups(full, shape, device)
        ]

    def keep_heavy_hitters(
        self, cache: KVCache, layer: int, rows: torch.Tensor, new_scores: torch.Tensor
    ) -> None:
        """Puts those of the chunk's keys that stay into free slots, or the slots of those that go.

        Keys hold their positions already, through RoPE or the embeddings, so their order in the slots does not matter.
        """
        store = cache.stores[layer]
        assert not isinstance(store, PlainStore)
        for step in self._steps:
            step.run(store, *cache.tallies[layer], rows, new_scores)


def _groups(
    members: list[_Member], shape: KVShape, device: torch.device
) -> Iterator[list[_Member]]:
    """Spans of about one length, few enough for the kernels' workspace, which is idle meanwhile."""

    def size_class(member: _Member) -> int:
        return (len(member.span.token_ids) - 1).bit_length()

    for power, same in groupby(sorted(members, key=size_class), size_class):
        alike = list(same)
        keys_bytes = max(member.after for member in alike) * BYTES_PER_KEY
        span_bytes = shape.heads * (keys_bytes + (shape.cell_bytes + 2 * BYTES_PER_KEY << power))
        count = max(1, workspace_bytes(on_gpu=device.type != "cpu") // 2 // span_bytes)
        yield from (alike[start : start + count] for start in range(0, len(alike), count))


class _Admission:
    """Spans whose sequences have room for all their keys."""

    def __init__(self, members: list[_Member], device: torch.device) -> None:
        self._slot_list = Chunk(tuple(member.span for member in members)).slots(None)
        tokens = [
            member.first_token + at
            for member in members
            for at in range(len(member.span.token_ids))
        ]
        positions = [position for member in members for position in member.span.positions]
        numbers = torch.tensor([self._slot_list, tokens, positions]).to(device, non_blocking=True)
        self._slots, self._tokens, self._positions = numbers[0], numbers[1], numbers[2].int()

    def run(
        self,
        store: RowStore | DiskStore,
        scores: torch.Tensor,
        positions: torch.Tensor,
        rows: torch.Tensor,
        new_scores: torch.Tensor,
    ) -> None:
        store.write(self._slot_list, rows[self._tokens])
        scores[:, self._slots], positions[:, self._slots] = (
            new_scores[:, self._tokens],
            self._positions,
        )


class _Contest:
    """Spans that have more keys than slots, padded to one number of slots and one of tokens.

    Of a span's slots and tokens together, as many lose as there are tokens. Free slots and padded tokens always lose,
    and recent keys and padded slots never do.
    """

    def __init__(self, members: list[_Member], num_heads: int, device: torch.device) -> None:
        facts = []
        for span, first_token, before, after in members:
            kept = span.seq_cache.kept_tokens
            assert kept
            oldest_recent = span.positions.stop - (kept - kept // 2)
            facts.append(
                (first_token, len(span.token_ids), span.start, before, after, oldest_recent)
            )
        self._num_tokens, self._num_slots = (
            max(fact[column] for fact in facts) for column in (1, 4)
        )
        first_tokens, sizes, starts, befores, afters, self._oldest_recent = (
            torch.tensor(facts).to(device, non_blocking=True).T[..., None]
        )  # each [spans, 1]
        self._pages = page_table([member.span.seq_cache.pages[None] for member in members]).to(
            device, non_blocking=True
        )
        self._befores, self._afters = befores, afters
        self._heads = torch.arange(num_heads, device=device)[:, None, None]
        self._offsets = torch.arange(self._num_tokens, device=device)
        self._is_padding = self._offsets >= sizes
        offsets = self._offsets.minimum(sizes - 1)
        self._tokens, self._positions = first_tokens + offsets, (starts + offsets).int()

    def run(
        self,
        store: RowStore | DiskStore,
        scores: torch.Tensor,
        positions: torch.Tensor,
        rows: torch.Tensor,
        new_scores: torch.Tensor,
    ) -> None:
        heads, numbers = self._heads, torch.arange(self._num_slots, device=scores.device)
        own = numbers.minimum(
            self._afters - 1
        )  # a padded slot repeats the last, so that it is never another's
        slots = self._pages.gather(1, own >> PAGE_SHIFT) * PAGE_TOKENS + own % PAGE_TOKENS
        merits = scores[:, slots].masked_fill_(
            positions[:, slots] >= self._oldest_recent, torch.inf
        )
        if self._num_tokens == 1:  # no slot is free, and the new key is recent, so it stays
            holes, tokens, new_positions = (
                merits.argmin(-1, keepdim=True),
                self._tokens,
                self._positions,
            )
        else:
            merits.masked_fill_(numbers >= self._befores, -torch.inf).masked_fill_(
                numbers >= self._afters, torch.inf
            )
            holes, winners = self._pair(merits, new_scores[:, self._tokens])
            tokens, new_positions = (
                part.expand_as(winners).gather(2, winners)
                for part in (self._tokens, self._positions)
            )
        targets = slots.expand_as(merits).gather(2, holes)
        store.write_cells(targets, heads, store.shape.cells(rows)[tokens, heads])
        scores[heads, targets], positions[heads, targets] = new_scores[heads, tokens], new_positions

    def _pair(
        self, merits: torch.Tensor, new_merits: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The slots that lose, and the tokens that take them. Where there are fewer, the last pair is repeated."""
        new_merits.masked_fill_(self._positions >= self._oldest_recent, torch.inf)
        merits = torch.cat([merits, new_merits.masked_fill_(self._is_padding, -torch.inf)], 2)
        losers = merits.topk(self._num_tokens, largest=False, sorted=False).indices.sort().values
        has_lost = torch.zeros_like(merits, dtype=torch.uint8).scatter_(2, losers, 1)[
            ..., self._num_slots :
        ]
        pairs = self._offsets.minimum((losers < self._num_slots).sum(2, keepdim=True) - 1).clamp_(
            min=0
        )
        holes = losers.gather(2, pairs).clamp_(
            max=self._num_slots - 1
        )  # scores that are NaN could leave no pair
        return holes, has_lost.argsort(stable=True).gather(2, pairs)
