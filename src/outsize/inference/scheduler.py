"""Decides which requests go into each forward step. New ones join as others finish."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from outsize.errors import OutsizeError
from outsize.inference.batch_builder import BatchBuilder
from outsize.inference.kv_cache.manager import KVCacheManager
from outsize.inference.request import Request
from outsize.inference.speculative.draft_tree import DraftTree
from outsize.inference.speculative.speculator import Speculator
from outsize.memory.experts.store import ExpertCounts
from outsize.model.chunk import Chunk
from outsize.model.inference_model import InferenceModel
from outsize.planner.plan import Plan
from outsize.utils.integers import ceil_div


@dataclass(frozen=True)
class InFlightBatch:
    """The work of one forward step, from when it is scheduled until it has run on every rank."""

    chunks: list[Chunk]
    end_positions: dict[Request, int]
    """For each request, how many tokens its cache will hold afterwards."""
    draft_trees: dict[Request, DraftTree]
    """The draft tokens to verify. Either every request has a tree, or none has."""
    scheduled_at: float

    @property
    def num_tokens(self) -> int:
        """Return the tokens in all the chunks."""
        return sum(chunk.num_tokens for chunk in self.chunks)


class Scheduler:
    """Starts requests in the order in which they were added. Each must fit the plan's context."""

    def __init__(
        self,
        plan: Plan,
        model: InferenceModel,
        cache_manager: KVCacheManager,
        speculator: Speculator | None,
    ) -> None:
        self.layout = plan.layout
        self.max_running = plan.batch
        self.speculator = speculator
        self.waiting = deque[Request]()
        self.running: list[Request] = []
        self._model = model
        self._cache_manager = cache_manager
        self._finished: list[Request] = []

    @property
    def is_idle(self) -> bool:
        """Return whether no request is waiting, running or yet to be reported as finished."""
        return not (self.waiting or self.running or self._finished)

    def admit(self) -> None:
        """Give the running requests room for their next tokens, and start those that fit."""
        self._retire_finished()
        self._preempt_until_all_can_grow()
        while self.waiting and len(self.running) < self.max_running:
            request = self.waiting[0]
            if not self._cache_manager.start(request, self.running):
                assert self.running, "the plan has room for any one request"
                break
            self.running.append(self.waiting.popleft())
            if not request.length_when_run:  # It has not been preempted.
                request.reused_tokens = request.num_computed
        for request in self.running:
            self._restart_if_rope_changes(request)
            request.length_when_run = len(request.token_ids)

    def schedule(self) -> InFlightBatch | None:
        """Choose the tokens of the next forward step, or return None if none are ready.

        A pipeline has a step in flight for each stage. Each gets an even share of the requests,
        so that no stage waits.
        """
        ready = [request for request in self.running if _has_tokens_to_run(request)]
        if not ready:
            return None
        if self.layout.is_served:  # A long prompt takes turns with the others.
            ready.sort(key=lambda request: request.last_step_at)
        requests = ready[: ceil_div(len(self.running), self.layout.depth)]

        scheduled_at = time.perf_counter()
        draft_trees = self.speculator.propose(requests) if self.speculator else {}
        if draft_trees:
            chunks = [Chunk(tuple(tree.span for tree in draft_trees.values()))]
        else:
            chunks = BatchBuilder(self.layout, self._model.mode).build(requests)
        place_states = self._cache_manager.place_states
        chunks = [Chunk(tuple(map(place_states, chunk.spans))) for chunk in chunks]

        end_positions = _end_positions(requests, chunks)
        for request, end_position in end_positions.items():
            request.num_in_flight = end_position - request.num_computed
            self._cache_manager.before_step(request, end_position)
        return InFlightBatch(chunks, end_positions, draft_trees, scheduled_at)

    def update(self, batch: InFlightBatch, bytes_read: int, experts: ExpertCounts) -> None:
        """Record that `batch` has run, and that its requests have taken their logits."""
        now = time.perf_counter()
        for request, end_position in batch.end_positions.items():
            request.num_in_flight = request.num_scheduled - end_position
            if batch.draft_trees:
                request.num_computed = self._settle_draft(request, batch.draft_trees[request])
            else:
                request.num_computed = end_position
            self._cache_manager.after_step(request)
            started_at = max(batch.scheduled_at, request.last_step_at)
            request.record_step(now - started_at, bytes_read, experts)
            request.last_step_at = now

    def fail_running(self, error: OutsizeError) -> None:
        """End every running request, after a forward step left their caches half written."""
        for request in self.running:
            request.fail(error)
            request.num_in_flight = 0
        self._retire_finished()

    def take_finished(self) -> list[Request]:
        """Return the requests that have ended since the last call, and free their caches."""
        self._retire_finished()
        finished = self._finished
        self._finished = []
        return finished

    def drop_aborted(self) -> None:
        """Finish the waiting requests that were aborted, wherever they stand in line."""
        still_waiting = deque[Request]()
        for request in self.waiting:
            if request.is_finished:
                self._finished.append(request)
            else:
                still_waiting.append(request)
        self.waiting = still_waiting

    def _retire_finished(self) -> None:
        still_running = []
        for request in self.running:
            if request.is_finished and not request.num_in_flight:
                self._cache_manager.finish(request)
                self._finished.append(request)
            else:
                still_running.append(request)
        self.running = still_running

    def _preempt_until_all_can_grow(self) -> None:
        """When pages run out, the youngest request gives up its own, and recomputes them later."""
        resting = [request for request in self.running if not request.num_in_flight]
        for request in resting:
            while request in self.running and not self._cache_manager.grow(request):
                youngest = next(other for other in reversed(resting) if other in self.running)
                self._cache_manager.release(youngest.seq_cache)
                youngest.num_computed = 0
                self.running.remove(youngest)
                self.waiting.appendleft(youngest)

    def _restart_if_rope_changes(self, request: Request) -> None:
        """Long RoPE rotates all keys differently once a sequence passes a certain length."""
        threshold = self._model.recompute_past or 0
        if 0 < request.length_when_run <= threshold < len(request.token_ids):
            self._cache_manager.restart(request)

    def _settle_draft(self, request: Request, tree: DraftTree) -> int:
        """Drop the rejected draft tokens from the cache, and return how many tokens it keeps."""
        assert self.speculator
        self.speculator.learn(request, tree)
        num_valid = tree.known_tokens + tree.kept
        if not tree.trunk:
            return num_valid
        all_accepted = tree.kept == len(tree.trunk)
        return self._cache_manager.after_drafts(request, num_valid, all_accepted)


def _has_tokens_to_run(request: Request) -> bool:
    stop = request.snapshot_at or len(request.token_ids)
    return not request.is_finished and request.num_scheduled < stop


def _end_positions(requests: Sequence[Request], chunks: Sequence[Chunk]) -> dict[Request, int]:
    owners = {request.seq_cache: request for request in requests}
    spans = (span for chunk in chunks for span in chunk.spans)
    return {owners[span.seq_cache]: span.positions.stop for span in spans}
