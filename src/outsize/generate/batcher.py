"""Decides which tokens go into each pass. New requests join as others end, and nothing is padded."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch

from outsize.errors import OutsizeError
from outsize.generate.answer import Answer
from outsize.generate.histories import Histories
from outsize.generate.request import Request
from outsize.model.chunk import Chunk, Span
from outsize.model.network import Network
from outsize.model.routes import Route
from outsize.planner.kv import EVICTION_STEP
from outsize.planner.plan import Plan
from outsize.reporter import Reporter
from outsize.schedule.passes import Scheduler


class Batcher:
    """Each pass gives every answer one token, and spends the rest of the plan's `pass_tokens` on prompts.

    Requests start in the order given. Each must fit the plan's context. One thread at a time may use it.
    """

    def __init__(
        self, plan: Plan, network: Network, scheduler: Scheduler, histories: Histories, bytes_read: Callable[[], int],
        reporter: Reporter,
    ) -> None:  # fmt: skip
        self.layout, self._batch = plan.layout, plan.batch
        self._network, self._scheduler, self._histories = network, scheduler, histories
        self._bytes_read, self._reporter = bytes_read, reporter
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.tokens_run = 0

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    def step(self) -> list[Request]:
        """Runs a pass, or all those of a lone prompt. Returns the requests that ended, well or with an `error`."""
        ended = self._retire()
        while self.waiting and len(self.running) < self._batch:
            if self.waiting[0].is_done:
                ended.append(self.waiting.popleft())
            elif self._histories.start(self.waiting[0], self.running):
                self.running.append(self.waiting.popleft())
            else:
                assert self.running, "the plan has room for any one request"
                break
        try:
            self._run_passes()
        except BaseException as error:  # the histories are half written
            for request in self.running:
                request.error = error if isinstance(error, OutsizeError) else OutsizeError("The answer was cut off.")
                request.is_done = True
            self._retire()
            raise
        return ended + self._retire()

    def _retire(self) -> list[Request]:
        ended = [request for request in self.running if request.is_done]
        self.running = [request for request in self.running if not request.is_done]
        for request in ended:
            self._histories.finish(request)
        return ended

    def _run_passes(self) -> None:
        for request in self.running:
            if 0 < request.length_when_run <= (self._network.recompute_past or 0) < len(request.token_ids):
                self._histories.restart(request)
            request.length_when_run = len(request.token_ids)
        match self.running:
            case [request] if request.shows_progress and (left := len(request.token_ids) - request.computed) > 1:
                stop = len(request.token_ids)
                with self._reporter.progress("Reading the prompt", left, "tokens") as advance:
                    while request.computed < stop and not request.is_done:
                        self._run_pass(advance)
            case [_, *_]:
                self._run_pass(None)

    def _run_pass(self, advance: Callable[[float], None] | None) -> None:
        start, bytes_read = time.perf_counter(), self._bytes_read()
        owners = {request.history: request for request in self.running}
        chunks = self._fill_chunks()
        stops = {owners[span.history]: span.positions.stop for chunk in chunks for span in chunk.spans}
        for request, stop in stops.items():
            self._histories.before_pass(request, stop)

        def hand_out(chunk: Chunk, logits: torch.Tensor) -> None:
            _hand_out([(owners[span.history], span.num_logits) for span in chunk.spans if span.num_logits], logits)

        num_tokens = sum(chunk.num_tokens for chunk in chunks)
        on_block = advance and partial(advance, num_tokens / max(1, len(self._network.blocks)))
        self._scheduler.run(chunks, hand_out, on_block)
        self.tokens_run += num_tokens
        for request, stop in stops.items():
            request.computed = stop
            self._histories.after_pass(request)
            request.account(time.perf_counter() - start, self._bytes_read() - bytes_read)

    def _fill_chunks(self) -> list[Chunk]:
        decoding = [request for request in self.running if len(request.token_ids) - request.computed == 1]
        prompts = [request for request in self.running if len(request.token_ids) - request.computed > 1]
        chunks = [[_span(request, request.computed, 1) for request in decoding]]
        room = self.layout.pass_tokens - len(decoding)
        if not decoding:  # with no answer to keep company, nothing is gained by holding a prompt back
            room = max(room, len(prompts[0].token_ids) - prompts[0].computed)
        for request in prompts:
            at, stop = request.computed, request.snapshot_at or len(request.token_ids)
            # With eviction a chunk takes one short step of a prompt, so several prompts go side by side to fill it.
            in_steps = bool(request.history.kept_tokens)
            index = 0 if in_steps else len(chunks) - 1
            while at < stop and room > 0:
                if size := self._next_size(request, at, stop, room, chunks[index]):
                    chunks[index].append(_span(request, at, size))
                    at, room = at + size, room - size
                elif index + 1 < len(chunks):
                    index += 1
                elif self._may_add_chunk(request, chunks):
                    chunks.append([])
                elif in_steps:
                    break
                else:
                    room = 0
            if len(chunks) > 1 and self._network.route is not Route.PACKED:
                break
        return [Chunk(tuple(spans)) for spans in chunks if spans]

    def _next_size(self, request: Request, at: int, stop: int, room: int, spans: Sequence[Span]) -> int:
        """How many of its tokens the chunk takes."""
        free = self.layout.chunk_tokens - sum(len(span.token_ids) for span in spans)
        if spans and spans[-1].history is request.history:
            return 0
        if self._network.route is Route.UNCHUNKED:
            size = stop - at
        elif request.history.kept_tokens:
            size = min(stop - at, EVICTION_STEP)
        else:
            return max(0, min(stop - at, room, free))
        return size if size <= free or not spans else 0

    def _may_add_chunk(self, request: Request, chunks: Sequence[Sequence[Span]]) -> bool:
        """Sequences with their own caches either share one chunk, or one of them has the pass to itself."""
        alone = all(span.history is request.history for span in chunks[0])
        return len(chunks) < self.layout.chunks_per_pass and (alone or self._network.route is Route.PACKED)


def _hand_out(takers: Sequence[tuple[Request, int]], logits: torch.Tensor) -> None:
    """Gives each request its number of rows. From a GPU, greedy answers get their tokens in one copy, not one each."""
    best: list[int] = []
    if not logits.is_cpu and any(isinstance(request, Answer) and request.takes_the_best for request, _ in takers):
        values, tokens = logits.max(-1)
        best = tokens.masked_fill_(~values.isfinite(), -1).tolist()
    for (request, count), stop in zip(takers, accumulate(count for _, count in takers), strict=True):
        if request.is_done:
            continue
        try:
            if best and best[stop - 1] >= 0 and isinstance(request, Answer) and request.takes_the_best:
                request.add(best[stop - 1])
            else:
                request.take(logits[stop - count : stop])
        except OutsizeError as error:
            request.error, request.is_done = error, True


def _span(request: Request, start: int, size: int) -> Span:
    num_logits = min(size, max(0, start + size - request.first_logit))
    return Span(request.history, request.token_ids[start : start + size], start, len(request.token_ids), num_logits)
