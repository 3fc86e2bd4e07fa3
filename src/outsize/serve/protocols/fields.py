"""Reads a request's JSON. Whatever is wrong with it raises a `FieldError`."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from outsize.errors import FieldError, first_line
from outsize.serve.limits import MAX_PROMPTS, MAX_STOP_CHARACTERS, MAX_STOPS
from outsize.utils.text_files import SURROGATE

Count = Annotated[int, Field(ge=0, lt=1 << 31)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class RequestFields(BaseModel):
    """Lists that could be long are left as `Any`, since pydantic would describe every bad item."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="ignore")


AnyFields = TypeVar("AnyFields", bound=RequestFields)


def parse_object(body: bytes) -> dict[str, Any]:
    """A field that is null is as good as absent."""
    try:
        value = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise FieldError("body", f"it is not valid JSON ({first_line(error)}).") from None
    if not isinstance(value, dict):
        raise FieldError("body", "it must be a JSON object.")
    return {name: item for name, item in value.items() if item is not None}


def checked(kind: type[AnyFields], given: dict[str, Any]) -> AnyFields:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise FieldError(".".join(map(str, first["loc"])) or "body", f"{first['msg']}.") from None


def read_prompts(prompt: Any, vocabulary_size: int) -> Sequence[str | list[int]]:
    """Text, token ids, or a list of either."""
    is_one = isinstance(prompt, str) or (
        isinstance(prompt, list) and prompt and not isinstance(prompt[0], str | list)
    )
    prompts = [prompt] if is_one else prompt
    if not isinstance(prompts, list) or not prompts:
        raise FieldError("prompt", "it must be text, token ids, or a list of either.")
    if len(prompts) > MAX_PROMPTS:
        raise FieldError(
            "prompt", f"it lists {len(prompts):,} prompts, and the limit is {MAX_PROMPTS}."
        )
    for each in prompts:
        if not isinstance(each, str) and not (
            isinstance(each, list) and all(type(item) is int for item in each)
        ):
            raise FieldError("prompt", "each must be text, or a list of whole numbers.")
        if isinstance(each, list) and each and not 0 <= min(each) <= max(each) < vocabulary_size:
            raise FieldError("prompt", f"token ids must be from 0 to {vocabulary_size - 1}.")
    return prompts


def read_stops(stop: Any) -> tuple[str, ...]:
    stops = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list) or not all(
        isinstance(each, str) and not SURROGATE.search(each) for each in stops
    ):
        raise FieldError("stop", "it must be text, or a list of texts.")
    if len(stops) > MAX_STOPS or any(len(each) > MAX_STOP_CHARACTERS for each in stops):
        raise FieldError(
            "stop", f"the limit is {MAX_STOPS} texts of {MAX_STOP_CHARACTERS} characters."
        )
    return tuple(filter(None, stops))
