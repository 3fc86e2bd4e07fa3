"""How much RAM and how many cores this process may use, inside whatever container it is in."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "outsize"


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The process's own cgroup and every ancestor, in either version of the hierarchy."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (
                root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents)
            )


def _memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit, and the room under it once clean file pages are dropped."""
    versions = [("memory.max", "memory.current", ""), ("memory.high", "memory.current", "")]
    versions.append(("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
    for group in _cgroups("memory", root):
        for limit_file, usage_file, prefix in versions:
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                limit, usage = (
                    int((group / name).read_text()) for name in (limit_file, usage_file)
                )
                stat = dict(
                    line.split() for line in (group / "memory.stat").read_text().splitlines()
                )
                cached = sum(
                    int(stat.get(prefix + name, 0)) for name in ("active_file", "inactive_file")
                )
                yield limit, max(0, limit - usage + cached)


def ram_total_and_available(root: Path = _ROOT) -> tuple[int, int]:
    machine = psutil.virtual_memory()
    limits = [(machine.total, machine.available), *_memory_limits(root)]
    return min(total for total, _ in limits), min(available for _, available in limits)


def core_quota(root: Path = _ROOT) -> int | None:
    """torch counts the host's cores, and more threads than the quota only wait on each other."""
    quotas = []
    for group in _cgroups("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = (
                    int(word) for name in names for word in (group / name).read_text().split()
                )
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def is_in_ram(folder: Path) -> bool:
    """Whether files here would take RAM, as on tmpfs."""
    mounts = [
        mount
        for mount in psutil.disk_partitions(all=True)
        if folder.resolve().is_relative_to(mount.mountpoint)
    ]
    return bool(mounts) and max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype in (
        "tmpfs",
        "ramfs",
    )
