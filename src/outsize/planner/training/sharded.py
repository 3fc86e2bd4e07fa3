"""Plans training under FSDP2, for one host: its ranks' RAM is summed, and each has a GPU to itself or none."""

from dataclasses import replace

from outsize.planner.hardware import Hardware
from outsize.planner.inputs import MemoryUsage, Overheads
from outsize.planner.plan import MemoryItem, Tier, merged, total
from outsize.planner.training.plan import (
    StateKind,
    TrainJob,
    TrainLayout,
    TrainPlan,
    TrainShapes,
    best_plan,
    compute_seconds,
    exchange_rate,
)

_UPDATE_BYTES = 32  # that pass through memory for each parameter


def plan_sharded(
    shapes: TrainShapes,
    job: TrainJob,
    hardware: Hardware,
    overheads: Overheads,
    budget: MemoryUsage,
) -> TrainPlan:
    """`overheads.runtime_bytes` is that of the whole host, and the others are one rank's."""
    sizes = sorted({chunk_rows for chunk_rows, _ in job.splits()})
    choices = (True, False) if hardware.gpu else (False,)
    layouts = [TrainLayout(rows, rows, offloads=offloads) for offloads in choices for rows in sizes]
    plans = [_plan(shapes, job, hardware, overheads, budget, layout) for layout in layouts]
    best, smallest = best_plan(plans, job), plans[0]
    if not best.fits and hardware.gpu and smallest.planned_peak.vram[0] <= budget.vram[0]:
        best = min(plans[:: len(sizes)], key=lambda plan: _excess_bytes(plan.planned_peak, budget))
    return replace(best, minimum=(smallest if best.fits else best).minimum)


def _excess_bytes(peak: MemoryUsage, budget: MemoryUsage) -> int:
    return max(0, peak.ram - budget.ram) + max(0, peak.vram[0] - budget.vram[0]) * len(peak.vram)


def _gathered_bytes(shapes: TrainShapes, ranks: int, on_gpu: bool) -> int:
    """The whole weights and gradients that FSDP2 holds at once, with its buffers for sending them."""
    others = [unit for unit in shapes.units if not unit.input_bytes]
    root_bytes, root_trained = (
        sum(unit.loaded_bytes for unit in others),
        sum(unit.num_trained for unit in others),
    )
    block_bytes, trained = (
        max(u.loaded_bytes for u in shapes.blocks),
        max(u.num_trained for u in shapes.blocks),
    )
    size, copies = shapes.dtype_bytes, 1 if on_gpu else 2  # Gloo copies whatever it sends
    # This block and the next, its gradient, and the last block's on its way. A GPU's streams each keep one more.
    held_bytes = 2 * block_bytes + (size + 4) * trained + on_gpu * (block_bytes + 4 * trained)
    in_blocks = (
        root_bytes
        + size * root_trained
        + max(held_bytes, block_bytes + 4 * copies * trained, 3 * block_bytes)
    )
    # At the start the root is gathered, and at the end its gradient is summed, copied and sent.
    at_root = max(
        (1 + copies) * root_bytes,
        root_bytes + 3 * size * root_trained,
        (size + 4 * copies) * root_trained,
    )
    return (
        max(in_blocks, at_root + 4 * trained + block_bytes)
        + 4 * max(root_trained, trained) // ranks
    )


def _plan(
    shapes: TrainShapes,
    job: TrainJob,
    hardware: Hardware,
    overheads: Overheads,
    budget: MemoryUsage,
    layout: TrainLayout,
) -> TrainPlan:
    gpu, rows = hardware.gpu, layout.chunk_rows
    near = Tier.VRAM if gpu else Tier.RAM
    home = Tier.RAM if layout.offloads else near
    sizes = {kind: sum(unit.bytes_of(kind, rows) for unit in shapes.units) for kind in StateKind}
    gathered_bytes = _gathered_bytes(shapes, job.ranks, bool(gpu))
    own = [
        MemoryItem(Tier.VRAM, "runtime", overheads.gpu_context_bytes),
        MemoryItem(
            near,
            "working",
            overheads.workspace_bytes
            + shapes.fixed_bytes
            + shapes.working_bytes(rows, rows, bool(gpu)),
        ),
        MemoryItem(near, "read-ahead", gathered_bytes),
        MemoryItem(Tier.RAM, "read-ahead", layout.offloads * gathered_bytes // job.ranks),
        MemoryItem(near, StateKind.INPUTS.value, sizes.pop(StateKind.INPUTS)),
        *(
            MemoryItem(home, kind.value, -(-num_bytes // job.ranks))
            for kind, num_bytes in sizes.items()
        ),
    ]
    parts = [
        MemoryItem(tier, name, n * (job.local_ranks if tier is Tier.RAM else 1))
        for tier, name, n in own
    ]
    parts.insert(0, MemoryItem(Tier.RAM, "runtime", overheads.runtime_bytes))
    ram_bytes = max(total(parts, Tier.RAM), overheads.startup_peak_bytes)
    peak = MemoryUsage(ram_bytes, (total(parts, Tier.VRAM),) * len(budget.vram))

    chunks = -(-job.rows // (job.ranks * rows))
    sent_bytes = chunks * (
        2 * sum(unit.loaded_bytes for unit in shapes.units) + sizes[StateKind.GRADIENTS]
    )
    times = {
        "arithmetic": compute_seconds(shapes, job, hardware, rows),
        "communication": sent_bytes / exchange_rate(job, hardware),
    }
    seconds = max(times.values()) if gpu else sum(times.values())
    if home is Tier.RAM:
        host_share = job.local_ranks / job.ranks
        seconds += (
            (_UPDATE_BYTES + 12 * chunks) * shapes.trained * host_share / hardware.cpu.memory_rate
        )
    return TrainPlan.of(
        shapes,
        job,
        budget,
        peak,
        seconds,
        minimum=MemoryUsage(overheads.steady(peak.ram), peak.vram),
        written_bytes_per_step=0,
        read_bytes_per_step=0,
        bottleneck=max(times, key=times.__getitem__),
        parts=merged(parts),
        layout=layout,
    )
