"""Downloads one file over several connections, so that it resumes however the process ends.

The file is split into parts, which threads write in place into `ETAG.outsize`. Beside it,
`ETAG.outsize.json` records how much of each part is safely on disk.
"""

import hashlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event, Lock
from typing import IO, Any

from outsize.checkpoint.atomic_io import atomic_write
from outsize.checkpoint.remote_file import RemoteFile
from outsize.checkpoint.write_back import MAX_DIRTY_BYTES, write_through
from outsize.errors import OutsizeError
from outsize.utils.reporter import Advance
from outsize.utils.units import KiB, MiB

_RECORD_VERSION = 1
_NUM_CONNECTIONS = 8
_MIN_PART_BYTES = 256 * KiB
_MAX_PART_BYTES = 64 * MiB
"""Each part is a request that counts against the hub's rate limit, so parts are not small."""
_SYNC_INTERVAL_SECONDS = 1
"""How much of a slow download a kill can lose."""
_SHA_256_DIGITS = 64
_SHA_1_DIGITS = 40


class Download:
    """The unfinished copy of a remote file, on its way to becoming `blob`."""

    def __init__(self, file: RemoteFile, blob: Path) -> None:
        self._file = file
        self._blob = blob
        self._partial = blob.with_name(f"{blob.name}.outsize")
        self._record = blob.with_name(f"{blob.name}.outsize.json")
        self._part_bytes = 0
        self._done_bytes: list[int] = []
        """How much of each part has been written."""
        self._lock = Lock()
        """Guards the open file and the counts."""
        self._cancelled = Event()
        self._error: BaseException | None = None
        self._dirty_bytes = 0
        self._synced_at = time.monotonic()
        self._read_record()

    def done_bytes(self) -> int:
        """Return how much need not be fetched again."""
        return sum(self._done_bytes)

    def complete(self, advance: Advance) -> None:
        """Fetch the rest, check it, and rename it to the blob. The caller must hold its lock."""
        if not self._done_bytes:
            self._split_into_parts()
        self._partial.touch()
        with self._partial.open("r+b") as output:
            output.truncate(self._file.num_bytes)
            checksum = self._fetch_parts(output, advance)
        self._record.unlink(missing_ok=True)
        if not checksum.matches():
            self._partial.unlink(missing_ok=True)
            raise OutsizeError(
                f"{self._file.name} arrived damaged (its checksum is wrong). Run the command again."
            )
        # Where locks do not work, as on some network file systems, another process may have won.
        if not self._blob.exists():
            self._partial.replace(self._blob)

    def _read_record(self) -> None:
        """Take up an earlier attempt. Without a usable record, the download starts afresh."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(self._record.read_text())
            is_same_size = self._partial.stat().st_size == self._file.num_bytes
            if record["version"] == _RECORD_VERSION and is_same_size:
                self._part_bytes, self._done_bytes = record["part_bytes"], record["done_bytes"]

    def _split_into_parts(self) -> None:
        num_bytes = self._file.num_bytes
        even_share_bytes = num_bytes // _NUM_CONNECTIONS + 1
        self._part_bytes = min(max(even_share_bytes, _MIN_PART_BYTES), _MAX_PART_BYTES)
        if num_bytes > self._part_bytes and not self._file.serves_ranges():
            self._part_bytes = num_bytes
        self._done_bytes = [0 for _ in range(0, num_bytes, self._part_bytes)]

    def _span(self, part: int) -> tuple[int, int]:
        start = part * self._part_bytes
        return start, min(start + self._part_bytes, self._file.num_bytes)

    def _fetch_parts(self, output: IO[bytes], advance: Advance) -> "_Checksum":
        """Fetch the parts on threads, while this thread hashes each as soon as it is whole."""
        checksum = _Checksum(self._file)
        pool = ThreadPoolExecutor(_NUM_CONNECTIONS, thread_name_prefix="download")
        try:
            parts = range(len(self._done_bytes))
            futures = [pool.submit(self._fetch_part, part, output, advance) for part in parts]
            for part, future in enumerate(futures):
                future.result()
                if self._error:
                    raise self._error
                self._hash_part(part, output, checksum)
        finally:
            self._cancelled.set()
            pool.shutdown(cancel_futures=True)
            self._sync(output)
        return checksum

    def _fetch_part(self, part: int, output: IO[bytes], advance: Advance) -> None:
        start, stop = self._span(part)
        position = start + self._done_bytes[part]
        try:
            for piece in self._file.iter_range(position, stop, self._cancelled):
                with self._lock:
                    self._write(part, piece, output)
                    advance(len(piece))
                if self._cancelled.is_set():
                    return
        except BaseException as error:
            with self._lock:  # The first failure stops the other parts, and is the one reported.
                self._error = self._error or error
            self._cancelled.set()

    def _write(self, part: int, piece: bytes, output: IO[bytes]) -> None:
        output.seek(part * self._part_bytes + self._done_bytes[part])
        output.write(piece)
        self._done_bytes[part] += len(piece)
        self._dirty_bytes += len(piece)
        is_overdue = time.monotonic() - self._synced_at > _SYNC_INTERVAL_SECONDS
        if is_overdue or self._dirty_bytes >= MAX_DIRTY_BYTES:
            self._sync(output)

    def _sync(self, output: IO[bytes]) -> None:
        """Put the written bytes on disk, and only then record that they are there."""
        write_through(output)
        record = {
            "version": _RECORD_VERSION,
            "part_bytes": self._part_bytes,
            "done_bytes": self._done_bytes,
        }
        temporary = self._record.with_suffix(f".{os.getpid()}")
        with atomic_write(self._record, "w", temporary) as file:
            json.dump(record, file)
        self._dirty_bytes = 0
        self._synced_at = time.monotonic()

    def _hash_part(self, part: int, output: IO[bytes], checksum: "_Checksum") -> None:
        start, stop = self._span(part)
        for position in range(start, stop, MiB):
            with self._lock:
                output.seek(position)
                piece = output.read(min(MiB, stop - position))
            checksum.update(piece)


class _Checksum:
    """Compares a file's bytes with its ETag.

    That is the SHA-256 of a large file, and the Git hash of a small one. A mirror may give a plain
    SHA-1 instead, or a tag that is no checksum at all.
    """

    def __init__(self, file: RemoteFile) -> None:
        self._etag = file.etag
        self._digests: list[Any] = []
        if len(file.etag) == _SHA_256_DIGITS:
            self._digests = [hashlib.sha256()]
        elif len(file.etag) == _SHA_1_DIGITS:
            git_header = f"blob {file.num_bytes}\0".encode()
            self._digests = [hashlib.sha1(git_header), hashlib.sha1()]

    def update(self, piece: bytes) -> None:
        for digest in self._digests:
            digest.update(piece)

    def matches(self) -> bool:
        if not self._digests:
            return True
        return any(digest.hexdigest() == self._etag for digest in self._digests)
