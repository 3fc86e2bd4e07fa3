"""Runs requests through a loaded model: schedule, execute, sample and report."""

import time
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import torch

from outsize.backend.kernels.base import Kernels
from outsize.backend.kernels.gpu import TritonKernels
from outsize.backend.kernels.portable_pointwise import best_tokens
from outsize.errors import OutsizeError
from outsize.inference.kv_cache.factory import make_cache_manager
from outsize.inference.kv_cache.prompt_cache import PromptCache
from outsize.inference.model_runner import ModelRunner
from outsize.inference.request import Request, RequestOutput
from outsize.inference.scheduler import InFlightBatch, Scheduler
from outsize.inference.speculative.draft_proposer import DraftProposer
from outsize.inference.speculative.draft_tree import DraftTree
from outsize.inference.speculative.speculator import Speculator
from outsize.inference.worker_client import WorkerClient
from outsize.model.chunk import Chunk
from outsize.options import Options
from outsize.planner.plan import Plan
from outsize.utils import host_limits
from outsize.utils.reporter import Advance, Reporter
from outsize.utils.units import MiB, format_size

_LOW_HEADROOM_BYTES = 64 * MiB
_SHED_BYTES = 256 * MiB
_HEADROOM_CHECK_SECONDS = 1.0


class Engine:
    """Owns `runner`, and leads the runners of any other ranks through `workers`.

    One thread at a time may use it, except that any thread may call `abort`.
    """

    def __init__(
        self,
        runner: ModelRunner,
        plan: Plan,
        options: Options,
        reporter: Reporter,
        workers: WorkerClient | None = None,
        prompt_cache: PromptCache | None = None,
    ) -> None:
        self.runner = runner
        self.in_flight = deque[InFlightBatch]()
        self.num_tokens_run = 0
        self._workers = workers
        self._options = options
        self._reporter = reporter
        self._headroom_checked_at = time.monotonic()
        self._has_aborts = False

        cache_manager = make_cache_manager(runner, plan, options, prompt_cache)
        verify_costs = plan.layout.guesses
        speculator = Speculator(verify_costs, runner, cache_manager) if verify_costs else None
        self.scheduler = Scheduler(plan, runner.inference_model, cache_manager, speculator)

    def use_draft_model(self, proposer: DraftProposer) -> None:
        """Take draft tokens from `proposer` too. The engine closes it."""
        assert self.scheduler.speculator, "only a plan that speculates has a use for a draft model"
        self.scheduler.speculator.draft_proposer = proposer

    @property
    def is_idle(self) -> bool:
        """Return whether every request that was added has had its last output."""
        return self.scheduler.is_idle

    def add(self, request: Request) -> None:
        """Queue a request. It must fit the plan's context."""
        request.seq_cache.kept_tokens = self._options.kept_tokens(request.prompt_tokens)
        self.scheduler.waiting.append(request)

    def abort(self, request: Request) -> None:
        """Stop a request. A later step gives its last output."""
        request.is_finished = True
        self._has_aborts = True

    def step(self) -> list[RequestOutput]:
        """Run one forward step, or all those of a lone prompt, and report on each request.

        If it raises, the running requests have failed, and the next step reports them.
        """
        self._shed_weights_if_ram_is_short()
        if self._has_aborts:
            self._has_aborts = False
            self.scheduler.drop_aborted()
        with self._watching_workers():
            self.scheduler.admit()
            try:
                self._run_forward_steps()
            except BaseException as error:
                cut_off = OutsizeError("The answer was cut off.")
                self.in_flight.clear()
                self.scheduler.fail_running(error if isinstance(error, OutsizeError) else cut_off)
                raise
        return self._report()

    def drain_pipeline(self) -> None:
        """Finish the steps in flight, so that the other ranks are free to be asked something."""
        if not self.in_flight:
            return
        with self._watching_workers():
            while self.in_flight:
                self._execute_oldest()

    def bytes_read(self) -> int:
        """Return what all ranks have streamed from files since loading."""
        by_workers = self._workers.bytes_read if self._workers else 0
        return self.runner.bytes_read() + by_workers

    def _watching_workers(self) -> AbstractContextManager[None]:
        return self._workers.generating() if self._workers else nullcontext()

    def _run_forward_steps(self) -> None:
        running = self.scheduler.running
        if len(running) == 1 and _shows_prefill_progress(running[0]):
            self._prefill_with_progress(running[0])
        else:
            self._schedule()
            self._execute_oldest()

    def _prefill_with_progress(self, request: Request) -> None:
        prompt_length = len(request.token_ids)
        num_left = prompt_length - request.num_computed
        with self._reporter.progress("Reading the prompt", num_left, "tokens") as advance:
            while request.num_computed < prompt_length and not request.is_finished:
                self._schedule()
                self._execute_oldest(advance)

    def _schedule(self) -> None:
        """Put a batch in flight for each stage of the pipeline. One rank is one stage."""
        while len(self.in_flight) < self.scheduler.layout.depth:
            batch = self.scheduler.schedule()
            if batch is None:
                return
            self.in_flight.append(batch)
            if self._workers:
                self._workers.begin_step(batch.chunks)

    def _execute_oldest(self, advance: Advance | None = None) -> None:
        """Run this rank's part of the oldest batch in flight, and sample from its logits."""
        if not self.in_flight:
            return
        batch = self.in_flight.popleft()
        bytes_read_before = self.bytes_read()
        experts_before = self.runner.experts.counts
        on_block = None
        if advance:
            num_blocks = max(1, len(self.runner.inference_model.blocks))
            on_block = partial(advance, batch.num_tokens / num_blocks)
        on_logits = partial(_hand_out_logits, batch, self.runner.device_context.kernels)
        self.runner.executor.run(batch.chunks, on_logits, on_block)
        if self._workers:
            self._workers.end_step()
        self.num_tokens_run += batch.num_tokens
        bytes_read = self.bytes_read() - bytes_read_before
        if bytes_read:
            self.runner.weights.weight_store.files.check_unchanged()
        experts = self.runner.experts.counts.since(experts_before)
        self.scheduler.update(batch, bytes_read, experts)

    def _report(self) -> list[RequestOutput]:
        finished = self.scheduler.take_finished()
        outputs = [_output_of(request, is_last=True) for request in finished]
        outputs += [_output_of(request, is_last=False) for request in self.scheduler.running]
        return outputs

    def _shed_weights_if_ram_is_short(self) -> None:
        """When other programs fill the machine, streaming more is better than being killed."""
        now = time.monotonic()
        if not self.runner.can_shed or now - self._headroom_checked_at <= _HEADROOM_CHECK_SECONDS:
            return
        self._headroom_checked_at = now
        _, available_bytes = host_limits.ram_total_and_available()
        if available_bytes >= _LOW_HEADROOM_BYTES:
            return
        freed_bytes = self.runner.shed(_SHED_BYTES)
        if freed_bytes:
            # The prefetch ring may no longer be large enough to hold a whole block.
            self.scheduler.layout = replace(self.scheduler.layout, chunks_per_pass=1)
            self._reporter.warn(
                f"RAM is running out, so {format_size(freed_bytes)} more of the weights now stream."
            )

    def close(self) -> None:
        """Unload the model on every rank."""
        try:
            if self._workers and not self._workers.have_ended:
                self.drain_pipeline()
                self._workers.unload()
        finally:
            speculator = self.scheduler.speculator
            proposer = speculator.draft_proposer if speculator else None
            # These hold caches and the runner's tensors, which closing should free.
            del speculator, self.scheduler, self._workers
            if proposer:
                proposer.close()
            self.runner.close()


