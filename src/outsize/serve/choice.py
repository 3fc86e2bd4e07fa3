"""One of the answers that an HTTP request asks for."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

from outsize.inference.generation_request import GenerationRequest
from outsize.inference.sampling_params import ExtraSamplingParams, SamplingParams
from outsize.inference.tokenizer.detokenizer import Detokenizer
from outsize.utils.units import KiB

_CHOICE_BYTES = 16 * KiB
_TOKEN_BYTES = 256  # for its id and its text, as objects and then as JSON
_LOGPROB_BYTES = 700
_SEED_STRIDE = 0x9E3779B1  # It changes a seed's low 32 bits, which are all that torch takes.


@dataclass(frozen=True)
class TokenizedPrompt:
    """A prompt, with the most tokens that each answer to it may have."""

    token_ids: list[int]
    max_new_tokens: int


@dataclass(frozen=True)
class ChoiceParams:
    """The sampler's settings, which all the choices of a request share."""

    sampling: SamplingParams
    extras: ExtraSamplingParams

    def with_extras(self, **changes: Any) -> Self:
        """Return these params with some fields of `extras` changed."""
        return replace(self, extras=replace(self.extras, **changes))

    def reseeded(self, choice_number: int) -> Self:
        """Return the params for one choice, so that seeded choices differ and each repeats."""
        if self.sampling.seed is None:
            return self
        seed = self.sampling.seed + choice_number * _SEED_STRIDE
        return replace(self, sampling=replace(self.sampling, seed=seed))

    def max_bytes(self, prompt: TokenizedPrompt) -> int:
        """Return the most RAM that one choice and its part of the response take."""
        prompt_tokens = len(prompt.token_ids)
        new_tokens = prompt.max_new_tokens
        num_bytes = _CHOICE_BYTES + (prompt_tokens + new_tokens) * _TOKEN_BYTES
        top_logprobs = self.extras.top_logprobs
        if top_logprobs is None:
            return num_bytes
        num_scored = new_tokens + prompt_tokens if self.extras.scores_prompt else new_tokens
        return num_bytes + num_scored * (1 + top_logprobs) * _LOGPROB_BYTES


class Choice(GenerationRequest):
    """A generation request that the HTTP thread reads while the engine's thread runs it."""

    def __init__(
        self,
        prompt: TokenizedPrompt,
        params: ChoiceParams,
        eos_ids: Collection[int],
        detokenizer: Detokenizer,
    ) -> None:
        super().__init__(
            prompt_ids=prompt.token_ids,
            max_new_tokens=prompt.max_new_tokens,
            params=params.sampling,
            eos_ids=eos_ids,
            detokenizer=detokenizer,
            extras=params.extras,
        )
        self.has_ended = False
        """Set once its text and scores are complete, unless its request has failed."""
