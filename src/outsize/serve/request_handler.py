"""One request for completions, from its first byte to its last. It goes on only as its memory becomes certain."""

import asyncio
import json
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress

from starlette.types import Receive, Scope

from outsize.errors import FieldError, OutsizeError, first_line
from outsize.serve.byte_semaphore import ByteSemaphore
from outsize.serve.engine_loop import EngineLoop, PendingRequest
from outsize.serve.parsed_request import Json, ParsedRequest, ServedModel
from outsize.serve.protocols.fields import parse_object
from outsize.serve.response_writer import HttpError, ResponseWriter
from outsize.utils.units import format_size

BODY_SECONDS = 30.0
ReadOrder = Callable[[Json, ServedModel], ParsedRequest]


class RequestHandler:
    """Where the open requests wait. For the event loop's thread."""

    def __init__(self, served: ServedModel, service: EngineLoop) -> None:
        self.served, self.service = served, service
        self.open_requests = 0
        self._questions, self._answers = (
            ByteSemaphore(served.limits.questions_bytes),
            ByteSemaphore(served.limits.answers_bytes),
        )
        self._clerk = ThreadPoolExecutor(
            1, "outsize-clerk"
        )  # so that one body at a time is parsed and tokenized

    async def answer(
        self, read_order: ReadOrder, scope: Scope, receive: Receive, reply: ResponseWriter
    ) -> None:
        if self.open_requests >= self.served.limits.open_requests:
            return await reply.refuse(HttpError.busy())
        self.open_requests += 1
        try:
            async with AsyncExitStack() as loans:
                order = await self._take_order(read_order, scope, receive, loans)
                await self._until_disconnected(
                    receive, asyncio.create_task(self._fill(order, reply))
                )
        except HttpError as refusal:
            await reply.refuse(refusal)
        except FieldError as error:
            await reply.refuse(HttpError(400, str(error), error.field))
        except ConnectionError:
            pass
        except Exception as error:
            if not isinstance(error, OutsizeError):
                logging.getLogger("outsize").exception("A request failed.")
            await reply.refuse(HttpError(500, first_line(error)))
        finally:
            self.open_requests -= 1

    async def _take_order(
        self, read_order: ReadOrder, scope: Scope, receive: Receive, loans: AsyncExitStack
    ) -> ParsedRequest:
        max_bytes, held_bytes, body = self.served.limits.body_bytes, 0, bytearray()
        too_large = HttpError(
            413, f"body: it is larger than the limit of {format_size(max_bytes)}.", "body"
        )

        def hold(num_bytes: int) -> None:
            nonlocal held_bytes
            if not self._questions.take(num_bytes - held_bytes):
                raise HttpError.busy()
            held_bytes = num_bytes

        loans.callback(hold, 0)
        if int(dict(scope["headers"]).get(b"content-length", 0)) > max_bytes:
            raise too_large
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while True:
                    if (message := await receive())["type"] == "http.disconnect":
                        raise ConnectionError
                    if (size := len(body) + len(message["body"])) > max_bytes:
                        raise too_large
                    hold(2 * size)  # it is copied as it grows
                    body += message["body"]
                    if not message["more_body"]:
                        break
        except TimeoutError:
            raise HttpError(
                408, f"body: it did not arrive within {BODY_SECONDS:g} s.", "body"
            ) from None
        order = await asyncio.wrap_future(self._clerk.submit(self._read, read_order, body))
        if isinstance(order, FieldError):
            raise order
        hold(order.question_bytes)
        return order

    def _read(self, read_order: ReadOrder, body: bytearray) -> ParsedRequest | FieldError:
        """An error is made afresh, since its traceback would keep the parsed body alive while the next is parsed."""
        try:
            return read_order(parse_object(bytes(body)), self.served)
        except FieldError as error:
            return FieldError(error.field, error.problem)
        except RecursionError:
            return FieldError("body", "it is nested too deeply.")

    @staticmethod
    async def _until_disconnected(receive: Receive, work: "asyncio.Task[None]") -> None:
        watch = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        await asyncio.wait([watch, work], return_when=asyncio.FIRST_COMPLETED)
        watch.cancel()
        work.cancel()
        with suppress(asyncio.CancelledError):
            await work

    async def _fill(self, order: ParsedRequest, reply: ResponseWriter) -> None:
        async with AsyncExitStack() as stack:
            if order.is_streamed:
                await stack.enter_async_context(reply.streaming())
            await stack.enter_async_context(self._answers.lent(order.answer_bytes))
            self.service.submit(pending := PendingRequest(order.make_choices(), order.is_streamed))
            stack.push_async_callback(_withdraw, pending)
            is_over = False
            while not is_over:
                await pending.has_news.wait()
                pending.has_news.clear()
                is_over = pending.is_over
                if pending.error:
                    raise pending.error
                if order.is_streamed:
                    await reply.send_events(
                        [*map(json.dumps, order.news(pending.choices)), *["[DONE]"] * is_over]
                    )
            if not order.is_streamed:
                worded = self._clerk.submit(
                    lambda: json.dumps(order.whole(pending.choices)).encode()
                )
                await reply.send_json(await asyncio.wrap_future(worded))
        await reply.end()


async def _withdraw(pending: PendingRequest) -> None:
    """Its memory is free only when the engine has let go of it, which is at the end of a pass."""
    pending.is_cancelled = True
    while not pending.is_over:
        await pending.has_news.wait()
        pending.has_news.clear()
