"""Reads a log of any length, and keeps only its start and what surrounds its first real failure."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import IO, NamedTuple

from outsize.tools.explain.lines import LogLine, clean_lines, squeeze
from outsize.tools.explain.messages import HINTS, LogMessage, find_message
from outsize.utils.text_files import encoding_of

# The log is read in blocks of this size, and each is searched with a margin of its neighbours.
BLOCK_CHARACTERS = 1 << 17
_MARGIN_CHARACTERS = 1 << 15

# A message this near the end of the margin may be cut short. The next block has it whole.
_IGNORED_TAIL_CHARACTERS = 2048

# A hint that starts in a block ends within this much of the next.
_HINT_OVERLAP_CHARACTERS = 100


@dataclass(frozen=True)
class Excerpt:
    """The parts of a log that a diagnosis is made from."""

    message: LogMessage | None
    before: list[LogLine]
    """The start of the log and the lines before the message or, with no message, its last lines."""
    after: list[LogLine]
    """The message's line, and those that follow it."""

    @cached_property
    def text_before(self) -> str:
        """The lines in `before`, as one text."""
        return "\n".join(line.text for line in self.before)

    @cached_property
    def text_after(self) -> str:
        """The lines in `after`, as one text."""
        return "\n".join(line.text for line in self.after)

    @cached_property
    def text(self) -> str:
        """The whole excerpt."""
        return f"{self.text_before}\n{self.text_after}"

    @cached_property
    def squeezed(self) -> str:
        """The whole excerpt, in lower case and with no whitespace."""
        return squeeze(self.text)


class _Block(NamedTuple):
    """A block of a log, with the end of the block before it and the start of the next."""

    margin_before: str
    text: str
    margin_after: str

    def is_worth_searching(self) -> bool:
        """Return whether it may have a message. The first and last blocks are always needed."""
        if not self.margin_before or not self.margin_after:
            return True
        lowered = (self.text + self.margin_after[:_HINT_OVERLAP_CHARACTERS]).lower()
        return any(hint in lowered for hint in HINTS)


def read_excerpt(file: IO[bytes]) -> Excerpt:
    """Read a log in bounded memory, and return the excerpt around its first clearest message.

    A pipe is read to its end, so that the program which writes to it is not cut off.
    """
    first_lines: list[LogLine] = []
    best = Excerpt(message=None, before=[], after=[])
    for block in _read_blocks(file):
        if best.message and best.message.vagueness == 0:  # Nothing later can replace it.
            if file.seekable():
                break
            continue
        if not block.is_worth_searching():
            continue

        lines = clean_lines(block.margin_before + block.text + block.margin_after)
        message = find_message(lines, min(len(block.margin_after), _IGNORED_TAIL_CHARACTERS))
        if message and (best.message is None or message.vagueness < best.message.vagueness):
            index = message.line_index
            best = Excerpt(message, before=first_lines + lines[:index], after=lines[index:])
        elif best.message is None:
            best = Excerpt(message=None, before=first_lines + lines, after=[])
        if not first_lines:
            first_lines = clean_lines(block.text)
    return best


def _read_blocks(file: IO[bytes]) -> Iterator[_Block]:
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    reader = io.TextIOWrapper(buffered, encoding_of(buffered.peek()), errors="replace")
    try:
        previous = ""
        current = reader.read(BLOCK_CHARACTERS)
        while current:
            following = reader.read(BLOCK_CHARACTERS)
            yield _Block(previous[-_MARGIN_CHARACTERS:], current, following[:_MARGIN_CHARACTERS])
            previous = current
            current = following
    finally:
        reader.detach().detach()  # Otherwise the wrappers would close the caller's file.
