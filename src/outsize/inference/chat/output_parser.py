"""Splits an answer's text into reasoning, content and tool calls while it is being generated."""

from dataclasses import replace
from itertools import groupby

from outsize.inference.chat.deltas import CallStart, Content, Delta, Reasoning
from outsize.inference.chat.formats import HARMONY, OutputFormat
from outsize.inference.chat.harmony import HarmonyParser
from outsize.inference.chat.scanner import Pausable, Scanner
from outsize.inference.chat.tool_call_parser import ToolCallParser


class OutputParser:
    """A streaming parser for one answer.

    The joined deltas are the same however the text is cut into pieces. Only markers and the
    whitespace around them are dropped.
    """

    def __init__(self, output_format: OutputFormat) -> None:
        self._format = output_format
        self._scanner = Scanner()
        self._pending: list[Delta] = []
        self._call_parser = ToolCallParser(self._scanner, output_format, self._pending.append)
        if output_format.call_format is HARMONY:
            tool_names = {tool.name for tool in output_format.tools}
            harmony_parser = HarmonyParser(self._scanner, tool_names, self._pending.append)
            self._parsing = harmony_parser.read_answer()
        else:
            self._parsing = self._read_answer()

    def feed(self, text: str) -> list[Delta]:
        """Take the next piece of the answer, and return the deltas that are certain with it."""
        self._scanner.text += text
        return self._resume()

    def finish(self) -> list[Delta]:
        """Mark the end of the answer, and return the deltas of the text that was held back."""
        self._scanner.has_ended = True
        return self._resume()

    def _resume(self) -> list[Delta]:
        """Parse until more text is needed, and return the new deltas."""
        next(self._parsing, None)
        deltas = _merge_neighbours(self._pending)
        self._pending.clear()
        return deltas

    def _read_answer(self) -> Pausable[None]:
        yield from self._read_reasoning()
        if self._format.tools:
            # Only here can a call have no opener, or take the place of JSON content.
            while (yield from self._call_parser.read_calls()):
                pass
        yield from self._read_content_and_calls()

    def _read_reasoning(self) -> Pausable[None]:
        scanner = self._scanner
        tags = self._format.reasoning_tags
        if tags is None:
            return
        has_opener = yield from scanner.accept(tags.opener)
        if has_opener or self._format.starts_in_reasoning:
            yield from scanner.skip_whitespace()
            yield from scanner.read_until(tags.closer, self._emit_reasoning)
            yield from scanner.accept(tags.closer)
            yield from scanner.skip_whitespace()

    def _read_content_and_calls(self) -> Pausable[None]:
        scanner = self._scanner
        may_call = self._format.tools and not self._format.is_json
        opener = self._format.call_format.opener if may_call else ""
        while True:
            if self._call_parser.num_calls and (yield from self._only_whitespace_is_left()):
                return
            if not (yield from scanner.read_until(opener, self._emit_content)):
                return
            if not (yield from self._call_parser.read_calls()):
                # No call follows this opener, so it is content too.
                opener_stop = scanner.text.index(opener, scanner.position) + len(opener)
                scanner.read_to(opener_stop, self._emit_content)

    def _only_whitespace_is_left(self) -> Pausable[bool]:
        start = self._scanner.position
        yield from self._scanner.skip_whitespace()
        next_character = yield from self._scanner.peek()
        self._scanner.position = start
        return not next_character

    def _emit_reasoning(self, text: str) -> None:
        self._pending.append(Reasoning(text))

    def _emit_content(self, text: str) -> None:
        self._pending.append(Content(text))


def _merge_neighbours(deltas: list[Delta]) -> list[Delta]:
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
