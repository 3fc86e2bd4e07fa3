"""Reads the documents of one file of text or JSON: all of them, or those in a range of its bytes."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, pairwise
from pathlib import Path
from typing import IO, Any, cast

from outsize.errors import InputError, first_line
from outsize.inference.tokenizer.tokenizer import PASSAGE_CHARACTERS
from outsize.train.data.source import (
    BYTES_PER_RECORD_CHARACTER,
    MAX_RECORD_CHARACTERS,
    Document,
    InvalidRecord,
    TextDocument,
    document_of,
)
from outsize.utils.json_records import json_layout, json_values, line_records
from outsize.utils.text_files import (
    SURROGATE,
    cut_between_words,
    encoding_of,
    open_text,
    read_pieces,
)

_LOOK_BYTES = 8192
_LINE_END = re.compile(rb"[\r\n]")
_LONE_SPACE = re.compile(rb"(?<=\S) \S")
_CHARACTER_START = re.compile(rb"[^\n\x80-\xbf]")
_GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)


class UnusableFile(Exception):
    """Says what a file is instead of training data."""


@dataclass(frozen=True, slots=True)
class TextFile:
    path: Path
    num_bytes: int
    is_compressed: bool
    can_seek: bool
    layout: str | None
    """As `json_layout` gives it."""

    @classmethod
    def inspect(cls, path: Path) -> "TextFile":
        with path.open("rb") as file:
            data = file.read(_LOOK_BYTES)
        if is_compressed := data.startswith(b"\x1f\x8b"):
            try:
                with gzip.open(path) as unpacked:
                    data = unpacked.read(_LOOK_BYTES)
            except _GZIP_ERRORS:
                raise UnusableFile("a damaged gzip file") from None
        if data.startswith(b"version https://git-lfs"):
            raise UnusableFile("a Git LFS pointer, which `git lfs pull` replaces")
        encoding = encoding_of(data)
        head = data.decode(encoding, "replace")
        num_odd = len(re.findall(r"[\x01-\x08\x0e-\x1a\ufffd]", head[:-1]))
        if "\0" in head or head.startswith("%PDF-") or num_odd > 1 + len(head) // 10:
            raise UnusableFile("not UTF-8 or UTF-16 text")
        layout = json_layout(head, Path(path.name.lower().removesuffix(".gz")).suffix)
        can_seek = not is_compressed and encoding == "utf-8-sig" and layout != "values"
        return cls(path, path.stat().st_size, is_compressed, can_seek, layout)

    def record_bytes(self, *, look: bool) -> int:
        """The RAM that its longest record can take. To `look` is to read the whole file for a tighter bound."""
        if not self.layout:
            return 0
        longest = (
            MAX_RECORD_CHARACTERS
            if self.is_compressed
            else min(self.num_bytes, MAX_RECORD_CHARACTERS)
        )
        if look and self.can_seek:
            with self._open() as file:
                longest = max(map(len, iter(partial(file.readline, longest), b"")))
        return (
            BYTES_PER_RECORD_CHARACTER * longest * (2 if self.layout == "values" else 1)
        )  # which reads ahead

    def documents(self) -> Iterator[Document]:
        with self._open() as file, gzip.open(file) if self.is_compressed else file as unpacked:
            pieces = read_pieces(cast(IO[bytes], unpacked), str(self.path), keep_bad_bytes=True)
            yield from self._documents(pieces, lambda: 0, starts=True, ends=True)

    def documents_between(self, start: int, stop: int) -> Iterator[Document]:
        """Both ends move on to the next line or word, so ranges that meet miss nothing and share nothing."""
        with self._open() as file:
            start = self._edge(file, start, stop)
            if start >= min(stop, self.num_bytes):
                return
            stop = self._edge(file, stop, self.num_bytes)
            pieces = self._pieces(file, start, stop, "utf-8" if start else "utf-8-sig")
            lines_before = cache(partial(self._lines_before, start))
            yield from self._documents(
                pieces, lines_before, starts=not start, ends=stop == self.num_bytes
            )

    def _open(self) -> IO[bytes]:
        file = open_text(self.path.absolute())
        if file.seek(0, io.SEEK_END) != self.num_bytes:
            file.close()
            raise InputError(
                f"{self.path} changed during training. Restore it, or start again on the new data."
            )
        file.seek(0)
        return file

    def _documents(
        self, pieces: Iterator[str], lines_before: Callable[[], int], *, starts: bool, ends: bool
    ) -> Iterator[Document]:
        def place(number: int, form: str = "{} {:,} of {}") -> Callable[[], str]:
            return lambda: form.format(
                "item" if self.layout == "values" else "line", lines_before() + number, self.path
            )

        number = 0
        try:
            if self.layout:
                records = (
                    json_values(self.path, pieces, MAX_RECORD_CHARACTERS)
                    if self.layout == "values"
                    else line_records(pieces, MAX_RECORD_CHARACTERS, is_json=True)
                )
                for record in records:
                    number = record.number
                    yield document_of(record, place(number))
            else:
                for passage, following in pairwise(chain(_passages(pieces), [""])):
                    yield TextDocument(passage, place(number + 1), starts, ends and not following)
                    number, starts = number + passage.count("\n"), False
        except (InputError, *_GZIP_ERRORS) as error:
            yield InvalidRecord(
                first_line(error), place(number + 1, "what follows, from {} {:,} of {}")
            )
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from None

    def _edge(self, file: IO[bytes], at: int, limit: int) -> int:
        if not 0 < at < self.num_bytes:
            return min(max(at, 0), self.num_bytes)
        if not self.layout:
            file.seek(at)
            data = file.read(_LOOK_BYTES)
            found = _LONE_SPACE.search(data) or _CHARACTER_START.search(data)
            return at + (found.start() if found else len(data))
        for start in range(at - 1, limit, _LOOK_BYTES):
            file.seek(start)
            data = file.read(_LOOK_BYTES + 1)
            if found := _LINE_END.search(data, 0, _LOOK_BYTES):
                return start + found.end() + data.startswith(b"\r\n", found.start())
        return limit

    def _pieces(self, file: IO[bytes], start: int, stop: int, encoding: str) -> Iterator[str]:
        file.seek(start)
        return read_pieces(
            cast(Any, _Until(file, stop)), str(self.path), keep_bad_bytes=True, encoding=encoding
        )

    def _lines_before(self, stop: int) -> int:
        with self._open() as file:
            read, lines = (
                _Until(file, stop).read,
                io.IncrementalNewlineDecoder(None, translate=True),
            )
            texts = (data.decode("latin-1") for data in iter(lambda: read(8 * _LOOK_BYTES), b""))
            return sum(lines.decode(text).count("\n") for text in texts) + len(
                lines.decode("", final=True)
            )


class _Until:
    def __init__(self, file: IO[bytes], stop: int) -> None:
        self._file, self._stop = file, stop

    def read(self, num_bytes: int) -> bytes:
        return self._file.read(min(num_bytes, self._stop - self._file.tell()))


def _passages(pieces: Iterable[str]) -> Iterator[str]:
    """A line with bad bytes comes alone, so that no other is lost with it."""
    for passage in cut_between_words(pieces, PASSAGE_CHARACTERS):
        yield from re.findall(r".+\n?|\n", passage) if SURROGATE.search(passage) else [passage]
