"""The folder that training writes to."""

import json
import math
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from outsize.checkpoint.atomic_io import NOT_CONTENT, write_json, writing
from outsize.checkpoint.source import read_json
from outsize.checkpoint.weight_files import write_through
from outsize.errors import InputError
from outsize.train.checkpoints import VERSION, Checkpoints, require_version
from outsize.train.export import DRAFT_FOLDER
from outsize.train.offload.state_store import WORKING_FILE
from outsize.train.ranks import TrainRanks

_MARK, _LOCK = "training.json", ".lock"
_KIND = "outsize training"
_NOT_CONTENT = {_LOCK, f".{_MARK}.draft", *NOT_CONTENT}


class OutputFolder:
    """It is ours if it has our mark, and free if it is empty. Only the first rank changes it."""

    def __init__(self, path: str | Path, writer: str = "outsize train") -> None:
        self._writer = writer
        self.path = Path(path).expanduser().absolute()
        self.checkpoints, self._metrics = (
            Checkpoints(self.path / "checkpoints"),
            self.path / "metrics.jsonl",
        )

    def check(self) -> dict[str, Any]:
        """What its mark says."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, and training needs a folder.")
        try:
            names = (
                sorted({path.name for path in self.path.iterdir()} - _NOT_CONTENT)
                if self.path.exists()
                else []
            )
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from None
        mark = read_json(self.path / _MARK) if _MARK in names else {}
        if names and mark.get("kind") != _KIND:
            raise InputError(
                f"{self.path} holds something else ({names[0]}). Choose an empty or new folder."
            )
        if mark:
            require_version(self.path / _MARK, mark)
        if (writer := mark.get("writer", self._writer)) != self._writer:
            raise InputError(
                f"{self.path} holds a run of {writer}, which this would replace. Choose another folder."
            )
        return mark

    @contextmanager
    def claimed(
        self, ranks: TrainRanks, source: Path, *, must_be_new: bool = False
    ) -> Iterator[None]:
        """For this job alone, seen by all of its ranks, and rid of what a killed one left."""
        token = ranks.gather(secrets.token_hex(8))[0]
        with ExitStack() as stack:
            if self.path.exists() and self.path.samefile(source):
                raise InputError(
                    f"{self.path} is the model that training starts from, which is never written."
                )
            if ranks.place.rank == 0:
                if self.check() and must_be_new:
                    raise InputError(f"Another process has begun to train into {self.path}.")
                try:
                    self.path.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(FileLock(self.path / _LOCK, timeout=0))
                except Timeout:
                    raise InputError(f"Another process is training into {self.path}.") from None
                except OSError as error:
                    raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from None
                self.note(token=token)
                with writing(self.path):
                    (self.checkpoints.folder / WORKING_FILE).unlink(missing_ok=True)
                    shutil.rmtree(self.path / DRAFT_FOLDER, ignore_errors=True)
                    self.checkpoints.tidy()
            ranks.barrier()
            if (
                not (self.path / _MARK).exists()
                or read_json(self.path / _MARK).get("token") != token
            ):
                raise InputError(
                    f"{self.path} is not the same folder on every host. Put it on a shared file system."
                )
            ranks.barrier()
            yield

    def lacks_checkpoint(self) -> InputError:
        return InputError(
            f"{self.path} holds a finished model, and no checkpoint to go on from. Choose another folder."
        )

    def note(self, **fields: Any) -> None:
        with writing(self.path):
            write_json(
                self.path / _MARK,
                self.check() | {"kind": _KIND, "version": VERSION, "writer": self._writer} | fields,
            )

    def metrics(self) -> Iterator[dict[str, Any]]:
        """A line that a crash cut short is left out."""
        with suppress(FileNotFoundError), self._metrics.open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError, KeyError):
                    if isinstance((fields := json.loads(line))["step"], int):
                        yield fields

    def rewind_metrics(self, step: int) -> None:
        """Later steps are about to be taken again."""
        draft = self.path / ".metrics.draft"
        with writing(self.path):
            with draft.open("w") as file:
                file.writelines(
                    json.dumps(fields) + "\n" for fields in self.metrics() if fields["step"] <= step
                )
                write_through(file)
            draft.replace(self._metrics)

    def add_metrics(self, fields: Mapping[str, Any]) -> None:
        with writing(self.path), self._metrics.open("a") as file:
            file.write(json.dumps({name: finite(value) for name, value in fields.items()}) + "\n")
            write_through(file)


def finite(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
