"""The pieces that a parsed answer is streamed in: reasoning, content and tool calls."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Protocol, Self


@dataclass(frozen=True, slots=True)
class Reasoning:
    """A piece of the reasoning that a model writes before its answer."""

    text: str


@dataclass(frozen=True, slots=True)
class Content:
    """A piece of the text that is meant for the user."""

    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """The start of a tool call. `index` numbers the calls of one answer from 0."""

    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """A piece of a tool call's arguments. All the pieces of one call join to a JSON object."""

    index: int
    text: str


Delta = Reasoning | Content | CallStart | CallArguments


class AnswerParser(Protocol):
    """Splits the text of one answer into deltas while it is being generated."""

    def feed(self, text: str) -> list[Delta]:
        """Take the next piece of the answer, and return the deltas that are certain with it."""

    def finish(self) -> list[Delta]:
        """Mark the end of the answer, and return the deltas of the text that was held back."""


@dataclass(frozen=True)
class Answer:
    """All the deltas of an answer, joined."""

    reasoning: str
    content: str
    tool_calls: list[dict[str, Any]]
    """In OpenAI's form, so each call's arguments are JSON text, which may have been cut short."""

    @classmethod
    def join(cls, deltas: Iterable[Delta]) -> Self:
        """Return the answer that was streamed as `deltas`."""
        reasoning: list[str] = []
        content: list[str] = []
        calls: list[tuple[CallStart, list[str]]] = []
        for delta in deltas:
            match delta:
                case Reasoning():
                    reasoning.append(delta.text)
                case Content():
                    content.append(delta.text)
                case CallStart():
                    calls.append((delta, []))
                case CallArguments():
                    calls[delta.index][1].append(delta.text)
        tool_calls = [format_call(call, "".join(pieces)) for call, pieces in calls]
        return cls("".join(reasoning), "".join(content), tool_calls)


def format_call(call: CallStart, arguments: str) -> dict[str, Any]:
    """Return a tool call as an assistant's message has it in OpenAI's form."""
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def start_call(index: int, name: str) -> CallStart:
    """Return the start of a call to the tool `name`, with a new random id."""
    return CallStart(index, f"call_{secrets.token_hex(12)}", name)


def merge_neighbours(deltas: list[Delta]) -> list[Delta]:
    """Join the text of neighbouring deltas of one type, and drop deltas with no text.

    The arguments of two calls are never joined, since a `CallStart` always lies between them.
    """
    merged: list[Delta] = []
    for _, group in groupby(deltas, type):
        neighbours = list(group)
        first = neighbours[0]
        if isinstance(first, CallStart):
            merged += neighbours
            continue
        text = "".join(delta.text for delta in neighbours if not isinstance(delta, CallStart))
        if text:
            merged.append(replace(first, text=text))
    return merged
