"""Plans a model that is split over several ranks: each as a machine of its own, with its share of a host's RAM."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from outsize.planner.hardware import Hardware
from outsize.planner.inputs import InferenceJob, MemoryUsage, ModelShapes, Overheads, ShardSpec
from outsize.planner.pipeline import StageCapacity, cut_stages
from outsize.planner.plan import Plan, RankPlan, Tier, VerifyCosts, merged
from outsize.planner.planner import first_fast_enough, plan_batch, with_best_batch

_AMPLE_BYTES = 1 << 60
_SHORT_READS_SHARE = (
    0.25  # of a disk's rate, when some of each row is read and the rest is another rank's
)


@dataclass(frozen=True)
class RankSlot:
    """A rank's place. What a host's processes share is in the `overheads` of its first."""

    host: int
    hardware: Hardware
    overheads: Overheads


def stage_shards(
    shapes: ModelShapes,
    job: InferenceJob,
    seats: Sequence[RankSlot],
    budget: MemoryUsage,
    last_cut: int,
) -> list[ShardSpec]:
    """By rank, for the whole model's `shapes`. Rank 0 has the last stage."""
    order = [*range(1, len(seats)), 0]
    read = [slab.num_bytes * bool(slab.share) for slab in shapes.slabs]
    kv_bytes = shapes.kv_bytes_per_token * job.context_tokens // len(shapes.block_bytes)
    block_bytes = [num_bytes + kv_bytes for num_bytes in shapes.block_bytes]
    block_bytes[-1] += max(0, sum(read) - sum(shapes.block_bytes))  # the head

    def capacity(rank: int) -> StageCapacity:
        hardware, overheads = seats[rank].hardware, seats[rank].overheads
        if gpu := hardware.gpu:
            taken_bytes = (
                overheads.gpu_context_bytes
                + overheads.workspace_bytes
                + shapes.chunks[-1].working_bytes
            )
            taken_bytes += overheads.draft_vram_bytes
            taken_bytes += max(
                shapes.block_bytes
            )  # which a plan sets aside to stream a long prompt's blocks
            return StageCapacity(budget.vram[rank] - taken_bytes, gpu.memory_rate, gpu.feed_rate)
        neighbours = [seat for seat in seats if seat.host == seats[rank].host]
        room_bytes = (budget.ram - sum(seat.overheads.runtime_bytes for seat in neighbours)) // len(
            neighbours
        )
        return StageCapacity(room_bytes, hardware.cpu.memory_rate, hardware.disk_rate)

    stages = dict(
        zip(
            order,
            cut_stages(block_bytes, [capacity(rank) for rank in order], last_cut),
            strict=True,
        )
    )
    return [ShardSpec(rank, len(seats), stages[rank]) for rank in range(len(seats))]


