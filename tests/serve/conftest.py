import contextlib
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass

import httpx2
import openai
import pytest

from outsize.inference.startup.engine_builder import open_builder
from outsize.options import Options
from outsize.serve.app import App
from outsize.serve.listener import Listener
from outsize.serve.server import Server
from outsize.utils.reporter import Reporter


@dataclass
class Running:
    url: str
    key: str | None
    server: Server
    ended: Future
    http: httpx2.Client

    @property
    def client(self):
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0, timeout=60
        )

    def status(self):
        return self.http.get("/status").json()

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition(self.status()):
            assert time.monotonic() < deadline
            time.sleep(0.01)


@contextlib.contextmanager
def serving(model, key=None, queue=128, **options):
    """A real server on a thread of this process."""
    ready = Future()
    ended = Future()

    def run():
        try:
            ended.set_result(server.serve(builder, builder.plan, ready.set_result))
        except BaseException as error:
            (ended if ready.done() else ready).set_exception(error)

    with (
        open_builder(model, Options(device="cpu", **options), Reporter()) as builder,
        Listener.open("127.0.0.1", 0, key) as listener,
        (server := Server(App(listener), queue)).app.listening(),
    ):
        (thread := threading.Thread(target=run, daemon=True)).start()
        ready.result(120)
        with httpx2.Client(
            base_url=listener.url, headers={"Authorization": f"Bearer {key}"}, timeout=60
        ) as http:
            yield Running(listener.url, key, server, ended, http)
        server.drain()
        thread.join(60)
        assert not thread.is_alive()


@pytest.fixture(scope="session")
def serve():
    return serving


@pytest.fixture(scope="session")
def server(llama):
    with serving(llama, key="open sesame") as running:
        yield running
