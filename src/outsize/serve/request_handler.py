"""Takes a request for text from its first byte to its last.

Each stage starts only once its memory is reserved. The body and the parsed request come out of one
pool, and a request that finds it empty is refused. The choices and the response come out of
another, and a request waits for that one.
"""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import TypeVar

from starlette.types import Receive, Scope

from outsize.errors import FieldError, OutsizeError, first_line
from outsize.serve.byte_semaphore import ByteSemaphore, Reservation
from outsize.serve.engine_loop import EngineLoop, PendingRequest
from outsize.serve.http_error import HttpError
from outsize.serve.parsed_request import ParsedRequest, RequestParser
from outsize.serve.protocols.fields import parse_json_object
from outsize.serve.response_writer import ResponseWriter
from outsize.serve.served_model import ServedModel
from outsize.utils.units import format_size

_BODY_TIMEOUT_SECONDS = 30.0

_T = TypeVar("_T")


class RequestHandler:
    """Admits requests and answers them. Only the event loop's thread may call it."""

    def __init__(self, served: ServedModel, engine_loop: EngineLoop) -> None:
        self.served = served
        self.engine_loop = engine_loop
        self.num_open_requests = 0
        self._request_pool = ByteSemaphore(served.limits.request_pool_bytes)
        self._response_pool = ByteSemaphore(served.limits.response_pool_bytes)
        # There is one thread, because the plan has room to parse and tokenize one body at a time.
        self._json_thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="outsize-json")

    async def handle(
        self, parse: RequestParser, scope: Scope, receive: Receive, writer: ResponseWriter
    ) -> None:
        """Read one request, and send its response or its error."""
        if self.num_open_requests >= self.served.limits.max_open_requests:
            await writer.send_error(HttpError.queue_full())
            return
        self.num_open_requests += 1
        try:
            with Reservation(self._request_pool) as reservation:
                request = await self._read_request(parse, scope, receive, reservation)
                request_id = dict(scope["headers"]).get(b"x-request-id", b"").decode("latin-1")
                responding = asyncio.create_task(self._respond(request, writer, request_id))
                await _cancel_on_disconnect(responding, receive)
        except HttpError as error:
            await writer.send_error(error)
        except FieldError as error:
            await writer.send_error(HttpError(400, str(error), error.field))
        except ConnectionError:
            pass  # There is nobody left to tell.
        except Exception as error:
            if not isinstance(error, OutsizeError):
                logging.getLogger("outsize").exception("A request failed.")
            await writer.send_error(HttpError(500, first_line(error)))
        finally:
            self.num_open_requests -= 1

    async def _read_request(
        self, parse: RequestParser, scope: Scope, receive: Receive, reservation: Reservation
    ) -> ParsedRequest:
        """Receive and parse the body, and leave `reservation` at what the result holds."""
        max_bytes = self.served.limits.max_body_bytes
        stated_bytes = int(dict(scope["headers"]).get(b"content-length", 0))
        _require_small_body(stated_bytes, max_bytes)
        try:
            async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
                body = await _receive_body(receive, max_bytes, reservation)
        except TimeoutError:
            message = f"body: it did not arrive within {_BODY_TIMEOUT_SECONDS:g} s."
            raise HttpError(408, message, "body") from None
        request = await self._on_json_thread(lambda: self._parse(parse, body))
        if isinstance(request, FieldError):
            raise request
        _reserve(reservation, request.request_bytes)
        return request

    def _parse(self, parse: RequestParser, body: bytearray) -> ParsedRequest | FieldError:
        """Return the parsed request, or else a copy of the error that has no traceback.

        A traceback would keep this body's objects alive while the next body is parsed.
        """
        try:
            return parse(parse_json_object(bytes(body)), self.served)
        except FieldError as error:
            return FieldError(error.field, error.problem)
        except RecursionError:
            return FieldError("body", "it is nested too deeply.")

    async def _respond(
        self, request: ParsedRequest, writer: ResponseWriter, request_id: str
    ) -> None:
        # A stream opens before the wait for memory, so that its client gets keep-alives meanwhile.
        async with (
            writer.streaming() if request.is_streamed else nullcontext(),
            self._response_pool.hold(request.response_bytes),
            self._submitted(request, request_id) as pending,
        ):
            if request.is_streamed:
                await _send_stream(request, pending, writer)
            else:
                await self._send_whole(request, pending, writer)
        await writer.end()

    @asynccontextmanager
    async def _submitted(
        self, request: ParsedRequest, request_id: str
    ) -> AsyncIterator[PendingRequest]:
        """Have the engine run a request's choices, and cancel any that outlast the block."""
        pending = PendingRequest(request.make_choices(), request.is_streamed, request_id)
        self.engine_loop.submit(pending)
        try:
            yield pending
        finally:
            pending.is_cancelled = True
            # Its memory is free only when the engine has let go of it, after a forward step.
            while not pending.is_over:
                await pending.wait_for_news()

    async def _send_whole(
        self, request: ParsedRequest, pending: PendingRequest, writer: ResponseWriter
    ) -> None:
        is_over = False
        while not is_over:
            is_over = await _wait_for_progress(pending)

        def encode_response() -> bytes:
            return json.dumps(request.response(pending.choices)).encode()

        await writer.send_json(await self._on_json_thread(encode_response))

    async def _on_json_thread(self, function: Callable[[], _T]) -> _T:
        return await asyncio.wrap_future(self._json_thread.submit(function))


async def _receive_body(receive: Receive, max_bytes: int, reservation: Reservation) -> bytearray:
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ConnectionError
        num_bytes = len(body) + len(message["body"])
        _require_small_body(num_bytes, max_bytes)
        _reserve(reservation, 2 * num_bytes)  # It is copied as it grows.
        body += message["body"]
        if not message["more_body"]:
            return body


def _require_small_body(num_bytes: int, max_bytes: int) -> None:
    if num_bytes > max_bytes:
        message = f"body: it is larger than the limit of {format_size(max_bytes)}."
        raise HttpError(413, message, "body")


def _reserve(reservation: Reservation, num_bytes: int) -> None:
    if not reservation.try_resize(num_bytes):
        raise HttpError.queue_full()


async def _cancel_on_disconnect(task: asyncio.Task[None], receive: Receive) -> None:
    """Wait for `task` to end, and cancel it if the client leaves first."""
    disconnect = asyncio.ensure_future(receive())  # After the body, no other message can come.
    await asyncio.wait([disconnect, task], return_when=asyncio.FIRST_COMPLETED)
    disconnect.cancel()
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


async def _send_stream(
    request: ParsedRequest, pending: PendingRequest, writer: ResponseWriter
) -> None:
    is_over = False
    while not is_over:
        is_over = await _wait_for_progress(pending)
        events = [json.dumps(event) for event in request.new_events(pending.choices)]
        if is_over:
            events.append("[DONE]")
        await writer.send_events(events)


async def _wait_for_progress(pending: PendingRequest) -> bool:
    """Wait for the engine, and return whether the request is over. Raise if it has failed."""
    await pending.wait_for_news()
    # The engine's thread sets the error before `is_over`, so they are read the other way round.
    is_over = pending.is_over
    if pending.error:
        raise pending.error
    return is_over
