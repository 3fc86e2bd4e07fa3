"""Chooses how many ranks share a model, and whether they split it by layer or within each."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Protocol

from outsize.distributed.rank_info import RankInfo
from outsize.errors import InputError, first_line
from outsize.inference.startup.basis import Basis
from outsize.inference.startup.worker import RankResources, Worker
from outsize.inference.startup.workload import Workload
from outsize.model.compatibility import ExecutionMode, ParallelSupport
from outsize.planner.catalog.machines import NETWORK
from outsize.planner.gpu_info import GpuInfo
from outsize.planner.hardware import Link
from outsize.planner.inputs import InferenceJob, MemoryUsage, ModelShapes, ShardSpec
from outsize.planner.parallel import ParallelSplit, stage_shards
from outsize.planner.plan import Plan, Tier
from outsize.planner.planner import first_fast_enough

_ROOMY_SHARE = 0.85  # of VRAM, that weights can have
_WORTH_MORE_RANKS = 1.1
_LOOPBACK = Link(3e-4, 1e9)
_GPU_LATENCY_SECONDS = 5e-5


class RankSource(Protocol):
    """Both lists are by rank."""

    link: Link

    def standings(self, workload: Workload) -> list[RankResources]: ...
    def shapes(self, shard_specs: Sequence[ShardSpec], workload: Workload) -> list[ModelShapes]: ...


class SimulatedRanks:
    """Ranks like this process, which have not been started. `cards` are the other GPUs, in the order of their use."""

    def __init__(self, basis: Basis, worker: Worker, count: int, cards: Sequence[GpuInfo]) -> None:
        self._basis, self._worker, self._count, self._cards = basis, worker, count, cards
        gpu, self._host_ranks = basis.hardware.gpu, basis.host_ranks(count)
        usual = Link(_GPU_LATENCY_SECONDS, gpu.feed_rate / 2) if gpu else _LOOPBACK
        self.link = NETWORK if count > self._host_ranks else basis.hardware.link or usual

    def standings(self, workload: Workload) -> list[RankResources]:
        first, other = (
            self._worker.standing(RankInfo(rank, local_rank=rank), workload) for rank in (0, 1)
        )
        overheads, less = other.seat.overheads, self._basis.unshared_bytes
        overheads = replace(
            overheads, runtime_bytes=overheads.runtime_bytes - less, startup_peak_bytes=0
        )
        other = other._replace(seat=replace(other.seat, overheads=overheads))
        if not self._basis.card:
            return [first, *[other] * (self._count - 1)]
        places = [
            (*divmod(rank, self._host_ranks), card)
            for rank, card in enumerate(self._cards[: self._count - 1], 1)
        ]
        return [
            first,
            *(self._on_card(other if local else first, host, card) for host, local, card in places),
        ]

    def _on_card(self, standing: RankResources, host: int, card: GpuInfo) -> RankResources:
        seat, budget, free = standing
        assert seat.hardware.gpu
        gpu = replace(
            seat.hardware.gpu,
            name=card.name,
            total_bytes=card.total_bytes,
            free_bytes=card.free_bytes,
        )
        return RankResources(
            replace(seat, host=host, hardware=replace(seat.hardware, gpu=gpu)),
            replace(budget, vram=(self._basis.vram_budget(card.free_bytes, card.total_bytes),)),
            replace(free, vram=(card.free_bytes,)),
        )

    def shapes(self, shard_specs: Sequence[ShardSpec], workload: Workload) -> list[ModelShapes]:
        if shard_specs[0].is_slice:  # no slice is larger than the first
            return [self._worker.shapes(shard_specs[0], workload)] * len(shard_specs)
        return [self._worker.shapes(shard_spec, workload) for shard_spec in shard_specs]


class ParallelPlanner:
    def __init__(self, basis: Basis, worker: Worker) -> None:
        self._basis, self._worker = basis, worker
        self._splits = ParallelSupport.of(basis.config.model_type)

    def obstacles(self, count: int) -> dict[str, str]:
        """For each way that the options allow, why it cannot be used on so many ranks, or nothing."""
        checks = {"pipeline": self._against_pipeline, "tensor": self._against_tensor}
        return {
            way: check(count)
            for way, check in checks.items()
            if self._basis.options.parallel in ("auto", way)
        }

    def require(self, count: int) -> None:
        if all((obstacles := self.obstacles(count)).values()):
            reasons = ", and ".join(
                f"--parallel {way} cannot be used since {why}" for way, why in obstacles.items()
            )
            advice = "fewer --ranks" if len(obstacles) > 1 else "--parallel auto"
            raise InputError(
                f"{self._basis.source.name} does not split over {count} ranks: {reasons}. Use {advice}."
            )

    def _against_pipeline(self, count: int) -> str:
        if not self._splits.pipeline:
            return f"{self._basis.config.model_type} models are not known to give the same results that way"
        most = self._basis.traced_model.usage.last_cut + 1
        return f"its blocks make at most {most} stage{'s' * (most > 1)}" if count > most else ""

    def _against_tensor(self, count: int) -> str:
        if not self._splits.tensor or self._basis.traced_model.mode not in (
            ExecutionMode.PACKED,
            ExecutionMode.GENERAL,
        ):
            return f"there is no tested plan to slice {self._basis.config.model_type} models"
        try:
            self._worker.traced_model(ShardSpec(0, count))
        except (
            Exception
        ) as error:  # the model's own code can fail anywhere on a slice that it does not expect
            return first_line(error).rstrip(".")
        return ""

    def plan(self, ranks: RankSource, count: int, workload: Workload, job: InferenceJob) -> Plan:
        """The faster way, of those that fit. At least one must have no obstacle."""
        ways = [way for way, obstacle in self.obstacles(count).items() if not obstacle]
        whole = self._worker.shapes(ShardSpec(), workload)
        slices = [ShardSpec(rank, count) for rank in range(count)]
        sliced = ranks.shapes(slices, workload) if "tensor" in ways else []
        standings = ranks.standings(
            workload
        )  # after tracing, which leaves a process a little larger
        seats = [
            replace(s.seat, hardware=replace(s.seat.hardware, link=ranks.link)) for s in standings
        ]

        def plan_within(way: str, budget: MemoryUsage) -> Plan:
            if way == "tensor":
                return ParallelSplit(whole, slices, sliced, seats, budget).plan(job)
            stages = stage_shards(
                whole, job, seats, budget, self._basis.traced_model.usage.last_cut
            )
            return ParallelSplit(whole, stages, ranks.shapes(stages, workload), seats, budget).plan(
                job
            )

        budget, free = _for_all(standings)
        plans = [
            self._basis.plan_within_what_is_free(partial(plan_within, way), budget, free)
            for way in ways
        ]
        return first_fast_enough(plans, 1)

    def choose_count(
        self, alone: Plan, cards: Sequence[GpuInfo], workload: Workload, job: InferenceJob
    ) -> Plan:
        """The plan with the fewest GPUs that is about as fast as any."""
        plans, most = [alone], len(cards) + 1
        room = list(accumulate((card.free_bytes for card in cards), initial=sum(alone.budget.vram)))
        host_bytes = room[self._basis.host_ranks(most) - 1]
        for count in sorted({2, 4, 8, most}):
            if count < most and room[count - 1] < alone.weights_bytes < _ROOMY_SHARE * host_bytes:
                continue  # these would stream what more can hold
            is_resident = plans[-1].fits and all(
                p.tier is Tier.VRAM for p in plans[-1].parts if p.name == "weights"
            )
            if job.rows == 1 and is_resident and count > self._basis.host_ranks(count):
                break  # a network would only slow one answer down
            if count <= most and not all(self.obstacles(count).values()):
                plans.append(
                    self.plan(
                        SimulatedRanks(self._basis, self._worker, count, cards),
                        count,
                        workload,
                        job,
                    )
                )
        return first_fast_enough(plans, _WORTH_MORE_RANKS)


def _for_all(standings: Sequence[RankResources]) -> tuple[MemoryUsage, MemoryUsage]:
    """The budget and what is free: of the poorest host, as its first rank saw it, and of each GPU."""
    firsts = {standing.seat.host: standing for standing in reversed(standings)}.values()

    def joined(of_hosts: Sequence[MemoryUsage], of_ranks: Sequence[MemoryUsage]) -> MemoryUsage:
        vram = tuple(size for each in of_ranks for size in each.vram)
        return MemoryUsage(
            min(each.ram for each in of_hosts), vram, min(each.disk for each in of_hosts)
        )

    return (
        joined([s.budget for s in firsts], [s.budget for s in standings]),
        joined([s.free for s in firsts], [s.free for s in standings]),
    )
