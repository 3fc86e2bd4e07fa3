"""Looks up rows of an embedding table. Of a slab on disk, only those rows are read."""

from collections.abc import Sequence

import torch

from outsize.checkpoint.ggml_blocks import BlockLayout
from outsize.checkpoint.quant_layout import Box, PackedExtent
from outsize.checkpoint.slabs import SlabMatrix
from outsize.checkpoint.stored_tensor import Extent
from outsize.memory.weights.slab_runs import join_slabs
from outsize.memory.weights.weight_store import WeightStore

# Decoding may take four times its float32 result, so this keeps it within 1 MiB.
_MAX_DECODED_VALUES = 1 << 16


class RowLookup:
    """Gathers rows from a matrix's slabs, whatever their tier and format."""

    def __init__(self, weight_store: WeightStore) -> None:
        self._store = weight_store
        self._whole_tables: dict[SlabMatrix, torch.Tensor | None] = {}

    def lookup(
        self, ids: torch.Tensor, rows: list[int], matrix: SlabMatrix, dtype: torch.dtype
    ) -> torch.Tensor:
        """Return `matrix[ids]` in `dtype`. `rows` are the same ids, as a flat list."""
        _, width = matrix.shape
        table = self._whole_table(matrix)
        if table is not None:
            return table[ids.flatten()].to(dtype).view(*ids.shape, width)

        out = torch.empty((len(rows), width), dtype=dtype, device=ids.device)
        for slab in matrix.slabs:
            top, left = slab.origin
            bottom = top + slab.shape[0]
            indices = [index for index, row in enumerate(rows) if top <= row < bottom]
            if not indices:
                continue
            values = self._gather(slab, [rows[index] - top for index in indices]).to(dtype)
            columns = out[:, left : left + slab.shape[1]]
            if len(indices) == len(rows):  # On a GPU, a list of indices would cost a wait.
                columns.copy_(values, non_blocking=True)
            else:
                columns[indices] = values.to(out.device)
        return out.view(*ids.shape, width)

    def forget_tables(self) -> None:
        """Drop every view of resident memory. Call it before slabs leave RAM."""
        self._whole_tables.clear()

    def _whole_table(self, matrix: SlabMatrix) -> torch.Tensor | None:
        """Return the matrix as one tensor, if it is resident, in one piece and not quantized."""
        if matrix not in self._whole_tables:
            runs = join_slabs(matrix.slabs, self._store.resident, join_streamed=False)
            extent, data = runs[0]
            table = None
            if len(runs) == 1 and data is not None and not isinstance(extent, PackedExtent):
                table = extent.view(data)
            self._whole_tables[matrix] = table
        return self._whole_tables[matrix]

    def _gather(self, slab: Extent, rows: list[int]) -> torch.Tensor:
        """Return these rows of one slab, as [rows, columns]."""
        data = self._store.resident.get(slab, self._store.in_ram.get(slab))
        if data is not None and not isinstance(slab, PackedExtent):
            return slab.view(data)[rows]

        # Reading and decoding cost enough to do only once for a token that repeats.
        distinct = list(dict.fromkeys(rows))
        if isinstance(slab, PackedExtent):
            values = self._decode_rows(slab, distinct, data)
        else:
            values = self._read_plain_rows(slab, distinct)
        if len(distinct) == len(rows):
            return values
        index_of = {row: index for index, row in enumerate(distinct)}
        return values[[index_of[row] for row in rows]]

    def _read_plain_rows(self, slab: Extent, rows: Sequence[int]) -> torch.Tensor:
        file = self._store.files[slab.file]
        first_row = slab.select(0)
        stride_bytes = slab.strides[0] * slab.dtype.itemsize
        offsets = [slab.offset + row * stride_bytes for row in rows]
        for offset in offsets[1:]:
            file.will_read(offset, first_row.num_bytes)

        out = torch.empty((len(rows), slab.shape[1]), dtype=slab.dtype)
        buffer = torch.empty(first_row.num_bytes, dtype=torch.uint8)
        buffer_values = first_row.view(buffer)
        for index, offset in enumerate(offsets):
            file.read(offset, buffer)
            out[index] = buffer_values
        self._store.disk.add_bytes_read(len(buffer) * len(rows))
        return out

    def _decode_rows(
        self, slab: PackedExtent, rows: list[int], data: torch.Tensor | None
    ) -> torch.Tensor:
        """Return rows of a quantized slab in float32. `data` is its bytes, if in memory."""
        if not _has_independent_rows(slab):
            return torch.cat(self._decode_one_by_one(slab, rows, data))
        batch_size = max(1, _MAX_DECODED_VALUES // slab.shape[1])
        batches = [
            self._decode_together(slab, rows[start : start + batch_size], data)
            for start in range(0, len(rows), batch_size)
        ]
        return torch.cat(batches)

    def _decode_together(
        self, slab: PackedExtent, rows: list[int], data: torch.Tensor | None
    ) -> torch.Tensor:
        """Gather the rows' stored bytes, and decode them as if they were a matrix of their own."""
        stored, _ = slab.reads[0]  # [the slab's rows, bytes of a row]
        if data is not None:
            packed_rows = stored.view(data)[rows]
        else:
            packed_rows = torch.empty((len(rows), stored.shape[1]), dtype=torch.uint8)
            for row, target in zip(rows, packed_rows, strict=True):
                self._store.files.read(stored.narrow(0, row, 1), target)
            self._store.disk.add_bytes_read(packed_rows.nbytes)
        return slab.packing.decode([packed_rows], Box(range(len(rows)), range(slab.shape[1])))

    def _decode_one_by_one(
        self, slab: PackedExtent, rows: list[int], data: torch.Tensor | None
    ) -> list[torch.Tensor]:
        extents = [slab.narrow(0, row, 1) for row in rows]
        if data is not None:
            packed = slab.operand(data)
            return [packed.expand(extent) for extent in extents]
        values = []
        for extent in extents:
            buffer = torch.empty(extent.num_bytes, dtype=torch.uint8)
            self._store.files.read(extent, buffer)
            self._store.disk.add_bytes_read(len(buffer))
            values.append(extent.view(buffer))
        return values


def _has_independent_rows(slab: PackedExtent) -> bool:
    """Return whether each row is one run of bytes that decodes the same wherever it lies.

    That holds for the tables of GGUF and --quantize. In other formats, rows may share scales.
    """
    layout = slab.packing
    if not isinstance(layout, BlockLayout) or layout.step[0] != 1 or layout.rows_per_scale:
        return False
    width = layout.shape[1]
    return slab.shape[1] == width and slab.strides == (width, 1)
