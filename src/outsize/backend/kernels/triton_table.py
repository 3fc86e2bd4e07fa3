"""Packs an `AttentionMetadata` into one tensor, so that it reaches the GPU in a single copy.

A row is one head of one token. The heads that share keys are neighbouring rows, and a tile is the
run of one span's rows that one Triton program takes. The table is int32, and holds in this order:

- each token's first key
- each token's last key
- for each span, its first token, first key and last key; then a triple that starts with the number
  of tokens, so that the last span has an end too
- for each tile, its span and its first row
- the page table
"""

from dataclasses import dataclass

import numpy as np
import torch

from outsize.backend.kernels.base import AttentionMetadata

MIN_TILE_ROWS = 16  # A tensor core takes no fewer.


@dataclass(frozen=True)
class AttentionTable:
    """The table on the device, and the numbers that are needed to read it."""

    data: torch.Tensor
    num_tokens: int
    num_spans: int
    pages_offset: int
    pages_per_span: int
    page_shift: int
    tile_rows: int
    num_tiles: int
    max_span_keys: int


def upload_table(
    metadata: AttentionMetadata, group_size: int, max_tile_rows: int, device: torch.device
) -> AttentionTable:
    """Build the table, and start copying it to `device`. `group_size` heads share each key."""
    first_keys = metadata.first_keys.numpy()
    last_keys = metadata.last_keys.numpy()
    span_starts = metadata.span_starts.numpy()
    pages = metadata.pages.numpy()

    spans = np.zeros((len(span_starts), 3), np.int32)
    spans[:, 0] = span_starts
    spans[:-1, 1] = np.minimum.reduceat(first_keys, span_starts[:-1])
    spans[:-1, 2] = np.maximum.reduceat(last_keys, span_starts[:-1])

    max_span_rows = np.diff(span_starts).max() * group_size
    tile_rows = MIN_TILE_ROWS if max_span_rows <= MIN_TILE_ROWS else max_tile_rows
    tiles = _cut_into_tiles((span_starts * group_size).tolist(), tile_rows)

    sections = [first_keys, last_keys, spans, np.array(tiles), pages]
    data = np.concatenate(sections, axis=None, dtype=np.int32)
    return AttentionTable(
        data=torch.from_numpy(data).to(device, non_blocking=True),
        num_tokens=len(first_keys),
        num_spans=len(pages),
        pages_offset=len(data) - pages.size,
        pages_per_span=pages.shape[1],
        page_shift=metadata.page_shift,
        tile_rows=tile_rows,
        num_tiles=len(tiles),
        max_span_keys=int((spans[:, 2] - spans[:, 1]).max()) + 1,
    )


def _cut_into_tiles(span_first_rows: list[int], tile_rows: int) -> list[tuple[int, int]]:
    """Return the span and the first row of each tile, in the order that they should start in."""
    tiles = [
        (span, row)
        for span in range(len(span_first_rows) - 1)
        for row in range(span_first_rows[span], span_first_rows[span + 1], tile_rows)
    ]
    tiles.reverse()  # Later tokens see more keys, so they take longest.
    return tiles
