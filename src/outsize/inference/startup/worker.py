"""One rank's part in generation: it says what its role would take, and then loads it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from outsize.backend.device import host
from outsize.backend.kernels.factory import gpu_kernels
from outsize.backend.probe import cpu_kernels
from outsize.checkpoint.quantizer.cache_budget import with_quantizing
from outsize.distributed.communicator import Communicator
from outsize.distributed.health.activity import ActivityReporter
from outsize.distributed.peaks import RankPeak
from outsize.distributed.rank import Rank
from outsize.distributed.rank_info import RankInfo, launcher_bytes
from outsize.inference.hf_cache_store import CacheEvent
from outsize.inference.model_runner import DeviceContext, ModelRunner
from outsize.inference.startup.basis import Basis
from outsize.inference.startup.workload import Workload, measure_overheads
from outsize.model.chunk import Chunk
from outsize.model.compatibility import ExecutionMode, ParallelSupport
from outsize.model.traced_model import TracedModel
from outsize.options import Options
from outsize.planner.inputs import MemoryUsage, ModelShapes, Overheads, ShardSpec
from outsize.planner.kv import EVICTION_STEP
from outsize.planner.parallel import RankSlot
from outsize.planner.plan import Plan
from outsize.planner.speculation import MAX_TOKENS, MAX_UNDRAFTED_TOKENS
from outsize.utils.reporter import Reporter
from outsize.utils.units import MiB

_SMALLEST_CHUNK = 64
_GLOO_BYTES = 6 * MiB  # its threads, and the mail
_NCCL_RAM_BYTES, _NCCL_VRAM_BYTES = 512 * MiB, 512 * MiB  # estimates


class RankResources(NamedTuple):
    """A rank's seat, and what there is at it."""

    seat: RankSlot
    budget: MemoryUsage
    free: MemoryUsage


class Worker:
    def __init__(self, basis: Basis) -> None:
        self._basis = basis
        self._slices: dict[tuple[ShardSpec, str], TracedModel] = {}

    def traced_model(self, shard_spec: ShardSpec) -> TracedModel:
        whole = self._basis.traced_model
        if not shard_spec.is_slice:
            return (
                whole.for_shard(shard_spec, ParallelSupport.of(whole.config.model_type).embeddings)
                if shard_spec.blocks
                else whole
            )
        if (key := (shard_spec, self._basis.options.quantize)) not in self._slices:
            traced = next(
                (each for each in self._slices.values() if each.shard_spec == shard_spec), None
            )
            self._slices = {key: whole.for_shard(shard_spec, traced=traced)}
        return self._slices[key]

    def shapes(self, shard_spec: ShardSpec, workload: Workload) -> ModelShapes:
        sizes, options = self._chunk_sizes(workload), self._basis.options
        return self.traced_model(shard_spec).shapes(
            workload.context_tokens,
            sizes,
            options,
            batched=workload.rows > 1,
            scores=workload.scores,
        )

    def _chunk_sizes(self, workload: Workload) -> range:
        basis = self._basis
        mode, most, evicts = (
            basis.traced_model.mode,
            2048 if basis.card else 1024,
            basis.options.evicts,
        )
        if mode is ExecutionMode.UNCHUNKED:
            return range(workload.longest_prompt, workload.longest_prompt + 1)
        if workload.rows == 1:
            guesses = {"none": 1, "auto": MAX_UNDRAFTED_TOKENS}.get(
                str(basis.options.draft), MAX_TOKENS
            )
            longest = max(workload.longest_prompt, min(guesses, workload.context_tokens))
            most = min(longest, EVICTION_STEP if evicts else most)
        elif mode is not ExecutionMode.PACKED:
            most = min(workload.context_tokens, most)
        return range(min(most, EVICTION_STEP if evicts else _SMALLEST_CHUNK), most + 1)

    def overheads(self, workload: Workload) -> Overheads:
        basis = self._basis
        overheads = measure_overheads(
            workload,
            basis.traced_model,
            basis.options,
            basis.hardware,
            basis.card,
            basis.startup_peak,
        )
        if draft := workload.draft:
            overheads = replace(
                overheads, draft_ram_bytes=draft.ram, draft_vram_bytes=sum(draft.vram)
            )
        return with_quantizing(overheads) if basis.cache_bytes else overheads

    def standing(self, place: RankInfo, workload: Workload) -> RankResources:
        """As one of several ranks. The first on a host answers for the libraries that all map, and for the launcher."""
        basis = self._basis
        overheads = self.overheads(
            replace(workload, held_bytes=0, is_open=False, draft=None) if place.rank else workload
        )
        shift = host.private_bytes() - host.resident_bytes() if place.local_rank else 0
        shift += launcher_bytes() if place.launcher_is_apart and not place.local_rank else 0
        overheads = replace(
            overheads,
            runtime_bytes=overheads.runtime_bytes
            + shift
            + (_NCCL_RAM_BYTES if basis.card else _GLOO_BYTES),
            startup_peak_bytes=overheads.startup_peak_bytes + shift,
            gpu_context_bytes=overheads.gpu_context_bytes + (_NCCL_VRAM_BYTES if basis.card else 0),
        )
        return RankResources(
            RankSlot(place.node, basis.hardware, overheads), basis.budget(), basis.free()
        )

    def download(self) -> None:
        if self._basis.download():
            self._slices.clear()

    def load(
        self,
        shard_spec: ShardSpec,
        plan: Plan,
        reporter: Reporter,
        links: Communicator | None = None,
    ) -> ModelRunner:
        basis = self._basis
        gpu, threads = basis.gpu, basis.hardware.threads
        beside_gpu = (
            cpu_kernels(threads)
            if gpu and (plan.layout.kv.attends_on_cpu or plan.layout.cpu_tokens)
            else None
        )
        device_context = DeviceContext(
            gpu_kernels(gpu) if gpu else cpu_kernels(threads), beside_gpu, gpu, basis.scratch, links
        )
        return ModelRunner(
            self.traced_model(shard_spec), plan, basis.options, device_context, reporter
        )


