"""The kinds of document that training data holds, and how a record of JSON or Parquet becomes one.

A record that cannot be used becomes an `InvalidRecord` and not an exception, so that one bad line
does not end a long run.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outsize.errors import InputError
from outsize.inference.tokenizer.tokenizer import Messages
from outsize.utils.json_records import JsonRecord, key_of

MAX_RECORD_CHARACTERS = 500_000
# A record is held as a line, as parsed values and as a chat template's text. One emoji makes every
# character of a Python string take four bytes.
BYTES_PER_RECORD_CHARACTER = 24
MAX_RECORD_BYTES = BYTES_PER_RECORD_CHARACTER * MAX_RECORD_CHARACTERS

_USED_COLUMNS = ("text", "messages", "tools")
_MAX_LISTED_CHARACTERS = 200
_TOO_LONG = f"It has more than {MAX_RECORD_CHARACTERS:,} characters."

Tokens = NDArray[np.int32]
"""Token ids. A token that has no loss is stored as `~id`, which is negative."""
Location = Callable[[], str]
"""Says where a document is. It is lazy, since finding a line's number is slow and seldom needed."""


@dataclass(frozen=True, slots=True)
class TextDocument:
    """A text, or one passage of a long text."""

    text: str
    location: Location
    starts_text: bool = True
    ends_text: bool = True


@dataclass(frozen=True, slots=True)
class Conversation:
    """Messages for the chat template, of which at least one is the assistant's."""

    messages: Messages
    tools: Any
    location: Location


@dataclass(frozen=True, slots=True)
class InvalidRecord:
    """A record that is skipped. `problem` is a sentence that tells the user why."""

    problem: str
    location: Location


Document = TextDocument | Conversation | InvalidRecord | Tokens


def is_used_column(name: str) -> bool:
    """Return whether training reads a table's column of this name."""
    return key_of(name) in _USED_COLUMNS


def require_data_column(names: Sequence[str], table: str) -> None:
    """Raise `InputError` unless one of the columns of `table` holds text or messages."""
    if not any(key_of(name) in ("text", "messages") for name in names):
        listed = ", ".join(names)[:_MAX_LISTED_CHARACTERS]
        raise InputError(f"{table} has no column named text or messages. It has: {listed}.")


def to_document(record: JsonRecord, location: Location) -> Document:
    """Return the document in a record: an object with `messages` or `text`, or either one bare."""
    if record.problem:
        return InvalidRecord(record.problem, location)
    value = record.value
    if isinstance(value, list):
        value = {"messages": value}
    elif not isinstance(value, Mapping):
        value = {"text": value}

    fields = _normalize_fields(value)
    if fields.get("messages"):
        return _to_conversation(fields["messages"], fields.get("tools") or None, location)
    if "text" not in fields:
        names = ", ".join(map(str, value))[:_MAX_LISTED_CHARACTERS] or "none"
        return InvalidRecord(f"It has no text and no messages. Its fields are: {names}.", location)
    text = fields["text"]
    if not isinstance(text, str):
        return InvalidRecord(f"Its text is {type(text).__name__}, and must be a string.", location)
    if len(text) > MAX_RECORD_CHARACTERS:
        return InvalidRecord(_TOO_LONG, location)
    return TextDocument(text, location)


def _to_conversation(given: Any, tools: Any, location: Location) -> Conversation | InvalidRecord:
    if not isinstance(given, list) or not all(isinstance(message, Mapping) for message in given):
        problem = 'Its messages must be a list such as [{"role": "user", "content": "Hello"}].'
        return InvalidRecord(problem, location)
    messages = []
    for number, given_message in enumerate(given, 1):
        message = _normalize_fields(given_message)
        role = message.get("role")
        content = _content_text(message)
        if not isinstance(role, str) or content is None:
            problem = f"Its message {number} needs a role and a content that is text."
            return InvalidRecord(problem, location)
        messages.append(message | {"role": role.strip().lower(), "content": content})

    if not any(message["role"] == "assistant" for message in messages):
        problem = "It has no message with the role assistant, so nothing to learn."
        return InvalidRecord(problem, location)
    if sum(len(message["content"]) for message in messages) > MAX_RECORD_CHARACTERS:
        return InvalidRecord(_TOO_LONG, location)
    return Conversation(messages, tools, location)


def _normalize_fields(fields: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the fields that are not null, under names in one spelling.

    Parquet gives every message all the fields that any message has, and templates test whether a
    field is there.
    """
    return {key_of(name): value for name, value in fields.items() if value is not None}


def _content_text(message: Mapping[str, Any]) -> str | None:
    """Return a message's content as one string, or None if it is missing or is not text."""
    if "content" not in message:
        return "" if "tool_calls" in message else None
    content = message["content"]
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "".join(part["text"] for part in content)
    return content if isinstance(content, str) else None


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
