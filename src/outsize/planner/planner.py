"""Plans inference on one device.

The budget is shared between the KV cache, resident weights, and the memory that makes prefill
fast. More memory never gives a slower plan, because every share only grows with the budget:
prefill gets a fixed fraction of what is spare until it has all it can use, and KV layers and then
slabs become resident in one fixed order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from outsize.planner import speculation
from outsize.planner.batch_size import SPEED_TOLERANCE, with_best_batch
from outsize.planner.cost_model import CostModel
from outsize.planner.hardware import Hardware
from outsize.planner.inputs import InferenceJob, MemoryUsage, ModelShapes, Overheads
from outsize.planner.kv import KVSizes
from outsize.planner.placement import Placement, device_tier
from outsize.planner.plan import (
    PAGE_BYTES,
    ExecutionLayout,
    KVLayout,
    MemoryItem,
    Plan,
    Tier,
    merge_items,
    total,
)
from outsize.planner.prefill import PrefillOption, list_prefill_options
from outsize.utils.integers import round_down
from outsize.utils.units import MiB

# The slots of the smallest prefetch ring. Each holds one streamed slab.
RING_SLOTS = 4

GPU_SLAB_BYTES = 32 * MiB

# The most that prefill may take of the device's spare memory.
_PREFILL_SHARE = 1 / 3

# The most that a longer prefetch ring may take of the spare RAM.
_EXTRA_RING_SHARE = 1 / 6

# Queued reads of this duration keep a fast disk busy when it answers in bursts.
_READ_QUEUE_SECONDS = 0.035

# The page cache is used only if the whole job would fit in this share of the free RAM.
_PAGE_CACHE_SHARE = 0.95


def slab_bytes(hardware: Hardware) -> int:
    """Return the size of the slabs that weights are cut into.

    A slab must keep the device busy for a call. Otherwise smaller is better, since even the
    smallest budget has to hold a ring of them.
    """
    return GPU_SLAB_BYTES if hardware.gpu or hardware.threads > 16 else 8 * MiB


def make_plan(
    shapes: ModelShapes,
    job: InferenceJob,
    hardware: Hardware,
    overheads: Overheads,
    budget: MemoryUsage,
) -> Plan:
    """Plan a job on one device, and choose its batch size."""

    def plan_for(sized_job: InferenceJob) -> Plan:
        return plan_batch(shapes, sized_job, hardware, overheads, budget)

    return with_best_batch(shapes, job, plan_for)


def plan_batch(
    shapes: ModelShapes,
    job: InferenceJob,
    hardware: Hardware,
    overheads: Overheads,
    budget: MemoryUsage,
) -> Plan:
    """Plan a job on one device, at the batch size that the job states."""

    def build(*, may_offload_kv: bool) -> Plan:
        builder = _PlanBuilder(shapes, job, hardware, overheads, may_offload_kv=may_offload_kv)
        return builder.build(budget)

    if job.speculates and job.draft_seconds is None and shapes.sequence_cache_bytes:
        # N-gram speculation is on by default, and here it needs a copy of a cache to go back to.
        # Since the user did not ask for it, it must cost little and never raise the minimum.
        plain = plan_batch(shapes, replace(job, speculates=False), hardware, overheads, budget)
        if (
            shapes.sequence_cache_bytes
            > _spare_device_bytes(plain) * speculation.NGRAM_MEMORY_SHARE
        ):
            return plain
        speculative = build(may_offload_kv=True)
        return replace(speculative, minimum=plain.minimum) if speculative.fits else plain

    plan = build(may_offload_kv=True)
    if plan.planned_peak.disk > budget.disk:
        with_resident_kv = build(may_offload_kv=False)
        if with_resident_kv.fits:
            return with_resident_kv
    return plan


def _spare_device_bytes(plan: Plan) -> int:
    """Return how far the device's budget is above the plan's minimum."""
    if plan.budget.vram:
        return plan.budget.vram[0] - plan.minimum.vram[0]
    return plan.budget.ram - plan.minimum.ram


@dataclass(frozen=True)
class _SpareMemory:
    """How the memory above a job's minimum is shared out."""

    verify_bytes: int
    """For the logits of more draft tokens."""
    prefill_bytes: int
    """For larger chunks, and more of them in a step."""
    useful_prefill_bytes: int
    """What prefill would take from an unlimited budget."""
    extra_ring_bytes: int
    """For a longer prefetch ring in RAM."""
    resident_bytes: dict[Tier, int]
    """What is left in RAM and in VRAM for the KV cache and the weights."""


