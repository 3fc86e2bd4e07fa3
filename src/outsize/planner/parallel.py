"""Plans a model that is split over several ranks.

Each rank is planned as a machine of its own, with a share of its host's RAM and disk. The ranks'
plans are then made to agree on the size of a forward step, and combined into one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from outsize.planner.batch_size import first_fast_enough, with_best_batch
from outsize.planner.hardware import Hardware
from outsize.planner.inputs import (
    UNLIMITED_BYTES,
    InferenceJob,
    MemoryUsage,
    ModelShapes,
    Overheads,
    ShardSpec,
)
from outsize.planner.pipeline import StageCapacity, cut_stages
from outsize.planner.plan import (
    KVPoolSpec,
    MemoryItem,
    Plan,
    RankPlan,
    Tier,
    VerifyCosts,
    merge_items,
)
from outsize.planner.planner import plan_batch

# The share of a disk's rate that a rank gets when it reads only its slice of each row.
_SLICED_READ_SHARE = 0.25


@dataclass(frozen=True)
class RankSlot:
    """Where a rank runs. What a host's processes share is in the `overheads` of its first rank."""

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
    """Cut the whole model's `shapes` into a pipeline, and return each rank's stage.

    Rank 0 has the last stage, and no stage starts after block `last_cut`.
    """
    num_ranks = len(seats)
    kv_bytes = shapes.kv_bytes_per_token * job.context_tokens // len(shapes.block_bytes)
    block_bytes = [weights_bytes + kv_bytes for weights_bytes in shapes.block_bytes]
    head_bytes = max(0, shapes.multiplied_bytes - sum(shapes.block_bytes))
    block_bytes[-1] += head_bytes

    ranks_by_stage = [*range(1, num_ranks), 0]
    capacities = [_stage_capacity(shapes, seats, budget, rank) for rank in ranks_by_stage]
    stages = cut_stages(block_bytes, capacities, last_cut)
    blocks_by_rank = dict(zip(ranks_by_stage, stages, strict=True))
    return [ShardSpec(rank, num_ranks, blocks_by_rank[rank]) for rank in range(num_ranks)]


def _stage_capacity(
    shapes: ModelShapes, slots: Sequence[RankSlot], budget: MemoryUsage, rank: int
) -> StageCapacity:
    """Estimate the room that a rank has for its blocks, before any plan has been made."""
    slot = slots[rank]
    if gpu := slot.hardware.gpu:
        taken_bytes = (
            slot.overheads.gpu_context_bytes
            + slot.overheads.workspace_bytes
            + slot.overheads.draft_vram_bytes
            + shapes.chunks[-1].working_bytes
            + max(shapes.block_bytes)  # A plan sets this aside to stream a long prompt's blocks.
        )
        return StageCapacity(budget.vram[rank] - taken_bytes, gpu.memory_rate, gpu.feed_rate)

    on_same_host = [other for other in slots if other.host == slot.host]
    runtime_bytes = sum(other.overheads.runtime_bytes for other in on_same_host)
    room_bytes = (budget.ram - runtime_bytes) // len(on_same_host)
    return StageCapacity(room_bytes, slot.hardware.cpu.memory_rate, slot.hardware.disk_rate)


