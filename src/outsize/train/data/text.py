"""Reads the documents of one file of text or JSON: all of them, or those in a range of bytes."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, pairwise
from pathlib import Path
from typing import IO, cast

from outsize.errors import InputError, first_line
from outsize.inference.tokenizer.passages import PASSAGE_CHARACTERS
from outsize.train.data.byte_ranges import (
    BoundedReader,
    count_lines,
    next_line_start,
    next_word_boundary,
)
from outsize.train.data.documents import (
    BYTES_PER_RECORD_CHARACTER,
    MAX_RECORD_CHARACTERS,
    Document,
    InvalidRecord,
    TextDocument,
    to_document,
)
from outsize.utils.json_records import JsonRecord, json_layout, json_values, line_records
from outsize.utils.text_files import (
    SURROGATE,
    cut_between_words,
    encoding_of,
    is_unicode,
    open_bytes,
    read_pieces,
)
from outsize.utils.units import KiB

_HEAD_BYTES = 8 * KiB
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)
# These are control characters, and what undecodable bytes become.
_BINARY_CHARACTER = re.compile(r"[\x01-\x08\x0e-\x1a\ufffd]")
_LINE = re.compile(r".+\n?|\n")


class UnusableFile(Exception):
    """A file is not training data. The message completes the sentence "The file is ..."."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TextFile:
    """A file of plain text, JSON Lines or JSON, perhaps compressed. It is open only while read.

    A file of plain text is one long text, which is read in passages. In the others, each record is
    a document.
    """

    path: Path
    num_bytes: int
    is_compressed: bool
    can_seek: bool
    """Whether reading can start in the middle, as `documents_between` needs."""
    json_layout: str | None
    """`lines` for JSON Lines, `values` for other JSON, and None for plain text."""

    @classmethod
    def inspect(cls, path: Path) -> "TextFile":
        """Work out a file's format from its first bytes, or raise `UnusableFile`."""
        head_bytes, is_compressed = _read_head(path)
        if head_bytes.startswith(b"version https://git-lfs"):
            raise UnusableFile("a Git LFS pointer, which `git lfs pull` replaces")
        encoding = encoding_of(head_bytes)
        if not is_unicode(encoding):
            encoding = "utf-8-sig"
        head = head_bytes.decode(encoding, "replace")
        if _looks_binary(head):
            raise UnusableFile("not UTF-8 or UTF-16 text")
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        layout = json_layout(head, suffix)
        return cls(
            path=path,
            num_bytes=path.stat().st_size,
            is_compressed=is_compressed,
            can_seek=not is_compressed and encoding == "utf-8-sig" and layout != "values",
            json_layout=layout,
        )

    def max_record_bytes(self, *, scan: bool) -> int:
        """Return the RAM that the longest record can take. `scan` reads all for a tighter bound."""
        if not self.json_layout:
            return 0
        max_characters = MAX_RECORD_CHARACTERS
        if not self.is_compressed:
            max_characters = min(max_characters, self.num_bytes)
        if scan and self.can_seek:
            with self._open() as file:
                lines = iter(partial(file.readline, max_characters), b"")
                max_characters = max(map(len, lines))
        if self.json_layout == "values":  # Their reader holds as much again of what follows.
            max_characters *= 2
        return BYTES_PER_RECORD_CHARACTER * max_characters

    def documents(self) -> Iterator[Document]:
        """Yield all the file's documents."""
        with self._open() as file, gzip.open(file) if self.is_compressed else file as unpacked:
            pieces = read_pieces(cast(IO[bytes], unpacked), str(self.path), keep_bad_bytes=True)
            yield from _DocumentReader(self, count_lines_before=lambda: 0).read(pieces)

    def documents_between(self, start: int, stop: int) -> Iterator[Document]:
        """Yield the documents in a range of bytes, which may reach past either end of the file.

        Both ends move on to the next line or word, so ranges that meet miss nothing and share
        nothing.
        """
        with self._open() as file:
            start = self._next_boundary(file, start, limit=stop)
            if start >= min(stop, self.num_bytes):
                return
            stop = self._next_boundary(file, stop, limit=self.num_bytes)
            file.seek(start)
            pieces = read_pieces(
                cast(IO[bytes], BoundedReader(file, stop)),
                str(self.path),
                keep_bad_bytes=True,
                # Only the start of the file can have a byte order mark.
                encoding="utf-8-sig" if start == 0 else "utf-8",
            )
            reader = _DocumentReader(
                self,
                count_lines_before=cache(partial(self._count_lines_before, start)),
                starts_file=start == 0,
                ends_file=stop == self.num_bytes,
            )
            yield from reader.read(pieces)

    def _open(self) -> IO[bytes]:
        """Open the file, and check that it still has the size that it had when it was inspected."""
        file = open_bytes(self.path.absolute())
        if file.seek(0, io.SEEK_END) != self.num_bytes:
            file.close()
            raise InputError(
                f"{self.path} changed during training. Restore it, or start again on the new data."
            )
        file.seek(0)
        return file

    def _next_boundary(self, file: IO[bytes], offset: int, *, limit: int) -> int:
        """Return the first offset from `offset` on at which a range may start or stop."""
        if offset <= 0:
            return 0
        if offset >= self.num_bytes:
            return self.num_bytes
        if self.json_layout:
            return next_line_start(file, offset, limit)
        return next_word_boundary(file, offset)

    def _count_lines_before(self, stop: int) -> int:
        with self._open() as file:
            return count_lines(file, stop)