def watch_work(rank: Rank, runner: ModelRunner | None, on_gpu: bool) -> None:
    """A thread spins while it waits for a GPU, so its time says nothing of whether passes get anywhere."""
    rank.activity.work_done = (lambda: runner.weights.products) if runner and on_gpu else None


class RemoteWorker:
    """The orders that a rank other than the first takes. A sequence among the arguments is by rank."""

    def __init__(self, rank: Rank, model: str | Path, options: Options) -> None:
        self._rank, self._reporter = rank, ActivityReporter(rank.activity)
        self._basis = Basis(model, options, self._reporter, reads_text=False)
        self._worker = Worker(self._basis)

    def standing(self, workload: Workload, options: Options) -> RankResources:
        self._basis.options = options
        return self._worker.standing(self._rank.place, workload)

    def shapes(
        self, shard_specs: Sequence[ShardSpec], workload: Workload, options: Options
    ) -> ModelShapes:
        """The lossy options may differ from plan to plan. Loading follows the last."""
        self._basis.options = options
        return self._worker.shapes(shard_specs[self._rank.place.rank], workload)

    def download(self) -> None:
        self._worker.download()

    def load(self, plan: Plan) -> None:
        shard_spec, _, own = plan.layout.members[self._rank.place.rank]
        self._runner = self._worker.load(shard_spec, own, self._reporter, self._rank.links)
        watch_work(self._rank, self._runner, bool(self._basis.gpu))

    def run(self, chunks: Sequence[Chunk], changes: Sequence[CacheEvent]) -> int:
        """One pass. Returns the bytes read so far."""
        if caches := self._runner.hf_caches:
            chunks = caches.follow(changes, chunks)
        self._runner.scheduler.run(chunks, lambda *_: None)
        return self._runner.bytes_read()

    def peak(self) -> RankPeak:
        return RankPeak.own(self._rank.place, self._basis.gpu, self._runner.disk_bytes())

    def unload(self) -> None:
        watch_work(self._rank, None, False)
        self._runner.close()
