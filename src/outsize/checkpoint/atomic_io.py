"""Small writes that have to survive a crash."""

import fnmatch
import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from outsize.checkpoint.weight_files import write_through
from outsize.errors import OutsizeError

NOT_CONTENT = ".DS_Store", "lost+found", ".gitkeep"
"""A folder with only these is as good as empty."""


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutsizeError(f"Cannot write to {folder}: {error.strerror}.") from None


def sync_folder(folder: Path) -> None:
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    """Whole or not at all."""
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("w") as file:
        json.dump(value, file, indent=indent)
        file.write("\n")
        write_through(file)
    draft.replace(path)


def matching_files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    files = [path for path in folder.iterdir() if path.is_file()]
    return [
        path for path in files if any(fnmatch.fnmatch(path.name, pattern) for pattern in patterns)
    ]


def copy_files(source: Path, patterns: tuple[str, ...], folder: Path) -> None:
    for path in matching_files(source, patterns):
        shutil.copyfile(path, folder / path.name)
