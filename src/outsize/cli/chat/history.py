"""Keeps what the user has typed from one chat to the next, for the arrow keys and Ctrl-R."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from prompt_toolkit.history import History, InMemoryHistory

from outsize.utils.units import KiB

_FILE_NAME = "history-v1.jsonl"  # In version 1, each line is one message as a JSON string.
_KEPT_BYTES = 256 * KiB


def open_history(warn: Callable[[str], None]) -> History:
    """Return the user's history. An empty OUTSIZE_HISTORY keeps it off the disk."""
    chosen_path = os.environ.get("OUTSIZE_HISTORY")
    if chosen_path == "":
        return InMemoryHistory()
    state_folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return _HistoryFile(Path(chosen_path or state_folder / "outsize" / _FILE_NAME), warn)


class _HistoryFile(History):
    """Unlike prompt_toolkit's own, it is private and bounded, and survives a full disk."""

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        super().__init__()
        self._path = path
        self._warn = warn

    def load_history_strings(self) -> Iterator[str]:
        with suppress(OSError):
            for line in reversed(self._latest_lines()):
                with suppress(ValueError, RecursionError):
                    if isinstance(text := json.loads(line), str):
                        yield text

    def store_string(self, string: str) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with open(self._path, "ab", opener=_open_privately) as file:
                if file.tell() > 2 * _KEPT_BYTES:
                    kept_lines = self._latest_lines()
                    file.truncate(0)
                    file.writelines(kept_lines)
                file.write(json.dumps(string).encode() + b"\n")
        except OSError as error:
            self._warn(f"The history cannot be kept in {self._path}: {error.strerror}.")

    def _latest_lines(self) -> list[bytes]:
        with self._path.open("rb") as file:
            if file.seek(max(0, self._path.stat().st_size - _KEPT_BYTES)):
                file.readline()  # It starts in the middle.
            return file.read(_KEPT_BYTES).splitlines(keepends=True)


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
