"""Plans streamed training: tries each way to split a step, and gives what is left to the state.

Several ranks each hold all of it, and share their host's RAM and disk evenly.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from outsize.planner.hardware import Hardware
from outsize.planner.inputs import MemoryUsage, Overheads
from outsize.planner.placement import spread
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
    expanded_values,
    piece_bytes,
)
from outsize.utils.units import MiB

PIECES_PER_WORKER = 4  # a master weight, its two moments and its gradient
_CONVEYORS = (1, 1), (2, 2), (2, 4)  # bays and workers
_WRITE_SHARE = 0.6  # of the speed at which a disk reads
_FORWARD_SHARE = 0.27
_EXPANSION_BYTES = (
    16  # for each value: its float32, and the temporaries that `Packing.decode` is allowed
)
_EXPANSION_TRAFFIC_BYTES = 24  # and what passes through memory for it

Homes = Sequence[Mapping[StateKind, Tier]]


def plan_streamed(
    shapes: TrainShapes,
    job: TrainJob,
    hardware: Hardware,
    overheads: Overheads,
    budget: MemoryUsage,
) -> TrainPlan:
    layouts = [
        TrainLayout(*split, (), *prefetcher) for split in job.splits() for prefetcher in _CONVEYORS
    ]
    plans = [_plan(shapes, job, hardware, overheads, budget, layout) for layout in layouts]
    return replace(best_plan(plans, job), minimum=plans[0].minimum)


def _essentials(
    shapes: TrainShapes,
    job: TrainJob,
    hardware: Hardware,
    overheads: Overheads,
    layout: TrainLayout,
) -> list[MemoryItem]:
    """Of one rank, without the host's runtime."""
    near, (outer, *units) = Tier.VRAM if hardware.gpu else Tier.RAM, shapes.units
    bay_bytes = max(unit.loaded_bytes for unit in units)
    bay_bytes += sum(
        max(u.bytes_of(kind, layout.pass_rows) for u in units)
        for kind in (StateKind.GRADIENTS, StateKind.INPUTS)
    )
    working_bytes = shapes.working_bytes(layout.chunk_rows, layout.pass_rows, bool(hardware.gpu))
    staging_bytes = layout.workers * piece_bytes(hardware)
    max_packed = max(unit.num_packed for unit in shapes.units)
    expanded = min(max_packed, expanded_values(piece_bytes(hardware), bool(hardware.gpu)))
    return [
        MemoryItem(Tier.VRAM, "runtime", overheads.gpu_context_bytes),
        MemoryItem(near, "working", overheads.workspace_bytes + working_bytes),
        # The reserve and, in all but the smallest plans, as much again for the holes that reused memory leaves.
        MemoryItem(Tier.RAM, "working", layout.reserve_bytes * layout.bays),
        MemoryItem(
            near, "working", shapes.fixed_bytes + outer.loaded_bytes + 4 * outer.num_trained
        ),
        MemoryItem(
            near, "working", piece_bytes(hardware) if job.ranks > 1 else 0
        ),  # in which gradients are summed
        MemoryItem(near, "read-ahead", layout.workers * expanded * _EXPANSION_BYTES),
        MemoryItem(near, "read-ahead", layout.bays * bay_bytes + PIECES_PER_WORKER * staging_bytes),
        MemoryItem(Tier.RAM, "read-ahead", staging_bytes if hardware.gpu else 0),
    ]


def _place(shapes: TrainShapes, pass_rows: int, room: dict[Tier, int]) -> Homes:
    tiers = [dict[StateKind, Tier]() for _ in shapes.units]
    order = sorted(range(len(tiers)), key=spread)
    for kind in StateKind:
        for index in order:
            num_bytes = shapes.units[index].bytes_of(kind, pass_rows)
            home = tiers[index][kind] = next(
                (tier for tier in room if num_bytes <= room[tier]), Tier.DISK
            )
            if home in room:
                room[home] -= num_bytes
    return tiers


