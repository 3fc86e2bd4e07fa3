"""The tokens of one forward call."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch

from outsize.memory.pages import History, Window
from outsize.planner.kv import PAGE_SHIFT, PAGE_TOKENS


@dataclass(frozen=True)
class Span:
    """Neighbouring tokens of one sequence."""

    history: History
    token_ids: list[int]
    start: int
    known_tokens: int
    """The sequence's length so far, with the rest of its prompt. Some kinds of RoPE depend on it."""
    num_logits: int
    """For how many of the last tokens."""

    @property
    def positions(self) -> range:
        return range(self.start, self.start + len(self.token_ids))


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

    def token_ids(self) -> list[int]:
        return [token for span in self.spans for token in span.token_ids]

    def positions(self) -> list[int]:
        return [position for span in self.spans for position in span.positions]

    def logit_rows(self) -> list[int]:
        stops = self.starts[1:]
        return [
            row for span, stop in zip(self.spans, stops, strict=True) for row in range(stop - span.num_logits, stop)
        ]

    def slots(self, window: Window) -> list[int]:
        """Where each token's keys and values go."""
        return [
            span.history.pages[window][position >> PAGE_SHIFT] * PAGE_TOKENS + position % PAGE_TOKENS
            for span in self.spans
            for position in span.positions
        ]


def page_table(rows: Sequence[list[int]]) -> torch.Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [0] * (width - len(row)) for row in rows], dtype=torch.int32)
