"""The requests that a plan has to hold."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from outsize.planner.inputs import MemoryUsage
from outsize.utils.integers import ceil_div
from outsize.utils.units import KiB

_SEQUENCE_BYTES = 16 * KiB
_HELD_TOKEN_BYTES = 176  # for its id, its piece of text and its delta, as Python objects


@dataclass(frozen=True)
class Workload:
    """The number and the lengths of a job's sequences, in tokens."""

    context_tokens: int
    """The longest prompt with its answer."""
    longest_prompt: int
    typical_prompt: int
    typical_answer: int = 1
    rows: int = 1
    scores: bool = False
    """Whether every token of a prompt may need its logits."""
    is_open: bool = False
    """Whether more prompts will be tokenized once the model is loaded."""
    held_bytes: int = 0
    """RAM that the caller will take for rows and results."""
    row_bytes: int = 0
    """RAM that the caller will take for each running row, such as for its grammar."""
    is_served: bool = False
    """Whether requests come at any time, with at most `rows` at once."""
    draft: MemoryUsage | None = None
    """What rank 0 keeps for a draft model. Planning fills it in."""

    @classmethod
    def any_prompt(cls, context_tokens: int, *, scores: bool = False, held_bytes: int = 0) -> Self:
        """Return the workload of one sequence of any length up to `context_tokens`."""
        longest_prompt = max(1, context_tokens - 1)
        return cls(
            context_tokens,
            longest_prompt,
            longest_prompt,
            scores=scores,
            is_open=True,
            held_bytes=held_bytes,
        )

    @classmethod
    def of(cls, lengths: Iterable[tuple[int, int]]) -> Self:
        """Return the workload of rows that have these numbers of prompt tokens and new tokens."""
        num_rows = context_tokens = longest_prompt = prompt_total = answer_total = 0
        for prompt_tokens, new_tokens in lengths:
            num_rows += 1
            prompt_total += prompt_tokens
            answer_total += new_tokens
            longest_prompt = max(longest_prompt, prompt_tokens)
            context_tokens = max(context_tokens, prompt_tokens + new_tokens)
        return cls(
            context_tokens=context_tokens,
            longest_prompt=longest_prompt,
            typical_prompt=ceil_div(prompt_total, max(1, num_rows)),
            typical_answer=ceil_div(answer_total, max(1, num_rows)),
            rows=num_rows,
            is_open=True,
        )

    def holds(self, other: "Workload") -> bool:
        """Return whether a plan for this workload has room for `other` too."""
        return (
            self.context_tokens >= other.context_tokens
            and self.longest_prompt >= other.longest_prompt
            and self.rows >= other.rows
            and self.held_bytes >= other.held_bytes
            and self.row_bytes >= other.row_bytes
            and (self.scores or not other.scores)
        )

    def result_bytes(self) -> int:
        """Return the RAM that keeping every row's answer takes."""
        return self.rows * sequence_bytes(self.typical_prompt + self.typical_answer)


def sequence_bytes(num_tokens: int) -> int:
    """Return the RAM for the Python objects of one sequence and its text."""
    return _SEQUENCE_BYTES + num_tokens * _HELD_TOKEN_BYTES
