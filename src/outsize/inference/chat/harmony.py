"""Parses Harmony, the output format of gpt-oss.

An answer is several messages. Each has a header that names a channel and perhaps a tool to call:

    <|channel|>analysis<|message|>The reasoning.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.add json<|message|>{"a": 1}
"""

import re
from collections.abc import Callable, Collection

from outsize.inference.chat.deltas import CallArguments, Content, Delta, Reasoning, start_call
from outsize.inference.chat.scanner import Pausable, Scanner, Sink
from outsize.inference.chat.tools import NAME_CHARACTER

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)

_RECIPIENT = re.compile(rf"to=functions\.({NAME_CHARACTER}+)")


class HarmonyParser:
    """Reads one answer from a scanner, and hands its deltas to `emit`."""

    def __init__(
        self, scanner: Scanner, tool_names: Collection[str], emit: Callable[[Delta], None]
    ) -> None:
        self._scanner = scanner
        self._tool_names = tool_names
        self._emit = emit
        self._num_calls = 0

    def read_answer(self) -> Pausable[None]:
        """Read messages until the text ends."""
        scanner = self._scanner
        while (yield from scanner.peek()):
            header_pieces: list[str] = []
            has_body = yield from scanner.read_until(MESSAGE, header_pieces.append)
            header = "".join(header_pieces)
            if not has_body:
                # This is either a header that was cut short, or plain text that has no header.
                is_header = CHANNEL in header or START in header
                if not is_header:
                    self._emit(Content(header))
                return
            yield from scanner.accept(MESSAGE)
            yield from scanner.read_until(END, self._start_message(header), padding="")
            yield from scanner.accept(END)

    def _start_message(self, header: str) -> Sink:
        """Announce the tool call that `header` starts, if any, and return the sink for the body."""
        recipient = _RECIPIENT.search(header)
        if recipient and recipient[1] in self._tool_names:
            index = self._num_calls
            self._num_calls += 1
            self._emit(start_call(index, recipient[1]))
            return lambda text: self._emit(CallArguments(index, text))
        if f"{CHANNEL}analysis" in header:
            return lambda text: self._emit(Reasoning(text))
        return lambda text: self._emit(Content(text))
