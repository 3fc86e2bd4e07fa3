"""Runs uvicorn in a thread, with a limit on connections, since each takes memory."""

import asyncio
import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from outsize.serve.http_error import RETRY_AFTER_SECONDS, HttpError
from outsize.serve.listener import Listener
from outsize.utils.units import KiB

_IDLE_SECONDS = 30
_SHUTDOWN_SECONDS = 5  # for the last responses to reach their clients
_MAX_HEADER_BYTES = 16 * KiB
_WRITE_BUFFER_BYTES = 16 * KiB


@contextmanager
def http_thread(
    app: ASGIApp, listener: Listener, max_connections: Callable[[], int]
) -> Iterator[None]:
    """Serve `app` from another thread until the block ends.

    `max_connections` is asked at each new connection, since the limit depends on the plan.
    """
    config = uvicorn.Config(
        app,
        http=_bounded_protocol(max_connections),
        ws="none",
        loop="asyncio",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        log_level="critical",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        h11_max_incomplete_event_size=_MAX_HEADER_BYTES,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(
        target=server.run, kwargs={"sockets": [listener.sock]}, name="outsize-http", daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(2 * _SHUTDOWN_SECONDS)


def _bounded_protocol(max_connections: Callable[[], int]) -> type[H11Protocol]:
    """Return a class of connection for uvicorn that keeps their number within the limit."""

    class BoundedProtocol(H11Protocol):
        """Has a small write buffer, and gives way to a new connection while it has no request."""

        open_connections: ClassVar[dict["BoundedProtocol", None]] = {}
        """The one that has waited longest for a request is first."""
        _deadline: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            transport.set_write_buffer_limits(_WRITE_BUFFER_BYTES)
            self._await_request()
            connections = self.open_connections
            if len(connections) > max_connections():
                next(each for each in connections if not each._has_whole_request())._turn_away()

        def on_response_complete(self) -> None:
            if self in self.open_connections:
                self._await_request()
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._forget()
            super().connection_lost(exc)

        def _await_request(self) -> None:
            """Give the next request's headers a deadline, which no trickle of bytes puts off."""
            self._forget()
            self.open_connections[self] = None
            self._deadline = self.loop.call_later(_IDLE_SECONDS, self._abort_if_idle)

        def _forget(self) -> None:
            self.open_connections.pop(self, None)
            if self._deadline:
                self._deadline.cancel()

        def _is_idle(self) -> bool:
            return not self.cycle or self.cycle.response_complete

        def _has_whole_request(self) -> bool:
            return not self._is_idle() and not self.cycle.more_body

        def _abort_if_idle(self) -> None:
            if self._is_idle():
                self.transport.abort()

        def _turn_away(self) -> None:
            self._forget()
            self.transport.write(_queue_full_response())
            self.transport.abort()

    return BoundedProtocol


def _queue_full_response() -> bytes:
    """Return a whole 429 response, to send without reading the request."""
    body = json.dumps(HttpError.queue_full().openai_body())
    lines = [
        "HTTP/1.1 429 Too Many Requests",
        f"retry-after: {RETRY_AFTER_SECONDS}",
        f"content-length: {len(body)}",
        "content-type: application/json",
        "connection: close",
        "",
        body,
    ]
    return "\r\n".join(lines).encode()
