"""Splits an answer's text into reasoning, content and tool calls while it is being generated."""

from outsize.inference.chat.deltas import Content, Delta, Reasoning, merge_neighbours
from outsize.inference.chat.formats import OutputFormat
from outsize.inference.chat.harmony import HarmonyParser
from outsize.inference.chat.patterns import accept_any_words, accept_pattern
from outsize.inference.chat.scanner import Pausable, Scanner, Sink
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
        may_call_in_text = output_format.tools and not output_format.is_json
        heads = output_format.call_format.later_heads if may_call_in_text else []
        self._call_starts = "".join(head[0] for head in heads)
        if output_format.is_harmony:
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
        deltas = merge_neighbours(self._pending)
        self._pending.clear()
        return deltas

    def _read_answer(self) -> Pausable[None]:
        yield from self._read_reasoning()
        if self._format.tools:
            # Only here can a call have no marker, or take the place of JSON content.
            while (yield from self._call_parser.read_calls(is_first=True)):
                pass
        for opener in filter(None, (self._format.content_opener, self._format.preamble_opener)):
            if (yield from accept_pattern(self._scanner, opener)) is not None:
                yield from self._scanner.accept_exactly(opener[len(opener.rstrip()) :])
                break
        yield from self._read_content_and_calls()

    def _read_reasoning(self) -> Pausable[None]:
        scanner = self._scanner
        tags = self._format.reasoning_tags
        if tags is None:
            return
        has_opener = yield from scanner.accept(tags.opener)
        if has_opener or self._format.starts_in_reasoning:
            yield from scanner.skip_whitespace()
            stops = tags.closer[0] + self._call_starts
            while (yield from scanner.read_until_any(stops, self._emit_reasoning)):
                if (yield from scanner.accept(tags.closer)):
                    break
                if self._call_starts and (yield from self._read_calls_in_reasoning(tags.closer)):
                    break
                yield from self._read_one_character(self._emit_reasoning)
            yield from scanner.skip_whitespace()
        elif (yield from scanner.accept(tags.closer)):  # Some models say so when they skip it.
            yield from scanner.skip_whitespace()

    def _read_calls_in_reasoning(self, closer: str) -> Pausable[bool]:
        """Read calls that a model makes without closing its reasoning, if they end the answer.

        Calls that more text follows were only being thought about.
        """
        scanner = self._scanner
        start = scanner.position
        deltas: list[Delta] = []
        parser = ToolCallParser(scanner, self._format, deltas.append)
        while (yield from parser.read_calls()):
            yield from scanner.accept(closer)
            if (yield from scanner.only_whitespace_is_left()):
                self._pending += deltas
                return True
        scanner.position = start
        return False

    def _read_content_and_calls(self) -> Pausable[None]:
        scanner = self._scanner
        stops = self._call_starts + self._format.content_closer[:1]
        while True:
            if self._call_parser.num_calls and (yield from scanner.only_whitespace_is_left()):
                return
            if not (yield from scanner.read_until_any(stops, self._emit_content)):
                return
            if self._call_starts and (yield from self._call_parser.read_calls()):
                continue
            if (yield from self._content_closer_ends_answer()):
                return
            yield from self._read_one_character(self._emit_content)

    def _content_closer_ends_answer(self) -> Pausable[bool]:
        scanner = self._scanner
        start = scanner.position
        has_closer = yield from accept_any_words(scanner, self._format.content_closer)
        if has_closer and (yield from scanner.only_whitespace_is_left()):
            return True
        scanner.position = start
        return False

    def _read_one_character(self, sink: Sink) -> Pausable[None]:
        """Read through a character that has turned out to start no marker."""
        scanner = self._scanner
        start = scanner.position
        yield from scanner.skip_whitespace()
        stop = scanner.position + 1
        scanner.position = start
        scanner.read_to(stop, sink)

    def _emit_reasoning(self, text: str) -> None:
        self._pending.append(Reasoning(text))

    def _emit_content(self, text: str) -> None:
        self._pending.append(Content(text))
