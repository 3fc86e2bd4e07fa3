"""Reads what each record of a batch's input asks for: a prompt, an id and sampling settings."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from outsize.inference.sampling_params import SamplingParams
from outsize.utils.json_records import JsonRecord, key_of

# The sampling setting that each field of a record sets. The last two are OpenAI's names.
_SETTING_NAMES = {
    **{setting.name: setting.name for setting in fields(SamplingParams)},
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
}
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
    "response_format": {"type": "text"},
    "echo": False,
    "suffix": "",
}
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
    settings: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None


def make_row(record: JsonRecord) -> BatchRow:
    """Return the row that a record asks for. Unknown fields, such as labels, are passed over."""
    if isinstance(record.value, dict):
        given = {key_of(key): value for key, value in record.value.items()}
    else:
        given = {"prompt": record.value}
    ids = _values_of(given, "id", "custom_id")
    row_id = ids[0] if ids else record.number

    problem = record.problem
    if isinstance(given.get("body"), dict):  # This is OpenAI's batch format.
        problem = problem or _url_problem(given)
        body = given["body"]
        given = body | {"raw": "messages" not in body}
    problem = problem or _prompt_problem(given) or _unsupported_problem(given)
    if problem:
        return BatchRow(record.number, row_id, problem=problem)

    [prompt] = _values_of(given, "prompt", "messages")
    settings = {}
    for key, value in given.items():
        if key in _SETTING_NAMES and value is not None:
            settings[_SETTING_NAMES[key]] = value
    return BatchRow(record.number, row_id, prompt, raw=given.get("raw") is True, settings=settings)


def synthetic_rows(num_rows: int, prompt_tokens: int, vocabulary_size: int) -> Iterator[BatchRow]:
    """Yield rows of random tokens. They are the same each time, so that the batch can continue."""
    for number in range(1, num_rows + 1):
        token_ids = random.Random(number).choices(range(vocabulary_size), k=prompt_tokens)
        yield BatchRow(number, id=number, prompt=token_ids)


def _values_of(given: dict[str, Any], *keys: str) -> list[Any]:
    """Return the values of those of `keys` that a record has, and that are not null."""
    return [given[key] for key in keys if given.get(key) is not None]


def _url_problem(given: dict[str, Any]) -> str | None:
    url = str(given.get("url", "/v1/chat/completions"))
    if url.endswith("/completions"):
        return None
    return f"Its url is {url}, which is no completion."


def _prompt_problem(given: dict[str, Any]) -> str | None:
    num_prompts = len(_values_of(given, "prompt", "messages"))
    if num_prompts == 1:
        return None
    if num_prompts > 1:
        return "It has both a prompt and messages."
    if not given:
        return "It has no value for prompt or messages. It is empty."
    field_names = ", ".join(map(str, given))[:_MAX_QUOTED_CHARACTERS]
    return f"It has no value for prompt or messages. Its fields are {field_names}."


def _unsupported_problem(given: dict[str, Any]) -> str | None:
    for key, harmless_value in _UNSUPPORTED_FIELDS.items():
        if given.get(key) not in (None, harmless_value):
            return f"It asks for {key}, which outsize does not support."
    return None
