"""Reads the fields that OpenAI's chat completions and text completions have in common."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field

from outsize.errors import FieldError
from outsize.inference.sampling_params import ExtraSamplingParams, Penalties
from outsize.serve.choice import ChoiceParams
from outsize.serve.limits import MAX_BIASES, MAX_N
from outsize.serve.parsed_request import Json
from outsize.serve.protocols.fields import Count, Penalty, Probability, RequestFields, read_stops
from outsize.serve.served_model import ServedModel

_MAX_BIAS = 100
_MAX_TOKEN_ID_DIGITS = 9
_NEUTRAL_FILTERS = {"top_p": 1, "top_k": 0, "min_p": 0}

# Fields of OpenAI's API and its imitators that would change the answer, and that outsize lacks.
# Each is accepted if it is empty, or has the harmless value that is given here.
_UNSUPPORTED_FIELDS: dict[str, Any] = {
    "function_call": "none",
    "modalities": ["text"],
    "verbosity": "medium",
    "typical_p": 1,
    "tfs_z": 1,
    "length_penalty": 1,
    "repeat_penalty": 1,
    "add_generation_prompt": True,
    "skip_special_tokens": True,
    "suffix": None,
    "functions": None,
    "audio": None,
    "web_search_options": None,
    "use_beam_search": None,
    "min_tokens": None,
    "stop_token_ids": None,
    "bad_words": None,
    "allowed_token_ids": None,
    "guided_json": None,
    "guided_regex": None,
    "guided_choice": None,
    "guided_grammar": None,
    "structured_outputs": None,
    "grammar": None,
    "json_schema": None,
    "mirostat": None,
    "top_a": None,
    "no_repeat_ngram_size": None,
    "dry_multiplier": None,
    "xtc_probability": None,
    "truncate_prompt_tokens": None,
    "include_stop_str_in_output": None,
    "continue_final_message": None,
    "chat_template": None,
    "prompt_logprobs": None,
    "prompt_embeds": None,
    "documents": None,
}


class StreamOptions(RequestFields):
    """The `stream_options` field."""

    include_usage: bool | None = None


class CommonFields(RequestFields):
    """The fields of both routes. None leaves a sampling setting at the model's default."""

    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    best_of: Count | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Any = None
    seed: int | None = None
    stop: Any = None
    ignore_eos: bool = False


def refuse_unsupported(body: Json, also: Iterable[str]) -> None:
    """Refuse a field that would be silently ignored. `also` names those that one route lacks."""
    for name, harmless_value in (_UNSUPPORTED_FIELDS | dict.fromkeys(also)).items():
        if not _is_harmless(body.get(name), harmless_value):
            raise FieldError(name, "outsize does not support it, and it would change the answer.")


def _is_harmless(value: Any, harmless_value: Any) -> bool:
    if harmless_value is True and value is False:  # Here false is a request, and not just empty.
        return False
    return not value or bool(value == harmless_value)


def read_choice_params(fields: CommonFields, served: ServedModel) -> ChoiceParams:
    """Return the request's sampling settings, on top of the model's defaults."""
    if fields.best_of not in (None, fields.n):
        raise FieldError("best_of", "outsize supports it only when it equals n.")
    settings: dict[str, Any] = {
        "temperature": fields.temperature,
        "top_p": fields.top_p,
        "top_k": 0 if fields.top_k == -1 else fields.top_k,  # Both mean no limit.
        "min_p": fields.min_p,
        "repetition_penalty": fields.repetition_penalty,
        "seed": fields.seed,
        "stop": read_stops(fields.stop) or None,
        "ignore_eos": fields.ignore_eos,
    }
    if served.default_sampling.temperature == 0 and fields.temperature is None:
        # Clients send neutral filters unasked, and those must not turn sampling on.
        for name, neutral_value in _NEUTRAL_FILTERS.items():
            if settings[name] == neutral_value:
                settings[name] = None
    extras = ExtraSamplingParams(
        penalties=Penalties(fields.presence_penalty, fields.frequency_penalty),
        biases=_read_biases(fields.logit_bias or {}, served.vocabulary_size),
    )
    return ChoiceParams(served.default_sampling.overridden(settings), extras)


def _read_biases(logit_bias: Any, vocabulary_size: int) -> dict[int, float]:
    if not isinstance(logit_bias, dict) or len(logit_bias) > MAX_BIASES:
        raise FieldError(
            "logit_bias", f"it must be an object with at most {MAX_BIASES:,} token ids."
        )
    biases = {}
    for key, bias in logit_bias.items():
        is_number = key.isascii() and key.isdecimal() and len(key) <= _MAX_TOKEN_ID_DIGITS
        if not is_number or int(key) >= vocabulary_size:
            raise FieldError("logit_bias", f"token ids must be from 0 to {vocabulary_size - 1}.")
        if type(bias) not in (int, float) or not -_MAX_BIAS <= bias <= _MAX_BIAS:
            raise FieldError(
                "logit_bias", f"each bias must be a number from {-_MAX_BIAS} to {_MAX_BIAS}."
            )
        biases[int(key)] = float(bias)
    return biases
