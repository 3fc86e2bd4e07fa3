"""The file of results: a JSON line for each row, written as the row ends.

Each line's `job` is `VERSION-INPUT-SETTINGS-MODEL`: the format's version, and digests of what made the line. So the
file alone says whether a run may continue it, wherever it has been copied.
"""

import contextlib
import hashlib
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from outsize.errors import InputError, OutsizeError
from outsize.utils.units import MiB

FORMAT_VERSION = 1
_PARTS = "another input", "other settings", "another model"
_MAX_LINE_BYTES = 16 * MiB
_LINE_START = b'{"id": '


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


class ResultsFile:
    """Reads what is there on opening, and changes nothing until `begin`."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_new = path, not path.exists()
        self._found_job: list[str] | None = None
        self._job, self._whole_bytes, self._synced_at = "", 0, 0.0
        self._done = bytearray()  # a bit for each row
        self.completed = self.failed = 0
        if not self._is_new and not path.is_file():
            raise InputError(
                f"{path} is not a file, and results have to go to one, so that a job can continue."
            )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b", buffering=0)
        except OSError as error:
            raise InputError(f"Cannot write to {path}: {error.strerror}.") from None
        with contextlib.ExitStack() as stack:
            stack.callback(self._file.close)
            self._lock()
            self._read()
            stack.pop_all()

    def _lock(self) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another process is writing to {self._path}.") from None
            except OSError:  # some network file systems have no locks
                pass

    def _read(self) -> None:
        with self._path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
                is_cut = not line.endswith(b"\n") and _LINE_START.startswith(
                    line.rstrip(b"\0")[: len(_LINE_START)]
                )
                if is_cut and not file.peek(1) and not _is_json(line):
                    return  # the process was killed while writing it
                if line.strip():
                    self._note_line(number, line)
                self._whole_bytes += len(line)

    def _note_line(self, number: int, line: bytes) -> None:
        try:
            result = json.loads(line)
            job, row = result["job"].split("-"), result["row"]
            if job[0].isdigit() and int(job[0]) > FORMAT_VERSION:
                raise self._refusal("was written by a newer outsize")
            if (
                len(job) != 1 + len(_PARTS)
                or job != (self._found_job or job)
                or not 0 < row < 1 << 30
            ):
                raise ValueError
        except InputError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise self._refusal(
                f"has something on line {number} that is no result of this job"
            ) from None
        self._found_job = job
        self._mark(row, failed="error" in result)

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"{self._path} {cause}. Give -o another name, or remove it to start again."
        )

    def _mark(self, row: int, failed: bool) -> None:
        self._done += bytes(max(0, row // 8 + 1 - len(self._done)))
        self._done[row // 8] |= 1 << row % 8
        self.completed, self.failed = self.completed + (not failed), self.failed + failed

    def __contains__(self, row: int) -> bool:
        return row // 8 < len(self._done) and bool(self._done[row // 8] >> row % 8 & 1)

    def check(self, *digests: str) -> None:
        """Takes those of the input, the settings and the model, or the first few."""
        for part, ours, theirs in zip(_PARTS, digests, (self._found_job or [])[1:], strict=False):
            if ours != theirs:
                raise self._refusal(f"holds results from {part}")

    def begin(self, *digests: str) -> None:
        self.check(*digests)
        self._job, self._is_new = "-".join([str(FORMAT_VERSION), *digests]), False
        with self._writing():
            self._file.truncate(self._whole_bytes)
            self._file.seek(max(0, self._whole_bytes - 1))
            if self._file.read(1) not in (b"", b"\n"):
                self._file.write(b"\n")

    def add(self, row: int, name: Any, outcome: dict[str, Any]) -> None:
        text = json.dumps({"id": name, **outcome, "row": row, "job": self._job}, ensure_ascii=False)
        for separator in "\x85\u2028\u2029":  # some readers end a line at these
            text = text.replace(separator, f"\\u{ord(separator):04x}")
        data = text.encode(errors="backslashreplace") + b"\n"
        with self._writing():
            while data:
                data = data[self._file.write(data) :]
            if time.monotonic() - self._synced_at > 1:
                os.fsync(self._file.fileno())
                self._synced_at = time.monotonic()
        self._mark(row, failed="error" in outcome)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutsizeError(f"Cannot write to {self._path}: {error.strerror}.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file, contextlib.suppress(OSError):
            os.fsync(self._file.fileno())
            if self._is_new:
                self._path.unlink()


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
