"""The server's routes, and the checks that guard them.

This module imports no torch, so that the server answers while torch is still being imported.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outsize.serve.http_error import HttpError
from outsize.serve.http_thread import http_thread
from outsize.serve.listener import Listener
from outsize.serve.page.routes import MARKDOWN_PATH, PUBLIC_PATHS, page_routes
from outsize.serve.response_writer import ResponseWriter

if TYPE_CHECKING:
    from outsize.serve.metrics import Metrics
    from outsize.serve.parsed_request import Json, RequestParser
    from outsize.serve.request_handler import RequestHandler

_MAX_QUOTED_PATH_CHARACTERS = 200
_MAX_CONNECTIONS_WHILE_LOADING = 128


class App:
    """The ASGI application. It starts to answer before the model is loaded."""

    def __init__(self, listener: Listener) -> None:
        self.phase: tuple[str, float | None] = ("Planning", None)
        """What loading is doing, and the share of that which is done if it is known."""
        self.is_draining = False
        """Whether the server refuses new requests, and will stop once the open ones have ended."""
        self.handler: RequestHandler | None = None
        """It is None until the model is loaded."""
        self.status_counts = Counter[int]()
        """How many requests for text have had each HTTP status."""
        self.listener = listener
        self._created_at = int(time.time())
        self._router = Starlette(
            routes=[
                Route("/v1/models", self._list_models),
                Route("/v1/models/{name:path}", self._get_model),
                Route("/health", self._get_health),
                Route("/status", self._get_status),
                Route("/metrics", self._get_metrics),
                *page_routes(),
            ],
            exception_handlers={HTTPException: _on_unknown_route, HttpError: _on_http_error},
        )

    def listening(self) -> AbstractContextManager[None]:
        """Answer HTTP from another thread until the block ends."""
        app: ASGIApp = self._answer
        if self.listener.origins:
            # It answers a browser's preflight itself, which comes without the key.
            app = CORSMiddleware(
                app,
                allow_origins=self.listener.origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                allow_private_network=True,
                expose_headers=["retry-after"],
            )
        return http_thread(app, self.listener, self._max_connections)

    def set_ready(
        self, handler: RequestHandler, metrics: Metrics, model_routes: Mapping[str, RequestParser]
    ) -> None:
        """Start to take requests for text, since the model is loaded."""
        for path, parse in model_routes.items():
            self._router.routes.append(Route(path, _ModelEndpoint(self, parse), methods=["POST"]))
        self._metrics = metrics
        self.handler = handler  # This comes last, since the HTTP thread then uses all the rest.

    def require_ready(self) -> RequestHandler:
        """Return the handler, or raise a 503 if the model is still loading."""
        if not self.handler:
            raise self._loading_error()
        return self.handler

    def _loading_error(self) -> HttpError:
        label, _ = self.phase
        return HttpError(503, f"The model is not ready: {label.lower()}.")

    def _max_connections(self) -> int:
        handler = self.handler
        return handler.served.limits.max_connections if handler else _MAX_CONNECTIONS_WHILE_LOADING

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        needs_model = scope["method"] == "POST" and scope["path"] != MARKDOWN_PATH

        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start" and needs_model:
                self.status_counts[message["status"]] += 1
            await send(message)

        error = self._access_error(scope)
        if not error and needs_model and not self.handler:
            error = self._loading_error()
        if error:
            await ResponseWriter(count_and_send, scope["path"]).send_error(error)
        else:
            await self._router(scope, receive, count_and_send)

    def _access_error(self, scope: Scope) -> HttpError | None:
        """Return the reason why a request may not come in, if there is one."""
        headers = dict(scope["headers"])
        needs_key = scope["path"] != "/health" and scope["path"] not in PUBLIC_PATHS
        if needs_key and not self.listener.is_authorized(headers):
            error = HttpError(
                401, "Give the server's key, as Authorization: Bearer KEY or as X-Api-Key: KEY."
            )
            error.asks_for_password = b"x-requested-with" not in headers  # The page asks itself.
            return error
        if scope["method"] == "POST" and not self.listener.allows_origin(headers):
            return HttpError(
                403, "Another site's page may not use this server. See --allow-origin."
            )
        return None

    async def _get_health(self, _: Request) -> Response:
        if not self.handler:
            label, progress = self.phase
            return JSONResponse({"status": "loading", "phase": label, "progress": progress}, 503)
        if self.handler.engine_loop.failure:
            return JSONResponse({"status": "failed"}, 503)
        if self.is_draining:
            return JSONResponse({"status": "draining"}, 503)
        return JSONResponse({"status": "ready"})

    async def _get_status(self, request: Request) -> Response:
        self.require_ready()
        return JSONResponse(self._metrics.status(request.query_params.get("request")))

    async def _get_metrics(self, _: Request) -> Response:
        self.require_ready()
        return Response(generate_latest(self._metrics), media_type=CONTENT_TYPE_LATEST)

    async def _list_models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._describe_model()]})

    async def _get_model(self, _: Request) -> Response:
        return JSONResponse(self._describe_model())

    def _describe_model(self) -> Json:
        served = self.require_ready().served
        return {
            "id": served.name,
            "object": "model",
            "created": self._created_at,
            "owned_by": "outsize",
            "max_model_len": served.limits.context_tokens,
        }


@dataclass(frozen=True)
class _ModelEndpoint:
    """A route that needs the model. It is plain ASGI, so that the handler controls every buffer."""

    app: App
    parse: RequestParser

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = ResponseWriter(send, scope["path"])
        try:
            if self.app.is_draining:
                raise HttpError(503, "The server is shutting down.")
            handler = self.app.require_ready()
        except HttpError as error:
            await writer.send_error(error)
        else:
            await handler.handle(self.parse, scope, receive, writer)


async def _on_http_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HttpError)
    return JSONResponse(error.body_for(request.scope["path"]), error.status, error.headers)


async def _on_unknown_route(request: Request, error: Exception) -> Response:
    """Give Starlette's 404 or 405 in the shape of our other errors."""
    assert isinstance(error, HTTPException)
    path = request.scope["path"][:_MAX_QUOTED_PATH_CHARACTERS]
    message = f"There is no {request.method} {path}."
    return await _on_http_error(request, HttpError(error.status_code, message))
