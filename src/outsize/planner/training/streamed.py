"""Plans streamed training, in which the device holds only a few units of the model at a time.

It tries each way to split a step, and gives the memory that is left to the training state. Several
ranks each hold the whole state, and share their host's RAM and disk evenly.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from outsize.planner.cost_model import Timing, slowest
from outsize.planner.hardware import Hardware
from outsize.planner.inputs import MemoryUsage, Overheads
from outsize.planner.placement import device_tier, spread_key, with_file_overhead
from outsize.planner.plan import MemoryItem, Tier, merge_items, total
from outsize.planner.training.costs import FORWARD_SHARE, best_plan, compute_seconds, exchange_rate
from outsize.planner.training.plan import (
    FLOAT32_BYTES,
    StateKind,
    TrainJob,
    TrainLayout,
    TrainPlan,
    TrainShapes,
    expanded_values,
    piece_bytes,
)
from outsize.utils.integers import ceil_div

# A worker thread holds a piece each of the master weights, their two moments and their gradient.
PIECES_PER_WORKER = 4

# The numbers of unit buffers and of worker threads that are tried, smallest first.
_PREFETCHER_SIZES = ((1, 1), (2, 2), (2, 4))

# A disk writes at this share of the speed at which it reads.
_DISK_WRITE_SHARE = 0.6

# The memory to dequantize one weight: its float32, and the temporaries that a decoder is allowed.
_DEQUANTIZE_BYTES = 16

# What passes through memory to dequantize one weight.
_DEQUANTIZE_TRAFFIC_BYTES = 24

# For each unit, the tier of each kind of its state.
_UnitTiers = Sequence[Mapping[StateKind, Tier]]


class _Traffic(NamedTuple):
    """The bytes that one rank reads from and writes to each tier, in one direction of a step."""

    read: Counter[Tier]
    written: Counter[Tier]


class _StateTotal(NamedTuple):
    """All the state of one kind that is in one tier."""

    tier: Tier
    kind: StateKind
    num_bytes: int
    reloaded_bytes: int
    """The same state, counted once for each time that a pass loads its unit after the first."""


def plan_streamed(
    shapes: TrainShapes,
    job: TrainJob,
    hardware: Hardware,
    overheads: Overheads,
    budget: MemoryUsage,
) -> TrainPlan:
    """Choose how to split a step, how far to prefetch, and the tier of all the training state."""
    # No GPU has been timed yet, so it is not known when keeping outputs would pay on one.
    may_keep_outputs = not hardware.gpu and any(
        unit.output_bytes > unit.input_bytes for unit in shapes.units
    )
    plans = []
    choices = product(_PREFETCHER_SIZES, (False, True) if may_keep_outputs else (False,))
    for (num_buffers, num_workers), keeps_outputs in choices:
        for chunk_rows, pass_rows in job.candidate_splits():
            layout = TrainLayout(
                chunk_rows=chunk_rows,
                pass_rows=pass_rows,
                bays=num_buffers,
                workers=num_workers,
                reserve_bytes=0 if hardware.gpu else shapes.chunk_bytes(chunk_rows),
                keeps_outputs=keeps_outputs,
            )
            planner = _StreamedPlanner(shapes.for_layout(layout), job, hardware, overheads, budget)
            plans.append(planner.plan(layout))
    return replace(best_plan(plans, job), minimum=plans[0].minimum)


@dataclass(frozen=True)
class _StreamedPlanner:
    """Works out the memory and the speed of any layout of one job."""

    shapes: TrainShapes
    job: TrainJob
    hardware: Hardware
    overheads: Overheads
    budget: MemoryUsage

    def plan(self, layout: TrainLayout) -> TrainPlan:
        """Place the state in the memory that `layout` leaves, and return the plan."""
        host_ranks = self.job.local_ranks
        fixed_items = self._fixed_items(layout)
        min_ram_bytes = self.overheads.runtime_bytes + host_ranks * total(fixed_items, Tier.RAM)
        min_vram_bytes = total(fixed_items, Tier.VRAM)

        room = {}
        if self.budget.vram:
            room[Tier.VRAM] = max(0, min(self.budget.vram) - min_vram_bytes)
        room[Tier.RAM] = max(0, self.budget.ram - min_ram_bytes) // host_ranks
        tiers = _place(self.shapes, layout.pass_rows, room)
        state = _add_up_state(self.shapes, layout.pass_rows, tiers)

        state_items = [MemoryItem(each.tier, each.kind.value, each.num_bytes) for each in state]
        parts = [MemoryItem(Tier.RAM, "runtime", self.overheads.runtime_bytes)]
        for item in fixed_items + state_items:
            copies = 1 if item.tier is Tier.VRAM else host_ranks
            parts.append(MemoryItem(item.tier, item.name, copies * item.num_bytes))

        forward, backward = _count_traffic(state, self._num_passes(layout))
        if self.job.is_dpo:
            forward.read.update(self._reference_reads(state, layout))
        timing = self._time_step(layout, forward, backward)
        written_bytes = forward.written[Tier.DISK] + backward.written[Tier.DISK]
        read_bytes = forward.read[Tier.DISK] + backward.read[Tier.DISK]
        return TrainPlan.for_job(
            self.shapes,
            self.job,
            budget=self.budget,
            planned_peak=self._peak(parts),
            step_seconds=timing.seconds,
            minimum=self._minimum(min_ram_bytes, min_vram_bytes),
            written_bytes_per_step=host_ranks * written_bytes,
            read_bytes_per_step=host_ranks * read_bytes,
            bottleneck=timing.bottleneck,
            parts=merge_items(parts),
            layout=replace(layout, tiers=tuple(tiers)),
        )

    def _num_passes(self, layout: TrainLayout) -> int:
        return ceil_div(self.job.rows_per_rank, layout.pass_rows)

    def _reference_reads(self, state: Sequence[_StateTotal], layout: TrainLayout) -> Counter[Tier]:
        """Return what DPO's reference model reads: the frozen weights, or else the files."""
        shapes = self.shapes
        pass_bytes = {each.tier: each.num_bytes for each in state if each.kind is StateKind.FROZEN}
        if not any(pass_bytes.values()):
            pass_bytes = {Tier.DISK: shapes.trained * shapes.dtype_bytes}
        num_passes = self._num_passes(layout)
        return Counter({tier: num_passes * num_bytes for tier, num_bytes in pass_bytes.items()})

    def _fixed_items(self, layout: TrainLayout) -> list[MemoryItem]:
        """Return what one rank needs wherever its state is, without the host's runtime."""
        device = device_tier(self.hardware)
        # RAM holds the reserve and, in all but the smallest layouts, as much again for the holes
        # that reused memory leaves.
        reserve_bytes = layout.reserve_bytes * layout.bays
        staging_bytes = layout.workers * piece_bytes(self.hardware) if self.hardware.gpu else 0
        return [
            MemoryItem(Tier.VRAM, "runtime", self.overheads.gpu_context_bytes),
            MemoryItem(device, "working", self._working_bytes(layout)),
            MemoryItem(Tier.RAM, "working", reserve_bytes),
            MemoryItem(device, "read-ahead", self._prefetch_bytes(layout)),
            MemoryItem(Tier.RAM, "read-ahead", staging_bytes),
        ]

    def _working_bytes(self, layout: TrainLayout) -> int:
        """Return the activations, and what stays on the device throughout."""
        shapes = self.shapes
        on_gpu = self.hardware.gpu is not None
        resident_unit = shapes.units[0]
        num_bytes = (
            self.overheads.workspace_bytes
            + shapes.working_bytes(layout.chunk_rows, layout.pass_rows, on_gpu)
            + shapes.fixed_bytes
            + resident_unit.loaded_bytes
            + resident_unit.bytes_of(StateKind.GRADIENTS, layout.pass_rows)
        )
        if self.job.ranks > 1:  # The ranks sum their gradients a piece at a time.
            num_bytes += piece_bytes(self.hardware)
        return num_bytes

    def _prefetch_bytes(self, layout: TrainLayout) -> int:
        """Return the unit buffers and the worker threads' memory, on the device."""
        streamed_units = self.shapes.units[1:]
        buffer_bytes = max(unit.loaded_bytes for unit in streamed_units)
        for kind in (StateKind.GRADIENTS, StateKind.INPUTS):
            buffer_bytes += max(unit.bytes_of(kind, layout.pass_rows) for unit in streamed_units)

        one_piece_bytes = piece_bytes(self.hardware)
        num_dequantized = min(
            max(unit.num_packed for unit in self.shapes.units),
            expanded_values(one_piece_bytes, on_gpu=self.hardware.gpu is not None),
        )
        worker_bytes = PIECES_PER_WORKER * one_piece_bytes + num_dequantized * _DEQUANTIZE_BYTES
        return layout.bays * buffer_bytes + layout.workers * worker_bytes

    def _peak(self, parts: Sequence[MemoryItem]) -> MemoryUsage:
        # Frozen weights are read in place, so they take no scratch space.
        scratch_bytes = total([part for part in parts if part.name != StateKind.FROZEN], Tier.DISK)
        return MemoryUsage(
            ram=max(total(parts, Tier.RAM), self.overheads.startup_peak_bytes),
            vram=(total(parts, Tier.VRAM),) * len(self.budget.vram),
            disk=with_file_overhead(scratch_bytes) if scratch_bytes else 0,
        )

    def _minimum(self, ram_bytes: int, vram_bytes: int) -> MemoryUsage:
        """Return the budget to state for so much memory, with all the state on disk."""
        overheads = self.overheads
        pass_rows = self.job.min_pass_rows
        state_bytes = 0
        for kind in StateKind:
            if kind is not StateKind.FROZEN:
                state_bytes += sum(unit.bytes_of(kind, pass_rows) for unit in self.shapes.units)
        return MemoryUsage(
            ram=overheads.with_margin(max(ram_bytes, overheads.startup_peak_bytes)),
            vram=(overheads.with_margin(vram_bytes),) * len(self.budget.vram),
            disk=with_file_overhead(self.job.local_ranks * state_bytes),
        )

    def _time_step(self, layout: TrainLayout, forward: _Traffic, backward: _Traffic) -> Timing:
        """Time a step. In each direction, the slowest resource partly hides the others."""
        arithmetic_seconds = compute_seconds(
            self.shapes, self.job, self.hardware, layout.chunk_rows
        )
        arithmetic_seconds += self._dequantize_seconds(layout)
        # With a single unit buffer, nothing moves while the device computes.
        hidden_share = 1 - 1 / (2 * layout.workers) if layout.bays > 1 else 0

        seconds = 0.0
        limiting_milliseconds: Counter[str] = Counter()
        for traffic, share in ((forward, FORWARD_SHARE), (backward, 1 - FORWARD_SHARE)):
            times = {"arithmetic": arithmetic_seconds * share}
            times |= self._transfer_seconds(traffic, layout)
            limit = slowest(times)
            limiting_milliseconds[limit] += round(1000 * times[limit])
            serial_seconds = sum(times.values())
            seconds += serial_seconds - hidden_share * (serial_seconds - times[limit])
        bottleneck, _ = limiting_milliseconds.most_common(1)[0]

        if self.job.ranks > 1:  # Each gradient goes out and comes back.
            exchanged_bytes = 2 * FLOAT32_BYTES * self.shapes.trained
            seconds += exchanged_bytes / exchange_rate(self.job, self.hardware)
        return Timing(seconds, bottleneck)

    def _transfer_seconds(self, traffic: _Traffic, layout: TrainLayout) -> dict[str, float]:
        """Return the time that `traffic` takes on the disk, and on the link to any GPU."""
        disk_bytes = traffic.read[Tier.DISK] + traffic.written[Tier.DISK] / _DISK_WRITE_SHARE
        times = {"disk": self.job.local_ranks * disk_bytes / self.hardware.disk_rate}
        if gpu := self.hardware.gpu:
            to_gpu_bytes = traffic.read[Tier.RAM] + traffic.read[Tier.DISK]
            from_gpu_bytes = traffic.written[Tier.RAM] + traffic.written[Tier.DISK]
            # With more workers, more of the lighter direction overlaps the heavier.
            lighter_bytes, heavier_bytes = sorted((to_gpu_bytes, from_gpu_bytes))
            link_bytes = heavier_bytes + lighter_bytes / layout.workers
            times["the link to the GPU"] = link_bytes / gpu.feed_rate
        return times

    def _dequantize_seconds(self, layout: TrainLayout) -> float:
        weights_per_pass = sum(unit.loads * unit.num_packed for unit in self.shapes.units)
        traffic_bytes = self._num_passes(layout) * weights_per_pass * _DEQUANTIZE_TRAFFIC_BYTES
        if self.hardware.gpu:
            return traffic_bytes / self.hardware.gpu.memory_rate
        return traffic_bytes / (self.hardware.cpu.memory_rate / self.job.local_ranks)


