"""A file to write and read back what does not fit in memory."""

import errno
import io
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import torch

from outsize.checkpoint.weight_files import WeightFile
from outsize.checkpoint.write_back import MAX_DIRTY_BYTES as _DIRTY_BYTES
from outsize.checkpoint.write_back import write_through
from outsize.errors import OutsizeError

_STAT_BLOCK_BYTES = 512
"""The unit of `st_blocks`, whatever the file system's own blocks are."""


class ScratchFile(WeightFile):
    """A sparse file of `num_bytes` in `folder`, which any thread may read and write.

    Unless it is given a `name`, it vanishes however the process ends. With `keep_cached`, what is
    written stays in the page cache once it has been synced.
    """

    def __init__(
        self, folder: Path, num_bytes: int, *, keep_cached: bool = False, name: str | None = None
    ) -> None:
        self.location = folder / name if name else None
        self._folder = folder
        self._keep_cached = keep_cached
        self._dirty_bytes = 0
        description = str(self.location or f"a scratch file in {folder}")
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)
            with self._create() as file:
                file.truncate(num_bytes)
                unbuffered = io.FileIO(os.dup(file.fileno()), "r+")
                super().__init__(description, unbuffered)

    def _create(self) -> IO[bytes]:
        if self.location:
            return self.location.open("w+b")
        return tempfile.TemporaryFile(dir=self._folder)

    def reserve(self, offset: int, num_bytes: int) -> None:
        """Allocate a range on disk.

        A full disk then shows early, and direct writes need not wait for each other.
        """
        if sys.platform == "linux" and num_bytes and self._direct_file:
            with self._writing():
                os.posix_fallocate(self.descriptor, offset, num_bytes)

    def write(self, offset: int, data: torch.Tensor) -> None:
        """Write `data`, a flat tensor of bytes, through the page cache."""
        remaining = data.numpy().data
        self._dirty_bytes += len(remaining)
        with self._writing(), self._seek_lock:
            self._file.seek(offset)
            while remaining:
                written_bytes = self._file.write(remaining)
                remaining = remaining[written_bytes:]
        if self._dirty_bytes >= _DIRTY_BYTES:
            self.flush()

    def write_direct(self, offset: int, data: torch.Tensor) -> None:
        """Write whole pages from page-aligned memory, past the page cache if possible."""
        written_bytes = 0
        direct_file = self._direct_file
        if direct_file:
            with self._writing():
                try:
                    written_bytes = os.pwrite(direct_file.fileno(), data.numpy().data, offset)
                except OSError as error:
                    if error.errno != errno.EINVAL:  # That is how direct I/O is refused.
                        raise
        if written_bytes < len(data):
            self.write(offset + written_bytes, data[written_bytes:])

    def flush(self) -> None:
        """Sync what has been written to disk."""
        self._dirty_bytes = 0
        with self._writing():
            write_through(self._file, keep_cached=self._keep_cached)

    def disk_bytes(self) -> int:
        """Return the space that the file takes on disk, which leaves out its holes."""
        status = os.fstat(self.descriptor)
        if sys.platform == "win32":
            return status.st_size
        return status.st_blocks * _STAT_BLOCK_BYTES

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Turn any `OSError` in the block into an `OutsizeError` that names the folder."""
        try:
            yield
        except OSError as error:
            advice = "" if self.location else " Choose another --scratch."
            raise OutsizeError(
                f"Cannot write to {self._folder}: {error.strerror}.{advice}"
            ) from None
