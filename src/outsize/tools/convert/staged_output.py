"""An output folder that is either complete or absent, however the conversion ends."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from outsize.checkpoint.atomic_io import sync_folder, writing
from outsize.checkpoint.weight_files import write_through
from outsize.errors import InputError
from outsize.utils.output_folder import list_contents, lock_folder, preparing, require_empty

_STAGING_SUFFIX = ".converting"


class StagedOutput:
    """Collects a model's files in `folder`, and moves them to `out` once they are all written.

    If `out` does not exist, `folder` is beside it, and is renamed. An `out` that exists may be a
    mount point or someone's working directory, so it is filled from within, with the config last.

    If `only` names one of the files, `out` becomes that file.
    """

    def __init__(self, out: Path, only: str | None = None) -> None:
        self._only = only
        self.out = out.expanduser().resolve()
        self._require_empty()
        if self.out.exists():
            self._staging = self.out / _STAGING_SUFFIX
        else:
            self._staging = self.out.with_name(f".{self.out.name}{_STAGING_SUFFIX}")
        self.folder = self._staging / "model"

    def _require_empty(self) -> None:
        if self._only and self.out.exists():
            raise InputError(f"{self.out} exists already. Remove it, or choose another --out.")
        require_empty(self.out, list_contents(self.out, ignored=[_STAGING_SUFFIX]))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the output for this process, and clear away what a killed one left.

        When the block ends, nothing stays but what `publish` moved.
        """
        with (
            ExitStack() as after_unlocking,
            lock_folder(self.out, self._staging / "lock", "converting"),
        ):
            # Windows cannot remove the lock file, or its folder, while the lock is held.
            after_unlocking.callback(self._remove_staging_if_empty)
            try:
                with preparing(self.out):
                    shutil.rmtree(self.folder, ignore_errors=True)
                    self.folder.mkdir()
                yield
            finally:
                shutil.rmtree(self._staging, ignore_errors=True)

    def _remove_staging_if_empty(self) -> None:
        with suppress(OSError):
            self._staging.rmdir()

    def publish(self) -> None:
        """Flush the files in `folder` to disk, and move them to `out`."""
        with writing(self.out):
            config_last = sorted(self.folder.iterdir(), key=lambda path: path.name == "config.json")
            for path in config_last:
                with path.open("r+b") as file:
                    write_through(file)
            sync_folder(self.folder)
            self._require_empty()
            if self._only:
                (self.folder / self._only).rename(self.out)
            elif self.out.exists():
                for path in config_last:
                    path.replace(self.out / path.name)
            else:
                self.folder.rename(self.out)
            sync_folder(self._staging.parent)
