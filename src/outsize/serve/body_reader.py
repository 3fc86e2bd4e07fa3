"""Receives the bodies of requests, within limits on their size, their time and their memory."""

import asyncio
import time
from dataclasses import dataclass, field

from starlette.types import Receive, Scope

from outsize.serve.byte_semaphore import Reservation
from outsize.serve.http_error import HttpError
from outsize.utils.units import format_size

_TIMEOUT_SECONDS = 30.0
_SLOW_SECONDS = 1.0  # A body that has taken so long gives way if another needs its memory.


@dataclass(eq=False)
class _Upload:
    """A body that is still arriving."""

    reservation: Reservation
    timeout: asyncio.Timeout
    body: bytearray = field(default_factory=bytearray)
    started_at: float = field(default_factory=time.monotonic)
    is_dropped: bool = False

    def drop(self) -> None:
        """Free the memory now, and have the request end with a timeout."""
        self.is_dropped = True
        self.body.clear()
        self.reservation.try_resize(0)
        if not self.timeout.expired():
            self.timeout.reschedule(0)


class BodyReader:
    """Reads bodies of up to `max_bytes`. Only the event loop's thread may call it."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._uploads: list[_Upload] = []

    @property
    def is_idle(self) -> bool:
        """Whether no body is arriving."""
        return not self._uploads

    async def read(self, scope: Scope, receive: Receive, reservation: Reservation) -> bytearray:
        """Return a request's body, whose memory is then held by `reservation`."""
        self._require_small(int(dict(scope["headers"]).get(b"content-length", 0)))
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS) as timeout:
                upload = _Upload(reservation, timeout)
                self._uploads.append(upload)
                try:
                    await self._receive(upload, receive)
                finally:
                    self._uploads.remove(upload)
        except TimeoutError:
            raise HttpError(408, "body: it did not arrive in time.", "body") from None
        return upload.body

    def reserve(self, reservation: Reservation, num_bytes: int) -> None:
        """Have `reservation` hold `num_bytes`, at the cost of slow uploads, or raise a 429."""
        now = time.monotonic()
        for upload in self._uploads:
            if reservation.try_resize(num_bytes):
                return
            is_slow = now - upload.started_at > _SLOW_SECONDS
            if is_slow and upload.body and upload.reservation is not reservation:
                upload.drop()
        if not reservation.try_resize(num_bytes):
            raise HttpError.queue_full()

    async def _receive(self, upload: _Upload, receive: Receive) -> None:
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ConnectionError
            if upload.is_dropped:
                raise TimeoutError
            num_bytes = len(upload.body) + len(message["body"])
            self._require_small(num_bytes)
            self.reserve(upload.reservation, 2 * num_bytes)  # It is copied as it grows.
            upload.body += message["body"]
            if not message["more_body"]:
                return

    def _require_small(self, num_bytes: int) -> None:
        if num_bytes > self._max_bytes:
            message = f"body: it is larger than the limit of {format_size(self._max_bytes)}."
            raise HttpError(413, message, "body", is_too_long=True)
