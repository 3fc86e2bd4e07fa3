"""An output folder that is complete or absent."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from outsize.checkpoint.atomic_io import NOT_CONTENT, sync_folder, writing
from outsize.checkpoint.weight_files import write_through
from outsize.errors import InputError

_SUFFIX = ".converting"


class StagedOutput:
    """A new folder is written beside its place, and renamed.

    One that exists may be a mount point or someone's working directory, so it is filled from within, config last.
    """

    def __init__(self, out: Path) -> None:
        self.out = out.expanduser().resolve()
        self._check()
        self._home = (
            self.out / _SUFFIX
            if self.out.exists()
            else self.out.with_name(f".{self.out.name}{_SUFFIX}")
        )
        self.folder = self._home / "model"

    def _check(self) -> None:
        try:
            names = {path.name for path in self.out.iterdir()} - {_SUFFIX, *NOT_CONTENT}
        except FileNotFoundError:
            return
        except OSError as error:
            raise InputError(
                f"Cannot use {self.out} as --out: {error.strerror}. Choose an empty or new folder."
            ) from None
        if names:
            raise InputError(
                f"{self.out} holds something else ({min(names)}). Choose an empty or new folder."
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """For this process alone, and rid of what a killed one left. Nothing stays but what `publish` moved."""
        with ExitStack() as stack:
            try:
                self._home.mkdir(parents=True, exist_ok=True)
                lock = FileLock(self._home / "lock", timeout=0)
                lock.acquire()
                stack.callback(self._remove, lock)
                shutil.rmtree(self.folder, ignore_errors=True)
                self.folder.mkdir()
            except Timeout:
                raise InputError(f"Another process is converting into {self.out}.") from None
            except OSError as error:
                raise InputError(
                    f"Cannot write to {self.out}: {error.strerror}. Choose another --out."
                ) from None
            yield

    def _remove(self, lock: BaseFileLock) -> None:
        shutil.rmtree(self._home, ignore_errors=True)
        lock.release()
        with suppress(OSError):  # Windows could not remove the lock while it was held
            self._home.rmdir()

    def publish(self) -> None:
        with writing(self.out):
            paths = sorted(self.folder.iterdir(), key=lambda path: path.name == "config.json")
            for path in paths:
                with path.open("r+b") as file:
                    write_through(file)
            sync_folder(self.folder)
            self._check()
            if self.out.exists():
                for path in paths:
                    path.replace(self.out / path.name)
            else:
                self.folder.rename(self.out)
            sync_folder(self._home.parent)
