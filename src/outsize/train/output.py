"""The folder that training writes to: its marker file, its checkpoints and its metrics."""

import json
import math
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from outsize.checkpoint.atomic_io import write_json, writing
from outsize.checkpoint.source import read_json
from outsize.checkpoint.weight_files import write_through
from outsize.errors import InputError
from outsize.train.checkpoints import VERSION, Checkpoints, require_version
from outsize.train.export import STAGING_FOLDER
from outsize.train.offload.state_file import WORKING_FILE
from outsize.train.ranks import TrainRanks
from outsize.utils.output_folder import list_contents, lock_folder, require_empty

_MARKER_FILE = "training.json"
_MARKER_KIND = "outsize training"
_LOCK_FILE = ".lock"
# All that a job leaves if it is killed before its marker is in place.
_LEFTOVER_FILES = (_LOCK_FILE, f".{_MARKER_FILE}.draft")


class OutputFolder:
    """A folder that training may write to, because it is empty or has our marker file.

    `writer` names the command or class that trains. One never replaces the work of another. Only
    the first rank may change the folder.
    """

    def __init__(self, path: str | Path, writer: str = "outsize train") -> None:
        self.path = Path(path).expanduser().absolute()
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self._writer = writer
        self._marker_path = self.path / _MARKER_FILE
        self._metrics_path = self.path / "metrics.jsonl"

    def check(self) -> dict[str, Any]:
        """Return the marker's fields, or none if the folder is empty or new.

        Raise `InputError` if the folder is not ours to write to.
        """
        if not self.path.exists():
            return {}
        if not self.path.is_dir():
            raise InputError(f"{self.path} is a file, and training needs a folder.")
        contents = list_contents(self.path, ignored=_LEFTOVER_FILES)
        marker = read_json(self._marker_path) if _MARKER_FILE in contents else {}
        if marker.get("kind") != _MARKER_KIND:
            require_empty(self.path, contents)
            return {}
        require_version(self._marker_path, marker)
        writer = marker.get("writer", self._writer)
        if writer != self._writer:
            raise InputError(
                f"{self.path} holds a run of {writer}, which this would replace. "
                "Choose another folder."
            )
        return marker

    @contextmanager
    def claimed(
        self, ranks: TrainRanks, source: Path, *, must_be_new: bool = False
    ) -> Iterator[None]:
        """Lock the folder for this job, and clear away what a killed job left.

        `source` is the folder of the model that training starts from. Every rank must make this
        call, which also checks that they all see the same folder.
        """
        job_token = ranks.gather(secrets.token_hex(8))[0]
        if self.path.exists() and self.path.samefile(source):
            raise InputError(
                f"{self.path} is the model that training starts from, which is never written."
            )
        with ExitStack() as stack:
            if ranks.place.rank == 0:
                marker = self.check()
                if marker and must_be_new:
                    raise InputError(f"Another process has begun to train into {self.path}.")
                stack.enter_context(lock_folder(self.path, self.path / _LOCK_FILE, "training"))
                self.note(token=job_token)
                self._remove_leftovers()
            ranks.barrier()
            self._require_token(job_token)
            ranks.barrier()
            yield

    def _remove_leftovers(self) -> None:
        with writing(self.path):
            (self.checkpoints.folder / WORKING_FILE).unlink(missing_ok=True)
            shutil.rmtree(self.path / STAGING_FOLDER, ignore_errors=True)
            self.checkpoints.remove_stale()

    def _require_token(self, job_token: str) -> None:
        """Raise `InputError` unless this rank sees the marker that the first rank just wrote."""
        marker = read_json(self._marker_path) if self._marker_path.exists() else {}
        if marker.get("token") != job_token:
            raise InputError(
                f"{self.path} is not the same folder on every host. Put it on a shared file system."
            )

    def lacks_checkpoint(self) -> InputError:
        """Return the error for a folder whose run cannot be resumed."""
        return InputError(
            f"{self.path} holds a finished model, and no checkpoint to go on from. "
            "Choose another folder."
        )

    def note(self, **fields: Any) -> None:
        """Add `fields` to the marker file, which is created if it is missing."""
        identity = {"kind": _MARKER_KIND, "version": VERSION, "writer": self._writer}
        with writing(self.path):
            write_json(self._marker_path, self.check() | identity | fields)

    def metrics(self) -> Iterator[dict[str, Any]]:
        """Yield the metrics of each recorded step, leaving out any line that a crash cut short."""
        with suppress(FileNotFoundError), self._metrics_path.open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError, KeyError):
                    fields = json.loads(line)
                    if isinstance(fields["step"], int):
                        yield fields

    def rewind_metrics(self, step: int) -> None:
        """Drop the metrics of the steps after `step`, which are about to be taken again."""
        temporary = self.path / ".metrics.draft"
        with writing(self.path):
            with temporary.open("w") as file:
                for fields in self.metrics():
                    if fields["step"] <= step:
                        file.write(json.dumps(fields) + "\n")
                write_through(file)
            temporary.replace(self._metrics_path)

    def add_metrics(self, fields: Mapping[str, Any]) -> None:
        """Append one step's metrics, and wait until they are on disk."""
        line = json.dumps({name: finite(value) for name, value in fields.items()})
        with writing(self.path), self._metrics_path.open("a") as file:
            file.write(line + "\n")
            write_through(file)


def finite(value: Any) -> Any:
    """Return `value`, or None if it is NaN or infinite, which JSON cannot hold."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
