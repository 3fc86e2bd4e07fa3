"""Reads text from a file or a pipe, as editors, shells and spreadsheets save it.

Every command reads users' text through here: `open_text` unpacks it, and `read_pieces` decodes.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import IO, TYPE_CHECKING

from outsize.errors import InputError
from outsize.utils.integers import round_down
from outsize.utils.units import KiB, MiB

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

UTF_8 = "utf-8-sig"
"""The name of UTF-8 here. This codec drops a byte order mark, if there is one."""
SURROGATE = re.compile(r"[\ud800-\udfff]")
"""Matches what `read_pieces` turns a bad byte into."""
KEPT_NUL = "\udc00"
"""What `read_pieces` turns a NUL into. No other bad byte becomes this surrogate."""
GZIP_MAGIC = b"\x1f\x8b"

# The name, first bytes and reader of each kind of compressed file.
_COMPRESSIONS: tuple[tuple[str, bytes, Callable[[IO[bytes]], io.BufferedIOBase]], ...] = (
    ("gzip", GZIP_MAGIC, gzip.open),
    ("xz", rb"\xfd7zXZ\x00", lzma.open),
    ("bzip2", rb"BZh\d1AY&SY", bz2.open),
)

_PIECE_BYTES = 8 * KiB
_SAMPLE_PIECES = 8  # An encoding is judged by so many pieces, from the first that is not ASCII.
_MAX_SEARCHED_PIECES = 64 * MiB // _PIECE_BYTES
_UP_TO_LAST_LONE_SPACE = re.compile(r".*\S(?= \S)", re.DOTALL)
_BEYOND_PLAIN_ASCII = re.compile(rb"[^\x01-\x7f]")
_LEAD_BYTES = 64

# Excel and Notepad save in Unicode, or in the code page of Windows' language.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256"),
    *("cp932", "gb18030", "cp949", "cp950"),
)


def open_bytes(path: Path) -> io.BufferedReader:
    """Open a file as it is stored. The path `-` means standard input."""
    try:
        if str(path) != "-":
            return path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if sys.stdin is None:
        raise InputError("Cannot read standard input: it is closed.")
    return io.BufferedReader(sys.stdin.buffer)  # type: ignore[arg-type]


def open_text(path: Path) -> IO[bytes]:
    """Open a file for `read_pieces`, and unpack it as it is read if it is compressed."""
    file = open_bytes(path)
    try:
        start = file.peek()
    except OSError as error:
        file.close()
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    for name, magic, open_content in _COMPRESSIONS:
        if re.match(magic, start):
            return io.BufferedReader(
                _Unpacked(file, open_content(file), f"{path} is a damaged {name} file")
            )
    return file


def text_suffix(path: Path) -> str:
    """Return the suffix that names a file's format, in lower case: `.csv` for `A.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


class _Unpacked(io.RawIOBase):
    """The content of a compressed file. Damage raises `InputError`. Closing closes the file."""

    def __init__(self, file: IO[bytes], content: io.BufferedIOBase, complaint: str) -> None:
        self._file = file
        self._content = content
        self._complaint = complaint

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        try:
            return self._content.readinto(buffer)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"{self._complaint} ({error}).") from None

    def close(self) -> None:
        self._file.close()
        super().close()


def read_pieces(
    file: IO[bytes],
    name: str,
    *,
    keep_bad_bytes: bool = False,
    encoding: str | None = None,
    notify: Callable[[str], None] | None = None,
) -> Iterator[str]:
    """Yield a file's text a little at a time, with no byte order mark and with `\\n` line endings.

    With no `encoding`, it is detected where the text first leaves ASCII, however late that is. If
    it is not Unicode, `notify` gets a sentence that says what was chosen.

    A bad byte or a NUL raises `InputError`, which calls the file `name`. With `keep_bad_bytes` it
    becomes a lone surrogate instead. A tokenizer refuses those, so it spoils only its own line.
    """
    errors = "surrogateescape" if keep_bad_bytes else "strict"
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        texts = _decode(_byte_pieces(file), name, errors, encoding, notify)
        for index, text in enumerate(texts):
            # A stray NUL is damage, but a file that starts with many is not text at all.
            is_binary = index == 0 and not encoding and text.count("\0") > 1 + len(text) // 1000
            if is_binary or ("\0" in text and not keep_bad_bytes):
                raise _not_text_error(name)
            yield newlines.decode(text.replace("\0", KEPT_NUL))
    except UnicodeError:
        raise _not_text_error(name) from None
    yield newlines.decode("", final=True)


def _byte_pieces(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(file.read, _PIECE_BYTES), b"")


def _decode(
    pieces: Iterator[bytes],
    name: str,
    errors: str,
    encoding: str | None,
    notify: Callable[[str], None] | None,
) -> Iterator[str]:
    if encoding is None:
        sample: list[bytes] = []
        for index, piece in enumerate(pieces):
            may_be_utf_16 = index == 0 and b"\0" in piece
            if may_be_utf_16 or not piece.isascii():
                sample = [piece, *islice(pieces, _SAMPLE_PIECES - 1)]
                break
            yield piece.decode("ascii")
        encoding = encoding_of(b"".join(sample))
        if notify and not is_unicode(encoding):
            notify(describe_encoding(name, encoding))
        pieces = chain(sample, pieces)
    yield from codecs.iterdecode(pieces, encoding, errors)


def _not_text_error(name: str) -> InputError:
    return InputError(
        f"{name} is not UTF-8 or other text, or has NUL characters. Save it as UTF-8."
    )


def detect_encoding(path: Path) -> str:
    """Return a file's encoding ahead of reading it, for a reader that will start in the middle.

    A file whose first 64 MiB are ASCII counts as UTF-8.
    """
    with open_text(path) as file:
        first_piece = file.read(_PIECE_BYTES)
        pieces: Iterator[bytes] = chain([first_piece], _byte_pieces(file))
        if b"\0" not in first_piece:
            pieces = dropwhile(bytes.isascii, islice(pieces, _MAX_SEARCHED_PIECES))
        return encoding_of(b"".join(islice(pieces, _SAMPLE_PIECES)))


def encoding_of(sample: bytes) -> str:
    """Return the encoding of some text, as told by the part where it first leaves ASCII."""
    first_byte = _BEYOND_PLAIN_ASCII.search(sample)
    if not first_byte or _is_damaged_utf_8(sample):
        return UTF_8
    import chardet  # Most files never need its memory.

    start = max(0, round_down(first_byte.start(), _LEAD_BYTES) - _LEAD_BYTES)
    part = sample[start:]
    detected = chardet.detect(part, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    return UTF_8 if detected in (None, "ascii", "utf-8") else str(detected)


def _is_damaged_utf_8(sample: bytes) -> bool:
    """Return whether a few bad bytes lie among good characters. They spoil only their own lines."""
    text = sample.decode("utf-8", "ignore")
    num_bad_bytes = len(sample) - len(text.encode())
    num_good_characters = len(text) - len(text.encode("ascii", "ignore"))
    return 0 < num_bad_bytes <= num_good_characters


def is_unicode(encoding: str) -> bool:
    """Return whether an encoding is UTF-8, UTF-16 or UTF-32, which leave nothing to guess."""
    return encoding.startswith("utf")


def describe_encoding(name: str, encoding: str) -> str:
    """Return the sentence that tells a user which encoding was guessed for a file."""
    label = encoding.replace("cp", "Windows-").replace("gb", "GB ")
    return (
        f"{name} is not UTF-8, so it is read as {label}. "
        "If its letters come out wrong, save it as UTF-8."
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