@dataclass(frozen=True)
class ParallelSplit:
    """One way to split a model over ranks, which can be planned for a job."""

    whole: ModelShapes
    """The shapes of the model before it is split."""
    shard_specs: Sequence[ShardSpec]
    """Each rank's part of the model."""
    shapes: Sequence[ModelShapes]
    """The shapes of each rank's part."""
    seats: Sequence[RankSlot]
    """Where each rank runs."""
    budget: MemoryUsage
    """The VRAM of each rank, and the RAM and disk of each host."""

    def plan(self, job: InferenceJob) -> Plan:
        """Plan the job, and choose its batch size and how many steps are in flight."""
        plans = [
            with_best_batch(self.whole, replace(job, depth=depth), self._plan_batch)
            for depth in self._depths_to_try(job)
        ]
        return first_fast_enough(plans, slack=1)

    @property
    def _is_tensor_parallel(self) -> bool:
        return self.shard_specs[0].is_slice

    def _depths_to_try(self, job: InferenceJob) -> list[int]:
        if self._is_tensor_parallel:
            return [1]
        depths = [len(self.shard_specs)]
        if job.rows > 1:
            # A pipeline reads its weights once for each step in flight, so from a disk it can be
            # faster to run one step at a time.
            depths.append(1)
        return depths

    def _ranks_by_host(self) -> list[list[int]]:
        ranks: dict[int, list[int]] = {}
        for rank, slot in enumerate(self.seats):
            ranks.setdefault(slot.host, []).append(rank)
        return list(ranks.values())

    def _plan_batch(self, job: InferenceJob) -> Plan:
        """Plan all ranks at the batch size that the job states."""
        plans_by_rank: dict[int, Plan] = {}
        for ranks in self._ranks_by_host():
            plans_by_rank.update(zip(ranks, self._plan_host(job, ranks), strict=True))
        plans = [plans_by_rank[rank] for rank in sorted(plans_by_rank)]
        return self._combine(job, _agree_on_step_size(plans))

    def _plan_host(self, job: InferenceJob, ranks: Sequence[int]) -> list[Plan]:
        """Plan the ranks of one host, sharing its RAM between them."""
        unlimited = [self._plan_rank(job, rank, len(ranks), UNLIMITED_BYTES) for rank in ranks]
        if sum(plan.planned_peak.ram for plan in unlimited) <= self.budget.ram:
            return unlimited
        ram_shares = _share_ram(self.budget.ram, unlimited)
        return [
            self._plan_rank(job, rank, len(ranks), ram_bytes)
            for rank, ram_bytes in zip(ranks, ram_shares, strict=True)
        ]

    def _plan_rank(self, job: InferenceJob, rank: int, host_ranks: int, ram_bytes: int) -> Plan:
        """Plan one rank, which shares its host's disk and page cache among `host_ranks` ranks."""
        slot = self.seats[rank]
        cpu = replace(slot.hardware.cpu, free_bytes=slot.hardware.cpu.free_bytes // host_ranks)
        if self.shard_specs[rank].is_slice:
            disk_share = _SLICED_READ_SHARE / host_ranks
            cpu = replace(cpu, feed_rate=cpu.feed_rate * _SLICED_READ_SHARE)
        else:
            num_reading_stages = min(host_ranks, job.depth, job.batch)
            disk_share = 1 / num_reading_stages
        hardware = replace(slot.hardware, cpu=cpu, disk_rate=slot.hardware.disk_rate * disk_share)
        budget = MemoryUsage(
            ram=ram_bytes,
            vram=self.budget.vram[rank : rank + 1],
            disk=self.budget.disk // host_ranks,
        )
        return plan_batch(self.shapes[rank], job, hardware, slot.overheads, budget)

    def _combine(self, job: InferenceJob, plans: Sequence[Plan]) -> Plan:
        """Return the plan of the whole job, from each rank's own."""
        token_seconds = [1 / plan.tokens_per_second for plan in plans]
        first_token_seconds = [plan.first_token_seconds for plan in plans]
        if self._is_tensor_parallel:
            num_busy_ranks = len(plans)
            prefill_seconds = max(first_token_seconds)
        else:
            num_busy_ranks = min(job.depth, job.batch)
            prefill_seconds = sum(first_token_seconds)
        slowest_seconds = max(token_seconds)
        slowest_rank = token_seconds.index(slowest_seconds)

        rank_plans = tuple(
            RankPlan(shard_spec, slot.host, plan)
            for shard_spec, slot, plan in zip(self.shard_specs, self.seats, plans, strict=True)
        )
        pools: dict[int | None, KVPoolSpec] = {}
        for plan in plans:
            pools.update(plan.layout.kv.pools)
        first_layout = plans[0].layout
        # Rank 0 hands out the slots of recurrent states, which every rank must have.
        fewest = min((plan.layout.kv for plan in plans), key=lambda kv: kv.num_sequence_caches)
        kv_layout = replace(
            first_layout.kv,
            pools=pools,
            num_sequence_caches=fewest.num_sequence_caches,
            num_rollback_caches=fewest.num_rollback_caches,
        )
        layout = replace(first_layout, kv=kv_layout, members=rank_plans)

        peak = self._combine_usage([plan.planned_peak for plan in plans])
        return replace(
            plans[0],
            fits=peak.within(self.budget),
            weights_bytes=self.whole.weights_bytes,
            active_bytes=sum(plan.active_bytes for plan in plans),
            kv_bytes_per_token=self.whole.kv_bytes_per_token,
            budget=self.budget,
            planned_peak=peak,
            minimum=self._combine_usage([plan.minimum for plan in plans]),
            first_token_seconds=prefill_seconds,
            tokens_per_second=1 / max(slowest_seconds, sum(token_seconds) / num_busy_ranks),
            bottleneck=plans[slowest_rank].bottleneck,
            parts=self._combine_parts(plans),
            layout=layout,
            ranks=len(plans),
            parallel="tensor" if self._is_tensor_parallel else "pipeline",
        )

    def _combine_usage(self, usages: Sequence[MemoryUsage]) -> MemoryUsage:
        """Return every rank's VRAM, and the most RAM and disk that any host needs."""
        ram_bytes = 0
        disk_bytes = 0
        for ranks in self._ranks_by_host():
            ram_bytes = max(ram_bytes, sum(usages[rank].ram for rank in ranks))
            # A host's disk is shared evenly, so each rank must get what the neediest takes.
            disk_bytes = max(disk_bytes, len(ranks) * max(usages[rank].disk for rank in ranks))
        vram = tuple(num_bytes for usage in usages for num_bytes in usage.vram)
        return MemoryUsage(ram_bytes, vram, disk_bytes)

    def _combine_parts(self, plans: Sequence[Plan]) -> tuple[MemoryItem, ...]:
        """Return the breakdown of all the VRAM, and of the fullest host's RAM and disk."""

        def host_ram_bytes(ranks: list[int]) -> int:
            return sum(plans[rank].planned_peak.ram for rank in ranks)

        fullest_host = max(self._ranks_by_host(), key=host_ram_bytes)
        parts: list[MemoryItem] = []
        for rank, plan in enumerate(plans):
            parts += [part for part in plan.parts if rank in fullest_host or part.tier is Tier.VRAM]
        return merge_items(parts)


def _share_ram(host_bytes: int, unlimited: Sequence[Plan]) -> list[int]:
    """Share a host's RAM between ranks, given their plans for unlimited RAM.

    Each gets its minimum, and a share of the rest in proportion to how much more it could use. If
    the minimums do not fit, each gives up the same fraction of its own.
    """
    min_sizes = [min(plan.minimum.ram, plan.planned_peak.ram) for plan in unlimited]
    spare_bytes = host_bytes - sum(min_sizes)
    claims = min_sizes
    if spare_bytes > 0:
        claims = [
            plan.planned_peak.ram - min_bytes
            for plan, min_bytes in zip(unlimited, min_sizes, strict=True)
        ]
    return [
        min_bytes + spare_bytes * claim // sum(claims)
        for min_bytes, claim in zip(min_sizes, claims, strict=True)
    ]


def _agree_on_step_size(plans: Sequence[Plan]) -> list[Plan]:
    """Shrink every rank's forward step to what all have room for, since it goes through each."""
    layouts = [plan.layout for plan in plans]
    chunk_tokens = min(layout.chunk_tokens for layout in layouts)
    chunks_per_step = min(layout.chunks_per_pass for layout in layouts)
    step_tokens = min(layout.pass_tokens for layout in layouts)
    step_tokens = min(step_tokens, chunk_tokens * chunks_per_step)
    verify_costs = _slowest_verify_costs([layout.guesses for layout in layouts])

    agreed = []
    for plan in plans:
        layout = replace(
            plan.layout,
            chunk_tokens=chunk_tokens,
            chunks_per_pass=chunks_per_step,
            pass_tokens=step_tokens,
            guesses=verify_costs,
        )
        agreed.append(replace(plan, layout=layout))
    return agreed


def _slowest_verify_costs(by_rank: Sequence[VerifyCosts | None]) -> VerifyCosts | None:
    """Return the slowest rank's time for each step size that every rank can verify."""
    known = [costs for costs in by_rank if costs]
    if len(known) < len(by_rank):
        return None
    sizes = min((costs.cold for costs in known), key=len)
    return replace(
        known[0],
        cold={size: max(costs.cold[size] for costs in known) for size in sizes},
        warm={size: max(costs.warm[size] for costs in known) for size in sizes},
    )
