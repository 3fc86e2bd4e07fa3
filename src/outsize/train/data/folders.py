"""Chooses the files of a folder that are training data."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from outsize.errors import InputError
from outsize.train.data.documents import InvalidRecord
from outsize.train.data.litdata_chunks import is_chunk_index
from outsize.train.data.parquet import ParquetFile, is_parquet
from outsize.train.data.shapes import DataRules
from outsize.train.data.text import TextFile, UnusableFile

DataFile = TextFile | ParquetFile

_MAX_LISTED_FILES = 10
_NUM_PROBED_RECORDS = 16
_CARD_NAME = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog|dataset_card)(\.(md|txt|rst|cff))?"
    r"|(dataset_infos?|dataset_dict|state)\.json",
    re.IGNORECASE,
)
_HELD_OUT_NAMES = {"test", "val", "valid", "validation", "dev", "eval"}


@dataclass
class FoundFiles:
    """The files under a path."""

    used: list[DataFile] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """The name of each file that is not used, with the reason."""

    def list_skipped(self) -> str:
        """Return the first of the skipped files, for a message."""
        listed = ", ".join(self.skipped[:_MAX_LISTED_FILES])
        num_unlisted = len(self.skipped) - _MAX_LISTED_FILES
        return f"{listed} and {num_unlisted:,} more" if num_unlisted > 0 else listed


def find_files(root: Path, rules: DataRules, seq_len: int) -> FoundFiles:
    """Inspect the file `root`, or every file in the folder `root`. Empty files are passed over."""
    found = FoundFiles()
    paths = _walk(root, found.skipped, visited=set()) if root.is_dir() else [root]
    for path in paths:
        try:
            if not path.is_file():
                raise UnusableFile("not a file that can be read again each epoch")
            if path.stat().st_size == 0:
                continue
            if is_chunk_index(path):
                raise InputError(
                    f"{path.parent} holds litdata chunks. Give one such folder itself, not {root}."
                )
            if is_parquet(path):
                found.used.append(ParquetFile(path, rules, seq_len))
            else:
                found.used.append(TextFile.inspect(path, rules))
        except UnusableFile as error:
            if path == root:
                raise InputError(f"{root} is {error}.") from None
            found.skipped.append(f"{path.relative_to(root)} ({error})")
    if root.is_dir() and rules.version > 1:
        _leave_out_companions(found, root)
    return found


def _leave_out_companions(found: FoundFiles, root: Path) -> None:
    """Leave out a dataset's card and its held-out splits. A folder of notes has neither."""
    split_files = [
        file for file in found.used if _holds_examples(file) or file.path.stem.lower() == "train"
    ]
    if not split_files:
        return
    has_training_split = not all(_is_held_out(file, root) for file in split_files)
    files, found.used = found.used, []
    for file in files:
        name = file.path.relative_to(root)
        if _CARD_NAME.fullmatch(name.name):
            found.skipped.append(f"{name} (about the dataset, and not part of it)")
        elif has_training_split and _is_held_out(file, root):
            found.skipped.append(f"{name} (a held-out split)")
        else:
            found.used.append(file)


def _holds_examples(file: DataFile) -> bool:
    """Return whether a file has records to learn, which a project's package.json has not."""
    if not file.has_records:
        return False
    first_records = islice(file.documents(), _NUM_PROBED_RECORDS)
    return not all(isinstance(record, InvalidRecord) for record in first_records)


def _is_held_out(file: DataFile, root: Path) -> bool:
    """Return whether a file is named as in `chat_test-00000.parquet` or `valid/a.jsonl`."""
    if not file.has_records:  # `blood-test.md` is only a note.
        return file.path.stem.lower() in _HELD_OUT_NAMES
    words = set(re.split(r"[^a-z]+", str(file.path.relative_to(root)).lower()))
    return "train" not in words and not words.isdisjoint(_HELD_OUT_NAMES)


def _walk(folder: Path, skipped: list[str], visited: set[Path]) -> Iterator[Path]:
    """Yield the files under `folder` in the same order on every system, and note hidden ones.

    Links are followed, and no folder is entered twice.
    """
    visited.add(folder.resolve())
    for name in sorted(path.name for path in folder.iterdir()):
        path = folder / name
        if name.startswith("."):
            skipped.append(f"{name} (hidden)")
        elif not path.is_dir():
            yield path
        elif path.resolve() not in visited:
            yield from _walk(path, skipped, visited)
