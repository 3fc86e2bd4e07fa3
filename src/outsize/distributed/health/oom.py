"""Tells whether the kernel's OOM killer has struck lately.

Its victim only seems to have got SIGKILL, so the kernel's count of such kills has to tell.
"""

import contextlib
import re
import time
from collections import deque
from pathlib import Path

from outsize.utils.cgroups import FILESYSTEM_ROOT, own_cgroups

OOM_CAUSE = (
    "was killed by the kernel's OOM killer: the host or its container ran out of RAM. "
    "Lower --ram, or free some."
)
# Kills are forgotten after a minute. Otherwise another process's could be blamed days later.
_SAMPLE_SECONDS = 10
_NUM_SAMPLES = 6
_COUNTER_FILE_BY_CGROUP_VERSION = {1: "memory.oom_control", 2: "memory.events"}


class OomCounter:
    """Watches the number of OOM kills in this process's cgroup, or else on the whole host."""

    def __init__(self, root: Path = FILESYSTEM_ROOT) -> None:
        self._root = root
        self._samples = deque([self._read_num_kills()], maxlen=_NUM_SAMPLES)
        self._sample_time = time.monotonic()

    def poll(self) -> None:
        """Take a sample if one is due. Call it regularly, so that old kills are forgotten."""
        if time.monotonic() - self._sample_time > _SAMPLE_SECONDS:
            self._samples.append(self._read_num_kills())
            self._sample_time = time.monotonic()

    def has_risen(self) -> bool:
        """Return whether there has been a kill since the oldest sample."""
        return self._read_num_kills() > self._samples[0]

    def _read_num_kills(self) -> int:
        cgroup_files = [
            group.folder / _COUNTER_FILE_BY_CGROUP_VERSION[group.version]
            for group in own_cgroups("memory", self._root)
        ]
        for path in (*cgroup_files, self._root / "proc/vmstat"):
            with contextlib.suppress(OSError):
                if match := re.search(r"(?m)^oom_kill (\d+)", path.read_text()):
                    return int(match[1])
        return 0
