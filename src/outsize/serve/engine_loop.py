"""Runs the engine for the HTTP thread's requests, and keeps the figures that describe it."""

import asyncio
import contextlib
import queue
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from outsize.errors import OutsizeError, first_line
from outsize.inference.engine import Engine
from outsize.planner.inputs import MemoryUsage
from outsize.serve.choice import Choice

_IDLE_SECONDS = 0.25
_GATHER_SECONDS = 0.02  # clients that start together then share the first pass too
_MEASURE_SECONDS = 5.0
_RATE_SECONDS = 5.0


@dataclass(eq=False)
class PendingRequest:
    """One request's choices. The HTTP thread makes it, and after that only reads it, or cancels."""

    choices: Sequence[Choice]
    is_streamed: bool
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    is_cancelled: bool = False
    is_over: bool = False
    """Set once the engine has let go of it."""
    error: OutsizeError | None = None
    new_tokens: int = 0

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(self.has_news.set)


class EngineLoop:
    """`run` is for the engine's thread, and the rest for any."""

    def __init__(self, engine: Engine, measure: Callable[[], MemoryUsage]) -> None:
        self._engine, self._measure = engine, measure
        self._inbox = queue.SimpleQueue[PendingRequest]()
        self._tickets: list[PendingRequest] = []
        self._marks = deque([(time.monotonic(), 0)])  # of `new_tokens`
        self._measured_at = time.monotonic()
        self.failure: OutsizeError | None = None
        self.peak = measure()
        self.new_tokens = self.prompt_tokens = self.passes = self.running = (
            self.running_requests
        ) = self.kv_tokens = 0
        self.tokens_per_second = 0.0

    def submit(self, pending: PendingRequest) -> None:
        self._inbox.put(pending)
        if self.failure:  # it may have come after the last were failed
            self._fail(pending)

    def run(self, should_stop: Callable[[], bool]) -> None:
        """If the engine fails, so does every request, and this raises."""
        try:
            while self._tickets or not should_stop():
                self._take_in()
                self._drop_cancelled()
                self._engine.step()
                self._report()
        except BaseException as error:
            self.failure = OutsizeError(f"The engine failed: {first_line(error)}")
            self._take_in()
            for pending in self._tickets:
                self._fail(pending)
            raise

    def _fail(self, pending: PendingRequest) -> None:
        pending.error, pending.is_over = self.failure, True
        pending.wake()

    def _take_in(self) -> None:
        was_idle = not self._tickets and self._engine.batcher.is_idle
        with contextlib.suppress(queue.Empty):
            pending = self._inbox.get(was_idle, _IDLE_SECONDS)
            while True:
                self._tickets.append(pending)
                for choice in pending.choices:
                    self._engine.submit(choice)
                    self.prompt_tokens += choice.prompt_tokens
                pending = self._inbox.get(was_idle, _GATHER_SECONDS)
                was_idle &= len(self._tickets) < self._engine.batcher.batch

    def _drop_cancelled(self) -> None:
        dropped = [pending for pending in self._tickets if pending.is_cancelled or pending.error]
        for choice in (choice for pending in dropped for choice in pending.choices):
            choice.is_finished = True
        if dropped:
            self._engine.batcher.drop_cancelled()

    def _report(self) -> None:
        batcher = self._engine.batcher
        running = set(batcher.running)
        for pending in self._tickets:
            fresh = (
                sum(len(choice.token_ids) - choice.prompt_tokens for choice in pending.choices)
                - pending.new_tokens
            )
            pending.new_tokens, self.new_tokens = (
                pending.new_tokens + fresh,
                self.new_tokens + fresh,
            )
            pending.error = next((choice.error for choice in pending.choices if choice.error), None)
            for choice in pending.choices:
                choice.has_ended = (
                    choice.is_finished and not pending.error and choice not in running
                )
            pending.is_over = all(
                choice.is_finished and choice not in running for choice in pending.choices
            )
        self.running_requests = sum(
            not running.isdisjoint(pending.choices) for pending in self._tickets
        )
        self.running, self.kv_tokens = len(running), sum(request.computed for request in running)
        self.passes = self._engine.runner.scheduler.passes
        for pending in self._tickets:
            if pending.is_over or (pending.is_streamed and not running.isdisjoint(pending.choices)):
                pending.wake()
        self._tickets = [pending for pending in self._tickets if not pending.is_over]
        self._note_rates(time.monotonic())

    def _note_rates(self, now: float) -> None:
        self._marks.append((now, self.new_tokens))
        while now - self._marks[1][0] > _RATE_SECONDS:
            self._marks.popleft()
        self.tokens_per_second = (self.new_tokens - self._marks[0][1]) / max(
            1e-3, now - self._marks[0][0]
        )
        if now - self._measured_at > _MEASURE_SECONDS:
            self.peak, self._measured_at = self._measure(), now
