"""The fixed text that a model writes around the parts of an answer, with slots for what varies.

A pattern is a string such as `<function=NAME>`, in which each slot is one private-use character.
It is compared word by word, so the whitespace between its words does not matter.
"""

import re
from collections.abc import Collection
from itertools import takewhile

from outsize.inference.chat.scanner import Pausable, Scanner

NAME = "\ue001"
"""The slot for the name of a tool or of a parameter."""
LABEL = "\ue002"
"""The slot for a word that is not kept: a call's id or number, or the type of a value."""

_TAG = rf"<[^<>\s{NAME}{LABEL}]+>|\[/?[A-Z_]+\]"
_PIECE = re.compile(rf"{_TAG}|\w+|\s+|.")
_LABEL_CHARACTER = r"[\w-]"


def words_of(pattern: str) -> list[str]:
    """Return a pattern's tags, slots, words and punctuation marks, without its whitespace."""
    return [piece for piece in _PIECE.findall(pattern) if not piece.isspace()]


def is_tag(word: str) -> bool:
    """Return whether a word is a whole marker, such as `<tool_call>` or `[ARGS]`."""
    return re.fullmatch(_TAG, word) is not None


def common_start(first: str, *others: str) -> str:
    """Return the whole words that all the texts start with."""
    columns = zip(*(_PIECE.findall(text) for text in (first, *others)), strict=False)
    shared = takewhile(lambda column: len(set(column)) == 1, columns)
    return "".join(column[0] for column in shared)


def endings_of(pattern: str) -> list[str]:
    """Return the pattern, and what is left of it after each of the words before its `NAME`."""
    pieces = _PIECE.findall(pattern)
    starts = range(pieces.index(NAME) + 1)
    return ["".join(pieces[start:]) for start in starts if not pieces[start].isspace()]


def accept_pattern(
    scanner: Scanner, pattern: str, names: Collection[str] = ()
) -> Pausable[str | None]:
    """Read a pattern, and return which of `names` fills its `NAME`, or "" if it has no such slot.

    If the pattern does not come next, read nothing and return None.
    """
    start = scanner.position
    before, slot, after = pattern.partition(NAME)
    if (yield from _accept_words(scanner, before)):
        if not slot:
            return ""
        name_start = scanner.position
        for name in sorted(names, key=len, reverse=True):
            has_name = yield from scanner.accept(name)
            if has_name and (yield from _accept_words(scanner, after, name)):
                return name
            scanner.position = name_start
    scanner.position = start
    return None


def accept_any_words(scanner: Scanner, pattern: str) -> Pausable[bool]:
    """Read those of a pattern's words that come next, in order. Return whether there were any."""
    start = scanner.position
    for word in words_of(pattern):
        yield from _accept_word(scanner, word)
    return scanner.position > start


def _accept_words(scanner: Scanner, pattern: str, name: str = "") -> Pausable[bool]:
    for word in words_of(pattern):
        if not (yield from _accept_word(scanner, name if word == NAME else word)):
            return False
    return True


def _accept_word(scanner: Scanner, word: str) -> Pausable[bool]:
    if word == LABEL:
        return bool((yield from scanner.read_while(_LABEL_CHARACTER)))
    return (yield from scanner.accept(word))