class _DocumentReader:
    """Turns the text of one range of a file into documents that know their location.

    `count_lines_before` counts the lines before the range. It is called only for a warning.
    """

    def __init__(
        self,
        file: TextFile,
        *,
        count_lines_before: Callable[[], int],
        starts_file: bool = True,
        ends_file: bool = True,
    ) -> None:
        self._file = file
        self._count_lines_before = count_lines_before
        self._starts_file = starts_file
        self._ends_file = ends_file
        self._num_read = 0  # This counts lines, or the items of a JSON array.

    def read(self, pieces: Iterator[str]) -> Iterator[Document]:
        """Yield the documents. If the file is damaged, all that follows is one invalid record."""
        path = self._file.path
        try:
            if self._file.json_layout == "values":
                yield from self._read_records(json_values(path, pieces, MAX_RECORD_CHARACTERS))
            elif self._file.json_layout == "lines":
                records = line_records(pieces, MAX_RECORD_CHARACTERS, is_json=True)
                yield from self._read_records(records)
            else:
                yield from self._read_passages(pieces)
        except (InputError, *_GZIP_ERRORS) as error:
            location = partial(self._describe_rest, self._num_read + 1)
            yield InvalidRecord(first_line(error), location)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None

    def _read_records(self, records: Iterable[JsonRecord]) -> Iterator[Document]:
        for record in records:
            self._num_read = record.number
            yield to_document(record, partial(self._describe, record.number))

    def _read_passages(self, pieces: Iterable[str]) -> Iterator[Document]:
        starts_text = self._starts_file
        for passage, next_passage in pairwise(chain(_cut_into_passages(pieces), [""])):
            yield TextDocument(
                text=passage,
                location=partial(self._describe, self._num_read + 1),
                starts_text=starts_text,
                ends_text=self._ends_file and not next_passage,
            )
            self._num_read += passage.count("\n")
            starts_text = False

    def _describe(self, number: int) -> str:
        """Say where in the file the range's line or item `number` is."""
        unit = "item" if self._file.json_layout == "values" else "line"
        return f"{unit} {self._count_lines_before() + number:,} of {self._file.path}"

    def _describe_rest(self, number: int) -> str:
        return f"what follows, from {self._describe(number)}"


def _read_head(path: Path) -> tuple[bytes, bool]:
    """Return the first bytes of a file's content, and whether they had to be decompressed."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if not head.startswith(_GZIP_MAGIC):
        return head, False
    try:
        with gzip.open(path) as unpacked:
            return unpacked.read(_HEAD_BYTES), True
    except _GZIP_ERRORS:
        raise UnusableFile("a damaged gzip file") from None


def _looks_binary(head: str) -> bool:
    """Return whether a file that starts with `head` is not text. A few bad bytes are tolerated."""
    if "\0" in head or head.startswith("%PDF-"):
        return True
    # The last character may only have been cut in half.
    num_binary = len(_BINARY_CHARACTER.findall(head[:-1]))
    return num_binary > 1 + len(head) // 10


def _cut_into_passages(pieces: Iterable[str]) -> Iterator[str]:
    """Yield a text in passages. A line with bad bytes comes alone, so that only it is lost."""
    for passage in cut_between_words(pieces, PASSAGE_CHARACTERS):
        if SURROGATE.search(passage):
            yield from _LINE.findall(passage)
        else:
            yield passage
