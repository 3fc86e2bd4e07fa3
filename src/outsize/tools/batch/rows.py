"""What each record of an input file asks for."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from outsize.inference.sampling_params import SamplingParams
from outsize.utils.json_records import JsonRecord, key_of

_SETTINGS = {setting.name: setting.name for setting in fields(SamplingParams)}
_SETTINGS |= {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens"}
# OpenAI's fields that would change the answer, with the values that do not.
_UNSUPPORTED: dict[str, Any] = {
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


@dataclass(frozen=True)
class BatchRow:
    number: int
    id: Any
    prompt: Any = None
    raw: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None


def make_row(record: JsonRecord) -> BatchRow:
    """Fields that mean nothing to outsize, such as a user's own labels, are passed over."""
    number, value, problem = record
    given = (
        {key_of(key): item for key, item in value.items()}
        if isinstance(value, dict)
        else {"prompt": value}
    )
    name = next((given[key] for key in ("id", "custom_id") if given.get(key) is not None), number)
    if isinstance(given.get("body"), dict):  # OpenAI's batch format
        url, given = str(given.get("url", "/v1/chat/completions")), dict(given["body"])
        given["raw"] = "messages" not in given
        problem = problem or (
            None if url.endswith("/completions") else f"Its url is {url}, which is no completion."
        )
    prompts = [given[key] for key in ("prompt", "messages") if given.get(key) is not None]
    if not problem and len(prompts) != 1:
        found = f"Its fields are {', '.join(map(str, given))[:200]}" if given else "It is empty"
        problem = (
            "It has both a prompt and messages."
            if prompts
            else f"It has no value for prompt or messages. {found}."
        )
    for key, harmless in _UNSUPPORTED.items():
        if given.get(key) not in (None, harmless):
            problem = problem or f"It asks for {key}, which outsize does not support."
    if problem:
        return BatchRow(number, name, problem=problem)
    settings = {
        _SETTINGS[key]: item for key, item in given.items() if key in _SETTINGS and item is not None
    }
    return BatchRow(number, name, prompts[0], given.get("raw") is True, settings)


def synthetic_rows(count: int, prompt_tokens: int, vocabulary_size: int) -> Iterator[BatchRow]:
    for number in range(1, count + 1):
        yield BatchRow(
            number, number, random.Random(number).choices(range(vocabulary_size), k=prompt_tokens)
        )
