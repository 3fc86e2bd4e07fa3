"""Small JSON files in the user's cache, which hold what has been measured on this machine."""

import contextlib
import json
from typing import Any

from filelock import FileLock

from outsize.checkpoint.atomic_io import write_json
from outsize.utils import host_limits

_LOCK_SECONDS = 2.0


def read_cache(name: str) -> dict[str, Any]:
    """Return a file's entries, or none if it is absent or damaged."""
    try:
        return dict(json.loads((host_limits.cache_folder() / name).read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def update_cache(name: str, entries: dict[str, Any]) -> None:
    """Add entries to a file if that is possible. Failing only costs measuring again next time."""
    path = host_limits.cache_folder() / name
    # The folder may be read-only, or on a file system without locks.
    with contextlib.suppress(OSError, NotImplementedError):
        path.parent.mkdir(parents=True, exist_ok=True)
        # The ranks of a job get here together, and would write to the same temporary file.
        with FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
            write_json(path, read_cache(name) | entries)
