"""Reads the records of JSON Lines or of a JSON array, one at a time and in bounded memory.

Arrays are read here and not by a streaming parser such as ijson, for two reasons. ijson builds an
item whole however long it is, so a single large string can break the budget. It also gives up on
the whole file at a bad byte, a raw line break in a string, NaN or a trailing comma. This reader
lets those through, so that they spoil one record at most.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from outsize.errors import InputError
from outsize.utils.text_files import open_text, read_pieces

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_ARRAY_START = re.compile(r'\s*\[\s*(\{\s*"|"|\]|\[)')
_ARRAY_OF_OBJECTS_START = re.compile(r'\s*\[\s*\{\s*"')
_MULTILINE_OBJECT_START = re.compile(r'\s*\{\s*\n\s*"')
_WRAPPER_START = re.compile(
    r'\s*\{(?:\s*"[^"]*"\s*:\s*(?:"[^"]*"|[\w.+-]+|\{[^{}]*\})\s*,)*'
    r'\s*"(?P<key>data|examples|records|rows|items|instances|train)"\s*:\s*(?=\[\s*[{\[])'
)
_LIST_OF_RECORDS = re.compile(r"\[\s*[{\[]")
_SEPARATORS = re.compile(r"\A[\s,\]]+")
# An unfinished value is parsed again from its start after each read. So reads grow with it, by one
# piece for every so many characters.
_CHARACTERS_PER_EXTRA_PIECE = 4096


class JsonRecord(NamedTuple):
    """One record of a file, or the reason why it could not be read."""

    number: int
    """Its line or, in a CSV file or a JSON array, its position among the rows. The first is 1."""
    value: Any
    problem: str | None = None


def key_of(name: object) -> str:
    """Normalize the name of a field or column: `Max New Tokens` becomes `max_new_tokens`."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def read_json_file(path: Path, max_characters: int) -> Any:
    """Return the one value in a small JSON file of the user's."""
    text = ""
    with open_text(path) as file:
        for piece in read_pieces(file, str(path)):
            text += piece
            if len(text) > max_characters:
                raise InputError(
                    f"{path} has more than the limit of {max_characters:,} characters."
                )
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}).") from None


def json_layout(head: str, suffix: str) -> Literal["lines", "values"] | None:
    """Tell how to read a file, from the start of its text and the suffix of its name.

    Return "lines" if it suits `line_records`, "values" if it suits `json_values`, and None if it
    is not JSON.
    """
    starts_with_object = head.lstrip().startswith('{"')
    is_json = suffix in _JSON_SUFFIXES or (starts_with_object and suffix != ".txt")
    if not is_json:
        return "values" if _ARRAY_OF_OBJECTS_START.match(head) else None
    if _ARRAY_START.match(head) or _MULTILINE_OBJECT_START.match(head):
        return "values"
    return "lines"


def wrapper_key(head: str) -> str | None:
    """Return `data` if a file starts as `{"data": [{`, and likewise for the other usual keys."""
    match = _WRAPPER_START.match(head)
    return match["key"] if match else None


def line_records(
    pieces: Iterable[str], max_characters: int, *, is_json: bool
) -> Iterator[JsonRecord]:
    """Yield a record for each line that is not blank: its JSON value, or else its text."""
    for number, line in enumerate(split_lines(pieces, max_characters), 1):
        if len(line) > max_characters:
            yield JsonRecord(number, None, f"It has more than {max_characters:,} characters.")
        elif line.strip():
            yield parsed_record(number, line) if is_json else JsonRecord(number, line)


def split_lines(pieces: Iterable[str], max_characters: int) -> Iterator[str]:
    """Yield the lines of a text that arrives in pieces, without their line breaks.

    Of a line with more than `max_characters`, only enough is kept to show that it is too long.
    """
    unfinished_line = ""
    for piece in pieces:
        *line_ends, rest = piece.split("\n")
        for line_end in line_ends:
            yield unfinished_line + line_end
            unfinished_line = ""
        if len(unfinished_line) <= max_characters:
            unfinished_line += rest
    if unfinished_line:
        yield unfinished_line


def parsed_record(number: int, line: str) -> JsonRecord:
    """Parse one line of JSON, which may end in a comma. A mistake becomes the record's problem."""
    try:
        value = json.loads(line.strip().removesuffix(","), strict=False)
    except json.JSONDecodeError as error:
        problem = f"It is not valid JSON ({error.msg}, at column {error.colno})."
        return JsonRecord(number, None, problem)
    except (ValueError, RecursionError):
        return JsonRecord(number, None, "It is not valid JSON.")
    return JsonRecord(number, value)


def json_values(
    path: Path, pieces: Iterator[str], max_characters: int, *, is_wrapped: bool = False
) -> Iterator[JsonRecord]:
    """Yield the items of an array, or a series of objects that each take several lines.

    A mistake raises `InputError`, because no later item can be found after it. `is_wrapped`
    says that the array is inside an object, under a `wrapper_key`.
    """
    decoder = json.JSONDecoder(strict=False)
    unparsed = next(pieces)
    if is_wrapped:
        unparsed = _WRAPPER_START.sub("", unparsed + next(pieces, ""), count=1)
    unparsed = unparsed.lstrip().removeprefix("[")
    number = 1
    is_at_end = False
    while True:
        if is_wrapped and unparsed.lstrip(" \t\n,").startswith("]"):
            if _LIST_OF_RECORDS.search(unparsed + next(pieces, "")):
                raise InputError(f"{path} has several lists of records. Save each as a file.")
            return
        unparsed = _SEPARATORS.sub("", unparsed, count=1)
        try:
            value, end = decoder.raw_decode(unparsed)
        except (ValueError, RecursionError) as error:
            if is_at_end and not unparsed:
                return
            if is_at_end or len(unparsed) > max_characters:
                cause = f"not valid JSON ({getattr(error, 'msg', 'it is nested too deeply')})"
                if not is_at_end:
                    cause = f"longer than {max_characters:,} characters, or {cause}"
                raise InputError(f"Item {number} of {path} is {cause}.") from None
            num_pieces = 1 + len(unparsed) // _CHARACTERS_PER_EXTRA_PIECE
            more_text = "".join(islice(pieces, num_pieces))
            unparsed += more_text
            is_at_end = not more_text
        else:
            unparsed = unparsed[end:]
            yield JsonRecord(number, value)
            number += 1
