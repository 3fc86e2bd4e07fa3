"""Reads the parts of a request's JSON that every API shares.

Whatever is wrong with a request raises a `FieldError`, which its client gets as a 400.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from outsize.errors import FieldError, InputError, first_line
from outsize.inference.tokenizer.tokenizer import PromptTooLong
from outsize.serve.http_error import HttpError
from outsize.serve.limits import MAX_CHOICES, MAX_PROMPTS, MAX_STOP_CHARACTERS, MAX_STOPS
from outsize.serve.parsed_request import Json
from outsize.utils.text_files import SURROGATE

Count = Annotated[int, Field(ge=0, lt=1 << 31)]
PositiveCount = Annotated[int, Field(ge=1, lt=1 << 31)]
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class RequestFields(BaseModel):
    """The base of each API's schema.

    Leave a list that could be long as `Any`, since pydantic would describe every bad item in it.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="ignore")


_Fields = TypeVar("_Fields", bound=RequestFields)


def parse_json_object(body: bytes) -> Json:
    """Return the object in a request's body, without any fields that are null."""
    try:
        document = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise FieldError("body", f"it is not valid JSON ({first_line(error)}).") from None
    if not isinstance(document, dict):
        raise FieldError("body", "it must be a JSON object.")
    return {name: value for name, value in document.items() if value is not None}


def validate(schema: type[_Fields], body: Json) -> _Fields:
    """Check a body against a schema, and name the first field that is wrong."""
    try:
        return schema.model_validate(body)
    except ValidationError as error:
        first_problem = error.errors(include_input=False)[0]
        path = ".".join(str(name) for name in first_problem["loc"])
        raise FieldError(path or "body", f"{first_problem['msg']}.") from None


@contextmanager
def blame_field(field: str, api_names: Mapping[str, str] | None = None) -> Iterator[None]:
    """Report an `InputError` from the block as the fault of `field`, unless it names its own.

    `api_names` has this API's name for each field that outsize itself knows by another.
    """
    try:
        yield
    except FieldError as error:
        api_name = (api_names or {}).get(error.field, error.field)
        raise FieldError(api_name, error.problem) from None
    except PromptTooLong as error:
        raise HttpError(400, f"{field}: {error}", field, is_too_long=True) from None
    except InputError as error:
        raise FieldError(field, str(error)) from None


def read_prompts(prompt: Any, vocabulary_size: int) -> Sequence[str | list[int]]:
    """Return the prompts in a `prompt` field, which is text, token ids, or a list of either."""
    prompts = [prompt] if _is_single_prompt(prompt) else prompt
    if not isinstance(prompts, list) or not prompts:
        raise FieldError("prompt", "it must be text, token ids, or a list of either.")
    if len(prompts) > MAX_PROMPTS:
        raise FieldError(
            "prompt", f"it lists {len(prompts):,} prompts, and the limit is {MAX_PROMPTS}."
        )
    for each in prompts:
        if not isinstance(each, str):
            _require_token_ids(each, vocabulary_size)
    return prompts


def _is_single_prompt(prompt: Any) -> bool:
    if isinstance(prompt, list) and prompt:
        return not isinstance(prompt[0], str | list)
    return isinstance(prompt, str)


def _require_token_ids(prompt: Any, vocabulary_size: int) -> None:
    if not isinstance(prompt, list) or not all(type(token) is int for token in prompt):
        raise FieldError("prompt", "each must be text, or a list of whole numbers.")
    if prompt and (min(prompt) < 0 or max(prompt) >= vocabulary_size):
        raise FieldError("prompt", f"token ids must be from 0 to {vocabulary_size - 1}.")


def require_few_choices(num_prompts: int, choices_per_prompt: int, field: str) -> None:
    """Refuse a request for too many choices in all. `field` is the one that multiplies them."""
    if num_prompts * choices_per_prompt > MAX_CHOICES:
        raise FieldError(
            field,
            f"{choices_per_prompt} for each of {num_prompts} prompts "
            f"is more than the limit of {MAX_CHOICES} in all.",
        )


def read_stops(stop: Any) -> tuple[str, ...]:
    """Return the strings in a `stop` field, which has one or a list, without any empty ones."""
    if stop is None:
        return ()
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list) or not all(_is_valid_text(text) for text in stops):
        raise FieldError("stop", "it must be text, or a list of texts.")
    if len(stops) > MAX_STOPS or any(len(text) > MAX_STOP_CHARACTERS for text in stops):
        raise FieldError(
            "stop", f"the limit is {MAX_STOPS} texts of {MAX_STOP_CHARACTERS} characters."
        )
    return tuple(text for text in stops if text)


def _is_valid_text(value: Any) -> bool:
    return isinstance(value, str) and not SURROGATE.search(value)
