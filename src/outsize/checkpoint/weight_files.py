"""Reads byte ranges of weight files, through the page cache or past it."""

import contextlib
import ctypes
import errno
import io
import os
import sys
import threading
from collections.abc import Iterable
from typing import IO, Any, Self

import torch

from outsize.checkpoint.quant_layout import PackedExtent
from outsize.checkpoint.slabs import cut
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.errors import OutsizeError
from outsize.utils.units import MiB

ALIGNMENT = 4096


def read_error(path: str, error: OSError) -> OutsizeError:
    return OutsizeError(
        f"Cannot read {path}: {error.strerror}. Was it changed, or its disk removed?"
    )


def write_through(file: IO[Any], *, keep_cached: bool = False) -> None:
    """Writes a file's pages out and drops them, since a container's limit counts the dirty ones."""
    file.flush()
    os.fsync(file.fileno())
    if sys.platform == "linux" and not keep_cached:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class WeightFile:
    """An open file. Any thread may read."""

    def __init__(self, path: str, file: io.FileIO | None = None) -> None:
        self.path = path
        try:
            self._file = file or io.FileIO(path)
        except OSError as error:
            raise read_error(path, error) from None
        self.descriptor = self._file.fileno()
        self._direct = self._open_direct()
        self._seeking = threading.Lock()

    def _open_direct(self) -> io.FileIO | None:
        """None where the file system refuses direct reads, as some network and overlay ones do."""
        with contextlib.suppress(OSError):
            if sys.platform == "linux":
                mode, access = ("r+", os.O_RDWR) if self._file.writable() else ("r", os.O_RDONLY)
                return io.FileIO(
                    os.open(f"/proc/self/fd/{self.descriptor}", access | os.O_DIRECT), mode
                )
            if sys.platform == "darwin":
                import fcntl

                file = io.FileIO(self.path, "r+" if self._file.writable() else "r")
                fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
                return file
        return None

    def read(self, offset: int, target: torch.Tensor) -> None:
        """Fills `target`, a run of bytes, through the page cache."""
        try:
            self._read(self._file, offset, target.numpy().data, len(target))
        except OSError as error:
            raise read_error(self.path, error) from None

    def read_extent(self, extent: Extent, buffer: torch.Tensor) -> torch.Tensor:
        """Returns the extent's bytes, at the start of `buffer`."""
        data = buffer[: extent.num_bytes]
        if not extent.pitch:
            self.read(extent.offset, data)
            return data
        view, run_bytes = data.numpy().data, max(extent.strides) * extent.dtype.itemsize
        try:
            for row, start in enumerate(range(0, len(view), run_bytes)):
                self._read(
                    self._file,
                    extent.offset + row * extent.pitch,
                    view[start : start + run_bytes],
                    run_bytes,
                )
        except OSError as error:
            raise read_error(self.path, error) from None
        return data

    def read_direct(self, extent: Extent, buffer: torch.Tensor) -> torch.Tensor:
        """Returns the extent's bytes, somewhere in `buffer`: page-aligned memory with 2 * ALIGNMENT to spare."""
        lead, num_bytes = extent.offset % ALIGNMENT, extent.num_bytes
        if (direct := self._direct) and not extent.pitch:
            try:
                whole_pages = buffer[: -(-(lead + num_bytes) // ALIGNMENT) * ALIGNMENT]
                self._read(direct, extent.offset - lead, whole_pages.numpy().data, lead + num_bytes)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise read_error(self.path, error) from None
                self._direct = None
            else:
                if lead % extent.dtype.itemsize == 0:
                    return buffer[lead : lead + num_bytes]
                ctypes.memmove(buffer.data_ptr(), buffer.data_ptr() + lead, num_bytes)
                return buffer[:num_bytes]
        return self.read_extent(extent, buffer)

    def _read(self, file: io.FileIO, offset: int, view: memoryview, needed_bytes: int) -> None:
        done = 0
        while done < needed_bytes:
            if hasattr(os, "preadv"):
                count = os.preadv(file.fileno(), [view[done:]], offset + done)
            else:
                with self._seeking:
                    file.seek(offset + done)
                    count = file.readinto(view[done:]) or 0
            done += count
            if count == 0 or (
                done < needed_bytes and os.fstat(file.fileno()).st_size < offset + needed_bytes
            ):
                raise OSError(errno.EIO, "the file ends early")

    def will_read(self, offset: int, num_bytes: int) -> None:
        if sys.platform == "linux":
            os.posix_fadvise(self.descriptor, offset, num_bytes, os.POSIX_FADV_WILLNEED)

    def stop_reading_ahead(self) -> None:
        """What follows an expert in its file is another, which no token may want."""
        if sys.platform == "linux":
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def is_cached(self, offset: int) -> bool:
        """Whether this byte is in the page cache. Where the system cannot say, it is taken to be."""
        if sys.platform == "linux":
            try:
                os.preadv(self.descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
            except OSError as error:
                return error.errno != errno.EAGAIN
        return True

    def close(self) -> None:
        self._file.close()
        if self._direct:
            self._direct.close()


class WeightFiles:
    """The open files of one checkpoint. Holding them keeps a run safe from a download that replaces them."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._files = {path: WeightFile(path) for path in paths}

    def __getitem__(self, path: str) -> WeightFile:
        return self._files[path]

    def read(self, extent: Extent, target: torch.Tensor) -> None:
        for raw, at in extent.reads:
            self._read(raw, target[at:])

    def _read(self, raw: Extent, target: torch.Tensor) -> None:
        self._files[raw.file].read_extent(raw, target)

    def fetch(self, extent: Extent, buffer: torch.Tensor, *, direct: bool) -> torch.Tensor:
        """As `WeightFile.read_direct`. The scales of a packed extent are small, and come through the page cache."""
        (first, _), *others = extent.reads
        file = self._files[first.file]
        data = (file.read_direct if direct else file.read_extent)(first, buffer)
        if not others:
            return data
        if (lead := data.data_ptr() - buffer.data_ptr()) % 4:
            ctypes.memmove(buffer.data_ptr(), data.data_ptr(), len(data))
            lead = 0
        for raw, at in others:
            self._files[raw.file].read_extent(raw, buffer[lead + at :])
        return buffer[lead : lead + extent.num_bytes]

    def load(self, stored: StoredTensor, target: torch.Tensor) -> None:
        """Copies a stored tensor into one of any type and device, a little at a time."""
        for whole in stored.extents:
            for extent in cut(whole, MiB // 8 if isinstance(whole, PackedExtent) else MiB):
                if extent.num_bytes:
                    data = torch.empty(extent.num_bytes, dtype=torch.uint8)
                    self.read(extent, data)
                    target[extent.place] = extent.view(data)

    def load_run(self, stored: StoredTensor, first: int, target: torch.Tensor) -> None:
        """Fills a flat `target` with the values from number `first` on, counted row by row."""
        for box, run in stored.boxes(first, len(target)):
            self.load(box, target[run].view(box.shape))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files.values():
            file.close()
