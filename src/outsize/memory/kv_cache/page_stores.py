"""The three ways to store one layer's KV pages.

A slot is the room for one token. Slots are counted through all the layer's pages.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from outsize.checkpoint.scratch_file import ScratchFile
from outsize.checkpoint.stored_tensor import Extent
from outsize.memory.kv_cache.kv_layout import KVShape
from outsize.planner.kv import PAGE_TOKENS


@dataclass(frozen=True)
class PlainStore:
    """Keys and values beside the processor, in the layout that attention reads best."""

    keys: torch.Tensor  # [heads, slots, key_dim]
    values: torch.Tensor  # [heads, slots, value_dim]

    @classmethod
    def from_bytes(cls, data: torch.Tensor, shape: KVShape) -> Self:
        """View `data` as all the keys, followed by all the values."""
        num_slots = len(data) // shape.num_bytes
        if shape.is_latent:
            latents = data.view(shape.dtype).view(shape.heads, num_slots, -1)
            return cls(latents, latents[..., : shape.value_dim])
        num_cells = shape.heads * num_slots
        sizes = [num_cells * shape.key_dim, num_cells * shape.value_dim]
        keys, values = data.view(shape.dtype).split(sizes)
        return cls(keys.view(shape.heads, num_slots, -1), values.view(shape.heads, num_slots, -1))


@dataclass(frozen=True)
class RowStore:
    """Rows in VRAM or RAM, laid out as kv_layout.py describes."""

    shape: KVShape
    rows: torch.Tensor  # [slots, row_bytes]

    def write(self, slots: Sequence[int], rows: torch.Tensor) -> None:
        """Put one row in each of `slots`."""
        device = self.rows.device
        index = torch.tensor(slots).to(device, non_blocking=True)
        self.rows.index_copy_(0, index, rows.to(device))

    def write_cells(self, slots: torch.Tensor, heads: torch.Tensor, cells: torch.Tensor) -> None:
        """Write single cells. `slots` and `heads` broadcast, and may name one cell twice."""
        device = self.rows.device
        self.shape.cells(self.rows)[slots.to(device), heads.to(device)] = cells.to(device)

    def view_pages(self, first_page: int, num_pages: int) -> torch.Tensor:
        """Return the bytes of some consecutive pages."""
        first_slot = first_page * PAGE_TOKENS
        return self.rows[first_slot : first_slot + num_pages * PAGE_TOKENS].view(-1)


@dataclass(frozen=True)
class DiskStore:
    """Rows in a scratch file, from `offset` on. With `direct`, reads bypass the page cache."""

    shape: KVShape
    file: ScratchFile
    offset: int
    direct: bool

    def write(self, slots: Sequence[int], rows: torch.Tensor) -> None:
        """Put one row in each of `slots`."""
        rows = rows.cpu()
        for run in consecutive_runs(slots):
            offset = self.offset + run.first * self.shape.row_bytes
            self.file.write(offset, rows[run.start : run.start + run.length].view(-1))

    def write_cells(self, slots: torch.Tensor, heads: torch.Tensor, cells: torch.Tensor) -> None:
        """Write single cells. `slots` and `heads` broadcast, and may name one cell twice."""
        offsets = self.offset + slots * self.shape.row_bytes + heads * self.shape.cell_bytes
        cells = cells.cpu().flatten(0, -2)
        # A cell that is named twice has the same bytes both times, so one write does.
        index_at = {offset: index for index, offset in enumerate(offsets.flatten().tolist())}
        for offset, index in index_at.items():
            self.file.write(offset, cells[index])

    def read(self, pages: Sequence[int], target: torch.Tensor) -> None:
        """Read `pages`, one after another, into the start of `target`: page-aligned RAM."""
        page_bytes = PAGE_TOKENS * self.shape.row_bytes
        for run in consecutive_runs(pages):
            offset = self.offset + run.first * page_bytes
            part = target[run.start * page_bytes : (run.start + run.length) * page_bytes]
            if self.direct:
                extent = Extent.dense(self.file.path, offset, torch.uint8, part.shape)
                self.file.read_direct(extent, part)
            else:
                self.file.read(offset, part)


class ConsecutiveRun(NamedTuple):
    """`length` numbers that count up from `first`, found in a list from index `start` on."""

    start: int
    first: int
    length: int


def consecutive_runs(numbers: Sequence[int]) -> Iterator[ConsecutiveRun]:
    """Cut a list of slots or pages into runs that one read or write can cover."""
    start = 0
    for stop in range(1, len(numbers) + 1):
        if stop == len(numbers) or numbers[stop] != numbers[stop - 1] + 1:
            yield ConsecutiveRun(start, numbers[start], stop - start)
            start = stop
