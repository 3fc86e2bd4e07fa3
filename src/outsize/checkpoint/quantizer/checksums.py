"""The evidence that a cache is still right: checksums of its tensors, and of the model's files.

Caches store all of these, so a change to any would make existing caches unusable.
"""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch

from outsize.checkpoint.quantizer.layout import PlacedTensor
from outsize.checkpoint.stored_tensor import StoredTensor, files_of
from outsize.checkpoint.weight_files import ALIGNMENT, WeightFiles, read_error
from outsize.utils.reporter import Advance
from outsize.utils.units import MiB

_SAMPLE_BYTES = 256
_READ_BYTES = MiB


def file_stamps(sources: Mapping[str, StoredTensor]) -> list[list[Any]]:
    """Return the name, size and modification time of each file that holds any of `sources`."""
    stamps = []
    for path in sorted(files_of(sources.values())):
        try:
            status = Path(path).stat()
        except OSError as error:
            raise read_error(path, error) from None
        stamps.append([Path(path).name, status.st_size, status.st_mtime_ns])
    return stamps


def samples_crc(sources: Mapping[str, StoredTensor]) -> int:
    """Return a CRC-32 of a few bytes from the middle of each tensor.

    It catches files that are replaced but keep their times, as those in a container image do.
    """
    crc = 0
    buffer = torch.empty(_SAMPLE_BYTES, dtype=torch.uint8)
    with WeightFiles(files_of(sources.values())) as files:
        for name in sorted(sources):
            raw, _ = sources[name].extents[0].reads[0]
            half_bytes = raw.num_bytes // 2
            sample = buffer[:half_bytes]
            files[raw.file].read(raw.offset + half_bytes, sample)
            crc = zlib.crc32(sample.numpy().data, crc)
    return crc


def whole_crc(file: IO[bytes], placed: PlacedTensor, advance: Advance) -> int:
    """Return the CRC-32 of all of a tensor in a cache, and report the bytes read to `advance`."""
    crc = 0
    file.seek(placed.offset)
    for start in range(0, placed.num_bytes, _READ_BYTES):
        data = file.read(min(_READ_BYTES, placed.num_bytes - start))
        crc = zlib.crc32(data, crc)
        advance(len(data))
    return crc


def ends_crc(file: IO[bytes], placed: PlacedTensor) -> int:
    """Return the CRC-32 of a page's worth from each end of a tensor in a cache."""
    crc = 0
    end_bytes = min(ALIGNMENT, placed.num_bytes)
    for offset in (placed.offset, placed.offset + placed.num_bytes - end_bytes):
        file.seek(offset)
        crc = zlib.crc32(file.read(end_bytes), crc)
    return crc
