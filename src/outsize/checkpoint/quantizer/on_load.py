"""Quantizes a model as it is loaded, with no cache. That suits a small one that stays resident."""

import threading
from collections.abc import Mapping

import torch

from outsize.checkpoint.ggml_blocks import FORMATS
from outsize.checkpoint.quantizer.encode import encode_bands
from outsize.checkpoint.quantizer.layout import PlacedTensor
from outsize.checkpoint.stored_tensor import Extent, StoredTensor, files_of
from outsize.checkpoint.weight_files import WeightFiles

UNWRITTEN_CACHE = "the rounded weights"
"""The name of the imaginary cache file."""


class RoundingFiles(WeightFiles):
    """Serves a model's real files, and an imaginary cache whose bytes are made as they are read.

    `layout` says where that cache has each of `sources`. Each read from it must be of whole rows of
    one matrix.
    """

    def __init__(
        self, layout: Mapping[str, PlacedTensor], sources: Mapping[str, StoredTensor]
    ) -> None:
        super().__init__(files_of(sources.values()))
        self._layout = layout
        self._sources = sources
        self._encode_lock = threading.Lock()  # The plan has room for one thread's temporaries.

    def _read_raw(self, raw: Extent, target: torch.Tensor) -> None:
        if raw.file != UNWRITTEN_CACHE:
            super()._read_raw(raw, target)
            return
        name = self._name_at(raw.offset)
        format_name = self._layout[name].format
        rows = self._source_rows(name, raw)
        block_bytes = FORMATS[format_name].num_bytes
        blocks = target[: raw.num_bytes].view(raw.shape[0], -1, block_bytes)
        first_row = 0
        with self._encode_lock:
            for band in encode_bands(self, name, rows, format_name):
                blocks[first_row : first_row + len(band)] = band
                first_row += len(band)

    def _name_at(self, offset: int) -> str:
        """Return the name of the tensor that holds a byte of the imaginary cache."""
        return next(
            name
            for name, placed in self._layout.items()
            if placed.offset <= offset < placed.offset + placed.num_bytes
        )

    def _source_rows(self, name: str, raw: Extent) -> StoredTensor:
        """Return the unquantized rows that a read of the imaginary cache stands for."""
        placed = self._layout[name]
        source = placed.swap_if_transposed(self._sources[name])
        num_rows, row_bytes = raw.shape
        rows_before = (raw.offset - placed.offset) // row_bytes
        expert, first_row = divmod(rows_before, source.shape[-2])
        if len(source.shape) == 3:
            source = source.narrow(0, expert, 1)
        return source.narrow(-2, first_row, num_rows)
