"""The kinds of document that training data holds.

A record that cannot be used becomes an `InvalidRecord` and not an exception, so that one bad line
does not end a long run.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outsize.inference.tokenizer.tokenizer import Messages

MAX_RECORD_CHARACTERS = 500_000
# A record is held as a line, as parsed values and as a chat template's text. One emoji makes every
# character of a Python string take four bytes.
BYTES_PER_RECORD_CHARACTER = 24
MAX_RECORD_BYTES = BYTES_PER_RECORD_CHARACTER * MAX_RECORD_CHARACTERS

_TEMPLATE_BYTES_PER_MESSAGE = 32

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
    num_records: int = 1
    """What it counts for in the share of bad data. A text file counts its lines."""


@dataclass(frozen=True, slots=True)
class Conversation:
    """Messages for the chat template, of which at least one is an answer to learn."""

    messages: Messages
    tools: Sequence[Any]
    template_options: Mapping[str, Any]
    location: Location


@dataclass(frozen=True, slots=True)
class Completion:
    """Plain text in two parts, of which only the second is learned."""

    prompt: str
    completion: str
    location: Location


@dataclass(frozen=True, slots=True)
class PreferencePair:
    """One prompt with a better answer, and the same prompt with a worse one."""

    chosen: Conversation | Completion
    rejected: Conversation | Completion
    location: Location


@dataclass(frozen=True, slots=True)
class InvalidRecord:
    """A record that is skipped. `problem` is a sentence that tells the user why."""

    problem: str
    location: Location
    ends_file: bool = False
    """Whether the file cannot be read past it."""


Document = TextDocument | Conversation | Completion | PreferencePair | InvalidRecord | Tokens


def estimate_bytes(document: Document) -> int:
    """Return roughly how much text a document gives the tokenizer."""
    match document:
        case TextDocument():
            return len(document.text)
        case Conversation():
            contents = (message["content"] for message in document.messages)
            return sum(_TEMPLATE_BYTES_PER_MESSAGE + len(content) for content in contents)
        case Completion():
            return len(document.prompt) + len(document.completion)
        case PreferencePair():
            return estimate_bytes(document.chosen) + estimate_bytes(document.rejected)
        case InvalidRecord():
            return 0
    return document.nbytes
