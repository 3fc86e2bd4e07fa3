"""Feeds the engine with the HTTP thread's requests, and keeps the figures that describe it."""

import asyncio
import contextlib
import queue
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from outsize.errors import OutsizeError, first_line
from outsize.inference.loaded_model import LoadedModel
from outsize.inference.request import Request, RequestOutput
from outsize.serve.choice import Choice

_IDLE_SECONDS = 0.25
_GATHER_SECONDS = 0.02  # Clients that start together then share the first forward step too.
_MEASURE_SECONDS = 5.0
_RATE_SECONDS = 5.0


@dataclass(eq=False)
class PendingRequest:
    """One HTTP request's choices. The HTTP thread makes it, and then only reads or cancels it."""

    choices: Sequence[Choice]
    is_streamed: bool
    request_id: str = ""
    """The client's X-Request-Id, by which it can ask `/status` how far its request has got."""
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    is_cancelled: bool = False
    is_over: bool = False
    """Set once the engine has let go of all its choices."""
    error: OutsizeError | None = None

    def wake(self) -> None:
        """Tell the HTTP thread that there is news."""
        with contextlib.suppress(RuntimeError):  # Its event loop has closed.
            self.loop.call_soon_threadsafe(self.has_news.set)

    async def wait_for_news(self) -> None:
        """Wait, on the HTTP thread, until `wake` has been called since the last wait."""
        await self.has_news.wait()
        self.has_news.clear()


class EngineLoop:
    """The engine's thread calls `run`. Any thread may call `submit`, and read the figures."""

    def __init__(self, model: LoadedModel) -> None:
        self.model = model
        self.failure: OutsizeError | None = None
        self.measured_peak = model.measured_peak()
        self.prompt_tokens = 0
        self.new_tokens = 0
        self.num_steps = 0
        self.bytes_read_per_second = 0.0
        """How fast weights and KV cache are streamed from files."""
        self.tokens_per_second = 0.0
        self._inbox = queue.SimpleQueue[PendingRequest]()
        self._open: list[PendingRequest] = []
        self._owners: dict[Request, PendingRequest] = {}
        self._measured_at = time.monotonic()
        # These are recent times, each with the new tokens and the bytes read until then.
        self._counts = deque([(time.monotonic(), 0, model.engine.bytes_read())])

    def submit(self, pending: PendingRequest) -> None:
        """Queue a request's choices for the engine."""
        self._inbox.put(pending)
        if self.failure:  # It may have come after the last ones were failed.
            self._fail(pending)

    def running(self) -> dict[Request, PendingRequest]:
        """Return the choices in the batch at this moment, even within a step, with their owners."""
        try:
            choices = list(self.model.engine.scheduler.running)
        except OutsizeError:  # The model has been closed.
            return {}
        return {choice: owner for choice in choices if (owner := self._owners.get(choice))}

    def run(self, should_stop: Callable[[], bool]) -> None:
        """Serve until no request is open and `should_stop`. An engine's failure fails them all."""
        try:
            for outputs in self.model.run(partial(self._poll, should_stop)):
                self._report(outputs)
        except BaseException as error:
            self.failure = OutsizeError(f"The engine failed: {first_line(error)}")
            self._read_inbox()
            for pending in self._open:
                self._fail(pending)
            raise

    def _fail(self, pending: PendingRequest) -> None:
        pending.error = self.failure
        pending.is_over = True
        pending.wake()

    def _poll(self, should_stop: Callable[[], bool], _num_open: int) -> list[Choice] | None:
        if not self._open and should_stop():
            return None
        choices = [choice for pending in self._read_inbox() for choice in pending.choices]
        self.prompt_tokens += sum(choice.prompt_tokens for choice in choices)
        for pending in self._open:
            if pending.is_cancelled or pending.error:
                for choice in pending.choices:
                    self.model.abort(choice)
        return choices

    def _read_inbox(self) -> list[PendingRequest]:
        """Return the requests that have arrived. An idle engine waits a little for them."""
        arrived = []
        may_wait = not self._open
        with contextlib.suppress(queue.Empty):
            pending = self._inbox.get(may_wait, _IDLE_SECONDS)
            while True:
                arrived.append(pending)
                self._open.append(pending)
                self._owners |= dict.fromkeys(pending.choices, pending)
                may_wait = may_wait and len(self._open) < self.model.plan.batch
                pending = self._inbox.get(may_wait, _GATHER_SECONDS)
        return arrived

    def _report(self, outputs: Sequence[RequestOutput]) -> None:
        """Update the figures, and wake the requests that have something to send."""
        touched = {self._owners[output.request] for output in outputs}
        for output in outputs:
            pending = self._owners[output.request]
            pending.error = pending.error or output.request.error
            self.new_tokens += len(output.token_ids)
        for output in outputs:
            if output.is_last:
                assert isinstance(output.request, Choice)
                pending = self._owners.pop(output.request)
                output.request.has_ended = pending.error is None
        for pending in touched:
            pending.is_over = not any(choice in self._owners for choice in pending.choices)

        self.num_steps = self.model.engine.runner.executor.num_steps

        for pending in touched:
            if pending.is_over or pending.is_streamed:
                pending.wake()
        self._open = [pending for pending in self._open if not pending.is_over]
        self._update_rates(time.monotonic())

    def _update_rates(self, now: float) -> None:
        bytes_read = self.model.engine.bytes_read()
        self._counts.append((now, self.new_tokens, bytes_read))
        while now - self._counts[1][0] > _RATE_SECONDS:
            self._counts.popleft()
        then, tokens_then, bytes_then = self._counts[0]
        seconds = max(1e-3, now - then)
        self.tokens_per_second = (self.new_tokens - tokens_then) / seconds
        self.bytes_read_per_second = (bytes_read - bytes_then) / seconds
        if now - self._measured_at > _MEASURE_SECONDS:
            self.measured_peak = self.model.measured_peak()
            self._measured_at = now
