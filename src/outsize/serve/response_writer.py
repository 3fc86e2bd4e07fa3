"""Sends a response: JSON, a stream of events, or an error in OpenAI's shape."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Self

from starlette.types import Message, Send

from outsize.utils.units import KiB

KEEP_ALIVE_SECONDS = 5.0
READER_SECONDS = (
    60.0  # a client that takes nothing for so long is dropped, and its memory lent to others
)
_PIECE_BYTES = 16 * KiB
_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_CODES = {401: "invalid_api_key", 429: "queue_full"}


class HttpError(Exception):
    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field = status, field

    @classmethod
    def busy(cls) -> Self:
        return cls(429, "The queue is full. Try again shortly.")

    @property
    def passes(self) -> bool:
        return self.status in (429, 503)

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"www-authenticate": 'Basic realm="outsize"'}
        return {"retry-after": "2"} if self.passes else {}

    def as_json(self) -> str:
        is_too_long = self.status == 400 and "the context" in str(self)
        code = "context_length_exceeded" if is_too_long else _CODES.get(self.status)
        kind = _TYPES.get(self.status, "invalid_request_error")
        return json.dumps(
            {"error": {"message": str(self), "type": kind, "param": self.field, "code": code}}
        )


class ResponseWriter:
    """`for_metaseq`: ParlAI retries a JSON error at once, and other bodies after a pause, so "later" is text."""

    def __init__(self, send: Send, for_metaseq: bool = False) -> None:
        self._send, self._for_metaseq = send, for_metaseq
        self._has_begun = self._is_streaming = self._is_writing = False

    async def _put(self, message: Message) -> None:
        try:
            async with asyncio.timeout(READER_SECONDS):
                await self._send(message)
        except TimeoutError:
            raise ConnectionError from None

    async def _begin(self, status: int, headers: dict[str, str]) -> None:
        self._has_begun, pairs = (
            True,
            [(name.encode(), value.encode()) for name, value in headers.items()],
        )
        await self._put({"type": "http.response.start", "status": status, "headers": pairs})

    async def _write(self, data: bytes) -> None:
        for start in range(0, len(data), _PIECE_BYTES):
            await self._put(
                {
                    "type": "http.response.body",
                    "body": data[start : start + _PIECE_BYTES],
                    "more_body": True,
                }
            )

    async def send_json(
        self, data: bytes, status: int = 200, headers: dict[str, str] | None = None
    ) -> None:
        usual = {"content-type": "application/json", "content-length": str(len(data))}
        await self._begin(status, usual | (headers or {}))
        await self._write(data)

    @asynccontextmanager
    async def streaming(self) -> AsyncIterator[None]:
        async def keep_alive() -> None:
            with suppress(ConnectionError):
                while True:
                    await asyncio.sleep(KEEP_ALIVE_SECONDS)
                    if not self._is_writing:
                        await self._write(b": keep-alive\n\n")

        self._is_streaming = True
        await self._begin(
            200,
            {
                "content-type": "text/event-stream",
                "cache-control": "no-cache",
                "x-accel-buffering": "no",
            },
        )
        ticking = asyncio.create_task(keep_alive())
        try:
            yield
        finally:
            ticking.cancel()

    async def send_events(self, events: Sequence[str]) -> None:
        self._is_writing = True
        await self._write("".join(f"data: {event}\n\n" for event in events).encode())
        self._is_writing = False

    async def refuse(self, refusal: HttpError) -> None:
        headers = refusal.headers
        with suppress(ConnectionError):
            if self._is_streaming:
                await self.send_events([refusal.as_json()])
            elif self._has_begun:
                return
            elif refusal.passes and self._for_metaseq:
                await self.send_json(
                    str(refusal).encode(), refusal.status, headers | {"content-type": "text/plain"}
                )
            else:
                await self.send_json(refusal.as_json().encode(), refusal.status, headers)
            await self.end()

    async def end(self) -> None:
        await self._put({"type": "http.response.body", "body": b""})
