"""The pieces that a parsed answer is streamed in: reasoning, content and tool calls."""

import secrets
from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    """A piece of the reasoning that a model writes before its answer."""

    text: str


@dataclass(frozen=True)
class Content:
    """A piece of the text that is meant for the user."""

    text: str


@dataclass(frozen=True)
class CallStart:
    """The start of a tool call. `index` numbers the calls of one answer from 0."""

    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A piece of a tool call's arguments. All the pieces of one call join to a JSON object."""

    index: int
    text: str


Delta = Reasoning | Content | CallStart | CallArguments


def start_call(index: int, name: str) -> CallStart:
    """Return the start of a call to the tool `name`, with a new random id."""
    return CallStart(index, f"call_{secrets.token_hex(12)}", name)
