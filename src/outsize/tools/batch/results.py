"""The file of results, which gets a line of JSON for each row as that row ends.

Each line's `job` is `VERSION-INPUT-SETTINGS-MODEL`: the format's version, and digests of what made
the line. So the file alone says whether a run may continue it, wherever it has been copied.
"""

import contextlib
import hashlib
import io
import json
import os
import shutil
import sys
import tempfile
import time
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from outsize.errors import InputError, OutsizeError
from outsize.utils.units import MiB

FORMAT_VERSION = 2
"""In version 1, messages reached the chat template verbatim, and `text` held any reasoning too.
Its input was UTF-8 or UTF-16, and a row could set no system message or schema."""
DIGEST_CHARACTERS = 8

# What the results come from if a digest differs, in the order of the digests in `job`.
_MISMATCH_WORDS = ("another input", "other settings", "another model")
_MAX_LINE_BYTES = 16 * MiB
_MAX_POSITION = 2**30 - 1  # It bounds the RAM that a damaged line can make the bit set take.
_LINE_START = b'{"id": '
_UNICODE_LINE_BREAKS = "\x85\u2028\u2029"  # Some readers end a line at these.
_SYNC_INTERVAL_SECONDS = 1


class ResultsChangedError(OutsizeError):
    """Another program has changed the results file of a running job."""


def digest(value: Any) -> str:
    """Return a short digest of a value that JSON can hold."""
    text = json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:DIGEST_CHARACTERS]