def _shows_prefill_progress(request: Request) -> bool:
    return request.shows_progress and request.prompt_tokens - request.num_computed > 1


def _output_of(request: Request, *, is_last: bool) -> RequestOutput:
    return RequestOutput(request, request.take_new_tokens(), request.take_new_text(), is_last)


def _hand_out_logits(
    batch: InFlightBatch, kernels: Kernels, chunk: Chunk, logits: torch.Tensor
) -> None:
    """Give each request in `chunk` its rows of the [rows, vocabulary] `logits`."""
    owners = {request.seq_cache: request for request in batch.end_positions}
    spans = [span for span in chunk.spans if span.num_logits]
    best_ids = None
    if not logits.is_cpu and any(owners[span.seq_cache].is_greedy for span in spans):
        best_ids = _best_token_ids(logits, kernels)

    first_row = 0
    for span in spans:
        request = owners[span.seq_cache]
        rows = slice(first_row, first_row + span.num_logits)
        own_best_ids = best_ids[rows] if best_ids and request.is_greedy else None
        try:
            _sample_request(request, logits[rows], own_best_ids, batch.draft_trees.get(request))
        except OutsizeError as error:
            request.fail(error)
        first_row = rows.stop


def _best_token_ids(logits: torch.Tensor, kernels: Kernels) -> list[int]:
    """Return each row's likeliest token, or -1 if it is not finite, in one copy from a GPU."""
    find_best = kernels.pointwise.best_tokens if isinstance(kernels, TritonKernels) else best_tokens
    token_ids: list[int] = find_best(logits).tolist()
    return token_ids


def _sample_request(
    request: Request, logits: torch.Tensor, best_ids: list[int] | None, tree: DraftTree | None
) -> None:
    """Have one request take its logits.

    With draft tokens, it samples each token as it would without them, and goes on to the next
    row for as long as it sampled a token that was drafted.
    """
    rows = slice(0, 1 if tree else len(logits))
    while not request.is_finished:
        if best_ids and best_ids[rows.stop - 1] >= 0:
            request.append_token(best_ids[rows.stop - 1])
        else:
            request.process_logits(logits[rows])
        if tree is None or request.is_finished:
            return
        next_row = tree.follow(request.token_ids[-1])
        if next_row is None:
            return
        rows = slice(next_row, next_row + 1)
