"""The pieces of an answer, in the order that they are written."""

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
