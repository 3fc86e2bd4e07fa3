"""Serves the page's files, and renders Markdown for it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from outsize.utils.units import KiB

MARKDOWN_PATH = "/markdown"

_FOLDER = Path(__file__).parent
_FILES = {
    "/": _FOLDER / "index.html",
    "/page.css": _FOLDER / "page.css",
    "/page.js": _FOLDER / "page.js",
    **{f"/modules/{path.name}": path for path in _FOLDER.glob("modules/*.js")},
}
PUBLIC_PATHS = frozenset(_FILES)
"""These need no key, since it is the page that asks for it. They are the same on every server."""

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
_MAX_MARKDOWN_BYTES = 128 * KiB
_BODY_TIMEOUT_SECONDS = 5


def page_routes() -> list[Route]:
    """Return the routes that only the page uses."""
    files = [Route(url_path, partial(_get_file, path)) for url_path, path in _FILES.items()]
    return [*files, Route(MARKDOWN_PATH, _MarkdownEndpoint().post, methods=["POST"])]


async def _get_file(path: Path, _: Request) -> Response:
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])


class _MarkdownEndpoint:
    """Reads and renders one text at a time, which is what the plan has room for."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="outsize-markdown")

    async def post(self, request: Request) -> Response:
        """Return the body's text as `html`. It is null if the page is to show the plain text."""
        async with self._lock:
            text = await _read_text(request)
            html = text and await asyncio.wrap_future(self._thread.submit(_render, text))
        return JSONResponse({"html": html})


async def _read_text(request: Request) -> str | None:
    """Return the body, or None if it is too large or does not arrive."""
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > _MAX_MARKDOWN_BYTES:
                    return None
    except (TimeoutError, ClientDisconnect):
        return None
    return body.decode(errors="replace")


def _render(text: str) -> str | None:
    # A server that only programs talk to never loads these libraries.
    from outsize.serve.page.markdown import render_markdown

    return render_markdown(text)
