"""One of a request's answers, with what the APIs add to plain sampling: logprobs, penalties and grammars."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch

from outsize.errors import OutsizeError, first_line
from outsize.inference.chat.grammar import Grammar
from outsize.inference.generation_request import GenerationRequest
from outsize.inference.request import NOT_FINITE, SCORED_ROWS
from outsize.inference.sampling import SamplingParams
from outsize.inference.tokenizer.detokenizer import Detokenizer
from outsize.utils.units import KiB

_CHOICE_BYTES = 16 * KiB
_TOKEN_BYTES = 256  # its number and its text, as objects and then as JSON
_LOGPROB_BYTES = 700
_MIN_LOGPROB = -9999.0  # JSON has no infinity


class TokenLogprobs(NamedTuple):
    token: int
    logprob: float
    best: list[tuple[int, float]]


@dataclass(frozen=True, kw_only=True)
class ChoiceParams:
    """What all the choices of a request share."""

    sampling: SamplingParams
    top_logprobs: int | None = None
    """How many alternatives each `TokenLogprobs` has. With None, there are no scores."""
    scores_prompt: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    biases: Mapping[int, float] = field(default_factory=dict)
    make_grammar: Callable[[], Grammar | None] | None = None

    def max_bytes(self, prompt_tokens: int, new_tokens: int) -> int:
        """That one choice and its part of the response take."""
        scored = 0 if self.top_logprobs is None else new_tokens + self.scores_prompt * prompt_tokens
        logprob_bytes = scored * (1 + (self.top_logprobs or 0)) * _LOGPROB_BYTES
        return _CHOICE_BYTES + (prompt_tokens + new_tokens) * _TOKEN_BYTES + logprob_bytes


class Choice(GenerationRequest):
    """The engine's thread only appends to `pieces` and `scores`, and has finished once `has_ended` is set."""

    def __init__(
        self,
        prompt: list[int],
        new_tokens: int,
        choice_params: ChoiceParams,
        eos_ids: Collection[int],
        text: Detokenizer,
    ) -> None:
        super().__init__(prompt, max(1, new_tokens), choice_params.sampling, eos_ids, text)
        self.choice_params, self._only_scores = choice_params, not new_tokens
        self.first_logit = (
            0
            if choice_params.scores_prompt and choice_params.top_logprobs is not None
            else self.first_logit
        )
        self.scores: list[TokenLogprobs] = []
        """Of any scored prompt's tokens after its first, and then the answer's."""
        self.has_ended = False
        self._counts = Counter[int]()

    @property
    def new_token_ids(self) -> list[int]:
        return self.token_ids[self.prompt_tokens :]

    @property
    def takes_the_best(self) -> bool:
        return (
            super().takes_the_best
            and self.choice_params == ChoiceParams(sampling=self.choice_params.sampling)
            and not self._only_scores
        )

    @cached_property
    def _grammar(self) -> Grammar | None:
        return self.choice_params.make_grammar() if self.choice_params.make_grammar else None

    def take(self, logits: torch.Tensor) -> None:
        known = self.token_ids[self.first_logit + 1 :][: len(logits)]
        try:
            for start in range(0, len(known), SCORED_ROWS):
                targets = known[start : start + SCORED_ROWS]
                self._score(self.logprobs_of(logits[start : start + len(targets)]), targets)
            self.first_logit += len(known)
            if len(known) < len(logits) and self._only_scores:
                self.is_finished = True
            elif len(known) < len(logits):
                self._counts[
                    token := self.choose(logits[-1].to("cpu", torch.float32, copy=True))
                ] += 1
                self.add(token)
        except OutsizeError:
            raise
        except Exception as error:  # it is this request's alone, and the others go on
            raise OutsizeError(f"This answer failed: {first_line(error)}") from error

    def logprobs_of(self, logits: torch.Tensor) -> torch.Tensor:
        """As they are reported: the model's own, before any penalty, filter or temperature."""
        return logits.float().log_softmax(-1)

    def choose(self, logits: torch.Tensor) -> int:
        choice_params = self.choice_params
        logprobs = None if choice_params.top_logprobs is None else self.logprobs_of(logits)
        penalise(
            logits, self._counts, choice_params.presence_penalty, choice_params.frequency_penalty
        )
        if choice_params.biases:
            logits[list(choice_params.biases)] += torch.tensor(list(choice_params.biases.values()))
        if self._grammar:
            self._grammar.mask(logits)
        token = self._sampler.choose(logits, self.token_ids)
        if self._grammar:
            self._grammar.accept(token)
        if logprobs is not None:
            self._score(logprobs[None], [token])
        return token

    def _score(self, logprobs: torch.Tensor, tokens: Sequence[int]) -> None:
        if logprobs.isnan().any():
            raise OutsizeError(NOT_FINITE)
        logprobs = logprobs.clamp_(min=_MIN_LOGPROB)
        own = (
            logprobs.gather(1, torch.tensor(tokens, device=logprobs.device)[:, None])
            .flatten()
            .tolist()
        )
        values, best = logprobs.topk(min(self.choice_params.top_logprobs or 0, logprobs.shape[1]))
        for token, logprob, ids, row in zip(
            tokens, own, best.tolist(), values.tolist(), strict=True
        ):
            self.scores.append(TokenLogprobs(token, logprob, list(zip(ids, row, strict=True))))


def penalise(
    logits: torch.Tensor, counts: Mapping[int, int], presence: float, frequency: float
) -> None:
    if counts and (presence or frequency):
        logits[list(counts)] -= presence + frequency * torch.tensor(
            list(counts.values()), dtype=torch.float32
        )
