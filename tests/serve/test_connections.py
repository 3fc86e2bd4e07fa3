"""Who gets in: browsers from other sites, and new clients while idle ones hold connections."""

import select
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import httpx2
import pytest

from outsize.errors import InputError
from outsize.serve import body_reader, http_thread
from outsize.serve.app import App
from outsize.serve.byte_semaphore import ByteSemaphore
from outsize.serve.listener import Listener

ORIGIN = "http://localhost:3000"
BODY = {"prompt": "Hello", "max_tokens": 1}
UPLOAD = (
    b"POST /v1/completions HTTP/1.1\r\nhost: a\r\nx-api-key: open sesame\r\n"
    b"content-length: 500000\r\n\r\n"
)
HEALTH = b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n"


def connect(url, stack):
    host, port = url.removeprefix("http://").split(":")
    return stack.enter_context(socket.create_connection((host, int(port)), timeout=30))


@pytest.mark.parametrize("start", [b"", b"GET /hea", HEALTH + b"G", UPLOAD + b"{"])
def test_stalled_connections_give_way_to_a_new_client(server, start):
    with ExitStack() as stack:
        for _ in range(server.server.app.handler.served.limits.max_connections + 20):
            connect(server.url, stack).sendall(start)
        headers = {"x-api-key": server.key}
        assert httpx2.post(f"{server.url}/v1/completions", json=BODY, headers=headers).is_success


def test_stalled_uploads_give_up_their_memory(server, monkeypatch):
    monkeypatch.setattr(body_reader, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(server.server.app.handler, "_request_pool", ByteSemaphore(2_000_000))
    with ExitStack() as stack:
        uploads = [connect(server.url, stack) for _ in range(3)]
        for upload in uploads:
            upload.sendall(UPLOAD + b" " * 450_000)
        dropped, _, _ = select.select(uploads, [], [], 30)
        assert dropped[0].recv(100).startswith(b"HTTP/1.1 408")
        assert server.http.post("/v1/completions", json=BODY | {"a": " " * 450_000}).is_success


def test_a_trickle_does_not_put_off_the_deadline_for_headers(server, monkeypatch):
    monkeypatch.setattr(http_thread, "_IDLE_SECONDS", 0.2)
    with ExitStack() as stack, pytest.raises(ConnectionError):
        connection = connect(server.url, stack)
        connection.sendall(HEALTH + b"GET /")
        for _ in range(1000):
            time.sleep(0.02)
            connection.sendall(b"a")


def test_only_the_allowed_origins_get_in():
    def headers(origin):
        return {"Origin": origin, "Sec-Fetch-Site": "same-site"}

    with (
        Listener.open("127.0.0.1", 0, "key", [ORIGIN.upper() + "/"]) as listener,
        App(listener).listening(),
        httpx2.Client(base_url=listener.url, timeout=30) as http,
    ):
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}
        preflight = http.options("/v1/messages", headers=headers(ORIGIN) | asks)
        assert (preflight.status_code, preflight.headers["Access-Control-Allow-Headers"]) == (
            200,
            "x-a",
        )
        for origin, status, allowed in ((ORIGIN, 503, ORIGIN), ("http://localhost", 403, None)):
            response = http.post("/v1/messages", headers=headers(origin) | {"X-Api-Key": "key"})
            assert response.status_code == status
            assert response.headers.get("Access-Control-Allow-Origin") == allowed


@pytest.mark.parametrize("origin", ["localhost:3000", "http://a/chat", "https://*.a.org", ""])
def test_what_is_no_origin_is_refused(origin):
    with pytest.raises(InputError, match="--allow-origin"), Listener.open("", 0, None, [origin]):
        pass


def test_the_app_can_answer_before_torch_is_imported():
    imports = "import sys, outsize.cli.commands, outsize.serve.app"
    subprocess.run(
        [sys.executable, "-c", f"{imports}; sys.exit('torch' in sys.modules)"], check=True
    )
