"""Reads text from a file or a pipe, as editors and shells save it."""

import codecs
import io
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from outsize.errors import InputError

SURROGATE = re.compile(r"[\ud800-\udfff]")  # what a bad byte becomes
_PIECE_BYTES = 8192
_LAST_SPACE = re.compile(r".*\S(?= \S)", re.DOTALL)
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def open_text(path: Path) -> IO[bytes]:
    try:
        return sys.stdin.buffer if str(path) == "-" else path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def read_pieces(
    file: IO[bytes], name: str, *, keep_bad_bytes: bool = False, encoding: str | None = None
) -> Iterator[str]:
    """The text a little at a time, without its byte order mark, and with every line ending as `\\n`.

    Bad bytes that are kept become lone surrogates, which a tokenizer refuses, so they spoil only their own line.
    """
    data = file.read(_PIECE_BYTES)
    errors = "surrogateescape" if keep_bad_bytes else "strict"
    characters = codecs.getincrementaldecoder(encoding or encoding_of(data))(errors)
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    while True:
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeError:
            text = "\0"
        if "\0" in text:
            raise InputError(
                f"{name} is not UTF-8 or UTF-16 text, or has NUL characters. Save it as UTF-8."
            )
        yield text
        if not data:
            return
        data = file.read(_PIECE_BYTES)


def cut_between_words(pieces: Iterable[str], max_characters: int) -> Iterator[str]:
    """The same text, cut where it can be before a lone space between words, since tokenizers cut it there too."""
    held = ""
    for piece in pieces:
        held, start = held + piece, 0
        while len(held) - start > max_characters:
            between_words = _LAST_SPACE.match(held, start, start + max_characters)
            stop = between_words.end() if between_words else start + max_characters
            yield held[start:stop]
            start = stop
        held = held[start:]
    yield from [held] if held else []


def encoding_of(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even_zeros, odd_zeros = head[::2].count(0), head[1::2].count(0)
    if (
        abs(even_zeros - odd_zeros) > len(head) // 20
    ):  # UTF-16 with no mark: spaces and Latin letters have a zero half
        return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"
    return "utf-8-sig"
