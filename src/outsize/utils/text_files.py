"""Reads text from a file or a pipe, in the encodings that editors and shells save it in."""

import codecs
import io
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from outsize.errors import InputError

SURROGATE = re.compile(r"[\ud800-\udfff]")
"""Matches what `read_pieces` turns a bad byte into."""

_PIECE_BYTES = 8192
_UP_TO_LAST_LONE_SPACE = re.compile(r".*\S(?= \S)", re.DOTALL)
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def open_text(path: Path) -> IO[bytes]:
    """Open a file for `read_pieces`. The path `-` means standard input."""
    if str(path) == "-":
        return sys.stdin.buffer
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def read_pieces(
    file: IO[bytes], name: str, *, keep_bad_bytes: bool = False, encoding: str | None = None
) -> Iterator[str]:
    """Yield a file's text a little at a time, with no byte order mark and with `\\n` line endings.

    A bad byte raises `InputError`, which calls the file `name`. With `keep_bad_bytes` it becomes a
    lone surrogate instead. A tokenizer refuses those, so it spoils only its own line.
    """
    data = file.read(_PIECE_BYTES)
    errors = "surrogateescape" if keep_bad_bytes else "strict"
    decoder_class = codecs.getincrementaldecoder(encoding or encoding_of(data))
    decoder = io.IncrementalNewlineDecoder(decoder_class(errors), translate=True)
    while True:
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeError:
            raise _not_text_error(name) from None
        if "\0" in text:
            raise _not_text_error(name)
        yield text
        if not data:
            return
        data = file.read(_PIECE_BYTES)


def _not_text_error(name: str) -> InputError:
    return InputError(
        f"{name} is not UTF-8 or UTF-16 text, or has NUL characters. Save it as UTF-8."
    )


def cut_between_words(pieces: Iterable[str], max_characters: int) -> Iterator[str]:
    """Yield the same text in parts of at most `max_characters`.

    Where it can, a part ends before a lone space between words, since tokenizers cut there too.
    """
    pending = ""
    for piece in pieces:
        pending += piece
        start = 0
        while len(pending) - start > max_characters:
            limit = start + max_characters
            whole_words = _UP_TO_LAST_LONE_SPACE.match(pending, start, limit)
            stop = whole_words.end() if whole_words else limit
            yield pending[start:stop]
            start = stop
        pending = pending[start:]
    if pending:
        yield pending


def encoding_of(head: bytes) -> str:
    """Return the name of a file's encoding, judging by its first bytes."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    # In UTF-16 without a mark, one half of every space and Latin letter is a zero byte.
    num_even_zeros = head[::2].count(0)
    num_odd_zeros = head[1::2].count(0)
    if abs(num_even_zeros - num_odd_zeros) > len(head) // 20:
        return "utf-16-be" if num_even_zeros > num_odd_zeros else "utf-16-le"
    return "utf-8-sig"
