"""Rank 0's side of a model that is split over several ranks.

Rank 0 alone tokenizes, schedules and samples. It sends each step's chunks to the others.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from outsize.backend.device import host
from outsize.distributed.connect import connect
from outsize.distributed.health.activity import ActivityReporter
from outsize.distributed.peaks import RankPeak, sum_peaks
from outsize.distributed.worker_group import WorkerGroup
from outsize.inference.engine import Engine
from outsize.inference.kv_cache.hf_cache_store import HFCacheStore
from outsize.inference.model_runner import ModelRunner
from outsize.inference.parallel.remote_worker import RemoteWorker, report_progress_of
from outsize.inference.startup.rank_loader import (
    RankResources,
    load_shard,
    rank_resources,
    shard_shapes,
)
from outsize.inference.startup.setup import Setup
from outsize.inference.startup.workload import Workload
from outsize.model.chunk import Chunk
from outsize.planner.hardware import Link
from outsize.planner.inputs import MemoryUsage, ModelShapes, ShardSpec
from outsize.planner.plan import Plan, Tier


def set_up_workers(workers: WorkerGroup, setup: Setup, gpu_numbers: Sequence[int]) -> None:
    """Link the ranks' devices, and have each rank open the model as rank 0 has.

    `gpu_numbers` has the GPU for each local rank, or is empty to take them in order.
    """
    device = "cuda" if setup.environment.gpu else "cpu"
    if not workers.connection:
        workers.connection = connect(workers, device, gpu_numbers, setup.reporter)
    dtype_name = str(setup.traced_model.dtype).removeprefix("torch.")
    options = replace(setup.options, device=device, dtype=dtype_name)
    with (
        setup.reporter.phase("Reading the model's layout on each rank"),
        workers.phase("reading the model's layout"),
    ):
        workers.ask(RemoteWorker, setup.bundle.name, options)


class DistributedExecutor:
    """Asks ranks that have been set up what they have, and starts an engine on all of them."""

    def __init__(self, workers: WorkerGroup, setup: Setup) -> None:
        assert workers.connection, "the workers have been set up"
        self.num_ranks = workers.place.world_size
        self.link = Link(workers.connection.latency_seconds, workers.connection.byte_rate)
        self._workers = workers
        self._setup = setup

    def resources(self, workload: Workload) -> list[RankResources]:
        """Return what each rank has."""
        workers = self._workers
        with workers.phase("planning"):
            workers.tell(RemoteWorker.resources, workload, self._setup.options)
            own = rank_resources(self._setup, workers.place, workload)
            return [own, *workers.answers()]

    def shapes(self, shard_specs: Sequence[ShardSpec], workload: Workload) -> list[ModelShapes]:
        """Return the sizes of each rank's shard."""
        workers = self._workers
        with self._setup.reporter.phase("Planning"), workers.phase("planning"):
            workers.tell(RemoteWorker.shapes, shard_specs, workload, self._setup.options)
            own = shard_shapes(self._setup, shard_specs[0], workload)
            return [own, *workers.answers()]

    def start(self, plan: Plan) -> Engine:
        """Have every rank download and load its shard."""
        setup = self._setup
        self._download(plan)
        runner = self._load(plan)
        client = _RemoteWorkers(self._workers, runner, setup.environment.hardware.threads)
        return Engine(runner, plan, setup.options, setup.reporter, client)

    def _download(self, plan: Plan) -> None:
        self._setup.download()  # This comes first, so that this host's other ranks find the files.
        num_hosts = len({rank_plan.host for rank_plan in plan.layout.members})
        with ExitStack() as stack:
            if num_hosts > 1:
                label = "Finding the weights on the other hosts"
                stack.enter_context(self._setup.reporter.phase(label))
            stack.enter_context(self._workers.phase("downloading"))
            self._workers.ask(RemoteWorker.download)

    def _load(self, plan: Plan) -> ModelRunner:
        setup = self._setup
        workers = self._workers
        shard_spec, _, own_plan = plan.layout.members[0]
        with ExitStack() as on_failure:
            with (
                setup.reporter.progress("Loading", self._bytes_to_load(plan)) as advance,
                workers.phase("loading"),
                workers.showing(advance),
            ):
                workers.tell(RemoteWorker.load, plan)
                reporter = ActivityReporter(workers.activity, workers.raise_if_ended)
                runner = load_shard(setup, shard_spec, own_plan, reporter, workers.rank.links)
                on_failure.callback(runner.close)
                workers.answers()
            on_failure.pop_all()
        return runner

    def _bytes_to_load(self, plan: Plan) -> int:
        """Return the resident weights of all ranks. Random ones that stream are written too."""
        counts_disk = self._setup.options.random_weights
        return sum(
            item.num_bytes
            for rank_plan in plan.layout.members
            for item in rank_plan.plan.parts
            if item.name == "weights" and (counts_disk or item.tier is not Tier.DISK)
        )

    def measured_peak(self, engine: Engine) -> MemoryUsage:
        """Return the most memory that the ranks have held."""
        workers = self._workers
        engine.drain_pipeline()
        with workers.phase("generating"):
            gpu = self._setup.environment.gpu
            own = RankPeak.own(workers.place, gpu, engine.runner.disk_bytes())
            return sum_peaks([own, *workers.ask(RemoteWorker.peak)])


class _RemoteWorkers:
    """Implements `WorkerClient` on a group of ranks."""

    def __init__(self, workers: WorkerGroup, runner: ModelRunner, threads: int) -> None:
        self.bytes_read = 0
        self._workers = workers
        self._threads = threads
        self._hf_caches = runner.hf_caches
        if self._hf_caches:
            self._hf_caches.take_events()
        report_progress_of(runner, workers.rank)

    @property
    def have_ended(self) -> bool:
        return self._workers.has_ended

    @contextmanager
    def generating(self) -> Iterator[None]:
        with self._workers.phase("generating"), host.using_threads(self._threads):
            yield

    def begin_step(self, chunks: Sequence[Chunk]) -> None:
        cache_events = []
        if self._hf_caches:
            chunks = [HFCacheStore.with_cache_ids(chunk) for chunk in chunks]
            cache_events = self._hf_caches.take_events()
        self._workers.tell(RemoteWorker.run, chunks, cache_events)

    def end_step(self) -> None:
        self.bytes_read = sum(self._workers.answers())

    def unload(self) -> None:
        self._workers.rank.activity.work_done = None
        with self._workers.phase("unloading"):
            self._workers.ask(RemoteWorker.unload)
