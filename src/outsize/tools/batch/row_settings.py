"""Reads a row's settings as people and spreadsheets write them: `"12"`, `12.0`, `0,7` or `TRUE`.

A value with one clear meaning is taken. Each error names the field as the row spells it.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

from outsize.errors import InputError
from outsize.inference.sampling_params import SamplingParams
from outsize.options import flag

SAMPLING_NAMES = {
    **{setting.name: setting.name for setting in fields(SamplingParams)},
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
}
"""The sampling setting that each field of a record sets. The last two are OpenAI's names."""
GROUPED_DIGITS = re.compile(r"\s*[1-9]\d{0,2}[.,]\d{3}\s*")
"""Matches `1,000` and `1.000`. Each is one in some countries, and a thousand in others."""

_WHOLE_NUMBERS = ("max_new_tokens", "top_k", "seed")
_FRACTIONS = ("temperature", "top_p", "min_p", "repetition_penalty")
_SWITCHES = ("ignore_eos", "no_think")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def read_sampling(given: Mapping[str, Any]) -> dict[str, Any]:
    """Check fields whose keys are in `SAMPLING_NAMES`, and return them as sampling settings."""
    settings = {}
    for key, value in given.items():
        name = SAMPLING_NAMES[key]
        if isinstance(value, str) and not value.strip() and name != "stop":
            continue  # A table that is saved as JSON has these for its empty cells.
        settings[name] = _convert(name, key, value)
        try:
            SamplingParams(**{name: settings[name]})
        except InputError as error:
            raise InputError(str(error).replace(flag(name), key, 1)) from None
    return settings


def read_boolean(key: str, value: Any) -> bool:
    """Return the value of a field that is true or false."""
    word = str(value).strip().lower()
    if word not in _BOOLEANS:
        raise InputError(f"{key} is {value!r}, and must be true or false.")
    return _BOOLEANS[word]


def read_schema(key: str, value: Any) -> Mapping[str, Any] | None:
    """Return the JSON schema in a field, which may be wrapped as in OpenAI's `response_format`."""
    if key == "response_format":
        match value:
            case {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return {"type": "object"}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return schema
        raise InputError(
            "response_format must have the type text or json_object, "
            "or the type json_schema with a schema in json_schema.schema."
        )
    if not isinstance(value, dict):
        raise InputError(f'{key} must be a JSON schema, such as {{"type": "object"}}.')
    return unwrap_schema(value)


def unwrap_schema(value: dict[str, Any]) -> dict[str, Any]:
    """Return a schema without the wrappers that OpenAI's API puts around it, if it has any."""
    for key in ("json_schema", "schema"):
        if isinstance(value.get(key), dict):
            value = value[key]
    return value


def _convert(name: str, key: str, value: Any) -> Any:
    """Return a value in the type of the setting `name`, or as it is if it has no such meaning."""
    if name in _SWITCHES:
        return read_boolean(key, value)
    if name == "think":
        word = str(value).strip().lower()
        return _BOOLEANS.get(word, word)
    if name not in _WHOLE_NUMBERS + _FRACTIONS:
        return value
    if isinstance(value, bool):
        raise InputError(f"{key} is {str(value).lower()}, and must be a number.")
    if isinstance(value, str):
        if name in _WHOLE_NUMBERS and GROUPED_DIGITS.fullmatch(value):
            raise InputError(f"{key} is {value!r}, which can be read two ways. Use digits only.")
        value = _parse_number(value)
    if name in _WHOLE_NUMBERS and isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _parse_number(text: str) -> int | float | str:
    with suppress(ValueError):
        return int(text)  # A float would round a long seed.
    with suppress(ValueError):
        return float(text.replace(",", "."))
    return text
