"""What OpenAI's two kinds of completion share."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from outsize.errors import FieldError
from outsize.inference.sampling_params import ExtraSamplingParams, Penalties
from outsize.serve.choice import Choice, ChoiceParams
from outsize.serve.limits import MAX_BIASES, MAX_N
from outsize.serve.parsed_request import Json, ParsedRequest, ServedModel
from outsize.serve.protocols.fields import Count, Penalty, RequestFields, Share, read_stops

_SEED_STRIDE = 0x9E3779B1  # torch's generator takes only a seed's low 32 bits
# Fields of OpenAI's API and its imitators that would change the answer, unless they are empty or have this value.
_UNSUPPORTED: dict[str, Any] = {
    "function_call": "none",
    "modalities": ["text"],
    "verbosity": "medium",
    "typical_p": 1,
    "tfs_z": 1,
    "length_penalty": 1,
    "repeat_penalty": 1,
    "add_generation_prompt": True,
    "skip_special_tokens": True,
} | dict.fromkeys(
    (
        "suffix",
        "functions",
        "audio",
        "web_search_options",
        "use_beam_search",
        "min_tokens",
        "stop_token_ids",
        "bad_words",
        "allowed_token_ids",
        "guided_json",
        "guided_regex",
        "guided_choice",
        "guided_grammar",
        "structured_outputs",
        "grammar",
        "json_schema",
        "mirostat",
        "top_a",
        "no_repeat_ngram_size",
        "dry_multiplier",
        "xtc_probability",
        "truncate_prompt_tokens",
        "include_stop_str_in_output",
        "continue_final_message",
        "chat_template",
        "prompt_logprobs",
        "prompt_embeds",
        "documents",
    )
)


class StreamOptions(RequestFields):
    include_usage: bool | None = None


class CommonFields(RequestFields):
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    best_of: Count | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Any = None
    seed: int | None = None
    stop: Any = None
    ignore_eos: bool = False


def refuse_unsupported(given: Json, *also: str) -> None:
    for name, harmless in (_UNSUPPORTED | dict.fromkeys(also)).items():
        if (given.get(name) or harmless) != harmless or (
            harmless is True and given.get(name) is False
        ):
            raise FieldError(name, "outsize does not support it, and it would change the answer.")


def read_wishes(fields: CommonFields, served: ServedModel) -> ChoiceParams:
    if fields.best_of not in (None, fields.n):
        raise FieldError("best_of", "outsize supports it only when it equals n.")
    settings = fields.model_dump(
        include={"temperature", "top_p", "min_p", "repetition_penalty", "seed", "ignore_eos"}
    )
    settings |= {
        "top_k": fields.top_k and max(0, fields.top_k),
        "stop": read_stops(fields.stop) or None,
    }
    neutral = {
        "top_p": 1,
        "top_k": 0,
        "min_p": 0,
    }  # clients send these unasked, and they must not turn sampling on
    if served.sampling.temperature == 0 and fields.temperature is None:
        settings |= {name: None for name, value in neutral.items() if settings[name] == value}
    extras = ExtraSamplingParams(
        penalties=Penalties(fields.presence_penalty, fields.frequency_penalty),
        biases=_read_biases(fields.logit_bias or {}, served.vocabulary_size),
    )
    return ChoiceParams(served.sampling.overridden(settings), extras)


def _read_biases(given: Any, vocabulary_size: int) -> dict[int, float]:
    if not isinstance(given, dict) or len(given) > MAX_BIASES:
        raise FieldError(
            "logit_bias", f"it must be an object with at most {MAX_BIASES:,} token ids."
        )
    for key, bias in given.items():
        if not (key.isascii() and key.isdecimal() and len(key) < 10 and int(key) < vocabulary_size):
            raise FieldError("logit_bias", f"token ids must be from 0 to {vocabulary_size - 1}.")
        if type(bias) not in (int, float) or not -100 <= bias <= 100:
            raise FieldError("logit_bias", "each bias must be a number from -100 to 100.")
    return {int(key): float(bias) for key, bias in given.items()}


def new_tokens_for(
    prompt_tokens: int, asked: int | None, usual: int | None, field: str, served: ServedModel
) -> int:
    context_tokens = served.limits.context_tokens
    if asked is not None and prompt_tokens + asked > context_tokens:
        sizes = f"{asked:,} after a prompt of {prompt_tokens:,} tokens is more than the context of {context_tokens:,}"
        raise FieldError(
            field, f"{sizes}. Lower it, or raise the server's --context if the model allows."
        )
    return min(usual or context_tokens, context_tokens - prompt_tokens) if asked is None else asked


def reseeded(choice_params: ChoiceParams, number: int) -> ChoiceParams:
    """So that a request's choices differ, and each repeats."""
    seed = choice_params.sampling.seed
    return (
        choice_params
        if seed is None
        else replace(
            choice_params,
            sampling=replace(choice_params.sampling, seed=seed + number * _SEED_STRIDE),
        )
    )


class Completion(ParsedRequest):
    """A subclass words each choice, and this the envelope."""

    id_prefix: str
    object_names: tuple[str, str]  # whole, and streamed

    def __init__(self, fields: CommonFields, served: ServedModel) -> None:
        self._served, self._n, self.is_streamed = served, fields.n, fields.stream
        self._streams_usage = bool(fields.stream_options.include_usage)
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": served.name,
        }
        self._head["object"] = self.object_names[self.is_streamed]
        self._finished: set[int] = set()

    @abstractmethod
    def whole_choice(self, index: int, choice: Choice) -> Json: ...

    @abstractmethod
    def news_of(self, index: int, choice: Choice, has_ended: bool) -> Iterator[Json]:
        """The last, once it `has_ended`, has its finish reason."""

    def whole(self, choices: Sequence[Choice]) -> Json:
        worded = [
            {"index": index} | self.whole_choice(index, choice)
            for index, choice in enumerate(choices)
        ]
        return self._head | {"choices": worded, "usage": self._usage(choices)}

    def news(self, choices: Sequence[Choice]) -> Iterator[Json]:
        if len(self._finished) == len(choices):
            return
        for index, choice in enumerate(choices):
            if index not in self._finished:
                self._finished |= {index} if (has_ended := choice.has_ended) else set()
                for item in self.news_of(index, choice, has_ended):
                    yield self._head | {
                        "choices": [
                            {"index": index, "logprobs": None, "finish_reason": None} | item
                        ]
                    }
        if len(self._finished) == len(choices) and self._streams_usage:
            yield self._head | {"choices": [], "usage": self._usage(choices)}

    def _usage(self, choices: Sequence[Choice]) -> Json:
        firsts = choices[:: self._n]
        given, new = (
            sum(c.prompt_tokens for c in firsts),
            sum(len(c.new_token_ids) for c in choices),
        )
        details = {
            "prompt_tokens_details": {
                "cached_tokens": sum(choice.reused_tokens for choice in firsts)
            }
        }
        return {
            "prompt_tokens": given,
            "completion_tokens": new,
            "total_tokens": given + new,
        } | details
