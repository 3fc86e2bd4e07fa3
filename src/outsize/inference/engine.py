"""A loaded model, which runs requests."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

from outsize.inference.kv_cache_manager import HFCacheManager, KVCacheManager, PagedCacheManager
from outsize.inference.model_runner import DeviceContext, ModelRunner
from outsize.inference.request import Request
from outsize.inference.scheduler import Scheduler
from outsize.inference.speculative.draft_proposer import DraftProposer
from outsize.inference.worker_client import WorkerClient
from outsize.memory.kv_cache.page_pool import PagePool
from outsize.model.compatibility import ExecutionMode
from outsize.options import Options
from outsize.planner.plan import Plan
from outsize.utils import host_limits
from outsize.utils.reporter import Reporter
from outsize.utils.units import MiB, format_size

_LOW_HEADROOM_BYTES = 64 * MiB
_SHED_BYTES = 256 * MiB


class Engine:
    """It takes over `runner`, and leads those of any other ranks. One thread at a time may use it."""

    def __init__(
        self,
        runner: ModelRunner,
        plan: Plan,
        options: Options,
        reporter: Reporter,
        followers: WorkerClient | None = None,
    ) -> None:
        self.runner, self._followers = runner, followers
        self._options, self._reporter, self._checked_at = options, reporter, time.monotonic()
        inference_model, kv = runner.inference_model, plan.layout.kv
        may_reuse = not (
            inference_model.depends_on_length
            or options.evicts
            or inference_model.mode is ExecutionMode.UNCHUNKED
        )
        # A pool that drops pages has none to spare, and eviction would choose otherwise if a sequence started again.
        chats = plan.batch * (
            plan.layout.is_served and not any(pool.drops for pool in kv.pools.values())
        )
        if runner.hf_caches:
            cache_manager: KVCacheManager = HFCacheManager(
                runner.hf_caches, may_reuse, chats, kv.snapshots
            )
        else:
            grow = plan.layout.is_served and not (
                options.evicts or inference_model.depends_on_length
            )
            cache_manager = PagedCacheManager(PagePool(kv.pools), may_reuse, chats, grow)
        self.batcher = Scheduler(plan, runner, followers, cache_manager, reporter)

    def add_draft(self, start: Callable[[DeviceContext], DraftProposer]) -> None:
        if speculator := self.batcher.speculator:
            speculator.draft_proposer = start(self.runner.device_context)

    def submit(self, request: Request) -> None:
        request.seq_cache.kept_tokens = self._options.kept_tokens(request.prompt_tokens)
        self.batcher.waiting.append(request)

    def step(self) -> list[Request]:
        """`Scheduler.step`."""
        self._make_room_for_others()
        with self._followers.generating() if self._followers else nullcontext():
            return self.batcher.step()

    def settle(self) -> None:
        """Ends the passes that are under way, so that the other ranks are free to be asked something."""
        if self._followers and self.batcher.flights:
            with self._followers.generating():
                self.batcher.settle()

    def _make_room_for_others(self) -> None:
        """When the machine runs short, streaming more is better than being killed."""
        if self.runner.can_shed and time.monotonic() - self._checked_at > 1:
            self._checked_at, is_low = (
                time.monotonic(),
                host_limits.ram_total_and_available()[1] < _LOW_HEADROOM_BYTES,
            )
            if is_low and (freed := self.runner.weights.shed(_SHED_BYTES)):
                # The ring may now be too small to hold a block.
                self.batcher.layout = replace(self.batcher.layout, chunks_per_pass=1)
                self._reporter.warn(
                    f"RAM is running out, so {format_size(freed)} more of the weights now stream."
                )

    def close(self) -> None:
        try:
            if self._followers and not self._followers.have_ended:
                self.settle()
                self._followers.unload()
        finally:
            draft_proposer = self.batcher.speculator and self.batcher.speculator.draft_proposer
            del self.batcher, self._followers
            if draft_proposer:
                draft_proposer.runner.close()
            self.runner.close()
