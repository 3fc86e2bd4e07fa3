"""The tokens of one forward call."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch

from outsize.memory.kv_cache.page_pool import SequenceCache, Window
from outsize.planner.kv import PAGE_SHIFT, PAGE_TOKENS


@dataclass(frozen=True)
class Span:
    """Neighbouring tokens of one sequence."""

    seq_cache: SequenceCache
    token_ids: list[int]
    start: int
    known_tokens: int
    """The sequence's length so far, with the rest of its prompt. Some kinds of RoPE depend on it."""
    num_logits: int
    """For how many of the last tokens."""
    branches: tuple[int, ...] = ()
    """The last tokens may be guesses that branch off, and are not cached. This has the number of each one's parent."""

    @property
    def positions(self) -> range:
        """Of the tokens that are cached."""
        return range(self.start, self.start + len(self.token_ids) - len(self.branches))

    @cached_property
    def paths(self) -> list[list[int]]:
        """For each branch, the numbers of the span's tokens that lead to it, and its own."""
        paths: list[list[int]] = []
        for number, parent in enumerate(self.branches, count := len(self.positions)):
            paths.append(
                [*(range(parent + 1) if parent < count else paths[parent - count]), number]
            )
        return paths


@dataclass(frozen=True, eq=False)
class Chunk:
    """At most one span of each sequence."""

    spans: tuple[Span, ...]

    @cached_property
    def starts(self) -> list[int]:
        """Where each span begins, and the last one ends."""
        return list(accumulate((len(span.token_ids) for span in self.spans), initial=0))

    @property
    def num_tokens(self) -> int:
        return self.starts[-1]

    @cached_property
    def has_branches(self) -> bool:
        return any(span.branches for span in self.spans)

    @cached_property
    def cached_rows(self) -> list[int]:
        return [
            start + n
            for span, start in zip(self.spans, self.starts, strict=False)
            for n in range(len(span.positions))
        ]

    def token_ids(self) -> list[int]:
        return [token for span in self.spans for token in span.token_ids]

    def positions(self) -> list[int]:
        ends = ([span.start + len(path) - 1 for path in span.paths] for span in self.spans)
        return [
            position
            for span, own in zip(self.spans, ends, strict=True)
            for position in (*span.positions, *own)
        ]

    def logit_rows(self) -> list[int]:
        stops = self.starts[1:]
        return [
            row
            for span, stop in zip(self.spans, stops, strict=True)
            for row in range(stop - span.num_logits, stop)
        ]

    def slots(self, window: Window) -> list[int]:
        """Where each cached token's keys and values go."""
        return [
            span.seq_cache.pages[window][position >> PAGE_SHIFT] * PAGE_TOKENS
            + position % PAGE_TOKENS
            for span in self.spans
            for position in span.positions
        ]


def page_table(rows: Sequence[list[int]]) -> torch.Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [0] * (width - len(row)) for row in rows], dtype=torch.int32)
