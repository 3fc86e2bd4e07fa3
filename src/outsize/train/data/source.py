"""What every kind of data is to the rest of the package.

A source has *parts*, which can be read in any order. A part has *bundles*, which come one after another. A bundle has
documents, which are packed into rows without regard to any other bundle. So an epoch has the same rows in any order.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from outsize.inference.tokenizer.tokenizer import Messages
from outsize.utils.json_records import JsonRecord, key_of
from outsize.utils.units import KiB

COLUMNS = ("text", "messages", "tools")
ROWS_PER_BUNDLE = 32  # roughly. Only the last is padded.
MAX_RECORD_CHARACTERS = 500_000
BYTES_PER_RECORD_CHARACTER = (
    24  # as a line, parsed, and rendered by a chat template, with an emoji to widen it
)
RECORD_BYTES = BYTES_PER_RECORD_CHARACTER * MAX_RECORD_CHARACTERS
_MAX_SWEEPS = 16

Tokens = NDArray[np.int32]
"""A token that has no loss is stored as `~id`."""
Place = Callable[[], str]
"""Says where a document is. Finding a line's number can take long, and is seldom needed."""


class TextDocument(NamedTuple):
    text: str
    place: Place
    starts: bool = True
    ends: bool = True


class Conversation(NamedTuple):
    messages: Messages
    tools: Any
    place: Place


class InvalidRecord(NamedTuple):
    problem: str
    place: Place


Document = TextDocument | Conversation | InvalidRecord | Tokens
Bundle = Iterable[Document]


class DataSource(Protocol):
    num_parts: int
    num_bundles: int
    """An estimate."""
    held_bytes: int

    def bundles(self, part: int) -> Iterator[Bundle]:
        """A bundle cannot be read after the next one is taken."""

    def identity(self) -> str: ...


def bundle_bytes(seq_len: int) -> int:
    return max(32 * KiB, 4 * seq_len * ROWS_PER_BUNDLE)


def num_sweeps(num_bytes: int) -> int:
    """What can be read only from its start is mixed by reading it several times, for different bundles each time."""
    return min(_MAX_SWEEPS, 1 + num_bytes // (256 * KiB))


def bundled(
    documents: Iterable[Document], seq_len: int, sweep: int = 0, num_sweeps: int = 1
) -> Iterator[Bundle]:
    number, size, full = 0, 0, bundle_bytes(seq_len)

    def number_of(document: Document) -> int:
        nonlocal number, size
        if size >= full:
            number, size = number + 1, 0
        if isinstance(document, Conversation):
            size += sum(32 + len(message["content"]) for message in document.messages)
        elif isinstance(document, TextDocument):
            size += len(document.text)
        return number

    return (bundle for at, bundle in groupby(documents, number_of) if at % num_sweeps == sweep)


def document_of(record: JsonRecord, place: Place) -> Document:
    if record.problem:
        return InvalidRecord(record.problem, place)
    value = record.value
    if not isinstance(value, Mapping):
        value = {"messages" if isinstance(value, list) else "text": value}
    fields = {key_of(name): field for name, field in value.items() if field is not None}
    if fields.get("messages"):
        return _conversation(fields["messages"], fields.get("tools") or None, place)
    if "text" not in fields:
        names = ", ".join(map(str, value))[:200] or "none"
        return InvalidRecord(f"It has no text and no messages. Its fields are: {names}.", place)
    if not isinstance(fields["text"], str):
        return InvalidRecord(
            f"Its text is {type(fields['text']).__name__}, and must be a string.", place
        )
    if len(fields["text"]) > MAX_RECORD_CHARACTERS:
        return InvalidRecord(f"It has more than {MAX_RECORD_CHARACTERS:,} characters.", place)
    return TextDocument(fields["text"], place)


def _conversation(given: Any, tools: Any, place: Place) -> Document:
    if not isinstance(given, list) or not all(isinstance(message, Mapping) for message in given):
        return InvalidRecord(
            'Its messages must be a list such as [{"role": "user", "content": "Hello"}].', place
        )
    messages = []
    for number, each in enumerate(given, 1):
        # Parquet gives every message all the fields that any has, and templates test whether a field is there.
        message = {key_of(name): field for name, field in each.items() if field is not None}
        role, content = (
            message.get("role"),
            message.get("content", "" if "tool_calls" in message else None),
        )
        if isinstance(content, list) and all(
            isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
        ):
            content = "".join(part["text"] for part in content)
        if not isinstance(role, str) or not isinstance(content, str):
            return InvalidRecord(
                f"Its message {number} needs a role and a content that is text.", place
            )
        messages.append(message | {"role": role.strip().lower(), "content": content})
    if not any(message["role"] == "assistant" for message in messages):
        return InvalidRecord(
            "It has no message with the role assistant, so nothing to learn.", place
        )
    if sum(len(message["content"]) for message in messages) > MAX_RECORD_CHARACTERS:
        return InvalidRecord(f"It has more than {MAX_RECORD_CHARACTERS:,} characters.", place)
    return Conversation(messages, tools, place)
