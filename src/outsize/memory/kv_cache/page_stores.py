"""Where one layer's pages live."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch

from outsize.checkpoint.scratch_file import ScratchFile
from outsize.checkpoint.stored_tensor import Extent
from outsize.memory.kv_cache.kv_layout import KVShape
from outsize.planner.kv import PAGE_TOKENS


def runs(numbers: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Each stretch of consecutive numbers: its place in the list, its first number and its length."""
    for _, group in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        stretch = list(group)
        yield *stretch[0], len(stretch)


@dataclass(frozen=True)
class PlainStore:
    """Beside the processor, as attention reads it best: keys and values of [heads, slots, dim]."""

    keys: torch.Tensor
    values: torch.Tensor

    @classmethod
    def over(cls, data: torch.Tensor, shape: KVShape) -> "PlainStore":
        heads, slots = shape.heads, len(data) // shape.num_bytes
        keys, values = data.view(shape.dtype).split(
            [heads * slots * dim for dim in (shape.key_dim, shape.value_dim)]
        )
        return cls(keys.view(heads, slots, -1), values.view(heads, slots, -1))


@dataclass(frozen=True)
class RowStore:
    """Rows in VRAM or RAM."""

    shape: KVShape
    rows: torch.Tensor  # [slots, row_bytes]

    def write(self, slots: Sequence[int], rows: torch.Tensor) -> None:
        device = self.rows.device
        self.rows.index_copy_(0, torch.tensor(slots).to(device, non_blocking=True), rows.to(device))

    def write_cells(self, slots: torch.Tensor, heads: torch.Tensor, cells: torch.Tensor) -> None:
        """`slots` and `heads` broadcast. A cell may be named twice, with the same bytes."""
        device = self.rows.device
        self.shape.cells(self.rows)[slots.to(device), heads.to(device)] = cells.to(device)

    def pages(self, first: int, count: int) -> torch.Tensor:
        return self.rows[first * PAGE_TOKENS : (first + count) * PAGE_TOKENS].view(-1)


@dataclass(frozen=True)
class DiskStore:
    """Rows in a scratch file."""

    shape: KVShape
    file: ScratchFile
    offset: int
    direct: bool

    def write(self, slots: Sequence[int], rows: torch.Tensor) -> None:
        rows = rows.cpu()
        for place, slot, count in runs(slots):
            self.file.write(
                self.offset + slot * self.shape.row_bytes, rows[place : place + count].view(-1)
            )

    def write_cells(self, slots: torch.Tensor, heads: torch.Tensor, cells: torch.Tensor) -> None:
        offsets = self.offset + slots * self.shape.row_bytes + heads * self.shape.cell_bytes
        cells = cells.cpu().flatten(0, -2)
        for offset, place in {
            offset: place for place, offset in enumerate(offsets.flatten().tolist())
        }.items():
            self.file.write(offset, cells[place])

    def read(self, pages: Sequence[int], target: torch.Tensor) -> None:
        """Fills the start of `target`, which is page-aligned RAM."""
        page_bytes = PAGE_TOKENS * self.shape.row_bytes
        for place, page, count in runs(pages):
            offset, part = (
                self.offset + page * page_bytes,
                target[place * page_bytes : (place + count) * page_bytes],
            )
            if self.direct:
                self.file.read_direct(
                    Extent.dense(self.file.path, offset, torch.uint8, part.shape), part
                )
            else:
                self.file.read(offset, part)
