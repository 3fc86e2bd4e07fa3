"""Whether the kernel's OOM killer has struck lately. Its victim sees only SIGKILL, so its counters must tell."""

import contextlib
import re
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

OOM_CAUSE = "was killed by the kernel's OOM killer: the host or its container ran out of RAM. Lower --ram, or free some."
_SAMPLE_SECONDS = 10
_ROOT = Path("/")


class OomCounter:
    def __init__(self, root: Path = _ROOT) -> None:
        self._root = root
        self._samples = deque([self._kills()], maxlen=6)
        self._sampled_at = time.monotonic()

    def poll(self) -> None:
        """Forgets kills after a minute, or one of another process would take the blame days later."""
        if time.monotonic() - self._sampled_at > _SAMPLE_SECONDS:
            self._samples.append(self._kills())
            self._sampled_at = time.monotonic()

    def rose(self) -> bool:
        return self._kills() > self._samples[0]

    def _kills(self) -> int:
        for path in (*self._cgroup_files(), self._root / "proc/vmstat"):
            with contextlib.suppress(OSError):
                if found := re.search(r"(?m)^oom_kill (\d+)", path.read_text()):
                    return int(found[1])
        return 0

    def _cgroup_files(self) -> Iterator[Path]:
        with contextlib.suppress(OSError):
            for line in (self._root / "proc/self/cgroup").read_text().splitlines():
                _, controllers, path = line.split(":", 2)
                if not controllers or "memory" in controllers.split(","):
                    group = self._root / "sys/fs/cgroup" / controllers / path.lstrip("/")
                    yield group / ("memory.oom_control" if controllers else "memory.events")
