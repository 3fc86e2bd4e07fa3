"""How much RAM and how many cores this process may use, inside whatever container it is in."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from outsize.utils.cgroups import FILESYSTEM_ROOT, own_cgroups


@dataclass(frozen=True)
class _MemoryFiles:
    """The files in a cgroup's folder that describe one kind of memory limit."""

    limit: str
    usage: str
    stat_prefix: str = ""
    """What the keys of memory.stat start with when they include the group's descendants."""


_MEMORY_FILES = (
    _MemoryFiles("memory.max", "memory.current"),
    _MemoryFiles("memory.high", "memory.current"),
    _MemoryFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # Version 1.
)
# The files that hold a quota of CPU time and then its period, in versions 2 and 1.
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
_RAM_FILESYSTEMS = ("tmpfs", "ramfs")


def cache_folder() -> Path:
    """Return the folder where outsize keeps what it can make again. It may not exist yet."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(user_cache) / "outsize"


def ram_total_and_available(root: Path = FILESYSTEM_ROOT) -> tuple[int, int]:
    """Return the total and the available bytes of RAM, under the tightest limit that applies."""
    machine = psutil.virtual_memory()
    total_bytes = machine.total
    available_bytes = machine.available
    for folder in _cgroup_folders("memory", root):
        for files in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # The file is absent, or says "max".
                limit_bytes, room_bytes = _read_memory_limit(folder, files)
                total_bytes = min(total_bytes, limit_bytes)
                available_bytes = min(available_bytes, room_bytes)
    return total_bytes, available_bytes


def core_quota(root: Path = FILESYSTEM_ROOT) -> int | None:
    """Return how many cores' worth of CPU time the container allows, or None without a limit.

    torch counts the host's cores, and more threads than the quota only wait on each other.
    """
    quotas = []
    for folder in _cgroup_folders("cpu", root):
        for names in _CPU_FILES:
            with contextlib.suppress(OSError, ValueError):  # The file is absent, or says "max".
                text = " ".join((folder / name).read_text() for name in names)
                quota_microseconds, period_microseconds = map(int, text.split())
                if quota_microseconds > 0:
                    quotas.append(math.ceil(quota_microseconds / period_microseconds))
    return min(quotas, default=None)


def is_in_ram(folder: Path) -> bool:
    """Return whether files in `folder` would take RAM, as they do on tmpfs."""
    resolved = folder.resolve()
    mounts = [
        mount
        for mount in psutil.disk_partitions(all=True)
        if resolved.is_relative_to(mount.mountpoint)
    ]
    if not mounts:
        return False
    # Of two mounts at one point, the later hides the earlier.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    return innermost.fstype in _RAM_FILESYSTEMS


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """Yield the folder of every cgroup that may limit this process."""
    for group in own_cgroups(controller, root):
        yield from group.folders_up_to_root()


def _read_memory_limit(folder: Path, files: _MemoryFiles) -> tuple[int, int]:
    """Return a limit in bytes, and the room under it once cached file pages are dropped."""
    limit_bytes = int((folder / files.limit).read_text())
    used_bytes = int((folder / files.usage).read_text())
    stat_lines = (folder / "memory.stat").read_text().splitlines()
    stat = dict(line.split() for line in stat_lines)
    # Version 1 states here the limit of an ancestor whose folder a container cannot see.
    limit_bytes = min(limit_bytes, int(stat.get("hierarchical_memory_limit", limit_bytes)))
    active_bytes = int(stat.get(f"{files.stat_prefix}active_file", 0))
    inactive_bytes = int(stat.get(f"{files.stat_prefix}inactive_file", 0))
    return limit_bytes, max(0, limit_bytes - used_bytes + active_bytes + inactive_bytes)
