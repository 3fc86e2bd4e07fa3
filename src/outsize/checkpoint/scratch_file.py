"""A file for what does not fit in memory."""

import errno
import io
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from outsize.checkpoint.weight_files import WeightFile, write_through
from outsize.errors import OutsizeError
from outsize.utils.units import MiB

_DIRTY_BYTES = 32 * MiB


class ScratchFile(WeightFile):
    """It is sparse and, unless given a `name`, vanishes however the process ends. Any thread may read and write."""

    def __init__(
        self, folder: Path, num_bytes: int, *, keep_cached: bool = False, name: str | None = None
    ) -> None:
        self._folder, self._keep_cached, self._dirty_bytes = folder, keep_cached, 0
        self.location = folder / name if name else None
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)
            with (
                self.location.open("w+b")
                if self.location
                else tempfile.TemporaryFile(dir=folder) as file
            ):
                file.truncate(num_bytes)
                path = str(self.location or f"a scratch file in {folder}")
                super().__init__(path, io.FileIO(os.dup(file.fileno()), "r+"))

    def reserve(self, offset: int, num_bytes: int) -> None:
        """Takes the space now, so that a full disk shows early, and direct writes need not wait for each other."""
        if sys.platform == "linux" and num_bytes and self._direct:
            with self._writing():
                os.posix_fallocate(self.descriptor, offset, num_bytes)

    def write(self, offset: int, data: torch.Tensor) -> None:
        """`data` is a run of bytes."""
        view = data.numpy().data
        self._dirty_bytes += len(view)
        with self._writing(), self._seeking:
            self._file.seek(offset)
            while view:
                view = view[self._file.write(view) :]
        if self._dirty_bytes >= _DIRTY_BYTES:
            self.flush()

    def write_direct(self, offset: int, data: torch.Tensor) -> None:
        """Whole pages, from page-aligned memory, past the page cache where the file system allows."""
        done = 0
        if direct := self._direct:
            with self._writing():
                try:
                    done = os.pwrite(direct.fileno(), data.numpy().data, offset)
                except OSError as error:
                    if error.errno != errno.EINVAL:
                        raise
        if done < len(data):
            self.write(offset + done, data[done:])

    def flush(self) -> None:
        self._dirty_bytes = 0
        with self._writing():
            write_through(self._file, keep_cached=self._keep_cached)

    def disk_bytes(self) -> int:
        status = os.fstat(self.descriptor)
        return status.st_size if sys.platform == "win32" else status.st_blocks * 512

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = "" if self.location else " Choose another --scratch."
            raise OutsizeError(
                f"Cannot write to {self._folder}: {error.strerror}.{advice}"
            ) from None
