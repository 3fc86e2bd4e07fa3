"""metaseq's completions, as ParlAI's BlenderBot 3 agent uses them.

That client retries an error for ever, so whatever can be trimmed or clamped is.
"""

import time
import uuid
from collections import deque
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from outsize.inference.factual_nucleus import FactualNucleus
from outsize.inference.sampling_params import ExtraSamplingParams, Penalties, SamplingParams
from outsize.inference.tokenizer.detokenizer import Detokenizer
from outsize.inference.tokenizer.tokenizer import PromptTooLong
from outsize.serve.choice import Choice, ChoiceParams
from outsize.serve.limits import MAX_LOGPROBS
from outsize.serve.parsed_request import (
    PROMPT_TOKEN_BYTES,
    Json,
    ParsedRequest,
    ServedModel,
    blaming,
    require_few_choices,
    require_room,
)
from outsize.serve.protocols.fields import Count, RequestFields, checked, read_prompts, read_stops

_MAX_SAMPLES = 16
_Tenths = Annotated[float, Field(ge=-1e4, le=1e4), AfterValidator(lambda value: round(value, 1))]


class _Fields(RequestFields, strict=False):
    prompt: Any
    max_tokens: Count | None = None
    min_tokens: int = 0
    temperature: Annotated[_Tenths, Field(ge=0)] = 1.0
    top_p: _Tenths = 1.0
    n: Count = 1
    best_of: Count = 1
    stop: Any = None
    echo: bool = False
    logprobs: Count = 0
    lambda_decay: _Tenths = -1.0
    omega_bound: _Tenths = 0.3
    alpha_presence: _Tenths = 0.0
    alpha_frequency: _Tenths = 0.0
    alpha_presence_src: _Tenths = 0.0
    alpha_frequency_src: _Tenths = 0.0
    alpha_src_penalty_end_idx: int = -1


class MetaseqCompletion(ParsedRequest):
    def __init__(self, given: Json, served: ServedModel) -> None:
        self._served, fields = served, checked(_Fields, given)
        prompts = read_prompts(fields.prompt, served.vocabulary_size)
        self._n = min(max(1, fields.n), _MAX_SAMPLES)
        self._samples = min(max(self._n, fields.best_of), _MAX_SAMPLES)
        require_few_choices(len(prompts), self._samples, "best_of")
        special = served.tokenizer.special_ids()
        with blaming("prompt"):
            first = served.tokenizer.encode("a", raw=True, max_num_tokens=8)[0]
        self._adds_lead = first in special.values()
        self._lead = (
            first
            if self._adds_lead
            else special.get("bos_token_id") or min(served.eos_ids, default=0)
        )
        extras = self._read_extras(fields, len(prompts), special.get("pad_token_id"))
        self._choice_params = ChoiceParams(SamplingParams(temperature=1), extras)
        self._prompts: list[tuple[list[int], int]] = []
        self.question_bytes = self.answer_bytes = 0
        for prompt in prompts:
            self._prompts.append(trimmed := self._trimmed(prompt, fields.max_tokens))
            self.question_bytes += len(trimmed[0]) * PROMPT_TOKEN_BYTES
            self.answer_bytes += self._samples * self._choice_params.max_bytes(
                len(trimmed[0]), trimmed[1]
            )
            require_room(self, served.limits)

    def _read_extras(
        self, fields: _Fields, num_prompts: int, pad: int | None
    ) -> ExtraSamplingParams:
        def first_tokens(texts: Sequence[str]) -> frozenset[int]:
            return frozenset(token for text in texts for token in self._last_tokens(text)[:1])

        counted = fields.alpha_src_penalty_end_idx
        nucleus = FactualNucleus(
            temperature=fields.temperature,
            top_p=fields.top_p,
            decay=fields.lambda_decay,
            min_top_p=fields.omega_bound,
            sentence_end_ids=first_tokens(".?!"),
        )
        return ExtraSamplingParams(
            top_logprobs=min(fields.logprobs, MAX_LOGPROBS),
            scores_prompt=fields.echo,
            min_new_tokens=fields.min_tokens,
            banned_ids=frozenset([] if pad is None or pad in self._served.eos_ids else [pad]),
            stop_ids=first_tokens(read_stops(fields.stop)),
            penalties=Penalties(fields.alpha_presence, fields.alpha_frequency),
            prompt_penalties=Penalties(fields.alpha_presence_src, fields.alpha_frequency_src),
            num_penalized_prompt_tokens=counted if counted > 0 and num_prompts == 1 else None,
            nucleus=nucleus,
        )

    def _last_tokens(self, text: str) -> list[int]:
        """As many as the context holds, of a text of any length, without the leading one."""
        tokenizer, max_num_tokens = self._served.tokenizer, self._served.limits.context_tokens
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        with blaming("prompt"):
            try:
                return (
                    tokenizer.encode(text, raw=True, max_num_tokens=max_num_tokens)[
                        self._adds_lead :
                    ]
                    if text
                    else []
                )
            except PromptTooLong:
                return list(deque(tokenizer.encode_stream([text]), max_num_tokens - 1))

    def _trimmed(self, prompt: str | list[int], max_tokens: int | None) -> tuple[list[int], int]:
        """With the leading token, and how many new ones it gets. metaseq spends the last allowed on the end of text."""
        token_ids, room = (
            self._last_tokens(prompt) if isinstance(prompt, str) else prompt,
            self._served.limits.context_tokens - 1,
        )
        if max_tokens is None or max_tokens >= room:
            max_tokens = max(1, room - len(token_ids))
        return [self._lead, *token_ids[max(0, len(token_ids) + max_tokens - room) :]], max(
            0, max_tokens - 1
        )

    def make_choices(self) -> list[Choice]:
        served = self._served
        return [
            Choice(
                ids,
                count,
                self._choice_params,
                served.eos_ids,
                Detokenizer(served.tokenizer.decode, ()),
            )
            for ids, count in self._prompts
            for _ in range(self._samples)
        ]

    def whole(self, choices: Sequence[Choice]) -> Json:
        best = []
        for start in range(0, len(choices), self._samples):
            samples = choices[start : start + self._samples]
            best += sorted(
                samples, key=lambda choice: -sum(score.logprob for score in choice.scores)
            )[: self._n]
        head = {"id": str(uuid.uuid4()), "object": "text_completion", "created": int(time.time())}
        return head | {"model": self._served.name, "choices": list(map(self._worded, best))}

    def _worded(self, choice: Choice) -> Json:
        served, echoes = self._served, self._choice_params.extras.scores_prompt
        has_eos = any(token in served.eos_ids for token in choice.new_token_ids[-1:])
        scores = choice.scores[: len(choice.scores) - has_eos]
        token_ids, nothing = [score.token for score in scores], [None] * echoes
        best = [*nothing, *(served.by_text(score.best) for score in scores)]
        return {
            "text": served.tokenizer.decode(token_ids),
            "logprobs": {
                "tokens": list(map(served.spell, [self._lead] * echoes + token_ids)),
                "token_logprobs": [*nothing, *(score.logprob for score in scores)],
                "text_offset": served.offsets(token_ids),
                "top_logprobs": best if self._choice_params.extras.top_logprobs else None,
                "finish_reason": "length",
            },
        }