def _place(shapes: TrainShapes, pass_rows: int, room: dict[Tier, int]) -> _UnitTiers:
    """Put each unit's state in the first tier of `room` that has space for it, or else on disk.

    It uses up `room`, which has the free bytes of each tier.
    """
    tiers: list[dict[StateKind, Tier]] = [{} for _ in shapes.units]
    order = sorted(range(len(shapes.units)), key=spread_key)
    for kind in StateKind:
        for index in order:
            num_bytes = shapes.units[index].bytes_of(kind, pass_rows)
            tiers[index][kind] = _take_room(room, num_bytes)
    return tiers


def _take_room(room: dict[Tier, int], num_bytes: int) -> Tier:
    """Take `num_bytes` from the first tier that has them, and return that tier."""
    for tier, free_bytes in room.items():
        if num_bytes <= free_bytes:
            room[tier] -= num_bytes
            return tier
    return Tier.DISK


def _add_up_state(shapes: TrainShapes, pass_rows: int, tiers: _UnitTiers) -> list[_StateTotal]:
    """Add up the units' state by tier and kind, in the order in which each pair first appears."""
    sizes: dict[tuple[Tier, StateKind], int] = {}
    reloaded: dict[tuple[Tier, StateKind], int] = {}
    for unit, unit_tiers in zip(shapes.units, tiers, strict=True):
        for kind, tier in unit_tiers.items():
            key = (tier, kind)
            num_bytes = unit.bytes_of(kind, pass_rows)
            sizes[key] = sizes.get(key, 0) + num_bytes
            reloaded[key] = reloaded.get(key, 0) + (unit.loads - 1) * num_bytes
    return [
        _StateTotal(tier, kind, sizes[tier, kind], reloaded[tier, kind]) for tier, kind in sizes
    ]


def _count_traffic(state: Sequence[_StateTotal], num_passes: int) -> tuple[_Traffic, _Traffic]:
    """Return what a step moves in its forward passes, and in its backward passes.

    The optimizer updates a unit as the step's first forward pass loads it.
    """
    forward = _Traffic(read=Counter(), written=Counter())
    backward = _Traffic(read=Counter(), written=Counter())
    for tier, kind, num_bytes, reloaded_bytes in state:
        match kind:
            case StateKind.MASTERS:
                forward.read[tier] += num_passes * num_bytes
                forward.written[tier] += num_bytes
                backward.read[tier] += num_passes * reloaded_bytes
            case StateKind.MOMENTS:
                forward.read[tier] += num_bytes
                forward.written[tier] += num_bytes
            case StateKind.GRADIENTS:
                forward.read[tier] += num_bytes
                backward.read[tier] += (num_passes - 1) * num_bytes
                backward.written[tier] += num_passes * num_bytes
            case StateKind.INPUTS:
                forward.written[tier] += num_passes * num_bytes
                backward.read[tier] += num_passes * num_bytes
            case StateKind.FROZEN:
                forward.read[tier] += num_passes * num_bytes
                backward.read[tier] += num_passes * reloaded_bytes
    return forward, backward
