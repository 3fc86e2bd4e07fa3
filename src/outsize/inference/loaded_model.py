"""A model that is loaded on a plan, and the one loop that drives its engine.

`run`, `batch`, `serve`, `eval` and the Python API all get their tokens from `LoadedModel.run`.
"""

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from itertools import islice

from outsize.errors import OutsizeError
from outsize.inference.engine import Engine
from outsize.inference.generation_request import GenerationRequest
from outsize.inference.request import Request, RequestOutput
from outsize.inference.startup.engine_builder import EngineBuilder
from outsize.inference.startup.workload import Workload
from outsize.planner.inputs import MemoryUsage
from outsize.planner.plan import Plan

Poll = Callable[[int], Sequence[Request] | None]
"""Is told how many of its requests are open, and returns new ones, or None to end the loop."""


class LoadedModel:
    """Lets any number of threads share an engine, and replaces it when a request needs more room.

    Whichever thread steps the engine advances everyone's requests, and leaves their outputs in
    their mailboxes.
    """

    def __init__(self, builder: EngineBuilder, workload: Workload, plan: Plan) -> None:
        self.builder = builder
        self.workload = workload
        self.plan = plan
        self._lock = threading.Lock()
        self._mailboxes: dict[Request, list[RequestOutput]] = {}
        self._engine: Engine | None = builder.start(plan)

    @property
    def engine(self) -> Engine:
        """Return the engine of the plan in force."""
        if self._engine is None:
            raise OutsizeError("This model is closed.")
        return self._engine

    def run(self, poll: Poll) -> Generator[list[RequestOutput], None, None]:
        """Step the engine, and yield the outputs of the requests that `poll` supplied.

        Requests that are still open when the generator is closed are aborted.
        """
        open_requests = set[Request]()
        mailbox: list[RequestOutput] = []
        try:
            while (new_requests := poll(len(open_requests))) is not None:
                open_requests.update(new_requests)
                with self._lock:
                    for request in new_requests:
                        if isinstance(request, GenerationRequest):
                            request.ban(self.builder.setup.text.banned_ids)
                        self.engine.add(request)
                        self._mailboxes[request] = mailbox
                    if new_requests or not mailbox:
                        self._step()
                    outputs = mailbox.copy()
                    mailbox.clear()
                open_requests -= {output.request for output in outputs if output.is_last}
                yield outputs
        finally:
            for request in open_requests:
                self._mailboxes.pop(request, None)
                self.abort(request)

    def run_all(self, requests: Iterable[Request]) -> Generator[list[RequestOutput], None, None]:
        """Run `requests` to their ends, taking no more of them than the next step could start."""
        remaining = iter(requests)

        def poll(num_open: int) -> list[Request] | None:
            new_requests = list(islice(remaining, max(0, self.plan.batch + 1 - num_open)))
            return new_requests if new_requests or num_open else None

        return self.run(poll)

    def complete(self, requests: Iterable[Request]) -> None:
        """Run `requests`, and return once all have finished."""
        with closing(self.run_all(requests)) as steps:
            for _ in steps:
                pass

    def abort(self, request: Request) -> None:
        """Stop a request. It takes no lock, since the garbage collector may close a generator."""
        engine = self._engine
        if engine and not request.is_finished:
            engine.abort(request)

    def abort_all(self) -> None:
        """Stop every open request. A signal handler may call it."""
        for request in list(self._mailboxes):
            self.abort(request)

    def _step(self) -> None:
        for output in self.engine.step():
            mailbox = self._mailboxes.get(output.request)
            if mailbox is not None:
                mailbox.append(output)
            if output.is_last:
                self._mailboxes.pop(output.request, None)

    def make_room(self, *workloads: Workload) -> None:
        """Unless the plan holds the last of `workloads`, plan for the first of them that fits.

        That trades resident weights for KV cache, or the other way, inside the same budget. If
        none fits, it raises, and the old plan stays in force.
        """
        with self._lock:
            engine = self.engine
            if self.workload.holds(workloads[-1]):
                return
            while not engine.is_idle:  # Open streams find the rest in their mailboxes.
                self._step()
            self._engine = None
            engine.close()
            try:
                for workload in workloads:
                    plan = self.builder.plan(workload)
                    if plan.fits:
                        break
                self.builder.require(plan)
                self.workload = workload
                self.plan = plan
            finally:
                self._engine = self.builder.start(self.plan)

    def measured_peak(self) -> MemoryUsage:
        """Return the most memory that the ranks have held, as they measure it themselves."""
        with self._lock:
            return self.builder.measured_peak(self.engine)

    def close(self) -> None:
        """Free the model's memory, and remove its scratch files."""
        with self._lock:
            engine = self._engine
            self._engine = None
            if engine:
                engine.close()
