"""The routes, and the key that guards them."""

import time
from collections import Counter
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from outsize.planner.plan import Plan
from outsize.serve.listener import Listener
from outsize.serve.metrics import Metrics
from outsize.serve.parsed_request import Json
from outsize.serve.protocols.chat_completions import ChatCompletion
from outsize.serve.protocols.completions import TextCompletion
from outsize.serve.protocols.metaseq import MetaseqCompletion
from outsize.serve.request_handler import ReadOrder, RequestHandler
from outsize.serve.response_writer import HttpError, ResponseWriter

_COMPLETIONS: dict[str, ReadOrder] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
    "/completions": MetaseqCompletion,
    **{
        f"{version}/engines/{{engine:path}}/completions": MetaseqCompletion
        for version in ("", "/v1", "/v2")
    },
}
_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
}


class App:
    """An ASGI application, which answers from before the model is loaded."""

    def __init__(self, listener: Listener) -> None:
        self.phase: tuple[str, float | None] = "Planning", None
        """While loading, with the share of it that is done."""
        self.is_draining = False
        self.handler: RequestHandler | None = None
        self._listener, self._created, self._responses = listener, int(time.time()), Counter[int]()
        routes = [
            Route(path, _Completions(self, read), methods=["POST"])
            for path, read in _COMPLETIONS.items()
        ]
        routes += [Route(path, self._page) for path in _PAGE]
        routes += [Route("/v1/models", self._models), Route("/v1/models/{name:path}", self._model)]
        routes += [
            Route("/health", self._health),
            Route("/status", self._status),
            Route("/metrics", self._metrics),
        ]
        self._router = Starlette(
            routes=routes, exception_handlers={HTTPException: _no_route, HttpError: _refused}
        )

    def open(self, handler: RequestHandler, plan: Plan) -> None:
        self._figures = Metrics(handler, plan, self._responses)
        self.handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start" and scope["method"] == "POST":
                self._responses[message["status"]] += 1
            await send(message)

        headers = dict(scope["headers"])
        if scope["path"] != "/health" and not self._listener.admits(
            headers.get(b"authorization", b"")
        ):
            await ResponseWriter(counting).refuse(
                HttpError(401, "Give the server's key, as Authorization: Bearer KEY.")
            )
        elif (
            scope["method"] == "POST" and headers.get(b"sec-fetch-site") == b"cross-site"
        ):  # only browsers send it
            await ResponseWriter(counting).refuse(
                HttpError(403, "Another site's page may not use this server.")
            )
        else:
            await self._router(scope, receive, counting)

    def ready_desk(self) -> RequestHandler:
        if not self.handler:
            raise HttpError(503, f"The model is not ready: {self.phase[0].lower()}.")
        return self.handler

    async def _health(self, _: Request) -> Response:
        if not self.handler:
            return JSONResponse(
                {"status": "loading", "phase": self.phase[0], "progress": self.phase[1]}, 503
            )
        state = (
            "failed"
            if self.handler.service.failure
            else "draining"
            if self.is_draining
            else "ready"
        )
        return JSONResponse({"status": state}, 200 if state == "ready" else 503)

    async def _status(self, _: Request) -> Response:
        self.ready_desk()
        return JSONResponse(self._figures.status())

    async def _metrics(self, _: Request) -> Response:
        self.ready_desk()
        return Response(generate_latest(self._figures), media_type=CONTENT_TYPE_LATEST)

    def _description(self) -> Json:
        served = self.ready_desk().served
        usual = {
            "id": served.name,
            "object": "model",
            "created": self._created,
            "owned_by": "outsize",
        }
        return usual | {"max_model_len": served.limits.context_tokens}

    async def _models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._description()]})

    async def _model(self, _: Request) -> Response:
        return JSONResponse(self._description())

    async def _page(self, request: Request) -> Response:
        name, kind = _PAGE[request.scope["path"]]
        return Response(
            (Path(__file__).with_name("page") / name).read_bytes(),
            headers=_PAGE_HEADERS,
            media_type=kind,
        )


class _Completions:
    def __init__(self, app: App, read_order: ReadOrder) -> None:
        self._app, self._read_order = app, read_order

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = ResponseWriter(send, for_metaseq=self._read_order is MetaseqCompletion)
        try:
            if self._app.is_draining:
                raise HttpError(503, "The server is shutting down.")
            handler = self._app.ready_desk()
        except HttpError as refusal:
            return await reply.refuse(refusal)
        await handler.answer(self._read_order, scope, receive, reply)


async def _refused(_: Request, refusal: Exception) -> Response:
    assert isinstance(refusal, HttpError)
    return Response(refusal.as_json(), refusal.status, refusal.headers, "application/json")


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return await _refused(
        request,
        HttpError(
            error.status_code, f"There is no {request.method} {request.scope['path'][:200]}."
        ),
    )
