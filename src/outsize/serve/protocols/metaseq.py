"""metaseq's completions, as ParlAI's BlenderBot 3 agent uses them.

That client retries an error for ever, so whatever can be trimmed or clamped is, and not refused.
"""

import time
import uuid
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from outsize.inference.factual_nucleus import FactualNucleus
from outsize.inference.sampling_params import ExtraSamplingParams, Penalties, SamplingParams
from outsize.inference.tokenizer.detokenizer import Detokenizer
from outsize.inference.tokenizer.tokenizer import PromptTooLong
from outsize.serve.choice import Choice, ChoiceParams, TokenizedPrompt
from outsize.serve.limits import MAX_LOGPROBS, PROMPT_TOKEN_BYTES
from outsize.serve.parsed_request import Json, ParsedRequest
from outsize.serve.protocols.fields import (
    Count,
    RequestFields,
    blame_field,
    read_prompts,
    read_stops,
    require_few_choices,
    validate,
)
from outsize.serve.served_model import ServedModel

_MAX_SAMPLES = 16
_SENTENCE_ENDS = (".", "?", "!")

# metaseq rounds each of these settings to one decimal place.
_Tenths = Annotated[float, Field(ge=-1e4, le=1e4), AfterValidator(lambda value: round(value, 1))]


class _MetaseqFields(RequestFields, strict=False):
    """The body of a request."""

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


class _PromptEncoder:
    """Tokenizes as metaseq does: a prompt gets one start token, and a long one loses its start."""

    def __init__(self, served: ServedModel) -> None:
        self._tokenizer = served.tokenizer
        self._context_tokens = served.limits.context_tokens
        special_ids = self._tokenizer.special_ids()
        with blame_field("prompt"):
            first_id = self._tokenizer.encode("a", raw=True, max_num_tokens=8)[0]
        self._tokenizer_adds_start = first_id in special_ids.values()
        if self._tokenizer_adds_start:
            self.start_id = first_id
        else:
            self.start_id = special_ids.get("bos_token_id") or min(served.eos_ids, default=0)

    def encode(self, prompt: str | list[int], max_tokens: int | None) -> TokenizedPrompt:
        """Return the start token and as much of the prompt's end as leaves room for the answer."""
        token_ids = self._last_tokens(prompt) if isinstance(prompt, str) else prompt
        room_tokens = self._context_tokens - 1  # after the start token
        if max_tokens is None or max_tokens >= room_tokens:
            max_tokens = max(1, room_tokens - len(token_ids))
        num_dropped = max(0, len(token_ids) + max_tokens - room_tokens)
        max_new_tokens = max(0, max_tokens - 1)  # metaseq spends the last on the end of text.
        return TokenizedPrompt([self.start_id, *token_ids[num_dropped:]], max_new_tokens)

    def first_tokens(self, texts: Iterable[str]) -> frozenset[int]:
        """Return the first token of each text."""
        first_ids: set[int] = set()
        for text in texts:
            first_ids.update(self._last_tokens(text)[:1])
        return frozenset(first_ids)

    def _last_tokens(self, text: str) -> list[int]:
        """Return as many of a text's last tokens as the context holds, with no start token."""
        if not text:
            return []
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        max_num_tokens = self._context_tokens
        with blame_field("prompt"):
            try:
                token_ids = self._tokenizer.encode(text, raw=True, max_num_tokens=max_num_tokens)
            except PromptTooLong:
                all_tokens = self._tokenizer.encode_stream([text])
                return list(deque(all_tokens, maxlen=max_num_tokens - 1))
        return token_ids[1:] if self._tokenizer_adds_start else token_ids


