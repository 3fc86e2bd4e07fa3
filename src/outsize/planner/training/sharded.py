"""Plans training under FSDP2.

A plan is for one host. Its ranks' RAM is added up, and each rank has a GPU to itself or none.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from itertools import chain

from outsize.planner.cost_model import Timing, slowest
from outsize.planner.hardware import Hardware
from outsize.planner.inputs import MemoryUsage, Overheads
from outsize.planner.placement import device_tier, spread_key
from outsize.planner.plan import MemoryItem, Tier, merge_items, total
from outsize.planner.training.costs import best_plan, compute_seconds, exchange_rate
from outsize.planner.training.plan import (
    FLOAT32_BYTES,
    StateKind,
    TrainJob,
    TrainLayout,
    TrainPlan,
    TrainShapes,
    UnitShape,
)
from outsize.utils.integers import ceil_div

# What passes through RAM for each trained parameter that is kept there: in the optimizer's update,
# and as each chunk's gradient is accumulated.
_UPDATE_TRAFFIC_BYTES = 32
_ACCUMULATION_TRAFFIC_BYTES = 12


def plan_sharded(
    shapes: TrainShapes,
    job: TrainJob,
    hardware: Hardware,
    overheads: Overheads,
    budget: MemoryUsage,
) -> TrainPlan:
    """Choose the size of a chunk and, on GPUs, which units' shards to offload to RAM.

    `overheads.runtime_bytes` is that of the whole host, and the other overheads are one rank's.
    """
    planner = _ShardedPlanner(shapes, job, hardware, overheads, budget)
    chunk_sizes = sorted(
        {rows for rows, _ in job.candidate_splits() if rows % job.min_pass_rows == 0}
    )
    if not hardware.gpu:
        resident = [planner.plan(rows, offloaded=frozenset()) for rows in chunk_sizes]
        return replace(best_plan(resident, job), minimum=resident[0].minimum)

    plans = [planner.fill_the_gpus(rows) for rows in chunk_sizes]
    best = best_plan(plans, job)
    if best.fits:
        # The least VRAM that works is that of offloading everything, if there is RAM for it.
        smallest = planner.plan(chunk_sizes[0], frozenset(range(len(shapes.units))))
        return replace(best, minimum=smallest.minimum if smallest.fits else plans[0].minimum)
    return best


def _offloading_order(shapes: TrainShapes) -> list[list[int]]:
    """Return the indices of the units that FSDP2 places together, in the order of offloading.

    The blocks that are offloaded are spread evenly, so that their transfers overlap with the work
    of the others. The root, which is all the weights outside the blocks, goes last.
    """
    blocks = [index for index, unit in enumerate(shapes.units) if unit.input_bytes]
    root = [index for index, unit in enumerate(shapes.units) if not unit.input_bytes]
    return [[index] for index in sorted(blocks, key=spread_key)] + [root]


@dataclass(frozen=True)
class _ShardedPlanner:
    """Works out the memory and the speed of any layout of one job."""

    shapes: TrainShapes
    job: TrainJob
    hardware: Hardware
    overheads: Overheads
    budget: MemoryUsage

    def fill_the_gpus(self, chunk_rows: int) -> TrainPlan:
        """Return the plan that offloads the least that makes the rest fit in VRAM, or else all."""
        groups = _offloading_order(self.shapes)

        def plan_offloading(num_groups: int) -> TrainPlan:
            return self.plan(chunk_rows, frozenset(chain(*groups[:num_groups])))

        def fits_vram(num_groups: int) -> bool:
            return plan_offloading(num_groups).planned_peak.vram[0] <= min(self.budget.vram)

        return plan_offloading(bisect_left(range(len(groups)), True, key=fits_vram))

    def plan(self, chunk_rows: int, offloaded: frozenset[int]) -> TrainPlan:
        """Return the plan for one layout. Under FSDP2, a pass is a single chunk."""
        layout = TrainLayout(chunk_rows=chunk_rows, pass_rows=chunk_rows, offloaded_units=offloaded)
        parts = [MemoryItem(Tier.RAM, "runtime", self.overheads.runtime_bytes)]
        for item in self._rank_items(layout):
            copies = self.job.local_ranks if item.tier is Tier.RAM else 1
            parts.append(item._replace(num_bytes=copies * item.num_bytes))

        peak = MemoryUsage(
            ram=max(total(parts, Tier.RAM), self.overheads.startup_peak_bytes),
            vram=(total(parts, Tier.VRAM),) * len(self.budget.vram),
        )
        timing = self._time_step(layout)
        return TrainPlan.for_job(
            self.shapes,
            self.job,
            budget=self.budget,
            planned_peak=peak,
            step_seconds=timing.seconds,
            minimum=MemoryUsage(self.overheads.with_margin(peak.ram), peak.vram),
            written_bytes_per_step=0,
            read_bytes_per_step=0,
            bottleneck=timing.bottleneck,
            parts=merge_items(parts),
            layout=layout,
        )

    def _units_by_tier(self, layout: TrainLayout) -> dict[Tier, list[UnitShape]]:
        units: dict[Tier, list[UnitShape]] = {}
        for index, unit in enumerate(self.shapes.units):
            tier = Tier.RAM if index in layout.offloaded_units else device_tier(self.hardware)
            units.setdefault(tier, []).append(unit)
        return units

    def _state_bytes(self, kind: StateKind, layout: TrainLayout) -> int:
        """Return the size of one kind of state for the whole model, before it is sharded."""
        return sum(unit.bytes_of(kind, layout.pass_rows) for unit in self.shapes.units)

    def _rank_items(self, layout: TrainLayout) -> list[MemoryItem]:
        """Return the memory of one rank, without the host's runtime."""
        device = device_tier(self.hardware)
        on_gpu = device is Tier.VRAM
        working_bytes = self.overheads.workspace_bytes + self.shapes.fixed_bytes
        working_bytes += self.shapes.working_bytes(layout.chunk_rows, layout.pass_rows, on_gpu)
        gathered_bytes = _gathered_bytes(self.shapes, self.job.ranks, on_gpu=on_gpu)
        staging_bytes = gathered_bytes // self.job.ranks if layout.offloads else 0
        items = [
            MemoryItem(Tier.VRAM, "runtime", self.overheads.gpu_context_bytes),
            MemoryItem(device, "working", working_bytes),
            MemoryItem(device, "read-ahead", gathered_bytes),
            MemoryItem(Tier.RAM, "read-ahead", staging_bytes),
            MemoryItem(device, StateKind.INPUTS.value, self._state_bytes(StateKind.INPUTS, layout)),
        ]
        for tier, units in self._units_by_tier(layout).items():
            for kind in StateKind:
                if kind is not StateKind.INPUTS:
                    num_bytes = sum(unit.bytes_of(kind, layout.pass_rows) for unit in units)
                    items.append(MemoryItem(tier, kind.value, ceil_div(num_bytes, self.job.ranks)))
        return items

    def _time_step(self, layout: TrainLayout) -> Timing:
        job = self.job
        hardware = self.hardware
        num_chunks = ceil_div(job.rows, job.ranks * layout.chunk_rows)
        # Each chunk gathers the weights twice, forward and backward, and reduces the gradients.
        weights_bytes = sum(unit.loaded_bytes for unit in self.shapes.units)
        gradient_bytes = self._state_bytes(StateKind.GRADIENTS, layout)
        sent_bytes = num_chunks * (2 * weights_bytes + gradient_bytes)
        times = {
            "arithmetic": compute_seconds(self.shapes, job, hardware, layout.chunk_rows),
            "communication": sent_bytes / exchange_rate(job, hardware),
        }
        # Only a GPU computes while it communicates.
        seconds = max(times.values()) if hardware.gpu else sum(times.values())

        units_in_ram = self._units_by_tier(layout).get(Tier.RAM, [])
        trained_in_ram = sum(unit.num_trained for unit in units_in_ram)
        bytes_per_parameter = _UPDATE_TRAFFIC_BYTES + _ACCUMULATION_TRAFFIC_BYTES * num_chunks
        host_share = job.local_ranks / job.ranks
        seconds += bytes_per_parameter * trained_in_ram * host_share / hardware.cpu.memory_rate
        return Timing(seconds, slowest(times))


