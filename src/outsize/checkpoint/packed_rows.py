"""Looks up scattered rows of a quantized matrix, as an embedding does.

Decoding costs far more for each call than for each value, so rows are decoded several at a time
wherever the format stores each by itself.
"""

from collections.abc import Callable, Sequence

import torch

from outsize.checkpoint.quant_layout import Box, PackedExtent, PackedTensor
from outsize.checkpoint.weight_files import WeightFiles

_BATCH_VALUES = 1 << 17
"""The most values that are decoded at once, which bounds the temporaries at 1.5 MiB."""


def take_rows(packed: PackedTensor, rows: Sequence[int]) -> torch.Tensor:
    """Return `rows` of a packed matrix in memory, as float32 on its device."""
    extent = packed.extent
    device = packed.cells[0].device

    def decode(batch: Sequence[int]) -> torch.Tensor:
        if len(batch) == 1:
            return packed.expand(extent.narrow(0, batch[0], 1))
        indices = torch.tensor(batch, device=device)
        return _decode_gathered(extent, [cells[indices] for cells in packed.cells])

    return _decode_in_batches(extent, rows, decode, device)


def load_rows(files: WeightFiles, extent: PackedExtent, rows: Sequence[int]) -> torch.Tensor:
    """Read only `rows` of a packed matrix from disk, each once, and return them as float32."""

    def decode(batch: Sequence[int]) -> torch.Tensor:
        packed_rows = [_read_row(files, extent, row) for row in batch]
        if len(packed_rows) == 1:
            return packed_rows[0].expand(packed_rows[0].extent)
        cells_by_part = zip(*(packed.cells for packed in packed_rows), strict=True)
        return _decode_gathered(extent, [torch.cat(cells) for cells in cells_by_part])

    return _decode_in_batches(extent, rows, decode, torch.device("cpu"))


def _read_row(files: WeightFiles, extent: PackedExtent, row: int) -> PackedTensor:
    part = extent.narrow(0, row, 1)
    assert isinstance(part, PackedExtent)
    data = torch.empty(part.num_bytes, dtype=torch.uint8)
    files.read(part, data)
    return part.operand(data)


def _decode_in_batches(
    extent: PackedExtent,
    rows: Sequence[int],
    decode: Callable[[Sequence[int]], torch.Tensor],
    device: torch.device,
) -> torch.Tensor:
    """Call `decode` on each distinct row once, and return the results in the order of `rows`."""
    distinct = list(dict.fromkeys(rows))
    width = extent.shape[1]
    batch_rows = max(1, _BATCH_VALUES // width) if _stores_rows_apart(extent) else 1
    values = torch.empty((len(distinct), width), dtype=torch.float32, device=device)
    for start in range(0, len(distinct), batch_rows):
        values[start : start + batch_rows] = decode(distinct[start : start + batch_rows])
    if len(distinct) == len(rows):
        return values
    positions = {row: position for position, row in enumerate(distinct)}
    return values[[positions[row] for row in rows]]


def _stores_rows_apart(extent: PackedExtent) -> bool:
    """Return whether each row of the extent is exactly one row of cells in every part."""
    layout = extent.packing
    height, width = layout.shape
    if extent.strides != (width, 1) or layout.step[0] != 1:
        return False
    return all(part.shape[0] == height for part in layout.parts)


def _decode_gathered(extent: PackedExtent, cells: Sequence[torch.Tensor]) -> torch.Tensor:
    """Decode rows of cells that were gathered from anywhere, as if they were the first rows."""
    columns = extent.box.columns
    decoded = extent.packing.decode(cells, Box(range(len(cells[0])), columns))
    return decoded.narrow(1, extent.values.columns.start - columns.start, extent.shape[1])
