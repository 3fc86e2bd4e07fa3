"""Takes a request for text from its first byte to its last.

Each stage starts only once its memory is reserved. The body and the parsed request come out of one
pool, and a request that finds it empty is refused. The choices and the response come out of
another, and a request waits for that one.
"""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from functools import partial
from typing import TypeVar

from starlette.types import Receive, Scope

from outsize.errors import FieldError, OutsizeError, first_line
from outsize.serve.body_reader import BodyReader
from outsize.serve.byte_semaphore import ByteSemaphore, Reservation
from outsize.serve.engine_loop import EngineLoop, PendingRequest
from outsize.serve.http_error import HttpError
from outsize.serve.parsed_request import ParsedRequest, RequestParser
from outsize.serve.protocols.fields import parse_json_object
from outsize.serve.response_writer import ResponseWriter
from outsize.serve.served_model import ServedModel

_T = TypeVar("_T")


class RequestHandler:
    """Admits requests and answers them. Only the event loop's thread may call it."""

    def __init__(self, served: ServedModel, engine_loop: EngineLoop) -> None:
        self.served = served
        self.engine_loop = engine_loop
        self.num_open_requests = 0
        self._request_pool = ByteSemaphore(served.limits.request_pool_bytes)
        self._body_reader = BodyReader(served.limits.max_body_bytes)
        self._response_pool = ByteSemaphore(served.limits.response_pool_bytes)
        # There is one thread, because the plan has room to parse and tokenize one body at a time.
        self._json_thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="outsize-json")

    @property
    def is_idle(self) -> bool:
        """Whether no request is open or arriving."""
        return not self.num_open_requests and self._body_reader.is_idle

    async def handle(
        self, parse: RequestParser, scope: Scope, receive: Receive, writer: ResponseWriter
    ) -> None:
        """Read one request, and send its response or its error."""
        try:
            self._require_room()
            with Reservation(self._request_pool) as reservation:
                body = await self._body_reader.read(scope, receive, reservation)
                # Only now does it take a place, so that stalled uploads cannot fill the queue.
                with self._open_request():
                    request = await self._on_json_thread(partial(self._parse, parse, body))
                    del body
                    if isinstance(request, HttpError):
                        raise request
                    self._body_reader.reserve(reservation, request.request_bytes)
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

    def _require_room(self) -> None:
        if self.num_open_requests >= self.served.limits.max_open_requests:
            raise HttpError.queue_full()

    @contextmanager
    def _open_request(self) -> Iterator[None]:
        self._require_room()
        self.num_open_requests += 1
        try:
            yield
        finally:
            self.num_open_requests -= 1

    def _parse(self, parse: RequestParser, body: bytearray) -> ParsedRequest | HttpError:
        """Return the parsed request, or else a copy of the error that has no traceback.

        A traceback would keep this body's objects alive while the next body is parsed.
        """
        try:
            return parse(parse_json_object(bytes(body)), self.served)
        except HttpError as error:
            return HttpError(error.status, str(error), error.field, is_too_long=error.is_too_long)
        except FieldError as error:
            return HttpError(400, str(error), error.field)
        except RecursionError:
            return HttpError(400, "body: it is nested too deeply.", "body")

    async def _respond(
        self, request: ParsedRequest, writer: ResponseWriter, request_id: str
    ) -> None:
        # A stream opens before the wait for memory, so that its client gets keep-alives meanwhile.
        async with writer.streaming(request) if request.is_streamed else nullcontext():
            if request.is_streamed:
                await writer.send_events(request.opening_events())
            if request.response_bytes:
                await self._generate(request, writer, request_id)
            else:  # It only counts tokens, and need not wait for the engine.
                await writer.send_json(json.dumps(request.response([])).encode())
        await writer.end()

    async def _generate(
        self, request: ParsedRequest, writer: ResponseWriter, request_id: str
    ) -> None:
        async with (
            self._response_pool.hold(request.response_bytes),
            self._submitted(request, request_id) as pending,
        ):
            if request.is_streamed:
                await _send_stream(request, pending, writer)
            else:
                await self._send_whole(request, pending, writer)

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
        events = request.new_events(pending.choices)
        await writer.send_events(events, then_done=is_over and request.ends_with_done)


async def _wait_for_progress(pending: PendingRequest) -> bool:
    """Wait for the engine, and return whether the request is over. Raise if it has failed."""
    await pending.wait_for_news()
    # The engine's thread sets the error before `is_over`, so they are read the other way round.
    is_over = pending.is_over
    if pending.error:
        raise pending.error
    return is_over
