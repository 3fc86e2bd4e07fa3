"""The folder in which --prompt-cache keeps its entries, for any number of models and processes.

An entry is one file: its bytes, and then the CRC-32 of its name and those bytes. Its time of
modification is its rank, and the entries of the lowest rank are the first to be evicted.
"""

import heapq
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from outsize.checkpoint.write_back import SyncingWriter
from outsize.utils.integers import round_up

FOLDER_NAME = "prompt-cache"

_CHECKSUM_BYTES = 4
_DISK_BLOCK_BYTES = 4096
_EVICTED_AT_ONCE = 1024  # It bounds the RAM that sorting a large folder takes.


class DamagedEntry(Exception):
    """An entry was missing, or was not what had been written. It has been removed."""


class _Listed(NamedTuple):
    """A file in the folder. They sort by rank."""

    rank: int
    disk_bytes: int
    path: str


class PromptCacheDir:
    """Reads, writes and evicts entries. Only their owner can read them."""

    def __init__(self, scratch: Path) -> None:
        self.folder = scratch / FOLDER_NAME
        self._free_bytes = 0
        """How much `make_room` found that may still be written."""

    def disk_bytes(self) -> int:
        """Return what all entries take."""
        return sum(entry.disk_bytes for entry in self._list())

    def clear(self) -> None:
        """Delete every entry."""
        shutil.rmtree(self.folder)

    def has(self, name: str) -> bool:
        """Return whether an entry exists."""
        return (self.folder / name).exists()

    def set_rank(self, name: str, rank: int) -> bool:
        """Give an entry a new rank, which is a time in nanoseconds. Return False if it is gone."""
        try:
            os.utime(self.folder / name, ns=(rank, rank))
        except FileNotFoundError:
            return False
        return True

    def make_room(self, num_bytes: int, *, max_bytes: int, below_rank: int) -> None:
        """Evict entries of lower rank until `num_bytes` more would fit, or none of them is left."""
        self._free_bytes = max_bytes - self.disk_bytes()
        while self._free_bytes < num_bytes:
            evictable = (entry for entry in self._list() if entry.rank < below_rank)
            lowest = heapq.nsmallest(_EVICTED_AT_ONCE, evictable)
            if not lowest:
                return
            for entry in lowest:
                if self._free_bytes < num_bytes:
                    Path(entry.path).unlink(missing_ok=True)
                    self._free_bytes += entry.disk_bytes

    def write(self, name: str, parts: Iterable[memoryview], *, num_bytes: int, rank: int) -> None:
        """Add an entry of `num_bytes`, if `make_room` has left enough. It appears whole or not."""
        if entry_disk_bytes(num_bytes) > self._free_bytes:
            return
        self._free_bytes -= entry_disk_bytes(num_bytes)
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # One that a killed process leaves behind is evicted like any entry.
        descriptor, unfinished = tempfile.mkstemp(dir=self.folder, suffix=".draft")
        try:
            with os.fdopen(descriptor, "wb") as file:
                writer = SyncingWriter(file)
                checksum = zlib.crc32(name.encode())
                for part in parts:
                    checksum = zlib.crc32(part, checksum)
                    writer.write(part)
                writer.write(checksum.to_bytes(_CHECKSUM_BYTES, "little"))
                writer.sync()
            os.utime(unfinished, ns=(rank, rank))
            Path(unfinished).replace(self.folder / name)
        finally:
            Path(unfinished).unlink(missing_ok=True)

    @contextmanager
    def reading(self, name: str) -> Iterator[Callable[[memoryview], None]]:
        """Yield a function that fills a buffer with an entry's next bytes.

        The block must read all of them, and none can be trusted until it has ended.
        """
        checksum = zlib.crc32(name.encode())

        def read_into(buffer: memoryview) -> None:
            nonlocal checksum
            file.readinto(buffer)
            checksum = zlib.crc32(buffer, checksum)

        try:
            with (self.folder / name).open("rb") as file:
                yield read_into
                rest = file.read(_CHECKSUM_BYTES + 1)
            is_whole = rest == checksum.to_bytes(_CHECKSUM_BYTES, "little")
        except OSError:
            is_whole = False
        if not is_whole:
            with suppress(OSError):
                (self.folder / name).unlink()
            raise DamagedEntry(name)

    def _list(self) -> Iterator[_Listed]:
        if not self.folder.is_dir():
            return
        with os.scandir(self.folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # Another process has evicted it.
                    status = entry.stat()
                    disk_bytes = round_up(status.st_size, _DISK_BLOCK_BYTES)
                    yield _Listed(status.st_mtime_ns, disk_bytes, entry.path)


def entry_disk_bytes(num_bytes: int) -> int:
    """Return the disk space of an entry that holds `num_bytes`."""
    return round_up(num_bytes + _CHECKSUM_BYTES, _DISK_BLOCK_BYTES)
