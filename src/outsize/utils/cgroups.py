"""Finds the Linux control groups (cgroups) that this process belongs to.

A container's limits and counters are files in its cgroup's folder. Version 1 has one hierarchy of
such folders for each controller, such as `memory` or `cpu`, and version 2 has one for them all.
"""

from dataclasses import dataclass
from pathlib import Path

FILESYSTEM_ROOT = Path("/")


@dataclass(frozen=True)
class Cgroup:
    """This process's group in one hierarchy."""

    mount: Path
    path: Path
    """Relative to `mount`."""
    version: int

    @property
    def folder(self) -> Path:
        """The folder that holds the group's own files."""
        return self.mount / self.path

    def folders_up_to_root(self) -> list[Path]:
        """Return the folders of the group and of all its ancestors, whose limits bind it too."""
        return [self.mount / path for path in (self.path, *self.path.parents)]


def own_cgroups(controller: str, root: Path = FILESYSTEM_ROOT) -> list[Cgroup]:
    """Return this process's group in each hierarchy that may have `controller`.

    The list is empty on a system without cgroups. `root` is the folder that holds /proc and /sys.
    """
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    groups = []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        version = 1 if controllers else 2
        if version == 2 or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controllers
            groups.append(Cgroup(mount, Path(path.lstrip("/")), version))
    return groups
