"""Reads one file on the Hugging Face hub by range.

The hub's own client restarts an interrupted download, sizes its buffers from the host's RAM, and
waits on its lock for ever. So only its HTTP session and its cache layout are used.
"""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from threading import Event
from typing import IO, Any

import httpx2
from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from outsize.checkpoint.hub_requests import (
    TIMEOUT_SECONDS,
    Backoff,
    describe_failure,
    with_retries,
)
from outsize.errors import InputError, OutsizeError
from outsize.utils.reporter import Reporter
from outsize.utils.units import GiB, KiB

_MAX_REQUEST_BYTES = 16 * GiB
"""The hub's CDN refuses larger responses."""
_HEADER_BUFFER_BYTES = 256 * KiB
"""The least that one request fetches while a header is being parsed."""


@dataclass(frozen=True)
class RemoteFile:
    """A file at one commit of a repository on the hub."""

    name: str
    url: str
    etag: str
    """Its name in the cache, which is also its checksum."""
    num_bytes: int
    reporter: Reporter

    @classmethod
    def find(cls, repo: str, commit: str, name: str, reporter: Reporter) -> "RemoteFile":
        """Ask the hub for a file's size and checksum."""
        url = hf_hub_url(repo, name, revision=commit)
        metadata = with_retries(
            lambda: get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS), reporter
        )
        if metadata.size is None or not re.fullmatch(r"[\w-]+", metadata.etag or ""):
            raise InputError(
                f"The hub gave no size or checksum for {name} of {repo}. Is HF_ENDPOINT right?"
            )
        return cls(name, url, str(metadata.etag), metadata.size, reporter)

    def serves_ranges(self) -> bool:
        """Return whether the server sends only the range that is asked for. Some mirrors do not."""

        def ask_for_one_byte() -> bool:
            with self._get(0, 1) as response:
                return response.status_code == HTTPStatus.PARTIAL_CONTENT

        try:
            return with_retries(ask_for_one_byte, self.reporter)
        except httpx2.TransportError:  # The download itself will try again, or report it.
            return True
        except httpx2.HTTPError as error:
            raise self._stopped(error) from None

    def iter_range(self, start: int, stop: int, cancelled: Event | None = None) -> Iterator[bytes]:
        """Yield the bytes of a range as they arrive, resuming wherever a connection breaks.

        Setting `cancelled` ends any wait between attempts, and with it the range.
        """
        position = start
        backoff = Backoff(self.reporter, cancelled)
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
                    backoff.reset()
                if not backoff.wait(error):
                    raise self._stopped(error) from None

    def _stopped(self, error: httpx2.HTTPError) -> OutsizeError:
        return OutsizeError(
            f"The download of {self.name} stopped: {describe_failure(error)}. "
            "Run the command again to resume."
        )

    def _request_range(self, start: int, stop: int) -> Iterator[bytes]:
        """Yield as much of a range as one request brings."""
        with self._get(start, min(stop, start + _MAX_REQUEST_BYTES)) as response:
            # A server may ignore the range, and send the whole file.
            is_whole_file = response.status_code != HTTPStatus.PARTIAL_CONTENT
            position = 0 if is_whole_file else start
            for received in response.iter_bytes():
                yield received[max(0, start - position) : max(0, stop - position)]
                position += len(received)
                if is_whole_file and position >= stop:
                    return

    @contextmanager
    def _get(self, start: int, stop: int) -> Iterator[httpx2.Response]:
        headers = build_hf_headers()
        headers["Range"] = f"bytes={start}-{stop - 1}"
        headers["Accept-Encoding"] = "identity"
        with get_session().stream(
            "GET", self.url, headers=headers, timeout=TIMEOUT_SECONDS, follow_redirects=True
        ) as response:
            hf_raise_for_status(response)
            yield response

    def open(self) -> IO[bytes]:
        """Return a seekable file that fetches only what is read from it."""
        return io.BufferedReader(_RangeReader(self), buffer_size=_HEADER_BUFFER_BYTES)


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
