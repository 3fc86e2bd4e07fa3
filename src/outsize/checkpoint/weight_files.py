"""Reads byte ranges of weight files, through the page cache or past it (direct I/O)."""

import contextlib
import ctypes
import errno
import io
import os
import sys
import threading
from collections.abc import Iterable
from functools import cache
from typing import Self

import torch

from outsize.checkpoint.quant_layout import PackedExtent
from outsize.checkpoint.slabs import cut
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.checkpoint.write_back import write_through as write_through
from outsize.errors import OutsizeError
from outsize.utils.integers import round_up
from outsize.utils.units import MiB

ALIGNMENT = 4096
"""A page, in bytes. Direct I/O needs its offsets, lengths and memory to be multiples of it."""

_MAX_CELL_BYTES = 4
"""The widest element that any part of a packed extent has."""

_PLAIN_LOAD_BYTES = MiB
_PACKED_LOAD_BYTES = MiB // 8
"""A packed piece is smaller than a plain one, since it grows when it is decoded."""

_RWF_NOWAIT = 8


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def read_error(path: str, error: OSError) -> OutsizeError:
    """Return the error to raise when a weight file that was there cannot be read."""
    return OutsizeError(
        f"Cannot read {path}: {error.strerror}. Was it changed, or its disk removed?"
    )


class WeightFile:
    """An open weight file, from which any thread may read."""

    def __init__(self, path: str, file: io.FileIO | None = None) -> None:
        """Open `path`, or take over a `file` that is open already and use `path` in messages."""
        self.path = path
        try:
            self._file = file or io.FileIO(path)
        except OSError as error:
            raise read_error(path, error) from None
        self.descriptor = self._file.fileno()
        self._direct_file = self._open_direct()
        self._seek_lock = threading.Lock()
        self._version = None if self._file.writable() else self._current_version()

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        """Raise `OutsizeError` if another program has written to the file since it was opened."""
        if self._version and self._current_version() != self._version:
            raise OutsizeError(
                f"{self.path} was changed while its weights were being read. "
                "Start the job again once the file is whole."
            )

    def _open_direct(self) -> io.FileIO | None:
        """Open the file again for direct I/O, which network and overlay file systems may refuse."""
        is_writable = self._file.writable()
        mode = "r+" if is_writable else "r"
        with contextlib.suppress(OSError):
            if sys.platform == "linux":
                access = os.O_RDWR if is_writable else os.O_RDONLY
                descriptor = os.open(f"/proc/self/fd/{self.descriptor}", access | os.O_DIRECT)
                return io.FileIO(descriptor, mode)
            if sys.platform == "darwin":
                import fcntl

                file = io.FileIO(self.path, mode)
                fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
                return file
        return None

    @property
    def direct_descriptor(self) -> int | None:
        """The descriptor for direct I/O, unless the file system has refused that."""
        return self._direct_file.fileno() if self._direct_file else None

    def read(self, offset: int, target: torch.Tensor) -> None:
        """Fill `target`, a flat tensor of bytes, through the page cache."""
        try:
            self._read_into(self._file, offset, target.numpy().data, len(target))
        except OSError as error:
            raise read_error(self.path, error) from None
        self.check_unchanged()

    def read_extent(self, extent: Extent, buffer: torch.Tensor) -> torch.Tensor:
        """Read a plain extent to the start of `buffer` through the page cache. Return its bytes."""
        data = buffer[: extent.num_bytes]
        if not extent.pitch:
            self.read(extent.offset, data)
            return data
        memory = data.numpy().data
        run_bytes = extent.run_bytes
        offset = extent.offset
        try:
            for start in range(0, len(memory), run_bytes):
                self._read_into(self._file, offset, memory[start : start + run_bytes], run_bytes)
                offset += extent.pitch
        except OSError as error:
            raise read_error(self.path, error) from None
        self.check_unchanged()
        return data

    def read_direct(self, extent: Extent, buffer: torch.Tensor) -> torch.Tensor:
        """Read a plain extent past the page cache where that is possible, and return its bytes.

        They may lie anywhere in `buffer`, which must be page-aligned and have two pages to spare.
        """
        direct_file = self._direct_file
        if not direct_file or extent.pitch:
            return self.read_extent(extent, buffer)
        num_bytes = extent.num_bytes
        lead_bytes = extent.offset % ALIGNMENT
        needed_bytes = lead_bytes + num_bytes
        pages = buffer[: round_up(needed_bytes, ALIGNMENT)].numpy().data
        try:
            self._read_into(direct_file, extent.offset - lead_bytes, pages, needed_bytes)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise read_error(self.path, error) from None
            self._direct_file = None  # This file system opens files for direct I/O, but has none.
            return self.read_extent(extent, buffer)
        self.check_unchanged()
        if lead_bytes % extent.dtype.itemsize == 0:
            return buffer[lead_bytes:needed_bytes]
        # The tensor is not aligned in its file, and torch cannot view it until it is.
        ctypes.memmove(buffer.data_ptr(), buffer.data_ptr() + lead_bytes, num_bytes)
        return buffer[:num_bytes]

    def _read_into(
        self, file: io.FileIO, offset: int, memory: memoryview, needed_bytes: int
    ) -> None:
        """Read at least `needed_bytes` into `memory`, or raise `OSError`."""
        done_bytes = 0
        while done_bytes < needed_bytes:
            if hasattr(os, "preadv"):
                new_bytes = os.preadv(file.fileno(), [memory[done_bytes:]], offset + done_bytes)
            else:
                with self._seek_lock:
                    file.seek(offset + done_bytes)
                    new_bytes = file.readinto(memory[done_bytes:]) or 0
            done_bytes += new_bytes
            if done_bytes >= needed_bytes:
                return
            if new_bytes == 0 or os.fstat(file.fileno()).st_size < offset + needed_bytes:
                raise OSError(errno.EIO, "the file ends early")

    def will_read(self, offset: int, num_bytes: int) -> None:
        """Ask the system to start bringing a range into the page cache."""
        if sys.platform == "linux":
            os.posix_fadvise(self.descriptor, offset, num_bytes, os.POSIX_FADV_WILLNEED)

    def stop_reading_ahead(self) -> None:
        """Turn off readahead. What follows an expert is another, which no token may need."""
        if sys.platform == "linux":
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def is_cached(self, offset: int) -> bool:
        """Return whether a byte is in the page cache, or True where the system cannot say."""
        if sys.platform == "linux":
            # conda's builds of Python have no flags for `os.preadv`.
            byte = ctypes.create_string_buffer(1)
            vector = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
            if _libc().preadv2(self.descriptor, vector, 1, ctypes.c_int64(offset), _RWF_NOWAIT) < 0:
                return ctypes.get_errno() != errno.EAGAIN
        return True

    def close(self) -> None:
        """Close the file."""
        self._file.close()
        if self._direct_file:
            self._direct_file.close()


