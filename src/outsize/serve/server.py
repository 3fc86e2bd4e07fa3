"""A server from its start to its end: it answers while the model loads, and finishes its requests before it stops."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import replace

from outsize.inference.chat.chat_prompt import ChatRenderer
from outsize.inference.loaded_model import LoadedModel
from outsize.inference.startup.engine_builder import EngineBuilder
from outsize.inference.startup.workload import Workload
from outsize.planner.inputs import MemoryUsage
from outsize.planner.plan import Plan
from outsize.serve.app import App
from outsize.serve.engine_loop import EngineLoop
from outsize.serve.http import listening
from outsize.serve.limits import served_workload
from outsize.serve.listener import Listener
from outsize.serve.parsed_request import ServedModel
from outsize.serve.request_handler import RequestHandler

_CONNECTIONS_WHILE_LOADING = 128


class Server:
    def __init__(self, listener: Listener, queue: int) -> None:
        self.app, self._listener, self._queue = App(listener), listener, queue

    def listening(self) -> AbstractContextManager[None]:
        def max_connections() -> int:
            return (
                self.app.handler.served.limits.connections
                if self.app.handler
                else _CONNECTIONS_WHILE_LOADING
            )

        return listening(self.app, self._listener, max_connections)

    def serve(
        self,
        builder: EngineBuilder,
        make_plan: Callable[[Workload], Plan],
        on_ready: Callable[[Plan], None],
    ) -> MemoryUsage:
        """Loads the model, and runs it on this thread until it has drained. Returns the measured peak."""
        tokenizer, vocabulary_size = (
            builder.setup.tokenizer,
            builder.setup.traced_model.vocabulary_size,
        )
        chat = ChatRenderer(
            tokenizer, vocabulary_size, builder.setup.text.eos_ids
        )  # before planning, which measures the process
        workload, limits = served_workload(builder, self._queue)
        plan = make_plan(workload)
        limits = replace(limits, batch=plan.batch)
        served = ServedModel(
            builder.setup.bundle.source.name,
            tokenizer,
            chat,
            builder.setup.text.sampling,
            builder.setup.text.eos_ids,
            vocabulary_size,
            limits,
        )
        with closing(LoadedModel(builder, workload, plan)) as model:
            service = EngineLoop(model)
            self.app.open(handler := RequestHandler(served, service), plan)
            on_ready(plan)
            service.run(lambda: self.app.is_draining and not handler.open_requests)
            return model.measured_peak()

    def drain(self) -> None:
        """Any thread may call it, and so may a signal handler."""
        self.app.is_draining = True
