"""metaseq's sampling: factual nucleus (arXiv 2206.04624), with penalties for the answer's tokens and the prompt's."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import torch

from outsize.inference.tokenizer.detokenizer import Detokenizer
from outsize.serve.choice import Choice, ChoiceParams, penalise


@dataclass(frozen=True, kw_only=True)
class NucleusParams:
    temperature: float
    top_p: float
    decay: float
    """Of `top_p`, for each token into a sentence, down to `min_top_p`. Off unless positive."""
    min_top_p: float
    min_tokens: int
    banned: frozenset[int]
    stops: frozenset[int]
    sentence_ends: frozenset[int]
    penalties: tuple[float, float]
    """For presence and for frequency."""
    prompt_penalties: tuple[float, float]
    counted_prompt_tokens: int | None

    def share(self, into_sentence: int | None) -> float:
        """Of the probability to sample from, so many tokens after a sentence's end. None is the first token."""
        if self.decay <= 0 or into_sentence is None:
            return self.top_p
        return max(self.min_top_p, self.top_p * min(1.0, self.decay) ** max(0, into_sentence - 1))


class NucleusChoice(Choice):
    def __init__(
        self,
        prompt: list[int],
        new_tokens: int,
        choice_params: ChoiceParams,
        eos_ids: Collection[int],
        text: Detokenizer,
        rules: NucleusParams,
    ) -> None:
        super().__init__(prompt, new_tokens, choice_params, eos_ids, text)
        self._rules, self._prompt_counts = rules, Counter(prompt[: rules.counted_prompt_tokens])
        self._into_sentence: int | None = None

    def logprobs_of(self, logits: torch.Tensor) -> torch.Tensor:
        return (logits.float() / (self._rules.temperature or 1)).log_softmax(-1)

    def choose(self, logits: torch.Tensor) -> int:
        """Its logprobs are as metaseq reports them: after the penalties, and for a sample, normalised again."""
        rules, logprobs = self._rules, self.logprobs_of(logits)
        is_early = len(self.token_ids) - self.prompt_tokens < rules.min_tokens
        logprobs[
            [*rules.banned, *([*self._eos_ids, *rules.stops] if is_early else [])]
        ] = -torch.inf
        penalise(logprobs, self._counts, *rules.penalties)
        penalise(logprobs, self._prompt_counts, *rules.prompt_penalties)
        if rules.temperature == 0 or rules.top_p <= 0:
            token = int(logprobs.argmax())
        else:
            logprobs = logprobs.log_softmax(-1)
            token = self._sampler.choose(_nucleus(logprobs, rules.share(self._into_sentence)), ())
        self._score(logprobs[None], [token])
        self._into_sentence = 0 if token in rules.sentence_ends else (self._into_sentence or 0) + 1
        return token

    def add(self, token: int) -> None:
        super().add(token)
        self.is_finished |= token in self._rules.stops


def _nucleus(logprobs: torch.Tensor, share: float) -> torch.Tensor:
    """Keeps the fewest likeliest tokens whose probabilities reach `share`."""
    ordered, tokens = logprobs.sort(descending=True)
    count = int((ordered.exp().cumsum(0) < share).sum()) + 1
    return logprobs.index_fill(0, tokens[count:], -torch.inf)
