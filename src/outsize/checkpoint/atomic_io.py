"""Writes files so that a crash leaves them whole or absent, and copies a model's small files."""

import fnmatch
import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from outsize.checkpoint.write_back import write_through
from outsize.errors import OutsizeError

NOT_CONTENT = (".DS_Store", "lost+found", ".gitkeep")
"""A folder that holds only these counts as empty."""


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turn any `OSError` in the block into an `OutsizeError` that names `folder`."""
    try:
        yield
    except OSError as error:
        raise OutsizeError(f"Cannot write to {folder}: {error.strerror}.") from None


def sync_folder(folder: Path) -> None:
    """Sync a folder's entries to disk, so that a rename in it survives a crash."""
    if sys.platform == "win32":  # Windows cannot open a folder.
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path, mode: str, temporary: Path | None = None) -> Iterator[IO[Any]]:
    """Open a temporary file, and rename it to `path` if the block succeeds. Otherwise remove it.

    The temporary file is a hidden one beside `path`. Processes that may write at the same time
    must each name their own. To survive a power cut too, call `write_through` inside the block.
    """
    if temporary is None:
        temporary = path.with_name(f".{path.name}.draft")
    try:
        with temporary.open(mode) as file:
            yield file
        temporary.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    """Write `value` as JSON, whole or not at all."""
    with atomic_write(path, "w") as file:
        json.dump(value, file, indent=indent)
        file.write("\n")
        write_through(file)


def matching_files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """Return the files in `folder` whose names match any of the glob `patterns`."""
    matches = []
    for path in folder.iterdir():
        if path.is_file() and any(fnmatch.fnmatch(path.name, pattern) for pattern in patterns):
            matches.append(path)
    return matches


def copy_files(source: Path, patterns: tuple[str, ...], folder: Path) -> None:
    """Copy the files in `source` whose names match any of the glob `patterns` into `folder`."""
    for path in matching_files(source, patterns):
        shutil.copyfile(path, folder / path.name)
