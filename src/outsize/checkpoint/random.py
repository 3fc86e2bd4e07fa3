"""Random weights, for trying a model's size and speed without downloading it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from outsize.checkpoint.files import Files
from outsize.checkpoint.scratch import ScratchFile
from outsize.checkpoint.stored import Extent, StoredTensor
from outsize.reporter import Reporter
from outsize.units import MiB

RANDOM_FILE = "the random weights"
_PERIOD = 524_287  # values before the pattern repeats: a prime, so that rows differ


def random_layout(shapes: Mapping[str, Sequence[int]], dtype: torch.dtype) -> dict[str, StoredTensor]:
    """Places tensors one after another in an imaginary file."""
    tensors, offset = {}, 0
    for name, shape in shapes.items():
        extent = Extent.dense(RANDOM_FILE, offset, dtype, shape)
        tensors[name] = StoredTensor.of(extent)
        offset += extent.num_bytes
    return tensors


class RandomFiles(Files):
    """Each byte depends only on its offset, so every budget gives the same model."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        values = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0)) * 0.02
        self._pattern = values.to(dtype).view(torch.uint8)

    def _read(self, raw: Extent, target: torch.Tensor) -> None:
        self._fill(raw.offset, target[: raw.num_bytes])

    def _fill(self, offset: int, target: torch.Tensor) -> None:
        while len(target):
            piece = self._pattern[offset % len(self._pattern) :][: len(target)]
            target[: len(piece)] = piece
            target, offset = target[len(piece) :], offset + len(piece)

    def write(self, slabs: Sequence[Extent], scratch: Path, reporter: Reporter) -> ScratchFile:
        """Puts the streamed slabs on disk, so that reading them costs what real ones would."""
        buffer = torch.empty(MiB, dtype=torch.uint8)
        file = self._files[RANDOM_FILE] = ScratchFile(scratch, max(slab.offset + slab.num_bytes for slab in slabs))
        with reporter.progress("Writing random weights", sum(slab.num_bytes for slab in slabs)) as advance:
            for slab in sorted(slabs, key=lambda slab: slab.offset):
                for start in range(0, slab.num_bytes, MiB):
                    piece = buffer[: slab.num_bytes - start]
                    self._fill(slab.offset + start, piece)
                    file.write(slab.offset + start, piece)
                advance(slab.num_bytes)
        file.flush()
        return file
