"""Hashes a set of files quickly, so that a resumed run notices if its data has changed."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from outsize.errors import InputError
from outsize.utils.units import KiB, MiB

_SAMPLE_BYTES = 64 * KiB
_MAX_HASHED_BYTES = 64 * MiB


def fingerprint(paths: Sequence[Path]) -> str:
    """Return a digest of the files' sizes and content. Large data is only sampled, evenly."""
    digest = hashlib.sha256()
    try:
        sizes = [path.stat().st_size for path in paths]
        stride_bytes = _SAMPLE_BYTES * (1 + sum(sizes) // _MAX_HASHED_BYTES)
        for path, num_bytes in zip(paths, sizes, strict=True):
            digest.update(num_bytes.to_bytes(8))
            with path.open("rb") as file:
                for start in range(0, num_bytes, stride_bytes):
                    file.seek(start)
                    digest.update(file.read(_SAMPLE_BYTES))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return digest.hexdigest()
