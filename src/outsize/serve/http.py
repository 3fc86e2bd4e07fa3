"""Runs uvicorn in a thread, with a bound on connections, since each takes memory."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from outsize.serve.listener import Listener
from outsize.serve.response_writer import HttpError
from outsize.utils.units import KiB

_IDLE_SECONDS = 30
_FLUSH_SECONDS = 5
_HEADER_BYTES = _BUFFER_BYTES = 16 * KiB


@contextmanager
def listening(
    app: ASGIApp, listener: Listener, max_connections: Callable[[], int]
) -> Iterator[None]:
    class Bounded(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            transport.set_write_buffer_limits(_BUFFER_BYTES)
            self.loop.call_later(_IDLE_SECONDS, self._drop_if_silent)
            if len(self.connections) > max_connections():
                body = HttpError.busy().as_json()
                head = f"HTTP/1.1 429 Too Many Requests\r\nretry-after: 2\r\ncontent-length: {len(body)}\r\n"
                transport.write(
                    f"{head}content-type: application/json\r\nconnection: close\r\n\r\n{body}".encode()
                )
                transport.close()

        def _drop_if_silent(self) -> None:
            if not self.cycle:
                self.transport.abort()

    config = uvicorn.Config(
        app,
        http=Bounded,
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
        timeout_graceful_shutdown=_FLUSH_SECONDS,
        h11_max_incomplete_event_size=_HEADER_BYTES,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(
        target=server.run, args=[[listener.sock]], name="outsize-http", daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(2 * _FLUSH_SECONDS)
