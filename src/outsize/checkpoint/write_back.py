"""Keeps what is being written from piling up in the page cache.

A container's memory limit counts dirty pages, so every long write is synced to disk at intervals.
"""

import os
import sys
from typing import IO, Any

from outsize.utils.units import MiB

MAX_DIRTY_BYTES = 32 * MiB
"""How much may be written to a file before it is synced."""


def write_through(file: IO[Any], *, keep_cached: bool = False) -> None:
    """Sync a file to disk and, unless `keep_cached`, drop its pages from the page cache."""
    file.flush()
    os.fsync(file.fileno())
    if sys.platform == "linux" and not keep_cached:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class SyncingWriter:
    """Writes to an open file, and syncs it after each `MAX_DIRTY_BYTES`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._dirty_bytes = 0

    def write(self, data: bytes | memoryview) -> None:
        """Write `data` at the file's position."""
        self._dirty_bytes += self._file.write(data)
        if self._dirty_bytes >= MAX_DIRTY_BYTES:
            self.sync()

    def sync(self) -> None:
        """Sync the file to disk, and drop its pages from the page cache."""
        write_through(self._file)
        self._dirty_bytes = 0
