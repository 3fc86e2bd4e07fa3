"""Writes a batch's results as a table for a spreadsheet, in the order of the input."""

import csv
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outsize.checkpoint.atomic_io import atomic_write, writing
from outsize.checkpoint.write_back import write_through
from outsize.errors import InputError
from outsize.tools.batch.prompt_template import as_text
from outsize.tools.batch.records import unused_name
from outsize.utils.tables import TABLE_SUFFIXES
from outsize.utils.text_files import SURROGATE

Result = Mapping[str, Any]

# A spreadsheet runs a cell that starts like this, unless the cell is only a number.
_FORMULA_START = re.compile(r"[\t\r]|\s*[-+=@\uff0d\uff0b\uff1d\uff20]")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)*([eE][-+]?\d+)?")
_CUT_OFF = "The answer was cut off before its JSON was complete."


@dataclass(frozen=True)
class TableExport:
    """The table to write: any kept columns, then the answer or its fields, and then any error."""

    path: Path
    schema: Mapping[str, Any] | None

    def __post_init__(self) -> None:
        if self.path.suffix.lower() not in TABLE_SUFFIXES:
            raise InputError(f"--export is {self.path}, and must end in .csv or .tsv.")
        folder = next(parent for parent in self.path.absolute().parents if parent.exists())
        is_writable = folder.is_dir() and os.access(folder, os.W_OK)
        if not is_writable or (self.path.exists() and not self.path.is_file()):
            raise InputError(f"Cannot write a file at {self.path}. Give --export another name.")

    def write(
        self,
        rows: Iterable[tuple[Mapping[str, Any], Result]],
        kept_names: Sequence[str],
        input_delimiter: str,
        warn: Callable[[str], None],
    ) -> None:
        """Write the whole file or none. Each of `rows` has the input's columns and its result."""
        field_names = _field_names(self.schema or {})
        header = list(kept_names)
        for name in [*(field_names or ["text"]), "error"]:
            header.append(unused_name(f"answer_{name}" if name in header else name, header))

        # Excel expects semicolons where it writes them, and reads UTF-8 only after this mark.
        delimiter = ";" if input_delimiter == ";" else ","
        if self.path.suffix.lower() == ".tsv":
            delimiter = "\t"
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self.path.resolve(), "w") as file:
                file.reconfigure(encoding="utf-8-sig", newline="")  # type: ignore[attr-defined]
                writer = csv.writer(file, delimiter=delimiter)
                writer.writerow(map(_safe_cell, header))
                for columns, result in rows:
                    kept = [columns.get(name) for name in kept_names]
                    answer = self._answer_cells(result, field_names, warn)
                    writer.writerow(map(_safe_cell, [*kept, *answer]))
                write_through(file)

    def _answer_cells(
        self, result: Result, field_names: Sequence[str], warn: Callable[[str], None]
    ) -> list[Any]:
        """Return the cells of an answer, and then the cell of its error."""
        if "error" in result:
            return [None] * max(1, len(field_names)) + [result["error"]]
        if self.schema is None:
            return [result["text"], None]
        try:
            value = json.loads(result["text"])
        except ValueError:
            return [None] * max(1, len(field_names)) + [f"{_CUT_OFF} It was: {result['text']}"]
        if not field_names:
            return [value, None]
        if not isinstance(value, dict):
            return [None] * len(field_names) + [f"The answer has no fields: {result['text']}"]
        if value.keys() - field_names:
            warn(
                f"Some answers have fields that the schema does not list, and {self.path} leaves "
                'those out. To rule them out, add "additionalProperties": false.'
            )
        return [*map(value.get, field_names), None]


def _field_names(schema: Mapping[str, Any]) -> list[str]:
    """Return the properties that an answer may have, through references and combined schemas."""
    names: dict[str, None] = {}
    parts: list[Any] = [schema]
    for part in parts:
        if not isinstance(part, Mapping):
            continue
        names |= dict.fromkeys(part.get("properties", ()))
        further = [each for key in ("allOf", "anyOf", "oneOf") for each in part.get(key, ())]
        match str(part.get("$ref")).split("/"):
            case ["#", section, name]:
                further.append(schema.get(section, {}).get(name))
        parts += [each for each in further if each not in parts]
    return list(names)


def _safe_cell(value: Any) -> str:
    """Return a value as text that a spreadsheet will not run."""
    text = SURROGATE.sub("\N{REPLACEMENT CHARACTER}", as_text(value))
    if _FORMULA_START.match(text) and not _NUMBER.fullmatch(text):
        return "'" + text
    return text