@dataclass(frozen=True)
class ParallelSplit:
    """Everything by rank but `whole`, and the budget's RAM and disk, which are for each host."""

    whole: ModelShapes
    shard_specs: Sequence[ShardSpec]
    shapes: Sequence[ModelShapes]
    seats: Sequence[RankSlot]
    budget: MemoryUsage

    def plan(self, job: InferenceJob) -> Plan:
        """A pipeline reads its weights once for each pass under way, so one at a time can be faster from a disk."""
        depths = (
            [1] if self.shard_specs[0].is_slice else [len(self.shard_specs), *[1] * (job.rows > 1)]
        )
        plans = [
            with_best_batch(self.whole, replace(job, depth=depth), self._plan_batch)
            for depth in depths
        ]
        return first_fast_enough(plans, 1)

    def _hosts(self) -> list[list[int]]:
        hosts = dict.fromkeys(seat.host for seat in self.seats)
        return [
            [rank for rank, seat in enumerate(self.seats) if seat.host == host] for host in hosts
        ]

    def _plan_batch(self, job: InferenceJob) -> Plan:
        plans: dict[int, Plan] = {}
        for ranks in self._hosts():
            plans |= zip(ranks, self._plan_host(job, ranks), strict=True)
        return self._joined(job, _agreed([plans[rank] for rank in range(len(plans))]))

    def _plan_host(self, job: InferenceJob, ranks: Sequence[int]) -> list[Plan]:
        """Each rank gets the least that it needs, and of the rest in proportion to what more it could use."""
        plan_rank = partial(self._plan_rank, job, len(ranks))
        ample = [plan_rank(rank, _AMPLE_BYTES) for rank in ranks]
        if sum(plan.planned_peak.ram for plan in ample) <= self.budget.ram:
            return ample
        least = [min(plan.minimum.ram, plan.planned_peak.ram) for plan in ample]
        wanted = [plan.planned_peak.ram - own for plan, own in zip(ample, least, strict=True)]
        spare_bytes = self.budget.ram - sum(least)
        weights = wanted if spare_bytes > 0 else least
        shares = [
            own + spare_bytes * weight // sum(weights)
            for own, weight in zip(least, weights, strict=True)
        ]
        return list(map(plan_rank, ranks, shares))

    def _plan_rank(self, job: InferenceJob, neighbours: int, rank: int, ram_bytes: int) -> Plan:
        hardware, is_slice = self.seats[rank].hardware, self.shard_specs[rank].is_slice
        disk_share = (
            _SHORT_READS_SHARE / neighbours
            if is_slice
            else 1 / min(neighbours, job.depth, job.batch)
        )
        cpu = replace(hardware.cpu, free_bytes=hardware.cpu.free_bytes // neighbours)
        cpu = replace(cpu, feed_rate=cpu.feed_rate * _SHORT_READS_SHARE) if is_slice else cpu
        hardware = replace(hardware, cpu=cpu, disk_rate=hardware.disk_rate * disk_share)
        budget = MemoryUsage(
            ram_bytes, self.budget.vram[rank : rank + 1], self.budget.disk // neighbours
        )
        return plan_batch(self.shapes[rank], job, hardware, self.seats[rank].overheads, budget)

    def _joined(self, job: InferenceJob, plans: Sequence[Plan]) -> Plan:
        hosts, is_slice = self._hosts(), self.shard_specs[0].is_slice

        def add_up(footprints: Sequence[MemoryUsage]) -> MemoryUsage:
            ram_bytes = max(sum(footprints[rank].ram for rank in ranks) for ranks in hosts)
            disk_bytes = max(
                len(ranks) * max(footprints[rank].disk for rank in ranks) for ranks in hosts
            )
            return MemoryUsage(
                ram_bytes, tuple(size for each in footprints for size in each.vram), disk_bytes
            )

        peak = add_up([plan.planned_peak for plan in plans])
        fullest = max(hosts, key=lambda ranks: sum(plans[rank].planned_peak.ram for rank in ranks))
        parts = [
            part
            for r, plan in enumerate(plans)
            for part in plan.parts
            if r in fullest or part.tier is Tier.VRAM
        ]
        seconds, firsts = (
            [1 / plan.tokens_per_second for plan in plans],
            [p.first_token_seconds for p in plans],
        )
        at_once = len(plans) if is_slice else min(job.depth, job.batch)
        members = tuple(
            RankPlan(*each)
            for each in zip(self.shard_specs, (s.host for s in self.seats), plans, strict=True)
        )
        pools = {window: pool for plan in plans for window, pool in plan.layout.kv.pools.items()}
        return replace(
            plans[0],
            fits=peak.within(self.budget),
            weights_bytes=self.whole.weights_bytes,
            active_bytes=sum(plan.active_bytes for plan in plans),
            kv_bytes_per_token=self.whole.kv_bytes_per_token,
            budget=self.budget,
            planned_peak=peak,
            minimum=add_up([plan.minimum for plan in plans]),
            first_token_seconds=max(firsts) if is_slice else sum(firsts),
            tokens_per_second=1 / max(*seconds, sum(seconds) / at_once),
            bottleneck=plans[seconds.index(max(seconds))].bottleneck,
            parts=merged(parts),
            layout=replace(
                plans[0].layout, kv=replace(plans[0].layout.kv, pools=pools), members=members
            ),
            ranks=len(plans),
            parallel="tensor" if is_slice else "pipeline",
        )


def _agreed(plans: Sequence[Plan]) -> list[Plan]:
    """A pass goes through every rank, so it is no larger in any way than each has room for."""
    chunk_tokens = min(plan.layout.chunk_tokens for plan in plans)
    chunks = min(plan.layout.chunks_per_pass for plan in plans)
    pass_tokens = min(chunk_tokens * chunks, *(plan.layout.pass_tokens for plan in plans))
    sizes = {"chunk_tokens": chunk_tokens, "chunks_per_pass": chunks, "pass_tokens": pass_tokens}
    guesses = _slowest([plan.layout.guesses for plan in plans])
    return [replace(plan, layout=replace(plan.layout, guesses=guesses, **sizes)) for plan in plans]  # type: ignore[arg-type]


def _slowest(prices: Sequence[VerifyCosts | None]) -> VerifyCosts | None:
    known = [each for each in prices if each]
    if len(known) < len(prices):
        return None
    sizes = min((each.cold for each in known), key=len)
    cold, warm = (
        {n: max(each.cold[n] for each in known) for n in sizes},
        {n: max(e.warm[n] for e in known) for n in sizes},
    )
    return replace(known[0], cold=cold, warm=warm)