def holds_results(path: Path) -> bool:
    """Return whether there is a file at `path` that starts as results do."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_LINE_START)) == _LINE_START
    return False


class ResultsFile:
    """A results file, locked for this process. It is read at once, and unchanged until `begin`.

    A row is known by its position in the input, from 1. `position in results` says whether the
    row has a result. Use it in a `with` block.
    """

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self.path = path
        self._warn = warn
        self.num_completed = 0
        self.num_failed = 0
        self._positions = _BitSet()
        self._deletes_on_exit = not path.exists()  # A job that never begins leaves no file.
        self._earlier_job: list[str] = []  # The parts of `job` in the lines that were there.
        self._job = ""
        self._whole_lines_bytes = 0
        self._synced_at = 0.0

        if path.exists() and not path.is_file():
            raise InputError(
                f"{path} is not a file, and results have to go to one, so that a job can continue."
            )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b", buffering=0)
        except OSError as error:
            raise InputError(f"Cannot write to {path}: {error.strerror}.") from None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._file.close)
            self._lock()
            self._read_earlier_results()
            on_failure.pop_all()

    @property
    def version(self) -> int:
        """Return the version of the results that were there, which later rows must keep to."""
        return 1 if self._earlier_job[:1] == ["1"] else FORMAT_VERSION

    @property
    def num_rows(self) -> int:
        """Return how many rows have a result, whether it is an answer or an error."""
        return self.num_completed + self.num_failed

    def __contains__(self, position: int) -> bool:
        return position in self._positions

    def check(self, *digests: str) -> None:
        """Raise unless the results that were there come from the same job.

        It takes the digests of the input, the settings and the model, or only the first few.
        """
        earlier_digests = self._earlier_job[1:]
        for words, ours, earlier in zip(_MISMATCH_WORDS, digests, earlier_digests, strict=False):
            if ours != earlier:
                raise self._refusal(f"holds results from {words}")

    def begin(self, *digests: str) -> None:
        """Check all three digests, and get the file ready for more lines."""
        self.check(*digests)
        self._job = "-".join([str(self.version), *digests])
        self._deletes_on_exit = False
        with self._writing():
            self._require_in_place()
            self._file.truncate(self._whole_lines_bytes)
            self._file.seek(max(0, self._whole_lines_bytes - 1))
            last_byte = self._file.read(1)
            if last_byte not in (b"", b"\n"):
                self._whole_lines_bytes += self._file.write(b"\n")

    def add(self, position: int, row_id: Any, outcome: dict[str, Any]) -> None:
        """Append a row's result. `outcome` has the fields of its answer, or an "error"."""
        line = _encode_line({"id": row_id, **outcome, "row": position, "job": self._job})
        unwritten = line
        with self._writing():
            self._require_in_place()
            while unwritten:
                num_written = self._file.write(unwritten)
                unwritten = unwritten[num_written:]
            self._whole_lines_bytes += len(line)
            if time.monotonic() - self._synced_at > _SYNC_INTERVAL_SECONDS:
                os.fsync(self._file.fileno())
                self._synced_at = time.monotonic()
        self._count(position, has_failed="error" in outcome)

    def finish(self) -> None:
        """Make sure that every result is on the disk, under the file's name."""
        with self._writing():
            self._require_in_place()
            os.fsync(self._file.fileno())

    def in_input_order(self, num_rows: int) -> Iterator[dict[str, Any]]:
        """Yield the result of each row of a finished job. It takes 8 bytes of RAM a row."""
        offsets = array("q", [0]) * num_rows
        with open(self._file.fileno(), "rb", closefd=False) as file:
            offset = file.seek(0)
            for line in file:
                if line.strip() and (position := json.loads(line)["row"]) <= num_rows:
                    offsets[position - 1] = offset
                offset += len(line)
            for offset in offsets:
                file.seek(offset)
                yield json.loads(file.readline())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file, contextlib.suppress(OSError):
            os.fsync(self._file.fileno())
            if self._deletes_on_exit:
                self.path.unlink()

    def _require_in_place(self) -> None:
        """Put the file back if it has been deleted or moved. Raise if it has been changed."""
        status = os.fstat(self._file.fileno())
        if status.st_size < self._whole_lines_bytes:
            raise ResultsChangedError(
                f"Another program cut {self.path} short while the batch was running. "
                "The same command answers the missing rows again."
            )
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._move_to(self.path.open("a+b", buffering=0))
            self._warn(f"{self.path} was deleted or moved, so it has been written again.")
        elif not os.path.samestat(status, self.path.stat()):
            descriptor, name = tempfile.mkstemp(".jsonl", f"{self.path.stem}-", self.path.parent)
            self._move_to(io.FileIO(descriptor, "r+"))
            raise ResultsChangedError(
                f"Another program replaced {self.path} while the batch was running. "
                f"The results so far are in {name}. To continue, give that to -o."
            )

    def _move_to(self, new_file: io.FileIO) -> None:
        """Copy the results to another file, and go on in that one."""
        self._file.seek(0)
        with open(new_file.fileno(), "ab", closefd=False) as copy:
            shutil.copyfileobj(self._file, copy)
        self._file.close()
        self._file = new_file
        self._lock()

    def _lock(self) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another process is writing to {self.path}.") from None
            except OSError:  # Some network file systems have no locks.
                pass

    def _read_earlier_results(self) -> None:
        """Count the results in the file, and find where its last whole line ends."""
        with self.path.open("rb") as file:
            lines = iter(lambda: file.readline(_MAX_LINE_BYTES), b"")
            for line_number, line in enumerate(lines, start=1):
                is_last = not file.peek(1)
                if is_last and _is_cut_short(line):
                    return
                if line.strip():
                    self._read_line(line_number, line)
                self._whole_lines_bytes += len(line)

    def _read_line(self, line_number: int, line: bytes) -> None:
        """Count an earlier result, or refuse a line that is none, or that is of another job."""
        try:
            result = json.loads(line)
            job = result["job"].split("-")
            position = result["row"]
            is_newer = job[0].isdigit() and int(job[0]) > FORMAT_VERSION
            is_ours = not is_newer and self._is_same_job(job) and 0 < position <= _MAX_POSITION
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            is_newer = False
            is_ours = False
        if is_newer:
            raise self._refusal("was written by a newer outsize")
        if not is_ours:
            raise self._refusal(
                f"has something on line {line_number} that is no result of this job"
            )
        self._earlier_job = job
        self._count(position, has_failed="error" in result)

    def _is_same_job(self, job: list[str]) -> bool:
        """Return whether a line's `job` is that of the lines above it, or a well-formed first."""
        if self._earlier_job:
            return job == self._earlier_job
        return len(job) == 1 + len(_MISMATCH_WORDS)

    def _count(self, position: int, *, has_failed: bool) -> None:
        self._positions.add(position)
        if has_failed:
            self.num_failed += 1
        else:
            self.num_completed += 1

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"{self.path} {cause}. Give -o another name, or remove it to start again."
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Turn a failure to write into an error that names the file."""
        try:
            yield
        except OSError as error:
            raise OutsizeError(f"Cannot write to {self.path}: {error.strerror}.") from None


class _BitSet:
    """A set of whole numbers at one bit each, since a batch may have millions of rows."""

    def __init__(self) -> None:
        self._bytes = bytearray()

    def add(self, number: int) -> None:
        """Put a number in the set."""
        index, bit = divmod(number, 8)
        if index >= len(self._bytes):
            self._bytes += bytes(index + 1 - len(self._bytes))
        self._bytes[index] |= 1 << bit

    def __contains__(self, number: int) -> bool:
        index, bit = divmod(number, 8)
        return index < len(self._bytes) and bool(self._bytes[index] & (1 << bit))


def _encode_line(result: dict[str, Any]) -> bytes:
    """Return a result as UTF-8 JSON that every reader takes for one line."""
    text = json.dumps(result, ensure_ascii=False)
    for character in _UNICODE_LINE_BREAKS:
        text = text.replace(character, f"\\u{ord(character):04x}")
    return text.encode(errors="backslashreplace") + b"\n"


def _is_cut_short(line: bytes) -> bool:
    """Return whether a last line is the start of a result, as a killed process leaves it."""
    if line.endswith(b"\n"):
        return False
    start = line.rstrip(b"\0")[: len(_LINE_START)]  # A crash may leave zeros at a file's end.
    return _LINE_START.startswith(start) and not _is_json(line)


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
