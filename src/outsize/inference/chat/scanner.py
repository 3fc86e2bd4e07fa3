"""Reads text that is still arriving as though it were all there.

Each reading method is a generator, which a parser calls with `yield from`. It pauses until enough
text has arrived to decide its result. So a parser is written as plain recursive descent, and no
result depends on how the text was cut into pieces.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Pausable = Generator[None, None, T]
"""A computation that yields whenever it needs more text, and in the end returns a `T`."""
Sink = Callable[[str], None]
"""Takes text as it is read, so that it can be streamed."""

_WHITESPACE = " \t\r\n"
_MAX_PADDING = 64


class Scanner:
    """The text so far, and a position in it. Setting `position` back undoes what was read."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.has_ended = False
        """Whether all the text has arrived."""

    def peek(self) -> Pausable[str]:
        """Return the next character without reading it, or "" at the end of the text."""
        while self.position == len(self.text) and not self.has_ended:
            yield
        return self.text[self.position : self.position + 1]

    def read_while(self, character_class: str) -> Pausable[str]:
        """Read and return the characters that match a regular expression such as `[a-z]`."""
        start = self.position
        while re.fullmatch(character_class, (yield from self.peek())):
            self.position += 1
        return self.text[start : self.position]

    def skip_whitespace(self) -> Pausable[None]:
        """Read up to the next character that is not whitespace."""
        yield from self.read_while(f"[{_WHITESPACE}]")

    def comes_next(self, word: str) -> Pausable[bool]:
        """Return whether `word` starts at the current position, without reading it."""
        while not self.has_ended and self._is_incomplete(word):
            yield
        return self.text.startswith(word, self.position)

    def accept_exactly(self, word: str) -> Pausable[bool]:
        """Read `word` if it comes next, with no whitespace before it. Return whether it did."""
        found = yield from self.comes_next(word)
        if found:
            self.position += len(word)
        return found

    def accept(self, *words: str) -> Pausable[bool]:
        """Read all the words, each after any whitespace, or else read nothing and return False."""
        start = self.position
        for word in words:
            yield from self.skip_whitespace()
            if not (yield from self.accept_exactly(word)):
                self.position = start
                return False
        return True

    def advance_to_object(self, *words: str) -> Pausable[bool]:
        """Do as `accept` if a JSON object follows the words, and stop at its opening brace."""
        found = yield from self.accept(*words, "{")
        if found:
            self.position -= 1
        return found

    def read_to(self, stop: int, sink: Sink) -> None:
        """Read the text before position `stop` into `sink`. It must have arrived."""
        if stop > self.position:
            sink(self.text[self.position : stop])
            self.position = stop

    def read_until(
        self,
        marker: str,
        sink: Sink,
        *,
        padding: str = _WHITESPACE,
        max_padding: int = _MAX_PADDING,
    ) -> Pausable[bool]:
        """Read the text before `marker` into `sink`, and return whether the marker was found.

        The marker is left unread, and so are up to `max_padding` of the characters in `padding`
        just before it. If the marker is empty or never comes, all the text is read.
        """
        while True:
            marker_start = self.text.find(marker, self.position) if marker else -1
            if marker_start >= 0:
                self.read_to(self._padding_start(marker_start, padding, max_padding), sink)
                return True
            if self.has_ended:
                self.read_to(len(self.text), sink)
                return False
            stop = len(self.text)
            if marker:  # Hold back what may turn out to be the marker or its padding.
                stop = self._padding_start(self._partial_marker_start(marker), padding, max_padding)
            self.read_to(stop, sink)
            yield

    def read_until_any(self, characters: str, sink: Sink) -> Pausable[bool]:
        """Do as `read_until`, for whichever of `characters` comes first."""
        if not characters:
            return (yield from self.read_until("", sink))
        search = re.compile(f"[{re.escape(characters)}]").search
        while not (found := search(self.text, self.position)):
            if self.has_ended:
                self.read_to(len(self.text), sink)
                return False
            self.read_to(self._padding_start(len(self.text), _WHITESPACE, _MAX_PADDING), sink)
            yield
        self.read_to(self._padding_start(found.start(), _WHITESPACE, _MAX_PADDING), sink)
        return True

    def only_whitespace_is_left(self) -> Pausable[bool]:
        """Return whether the text ends after any whitespace, without reading that."""
        start = self.position
        yield from self.skip_whitespace()
        next_character = yield from self.peek()
        self.position = start
        return not next_character

    def read_json_object(self, sink: Sink, closer: str = "") -> Pausable[None]:
        """Read from an opening brace through its match into `sink`.

        A `closer` outside any string ends an object that the model left open, and is left unread.
        """
        depth = 0
        in_string = False
        is_escaped = False
        while character := (yield from self.peek()):
            may_be_closer = not in_string and closer.startswith(character)
            if may_be_closer and (yield from self.comes_next(closer)):
                return
            self.read_to(self.position + 1, sink)
            if is_escaped:
                is_escaped = False
            elif in_string:
                is_escaped = character == "\\"
                in_string = character != '"'
            elif character == '"':
                in_string = True
            elif character == "{":
                depth += 1
            elif character == "}":
                depth -= 1
            if depth == 0:
                return

    def _is_incomplete(self, word: str) -> bool:
        """Return whether the unread text is the start of `word`, but not yet all of it."""
        num_unread = len(self.text) - self.position
        return num_unread < len(word) and word.startswith(self.text[self.position :])

    def _partial_marker_start(self, marker: str) -> int:
        """Return where the text's tail starts to spell `marker`, or else the text's end."""
        earliest = max(self.position, len(self.text) - len(marker))
        for start in range(earliest, len(self.text)):
            if marker.startswith(self.text[start:]):
                return start
        return len(self.text)

    def _padding_start(self, stop: int, padding: str, max_padding: int) -> int:
        """Return where the unread padding that ends at `stop` starts."""
        unpadded = self.text[self.position : stop].rstrip(padding)
        return max(stop - max_padding, self.position + len(unpadded))
