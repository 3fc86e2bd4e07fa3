"""Shares a budget between the KV cache, weights that stay, and the memory that makes prefill fast.

More memory never plans slower, because every share below only grows with the budget: prefill gets a fixed fraction of
what is spare until it has all it can use, and KV layers and then slabs become resident in one fixed order.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from outsize.planner import speculation
from outsize.planner.cost_model import CostModel
from outsize.planner.hardware import Hardware
from outsize.planner.inputs import ChunkShape, InferenceJob, MemoryUsage, ModelShapes, Overheads
from outsize.planner.kv import EVICTION_STEP, WINDOW_PASS_TOKENS, KVSizes
from outsize.planner.placement import Placement
from outsize.planner.plan import (
    PAGE_BYTES,
    ExecutionLayout,
    KVLayout,
    MemoryItem,
    Plan,
    Tier,
    merged,
    total,
)
from outsize.utils.units import MiB

RING_SLOTS = 4
_PREFILL_SHARE = 1 / 3
_DEEPER_SHARE = 1 / 6  # of spare RAM, for a longer ring
_QUEUE_SECONDS = 0.035  # of reads, that keep a fast disk busy when it answers in bursts
_NEAR_ENOUGH = 1.01
_BATCHES = (1, 2, 4, 6, 8, 12, 16, 20, 24, 32, 40, 48, 64, 96, 128, 192, 256)
_PASS_TOKENS = (64, 96, 128, 160, 192, 256, 384, 512, 1024)


def slab_bytes(hardware: Hardware) -> int:
    """Large enough to keep the processor busy for a call, and otherwise small, since the least budget holds a ring."""
    return 32 * MiB if hardware.gpu or hardware.threads > 16 else 8 * MiB


def make_plan(
    shapes: ModelShapes,
    job: InferenceJob,
    hardware: Hardware,
    overheads: Overheads,
    budget: MemoryUsage,
) -> Plan:
    return with_best_batch(
        shapes,
        job,
        partial(plan_batch, shapes, hardware=hardware, overheads=overheads, budget=budget),
    )


def with_best_batch(
    shapes: ModelShapes, job: InferenceJob, plan_for: Callable[[InferenceJob], Plan]
) -> Plan:
    """For several rows, it plans each size of batch, and takes the smallest that is about as fast as any."""
    most = min(job.rows, max(1, shapes.chunks[-1].num_tokens // 2), _BATCHES[-1])
    batches = *(batch for batch in _BATCHES if batch < most), most
    if (
        job.is_served
    ):  # clients would rather share a pass than wait, so it takes the largest that fits
        for batch in reversed(batches):
            if (plan := plan_for(replace(job, batch=batch, rows=batch))).fits:
                break
        return plan
    return first_fast_enough(
        [plan_for(replace(job, batch=batch)) for batch in batches], _NEAR_ENOUGH
    )


def first_fast_enough(plans: Sequence[Plan], slack: float) -> Plan:
    """Of those that fit. If none does, the first."""
    fastest = max((plan.tokens_per_second for plan in plans if plan.fits), default=0)
    return next(
        (plan for plan in plans if plan.fits and plan.tokens_per_second * slack >= fastest),
        plans[0],
    )


def plan_batch(
    shapes: ModelShapes,
    job: InferenceJob,
    hardware: Hardware,
    overheads: Overheads,
    budget: MemoryUsage,
) -> Plan:
    if (
        job.speculates and job.draft_seconds is None and shapes.hf_cache_bytes
    ):  # unasked, it must cost little
        plain = plan_batch(shapes, replace(job, speculates=False), hardware, overheads, budget)
        spare_bytes = (
            budget.vram[0] - plain.minimum.vram[0]
            if budget.vram
            else budget.ram - plain.minimum.ram
        )
        if shapes.hf_cache_bytes > spare_bytes * speculation.UNDRAFTED_SHARE:
            return plain
        plan = _plan(shapes, job, hardware, overheads, budget, may_spill=True)
        return replace(plan, minimum=plain.minimum) if plan.fits else plain
    plan = _plan(shapes, job, hardware, overheads, budget, may_spill=True)
    if plan.planned_peak.disk > budget.disk:
        unspilled = _plan(shapes, job, hardware, overheads, budget, may_spill=False)
        return unspilled if unspilled.fits else plan
    return plan


@dataclass(frozen=True)
class _Prefill:
    chunk: ChunkShape
    chunks_per_pass: int
    slots: int
    slot_bytes: int

    @property
    def working_bytes(self) -> int:
        return self.chunk.working_bytes + (self.chunks_per_pass - 1) * self.chunk.paused_bytes

    @property
    def num_bytes(self) -> int:
        return self.working_bytes + self.slots * self.slot_bytes

    def best(self, speed: CostModel, job: InferenceJob) -> tuple[float, int]:
        """The job's seconds, and the tokens in a pass that give them."""
        size, most = self.chunk.num_tokens, self.chunk.num_tokens * self.chunks_per_pass
        if job.rows == 1:
            return speed.prefill(size, self.chunks_per_pass), most
        choices = [*(n for n in _PASS_TOKENS if _min_chunk(job) <= n < most), most]
        return min((speed.batch(size, pass_tokens)[0], pass_tokens) for pass_tokens in choices)


