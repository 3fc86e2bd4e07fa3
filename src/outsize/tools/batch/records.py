"""Reads JSON Lines, a JSON array, CSV or plain text, a record at a time and in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from outsize.errors import InputError
from outsize.tools.batch.row_settings import GROUPED_DIGITS
from outsize.utils.json_records import (
    JsonRecord,
    json_layout,
    json_values,
    line_records,
    parsed_record,
)
from outsize.utils.tables import TABLE_SUFFIXES, Table, read_table
from outsize.utils.text_files import (
    UTF_8,
    detect_encoding,
    is_unicode,
    open_text,
    read_pieces,
    text_suffix,
)

LINE_NAMES = ("prompt", "text")
"""What a template may call a record that is only a text, such as a line of a text file."""

_HEAD_PIECES = 8  # The format is told from so many of the file's first pieces.
_PROMPT_COLUMNS = {"prompt", "prompts"}
_TEXT_COLUMNS = {"prompt", "id", "custom_id", "system"}  # Their cells are never read as JSON.


class InputRecord(NamedTuple):
    """One record of a batch's input, or the reason why it could not be read."""

    number: int
    value: Any
    """What a line of JSON would hold to say the same."""
    problem: str | None
    columns: dict[str, Any]
    """Its fields exactly as the file has them, names included."""


@dataclass
class InputFile:
    """A batch's input. It can be read any number of times."""

    path: Path
    max_characters: int
    """The most that one record may have."""
    template_keys: Sequence[str] = ()
    """The columns that prompts are filled from. With none, a table needs one named prompt."""
    notify: Callable[[str], None] = lambda message: None
    """Is told of an encoding or a delimiter that had to be worked out."""
    is_version_1: bool = False
    """Whether to read it as for version 1 of the results, which hold a digest of what was read."""
    delimiter: str = ","
    """A table's, once it has been read."""

    def records(self) -> Iterator[InputRecord]:
        """Yield the records. One that is malformed or too long comes with a problem.

        The name's ending decides the format or, where it says nothing, the first line does.
        """
        path = self.path
        if path.exists() and not path.is_file():
            raise InputError(
                f"{path} is not a file. "
                "It has to be one, since it is read again when a job continues."
            )
        encoding = UTF_8 if self.is_version_1 and not is_unicode(detect_encoding(path)) else None
        with open_text(path) as file:
            pieces = read_pieces(
                file, str(path), keep_bad_bytes=True, encoding=encoding, notify=self.notify
            )
            head = "".join(islice(pieces, _HEAD_PIECES))
            yield from self._parse(head, chain([head], pieces))

    def _parse(self, head: str, pieces: Iterator[str]) -> Iterator[InputRecord]:
        suffix = text_suffix(self.path)
        layout = json_layout(head, suffix)
        is_json = layout is not None or _starts_with_json_object(head)
        # Excel's "Unicode Text" is a table in a .txt file.
        needs_columns = any(key not in LINE_NAMES for key in self.template_keys)
        if suffix in TABLE_SUFFIXES or (needs_columns and not is_json):
            return self._table_records(pieces, is_tsv=suffix != ".csv" and not self.is_version_1)
        if layout == "values":
            records = json_values(self.path, pieces, self.max_characters)
        else:
            records = line_records(pieces, self.max_characters, is_json=is_json)
        return map(_with_columns, records)

    def _table_records(self, pieces: Iterator[str], *, is_tsv: bool) -> Iterator[InputRecord]:
        table = self._read_header(pieces, is_tsv=is_tsv)
        keys = table.keys
        if not self.template_keys:
            keys = ["prompt" if key in _PROMPT_COLUMNS else key for key in keys]
        for key in self.template_keys or ["prompt"]:
            if keys.count(key) > 1:
                raise InputError(
                    f"{self.path} has {keys.count(key)} columns named {key}. Rename all but one."
                )
        names = _distinct_names(table.column_names)
        for row in table.rows:
            fields = {}
            columns = {}
            for key, name, cell in zip(keys, names, row.cells, strict=False):
                if key or cell.strip():  # Spreadsheets often save an empty column with no name.
                    columns[name] = cell
                if key in self.template_keys or (key and cell.strip()):
                    fields[key] = self._cell_value(key, cell)
            yield InputRecord(row.number, fields, row.problem, columns)

    def _read_header(self, pieces: Iterator[str], *, is_tsv: bool) -> Table:
        def is_header(keys: list[str]) -> bool:
            if self.template_keys:
                return set(self.template_keys) <= set(keys)
            return not _PROMPT_COLUMNS.isdisjoint(keys)

        wanted = "column named " + ", or none named ".join(self.template_keys or ["prompt"])
        try:
            table = read_table(
                pieces,
                str(self.path),
                self.max_characters,
                is_header=is_header,
                wanted=wanted,
                is_tsv=is_tsv,
            )
        except InputError as error:
            if self.template_keys:
                raise
            raise InputError(
                f"{error} To fill prompts from other columns, "
                "add a template such as --prompt-template 'Classify: {review}'."
            ) from None
        self.delimiter = table.delimiter
        if table.delimiter not in ",\t":
            self.notify(f"{self.path} is read with {table.delimiter} between its columns.")
        return table

    def _cell_value(self, key: str, cell: str) -> Any:
        """Return what a setting's cell holds as JSON, such as a number, or else its text."""
        if key in _TEXT_COLUMNS or self.template_keys:
            return cell
        if GROUPED_DIGITS.fullmatch(cell) and not self.is_version_1:
            return cell  # JSON would take 1.000 for 1.
        may_be_boolean = len(cell) <= len("FALSE")  # Spreadsheets write those in capitals.
        parsed = parsed_record(0, cell.lower() if may_be_boolean else cell)
        if key == "stop" and (self.is_version_1 or not _is_list_of_texts(parsed.value)):
            return cell
        return cell if parsed.problem else parsed.value


def unused_name(name: str, taken: Iterable[str]) -> str:
    """Return `name` or, if it is taken, the first of `name_2`, `name_3` and so on that is not."""
    taken = set(taken)
    candidates = chain([name], (f"{name}_{number}" for number in range(2, len(taken) + 2)))
    return next(each for each in candidates if each not in taken)


def _distinct_names(column_names: Sequence[str]) -> list[str]:
    names: list[str] = []
    for number, name in enumerate(column_names, start=1):
        names.append(unused_name(name or f"column_{number}", names))
    return names


def _with_columns(record: JsonRecord) -> InputRecord:
    if isinstance(record.value, dict):
        return InputRecord(*record, columns=record.value)
    return InputRecord(*record, columns={} if record.problem else {"prompt": record.value})


def _starts_with_json_object(head: str) -> bool:
    first_line, _, _ = head.lstrip().partition("\n")
    return isinstance(parsed_record(0, first_line).value, dict)


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
