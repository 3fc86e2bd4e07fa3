"""Runs of bytes that each have one home, and come to the processor a piece at a time."""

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


class IOBuffers:
    """One worker's buffers. With a GPU, files are read and written through one more, in RAM."""

    def __init__(self, gpu: Accelerator | None, piece_bytes: int) -> None:
        self._gpu, self.has_gpu = gpu, bool(gpu)
        self.spares = [
            (gpu.allocate if gpu else allocate_host)(piece_bytes) for _ in range(PIECES_PER_WORKER)
        ]
        self.in_ram = allocate_host(piece_bytes) if gpu else self.spares[-1]
        if gpu:
            gpu.pin(self.in_ram)

    def working(self) -> AbstractContextManager[None]:
        """All that was queued has finished when the block ends."""
        return self._gpu.lane() if self._gpu else nullcontext()

    def read(self, file: ScratchFile, offset: int, target: torch.Tensor) -> None:
        file.read_direct(
            Extent.dense(file.path, offset, torch.uint8, target.shape),
            self.in_ram if self._gpu else target,
        )
        if self._gpu:
            with self.working():
                target.copy_(self.in_ram[: len(target)], non_blocking=True)

    def write(self, file: ScratchFile, offset: int, source: torch.Tensor) -> None:
        if self._gpu:
            with self.working():
                source = self.in_ram[: len(source)].copy_(source, non_blocking=True)
        file.write_direct(offset, source)


Task = Callable[[IOBuffers], Any]


def in_pieces(
    move: Callable[[int, torch.Tensor, IOBuffers], None], data: torch.Tensor, piece_bytes: int
) -> list[Task]:
    return [
        partial(move, start, data[start : start + piece_bytes])
        for start in range(0, len(data), piece_bytes)
    ]


class MemoryRegion:
    """In RAM or VRAM. Pieces are whole pages, as bytes, and those that it is handed are beside the processor."""

    def __init__(self, data: torch.Tensor, is_near: bool) -> None:
        self.data, self._is_near = data, is_near

    def fetch(self, start: int, target: torch.Tensor, bench: IOBuffers) -> None:
        target.copy_(self.data[start : start + len(target)], non_blocking=True)

    def store(self, start: int, source: torch.Tensor, bench: IOBuffers) -> None:
        self.data[start : start + len(source)].copy_(source, non_blocking=True)

    @contextmanager
    def borrow(
        self, start: int, spare: torch.Tensor, bench: IOBuffers, *, changes: bool
    ) -> Iterator[torch.Tensor]:
        """As many bytes as `spare` has, in place or in it."""
        if self._is_near:
            yield self.data[start : start + len(spare)]
        else:
            yield from _borrow(self, start, spare, bench, changes)


class DiskRegion:
    """In a file. Once `move_to` has named another, each piece stays where it was until it is next stored."""

    def __init__(self, file: ScratchFile, offset: int, num_bytes: int) -> None:
        self._offset, self._num_bytes, self._latest = offset, num_bytes, dict[int, ScratchFile]()
        self.move_to(file)

    def move_to(self, file: ScratchFile) -> None:
        file.reserve(self._offset, self._num_bytes)
        self._file = file

    def is_in(self, file: ScratchFile, start: int) -> bool:
        return self._latest.get(start) is file

    def fetch(self, start: int, target: torch.Tensor, bench: IOBuffers) -> None:
        """What was never stored is zero."""
        if file := self._latest.get(start):
            bench.read(file, self._offset + start, target)
        else:
            target.zero_()

    def store(self, start: int, source: torch.Tensor, bench: IOBuffers) -> None:
        bench.write(self._file, self._offset + start, source)
        self._latest[start] = self._file

    @contextmanager
    def borrow(
        self, start: int, spare: torch.Tensor, bench: IOBuffers, *, changes: bool
    ) -> Iterator[torch.Tensor]:
        yield from _borrow(self, start, spare, bench, changes)


Region = MemoryRegion | DiskRegion


def _borrow(
    region: Region, start: int, spare: torch.Tensor, bench: IOBuffers, changes: bool
) -> Iterator[torch.Tensor]:
    region.fetch(start, spare, bench)
    yield spare
    if changes:
        region.store(start, spare, bench)
