"""Tells one set of files from another, quickly."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from outsize.errors import InputError
from outsize.utils.units import KiB, MiB

_SAMPLE_BYTES = 64 * KiB
_HASHED_BYTES = 64 * MiB


def fingerprint(paths: Sequence[Path]) -> str:
    """Of every size, and of every byte in small data. Large data is sampled evenly."""
    try:
        sizes, digest = [path.stat().st_size for path in paths], hashlib.sha256()
        step = _SAMPLE_BYTES * (1 + sum(sizes) // _HASHED_BYTES)
        for path, size in zip(paths, sizes, strict=True):
            digest.update(size.to_bytes(8))
            with path.open("rb") as file:
                for start in range(0, size, step):
                    file.seek(start)
                    digest.update(file.read(_SAMPLE_BYTES))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return digest.hexdigest()
