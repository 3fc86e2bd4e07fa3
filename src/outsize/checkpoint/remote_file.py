"""Reads one file on the Hugging Face hub by range, or downloads it.

The hub's own client restarts an interrupted download, sizes its buffers from the host's RAM, and
waits on its lock for ever. So only its HTTP session and its cache layout are used.
"""

import hashlib
import io
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any

import httpx2
from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from outsize.checkpoint.write_back import SyncingWriter
from outsize.errors import InputError, OutsizeError, first_line
from outsize.utils.reporter import Advance
from outsize.utils.units import GiB, KiB, MiB

TIMEOUT_SECONDS = 30
_MAX_ATTEMPTS = 4
_MAX_REQUEST_BYTES = 16 * GiB
"""The hub's CDN refuses larger responses."""
_HEADER_BUFFER_BYTES = 256 * KiB
"""The least that one request fetches while a header is being parsed."""
_SHA_256_DIGITS = 64


@dataclass(frozen=True)
class RemoteFile:
    """A file at one commit of a repository on the hub."""

    name: str
    url: str
    etag: str
    """Its name in the cache. For a large file, that is also its SHA-256."""
    num_bytes: int

    @classmethod
    def find(cls, repo: str, commit: str, name: str) -> "RemoteFile":
        """Ask the hub for a file's size and checksum."""
        url = hf_hub_url(repo, name, revision=commit)
        metadata = get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
        if metadata.size is None or not re.fullmatch(r"[\w-]+", metadata.etag or ""):
            raise InputError(
                f"The hub gave no size or checksum for {name} of {repo}. Is HF_ENDPOINT right?"
            )
        return cls(name, url, str(metadata.etag), metadata.size)

    def iter_range(self, start: int, stop: int) -> Iterator[bytes]:
        """Yield the bytes of a range as they arrive, resuming wherever a connection breaks."""
        position = start
        num_failures = 0
        while position < stop:
            request_start = position
            try:
                for piece in self._request_range(request_start, stop):
                    position += len(piece)
                    yield piece
                if position == request_start:
                    raise httpx2.ReadError("the response was empty")
            except httpx2.HTTPError as error:
                if position > request_start:  # Only failures with no progress between them add up.
                    num_failures = 0
                num_failures += 1
                if num_failures == _MAX_ATTEMPTS or not _is_worth_retrying(error):
                    cause = first_line(error).rstrip(".")
                    raise OutsizeError(
                        f"The download of {self.name} stopped: {cause}. "
                        "Run the command again to resume."
                    ) from None
                time.sleep(2 ** (num_failures - 1) - 1)  # 0, 1 and then 3 seconds.

    def _request_range(self, start: int, stop: int) -> Iterator[bytes]:
        """Yield as much of a range as one request brings."""
        last_byte = min(stop, start + _MAX_REQUEST_BYTES) - 1
        headers = build_hf_headers()
        headers["Range"] = f"bytes={start}-{last_byte}"
        headers["Accept-Encoding"] = "identity"
        with get_session().stream(
            "GET", self.url, headers=headers, timeout=TIMEOUT_SECONDS, follow_redirects=True
        ) as response:
            hf_raise_for_status(response)
            # A server may ignore the range, and send the whole file.
            is_whole_file = response.status_code != HTTPStatus.PARTIAL_CONTENT
            position = 0 if is_whole_file else start
            for received in response.iter_bytes():
                yield received[max(0, start - position) : max(0, stop - position)]
                position += len(received)
                if is_whole_file and position >= stop:
                    return

    def open(self) -> IO[bytes]:
        """Return a seekable file that fetches only what is read from it."""
        return io.BufferedReader(_RangeReader(self), buffer_size=_HEADER_BUFFER_BYTES)

    def download(self, partial: Path, advance: Advance) -> None:
        """Complete the file at `partial`, and check it. The caller must hold its lock."""
        digest = hashlib.sha256()
        with partial.open("a+b") as file:
            if file.seek(0, io.SEEK_END) > self.num_bytes:
                file.truncate(0)
            file.seek(0)
            while piece := file.read(MiB):
                digest.update(piece)
            writer = SyncingWriter(file)
            for piece in self.iter_range(file.tell(), self.num_bytes):
                writer.write(piece)
                digest.update(piece)
                advance(len(piece))
            writer.sync()
        has_checksum = len(self.etag) == _SHA_256_DIGITS
        if has_checksum and digest.hexdigest() != self.etag:
            partial.unlink()
            raise OutsizeError(
                f"{self.name} arrived damaged (its checksum is wrong). Run the command again."
            )


def _is_worth_retrying(error: httpx2.HTTPError) -> bool:
    """Return whether the network or the server failed, rather than the request being refused."""
    response = getattr(error, "response", None)
    if response is None:
        return True
    status: int = response.status_code
    return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS


class _RangeReader(io.RawIOBase):
    """A raw file whose every read is a range request."""

    def __init__(self, file: RemoteFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += self._file.num_bytes
        self._position = max(0, offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._file.num_bytes)
        data = b"".join(self._file.iter_range(self._position, stop))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
