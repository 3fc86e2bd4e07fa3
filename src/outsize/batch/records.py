"""Reads JSON Lines, a JSON array, CSV or plain text, one record at a time and in bounded memory."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from outsize.errors import InputError
from outsize.text_files import open_text, read_pieces

_HEADER_LINES = 20  # how far down a CSV's header may be
_DELIMITERS = ",;\t|"
_BETWEEN_VALUES = re.compile(r"[\s,\]]*")


class Record(NamedTuple):
    number: int
    """Its line or, in a CSV or a JSON array, its place among the rows."""
    value: Any
    problem: str | None = None


def key_of(name: object) -> str:
    """`Max New Tokens` is `max_new_tokens`."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def read_records(path: Path, most_characters: int) -> Iterator[Record]:
    """The name's ending decides the format or, where it says nothing, the first line does."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a file. It has to be one, since it is read again when a job continues.")
    with open_text(path) as file:
        pieces = read_pieces(file, str(path), keep_bad_bytes=True)
        head, suffix = "".join(islice(pieces, 8)), path.suffix.lower()
        first_line, pieces = head.lstrip().partition("\n")[0], chain([head], pieces)
        is_json = suffix in (".json", ".jsonl", ".ndjson") or (suffix != ".txt" and first_line.startswith('{"'))
        is_array = re.match(r'\s*\[\s*(\{\s*"|"|\]|\[)' if is_json else r'\s*\[\s*\{\s*"', head)
        if suffix in (".csv", ".tsv"):
            yield from _csv_records(path, _lines(pieces, most_characters), most_characters)
        elif is_array or (is_json and re.match(r'\s*\{\s*\n\s*"', head)):
            yield from _json_values(path, pieces, most_characters)
        else:
            is_json = is_json or isinstance(_parsed(0, first_line).value, dict)
            for number, line in enumerate(_lines(pieces, most_characters), 1):
                if len(line) > most_characters:
                    yield Record(number, None, f"It has more than {most_characters:,} characters.")
                elif line.strip():
                    yield _parsed(number, line) if is_json else Record(number, line)


def _lines(pieces: Iterable[str], most_characters: int) -> Iterator[str]:
    """Of a line that is too long, only enough is kept to show that it is."""
    held = ""
    for piece in pieces:
        *ends, rest = piece.split("\n")
        for end in ends:
            yield held + end
            held = ""
        held += rest if len(held) <= most_characters else ""
    yield from [held] if held else []


def _parsed(number: int, line: str) -> Record:
    try:
        return Record(number, json.loads(line.strip().removesuffix(","), strict=False))
    except (ValueError, RecursionError) as error:
        where = f" ({error.msg}, at column {error.colno})" if isinstance(error, json.JSONDecodeError) else ""
        return Record(number, None, f"It is not valid JSON{where}.")


def _json_values(path: Path, pieces: Iterator[str], most_characters: int) -> Iterator[Record]:
    """An array's items, or objects that each take several lines. After a mistake, no later one can be found."""
    decoder, held, number, has_ended = json.JSONDecoder(strict=False), next(pieces).lstrip().removeprefix("["), 0, False
    while True:
        held = held[len(_BETWEEN_VALUES.findall(held[:4096])[0]) :]
        try:
            value, end = decoder.raw_decode(held)
        except (ValueError, RecursionError) as error:
            if has_ended and not held:
                return
            if has_ended or len(held) > most_characters:
                cause = f"not valid JSON ({getattr(error, 'msg', 'it is nested too deeply')})"
                cause = cause if has_ended else f"longer than {most_characters:,} characters, or {cause}"
                raise InputError(f"Item {number + 1} of {path} is {cause}.") from None
            more = "".join(islice(pieces, 1 + len(held) // 4096))
            held, has_ended = held + more, not more
        else:
            held, number = held[end:], number + 1
            yield Record(number, value)


def _csv_records(path: Path, lines: Iterator[str], most_characters: int) -> Iterator[Record]:
    above, delimiter, names = [], "", list[str]()
    for line in islice(lines, _HEADER_LINES):
        headers = {each: [key_of(cell) for cell in next(csv.reader([line], delimiter=each))] for each in _DELIMITERS}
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
        raise InputError(f"{path} has {names.count('prompt')} columns named prompt. Rename all but one.")
    csv.field_size_limit(max(csv.field_size_limit(), 2 * most_characters))
    reader, number = (
        csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True),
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
            yield Record(number, None, f"Line {first_line} is not valid CSV ({error}).")
            continue
        if any(cell.strip() for cell in cells) and [key_of(cell) for cell in cells] != names:
            number += 1
            yield _csv_record(number, first_line, names, cells, most_characters)


def _csv_record(number: int, line: int, names: list[str], cells: list[str], most_characters: int) -> Record:
    if any(cell.strip() for cell in cells[len(names) :]):
        return Record(
            number, None, f"Line {line} has {len(cells)} cells, and the header {len(names)}. Quote the prompt."
        )
    fields: dict[str, Any] = {name: cell for name, cell in zip(names, cells, strict=False) if name and cell.strip()}
    for name in fields.keys() - {"prompt", "id", "custom_id", "stop"}:
        parsed = _parsed(0, fields[name].lower() if len(fields[name]) < 6 else fields[name])
        fields[name] = fields[name] if parsed.problem else parsed.value
    if max(map(len, cells)) > most_characters:
        return Record(number, fields, f"It has more than {most_characters:,} characters.")
    return Record(number, fields)
