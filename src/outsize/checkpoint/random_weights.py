"""Random weights, for trying a model's size and speed without downloading it."""

from collections.abc import Sequence
from pathlib import Path

import torch

from outsize.checkpoint.ggml_blocks import FORMATS, BlockFormat
from outsize.checkpoint.scratch_file import ScratchFile
from outsize.checkpoint.stored_tensor import Extent
from outsize.checkpoint.weight_files import WeightFiles
from outsize.utils.reporter import Reporter
from outsize.utils.units import MiB

_PERIOD, _BLOCK_PERIOD = 524_287, 16_381  # before the pattern repeats: primes, so that rows differ
_SPREAD = 0.02
_SCALES_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)}


def random_file(format: str = "") -> str:
    """An imaginary file of plain values, or of blocks. Their tensors must not overlap, as they share a real one."""
    return f"the random weights {format}".rstrip()


def _random_blocks(format: BlockFormat, chance: torch.Generator) -> torch.Tensor:
    """Any levels, with scales of either sign that give the values their usual spread."""
    blocks = torch.randint(
        256, (_BLOCK_PERIOD, format.num_bytes), generator=chance, dtype=torch.uint8
    )
    if format.name == "MXFP4":
        blocks[:, 0] = 120  # 2^-7
        return blocks.flatten()
    blocks.masked_fill_(blocks == 128, 0)  # no quantizer writes a level of -128
    signs = torch.randint(2, (_BLOCK_PERIOD, 1), generator=chance) * 2.0 - 1

    def scale_by(size: float) -> None:
        for at in _SCALES_AT.get(format.name, (0,)):
            blocks[:, at : at + 2] = (signs * size).half().view(torch.uint8)

    scale_by(1)
    scale_by(_SPREAD / float(format.decode(blocks[:64]).std()))
    return blocks.flatten()


class RandomFiles(WeightFiles):
    """Each byte depends only on its file and offset, so every budget gives the same model."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        values = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0)) * _SPREAD
        self._patterns = {random_file(): values.to(dtype).view(torch.uint8)}

    def _read(self, raw: Extent, target: torch.Tensor) -> None:
        run_bytes = max(raw.strides) * raw.dtype.itemsize if raw.pitch else raw.num_bytes
        for row, run in enumerate(target[: raw.num_bytes].split(run_bytes)):
            self._fill(raw.file, raw.offset + row * raw.pitch, run)

    def _fill(self, file: str, offset: int, target: torch.Tensor) -> None:
        if file not in self._patterns:
            self._patterns[file] = _random_blocks(
                FORMATS[file.split()[-1]], torch.Generator().manual_seed(0)
            )
        pattern = self._patterns[file]
        while len(target):
            piece = pattern[offset % len(pattern) :][: len(target)]
            target[: len(piece)] = piece
            target, offset = target[len(piece) :], offset + len(piece)

    def write(self, slabs: Sequence[Extent], scratch: Path, reporter: Reporter) -> ScratchFile:
        """Puts the streamed slabs on disk, so that reading them costs what real ones would."""
        buffer, runs = (
            torch.empty(MiB, dtype=torch.uint8),
            [raw for slab in slabs for raw, _ in slab.reads],
        )
        file = ScratchFile(scratch, max(run.offset + run.num_bytes for run in runs))
        self._files |= dict.fromkeys((run.file for run in runs), file)
        with reporter.progress(
            "Writing random weights", sum(run.num_bytes for run in runs)
        ) as advance:
            for run in sorted(runs, key=lambda run: run.offset):
                for start in range(0, run.num_bytes, MiB):
                    piece = buffer[: run.num_bytes - start]
                    self._fill(run.file, run.offset + start, piece)
                    file.write(run.offset + start, piece)
                advance(run.num_bytes)
        file.flush()
        return file
