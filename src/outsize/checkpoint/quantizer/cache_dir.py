"""The folder of caches: their names, adding one whole or not at all, listing and clearing."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from outsize.checkpoint.quantizer.cache_format import QuantCacheTable, UnusableCache
from outsize.utils.reporter import Reporter

_NAME = re.compile(r"[\w.-]*-int[48]-[0-9a-f]{10}\.(blocks|draft)", re.ASCII)


@dataclass(frozen=True)
class QuantCacheEntry:
    name: str
    path: str
    bytes: int
    model: str | None = None
    quantize: str | None = None
    made: int | None = None
    problem: str | None = None
    """As far as its header shows."""


def model_key(model: str) -> str:
    """A hub id, or one spelling of a path."""
    path = Path(model).expanduser()
    return str(path.resolve()) if path.exists() else model


class QuantCacheDir:
    def __init__(self, scratch: Path) -> None:
        self.folder = scratch / "quantized"

    def path(self, key: str, quantize: str) -> Path:
        """A model that changes keeps its name, so that the new cache takes the old one's place."""
        label = re.sub(r"[^\w.-]", "_", Path(key).name, flags=re.ASCII)[:64].lstrip(".-")
        return (
            self.folder
            / f"{label}-{quantize}-{hashlib.sha256(os.fsencode(key)).hexdigest()[:10]}.blocks"
        )

    def _paths(self) -> list[Path]:
        return sorted(
            path for path in self.folder.glob("*") if _NAME.fullmatch(path.name) and path.is_file()
        )

    def entries(self) -> list[QuantCacheEntry]:
        entries = []
        for path in self._paths():
            with suppress(FileNotFoundError):
                known = path.stem, str(path), path.stat().st_size
                try:
                    with path.open("rb") as file:
                        table = QuantCacheTable.read(file)
                    entries.append(QuantCacheEntry(*known, table.model, table.quantize, table.made))
                except (UnusableCache, PermissionError) as error:
                    problem = str(error) if isinstance(error, UnusableCache) else "cannot be read"
                    entries.append(
                        QuantCacheEntry(
                            *known, problem="is unfinished" if path.suffix == ".draft" else problem
                        )
                    )
        return entries

    @contextmanager
    def locked(self, reporter: Reporter) -> Iterator[None]:
        """For one writer. The system frees the lock however its holder ends."""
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
    def adding(self, path: Path) -> Iterator[IO[bytes]]:
        """Call it locked. Where the system allows, the file has no name until it is whole, so a kill leaves nothing."""
        for old in (path, *(each for each in self._paths() if each.suffix == ".draft")):
            old.unlink(missing_ok=True)
        with ExitStack() as stack:
            if (nameless := self._open_nameless()) is not None:
                yield stack.enter_context(os.fdopen(nameless, "w+b"))
                # Only with a descriptor for a folder does Python follow the link.
                os.link(f"/proc/self/fd/{nameless}", path, src_dir_fd=nameless)
                return
            stack.callback((draft := path.with_suffix(".draft")).unlink, missing_ok=True)
            with draft.open("w+b") as file:
                yield file
            draft.replace(path)

    def _open_nameless(self) -> int | None:
        if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
            with suppress(OSError):
                return os.open(self.folder, os.O_TMPFILE | os.O_RDWR, 0o666)
        return None
