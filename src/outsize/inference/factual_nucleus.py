"""Factual nucleus sampling (arXiv 2206.04624), as metaseq does it.

The nucleus narrows with each token of a sentence, and opens again after the sentence ends.
"""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, kw_only=True)
class FactualNucleus:
    """The settings of factual nucleus sampling."""

    temperature: float
    top_p: float
    decay: float
    """Multiplies `top_p` for each token into a sentence. It is off unless it is positive."""
    min_top_p: float
    sentence_end_ids: frozenset[int]

    @property
    def is_greedy(self) -> bool:
        """Return whether the likeliest token is always taken."""
        return self.temperature == 0 or self.top_p <= 0

    def top_p_at(self, tokens_into_sentence: int | None) -> float:
        """Return the top-p so many tokens after a sentence's end. None is the first token."""
        if self.decay <= 0 or tokens_into_sentence is None:
            return self.top_p
        num_decays = max(0, tokens_into_sentence - 1)
        return max(self.min_top_p, self.top_p * min(1.0, self.decay) ** num_decays)

    def truncate(self, logprobs: torch.Tensor, tokens_into_sentence: int | None) -> torch.Tensor:
        """Keep the fewest likeliest tokens whose probabilities reach the current top-p."""
        ordered, token_ids = logprobs.sort(descending=True)
        is_short_of_top_p = ordered.exp().cumsum(0) < self.top_p_at(tokens_into_sentence)
        num_kept = int(is_short_of_top_p.sum()) + 1
        return logprobs.index_fill(0, token_ids[num_kept:], -torch.inf)
