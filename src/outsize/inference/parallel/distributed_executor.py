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

    def __init__(self, team: WorkerGroup, basis: Basis, worker: Worker, gpus: Sequence[int]) -> None:
        self._team, self._basis, self._worker, reporter = team, basis, worker, basis.reporter
        device, dtype = "cuda" if basis.gpu else "cpu", str(basis.blueprint.dtype).removeprefix("torch.")
        team.connection = team.connection or connect(team, device, gpus, reporter)
        self.count = team.place.world_size
        self.link = Link(team.connection.latency_seconds, team.connection.byte_rate)
        with reporter.phase("Reading the model's layout on each rank"), team.phase("reading the model's layout"):
            team.ask(RemoteWorker, basis.model, replace(basis.options, device=device, dtype=dtype))

    def standings(self, workload: Workload) -> list[RankResources]:
        with self._team.phase("planning"):
            self._team.tell(RemoteWorker.standing, workload, self._basis.options)
            return [self._worker.standing(self._team.place, workload), *self._team.answers()]

    def shapes(self, roles: Sequence[ShardSpec], workload: Workload) -> list[ModelShapes]:
        with self._basis.reporter.phase("Planning"), self._team.phase("planning"):
            self._team.tell(RemoteWorker.shapes, roles, workload, self._basis.options)
            return [self._worker.shapes(roles[0], workload), *self._team.answers()]

    def start(self, plan: Plan) -> Engine:
        team, basis, members = self._team, self._basis, plan.layout.members
        self._worker.download()  # first, so that the other ranks of this host find the files there
        is_spread = len({member.host for member in members}) > 1
        label = basis.reporter.phase("Finding the weights on the other hosts") if is_spread else nullcontext()
        with label, team.phase("downloading"):
            team.ask(RemoteWorker.download)
        tiers = set(Tier) if basis.options.random_weights else {Tier.RAM, Tier.VRAM}
        parts = [part for member in members for part in member.plan.parts if part.name == "weights"]
        total_bytes = sum(part.num_bytes for part in parts if part.tier in tiers)
        with ExitStack() as undo:
            with basis.reporter.progress("Loading", total_bytes) as bar, team.phase("loading"), team.showing(bar):
                team.tell(RemoteWorker.load, plan)
                reporter = ActivityReporter(team.activity, team.raise_if_ended)
                runner = self._worker.load(members[0].role, members[0].plan, reporter, team.rank.links)
                undo.callback(runner.close)
                team.answers()
            undo.pop_all()
        return Engine(runner, plan, basis.options, basis.reporter, _Followers(team, runner, basis.hardware))

    def measured_peak(self, engine: Engine) -> MemoryUsage:
        engine.settle()
        with self._team.phase("generating"):
            own = RankPeak.own(self._team.place, self._basis.gpu, engine.runner.disk_bytes())
            return sum_peaks([own, *self._team.ask(RemoteWorker.peak)])


class _Followers:
    """Implements `Followers`."""

    def __init__(self, team: WorkerGroup, runner: ModelRunner, hardware: Hardware) -> None:
        self._threads = hardware.threads
        self._team, self._caches, self.bytes_read = team, runner.own_caches, 0
        watch_work(team.rank, runner, bool(hardware.gpu))
        if self._caches:
            self._caches.changes = []

    @property
    def have_ended(self) -> bool:
        return self._team.has_ended

    @contextmanager
    def generating(self) -> Iterator[None]:
        with self._team.phase("generating"), host.using_threads(self._threads):
            yield

    def begin_pass(self, chunks: Sequence[Chunk]) -> None:
        changes = None
        if self._caches:
            chunks, changes, self._caches.changes = list(map(HFCacheStore.labelled, chunks)), self._caches.changes, []
        self._team.tell(RemoteWorker.run, chunks, changes)

    def end_pass(self) -> None:
        self.bytes_read = sum(self._team.answers())

    def unload(self) -> None:
        watch_work(self._team.rank, None, False)
        with self._team.phase("unloading"):
            self._team.ask(RemoteWorker.unload)
