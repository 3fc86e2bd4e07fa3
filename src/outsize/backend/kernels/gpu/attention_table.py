"""Packs an `AttentionMetadata` into one tensor, so that it reaches the GPU in a single copy.

A row is one head of one token. The heads that share keys are neighbouring rows, and a tile is the
run of one span's rows that one Triton program takes. The table is int32, and holds in this order:

- each token's first key
- each token's last key
- for each span, its first token, first key and last key; then a triple that starts with the number
  of tokens, so that the last span has an end too
- for each tile, its span and its first row
- the page table as [pages, spans], so that as sequences grow, the table only grows at its end
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from outsize.backend.kernels.base import AttentionMetadata

MIN_TILE_ROWS = 16  # A tensor core takes no fewer.


class Tiling(NamedTuple):
    """How a chunk's rows are cut into tiles, and the other numbers that describe its table."""

    tile_rows: int
    tiles: tuple[tuple[int, int], ...]
    """The span and the first row of each tile, in the order that they should start in."""
    num_tokens: int
    num_spans: int

    @property
    def pages_offset(self) -> int:
        """Where in the table the pages begin."""
        return 2 * self.num_tokens + 3 * (self.num_spans + 1) + 2 * len(self.tiles)


def cut_into_tiles(metadata: AttentionMetadata, group_size: int, max_tile_rows: int) -> Tiling:
    """Cut the rows into tiles, where `group_size` heads share each key."""
    first_rows = [start * group_size for start in metadata.span_starts.tolist()]
    spans = list(pairwise(first_rows))
    max_span_rows = max(stop - start for start, stop in spans)
    tile_rows = MIN_TILE_ROWS if max_span_rows <= MIN_TILE_ROWS else max_tile_rows
    tiles = [(span, row) for span, rows in enumerate(spans) for row in range(*rows, tile_rows)]
    tiles.reverse()  # Later tokens see more keys, so they take longest.
    return Tiling(tile_rows, tuple(tiles), first_rows[-1] // group_size, len(spans))


def pack_table(metadata: AttentionMetadata, tiling: Tiling) -> torch.Tensor:
    """Return the table, on the CPU."""
    first_keys = metadata.first_keys.numpy()
    last_keys = metadata.last_keys.numpy()
    span_starts = metadata.span_starts.numpy()

    spans = np.zeros((len(span_starts), 3), np.int32)
    spans[:, 0] = span_starts
    spans[:-1, 1] = np.minimum.reduceat(first_keys, span_starts[:-1])
    spans[:-1, 2] = np.maximum.reduceat(last_keys, span_starts[:-1])

    sections = [first_keys, last_keys, spans, np.array(tiling.tiles), metadata.pages.numpy().T]
    return torch.from_numpy(np.concatenate(sections, axis=None, dtype=np.int32))
