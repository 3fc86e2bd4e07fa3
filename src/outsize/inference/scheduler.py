"""Decides which requests go into each pass. New ones join as others end."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch

from outsize.errors import OutsizeError
from outsize.inference.batch_builder import BatchBuilder
from outsize.inference.generation_request import GenerationRequest
from outsize.inference.kv_cache_manager import KVCacheManager
from outsize.inference.model_runner import ModelRunner
from outsize.inference.request import Request
from outsize.inference.speculative.draft_tree import DraftTree
from outsize.inference.speculative.speculator import Speculator
from outsize.inference.worker_client import WorkerClient
from outsize.model.chunk import Chunk
from outsize.planner.plan import Plan
from outsize.utils.reporter import Advance, Reporter


class InFlightBatch(NamedTuple):
    """A pass that has begun."""

    chunks: list[Chunk]
    stops: dict[Request, int]
    begun_at: float
    draft_trees: dict[Request, DraftTree]


class Scheduler:
    """Requests start in the order given. Each must fit the plan's context. One thread at a time may use it."""

    def __init__(
        self,
        plan: Plan,
        runner: ModelRunner,
        followers: WorkerClient | None,
        cache_manager: KVCacheManager,
        reporter: Reporter,
    ) -> None:
        self.layout, self.batch = plan.layout, plan.batch
        self._runner, self._inference_model, self._followers = (
            runner,
            runner.inference_model,
            followers,
        )
        self._cache_manager, self._reporter = cache_manager, reporter
        self.flights: deque[InFlightBatch] = deque()
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.tokens_run = 0
        self.speculator = (
            Speculator(plan.layout.guesses, runner, cache_manager) if plan.layout.guesses else None
        )

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    def bytes_read(self) -> int:
        """Streamed from files by all ranks since loading."""
        return self._runner.bytes_read() + (self._followers.bytes_read if self._followers else 0)

    def drop_cancelled(self) -> None:
        """Of those that wait, wherever they stand in line."""
        self.waiting = deque(request for request in self.waiting if not request.is_finished)

    def settle(self) -> None:
        while self.flights:
            self._end_pass()

    def step(self) -> list[Request]:
        """Runs a pass, or all those of a lone prompt. Returns the requests that ended, well or with an `error`."""
        ended = self._retire()
        self._let_answers_grow()
        while self.waiting and len(self.running) < self.batch:
            if self.waiting[0].is_finished:
                ended.append(self.waiting.popleft())
            elif self._cache_manager.start(self.waiting[0], self.running):
                self.running.append(request := self.waiting.popleft())
                request.reused_tokens = (
                    request.reused_tokens if request.length_when_run else request.computed
                )
            else:
                assert self.running, "the plan has room for any one request"
                break
        try:
            self._run_passes()
        except BaseException as error:  # the histories are half written
            for request in self.running:
                request.error = (
                    error
                    if isinstance(error, OutsizeError)
                    else OutsizeError("The answer was cut off.")
                )
                request.is_finished, request.under_way = True, 0
            self.flights.clear()
            self._retire()
            raise
        return ended + self._retire()

    def _let_answers_grow(self) -> None:
        """When pages run out, the youngest request gives up its own, and later computes them again."""
        resting = [request for request in self.running if not request.under_way]
        for request in resting:
            while request in self.running and not self._cache_manager.grow(request):
                youngest = next(other for other in reversed(resting) if other in self.running)
                self._cache_manager.release(youngest.seq_cache)
                youngest.computed = 0
                self.running.remove(youngest)
                self.waiting.appendleft(youngest)

    def _retire(self) -> list[Request]:
        ended = [
            request for request in self.running if request.is_finished and not request.under_way
        ]
        self.running = [
            request for request in self.running if request.under_way or not request.is_finished
        ]
        for request in ended:
            self._cache_manager.finish(request)
        return ended

    def _run_passes(self) -> None:
        for request in self.running:
            if (
                0
                < request.length_when_run
                <= (self._inference_model.recompute_past or 0)
                < len(request.token_ids)
            ):
                self._cache_manager.restart(request)
            request.length_when_run = len(request.token_ids)
        match self.running:
            case [request] if (
                request.shows_progress and request.prompt_tokens - request.computed > 1
            ):
                stop, left = len(request.token_ids), len(request.token_ids) - request.computed
                with self._reporter.progress("Reading the prompt", left, "tokens") as advance:
                    while request.computed < stop and not request.is_finished:
                        self._begin_passes()
                        self._end_pass(advance)
            case [_, *_]:
                self._begin_passes()
                self._end_pass()

    def _begin_passes(self) -> None:
        """One for each stage of a pipeline, with an even share of the requests, so that no stage waits."""
        share = -(-len(self.running) // self.layout.depth)
        while len(self.flights) < self.layout.depth:
            ready = [
                r
                for r in self.running
                if not r.is_finished and r.begun < (r.snapshot_at or len(r.token_ids))
            ]
            if not ready:
                return
            if self.layout.is_served:  # so that a long prompt takes turns with the others
                ready.sort(key=lambda request: request.accounted_at)
            owners = {request.seq_cache: request for request in ready[:share]}
            begun_at, draft_trees = (
                time.perf_counter(),
                self.speculator.propose(ready[:share]) if self.speculator else {},
            )
            if draft_trees:
                chunks = [Chunk(tuple(draft_tree.span for draft_tree in draft_trees.values()))]
            else:
                chunks = BatchBuilder(self.layout, self._inference_model.mode).fill(ready[:share])
            stops = {
                owners[span.seq_cache]: span.positions.stop
                for chunk in chunks
                for span in chunk.spans
            }
            for request, stop in stops.items():
                request.under_way = stop - request.computed
                self._cache_manager.before_pass(request, stop)
            self.flights.append(InFlightBatch(chunks, stops, begun_at, draft_trees))
            if self._followers:
                self._followers.begin_pass(chunks)

    def _end_pass(self, advance: Advance | None = None) -> None:
        """Runs this rank's part of the oldest pass."""
        if not self.flights:  # another thread has just cancelled the last request
            return
        (chunks, stops, begun_at, draft_trees), bytes_read = (
            self.flights.popleft(),
            self.bytes_read(),
        )
        owners = {request.seq_cache: request for request in stops}

        def hand_out(chunk: Chunk, logits: torch.Tensor) -> None:
            takers = [
                (owners[span.seq_cache], span.num_logits) for span in chunk.spans if span.num_logits
            ]
            _hand_out(takers, logits, draft_trees)

        num_tokens = sum(chunk.num_tokens for chunk in chunks)
        on_block = advance and partial(
            advance, num_tokens / max(1, len(self._inference_model.blocks))
        )
        self._runner.scheduler.run(chunks, hand_out, on_block)
        if self._followers:
            self._followers.end_pass()
        self.tokens_run += num_tokens
        now, bytes_read = time.perf_counter(), self.bytes_read() - bytes_read
        for request, stop in stops.items():
            request.under_way = request.begun - stop
            request.computed = (
                self._after_trial(request, draft_trees[request]) if draft_trees else stop
            )
            self._cache_manager.after_pass(request)
            request.account(now - max(begun_at, request.accounted_at), bytes_read)
            request.accounted_at = now

    def _after_trial(self, request: Request, draft_tree: DraftTree) -> int:
        """Returns the tokens that stay computed."""
        assert self.speculator
        self.speculator.learn(request, draft_tree)
        num_tokens, all_true = (
            draft_tree.known_tokens + draft_tree.kept,
            draft_tree.kept == len(draft_tree.trunk),
        )
        return (
            self._cache_manager.after_guesses(request, num_tokens, all_true)
            if draft_tree.trunk
            else num_tokens
        )


def _hand_out(
    takers: Sequence[tuple[Request, int]],
    logits: torch.Tensor,
    draft_trees: Mapping[Request, DraftTree],
) -> None:
    """Gives each request its number of rows. From a GPU, greedy answers get their tokens in one copy, not one each.

    With guesses, an answer chooses each token as it would without them, and goes on while it chose a guessed one.
    """
    best: list[int] = []
    if not logits.is_cpu and any(
        isinstance(request, GenerationRequest) and request.takes_the_best for request, _ in takers
    ):
        values, tokens = logits.max(-1)
        best = tokens.masked_fill_(~values.isfinite(), -1).tolist()
    for (request, count), stop in zip(
        takers, accumulate(count for _, count in takers), strict=True
    ):
        draft_tree, first = draft_trees.get(request), stop - count
        rows = range(first, first + 1 if draft_tree else stop)
        try:
            while not request.is_finished:
                if (
                    best
                    and best[rows[-1]] >= 0
                    and isinstance(request, GenerationRequest)
                    and request.takes_the_best
                ):
                    request.add(best[rows[-1]])
                else:
                    request.take(logits[rows.start : rows.stop])
                if (
                    request.is_finished
                    or not draft_tree
                    or (row := draft_tree.follow(request.token_ids[-1])) is None
                ):
                    break
                rows = range(first + row, first + row + 1)
        except OutsizeError as error:
            request.error, request.is_finished = error, True
