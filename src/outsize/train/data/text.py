"""Reads the documents of a file of text, JSON or CSV: all of them, or those in a range of bytes."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, pairwise
from pathlib import Path
from typing import IO, Literal, cast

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
)
from outsize.train.data.shapes import DataRules
from outsize.utils.json_records import (
    JsonRecord,
    json_layout,
    json_values,
    line_records,
    wrapper_key,
)
from outsize.utils.tables import TABLE_SUFFIXES, Table, read_table
from outsize.utils.text_files import (
    GZIP_MAGIC,
    SURROGATE,
    UTF_8,
    cut_between_words,
    detect_encoding,
    encoding_of,
    is_unicode,
    open_bytes,
    read_pieces,
    text_suffix,
)
from outsize.utils.units import KiB

_Layout = Literal["text", "table", "lines", "values", "wrapped"]
"""The last three are JSON: a record on each line, an array, and an array inside an object."""

_HEAD_BYTES = 8 * KiB
_TYPICAL_GZIP_RATIO = 3
_GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)
# These are control characters, and what undecodable bytes become.
_BINARY_CHARACTER = re.compile(r"[\x01-\x08\x0e-\x1a\ufffd]")
_LINE_OF_MESSAGES = re.compile(r'\[\s?\{"(role|from)":.*\}\],?\s*$', re.MULTILINE)
_LINE = re.compile(r".+\n?|\n")


class UnusableFile(Exception):
    """A file is not training data. The message completes the sentence "The file is ..."."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TextFile:
    """A file of plain text, JSON or CSV, perhaps compressed. It is open only while read.

    A file of plain text is one long text, which is read in passages. In the others, each record is
    a document.
    """

    path: Path
    num_bytes: int
    is_compressed: bool
    can_seek: bool
    """Whether reading can start in the middle, as `documents_between` needs."""
    encoding: str
    layout: _Layout
    rules: DataRules

    @classmethod
    def inspect(cls, path: Path, rules: DataRules) -> "TextFile":
        """Work out a file's format from its first bytes, or raise `UnusableFile`."""
        head_bytes, is_compressed = _read_head(path)
        if head_bytes.startswith(b"version https://git-lfs"):
            raise UnusableFile("a Git LFS pointer, which `git lfs pull` replaces")
        encoding = encoding_of(head_bytes)
        if head_bytes.isascii() and encoding == UTF_8:
            with suppress(InputError):  # A damaged gzip file is reported when it is read.
                encoding = detect_encoding(path)
        if rules.version == 1 and not is_unicode(encoding):
            encoding = UTF_8
        head = head_bytes.decode(encoding, "replace")
        if _looks_binary(head) or (rules.version == 1 and "\0" in head):
            raise UnusableFile("not UTF-8 or other text")

        layout = _layout_of(head, text_suffix(path), rules)
        file = cls(
            path=path,
            num_bytes=path.stat().st_size,
            is_compressed=is_compressed,
            can_seek=not is_compressed and encoding == UTF_8 and layout in ("text", "lines"),
            encoding=encoding,
            layout=layout,
            rules=rules,
        )
        if layout == "table":
            try:
                file.read_table([head.replace("\r\n", "\n").replace("\r", "\n")], name="it")
            except InputError as error:
                raise UnusableFile(f"a table, but {str(error).rstrip('.')}") from None
        return file

    @property
    def has_records(self) -> bool:
        """Whether it is JSON or a table, and not one long text."""
        return self.layout != "text"

    @property
    def unpacked_bytes(self) -> int:
        """Its size or, if it is compressed, an estimate of the size of its content."""
        return self.num_bytes * (_TYPICAL_GZIP_RATIO if self.is_compressed else 1)

    def read_table(self, pieces: Iterable[str], name: str) -> Table:
        """Find the header of this file's text, as a table."""
        return read_table(
            pieces,
            name,
            MAX_RECORD_CHARACTERS,
            is_header=self.rules.has_data_columns,
            wanted=self.rules.wanted_columns,
            is_tsv=text_suffix(self.path) == ".tsv",
        )

    def max_record_bytes(self, *, scan: bool) -> int:
        """Return the RAM that the longest record can take. `scan` reads all for a tighter bound."""
        if not self.has_records:
            return 0
        max_characters = MAX_RECORD_CHARACTERS
        if not self.is_compressed:
            max_characters = min(max_characters, self.num_bytes)
        if scan and self.can_seek:
            with self._open() as file:
                lines = iter(partial(file.readline, max_characters), b"")
                max_characters = max(map(len, lines))
        if self.layout != "lines":  # Their reader holds as much again of what follows.
            max_characters *= 2
        return BYTES_PER_RECORD_CHARACTER * max_characters

    def documents(self) -> Iterator[Document]:
        """Yield all the file's documents."""
        with self._open() as file, gzip.open(file) if self.is_compressed else file as unpacked:
            content = cast(IO[bytes], unpacked)
            pieces = read_pieces(
                content, str(self.path), keep_bad_bytes=True, encoding=self.encoding
            )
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
                encoding=UTF_8 if start == 0 else "utf-8",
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
        if self.has_records:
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
            if self._file.has_records:
                yield from self._read_records(pieces)
            else:
                yield from self._read_passages(pieces)
        except (InputError, *_GZIP_ERRORS) as error:
            location = partial(self._describe_rest, self._num_read + 1)
            yield InvalidRecord(first_line(error), location, ends_file=True)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None

    def _read_records(self, pieces: Iterator[str]) -> Iterator[Document]:
        file = self._file
        records: Iterable[JsonRecord]
        if file.layout == "table":
            records = file.read_table(pieces, str(file.path)).records()
        elif file.layout == "lines":
            records = line_records(pieces, MAX_RECORD_CHARACTERS, is_json=True)
        else:
            is_wrapped = file.layout == "wrapped"
            records = json_values(file.path, pieces, MAX_RECORD_CHARACTERS, is_wrapped=is_wrapped)
        for record in records:
            self._num_read = record.number
            yield file.rules.to_document(record, partial(self._describe, record.number))

    def _read_passages(self, pieces: Iterable[str]) -> Iterator[Document]:
        starts_text = self._starts_file
        for passage, next_passage in pairwise(chain(_cut_into_passages(pieces), [""])):
            ends_text = self._ends_file and not next_passage
            has_open_line = ends_text and not passage.endswith("\n")
            yield TextDocument(
                text=passage,
                location=partial(self._describe, self._num_read + 1),
                starts_text=starts_text,
                ends_text=ends_text,
                num_records=passage.count("\n") + has_open_line,
            )
            self._num_read += passage.count("\n")
            starts_text = False

    def _describe(self, number: int) -> str:
        """Say where in the file the range's line or item `number` is."""
        unit = {"values": "item", "wrapped": "item", "table": "row"}.get(self._file.layout, "line")
        return f"{unit} {self._count_lines_before() + number:,} of {self._file.path}"

    def _describe_rest(self, number: int) -> str:
        return f"what follows, from {self._describe(number)}"


def _read_head(path: Path) -> tuple[bytes, bool]:
    """Return the first bytes of a file's content, and whether they had to be decompressed."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if not head.startswith(GZIP_MAGIC):
        return head, False
    try:
        with gzip.open(path) as unpacked:
            return unpacked.read(_HEAD_BYTES), True
    except _GZIP_ERRORS:
        raise UnusableFile("a damaged gzip file") from None


def _layout_of(head: str, suffix: str, rules: DataRules) -> _Layout:
    """Return how to read a file, from the start of its text and the suffix of its name."""
    layout = json_layout(head, suffix)
    if rules.version > 1:
        if suffix in TABLE_SUFFIXES:
            return "table"
        if layout and _LINE_OF_MESSAGES.match(head):
            return "lines"
        key = wrapper_key(head)
        if layout and key and key not in rules.fields.values():
            return "wrapped"
    return layout or "text"


def _looks_binary(head: str) -> bool:
    """Return whether a file that starts with `head` is not text. A few bad bytes are tolerated."""
    if head.count("\0") > 1 + len(head) // 1000 or head.startswith("%PDF-"):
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