class WeightFiles:
    """The open files of one checkpoint.

    Holding them open keeps a running job safe from a download that replaces them.
    """

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._files = {path: WeightFile(path) for path in paths}

    def __getitem__(self, path: str) -> WeightFile:
        return self._files[path]

    def check_unchanged(self) -> None:
        """Raise `OutsizeError` if any file has been written to. Reads by a kernel need this."""
        for file in self._files.values():
            file.check_unchanged()

    def read(self, extent: Extent, target: torch.Tensor) -> None:
        """Read the bytes of a plain or packed extent to the start of `target`."""
        for raw, offset in extent.reads:
            self._read_raw(raw, target[offset:])

    def _read_raw(self, raw: Extent, target: torch.Tensor) -> None:
        """Read one plain extent. Subclasses override this to serve files that do not exist."""
        self._files[raw.file].read_extent(raw, target)

    def fetch(self, extent: Extent, buffer: torch.Tensor, *, direct: bool) -> torch.Tensor:
        """Read a plain or packed extent into `buffer`, and return its bytes.

        With `direct`, `buffer` must be as `WeightFile.read_direct` needs it. The scales of a packed
        extent are small, and always come through the page cache.
        """
        (main_read, _), *other_reads = extent.reads
        file = self._files[main_read.file]
        read = file.read_direct if direct else file.read_extent
        data = read(main_read, buffer)
        if not other_reads:
            return data
        lead_bytes = data.data_ptr() - buffer.data_ptr()
        if lead_bytes % _MAX_CELL_BYTES:  # The parts that follow would not be aligned.
            ctypes.memmove(buffer.data_ptr(), data.data_ptr(), len(data))
            lead_bytes = 0
        for raw, offset in other_reads:
            self._files[raw.file].read_extent(raw, buffer[lead_bytes + offset :])
        return buffer[lead_bytes : lead_bytes + extent.num_bytes]

    def load(self, stored: StoredTensor, target: torch.Tensor) -> None:
        """Copy a stored tensor into `target`, of any dtype and device, a little at a time."""
        for extent in stored.extents:
            is_packed = isinstance(extent, PackedExtent)
            piece_bytes = _PACKED_LOAD_BYTES if is_packed else _PLAIN_LOAD_BYTES
            for piece in cut(extent, piece_bytes):
                if piece.num_bytes:
                    data = torch.empty(piece.num_bytes, dtype=torch.uint8)
                    self.read(piece, data)
                    target[piece.place] = piece.view(data)

    def load_run(self, stored: StoredTensor, first: int, target: torch.Tensor) -> None:
        """Fill a flat `target` with the values of the flattened tensor, from index `first` on."""
        for box, run in stored.boxes(first, len(target)):
            self.load(box, target[run].view(box.shape))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files.values():
            file.close()
