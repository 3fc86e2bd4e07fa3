"""Rounds a model as it is loaded, with no cache. That suits a small one that stays resident."""

import threading
from collections.abc import Mapping

import torch

from outsize.checkpoint.ggml_blocks import FORMATS
from outsize.checkpoint.quantizer.encode import bands
from outsize.checkpoint.quantizer.layout import PlacedTensor
from outsize.checkpoint.stored_tensor import Extent, StoredTensor, files_of
from outsize.checkpoint.weight_files import WeightFiles

UNWRITTEN_CACHE = "the rounded weights"


class RoundingFiles(WeightFiles):
    """Serves whole rows of one matrix at a time from `UNWRITTEN_CACHE`, and all else from the real files."""

    def __init__(
        self, layout: Mapping[str, PlacedTensor], sources: Mapping[str, StoredTensor]
    ) -> None:
        super().__init__(files_of(sources.values()))
        self._layout, self._sources, self._rounding = layout, sources, threading.Lock()

    def _read(self, raw: Extent, target: torch.Tensor) -> None:
        if raw.file != UNWRITTEN_CACHE:
            return super()._read(raw, target)
        name, placed = next(
            (n, at) for n, at in self._layout.items() if 0 <= raw.offset - at.offset < at.num_bytes
        )
        source = self._sources[name].transpose(-2, -1) if placed.transposed else self._sources[name]
        num_rows, row_bytes = raw.shape
        expert, first = divmod((raw.offset - placed.offset) // row_bytes, source.shape[-2])
        rows = (source.narrow(0, expert, 1) if len(source.shape) == 3 else source).narrow(
            -2, first, num_rows
        )
        blocks = target[: raw.num_bytes].view(num_rows, -1, FORMATS[placed.format].num_bytes)
        with self._rounding:  # so that its temporaries are there once
            for band in bands(self, name, rows, placed.format):
                blocks[: len(band)], blocks = band, blocks[len(band) :]
