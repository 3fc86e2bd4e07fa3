"""Reads what each record of a batch's input asks for: a prompt, an id and settings."""

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from outsize.errors import InputError
from outsize.tools.batch.prompt_template import PromptTemplate, as_text
from outsize.tools.batch.records import LINE_NAMES, InputRecord
from outsize.tools.batch.row_settings import SAMPLING_NAMES, read_boolean, read_schema
from outsize.utils.json_records import key_of

_ID_FIELDS = ("id", "custom_id")
_PROMPT_FIELDS = ("prompt", "messages")
_SCHEMA_FIELDS = ("response_format", "json_schema", "schema")
SETTING_FIELDS = (*SAMPLING_NAMES, *_SCHEMA_FIELDS, "system", "raw")
# OpenAI's fields that would change the answer, each with the one value that does not.
_UNSUPPORTED_FIELDS: dict[str, Any] = {
    "n": 1,
    "best_of": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "tools": [],
    "functions": [],
    "echo": False,
    "suffix": "",
}
_UNSUPPORTED_IN_VERSION_1 = _UNSUPPORTED_FIELDS | {"response_format": {"type": "text"}}
_KNOWN_FIELDS = {*_ID_FIELDS, *_PROMPT_FIELDS, *SETTING_FIELDS, *_UNSUPPORTED_FIELDS}
_MAX_QUOTED_CHARACTERS = 200


@dataclass(frozen=True)
class BatchRow:
    """One prompt of a batch with its settings, or the reason why a record cannot be answered."""

    number: int
    """What a message calls the row: its line or, in a CSV or a JSON array, its place."""
    id: Any
    """The user's own name for the row, or else its number."""
    prompt: Any = None
    """Text, chat messages or token ids. It is checked only when it is tokenized."""
    raw: bool = False
    sampling: dict[str, Any] = field(default_factory=dict)
    """Its sampling fields as they are written. They too are checked later."""
    chat: dict[str, Any] = field(default_factory=dict)
    """Its own `system` and `schema`, as `ChatSettings` takes them."""
    problem: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    """All its fields as the file has them."""
    unused_fields: Sequence[str] = ()
    """The fields that the user may have meant to change the answer, and that do not."""

    def fingerprint(self) -> str:
        """Return all that decides the row's result, as text. Results files hold a digest of it."""
        settings = {SAMPLING_NAMES[key]: value for key, value in self.sampling.items()}
        return json.dumps([self.id, self.prompt, self.raw, settings | self.chat], sort_keys=True)


def make_row(
    record: InputRecord, template: PromptTemplate | None = None, *, is_version_1: bool = False
) -> BatchRow:
    """Return the row that a record asks for.

    With a template, every field is data, since a table may well have a column named temperature.
    With `is_version_1`, the fields that version 1 of the results did not read go unused.
    """
    if isinstance(record.value, dict):
        given = {key_of(key): value for key, value in record.value.items()}
    else:
        given = dict.fromkeys(LINE_NAMES if template else ["prompt"], record.value)
    ids = _values_of(given, _ID_FIELDS)
    row = BatchRow(record.number, ids[0] if ids else record.number, columns=record.columns)
    if record.problem:
        return replace(row, problem=record.problem)
    try:
        if template:
            return _fill_template(row, given, template)
        return _read_request(row, _request_fields(given), is_version_1=is_version_1)
    except InputError as error:
        return replace(row, problem=str(error))


def synthetic_rows(num_rows: int, prompt_tokens: int, vocabulary_size: int) -> Iterator[BatchRow]:
    """Yield rows of random tokens. They are the same each time, so that the batch can continue."""
    for number in range(1, num_rows + 1):
        token_ids = random.Random(number).choices(range(vocabulary_size), k=prompt_tokens)
        yield BatchRow(number, id=number, prompt=token_ids)


def _fill_template(row: BatchRow, given: dict[str, Any], template: PromptTemplate) -> BatchRow:
    for key in template.keys:
        if key not in given:
            raise InputError(f"It has no field {key} for the template. {_list_fields(given)}")
    if not any(as_text(given[key]).strip() for key in template.keys):
        raise InputError(f"It has nothing in {' or '.join(template.keys)}.")
    unused = [key for key in given if key in SETTING_FIELDS and key not in template.keys]
    return replace(row, prompt=template.fill(given), unused_fields=unused)


def _request_fields(given: dict[str, Any]) -> dict[str, Any]:
    """Return a record's fields or, in OpenAI's batch format, those of its body."""
    body = given.get("body")
    if not isinstance(body, dict):
        return given
    url = str(given.get("url", "/v1/chat/completions"))
    if not url.endswith("/completions"):
        raise InputError(f"Its url is {url}, which is no completion.")
    return body | {"raw": "messages" not in body}


def _read_request(row: BatchRow, given: dict[str, Any], *, is_version_1: bool) -> BatchRow:
    prompts = _values_of(given, _PROMPT_FIELDS)
    if len(prompts) > 1:
        raise InputError("It has both a prompt and messages.")
    if not prompts:
        raise InputError(f"It has no value for prompt or messages. {_list_fields(given)}")
    unsupported = _UNSUPPORTED_IN_VERSION_1 if is_version_1 else _UNSUPPORTED_FIELDS
    for key, harmless_value in unsupported.items():
        if given.get(key) not in (None, harmless_value):
            raise InputError(f"It asks for {key}, which outsize does not support.")

    given = {key: value for key, value in given.items() if value is not None}
    unused = [key for key, value in given.items() if _is_unused(key, value, is_version_1)]
    used = {key: value for key, value in given.items() if key not in unused}
    return replace(
        row,
        prompt=prompts[0],
        raw=read_boolean("raw", used.get("raw") or False),
        sampling={key: value for key, value in used.items() if key in SAMPLING_NAMES},
        chat=_read_chat_settings(used),
        unused_fields=unused,
    )


def _is_unused(key: str, value: Any, is_version_1: bool) -> bool:
    if is_version_1 and key == "raw":
        return not isinstance(value, bool)
    if is_version_1 and key in (*_SCHEMA_FIELDS, "system", "think"):
        return True
    if key == "schema":
        return not isinstance(value, dict)  # Data sets use the name for a database's schema too.
    return key not in _KNOWN_FIELDS


def _read_chat_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    settings = {}
    if given.get("system", "") != "":
        settings["system"] = given["system"]
    schema_keys = [key for key in _SCHEMA_FIELDS if given.get(key, "") != ""]
    if len(schema_keys) > 1:
        raise InputError(f"It has both {' and '.join(schema_keys)}.")
    for key in schema_keys:
        if (schema := read_schema(key, given[key])) is not None:
            settings["schema"] = schema
    return settings


def _values_of(given: dict[str, Any], keys: Sequence[str]) -> list[Any]:
    """Return the values of those of `keys` that a record has, and that are not null."""
    return [given[key] for key in keys if given.get(key) is not None]


def _list_fields(given: dict[str, Any]) -> str:
    names = ", ".join(given)[:_MAX_QUOTED_CHARACTERS]
    return f"Its fields are {names}." if given else "It is empty."