def _min_chunk(job: InferenceJob) -> int:
    """A token for each sequence, and as many again for prompts."""
    return 2 * (job.batch - 1) + (EVICTION_STEP if job.kept_tokens else 0)


def _prefills(
    shapes: ModelShapes, job: InferenceJob, slot_bytes: int, max_num_tokens: int
) -> Iterator[_Prefill]:
    holding_slots = max(shapes.block_slabs, default=0) + RING_SLOTS
    for chunk in [
        chunk for chunk in shapes.chunks if chunk.num_tokens >= _min_chunk(job)
    ] or shapes.chunks[-1:]:
        yield _Prefill(chunk, 1, RING_SLOTS, slot_bytes)
        count, most = (
            1,
            min(
                -(-job.prompt_tokens * job.batch // chunk.num_tokens),
                max_num_tokens // chunk.num_tokens,
                256,
            ),
        )
        while count < most and shapes.layer_major:
            count = min(2 * count, most)
            yield _Prefill(chunk, count, holding_slots, slot_bytes)


def _essentials(
    shapes: ModelShapes, job: InferenceJob, kv: KVSizes, overheads: Overheads, near: Tier
) -> list[MemoryItem]:
    return [
        MemoryItem(
            Tier.RAM, "runtime", overheads.runtime_bytes + job.batch * overheads.sequence_bytes
        ),
        MemoryItem(Tier.VRAM, "runtime", overheads.gpu_context_bytes),
        MemoryItem(near, "weights", shapes.fixed_bytes),
        MemoryItem(near, "KV cache", kv.tally_bytes + job.caches * shapes.unspilled_bytes),
        MemoryItem(
            near, "working", overheads.workspace_bytes + (job.batch - 1) * shapes.sequence_bytes
        ),
        MemoryItem(near, "working", speculation.min_guess_bytes(shapes, job)),
        MemoryItem(Tier.RAM, "draft", overheads.draft_ram_bytes),
        MemoryItem(Tier.VRAM, "draft", overheads.draft_vram_bytes),
    ]


def _plan(
    shapes: ModelShapes,
    job: InferenceJob,
    hardware: Hardware,
    overheads: Overheads,
    budget: MemoryUsage,
    may_spill: bool,
) -> Plan:
    slabs, near, gpu = shapes.slabs, Tier.VRAM if hardware.gpu else Tier.RAM, hardware.gpu
    kv = KVSizes.of(shapes, job, slab_bytes(hardware))
    # A direct read starts and ends on a page, and a slab does neither.
    slot_bytes = (
        max((slab.num_bytes for slab in slabs if slab.share), default=0) // PAGE_BYTES + 3
    ) * PAGE_BYTES
    ring_bytes = RING_SLOTS * slot_bytes
    max_num_tokens = (
        WINDOW_PASS_TOKENS if any(pool.drops for pool in kv.pools.values()) else 1 << 30
    )
    prefills = sorted(
        _prefills(shapes, job, slot_bytes, max_num_tokens), key=lambda prefill: prefill.num_bytes
    )
    parts = _essentials(shapes, job, kv, overheads, near)
    placement = Placement(slabs, kv, near, may_spill)
    least = {tier: total(parts, tier) + placement.min_bytes(tier) for tier in (Tier.RAM, Tier.VRAM)}
    least[near] += prefills[0].num_bytes
    least[Tier.RAM] += ring_bytes if gpu else 0
    min_disk_bytes = placement.disk_bytes(job.uses_scratch)
    limits = {Tier.RAM: budget.ram, Tier.VRAM: budget.vram[0] if gpu else 0}
    spare = {tier: max(0, limits[tier] - least[tier]) for tier in least}

    streamed = CostModel(shapes, job, hardware, placement, cached=False)
    guess_bytes = speculation.more_guess_bytes(shapes, job, streamed, spare[near])
    spare[near] -= guess_bytes
    seconds = [prefill.best(streamed, job)[0] for prefill in prefills]
    ample = next(
        prefill
        for prefill, own in zip(prefills, seconds, strict=True)
        if own <= min(seconds) * _NEAR_ENOUGH
    )
    ample_bytes = ample.num_bytes - prefills[0].num_bytes
    prefill_bytes = min(int(spare[near] * _PREFILL_SHARE), ample_bytes)
    queue_bytes = min(
        int(hardware.disk_rate * _QUEUE_SECONDS), (4 if job.rows == 1 else 2) * ring_bytes
    )
    deeper_bytes = min(int(spare[Tier.RAM] * _DEEPER_SHARE), max(0, queue_bytes - ring_bytes))
    if gpu:
        placement.fill(Tier.VRAM, spare[Tier.VRAM] - prefill_bytes, ring_bytes)
        placement.fill(Tier.RAM, spare[Tier.RAM] - deeper_bytes, deeper_bytes)
    else:
        placement.fill(
            Tier.RAM, spare[Tier.RAM] - prefill_bytes - deeper_bytes, ring_bytes + deeper_bytes
        )
    streams = {
        home
        for slab, home in zip(slabs, placement.tiers, strict=True)
        if slab.share and home is not near
    }

    # The page cache can keep what streams if RAM could have held the whole job.
    needed_bytes = (
        least[Tier.RAM] + sum(slab.num_bytes for slab in slabs if slab.share) + sum(kv.far_bytes)
    )
    needed_bytes += -(spare[Tier.VRAM] - prefill_bytes) if gpu else ample_bytes
    io = "direct" if job.io == "auto" and needed_bytes > 0.95 * hardware.cpu.free_bytes else job.io
    speed = CostModel(shapes, job, hardware, placement, cached=io != "direct")
    affordable = [
        prefill
        for prefill in prefills
        if prefill.num_bytes <= prefills[0].num_bytes + prefill_bytes
    ]
    prefill = min(affordable, key=lambda prefill: prefill.best(speed, job)[0])
    chunk_tokens, pass_tokens = prefill.chunk.num_tokens, prefill.best(speed, job)[1]

    slots = dict.fromkeys((Tier.RAM, Tier.VRAM), 0)
    slots[Tier.RAM] = RING_SLOTS if gpu else 0  # a GPU loads through them even when nothing streams
    slots[near] = prefill.slots if streams else 0
    slots[Tier.RAM] += deeper_bytes // slot_bytes if Tier.DISK in streams else 0
    parts.append(MemoryItem(near, "working", prefill.working_bytes + guess_bytes))
    parts += [MemoryItem(tier, "read-ahead", count * slot_bytes) for tier, count in slots.items()]
    parts += placement.parts()

    def footprint(ram_bytes: int, vram_bytes: int, disk_bytes: int) -> MemoryUsage:
        return MemoryUsage(
            max(ram_bytes, overheads.startup_peak_bytes), (vram_bytes,) if gpu else (), disk_bytes
        )

    peak = footprint(
        total(parts, Tier.RAM), total(parts, Tier.VRAM), placement.disk_bytes(job.uses_scratch)
    )
    min_ram_bytes = max(least[Tier.RAM], overheads.startup_peak_bytes)
    token_seconds, bottleneck = (
        speed.decode() if job.rows == 1 else speed.batch(chunk_tokens, pass_tokens)
    )
    attends_on_cpu = speed.attends_on_cpu and any(home is not near for home in placement.kv_tiers)
    prices = speculation.prices(
        shapes, job, speed, guess_bytes + speculation.min_guess_bytes(shapes, job), chunk_tokens
    )
    gain, tokens_per_pass = (
        speculation.expected_gain(shapes, prices, io != "direct") if job.rows == 1 else (1, 1)
    )
    return Plan(
        fits=peak.within(budget),
        parameters=shapes.parameters,
        weights_bytes=shapes.weights_bytes,
        active_bytes=int(sum(slab.num_bytes * slab.share for slab in slabs)),
        kv_bytes_per_token=shapes.kv_bytes_per_token,
        context_tokens=job.context_tokens,
        prompt_tokens=job.prompt_tokens,
        batch=job.batch,
        budget=budget,
        planned_peak=peak,
        minimum=footprint(
            overheads.steady(min_ram_bytes), overheads.steady(least[Tier.VRAM]), min_disk_bytes
        ),
        first_token_seconds=speed.prefill(chunk_tokens, prefill.chunks_per_pass),
        tokens_per_second=gain / token_seconds,
        tokens_per_pass=tokens_per_pass,
        bottleneck=bottleneck,
        parts=merged(parts),
        layout=ExecutionLayout(
            tuple(placement.tiers),
            chunk_tokens,
            prefill.chunks_per_pass,
            pass_tokens,
            slots[Tier.RAM],
            slots[Tier.VRAM],
            slot_bytes,
            io,
            KVLayout(
                tuple(placement.kv_tiers),
                kv.pools,
                kv.block_pages,
                kv.parked_bytes,
                attends_on_cpu,
                job.snapshots,
            ),
            job.depth,
            job.is_served,
            cpu_tokens=speed.cpu_tokens,
            guesses=prices,
        ),
    )
