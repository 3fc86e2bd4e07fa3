"""Starts and stops a server.

It answers while the model loads, and finishes its open requests before it stops.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from outsize.inference.loaded_model import LoadedModel
from outsize.inference.startup.engine_builder import EngineBuilder
from outsize.inference.startup.workload import Workload
from outsize.planner.inputs import MemoryUsage
from outsize.planner.plan import Plan
from outsize.serve.app import App
from outsize.serve.engine_loop import EngineLoop
from outsize.serve.limits import served_workload
from outsize.serve.metrics import Metrics
from outsize.serve.request_handler import RequestHandler
from outsize.serve.routes import MODEL_ROUTES
from outsize.serve.served_model import ServedModel


class Server:
    """Call `serve` while the app is `listening`.

    `queue` is how many requests may wait, and `think` is their default level of reasoning.
    """

    def __init__(self, app: App, queue: int, think: str | None = None) -> None:
        self.app = app
        self._queue = queue
        self._think = think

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
            think=self._think,
        )
        with closing(LoadedModel(builder, workload, plan)) as model:
            engine_loop = EngineLoop(model)
            handler = RequestHandler(served, engine_loop)
            metrics = Metrics(handler, plan, self.app.status_counts)
            self.app.set_ready(handler, metrics, MODEL_ROUTES)
            on_ready(plan)
            engine_loop.run(lambda: self.app.is_draining and handler.is_idle)
            return model.measured_peak()

    def drain(self) -> None:
        """Refuse new requests, and have `serve` return once the open ones have ended.

        Any thread may call it, and so may a signal handler.
        """
        self.app.is_draining = True
