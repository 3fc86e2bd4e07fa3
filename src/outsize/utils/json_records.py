"""Finds the records in JSON Lines or a JSON array, one at a time and in bounded memory."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from outsize.errors import InputError

_BETWEEN_VALUES = re.compile(r"[\s,\]]*")


class JsonRecord(NamedTuple):
    number: int
    """Its line or, in a CSV or a JSON array, its place among the rows."""
    value: Any
    problem: str | None = None


def key_of(name: object) -> str:
    """`Max New Tokens` is `max_new_tokens`."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def json_layout(head: str, suffix: str) -> Literal["lines", "values"] | None:
    """Whether a file that starts so suits `line_records` or `json_values`. None if it is not JSON."""
    is_json = suffix in (".json", ".jsonl", ".ndjson") or (
        suffix != ".txt" and head.lstrip().startswith('{"')
    )
    is_array = re.match(r'\s*\[\s*(\{\s*"|"|\]|\[)' if is_json else r'\s*\[\s*\{\s*"', head)
    if is_array or (is_json and re.match(r'\s*\{\s*\n\s*"', head)):
        return "values"
    return "lines" if is_json else None


def line_records(
    pieces: Iterable[str], max_characters: int, *, is_json: bool
) -> Iterator[JsonRecord]:
    for number, line in enumerate(split_lines(pieces, max_characters), 1):
        if len(line) > max_characters:
            yield JsonRecord(number, None, f"It has more than {max_characters:,} characters.")
        elif line.strip():
            yield parsed_record(number, line) if is_json else JsonRecord(number, line)


def split_lines(pieces: Iterable[str], max_characters: int) -> Iterator[str]:
    """Of a line that is too long, only enough is kept to show that it is."""
    held = ""
    for piece in pieces:
        *ends, rest = piece.split("\n")
        for end in ends:
            yield held + end
            held = ""
        held += rest if len(held) <= max_characters else ""
    yield from [held] if held else []


def parsed_record(number: int, line: str) -> JsonRecord:
    try:
        return JsonRecord(number, json.loads(line.strip().removesuffix(","), strict=False))
    except (ValueError, RecursionError) as error:
        where = (
            f" ({error.msg}, at column {error.colno})"
            if isinstance(error, json.JSONDecodeError)
            else ""
        )
        return JsonRecord(number, None, f"It is not valid JSON{where}.")


def json_values(path: Path, pieces: Iterator[str], max_characters: int) -> Iterator[JsonRecord]:
    """An array's items, or objects that each take several lines. After a mistake, no later one can be found."""
    decoder, held, number, has_ended = (
        json.JSONDecoder(strict=False),
        next(pieces).lstrip().removeprefix("["),
        0,
        False,
    )
    while True:
        held = held[len(_BETWEEN_VALUES.findall(held[:4096])[0]) :]
        try:
            value, end = decoder.raw_decode(held)
        except (ValueError, RecursionError) as error:
            if has_ended and not held:
                return
            if has_ended or len(held) > max_characters:
                cause = f"not valid JSON ({getattr(error, 'msg', 'it is nested too deeply')})"
                cause = (
                    cause if has_ended else f"longer than {max_characters:,} characters, or {cause}"
                )
                raise InputError(f"Item {number + 1} of {path} is {cause}.") from None
            more = "".join(islice(pieces, 1 + len(held) // 4096))
            held, has_ended = held + more, not more
        else:
            held, number = held[end:], number + 1
            yield JsonRecord(number, value)