def _gathered_bytes(shapes: TrainShapes, num_ranks: int, *, on_gpu: bool) -> int:
    """Return the peak of the unsharded weights and gradients that FSDP2 holds, with its buffers.

    The "root" is all the weights outside the blocks. Gradients are computed in the model's dtype,
    and reduced in float32.
    """
    root_units = [unit for unit in shapes.units if not unit.input_bytes]
    root_bytes = sum(unit.loaded_bytes for unit in root_units)
    root_trained = sum(unit.num_trained for unit in root_units)
    root_gradient_bytes = shapes.dtype_bytes * root_trained
    root_reduce_bytes = FLOAT32_BYTES * root_trained

    block_bytes = max(block.loaded_bytes for block in shapes.blocks)
    block_trained = max(block.num_trained for block in shapes.blocks)
    block_gradient_bytes = shapes.dtype_bytes * block_trained
    block_reduce_bytes = FLOAT32_BYTES * block_trained

    send_copies = 1 if on_gpu else 2  # Gloo copies whatever it sends.

    # In the backward pass: this block and the next, its gradient, and the last one's on its way.
    backward_bytes = 2 * block_bytes + block_gradient_bytes + block_reduce_bytes
    if on_gpu:  # The streams that gather and reduce each keep one more.
        backward_bytes += block_bytes + block_reduce_bytes
    reducing_bytes = block_bytes + send_copies * block_reduce_bytes
    gathering_bytes = 3 * block_bytes
    peak_in_blocks = root_bytes + root_gradient_bytes
    peak_in_blocks += max(backward_bytes, reducing_bytes, gathering_bytes)

    # At the start the root is gathered, and at the end its gradient is summed, copied and sent.
    peak_at_root = block_bytes + block_reduce_bytes
    peak_at_root += max(
        (1 + send_copies) * root_bytes,
        root_bytes + 3 * root_gradient_bytes,
        root_gradient_bytes + send_copies * root_reduce_bytes,
    )

    reduced_shard_bytes = max(root_reduce_bytes, block_reduce_bytes) // num_ranks
    return max(peak_in_blocks, peak_at_root) + reduced_shard_bytes
