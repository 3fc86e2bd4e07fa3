"""The server's routes, and the checks that guard them."""

import time
from collections import Counter
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from outsize.planner.plan import Plan
from outsize.serve.http_error import HttpError
from outsize.serve.listener import Listener
from outsize.serve.metrics import Metrics
from outsize.serve.page.routes import MARKDOWN_PATH, PUBLIC_PATHS, page_routes
from outsize.serve.parsed_request import Json, RequestParser
from outsize.serve.protocols.chat_completions import ChatCompletion
from outsize.serve.protocols.completions import TextCompletion
from outsize.serve.protocols.metaseq import MetaseqCompletion
from outsize.serve.request_handler import RequestHandler
from outsize.serve.response_writer import ResponseWriter

_MAX_QUOTED_PATH_CHARACTERS = 200


class App:
    """The ASGI application. It starts to answer before the model is loaded."""

    def __init__(self, listener: Listener) -> None:
        self.phase: tuple[str, float | None] = ("Planning", None)
        """What loading is doing, and the share of that which is done if it is known."""
        self.is_draining = False
        """Whether the server refuses new requests, and will stop once the open ones have ended."""
        self.handler: RequestHandler | None = None
        """It is None until the model is loaded."""
        self._listener = listener
        self._created_at = int(time.time())
        self._status_counts = Counter[int]()
        self._router = Starlette(
            routes=self._routes(),
            exception_handlers={HTTPException: _on_unknown_route, HttpError: _on_http_error},
        )

    def _routes(self) -> list[Route]:
        """Return every route that the server has."""
        chat = _CompletionEndpoint(self, ChatCompletion)
        text = _CompletionEndpoint(self, TextCompletion)
        metaseq = _CompletionEndpoint(self, MetaseqCompletion, retry_errors_as_text=True)
        return [
            # OpenAI's API
            Route("/v1/chat/completions", chat, methods=["POST"]),
            Route("/v1/completions", text, methods=["POST"]),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._get_model),
            # metaseq's API
            Route("/completions", metaseq, methods=["POST"]),
            Route("/engines/{engine:path}/completions", metaseq, methods=["POST"]),
            Route("/v1/engines/{engine:path}/completions", metaseq, methods=["POST"]),
            Route("/v2/engines/{engine:path}/completions", metaseq, methods=["POST"]),
            # The chat page
            *page_routes(),
            # Monitoring
            Route("/health", self._get_health),
            Route("/status", self._get_status),
            Route("/metrics", self._get_metrics),
        ]

    def set_ready(self, handler: RequestHandler, plan: Plan) -> None:
        """Start to take requests for text, since the model is loaded."""
        # This comes first, because the HTTP thread reads it as soon as there is a handler.
        self._metrics = Metrics(handler, plan, self._status_counts)
        self.handler = handler

    def require_ready(self) -> RequestHandler:
        """Return the handler, or raise a 503 if the model is still loading."""
        if not self.handler:
            label, _ = self.phase
            raise HttpError(503, f"The model is not ready: {label.lower()}.")
        return self.handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer one HTTP request."""
        is_counted = scope["method"] == "POST" and scope["path"] != MARKDOWN_PATH

        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start" and is_counted:
                self._status_counts[message["status"]] += 1
            await send(message)

        error = self._access_error(scope)
        if error:
            await ResponseWriter(count_and_send).send_error(error)
        else:
            await self._router(scope, receive, count_and_send)

    def _access_error(self, scope: Scope) -> HttpError | None:
        """Return the reason why a request may not come in, if there is one."""
        headers = dict(scope["headers"])
        needs_key = scope["path"] != "/health" and scope["path"] not in PUBLIC_PATHS
        if needs_key and not self._listener.is_authorized(headers.get(b"authorization", b"")):
            error = HttpError(401, "Give the server's key, as Authorization: Bearer KEY.")
            error.asks_for_password = b"x-requested-with" not in headers  # The page asks itself.
            return error
        is_cross_site = headers.get(b"sec-fetch-site") == b"cross-site"  # Only browsers send it.
        if is_cross_site and scope["method"] == "POST":
            return HttpError(403, "Another site's page may not use this server.")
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
class _CompletionEndpoint:
    """A route that generates text. It is plain ASGI, so that the handler controls every buffer."""

    app: App
    parse: RequestParser
    retry_errors_as_text: bool = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = ResponseWriter(send, retry_errors_as_text=self.retry_errors_as_text)
        try:
            if self.app.is_draining:
                raise HttpError(503, "The server is shutting down.")
            handler = self.app.require_ready()
        except HttpError as error:
            await writer.send_error(error)
        else:
            await handler.handle(self.parse, scope, receive, writer)


async def _on_http_error(_: Request, error: Exception) -> Response:
    assert isinstance(error, HttpError)
    return Response(
        error.as_json(), error.status, headers=error.headers, media_type="application/json"
    )


async def _on_unknown_route(request: Request, error: Exception) -> Response:
    """Give Starlette's 404 or 405 in the shape of our other errors."""
    assert isinstance(error, HTTPException)
    path = request.scope["path"][:_MAX_QUOTED_PATH_CHARACTERS]
    message = f"There is no {request.method} {path}."
    return await _on_http_error(request, HttpError(error.status_code, message))
