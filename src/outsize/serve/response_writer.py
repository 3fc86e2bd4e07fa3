"""Sends a response over ASGI: JSON, a stream of server-sent events, or an error."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from starlette.types import Message, Send

from outsize.serve.http_error import HttpError
from outsize.utils.units import KiB

_KEEP_ALIVE_SECONDS = 5.0
# A client that takes nothing for this long is dropped, so that others can have its memory.
_SEND_TIMEOUT_SECONDS = 60.0
_PIECE_BYTES = 16 * KiB
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class ResponseWriter:
    """Writes one response. A client that stops reading raises `ConnectionError`.

    With `retry_errors_as_text`, an error that says to try later is plain text. ParlAI retries a
    JSON error at once, and any other body after a pause.
    """

    def __init__(self, send: Send, *, retry_errors_as_text: bool = False) -> None:
        self._send = send
        self._retry_errors_as_text = retry_errors_as_text
        self._has_sent_headers = False
        self._is_streaming = False
        self._is_sending_events = False

    async def send_json(self, body: bytes) -> None:
        """Send a successful response. Call `end` afterwards."""
        await self._send_whole(200, "application/json", body, {})

    @asynccontextmanager
    async def streaming(self) -> AsyncIterator[None]:
        """Open a stream for `send_events`, and keep it alive. Call `end` after the block."""
        self._is_streaming = True
        await self._send_headers(200, _STREAM_HEADERS)
        keep_alive = asyncio.create_task(self._keep_alive())
        try:
            yield
        finally:
            keep_alive.cancel()

    async def send_events(self, events: Sequence[str]) -> None:
        """Send each string as one event of the stream."""
        self._is_sending_events = True
        await self._send_body("".join(f"data: {event}\n\n" for event in events).encode())
        self._is_sending_events = False

    async def send_error(self, error: HttpError) -> None:
        """End the response with an error, unless another body is already under way."""
        if self._has_sent_headers and not self._is_streaming:
            return
        with suppress(ConnectionError):
            if self._is_streaming:
                await self.send_events([error.as_json()])
            elif error.is_retryable and self._retry_errors_as_text:
                body = str(error).encode()
                await self._send_whole(error.status, "text/plain", body, error.headers)
            else:
                body = error.as_json().encode()
                await self._send_whole(error.status, "application/json", body, error.headers)
            await self.end()

    async def end(self) -> None:
        """Tell the client that the response is complete."""
        await self._send_message({"type": "http.response.body", "body": b""})

    async def _keep_alive(self) -> None:
        """Send a comment now and then, though never in the middle of an event."""
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(_KEEP_ALIVE_SECONDS)
                if not self._is_sending_events:
                    await self._send_body(b": keep-alive\n\n")

    async def _send_whole(
        self, status: int, content_type: str, body: bytes, headers: dict[str, str]
    ) -> None:
        body_headers = {"content-type": content_type, "content-length": str(len(body))}
        await self._send_headers(status, body_headers | headers)
        await self._send_body(body)

    async def _send_headers(self, status: int, headers: dict[str, str]) -> None:
        self._has_sent_headers = True
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        message = {"type": "http.response.start", "status": status, "headers": encoded}
        await self._send_message(message)

    async def _send_body(self, body: bytes) -> None:
        """Send `body` in pieces, so that the connection's buffer never holds a second copy."""
        for start in range(0, len(body), _PIECE_BYTES):
            piece = body[start : start + _PIECE_BYTES]
            message = {"type": "http.response.body", "body": piece, "more_body": True}
            await self._send_message(message)

    async def _send_message(self, message: Message) -> None:
        try:
            async with asyncio.timeout(_SEND_TIMEOUT_SECONDS):
                await self._send(message)
        except TimeoutError:
            raise ConnectionError from None
