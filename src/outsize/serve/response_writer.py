"""Sends a response over ASGI: JSON, a stream of server-sent events, or an error."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, Protocol

from starlette.types import Message, Send

from outsize.serve.http_error import HttpError
from outsize.utils.units import KiB

_KEEP_ALIVE_SECONDS = 2.5  # A stream is then never silent for more than twice as long.
_KEEP_ALIVE_COMMENT = ": keep-alive\n\n"
_DONE = "data: [DONE]\n\n"
_METASEQ_PATH = re.compile(r"((/v[12])?/engines/.*)?/completions")
# A client that takes nothing for this long is dropped, so that others can have its memory.
_SEND_TIMEOUT_SECONDS = 60.0
_PIECE_BYTES = 16 * KiB
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class EventSource(Protocol):
    """The events of a stream that do not come from its answer. `ParsedRequest` describes them."""

    def keep_alive_event(self) -> dict[str, Any] | None: ...

    def error_event(self, error: HttpError) -> dict[str, Any]: ...


class ResponseWriter:
    """Writes the response to a request for `path`.

    A client that stops reading raises `ConnectionError`.
    """

    def __init__(self, send: Send, path: str) -> None:
        self._send = send
        self._path = path
        self._has_sent_headers = False
        self._event_source: EventSource | None = None
        self._event_lock = asyncio.Lock()
        self._has_sent_events = False
        """Whether there have been any since the last keep-alive was due."""

    async def send_json(self, body: bytes) -> None:
        """Send a successful response. Call `end` afterwards."""
        await self._send_whole(200, "application/json", body, {})

    @asynccontextmanager
    async def streaming(self, source: EventSource) -> AsyncIterator[None]:
        """Open a stream for `send_events`, and keep it alive. Call `end` after the block."""
        self._event_source = source
        await self._send_headers(200, _STREAM_HEADERS)
        keep_alive = asyncio.create_task(self._keep_alive(source))
        try:
            yield
        finally:
            keep_alive.cancel()

    async def send_events(
        self, events: Iterable[dict[str, Any]], *, then_done: bool = False
    ) -> None:
        """Send events, and perhaps the `[DONE]` that ends a stream of completions."""
        async with self._event_lock:
            text = "".join(map(_format_event, events)) + (_DONE if then_done else "")
            self._has_sent_events |= bool(text)
            await self._send_body(text.encode())

    async def send_error(self, error: HttpError) -> None:
        """End the response with an error, unless another body is already under way."""
        if self._has_sent_headers and not self._event_source:
            return
        with suppress(ConnectionError):
            if self._event_source:
                await self.send_events([self._event_source.error_event(error)])
            elif error.is_retryable and _METASEQ_PATH.fullmatch(self._path):
                # ParlAI retries a JSON error at once, and any other body after a pause.
                body = str(error).encode()
                await self._send_whole(error.status, "text/plain", body, error.headers)
            else:
                body = json.dumps(error.body_for(self._path)).encode()
                await self._send_whole(error.status, "application/json", body, error.headers)
            await self.end()

    async def end(self) -> None:
        """Tell the client that the response is complete."""
        await self._send_message({"type": "http.response.body", "body": b""})

    async def _keep_alive(self, source: EventSource) -> None:
        """Send something whenever the stream has been silent for a while."""
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(_KEEP_ALIVE_SECONDS)
                async with self._event_lock:
                    if not self._has_sent_events:
                        event = source.keep_alive_event()
                        text = _format_event(event) if event else _KEEP_ALIVE_COMMENT
                        await self._send_body(text.encode())
                    self._has_sent_events = False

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


def _format_event(event: dict[str, Any]) -> str:
    """Return a server-sent event. It is named after its `type`, if it has one."""
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
