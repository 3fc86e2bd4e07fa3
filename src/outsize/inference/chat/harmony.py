"""gpt-oss's format, in which an answer is several messages, each with a channel and perhaps a tool to go to."""

import re
from collections.abc import Callable, Collection

from outsize.inference.chat.deltas import CallArguments, Content, Delta, Reasoning, start_call
from outsize.inference.chat.scanner import Scanner, Sink, Step
from outsize.inference.chat.tools import NAME_CHARACTER

START, CHANNEL, CONSTRAIN, MESSAGE, END = (
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
)


class HarmonyParser:
    def __init__(
        self, scanner: Scanner, tool_names: Collection[str], emit: Callable[[Delta], None]
    ) -> None:
        self._scanner, self._tool_names, self._emit = scanner, tool_names, emit
        self._num_calls = 0

    def read(self) -> Step[None]:
        scanner = self._scanner
        while (yield from scanner.peek()):
            pieces: list[str] = []
            has_body = yield from scanner.until(MESSAGE, pieces.append)
            header = "".join(pieces)
            if not has_body:  # a header that was cut short, or text with none
                self._emit(Content("" if CHANNEL in header or START in header else header))
                return
            yield from scanner.accept(MESSAGE)
            yield from scanner.until(END, self._sink(header), padding="")
            yield from scanner.accept(END)

    def _sink(self, header: str) -> Sink:
        recipient = re.search(rf"to=functions\.({NAME_CHARACTER}+)", header)
        if recipient and recipient[1] in self._tool_names:
            index, self._num_calls = self._num_calls, self._num_calls + 1
            self._emit(start_call(index, recipient[1]))
            return lambda text: self._emit(CallArguments(index, text))
        kind = Reasoning if f"{CHANNEL}analysis" in header else Content
        return lambda text: self._emit(kind(text))
