"""Reads a log of any length, and keeps only its start and what surrounds its first real failure."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import IO

from outsize.tools.explain.lines import LogLine, clean_lines, squeezed
from outsize.tools.explain.messages import HINTS, LogMessage, find_message
from outsize.utils.text_files import encoding_of

BLOCK_CHARACTERS = 1 << 17
_MARGIN_CHARACTERS = 1 << 15


@dataclass(frozen=True)
class Excerpt:
    message: LogMessage | None
    before: list[LogLine]
    """With no message, up to the end of the log."""
    after: list[LogLine]
    """From the message's line on."""

    @cached_property
    def earlier_text(self) -> str:
        return "\n".join(line.text for line in self.before)

    @cached_property
    def later_text(self) -> str:
        return "\n".join(line.text for line in self.after)

    @cached_property
    def text(self) -> str:
        return f"{self.earlier_text}\n{self.later_text}"

    @cached_property
    def squeezed(self) -> str:
        return squeezed(self.text)


def read_excerpt(file: IO[bytes]) -> Excerpt:
    """A pipe is read to its end, so that the program which writes to it is not cut off."""
    head: list[LogLine] = []
    best = Excerpt(None, [], [])
    for earlier, block, later in _blocks(file):
        if best.message and best.message.tier == 0:
            if file.seekable():
                break
        elif not earlier or not later or _has_hint(block + later[:100]):
            lines = clean_lines(earlier + block + later)
            # One at the very end may be cut short, and the next block has it whole.
            message = find_message(
                lines, spare_characters=min(len(later), _MARGIN_CHARACTERS // 16)
            )
            if message and (not best.message or message.tier < best.message.tier):
                best = Excerpt(message, head + lines[: message.line], lines[message.line :])
            elif not best.message:
                best = Excerpt(None, head + lines, [])
            head = head or clean_lines(block)
    return best


def _has_hint(text: str) -> bool:
    lowered = text.lower()
    return any(hint in lowered for hint in HINTS)


def _blocks(file: IO[bytes]) -> Iterator[tuple[str, str, str]]:
    """Each block of the text, between the end of the one before and the start of the next."""
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    text = io.TextIOWrapper(buffered, encoding_of(buffered.peek()), errors="replace")
    try:
        earlier, block = "", text.read(BLOCK_CHARACTERS)
        while block:
            later = text.read(BLOCK_CHARACTERS)
            yield earlier[-_MARGIN_CHARACTERS:], block, later[:_MARGIN_CHARACTERS]
            earlier, block = block, later
    finally:
        text.detach().detach()  # or they would close the caller's file
