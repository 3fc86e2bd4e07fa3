"""One file on the hub: read by range, or downloaded.

The hub's own client restarts an interrupted download, sizes its buffers from the host's RAM, and waits on its lock for
ever. So only its session and its cache layout are used here.
"""

import hashlib
import io
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import httpx2
from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from outsize.checkpoint.weight_files import write_through
from outsize.errors import InputError, OutsizeError, first_line
from outsize.utils.reporter import Advance
from outsize.utils.units import GiB, MiB

TIMEOUT_SECONDS = 30
_ATTEMPTS = 4
_REQUEST_BYTES = 16 * GiB  # the hub's CDN refuses larger responses
_DIRTY_BYTES = 32 * MiB


@dataclass(frozen=True)
class RemoteFile:
    name: str
    url: str
    etag: str
    num_bytes: int

    @classmethod
    def find(cls, repo: str, commit: str, name: str) -> "RemoteFile":
        url = hf_hub_url(repo, name, revision=commit)
        metadata = get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
        if metadata.size is None or not re.fullmatch(r"[\w-]+", metadata.etag or ""):
            raise InputError(
                f"The hub gave no size or checksum for {name} of {repo}. Is HF_ENDPOINT right?"
            )
        return cls(name, url, str(metadata.etag), metadata.size)

    def pieces(self, start: int, stop: int) -> Iterator[bytes]:
        """The bytes of a range as they arrive. A dropped connection is taken up where it broke."""
        failures = 0
        while start < stop:
            headers = build_hf_headers() | {
                "Range": f"bytes={start}-{min(stop, start + _REQUEST_BYTES) - 1}",
                "Accept-Encoding": "identity",
            }
            request_start = start
            try:
                with get_session().stream(
                    "GET", self.url, headers=headers, timeout=TIMEOUT_SECONDS, follow_redirects=True
                ) as response:
                    hf_raise_for_status(response)
                    position = (
                        start if response.status_code == 206 else 0
                    )  # a server may ignore the range
                    for received in response.iter_bytes():
                        piece = received[max(0, start - position) : stop - position]
                        position, start = position + len(received), start + len(piece)
                        yield piece
                        if start == stop and response.status_code != 206:
                            return
                if start == request_start:
                    raise httpx2.ReadError("the response was empty")
            except httpx2.HTTPError as error:
                failures = 1 if start > request_start else failures + 1
                status = getattr(getattr(error, "response", None), "status_code", 500)
                if failures == _ATTEMPTS or (status < 500 and status != 429):
                    message = (
                        f"The download of {self.name} stopped: {first_line(error).rstrip('.')}."
                    )
                    raise OutsizeError(f"{message} Run the command again to resume.") from None
                time.sleep(2 ** (failures - 1) - 1)

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_RangeReader(self), buffer_size=MiB // 4)

    def download(self, partial: Path, advance: Advance) -> None:
        """Completes `partial` and checks it. The caller holds its lock."""
        digest = hashlib.sha256()
        with partial.open("a+b") as file:
            if file.seek(0, 2) > self.num_bytes:
                file.truncate(0)
            file.seek(0)
            while piece := file.read(MiB):
                digest.update(piece)
            flushed = file.tell()
            for piece in self.pieces(flushed, self.num_bytes):
                file.write(piece)
                digest.update(piece)
                advance(len(piece))
                if file.tell() - flushed >= _DIRTY_BYTES:
                    flushed = file.tell()
                    write_through(file)
            write_through(file)
        if (
            len(self.etag) == 64 and digest.hexdigest() != self.etag
        ):  # a small file's tag is not a SHA-256
            partial.unlink()
            raise OutsizeError(
                f"{self.name} arrived damaged (its checksum is wrong). Run the command again."
            )


class _RangeReader(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._file.num_bytes)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = b"".join(
            self._file.pieces(
                self._position, min(self._position + len(buffer), self._file.num_bytes)
            )
        )
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