class MetaseqCompletion(ParsedRequest):
    """A request that samples `best_of` answers to each prompt, and returns the `n` likeliest."""

    def __init__(self, body: Json, served: ServedModel) -> None:
        fields = validate(_MetaseqFields, body)
        prompts = read_prompts(fields.prompt, served.vocabulary_size)
        self._served = served
        self._num_returned = min(max(1, fields.n), _MAX_SAMPLES)
        self._num_samples = min(max(self._num_returned, fields.best_of), _MAX_SAMPLES)
        require_few_choices(len(prompts), self._num_samples, "best_of")
        self._encoder = _PromptEncoder(served)
        # The temperature is applied by the factual nucleus, so the plain sampler's is neutral.
        sampling = SamplingParams(temperature=1)
        self._params = ChoiceParams(sampling, self._read_extras(fields, len(prompts)))
        self._prompts: list[TokenizedPrompt] = []
        for prompt in prompts:
            tokenized = self._encoder.encode(prompt, fields.max_tokens)
            self._prompts.append(tokenized)
            self.request_bytes += len(tokenized.token_ids) * PROMPT_TOKEN_BYTES
            self.response_bytes += self._num_samples * self._params.max_bytes(tokenized)
            self.require_fits(served.limits)  # before the next prompt takes more

    def _read_extras(self, fields: _MetaseqFields, num_prompts: int) -> ExtraSamplingParams:
        nucleus = FactualNucleus(
            temperature=fields.temperature,
            top_p=fields.top_p,
            decay=fields.lambda_decay,
            min_top_p=fields.omega_bound,
            sentence_end_ids=self._encoder.first_tokens(_SENTENCE_ENDS),
        )
        penalty_end = fields.alpha_src_penalty_end_idx
        has_penalty_end = penalty_end > 0 and num_prompts == 1
        return ExtraSamplingParams(
            top_logprobs=min(fields.logprobs, MAX_LOGPROBS),
            scores_prompt=fields.echo,
            min_new_tokens=fields.min_tokens,
            banned_ids=self._banned_ids(),
            stop_ids=self._encoder.first_tokens(read_stops(fields.stop)),
            penalties=Penalties(fields.alpha_presence, fields.alpha_frequency),
            prompt_penalties=Penalties(fields.alpha_presence_src, fields.alpha_frequency_src),
            num_penalized_prompt_tokens=penalty_end if has_penalty_end else None,
            nucleus=nucleus,
        )

    def _banned_ids(self) -> frozenset[int]:
        """Return the padding token, unless there is none or it also ends a text."""
        pad_id = self._served.tokenizer.special_ids().get("pad_token_id")
        if pad_id is None or pad_id in self._served.eos_ids:
            return frozenset()
        return frozenset([pad_id])

    def make_choices(self) -> list[Choice]:
        """Return `best_of` choices for each prompt."""
        served = self._served
        choices = []
        for prompt in self._prompts:
            for _ in range(self._num_samples):
                detokenizer = Detokenizer(served.tokenizer.decode, ())
                choices.append(Choice(prompt, self._params, served.eos_ids, detokenizer))
        return choices

    def response(self, choices: Sequence[Choice]) -> Json:
        """Return the `n` best choices for each prompt, with the likeliest first."""
        best_choices = []
        for start in range(0, len(choices), self._num_samples):
            samples = choices[start : start + self._num_samples]
            ranked = sorted(samples, key=_total_logprob, reverse=True)
            best_choices += ranked[: self._num_returned]
        return {
            "id": str(uuid.uuid4()),
            "object": "text_completion",
            "created": int(time.time()),
            "model": self._served.name,
            "choices": [self._format_choice(choice) for choice in best_choices],
        }

    def _format_choice(self, choice: Choice) -> Json:
        served = self._served
        extras = self._params.extras
        answer_ids = choice.new_token_ids
        ends_with_eos = bool(answer_ids) and answer_ids[-1] in served.eos_ids
        scores = choice.scores[:-1] if ends_with_eos else choice.scores
        token_ids = [score.token for score in scores]

        # With `echo` the start token is listed too, though nothing comes before it to predict it.
        unscored_ids = [self._encoder.start_id] if extras.scores_prompt else []
        nulls = [None] * len(unscored_ids)
        top_logprobs = None
        if extras.top_logprobs:
            top_logprobs = nulls + [served.logprobs_by_text(score.best) for score in scores]
        return {
            "text": served.tokenizer.decode(token_ids),
            "logprobs": {
                "tokens": [served.token_text(token) for token in unscored_ids + token_ids],
                "token_logprobs": nulls + [score.logprob for score in scores],
                "text_offset": served.text_offsets(token_ids)[:-1],
                "top_logprobs": top_logprobs,
                "finish_reason": "length",
            },
        }


def _total_logprob(choice: Choice) -> float:
    return sum(score.logprob for score in choice.scores)
