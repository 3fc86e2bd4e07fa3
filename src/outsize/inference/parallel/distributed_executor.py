"""Rank 0's side of a model that is split over several ranks: it starts them, has them load, and leads their passes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

from outsize.backend.device import host
from outsize.distributed.connect import connect
from outsize.distributed.health.activity import ActivityReporter
from outsize.distributed.peaks import RankPeak, sum_peaks
from outsize.distributed.worker_group import WorkerGroup
from outsize.inference.engine import Engine
from outsize.inference.hf_cache_store import HFCacheStore
from outsize.inference.model_runner import ModelRunner
from outsize.inference.startup.basis import Basis
from outsize.inference.startup.worker import RankResources, RemoteWorker, Worker, watch_work
from outsize.inference.startup.workload import Workload
from outsize.model.chunk import Chunk
from outsize.planner.hardware import Hardware, Link
from outsize.planner.inputs import MemoryUsage, ModelShapes, ShardSpec
from outsize.planner.plan import Plan, Tier


class DistributedExecutor:
    """`gpus` has the card for each local rank, or nothing to take them in order."""

    def __init__(
        self, workers: WorkerGroup, basis: Basis, worker: Worker, gpus: Sequence[int]
    ) -> None:
        self._workers, self._basis, self._worker, reporter = workers, basis, worker, basis.reporter
        device, dtype = (
            "cuda" if basis.gpu else "cpu",
            str(basis.traced_model.dtype).removeprefix("torch."),
        )
        workers.connection = workers.connection or connect(workers, device, gpus, reporter)
        self.count = workers.place.world_size
        self.link = Link(workers.connection.latency_seconds, workers.connection.byte_rate)
        with (
            reporter.phase("Reading the model's layout on each rank"),
            workers.phase("reading the model's layout"),
        ):
            workers.ask(
                RemoteWorker, basis.model, replace(basis.options, device=device, dtype=dtype)
            )

    def standings(self, workload: Workload) -> list[RankResources]:
        with self._workers.phase("planning"):
            self._workers.tell(RemoteWorker.standing, workload, self._basis.options)
            return [self._worker.standing(self._workers.place, workload), *self._workers.answers()]

    def shapes(self, shard_specs: Sequence[ShardSpec], workload: Workload) -> list[ModelShapes]:
        with self._basis.reporter.phase("Planning"), self._workers.phase("planning"):
            self._workers.tell(RemoteWorker.shapes, shard_specs, workload, self._basis.options)
            return [self._worker.shapes(shard_specs[0], workload), *self._workers.answers()]

    def start(self, plan: Plan) -> Engine:
        workers, basis, members = self._workers, self._basis, plan.layout.members
        self._worker.download()  # first, so that the other ranks of this host find the files there
        is_spread = len({member.host for member in members}) > 1
        label = (
            basis.reporter.phase("Finding the weights on the other hosts")
            if is_spread
            else nullcontext()
        )
        with label, workers.phase("downloading"):
            workers.ask(RemoteWorker.download)
        tiers = set(Tier) if basis.options.random_weights else {Tier.RAM, Tier.VRAM}
        parts = [part for member in members for part in member.plan.parts if part.name == "weights"]
        total_bytes = sum(part.num_bytes for part in parts if part.tier in tiers)
        with ExitStack() as undo:
            with (
                basis.reporter.progress("Loading", total_bytes) as bar,
                workers.phase("loading"),
                workers.showing(bar),
            ):
                workers.tell(RemoteWorker.load, plan)
                reporter = ActivityReporter(workers.activity, workers.raise_if_ended)
                runner = self._worker.load(
                    members[0].shard_spec, members[0].plan, reporter, workers.rank.links
                )
                undo.callback(runner.close)
                workers.answers()
            undo.pop_all()
        return Engine(
            runner, plan, basis.options, basis.reporter, _Followers(workers, runner, basis.hardware)
        )

    def measured_peak(self, engine: Engine) -> MemoryUsage:
        engine.settle()
        with self._workers.phase("generating"):
            own = RankPeak.own(self._workers.place, self._basis.gpu, engine.runner.disk_bytes())
            return sum_peaks([own, *self._workers.ask(RemoteWorker.peak)])


class _Followers:
    """Implements `Followers`."""

    def __init__(self, workers: WorkerGroup, runner: ModelRunner, hardware: Hardware) -> None:
        self._threads = hardware.threads
        self._workers, self._caches, self.bytes_read = workers, runner.hf_caches, 0
        watch_work(workers.rank, runner, bool(hardware.gpu))
        if self._caches:
            self._caches.changes = []

    @property
    def have_ended(self) -> bool:
        return self._workers.has_ended

    @contextmanager
    def generating(self) -> Iterator[None]:
        with self._workers.phase("generating"), host.using_threads(self._threads):
            yield

    def begin_pass(self, chunks: Sequence[Chunk]) -> None:
        changes = None
        if self._caches:
            chunks, changes, self._caches.changes = (
                list(map(HFCacheStore.labelled, chunks)),
                self._caches.changes,
                [],
            )
        self._workers.tell(RemoteWorker.run, chunks, changes)

    def end_pass(self) -> None:
        self.bytes_read = sum(self._workers.answers())

    def unload(self) -> None:
        watch_work(self._workers.rank, None, False)
        with self._workers.phase("unloading"):
            self._workers.ask(RemoteWorker.unload)
