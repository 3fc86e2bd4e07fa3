"""The Hugging Face download cache, which outsize shares with transformers.

In it, a repository has `blobs/` with the files' contents, `snapshots/COMMIT/` with links to them
under their own names, and `refs/REVISION` with the commit of each branch or tag.
"""

import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from outsize.checkpoint.atomic_io import atomic_write

_COMMIT = re.compile(r"[0-9a-f]{40}")
_LISTING_VERSION = 1


def cache_root(download_dir: str | Path | None) -> Path:
    """Return the cache's folder, given the value of --download-dir."""
    return Path(download_dir or constants.HF_HUB_CACHE).expanduser().absolute()


@dataclass(frozen=True)
class CachedRepo:
    """One repository's place in the cache, which need not exist yet."""

    root: Path
    repo: str

    @classmethod
    def all_in(cls, root: Path) -> list["CachedRepo"]:
        """Return every model repository in the cache at `root`."""
        folders = sorted(path for path in root.glob("models--*") if path.is_dir())
        names = [folder.name.removeprefix("models--") for folder in folders]
        return [cls(root, name.replace("--", "/")) for name in names]

    @property
    def folder(self) -> Path:
        """The folder that holds all of the repository's files."""
        return self.root / f"models--{self.repo.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        """Return the folder of one commit's files."""
        return self.folder / "snapshots" / commit

    def blob(self, etag: str) -> Path:
        """Return where the contents with this checksum belong."""
        return self.folder / "blobs" / etag

    def lock_path(self, etag: str) -> Path:
        """Return the lock that the hub's own client takes to download a blob."""
        return self.root / ".locks" / self.folder.name / f"{etag}.lock"

    def commit_of(self, revision: str) -> str | None:
        """Return the commit that a revision stands for, if the cache has a snapshot of it."""
        ref = self.folder / "refs" / revision
        commit = ref.read_text().strip() if ref.is_file() else revision
        return commit if commit and self.snapshot(commit).is_dir() else None

    def commits_for(self, revision: str) -> list[str]:
        """Return the cached commits that can stand for a revision offline, the best first.

        For the default branch, those include its earlier commits: all that no other ref names.
        """
        current = self.commit_of(revision)
        commits = [current] if current else []
        if revision != constants.DEFAULT_REVISION:
            return commits
        refs = [path for path in self.folder.glob("refs/**/*") if path.is_file()]
        named = {ref.read_text().strip() for ref in refs}
        snapshots = [path for path in self.folder.glob("snapshots/*") if path.is_dir()]
        snapshots.sort(key=lambda path: path.stat().st_mtime, reverse=True)
        return commits + [path.name for path in snapshots if path.name not in named]

    def set_commit(self, revision: str, commit: str) -> None:
        """Record which commit a branch or tag stands for."""
        if self.commit_of(revision) != commit:
            _write_text(self.folder / "refs" / revision, commit)

    def cached_names(self, commit: str) -> set[str]:
        """Return the names of the files that a snapshot has."""
        snapshot = self.snapshot(commit)
        files = [path for path in snapshot.rglob("*") if path.is_file()]
        return {path.relative_to(snapshot).as_posix() for path in files}

    def read_listing(self, revision: str) -> set[str] | None:
        """Return the names of all of a commit's files, if `revision` is one that was listed."""
        if _COMMIT.fullmatch(revision):
            with suppress(OSError, ValueError, KeyError, TypeError):
                listing = json.loads(self._listing_path(revision).read_text())
                if listing["version"] == _LISTING_VERSION:
                    return set(listing["files"])
        return None

    def write_listing(self, commit: str, names: Collection[str]) -> None:
        """Keep the names of a commit's files. They never change, so the hub is asked only once."""
        listing = {"version": _LISTING_VERSION, "files": sorted(names)}
        with suppress(OSError):  # A cache that is read-only is still of use.
            _write_text(self._listing_path(commit), json.dumps(listing))

    def _listing_path(self, commit: str) -> Path:
        return self.folder / "trees" / f"{commit}.outsize"


def _write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, "w", path.with_name(f".{path.name}.{os.getpid()}")) as file:
        file.write(text)
