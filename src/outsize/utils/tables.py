"""Reads a CSV or TSV file as spreadsheets save it, a row at a time and in bounded memory."""

import csv
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from outsize.errors import InputError
from outsize.utils.json_records import JsonRecord, key_of, split_lines

TABLE_SUFFIXES = (".csv", ".tsv")

_MAX_HEADER_LINE = 20  # A title may come before the header.
_MAX_QUOTED_CHARACTERS = 80
_DELIMITERS = ",;\t|"


class TableRow(NamedTuple):
    """One row of a table, or the reason why it could not be read."""

    number: int
    """Its position among the rows, from 1. Blank rows and repeated headers are not counted."""
    cells: list[str]
    """One cell for each column. A row with a problem has those that could be read."""
    problem: str | None = None


@dataclass(frozen=True)
class Table:
    """A table whose header has been read. Its rows can be read once."""

    column_names: list[str]
    """The names as the file spells them."""
    delimiter: str
    rows: Iterator[TableRow]

    @property
    def keys(self) -> list[str]:
        """Return the names of the columns, normalized by `key_of`."""
        return [key_of(name) for name in self.column_names]

    def records(self) -> Iterator[JsonRecord]:
        """Yield each row as a record of its cells by `keys`. Empty cells are left out."""
        keys = self.keys
        for row in self.rows:
            cells = zip(keys, row.cells, strict=False)
            fields = {key: cell for key, cell in cells if key and cell.strip()}
            yield JsonRecord(row.number, fields, row.problem)


def read_table(
    pieces: Iterable[str],
    name: str,
    max_characters: int,
    *,
    is_header: Callable[[list[str]], bool],
    wanted: str,
    is_tsv: bool = False,
) -> Table:
    """Find a table's header and delimiter in text from `read_pieces`.

    The header is the first line that some delimiter splits into keys that `is_header` accepts.
    That tells a header from a title, which `csv.Sniffer` cannot. If there is no such line, the
    error says that the file `name` has no `wanted`, such as "column named prompt".

    With `is_tsv`, a quote that does not enclose a whole cell is text, as most TSV writers mean it.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 2 * max_characters))
    lines = split_lines(pieces, max_characters)
    delimiters = "\t" + _DELIMITERS if is_tsv else _DELIMITERS
    first_text = ""
    for line_number, line in enumerate(islice(lines, _MAX_HEADER_LINE), start=1):
        if len(line) > max_characters:
            continue
        splits = {delimiter: _split(line, delimiter) for delimiter in delimiters}
        fitting = [each for each in splits if is_header([key_of(cell) for cell in splits[each]])]
        if fitting:
            delimiter = max(fitting, key=lambda each: len(splits[each]))
            column_names = [cell.strip() for cell in splits[delimiter]]
            reader = _RowReader(name, lines, line_number, delimiter, is_tsv=is_tsv)
            return Table(column_names, delimiter, _rows(reader, column_names, max_characters))
        first_text = first_text or line.strip()[:_MAX_QUOTED_CHARACTERS]
    raise InputError(f"{name} has no {wanted}. Its first line is {first_text!r}.")


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


class _RowReader:
    """Splits the lines below a header into cells. A quoted cell may take several lines."""

    def __init__(
        self, name: str, lines: Iterator[str], header_line: int, delimiter: str, *, is_tsv: bool
    ) -> None:
        self.line_number = header_line
        """The line on which the latest row starts."""
        self._name = name
        self._lines = lines
        self._delimiter = delimiter
        self._keeps_stray_quotes = is_tsv and delimiter == "\t"
        self._row_lines = [""]  # These are the lines of the latest row.
        self._returned_lines: deque[str] = deque()

    def read(self) -> list[str] | None:
        """Return the next row's cells, or None at the end. Raise `csv.Error` for a bad line."""
        self.line_number += len(self._row_lines)
        self._row_lines = []
        reader = csv.reader(
            self._take_lines(), delimiter=self._delimiter, skipinitialspace=True, strict=True
        )
        try:
            return next(reader, None)
        except csv.Error as error:
            first_line, *later_lines = self._row_lines
            if self._keeps_stray_quotes:
                self._row_lines = [first_line]
                self._returned_lines.extendleft(reversed(later_lines))
                return first_line.split("\t")
            if later_lines:
                raise InputError(
                    f"A quote that opens on line {self.line_number} of {self._name} is not closed "
                    f"as CSV needs ({error}). It is unclear where the later rows begin."
                ) from None
            raise

    def _take_lines(self) -> Iterator[str]:
        while True:
            returned = self._returned_lines
            line = returned.popleft() if returned else next(self._lines, None)
            if line is None:
                return
            self._row_lines.append(line)
            yield line + "\n"


def _rows(reader: _RowReader, column_names: list[str], max_characters: int) -> Iterator[TableRow]:
    """Yield the rows below the header, except blank rows and repeated headers."""
    keys = [key_of(name) for name in column_names]
    number = 1
    while True:
        try:
            cells = reader.read()
        except csv.Error as error:
            yield TableRow(number, [], f"Line {reader.line_number} is not valid CSV ({error}).")
            number += 1
            continue
        if cells is None:
            return
        if not _has_text(cells) or [key_of(cell) for cell in cells] == keys:
            continue
        if _has_text(cells[len(keys) :]):
            problem = (
                f"Line {reader.line_number} has {len(cells)} cells, and the header {len(keys)}. "
                "Put quotes around a cell that has the delimiter in it."
            )
            yield TableRow(number, [], problem)
        else:
            cells = (cells + [""] * len(keys))[: len(keys)]
            is_too_long = max(map(len, cells)) > max_characters
            too_long = f"It has more than {max_characters:,} characters."
            yield TableRow(number, cells, too_long if is_too_long else None)
        number += 1


def _has_text(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)
