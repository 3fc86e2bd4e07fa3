"""Runs uvicorn in a thread, with a limit on connections, since each takes memory."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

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
    """Return a class of connection for uvicorn that turns away any past the limit."""

    class BoundedProtocol(H11Protocol):
        """Has a small write buffer, and is closed if its client never sends a request."""

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            transport.set_write_buffer_limits(_WRITE_BUFFER_BYTES)
            self.loop.call_later(_IDLE_SECONDS, self._abort_if_silent)
            if len(self.connections) > max_connections():
                transport.write(_queue_full_response())
                transport.close()

        def _abort_if_silent(self) -> None:
            if not self.cycle:
                self.transport.abort()

    return BoundedProtocol


def _queue_full_response() -> bytes:
    """Return a whole 429 response, to send without reading the request."""
    body = HttpError.queue_full().as_json()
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
