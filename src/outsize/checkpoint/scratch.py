"""A file for what does not fit in memory."""

import io
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from outsize.checkpoint.files import WeightFile
from outsize.errors import OutsizeError
from outsize.units import MiB

_DIRTY_BYTES = 32 * MiB


class ScratchFile(WeightFile):
    """It is sparse and has no name, so it vanishes however the process ends. Any thread may read, and one may write."""

    def __init__(self, folder: Path, num_bytes: int, *, keep_cached: bool = False) -> None:
        self._folder, self._keep_cached, self._dirty_bytes = folder, keep_cached, 0
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                file.truncate(num_bytes)
                super().__init__(f"a scratch file in {folder}", io.FileIO(os.dup(file.fileno()), "r+"))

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

    def flush(self) -> None:
        """A container's limit counts dirty pages, so they must not pile up."""
        self._dirty_bytes = 0
        with self._writing():
            os.fsync(self.descriptor)
            if sys.platform == "linux" and not self._keep_cached:
                os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def disk_bytes(self) -> int:
        status = os.fstat(self.descriptor)
        return status.st_size if sys.platform == "win32" else status.st_blocks * 512

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutsizeError(f"Cannot write to {self._folder}: {error.strerror}. Choose another --scratch.") from None
