"""Sorts an answer's text into reasoning, content and tool calls, as it comes."""

from dataclasses import replace
from itertools import groupby

from outsize.inference.chat.deltas import CallStart, Content, Delta, Reasoning
from outsize.inference.chat.formats import HARMONY, OutputFormat
from outsize.inference.chat.harmony import HarmonyParser
from outsize.inference.chat.scanner import Scanner, Step
from outsize.inference.chat.tool_call_parser import ToolCallParser


class OutputParser:
    """However the text is cut, the joined result is the same. Only markers and the blanks around them are dropped."""

    def __init__(self, layout: OutputFormat) -> None:
        self._layout, self._scanner = layout, Scanner()
        self._deltas: list[Delta] = []
        self._calls = ToolCallParser(self._scanner, layout, self._deltas.append)
        channels = HarmonyParser(
            self._scanner, {tool.name for tool in layout.tools}, self._deltas.append
        )
        self._steps = channels.read() if layout.calls is HARMONY else self._read()

    def feed(self, text: str) -> list[Delta]:
        self._scanner.text += text
        return self._advance()

    def finish(self) -> list[Delta]:
        self._scanner.ended = True
        return self._advance()

    def _advance(self) -> list[Delta]:
        next(self._steps, None)
        deltas = _joined(self._deltas)
        self._deltas.clear()
        return deltas

    def _read(self) -> Step[None]:
        layout, scanner = self._layout, self._scanner
        yield from self._read_thought()
        while layout.tools and (yield from self._calls.read()):
            pass
        marker = layout.calls.opener if layout.tools and not layout.is_json else ""
        while not (self._calls.num_calls and (yield from self._only_blanks_are_left())):
            if not (yield from scanner.until(marker, self._say)):
                return
            if not (yield from self._calls.read()):
                scanner.pass_on(scanner.text.index(marker, scanner.at) + len(marker), self._say)

    def _read_thought(self) -> Step[None]:
        scanner, tags = self._scanner, self._layout.thought
        if tags and ((yield from scanner.accept(tags.opener)) or self._layout.starts_in_thought):
            yield from scanner.blanks()
            yield from scanner.until(tags.closer, lambda text: self._deltas.append(Reasoning(text)))
            yield from scanner.accept(tags.closer)
            yield from scanner.blanks()

    def _only_blanks_are_left(self) -> Step[bool]:
        start = self._scanner.at
        yield from self._scanner.blanks()
        following = yield from self._scanner.peek()
        self._scanner.at = start
        return not following

    def _say(self, text: str) -> None:
        self._deltas.append(Content(text))


def _joined(deltas: list[Delta]) -> list[Delta]:
    """Neighbours of one kind become one. A start always lies between two calls' arguments."""
    joined: list[Delta] = []
    for _, group in groupby(deltas, type):
        first, *_ = run = list(group)
        if isinstance(first, CallStart):
            joined += run
        elif text := "".join(delta.text for delta in run if not isinstance(delta, CallStart)):
            joined.append(replace(first, text=text))
    return joined
