"""Keeps how much each expert was used from one run to the next, so that a cache starts warm.

A history is a safetensors file in the cache folder, with the policy's moving averages. It is only a
hint: one that is absent, damaged or of another version is ignored.
"""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from outsize.checkpoint.expert_layer import ExpertLayer
from outsize.utils import host_limits

_FOLDER = "expert-use-v1"
_KEY = "averages"


def history_path(layers: Sequence[ExpertLayer]) -> Path:
    """Return the file for the history of these experts, which goes by where they are stored."""
    digest = hashlib.sha256()
    for layer in layers:
        stored, _ = layer.part(0, 0).extent.reads[0]
        place = (layer.name, layer.num_experts, os.path.realpath(stored.file), stored.offset)
        digest.update(repr(place).encode())
    return host_limits.cache_folder() / _FOLDER / f"{digest.hexdigest()[:32]}.safetensors"


def load_history(path: Path, averages: NDArray[np.float32]) -> None:
    """Overwrite `averages` with those that an earlier run saved, if it did."""
    with contextlib.suppress(OSError, KeyError, SafetensorError):
        saved = load_file(path)[_KEY]
        if saved.shape == averages.shape and ((saved >= 0) & (saved <= 2)).all():
            averages[:] = saved


def save_history(path: Path, averages: NDArray[np.float32]) -> None:
    """Write the averages if that is possible. Failing only costs the next run a cold start."""
    with contextlib.suppress(OSError, SafetensorError):
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({_KEY: averages}, path)
