"""Starts and stops a server.

It answers while the model loads, and finishes its open requests before it stops.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import replace

from outsize.inference.loaded_model import LoadedModel
from outsize.inference.startup.engine_builder import EngineBuilder
from outsize.inference.startup.workload import Workload
from outsize.planner.inputs import MemoryUsage
from outsize.planner.plan import Plan
from outsize.serve.app import App
from outsize.serve.engine_loop import EngineLoop
from outsize.serve.http_thread import http_thread
from outsize.serve.limits import served_workload
from outsize.serve.listener import Listener
from outsize.serve.request_handler import RequestHandler
from outsize.serve.served_model import ServedModel

_MAX_CONNECTIONS_WHILE_LOADING = 128


class Server:
    """Call `serve` inside the `listening` block. `queue` is how many requests may wait."""

    def __init__(self, listener: Listener, queue: int) -> None:
        self.app = App(listener)
        self._listener = listener
        self._queue = queue

    def listening(self) -> AbstractContextManager[None]:
        """Answer HTTP from another thread until the block ends."""
        return http_thread(self.app, self._listener, self._max_connections)

    def _max_connections(self) -> int:
        handler = self.app.handler
        return handler.served.limits.max_connections if handler else _MAX_CONNECTIONS_WHILE_LOADING

    def serve(
        self,
        builder: EngineBuilder,
        make_plan: Callable[[Workload], Plan],
        on_ready: Callable[[Plan], None],
    ) -> MemoryUsage:
        """Load the model, run it on this thread until `drain` is done, and return the peak."""
        setup = builder.setup
        vocabulary_size = setup.traced_model.vocabulary_size
        setup.chat.warm_up()  # What it builds is large, so planning has to measure it.
        workload, limits = served_workload(builder, self._queue)
        plan = make_plan(workload)
        served = ServedModel(
            name=setup.bundle.source.name,
            tokenizer=setup.tokenizer,
            chat_renderer=setup.chat,
            default_sampling=setup.text.sampling,
            eos_ids=setup.text.eos_ids,
            vocabulary_size=vocabulary_size,
            limits=replace(limits, batch=plan.batch),
        )
        with closing(LoadedModel(builder, workload, plan)) as model:
            engine_loop = EngineLoop(model)
            handler = RequestHandler(served, engine_loop)
            self.app.set_ready(handler, plan)
            on_ready(plan)
            engine_loop.run(lambda: self.app.is_draining and not handler.num_open_requests)
            return model.measured_peak()

    def drain(self) -> None:
        """Refuse new requests, and have `serve` return once the open ones have ended.

        Any thread may call it, and so may a signal handler.
        """
        self.app.is_draining = True
