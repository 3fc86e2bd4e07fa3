"""The pieces of an answer, in the order that they are written."""

import secrets
from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A call's pieces join to a JSON object."""

    index: int
    text: str


Delta = Reasoning | Content | CallStart | CallArguments


def start_call(index: int, name: str) -> CallStart:
    return CallStart(index, f"call_{secrets.token_hex(12)}", name)
