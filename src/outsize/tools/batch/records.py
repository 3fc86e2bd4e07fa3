"""Reads JSON Lines, a JSON array, CSV or plain text, a record at a time and in bounded memory."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from outsize.errors import InputError
from outsize.utils.json_records import (
    JsonRecord,
    json_layout,
    json_values,
    line_records,
    parsed_record,
)
from outsize.utils.tables import read_table
from outsize.utils.text_files import open_text, read_pieces, text_suffix

_HEAD_PIECES = 8  # The format is told from so many of the file's first pieces.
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
    suffix = text_suffix(path)
    with open_text(path) as file:
        later_pieces = read_pieces(file, str(path), keep_bad_bytes=True)
        head = "".join(islice(later_pieces, _HEAD_PIECES))
        pieces = chain([head], later_pieces)
        layout = json_layout(head, suffix)
        if suffix in (".csv", ".tsv"):
            yield from _csv_records(path, pieces, max_characters)
        elif layout == "values":
            yield from json_values(path, pieces, max_characters)
        else:
            is_json = layout == "lines" or _starts_with_json_object(head)
            yield from line_records(pieces, max_characters, is_json=is_json)


def _starts_with_json_object(head: str) -> bool:
    first_line, _, _ = head.lstrip().partition("\n")
    return isinstance(parsed_record(0, first_line).value, dict)


def _csv_records(path: Path, pieces: Iterator[str], max_characters: int) -> Iterator[JsonRecord]:
    """Yield each row as the record that a line of JSON would be. Empty cells are left out."""
    table = read_table(
        pieces,
        str(path),
        max_characters,
        is_header=lambda keys: bool(_PROMPT_COLUMNS.intersection(keys)),
        wanted="column named prompt",
    )
    keys = ["prompt" if key in _PROMPT_COLUMNS else key for key in table.keys]
    if keys.count("prompt") > 1:
        raise InputError(
            f"{path} has {keys.count('prompt')} columns named prompt. Rename all but one."
        )
    for row in table.rows:
        fields = {}
        for key, cell in zip(keys, row.cells, strict=False):
            if key and cell.strip():
                fields[key] = cell if key in _TEXT_COLUMNS else _cell_value(cell)
        yield JsonRecord(row.number, fields or None if row.problem else fields, row.problem)


def _cell_value(cell: str) -> Any:
    """Return what a cell holds as JSON, such as a number, or else its text."""
    may_be_boolean = len(cell) <= len("FALSE")  # Spreadsheets write those in capitals.
    parsed = parsed_record(0, cell.lower() if may_be_boolean else cell)
    return cell if parsed.problem else parsed.value
