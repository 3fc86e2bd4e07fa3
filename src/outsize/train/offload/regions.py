"""Regions of training state in VRAM, in RAM or on disk, and the buffers that pieces move through.

A region holds one kind of state of one unit. It is read and written in pieces, which are whole
pages of bytes. Every tensor that is passed to a region's methods is on the device that trains.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from outsize.backend.device.base import Accelerator
from outsize.backend.device.host import allocate_host
from outsize.checkpoint.scratch_file import ScratchFile
from outsize.checkpoint.stored_tensor import Extent
from outsize.planner.training.streamed import PIECES_PER_WORKER


def allocate_on_device(gpu: Accelerator | None, num_bytes: int) -> torch.Tensor:
    """Allocate bytes on the device that trains: the GPU if there is one, and otherwise in RAM."""
    return gpu.allocate(num_bytes) if gpu else allocate_host(num_bytes)


class IOBuffers:
    """The buffers of one worker thread, each the size of a piece."""

    def __init__(self, gpu: Accelerator | None, piece_bytes: int) -> None:
        self._gpu = gpu
        self.on_gpu = bool(gpu)
        self.on_device = [allocate_on_device(gpu, piece_bytes) for _ in range(PIECES_PER_WORKER)]
        self.in_ram = allocate_host(piece_bytes) if gpu else self.on_device[-1]
        """Files are read and written through this. Without a GPU it is one of the others."""
        if gpu:
            gpu.pin(self.in_ram)

    def side_stream(self) -> AbstractContextManager[None]:
        """Queue a block's GPU work beside the arithmetic, and wait for it when the block ends."""
        return self._gpu.lane() if self._gpu else nullcontext()

    def read(self, file: ScratchFile, offset: int, target: torch.Tensor) -> None:
        """Fill `target`, which is on the device, from a file."""
        extent = Extent.dense(file.path, offset, torch.uint8, target.shape)
        if not self._gpu:
            file.read_direct(extent, target)
            return
        file.read_direct(extent, self.in_ram)
        with self.side_stream():
            target.copy_(self.in_ram[: len(target)], non_blocking=True)

    def write(self, file: ScratchFile, offset: int, source: torch.Tensor) -> None:
        """Write `source`, which is on the device, to a file."""
        if self._gpu:
            with self.side_stream():
                source = self.in_ram[: len(source)].copy_(source, non_blocking=True)
        file.write_direct(offset, source)


IOTask = Callable[[IOBuffers], Any]
"""Work for a worker thread, which passes it its own buffers."""


def piecewise_tasks(
    move: Callable[[int, torch.Tensor, IOBuffers], None], data: torch.Tensor, piece_bytes: int
) -> list[IOTask]:
    """Return a task for each piece of `data`, which calls a region's `fetch` or `store` on it."""
    return [
        partial(move, offset, data[offset : offset + piece_bytes])
        for offset in range(0, len(data), piece_bytes)
    ]


class MemoryRegion:
    """A region in RAM or VRAM. `is_on_device` says whether that is where training computes."""

    def __init__(self, data: torch.Tensor, is_on_device: bool) -> None:
        self.data = data
        self._is_on_device = is_on_device

    def fetch(self, offset: int, target: torch.Tensor, buffers: IOBuffers) -> None:
        """Copy the piece at `offset` into `target`."""
        target.copy_(self.data[offset : offset + len(target)], non_blocking=True)

    def store(self, offset: int, source: torch.Tensor, buffers: IOBuffers) -> None:
        """Overwrite the piece at `offset` with `source`."""
        self.data[offset : offset + len(source)].copy_(source, non_blocking=True)

    def borrow(
        self, offset: int, staging: torch.Tensor, buffers: IOBuffers, *, write_back: bool
    ) -> AbstractContextManager[torch.Tensor]:
        """Give a `with` block the piece at `offset` on the device, in place or in `staging`.

        The piece is as long as `staging`. Pass `write_back` if the block changes it.
        """
        if self._is_on_device:
            return nullcontext(self.data[offset : offset + len(staging)])
        return _borrow_copy(self, offset, staging, buffers, write_back=write_back)


class DiskRegion:
    """A region in a file, starting at `file_offset`. It can move to another file piece by piece."""

    def __init__(self, file: ScratchFile, file_offset: int, num_bytes: int) -> None:
        self._file_offset = file_offset
        self._num_bytes = num_bytes
        self._piece_files: dict[int, ScratchFile] = {}  # Where each offset was last stored.
        self.move_to(file)

    def move_to(self, file: ScratchFile) -> None:
        """Store pieces in `file` from here on. Each stays where it is until it is next stored."""
        file.reserve(self._file_offset, self._num_bytes)
        self._file = file

    def is_stored_in(self, file: ScratchFile, offset: int) -> bool:
        """Return whether `file` has the latest values of the piece at `offset`."""
        return self._piece_files.get(offset) is file

    def fetch(self, offset: int, target: torch.Tensor, buffers: IOBuffers) -> None:
        """Read the piece at `offset` into `target`. A piece that was never stored is zero."""
        if file := self._piece_files.get(offset):
            buffers.read(file, self._file_offset + offset, target)
        else:
            target.zero_()

    def store(self, offset: int, source: torch.Tensor, buffers: IOBuffers) -> None:
        """Overwrite the piece at `offset` with `source`."""
        buffers.write(self._file, self._file_offset + offset, source)
        self._piece_files[offset] = self._file

    def borrow(
        self, offset: int, staging: torch.Tensor, buffers: IOBuffers, *, write_back: bool
    ) -> AbstractContextManager[torch.Tensor]:
        """Give a `with` block the piece at `offset`, read into `staging`.

        The piece is as long as `staging`. Pass `write_back` if the block changes it.
        """
        return _borrow_copy(self, offset, staging, buffers, write_back=write_back)


Region = MemoryRegion | DiskRegion


@contextmanager
def _borrow_copy(
    region: Region, offset: int, staging: torch.Tensor, buffers: IOBuffers, *, write_back: bool
) -> Iterator[torch.Tensor]:
    region.fetch(offset, staging, buffers)
    yield staging
    if write_back:
        region.store(offset, staging, buffers)
