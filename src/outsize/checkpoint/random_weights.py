"""Makes up weights, for trying a model's size and speed without downloading it."""

from collections.abc import Sequence
from pathlib import Path

import torch

from outsize.checkpoint.block_decoders.floats import EXPONENT_BIAS
from outsize.checkpoint.ggml_blocks import FORMATS, BlockFormat
from outsize.checkpoint.scratch_file import ScratchFile
from outsize.checkpoint.stored_tensor import Extent
from outsize.checkpoint.weight_files import WeightFiles
from outsize.utils.reporter import Reporter
from outsize.utils.units import MiB

# The weights are a repeating pattern. Its lengths are primes, so that rows differ.
_PATTERN_VALUES = 524_287
_PATTERN_BLOCKS = 16_381

_WEIGHT_STD = 0.02
_MXFP4_EXPONENT = -7
"""Gives MXFP4's values about that spread."""
_SAMPLE_BLOCKS = 64
"""Enough to measure the spread of a format's levels."""
_SCALE_OFFSETS = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q6_K": (208,)}
"""Where a block has its float16 scales, unless it has just one, at its start."""
_WRITE_BYTES = MiB


def random_file(format: str = "") -> str:
    """Return the name of the imaginary file that holds plain values, or blocks of `format`.

    Tensors must not overlap even if their files differ, since all are written to one real file.
    """
    return f"the random weights {format}".rstrip()


def _random_blocks(block_format: BlockFormat) -> torch.Tensor:
    """Return bytes with any levels, and scales of either sign that give the usual spread."""
    generator = torch.Generator().manual_seed(0)
    shape = (_PATTERN_BLOCKS, block_format.num_bytes)
    if block_format.name == "F8_E4M3":
        values = torch.randn(_PATTERN_BLOCKS, generator=generator) * _WEIGHT_STD
        return values.to(torch.float8_e4m3fn).view(torch.uint8)
    blocks = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    if block_format.name == "MXFP4":
        blocks[:, 0] = EXPONENT_BIAS + _MXFP4_EXPONENT
        return blocks.flatten()
    blocks.masked_fill_(blocks == 128, 0)  # No quantizer writes a level of -128.
    signs = torch.randint(2, (_PATTERN_BLOCKS, 1), generator=generator) * 2.0 - 1

    def set_scales(magnitude: float) -> None:
        for offset in _SCALE_OFFSETS.get(block_format.name, (0,)):
            blocks[:, offset : offset + 2] = (signs * magnitude).half().view(torch.uint8)

    set_scales(1)
    unscaled_std = float(block_format.decode(blocks[:_SAMPLE_BLOCKS]).std())
    set_scales(_WEIGHT_STD / unscaled_std)
    return blocks.flatten()


class RandomFiles(WeightFiles):
    """Serves the imaginary files that `random_file` names.

    Each byte depends only on its file and offset, so every budget gives the same model.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        values = torch.randn(_PATTERN_VALUES, generator=generator) * _WEIGHT_STD
        self._patterns = {random_file(): values.to(dtype).view(torch.uint8)}

    def _read_raw(self, raw: Extent, target: torch.Tensor) -> None:
        runs = target[: raw.num_bytes].split(raw.run_bytes)
        for index, run in enumerate(runs):
            self._fill(raw.file, raw.offset + index * raw.pitch, run)

    def _pattern(self, file: str) -> torch.Tensor:
        """Return the bytes that an imaginary file repeats."""
        if file not in self._patterns:
            format_name = file.split()[-1]
            self._patterns[file] = _random_blocks(FORMATS[format_name])
        return self._patterns[file]

    def _fill(self, file: str, offset: int, target: torch.Tensor) -> None:
        """Fill `target` with the bytes of an imaginary file from `offset` on."""
        pattern = self._pattern(file)
        done_bytes = 0
        while done_bytes < len(target):
            start = (offset + done_bytes) % len(pattern)
            num_bytes = min(len(pattern) - start, len(target) - done_bytes)
            target[done_bytes : done_bytes + num_bytes] = pattern[start : start + num_bytes]
            done_bytes += num_bytes

    def write(self, slabs: Sequence[Extent], scratch: Path, reporter: Reporter) -> ScratchFile:
        """Put the slabs that will be streamed on disk, so that they cost what real ones would."""
        reads = [raw for slab in slabs for raw, _ in slab.reads]
        file = ScratchFile(scratch, max(raw.offset + raw.num_bytes for raw in reads))
        for raw in reads:
            self._files[raw.file] = file
        buffer = torch.empty(_WRITE_BYTES, dtype=torch.uint8)
        total_bytes = sum(raw.num_bytes for raw in reads)
        with reporter.progress("Writing random weights", total_bytes) as advance:
            for raw in sorted(reads, key=lambda raw: raw.offset):
                for start in range(0, raw.num_bytes, _WRITE_BYTES):
                    piece = buffer[: raw.num_bytes - start]
                    self._fill(raw.file, raw.offset + start, piece)
                    file.write(raw.offset + start, piece)
                advance(raw.num_bytes)
        file.flush()
        return file
