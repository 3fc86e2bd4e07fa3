"""The folder of quantized caches: naming them, listing them, and adding one whole or not at all."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from outsize.checkpoint.atomic_io import atomic_write
from outsize.checkpoint.quantizer.cache_format import QuantCacheTable, UnusableCache
from outsize.utils.reporter import Reporter

_FILE_NAME = re.compile(r"[\w.-]*-int[48]-[0-9a-f]{10}\.(blocks|draft)", re.ASCII)
"""Only files with such names are ever listed or removed."""
_UNFINISHED_SUFFIX = ".draft"
_MAX_LABEL_CHARACTERS = 64
_DIGEST_CHARACTERS = 10


@dataclass(frozen=True)
class QuantCacheEntry:
    """One cache file, as `outsize cache` lists it."""

    name: str
    path: str
    bytes: int
    model: str | None = None
    quantize: str | None = None
    made: int | None = None
    problem: str | None = None
    """Why it cannot be used, as far as its header shows."""


def model_key(model: str) -> str:
    """Return what identifies a model's caches: its hub id, or the one true spelling of its path."""
    path = Path(model).expanduser()
    return str(path.resolve()) if path.exists() else model


class QuantCacheDir:
    """The caches under one scratch folder."""

    def __init__(self, scratch: Path) -> None:
        self.folder = scratch / "quantized"

    def path(self, key: str, quantize: str) -> Path:
        """Return where the cache for a `model_key` and a value of --quantize belongs.

        A model that changes keeps its path, so that the new cache replaces the old.
        """
        label = re.sub(r"[^\w.-]", "_", Path(key).name, flags=re.ASCII)
        label = label[:_MAX_LABEL_CHARACTERS].lstrip(".-")
        digest = hashlib.sha256(os.fsencode(key)).hexdigest()[:_DIGEST_CHARACTERS]
        return self.folder / f"{label}-{quantize}-{digest}.blocks"

    def entries(self) -> list[QuantCacheEntry]:
        """Describe every cache, usable or not."""
        entries = []
        for path in self._cache_files():
            with suppress(FileNotFoundError):  # Another process may remove it meanwhile.
                entries.append(_describe(path))
        return entries

    def _cache_files(self) -> list[Path]:
        paths = self.folder.glob("*")
        return sorted(path for path in paths if _FILE_NAME.fullmatch(path.name) and path.is_file())

    @contextmanager
    def locked(self, reporter: Reporter) -> Iterator[None]:
        """Be the folder's only writer. The system frees the lock however its holder ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / ".lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            with reporter.phase("Waiting for another process that is quantizing"):
                lock.acquire()
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def create(self, path: Path) -> Iterator[IO[bytes]]:
        """Open a new file that appears at `path` if the block succeeds. Call it inside `locked`.

        Where the system allows, the file has no name until then, so a kill leaves nothing.
        """
        path.unlink(missing_ok=True)
        for other in self._cache_files():
            if other.suffix == _UNFINISHED_SUFFIX:  # Its writer was killed.
                other.unlink(missing_ok=True)

        descriptor = self._open_nameless()
        if descriptor is None:
            with atomic_write(path, "w+b", path.with_suffix(_UNFINISHED_SUFFIX)) as file:
                yield file
            return
        with os.fdopen(descriptor, "w+b") as file:
            yield file
            # Python follows the link in /proc only if it is given some `src_dir_fd`.
            os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)

    def _open_nameless(self) -> int | None:
        """Return the descriptor of a new file with no name, or None if the system has no such."""
        if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
            with suppress(OSError):
                return os.open(self.folder, os.O_TMPFILE | os.O_RDWR, 0o666)
        return None


def _describe(path: Path) -> QuantCacheEntry:
    entry = QuantCacheEntry(name=path.stem, path=str(path), bytes=path.stat().st_size)
    try:
        with path.open("rb") as file:
            table = QuantCacheTable.read(file)
    except UnusableCache as error:
        problem = str(error)
    except PermissionError:
        problem = "cannot be read"
    else:
        return replace(entry, model=table.model, quantize=table.quantize, made=table.made)
    if path.suffix == _UNFINISHED_SUFFIX:
        problem = "is unfinished"
    return replace(entry, problem=problem)
