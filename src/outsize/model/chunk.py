"""The tokens of one call of the model's forward: a chunk, made of spans of different sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch

from outsize.backend.kernels.recurrent import NO_SLOT, Segment, StateSegments
from outsize.memory.kv_cache.page_pool import SequenceCache, Window
from outsize.planner.kv import PAGE_SHIFT, PAGE_TOKENS


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one sequence, which may be followed by draft tokens that branch off."""

    seq_cache: SequenceCache
    token_ids: list[int]
    start: int
    """The position of the first token in its sequence."""
    known_tokens: int
    """The sequence's length so far, with the rest of its prompt. Some kinds of RoPE need it."""
    num_logits: int
    """How many of the last tokens need logits."""
    branches: tuple[int, ...] = ()
    """For each of the last tokens that branch off, its parent's index. These are not cached."""
    state_source: int = NO_SLOT
    """The slot of the recurrent states that the sequence has before the span."""
    state_targets: tuple[tuple[int, int], ...] = ()
    """Rising lengths of the sequence, up to the span's end, and the slot for its states at each."""

    @property
    def positions(self) -> range:
        """The positions of the tokens that are cached."""
        return range(self.start, self.start + len(self.token_ids) - len(self.branches))

    @cached_property
    def branch_paths(self) -> list[list[int]]:
        """For each branch token, the indices of the tokens that lead to it, and then its own."""
        num_cached = len(self.positions)
        paths: list[list[int]] = []
        for index, parent in enumerate(self.branches, start=num_cached):
            ancestors = range(parent + 1) if parent < num_cached else paths[parent - num_cached]
            paths.append([*ancestors, index])
        return paths


class Piece(NamedTuple):
    """Some consecutive rows of one span, and the slots of the states before and after them."""

    seq_cache: SequenceCache
    rows: slice
    positions: range
    state_source: int
    state_target: int


@dataclass(frozen=True, eq=False)
class Chunk:
    """Spans laid end to end, with at most one of each sequence. A token's index is its row."""

    spans: tuple[Span, ...]

    @cached_property
    def starts(self) -> list[int]:
        """The row at which each span begins, and then the number of rows."""
        return list(accumulate((len(span.token_ids) for span in self.spans), initial=0))

    @property
    def num_tokens(self) -> int:
        """The number of tokens in all spans."""
        return self.starts[-1]

    @cached_property
    def has_branches(self) -> bool:
        """Whether any span has draft tokens that branch off."""
        return any(span.branches for span in self.spans)

    @cached_property
    def cached_rows(self) -> list[int]:
        """The rows of the tokens that are cached."""
        rows: list[int] = []
        for span, start in zip(self.spans, self.starts, strict=False):
            rows += range(start, start + len(span.positions))
        return rows

    @cached_property
    def state_segments(self) -> StateSegments:
        """The runs of rows that take recurrent states from one slot to another."""
        segments = [
            Segment(piece.rows.start, piece.rows.stop, piece.state_source, piece.state_target)
            for piece in self.pieces(max_tokens=self.num_tokens)
        ]
        return StateSegments(segments)

    def pieces(self, max_tokens: int) -> list[Piece]:
        """Cut the spans wherever their states are kept, and into at most `max_tokens` each."""
        pieces = []
        for span, first_row in zip(self.spans, self.starts, strict=False):
            position = span.start
            source = span.state_source
            for length, target in span.state_targets or [(span.positions.stop, 0)]:
                for start in range(position, length, max_tokens):
                    positions = range(start, min(length, start + max_tokens))
                    row = first_row + start - span.start
                    rows = slice(row, row + len(positions))
                    pieces.append(Piece(span.seq_cache, rows, positions, source, target))
                    source = target
                position = length
        return pieces

    def token_ids(self) -> list[int]:
        """Return the token of each row."""
        return [token for span in self.spans for token in span.token_ids]

    def positions(self) -> list[int]:
        """Return each row's position in its sequence. A branch token follows its parent."""
        positions: list[int] = []
        for span in self.spans:
            positions += span.positions
            positions += [span.start + len(path) - 1 for path in span.branch_paths]
        return positions

    def logit_rows(self) -> list[int]:
        """Return the rows that need logits."""
        rows: list[int] = []
        for span, stop in zip(self.spans, self.starts[1:], strict=True):
            rows += range(stop - span.num_logits, stop)
        return rows

    def slots(self, window: Window) -> list[int]:
        """Return the slot of each cached token, in the KV pool of this window."""
        slots = []
        for span in self.spans:
            for position in span.positions:
                page = span.seq_cache.pages[window][position >> PAGE_SHIFT]
                slots.append(page * PAGE_TOKENS + position % PAGE_TOKENS)
        return slots


def page_table(rows: Sequence[list[int]]) -> torch.Tensor:
    """Return lists of pages as one int32 tensor of [lists, pages], padded with zeros."""
    width = max(map(len, rows))
    return torch.tensor([row + [0] * (width - len(row)) for row in rows], dtype=torch.int32)
