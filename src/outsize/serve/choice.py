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


@dataclass(frozen=True)
class ChoiceParams:
    """The sampler's settings, which all the choices of a request share."""

    sampling: SamplingParams
    extras: ExtraSamplingParams

    def with_extras(self, **changes: Any) -> Self:
        """Return these params with some fields of `extras` changed."""
        return replace(self, extras=replace(self.extras, **changes))

    def max_bytes(self, prompt_tokens: int, new_tokens: int) -> int:
        """Return the most RAM that one choice and its part of the response take."""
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
        prompt_ids: list[int],
        max_new_tokens: int,
        params: ChoiceParams,
        eos_ids: Collection[int],
        detokenizer: Detokenizer,
    ) -> None:
        super().__init__(
            prompt_ids, max_new_tokens, params.sampling, eos_ids, detokenizer, params.extras
        )
        self.has_ended = False
        """Set once its text and scores are complete, unless its request has failed."""