def _traffic(
    shapes: TrainShapes, job: TrainJob, pass_rows: int, tiers: Homes
) -> Counter[tuple[Tier, str, bool]]:
    """The bytes that a step reads from and writes to each tier, and whether that is on the way forward."""
    moved, passes = Counter[tuple[Tier, str, bool]](), -(-job.own_rows // pass_rows)
    for unit, own in zip(shapes.units, tiers, strict=True):
        later_loads = (unit.loads - 1) * passes
        # Reads and writes on the way forward, and then on the way back.
        counts = {
            StateKind.MASTERS: (passes, 1, later_loads, 0),
            StateKind.MOMENTS: (1, 1, 0, 0),
            StateKind.GRADIENTS: (1, 0, passes - 1, passes),
            StateKind.INPUTS: (0, passes, passes, 0),
            StateKind.FROZEN: (passes, 0, later_loads, 0),
        }
        for kind, home in own.items():
            num_bytes = unit.bytes_of(kind, pass_rows)
            for index, count in enumerate(counts[kind]):
                moved[home, ("read", "write")[index % 2], index < 2] += count * num_bytes
    return moved


def _expansion_seconds(
    shapes: TrainShapes, job: TrainJob, hardware: Hardware, pass_rows: int
) -> float:
    num_values = -(-job.own_rows // pass_rows) * sum(
        unit.loads * unit.num_packed for unit in shapes.units
    )
    rate = hardware.gpu.memory_rate if hardware.gpu else hardware.cpu.memory_rate / job.local_ranks
    return num_values * _EXPANSION_TRAFFIC_BYTES / rate


def _step_seconds(
    moved: Counter[tuple[Tier, str, bool]],
    compute: float,
    job: TrainJob,
    hardware: Hardware,
    layout: TrainLayout,
) -> tuple[float, str]:
    limits, seconds = Counter[str](), 0.0
    for forward, share in ((True, _FORWARD_SHARE), (False, 1 - _FORWARD_SHARE)):
        disk_bytes = (
            moved[Tier.DISK, "read", forward] + moved[Tier.DISK, "write", forward] / _WRITE_SHARE
        )
        times = {
            "arithmetic": compute * share,
            "disk": job.local_ranks * disk_bytes / hardware.disk_rate,
        }
        if gpu := hardware.gpu:
            ways = [
                moved[Tier.RAM, way, forward] + moved[Tier.DISK, way, forward]
                for way in ("read", "write")
            ]
            times["the link to the GPU"] = (max(ways) + min(ways) / layout.workers) / gpu.feed_rate
        limit = max(times, key=times.__getitem__)
        limits[limit] += round(1000 * times[limit])
        hidden = 1 - 1 / (2 * layout.workers) if layout.bays > 1 else 0  # the share of the others
        seconds += sum(times.values()) - hidden * (sum(times.values()) - times[limit])
    return seconds, limits.most_common(1)[0][0]


def _plan(
    shapes: TrainShapes,
    job: TrainJob,
    hardware: Hardware,
    overheads: Overheads,
    budget: MemoryUsage,
    layout: TrainLayout,
) -> TrainPlan:
    layout = replace(
        layout, reserve_bytes=0 if hardware.gpu else shapes.chunk_bytes(layout.chunk_rows)
    )
    own, copies = _essentials(shapes, job, hardware, overheads, layout), job.local_ranks
    least = {
        Tier.VRAM: total(own, Tier.VRAM),
        Tier.RAM: overheads.runtime_bytes + copies * total(own, Tier.RAM),
    }
    room = {Tier.VRAM: max(0, min(budget.vram) - least[Tier.VRAM])} if budget.vram else {}
    tiers = _place(
        shapes, layout.pass_rows, room | {Tier.RAM: max(0, budget.ram - least[Tier.RAM]) // copies}
    )
    for unit, its_homes in zip(shapes.units, tiers, strict=True):
        own += [
            MemoryItem(home, kind.value, unit.bytes_of(kind, layout.pass_rows))
            for kind, home in its_homes.items()
        ]
    parts = [MemoryItem(Tier.RAM, "runtime", overheads.runtime_bytes)]
    parts += [
        MemoryItem(tier, name, n * (1 if tier is Tier.VRAM else copies)) for tier, name, n in own
    ]
    disk_bytes = total(
        [part for part in parts if part.name != StateKind.FROZEN], Tier.DISK
    )  # those are read in place
    disk_bytes += disk_bytes and disk_bytes // 500 + MiB
    ram_bytes, vram_bytes = (
        max(total(parts, Tier.RAM), overheads.startup_peak_bytes),
        total(parts, Tier.VRAM),
    )
    peak = MemoryUsage(ram_bytes, (vram_bytes,) * len(budget.vram), disk_bytes)
    min_ram_bytes = overheads.steady(max(least[Tier.RAM], overheads.startup_peak_bytes))
    all_bytes = copies * sum(
        unit.bytes_of(kind, 1)
        for unit in shapes.units
        for kind in StateKind
        if kind is not StateKind.FROZEN
    )
    moved = _traffic(shapes, job, layout.pass_rows, tiers)
    compute = compute_seconds(shapes, job, hardware, layout.chunk_rows)
    compute += _expansion_seconds(shapes, job, hardware, layout.pass_rows)
    seconds, limit = _step_seconds(moved, compute, job, hardware, layout)
    if job.ranks > 1:
        seconds += (
            8 * shapes.trained / exchange_rate(job, hardware)
        )  # each gradient goes out and comes back
    return TrainPlan.of(
        shapes,
        job,
        budget,
        peak,
        seconds,
        minimum=MemoryUsage(
            min_ram_bytes,
            (overheads.steady(least[Tier.VRAM]),) * len(budget.vram),
            all_bytes * 501 // 500 + MiB,
        ),
        written_bytes_per_step=copies
        * (moved[Tier.DISK, "write", True] + moved[Tier.DISK, "write", False]),
        read_bytes_per_step=copies
        * (moved[Tier.DISK, "read", True] + moved[Tier.DISK, "read", False]),
        bottleneck=limit,
        parts=merged(parts),
        layout=replace(layout, tiers=tuple(tiers)),
    )
