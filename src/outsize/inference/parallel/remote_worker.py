"""A rank other than the first, in a generation job. Rank 0 calls its methods by message."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from outsize.backend.kernels.gpu import TritonKernels
from outsize.distributed.health.activity import ActivityReporter
from outsize.distributed.peaks import RankPeak
from outsize.distributed.rank import Rank
from outsize.inference.kv_cache.hf_cache_store import CacheEvent
from outsize.inference.model_runner import ModelRunner
from outsize.inference.startup.rank_loader import (
    RankResources,
    load_shard,
    rank_resources,
    shard_shapes,
)
from outsize.inference.startup.setup import prepare
from outsize.inference.startup.workload import Workload
from outsize.model.chunk import Chunk
from outsize.options import Options
from outsize.planner.inputs import ModelShapes, ShardSpec
from outsize.planner.plan import Plan


class RemoteWorker:
    """Opens the model without its tokenizer, and then follows rank 0.

    The lossy options may differ from one plan to the next. Loading follows the latest.
    """

    def __init__(self, rank: Rank, model: str | Path, options: Options) -> None:
        self._rank = rank
        self._reporter = ActivityReporter(rank.activity)
        self._setup = prepare(model, options, self._reporter, loads_text=False)

    def resources(self, workload: Workload, options: Options) -> RankResources:
        """Return what this rank has, for the planner."""
        self._setup = replace(self._setup, options=options)
        return rank_resources(self._setup, self._rank.place, workload)

    def shapes(
        self, shard_specs: Sequence[ShardSpec], workload: Workload, options: Options
    ) -> ModelShapes:
        """Return the sizes of this rank's shard. `shard_specs` is by rank."""
        self._setup = replace(self._setup, options=options)
        return shard_shapes(self._setup, shard_specs[self._rank.place.rank], workload)

    def download(self) -> None:
        """Make the weights local to this rank's host."""
        self._setup.download()

    def load(self, plan: Plan) -> None:
        """Load this rank's shard of the job's plan."""
        shard_spec, _, own_plan = plan.layout.members[self._rank.place.rank]
        self._runner = load_shard(
            self._setup, shard_spec, own_plan, self._reporter, self._rank.links
        )
        report_progress_of(self._runner, self._rank)

    def run(self, chunks: Sequence[Chunk], cache_events: Sequence[CacheEvent]) -> int:
        """Run this rank's part of one forward step, and return the bytes read so far."""
        if self._runner.hf_caches:
            chunks = self._runner.hf_caches.replay(cache_events, chunks)
        self._runner.executor.run(chunks, lambda *_: None)
        return self._runner.bytes_read()

    def peak(self) -> RankPeak:
        """Return the most memory that this rank has held."""
        gpu = self._setup.environment.gpu
        return RankPeak.own(self._rank.place, gpu, self._runner.disk_bytes())

    def unload(self) -> None:
        """Free this rank's shard."""
        self._rank.activity.work_done = None
        self._runner.close()


def report_progress_of(runner: ModelRunner, rank: Rank) -> None:
    """Have the watchdog count launches on a GPU, where a thread spins even while it only waits.

    Triton's count too, so a first step that compiles many kernels shows progress after each one.
    """
    context = runner.device_context

    def count_launches() -> int:
        kernels = context.kernels
        by_triton = kernels.launcher.num_launches if isinstance(kernels, TritonKernels) else 0
        return runner.weights.products + by_triton

    rank.activity.work_done = count_launches if context.gpu else None
