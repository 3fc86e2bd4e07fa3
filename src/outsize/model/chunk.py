"""The tokens of one forward call, and what their sequences keep between calls."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch

from outsize.memory.pages import PAGE_SHIFT, PAGE_TOKENS


@dataclass(eq=False)
class History:
    """What the model keeps of a sequence: pages on the packed path, and its own cache on the general one."""

    pages: list[int] = field(default_factory=list)
    cache: Any = None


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


@dataclass(frozen=True)
class Chunk:
    """Only the packed path takes more than one span."""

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

    def slots(self) -> list[int]:
        """Where each token's keys and values go."""
        return [
            span.history.pages[position >> PAGE_SHIFT] * PAGE_TOKENS + position % PAGE_TOKENS
            for span in self.spans
            for position in span.positions
        ]

    def page_table(self) -> torch.Tensor:
        rows = [span.history.pages for span in self.spans]
        width = max(map(len, rows))
        return torch.tensor([row + [0] * (width - len(row)) for row in rows], dtype=torch.int32)
