"""Runs a command and watches it from outside.

Nothing in this process may import torch, because the peak that the kernel reports for a child
starts from its parent's.
"""

import contextlib
import json
import mmap
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

KiB = 1 << 10
MiB = 1 << 20
GiB = 1 << 30

_SENTENCE = "the river ran past an old stone house and down to a field"
WORDS = tuple(_SENTENCE.split())
"""What made-up prompts are made of. Each word is one token, to every model here."""

_READ_BYTES = 8 * MiB
_SECTOR_BYTES = 512
_EVICT_INTERVAL_SECONDS = 0.25
_MAX_ERROR_CHARACTERS = 2000


@dataclass(frozen=True)
class Run:
    """What one command printed, and what it cost."""

    output: Any
    """The JSON that it printed."""
    peak_bytes: int
    """Its peak RAM, as the kernel counted it."""
    disk_bytes: int
    """What it read from the disk itself, and not from the page cache."""

    @property
    def planned_bytes(self) -> int:
        """Return the peak RAM that a command of outsize's had planned."""
        return self.output["planned_peak"]["ram"]

    @property
    def kept_to_plan(self) -> bool:
        """Return whether a command of outsize's stayed inside its planned RAM."""
        return self.peak_bytes <= self.planned_bytes

    @property
    def planned_vram_bytes(self) -> int:
        """Return the peak that a command of outsize's had planned for its first GPU."""
        return self.output["planned_peak"]["vram"][0]

    @property
    def peak_vram_bytes(self) -> int:
        """Return the peak that it measured there itself."""
        return self.output["measured_peak"]["vram"][0]

    @property
    def kept_to_vram_plan(self) -> bool:
        """Return whether a command of outsize's stayed inside its planned VRAM."""
        return self.peak_vram_bytes <= self.planned_vram_bytes

    @property
    def prefill_rate(self) -> float:
        """Return one answer's prompt tokens a second."""
        return self.output["prompt_tokens"] / self.output["prefill_seconds"]

    @property
    def decode_rate(self) -> float:
        """Return one answer's tokens a second, after the first."""
        return (len(self.output["token_ids"]) - 1) / self.output["decode_seconds"]

    @property
    def batch_rate(self) -> float:
        """Return a batch's new tokens a second, with the time for its prompts included."""
        return self.output["new_tokens"] / self.output["seconds"]


def as_strings(command: Iterable[object]) -> list[str]:
    """Return a command whose words may be paths and numbers, as `subprocess` takes it."""
    return [str(word) for word in command]


def run(
    command: Sequence[object], *, cold: Sequence[Path] = (), env: dict[str, str] | None = None
) -> Run:
    """Run a command that prints JSON, and raise if it fails.

    Files under the `cold` folders are kept out of the page cache, as they would be on a machine
    that is too small for them.
    """
    words = as_strings(command)
    with (
        tempfile.TemporaryFile() as stdout,
        tempfile.TemporaryFile() as stderr,
        _kept_cold(cold),
    ):
        child = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            env=os.environ | (env or {}),
        )
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if child.returncode:
            errors = stderr.read().decode()[-_MAX_ERROR_CHARACTERS:]
            raise subprocess.CalledProcessError(child.returncode, words, stdout.read(), errors)
        return Run(
            output=json.loads(stdout.read()),
            peak_bytes=usage.ru_maxrss * KiB,
            disk_bytes=usage.ru_inblock * _SECTOR_BYTES,
        )


@contextlib.contextmanager
def _kept_cold(folders: Sequence[Path]) -> Iterator[None]:
    """Evict the files under `folders`, and go on doing so until the block ends."""
    finished = threading.Event()

    def keep_evicting() -> None:
        while not finished.wait(_EVICT_INTERVAL_SECONDS):
            evict(folders)

    evict(folders)
    threading.Thread(target=keep_evicting, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def evict(folders: Sequence[Path]) -> None:
    """Drop the files under `folders` from the page cache."""
    for path in _files_under(folders):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(folders: Sequence[Path]) -> None:
    """Bring the files under `folders` into the page cache."""
    for path in _files_under(folders):
        with path.open("rb", buffering=0) as file:
            while file.read(_READ_BYTES):
                pass


def _files_under(folders: Sequence[Path]) -> list[Path]:
    return [path for folder in folders for path in folder.rglob("*") if path.is_file()]


def direct_read_rate(path: Path) -> float:
    """Return the bytes a second of reading a whole file, with the best of 1, 2 and 4 readers."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    offsets = range(0, path.stat().st_size, _READ_BYTES)

    def read(own_offsets: range) -> int:
        buffer = mmap.mmap(-1, _READ_BYTES, flags=mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        return sum(os.preadv(descriptor, [buffer], offset) for offset in own_offsets)

    rates = []
    for num_readers in (1, 2, 4):
        shares = [offsets[reader::num_readers] for reader in range(num_readers)]
        with ThreadPoolExecutor(num_readers) as pool:
            started_at = time.perf_counter()
            num_bytes = sum(pool.map(read, shares))
            rates.append(num_bytes / (time.perf_counter() - started_at))
    os.close(descriptor)
    return max(rates)