class _PlanBuilder:
    """Makes one plan. The constructor finds the job's minimum, and `build` spends the rest."""

    def __init__(
        self,
        shapes: ModelShapes,
        job: InferenceJob,
        hardware: Hardware,
        overheads: Overheads,
        *,
        may_offload_kv: bool,
    ) -> None:
        self._shapes = shapes
        self._job = job
        self._hardware = hardware
        self._overheads = overheads
        self._device = device_tier(hardware)
        self._kv = KVSizes.for_job(shapes, job, slab_bytes(hardware))
        self._placement = Placement(shapes, self._kv, self._device, may_offload_kv=may_offload_kv)
        # A direct read starts and ends on a page, and a slab does neither.
        slab_sizes = [slab.num_bytes for slab in shapes.slabs if slab.share]
        slab_sizes += [layer.max_slab_bytes for layer in shapes.experts]
        max_slab_bytes = max(slab_sizes, default=0)
        self._slot_bytes = round_down(max_slab_bytes, PAGE_BYTES) + 3 * PAGE_BYTES
        self._ring_bytes = RING_SLOTS * self._slot_bytes
        self._prefill_options = list_prefill_options(
            shapes, job, self._kv, ring_slots=RING_SLOTS, slot_bytes=self._slot_bytes
        )
        self._min_prefill_bytes = self._prefill_options[0].num_bytes
        self._min_bytes = {tier: self._min_bytes_in(tier) for tier in (Tier.RAM, Tier.VRAM)}
        self._min_disk_bytes = self._placement.scratch_bytes(with_weights=job.uses_scratch)

    def build(self, budget: MemoryUsage) -> Plan:
        """Return the plan for `budget`. Call it only once, since it fills the placement."""
        shapes = self._shapes
        job = self._job
        spare = self._share_spare_memory(budget)
        self._fill_tiers(spare)

        io = self._choose_io(spare)
        # With "auto", missed experts are read past the page cache unless it has them already.
        is_cached = io == "cached" or (io == "auto" and self._placement.holds_all_experts)
        costs = CostModel(shapes, job, self._hardware, self._placement, is_cached=is_cached)
        prefill = self._choose_prefill(costs, spare)
        layout = self._layout(costs, prefill, spare, io)

        if job.rows == 1:
            timing = costs.decode()
            gain = speculation.expected_gain(shapes, layout.guesses, is_cached=is_cached)
        else:
            timing = costs.batch(layout.chunk_tokens, layout.pass_tokens)
            gain = speculation.NO_GAIN

        parts = [
            *self._fixed_items(),
            MemoryItem(self._device, "working", prefill.working_bytes + spare.verify_bytes),
            MemoryItem(Tier.RAM, "read-ahead", layout.ram_slots * self._slot_bytes),
            MemoryItem(Tier.VRAM, "read-ahead", layout.vram_slots * self._slot_bytes),
            *self._placement.memory_items(),
        ]
        peak = self._peak(parts)
        return Plan(
            fits=peak.within(budget),
            parameters=shapes.parameters,
            weights_bytes=shapes.weights_bytes,
            active_bytes=shapes.active_bytes,
            kv_bytes_per_token=shapes.kv_bytes_per_token,
            context_tokens=job.context_tokens,
            prompt_tokens=job.prompt_tokens,
            batch=job.batch,
            budget=budget,
            planned_peak=peak,
            minimum=self._minimum(),
            first_token_seconds=costs.prefill_seconds(layout.chunk_tokens, layout.chunks_per_pass),
            tokens_per_second=gain.speedup / timing.seconds,
            tokens_per_pass=gain.tokens_per_step,
            bottleneck=timing.bottleneck,
            parts=merge_items(parts),
            layout=layout,
        )

    def _fixed_items(self) -> list[MemoryItem]:
        """Return the memory that the job needs whatever its budget and placement."""
        shapes = self._shapes
        job = self._job
        overheads = self._overheads
        runtime_bytes = overheads.runtime_bytes + job.batch * overheads.sequence_bytes
        kv_bytes = self._kv.eviction_bytes + self._kv.num_sequence_caches * shapes.unspilled_bytes
        working_bytes = overheads.workspace_bytes + (job.batch - 1) * shapes.sequence_bytes
        working_bytes += speculation.min_verify_bytes(shapes, job)
        return [
            MemoryItem(Tier.RAM, "runtime", runtime_bytes),
            MemoryItem(Tier.VRAM, "runtime", overheads.gpu_context_bytes),
            MemoryItem(self._device, "weights", shapes.fixed_bytes),
            MemoryItem(self._device, "KV cache", kv_bytes),
            MemoryItem(self._device, "working", working_bytes),
            MemoryItem(Tier.RAM, "draft", overheads.draft_ram_bytes),
            MemoryItem(Tier.VRAM, "draft", overheads.draft_vram_bytes),
        ]

    def _min_bytes_in(self, tier: Tier) -> int:
        """Return what `tier` needs when everything that can be on disk is."""
        num_bytes = total(self._fixed_items(), tier) + self._placement.min_kv_bytes(tier)
        if tier is self._device:
            num_bytes += self._min_prefill_bytes
        elif tier is Tier.RAM:  # Weights reach a GPU through a second ring, in RAM.
            num_bytes += self._ring_bytes
        return num_bytes

    def _share_spare_memory(self, budget: MemoryUsage) -> _SpareMemory:
        """Give shares to speculation, prefill and the ring, and leave the rest for residents."""
        limits = {Tier.RAM: budget.ram, Tier.VRAM: budget.vram[0] if self._hardware.gpu else 0}
        spare = {tier: max(0, limit - self._min_bytes[tier]) for tier, limit in limits.items()}

        # Shares are sized with everything on disk, so that they only grow with the budget.
        streamed_costs = CostModel(
            self._shapes, self._job, self._hardware, self._placement, is_cached=False
        )
        verify_bytes = speculation.extra_verify_bytes(
            self._shapes, self._job, streamed_costs, spare[self._device]
        )
        spare[self._device] -= verify_bytes

        useful_prefill_bytes = self._useful_prefill_bytes(streamed_costs)
        prefill_bytes = min(int(spare[self._device] * _PREFILL_SHARE), useful_prefill_bytes)
        extra_ring_bytes = min(int(spare[Tier.RAM] * _EXTRA_RING_SHARE), self._useful_ring_bytes())
        spare[self._device] -= prefill_bytes
        spare[Tier.RAM] -= extra_ring_bytes
        return _SpareMemory(
            verify_bytes=verify_bytes,
            prefill_bytes=prefill_bytes,
            useful_prefill_bytes=useful_prefill_bytes,
            extra_ring_bytes=extra_ring_bytes,
            resident_bytes=spare,
        )

    def _useful_prefill_bytes(self, costs: CostModel) -> int:
        """Return the memory above its minimum past which prefill gets hardly any faster."""
        options = self._prefill_options
        seconds = {option: option.fastest_step(costs, self._job).seconds for option in options}
        max_seconds = min(seconds.values()) * SPEED_TOLERANCE
        smallest = next(option for option in options if seconds[option] <= max_seconds)
        return smallest.num_bytes - self._min_prefill_bytes

    def _useful_ring_bytes(self) -> int:
        """Return how much longer than its minimum the ring must be to keep the disk busy."""
        max_rings = 4 if self._job.rows == 1 else 2
        queue_bytes = int(self._hardware.disk_rate * _READ_QUEUE_SECONDS)
        return max(0, min(queue_bytes, max_rings * self._ring_bytes) - self._ring_bytes)

    def _fill_tiers(self, spare: _SpareMemory) -> None:
        """Make as much of the KV cache and the weights resident as there is room for."""
        # The device's ring is not needed if nothing streams. A GPU's ring in RAM always is.
        ram_ring_bytes = spare.extra_ring_bytes
        if self._hardware.gpu:
            self._placement.fill(Tier.VRAM, spare.resident_bytes[Tier.VRAM], self._ring_bytes)
        else:
            ram_ring_bytes += self._ring_bytes
        self._placement.fill(Tier.RAM, spare.resident_bytes[Tier.RAM], ram_ring_bytes)

    def _choose_io(self, spare: _SpareMemory) -> str:
        """Choose direct reads unless the page cache can keep what streams.

        It can if the free RAM could have held the whole job.
        """
        needed_bytes = self._min_bytes[Tier.RAM] + sum(self._kv.offloaded_bytes)
        needed_bytes += self._shapes.multiplied_bytes
        if self._hardware.gpu:
            needed_bytes -= spare.resident_bytes[Tier.VRAM]
        else:
            needed_bytes += spare.useful_prefill_bytes
        is_too_large = needed_bytes > _PAGE_CACHE_SHARE * self._hardware.cpu.free_bytes
        return "direct" if self._job.io == "auto" and is_too_large else self._job.io

    def _choose_prefill(self, costs: CostModel, spare: _SpareMemory) -> PrefillOption:
        """Return the fastest option that prefill's share of the memory can hold."""
        max_bytes = self._min_prefill_bytes + spare.prefill_bytes
        affordable = [option for option in self._prefill_options if option.num_bytes <= max_bytes]
        if self._placement.streams_experts:  # The ring cannot hold a block and fetch experts too.
            affordable = [option for option in affordable if option.chunks_per_step == 1]
        return min(affordable, key=lambda option: option.fastest_step(costs, self._job).seconds)

    def _layout(
        self, costs: CostModel, prefill: PrefillOption, spare: _SpareMemory, io: str
    ) -> ExecutionLayout:
        job = self._job
        streamed_tiers = self._placement.streamed_tiers()
        # A GPU loads its weights through the ring in RAM, even when nothing streams afterwards.
        slots = {Tier.RAM: RING_SLOTS, Tier.VRAM: 0}
        slots[self._device] = prefill.num_slots if streamed_tiers else 0
        if Tier.DISK in streamed_tiers:
            slots[Tier.RAM] += spare.extra_ring_bytes // self._slot_bytes

        verify_costs = speculation.price_verification(
            self._shapes,
            job,
            costs,
            verify_bytes=spare.verify_bytes + speculation.min_verify_bytes(self._shapes, job),
            chunk_tokens=prefill.chunk.num_tokens,
        )
        kv_layout = KVLayout(
            tiers=tuple(self._placement.kv_tiers),
            pools=self._kv.pools,
            block_pages=self._kv.block_pages,
            parked_bytes=self._kv.max_hf_layer_bytes,
            attends_on_cpu=costs.attends_on_cpu and self._placement.has_offloaded_kv(),
            snapshots=job.snapshots,
            snapshots_turns=job.may_chat,
            num_sequence_caches=self._kv.num_sequence_caches,
            num_rollback_caches=self._kv.num_rollback_caches,
        )
        return ExecutionLayout(
            tiers=tuple(self._placement.slab_tiers),
            chunk_tokens=prefill.chunk.num_tokens,
            chunks_per_pass=prefill.chunks_per_step,
            pass_tokens=prefill.fastest_step(costs, job).step_tokens,
            ram_slots=slots[Tier.RAM],
            vram_slots=slots[Tier.VRAM],
            slot_bytes=self._slot_bytes,
            io=io,
            kv=kv_layout,
            depth=job.depth,
            is_served=job.is_served,
            cpu_tokens=costs.cpu_tokens,
            guesses=verify_costs,
            ram_experts=self._placement.expert_pools[Tier.RAM],
            vram_experts=self._placement.expert_pools[Tier.VRAM],
        )

    def _peak(self, parts: Sequence[MemoryItem]) -> MemoryUsage:
        return MemoryUsage(
            ram=max(total(parts, Tier.RAM), self._overheads.startup_peak_bytes),
            vram=(total(parts, Tier.VRAM),) if self._hardware.gpu else (),
            disk=self._placement.scratch_bytes(with_weights=self._job.uses_scratch),
        )

    def _minimum(self) -> MemoryUsage:
        overheads = self._overheads
        ram_bytes = max(self._min_bytes[Tier.RAM], overheads.startup_peak_bytes)
        vram_bytes = self._min_bytes[Tier.VRAM]
        return MemoryUsage(
            ram=overheads.with_margin(ram_bytes),
            vram=(overheads.with_margin(vram_bytes),) if self._hardware.gpu else (),
            disk=self._min_disk_bytes,
        )
