"""A loaded model: it holds the plan's memory, and turns tokens into logits."""

import gc
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from outsize.checkpoint.files import Files
from outsize.checkpoint.random import RandomFiles
from outsize.device import host
from outsize.device.base import Accelerator
from outsize.hardware import limits
from outsize.kernels.base import Kernels
from outsize.memory.pages import PagePool
from outsize.memory.tiers import Tiers
from outsize.memory.weights import Weights
from outsize.model.blueprint import Blueprint
from outsize.model.chunk import Chunk, Span
from outsize.model.loaded import load_network
from outsize.model.routes import Route
from outsize.planner.plan import Plan, Tier
from outsize.reporter import Reporter
from outsize.schedule.passes import Scheduler
from outsize.units import MiB, format_size

_LOW_HEADROOM_BYTES = 64 * MiB
_SHED_BYTES = 256 * MiB


class Engine:
    """Keeps the history of one sequence, and reuses as much of it as the next call's tokens share.

    With `scratch`, the weights are random. One thread at a time may use it.
    """

    def __init__(
        self, blueprint: Blueprint, plan: Plan, kernels: Kernels, gpu: Accelerator | None, scratch: Path | None,
        reporter: Reporter,
    ) -> None:  # fmt: skip
        self._layout, self._reporter = plan.layout, reporter
        self._num_blocks = len(blueprint.usage.blocks)
        self._can_shed, self._checked_at = gpu is None and scratch is None, time.monotonic()
        homes = dict(zip(blueprint.shares, plan.layout.homes, strict=True))
        with ExitStack() as stack:
            if gpu:
                stack.callback(gpu.release)
                gpu.limit(plan.budget.vram[0])
            stack.callback(gc.collect)  # modules and their seams point at each other
            if scratch:
                files: Files = stack.enter_context(random := RandomFiles(blueprint.dtype))
                random.write([slab for slab, home in homes.items() if home is Tier.DISK], scratch, reporter)
            else:
                paths = {extent.file for tensor in blueprint.stored.values() for extent in tensor.extents}
                files = stack.enter_context(Files(paths))
            tiers = Tiers(files, homes, blueprint.cycle, plan.layout, gpu)
            stack.callback(tiers.close)
            self._weights, self._pages = Weights(tiers, kernels), None
            if blueprint.route is Route.PACKED:
                self._pages = PagePool(
                    blueprint.usage.kv, plan.context_tokens, gpu.allocate if gpu else host.allocate_host
                )
            device = gpu.torch_device if gpu else torch.device("cpu")
            self._network = load_network(blueprint, files, self._weights, self._pages, kernels, device)
            with reporter.progress(
                "Loading", sum(s.num_bytes for s, home in homes.items() if home is not Tier.DISK)
            ) as advance:
                tiers.load(advance)
            self._resources = stack.pop_all()
        self._scheduler = Scheduler(self._network, self._weights, blueprint.block_slabs)
        self._history = self._network.new_history()
        self._known: list[int] = []

    @property
    def passes(self) -> int:
        return self._scheduler.passes

    @property
    def bytes_read(self) -> int:
        """Streamed from files since loading."""
        return self._weights.tiers.disk.bytes_read

    def logits(self, token_ids: list[int], num_logits: int = 1) -> torch.Tensor:
        """float32 [num_logits, vocabulary], after each of the last tokens."""
        self._make_room_for_others()
        start = self._reusable(token_ids, num_logits)
        self._known = []  # until the passes have ended well
        if start == 0:
            self._history.cache = self._network.new_history().cache
        if self._pages:
            self._pages.resize(self._history.pages, len(token_ids))
        chunks = self._chunks(token_ids, start, num_logits)
        logits = self._scheduler.run(chunks) if len(token_ids) - start == 1 else self._prefill(chunks)
        self._known = list(token_ids)
        return torch.cat(logits).to("cpu", torch.float32)

    def _reusable(self, token_ids: list[int], num_logits: int) -> int:
        known, network = self._known, self._network
        most = min(len(known), len(token_ids) - num_logits)
        shared = most if token_ids[:most] == known[:most] else next(i for i in range(most) if token_ids[i] != known[i])
        if shared == len(known) == len(token_ids) - 1:
            return 0 if shared == network.recompute_past else shared
        if network.depends_on_length or network.route is Route.UNCHUNKED:
            return 0
        return shared if self._pages or shared == len(known) else 0  # a model's own cache cannot be cut short

    def _chunks(self, token_ids: list[int], start: int, num_logits: int) -> list[Chunk]:
        total, chunks = len(token_ids), []
        size = total if self._network.route is Route.UNCHUNKED else self._layout.chunk_tokens
        for first in range(start, total, size):
            part = token_ids[first : first + size]
            wanted = min(len(part), max(0, first + len(part) - (total - num_logits)))
            chunks.append(Chunk((Span(self._history, part, first, total, wanted),)))
        return chunks

    def _prefill(self, chunks: Sequence[Chunk]) -> list[torch.Tensor]:
        logits, count = [], self._layout.chunks_per_pass
        with self._reporter.progress("Reading the prompt", sum(c.num_tokens for c in chunks), "tokens") as advance:
            for first in range(0, len(chunks), count):
                together = chunks[first : first + count]
                step = sum(chunk.num_tokens for chunk in together) / max(1, self._num_blocks)
                logits += self._scheduler.run(together, partial(advance, step))
        return logits

    def _make_room_for_others(self) -> None:
        """When the machine runs short, streaming more is better than being killed."""
        if self._can_shed and time.monotonic() - self._checked_at > 1:
            self._checked_at = time.monotonic()
            if limits.ram_total_and_available()[1] < _LOW_HEADROOM_BYTES and (freed := self._weights.shed(_SHED_BYTES)):
                self._layout = replace(self._layout, chunks_per_pass=1)  # the ring may be too small to hold a block
                self._reporter.warn(f"RAM is running out, so {format_size(freed)} more of the weights now stream.")

    def close(self) -> None:
        del self._weights, self._pages, self._network, self._scheduler, self._history
        self._resources.close()
