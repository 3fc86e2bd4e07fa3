"""Reads JSON Lines, a JSON array, CSV or plain text, a record at a time and in bounded memory."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from outsize.errors import InputError
from outsize.utils.json_records import (
    JsonRecord,
    json_layout,
    json_values,
    key_of,
    line_records,
    parsed_record,
    split_lines,
)
from outsize.utils.text_files import open_text, read_pieces

_HEAD_PIECES = 8  # The format is told from so many of the file's first pieces.
_MAX_HEADER_LINE = 20  # A title may come before a CSV's header.
_MAX_QUOTED_CHARACTERS = 80
_DELIMITERS = ",;\t|"
_PROMPT_COLUMNS = {"prompt", "prompts"}
_TEXT_COLUMNS = {"prompt", "id", "custom_id", "stop"}  # Their cells are never read as JSON.


def read_records(path: Path, max_characters: int) -> Iterator[JsonRecord]:
    """Yield the records of a file. One that is malformed or too long comes with a problem.

    The name's ending decides the format or, where it says nothing, the first line does.
    """
    if path.exists() and not path.is_file():
        raise InputError(
            f"{path} is not a file. It has to be one, since it is read again when a job continues."
        )
    suffix = path.suffix.lower()
    with open_text(path) as file:
        later_pieces = read_pieces(file, str(path), keep_bad_bytes=True)
        head = "".join(islice(later_pieces, _HEAD_PIECES))
        pieces = chain([head], later_pieces)
        layout = json_layout(head, suffix)
        if suffix in (".csv", ".tsv"):
            yield from _csv_records(path, split_lines(pieces, max_characters), max_characters)
        elif layout == "values":
            yield from json_values(path, pieces, max_characters)
        else:
            is_json = layout == "lines" or _starts_with_json_object(head)
            yield from line_records(pieces, max_characters, is_json=is_json)


def _starts_with_json_object(head: str) -> bool:
    first_line, _, _ = head.lstrip().partition("\n")
    return isinstance(parsed_record(0, first_line).value, dict)


@dataclass(frozen=True)
class _CsvHeader:
    """The line of a CSV that names its columns."""

    line_number: int
    delimiter: str
    column_names: list[str]


def _csv_records(path: Path, lines: Iterator[str], max_characters: int) -> Iterator[JsonRecord]:
    """Yield a record for each row below the header, except blank rows and repeated headers."""
    header = _read_header(path, lines)
    csv.field_size_limit(max(csv.field_size_limit(), 2 * max_characters))
    reader = csv.reader(
        (line + "\n" for line in lines),
        delimiter=header.delimiter,
        skipinitialspace=True,
        strict=True,
    )
    number = 0
    while True:
        first_line_number = header.line_number + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last_line_number = header.line_number + reader.line_num
            if last_line_number > first_line_number:
                raise InputError(
                    f"A quote that opens on line {first_line_number} of {path} is not closed as "
                    f"CSV needs ({error}). It is unclear where the later rows begin."
                ) from None
            number += 1
            yield JsonRecord(number, None, f"Line {first_line_number} is not valid CSV ({error}).")
            continue
        if _has_text(cells) and [key_of(cell) for cell in cells] != header.column_names:
            number += 1
            yield _csv_record(
                cells,
                header.column_names,
                number=number,
                line_number=first_line_number,
                max_characters=max_characters,
            )


def _read_header(path: Path, lines: Iterator[str]) -> _CsvHeader:
    """Take lines up to the first that has a column of prompts, and return it as the header."""
    first_text = ""
    for line_number, line in enumerate(islice(lines, _MAX_HEADER_LINE), start=1):
        header = _parse_header(line, line_number)
        if header:
            num_prompt_columns = header.column_names.count("prompt")
            if num_prompt_columns > 1:
                raise InputError(
                    f"{path} has {num_prompt_columns} columns named prompt. Rename all but one."
                )
            return header
        first_text = first_text or line.strip()[:_MAX_QUOTED_CHARACTERS]
    raise InputError(f"{path} has no column named prompt. Its first line is {first_text!r}.")


def _parse_header(line: str, line_number: int) -> _CsvHeader | None:
    """Split a line by each delimiter. Return the widest split with a column of prompts, if any."""
    candidates = []
    for delimiter in _DELIMITERS:
        cells = next(csv.reader([line], delimiter=delimiter))
        keys = [key_of(cell) for cell in cells]
        column_names = ["prompt" if key in _PROMPT_COLUMNS else key for key in keys]
        if "prompt" in column_names:
            candidates.append(_CsvHeader(line_number, delimiter, column_names))
    return max(candidates, key=lambda header: len(header.column_names), default=None)


def _csv_record(
    cells: list[str], column_names: list[str], *, number: int, line_number: int, max_characters: int
) -> JsonRecord:
    """Return a CSV's row as the record that a line of JSON would be. Empty cells are left out."""
    if _has_text(cells[len(column_names) :]):
        problem = (
            f"Line {line_number} has {len(cells)} cells, and the header {len(column_names)}. "
            "Quote the prompt."
        )
        return JsonRecord(number, None, problem)
    fields = {}
    for name, cell in zip(column_names, cells, strict=False):
        if name and cell.strip():
            fields[name] = cell if name in _TEXT_COLUMNS else _cell_value(cell)
    if max(map(len, cells)) > max_characters:
        return JsonRecord(number, fields, f"It has more than {max_characters:,} characters.")
    return JsonRecord(number, fields)


def _cell_value(cell: str) -> Any:
    """Return what a cell holds as JSON, such as a number, or else its text."""
    may_be_boolean = len(cell) <= len("FALSE")  # Spreadsheets write those in capitals.
    parsed = parsed_record(0, cell.lower() if may_be_boolean else cell)
    return cell if parsed.problem else parsed.value


def _has_text(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)
