"""Text that is still arriving, read as though it were all there.

Each step is a generator that pauses until the text decides it. So no result depends on how the text was cut.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], None]

BLANKS = " \t\r\n"


class Scanner:
    """Setting `at` back undoes what was read."""

    def __init__(self) -> None:
        self.text, self.at, self.ended = "", 0, False

    def peek(self) -> Step[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def run_of(self, characters: str) -> Step[str]:
        """`characters` is a class of a regular expression."""
        start = self.at
        while re.fullmatch(characters, (yield from self.peek())):
            self.at += 1
        return self.text[start : self.at]

    def blanks(self) -> Step[str]:
        return (yield from self.run_of(f"[{BLANKS}]"))

    def exactly(self, word: str) -> Step[bool]:
        while (
            len(self.text) - self.at < len(word)
            and word.startswith(self.text[self.at :])
            and not self.ended
        ):
            yield
        found = self.text.startswith(word, self.at)
        self.at += len(word) * found
        return found

    def accept(self, *words: str) -> Step[bool]:
        """Reads all of them, with any blanks before each, or nothing."""
        start = self.at
        for word in words:
            yield from self.blanks()
            if not (yield from self.exactly(word)):
                self.at = start
                return False
        return True

    def until(
        self, marker: str, sink: Sink, *, padding: str = BLANKS, max_padding: int = 64
    ) -> Step[bool]:
        """Passes on the text before the marker's padding, or else all of it. Says whether there is a marker."""
        while True:
            found = self.text.find(marker, self.at) if marker else -1
            if found < 0 and self.ended:
                self.pass_on(len(self.text), sink)
                return False
            stop = found if found >= 0 else self._start_of_partial(marker)
            if marker:
                stop = max(
                    stop - max_padding, self.at + len(self.text[self.at : stop].rstrip(padding))
                )
            self.pass_on(stop, sink)
            if found >= 0:
                return True
            yield

    def _start_of_partial(self, marker: str) -> int:
        starts = range(max(self.at, len(self.text) - len(marker)), len(self.text))
        return next(
            (start for start in starts if marker.startswith(self.text[start:])), len(self.text)
        )

    def pass_on(self, stop: int, sink: Sink) -> None:
        if stop > self.at:
            sink(self.text[self.at : stop])
            self.at = stop

    def json_object(self, sink: Sink, closer: str = "") -> Step[None]:
        """From a brace to its match. A `closer` outside any string ends one that the model left open."""
        depth, in_string, escaped = 0, False, False
        while character := (yield from self.peek()):
            if (
                closer
                and not in_string
                and character == closer[0]
                and (yield from self.exactly(closer))
            ):
                self.at -= len(closer)
                return
            self.pass_on(self.at + 1, sink)
            if in_string:
                in_string, escaped = escaped or character != '"', not escaped and character == "\\"
            else:
                in_string = character == '"'
                depth += (character == "{") - (character == "}")
                if not depth:
                    return
