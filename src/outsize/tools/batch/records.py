"""Reads JSON Lines, a JSON array, CSV or plain text, one record at a time and in bounded memory."""

import csv
from collections.abc import Iterator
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

_HEADER_LINES = 20  # how far down a CSV's header may be
_DELIMITERS = ",;\t|"


def read_records(path: Path, max_characters: int) -> Iterator[JsonRecord]:
    """The name's ending decides the format or, where it says nothing, the first line does."""
    if path.exists() and not path.is_file():
        raise InputError(
            f"{path} is not a file. It has to be one, since it is read again when a job continues."
        )
    with open_text(path) as file:
        pieces = read_pieces(file, str(path), keep_bad_bytes=True)
        head, suffix = "".join(islice(pieces, 8)), path.suffix.lower()
        pieces, layout = chain([head], pieces), json_layout(head, suffix)
        if suffix in (".csv", ".tsv"):
            yield from _csv_records(path, split_lines(pieces, max_characters), max_characters)
        elif layout == "values":
            yield from json_values(path, pieces, max_characters)
        else:
            is_json = layout == "lines" or isinstance(
                parsed_record(0, head.lstrip().partition("\n")[0]).value, dict
            )
            yield from line_records(pieces, max_characters, is_json=is_json)


def _csv_records(path: Path, lines: Iterator[str], max_characters: int) -> Iterator[JsonRecord]:
    above, delimiter, names = [], "", list[str]()
    for line in islice(lines, _HEADER_LINES):
        headers = {
            each: [key_of(cell) for cell in next(csv.reader([line], delimiter=each))]
            for each in _DELIMITERS
        }
        found = [each for each in _DELIMITERS if {"prompt", "prompts"} & set(headers[each])]
        if found:
            delimiter = max(found, key=lambda each: len(headers[each]))
            names = ["prompt" if name == "prompts" else name for name in headers[delimiter]]
            break
        above.append(line.strip()[:80])
    if not delimiter:
        first = next((line for line in above if line), "")
        raise InputError(f"{path} has no column named prompt. Its first line is {first!r}.")
    if names.count("prompt") > 1:
        raise InputError(
            f"{path} has {names.count('prompt')} columns named prompt. Rename all but one."
        )
    csv.field_size_limit(max(csv.field_size_limit(), 2 * max_characters))
    reader, number = (
        csv.reader(
            (line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
        ),
        0,
    )
    while True:
        first_line = len(above) + 2 + reader.line_num
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(above) + 1 + reader.line_num > first_line:
                message = f"A quote that opens on line {first_line} of {path} is not closed as CSV needs ({error})."
                raise InputError(f"{message} It is unclear where the later rows begin.") from None
            number += 1
            yield JsonRecord(number, None, f"Line {first_line} is not valid CSV ({error}).")
            continue
        if any(cell.strip() for cell in cells) and [key_of(cell) for cell in cells] != names:
            number += 1
            yield _csv_record(number, first_line, names, cells, max_characters)


def _csv_record(
    number: int, line: int, names: list[str], cells: list[str], max_characters: int
) -> JsonRecord:
    if any(cell.strip() for cell in cells[len(names) :]):
        return JsonRecord(
            number,
            None,
            f"Line {line} has {len(cells)} cells, and the header {len(names)}. Quote the prompt.",
        )
    fields: dict[str, Any] = {
        name: cell for name, cell in zip(names, cells, strict=False) if name and cell.strip()
    }
    for name in fields.keys() - {"prompt", "id", "custom_id", "stop"}:
        parsed = parsed_record(0, fields[name].lower() if len(fields[name]) < 6 else fields[name])
        fields[name] = fields[name] if parsed.problem else parsed.value
    if max(map(len, cells)) > max_characters:
        return JsonRecord(number, fields, f"It has more than {max_characters:,} characters.")
    return JsonRecord(number, fields)
