"""What the planners of training are told, and what they decide."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

from outsize.planner.hardware import Hardware
from outsize.planner.inputs import MemoryUsage
from outsize.planner.plan import PAGE_BYTES, MemoryItem, Tier
from outsize.utils.units import MiB

_NEAR_ENOUGH = 1.02
_GPU_SLACK = 1.5
_PADDED_TOKENS = 256
_PIECE_BYTES = 4 * MiB, 16 * MiB  # on a CPU and on a GPU
_HALF_SPEED_TOKENS = 32, 512  # a chunk of this size runs a CPU, or a GPU, at half its speed
_BLOCK_SECONDS = 0.004  # of Python, for a chunk's three trips through a block
_CPU_CHUNK_TOKENS = 512  # a larger one leaves the caches, and gains nothing
_NETWORK_RATE = 12.5e9  # between hosts, which is not measured
_OTHER_WORK = 1.3  # a step's time over that of its products


class StateKind(StrEnum):
    """What a unit keeps between its visits, in the order in which they are given the nearest tier."""

    MASTERS = "weights"
    MOMENTS = "moments"
    GRADIENTS = "gradients"
    INPUTS = "block inputs"
    FROZEN = "frozen weights"


def whole_pages(num_bytes: int) -> int:
    return -(-num_bytes // PAGE_BYTES) * PAGE_BYTES


def piece_bytes(hardware: Hardware) -> int:
    """How much a worker moves at a time."""
    return _PIECE_BYTES[bool(hardware.gpu)]


def expanded_values(piece_bytes: int, on_gpu: bool) -> int:
    """How many packed values a worker expands at a time: a few for a CPU's caches, and many for a GPU's launches."""
    return piece_bytes if on_gpu else piece_bytes // 8


@dataclass(frozen=True)
class UnitShape:
    """Weights that are loaded together: a block, some rows of an embedding or head, or all that is left over."""

    num_trained: int
    frozen_bytes: int
    """In their home, where packed weights stay packed."""
    loaded_bytes: int
    loads: int
    """In one pass."""
    input_bytes: int = 0
    """That a block saves for one row."""
    num_packed: int = 0
    """The values that are expanded at each load."""

    def bytes_of(self, kind: StateKind, pass_rows: int) -> int:
        if kind is StateKind.INPUTS:
            return whole_pages(self.input_bytes * pass_rows)
        return (
            self.frozen_bytes
            if kind is StateKind.FROZEN
            else (8 if kind is StateKind.MOMENTS else 4) * self.num_trained
        )


@dataclass(frozen=True)
class TrainShapes:
    """A model, for one length of row."""

    parameters: int
    trained: int
    dtype_bytes: int
    units: tuple[UnitShape, ...]
    """The first stays loaded throughout."""
    fixed_bytes: int
    """Buffers and frozen vectors, which stay beside the processor."""
    pass_row_bytes: int
    """What each row of a pass holds between blocks."""
    chunk_row_bytes: int
    """And what each row of a chunk adds inside one."""
    loss_bytes: int
    flops_per_token: float
    spared_bytes: int = 0
    """By keeping frozen weights packed."""

    @property
    def is_packed(self) -> bool:
        """Several ranks then each stream the whole model, and otherwise shard it."""
        return any(unit.num_packed for unit in self.units)

    def chunk_bytes(self, chunk_rows: int) -> int:
        return max(chunk_rows * self.chunk_row_bytes, self.loss_bytes)

    def working_bytes(self, chunk_rows: int, pass_rows: int, on_gpu: bool) -> int:
        """A GPU's allocator rounds sizes up and splits blocks."""
        num_bytes = pass_rows * self.pass_row_bytes + self.chunk_bytes(chunk_rows)
        return int(num_bytes * _GPU_SLACK) if on_gpu else num_bytes

    @property
    def blocks(self) -> list[UnitShape]:
        return [unit for unit in self.units if unit.input_bytes]


@dataclass(frozen=True)
class TrainJob:
    rows: int
    """Of one step, over all ranks."""
    seq_len: int
    ranks: int = 1
    local_ranks: int = 1
    split: tuple[int, int] | None = None
    """The rows of a chunk and of a pass to keep if they fit, since another split rounds and drops out differently."""

    @property
    def own_rows(self) -> int:
        """The most that a rank has."""
        return -(-self.rows // self.ranks)

    def splits(self) -> list[tuple[int, int]]:
        """For each number of passes, and of chunks in them, the most even."""
        return [
            (chunk_rows, rows)
            for rows in _even_parts(self.own_rows)
            for chunk_rows in _even_parts(rows)
        ]


def _even_parts(rows: int) -> list[int]:
    counts = [count for power in range(rows.bit_length() + 1) for count in (1 << power, 3 << power)]
    return sorted({-(-rows // count) for count in counts})


@dataclass(frozen=True)
class TrainLayout:
    chunk_rows: int
    pass_rows: int
    tiers: tuple[Mapping[StateKind, Tier], ...] = field(default=(), repr=False)
    """Of each unit."""
    bays: int = 0
    """With two, one unit is fetched and another put away while the processor works."""
    workers: int = 0
    reserve_bytes: int = 0
    """Of RAM, that freed memory must leave for the next product."""
    offloads: bool = False
    """Whether the ranks keep their shards in RAM instead of VRAM."""


@dataclass(frozen=True)
class TrainPlan:
    """Where every byte of training goes. RAM is a host's, and VRAM a GPU's."""

    fits: bool
    parameters: int
    trained_parameters: int
    weights_bytes: int
    batch: int
    seq_len: int
    ranks: int
    budget: MemoryUsage
    planned_peak: MemoryUsage
    minimum: MemoryUsage
    step_seconds: float
    tokens_per_second: float
    written_bytes_per_step: int
    read_bytes_per_step: int
    bottleneck: str
    parts: tuple[MemoryItem, ...]
    layout: TrainLayout
    download_bytes: int = 0
    command: str = ""

    @classmethod
    def of(
        cls,
        shapes: TrainShapes,
        job: TrainJob,
        budget: MemoryUsage,
        peak: MemoryUsage,
        seconds: float,
        **others: Any,
    ) -> Self:
        """Fills in the fields that follow from these."""
        return cls(
            fits=peak.within(budget),
            parameters=shapes.parameters,
            trained_parameters=shapes.trained,
            weights_bytes=shapes.parameters * shapes.dtype_bytes - shapes.spared_bytes,
            batch=job.rows,
            seq_len=job.seq_len,
            ranks=job.ranks,
            budget=budget,
            planned_peak=peak,
            step_seconds=seconds,
            tokens_per_second=job.rows * job.seq_len / seconds,
            **others,
        )

    @property
    def checkpoint_bytes(self) -> int:
        """A master weight and two moments for each trained parameter."""
        return 12 * self.trained_parameters

    def rows_per_row(self, num_tokens: int) -> int:
        """How many shorter rows take no more memory than a planned one. Recurrent layers pad theirs."""
        return max(1, self.seq_len // (-(-num_tokens // _PADDED_TOKENS) * _PADDED_TOKENS))


def compute_seconds(
    shapes: TrainShapes, job: TrainJob, hardware: Hardware, chunk_rows: int
) -> float:
    """Of one rank's step, if it never had to wait."""
    rows, chunk_tokens = job.own_rows, chunk_rows * job.seq_len
    rate = hardware.gpu.flop_rate if hardware.gpu else hardware.cpu.flop_rate / job.local_ranks
    chunk_tokens = chunk_tokens if hardware.gpu else min(chunk_tokens, _CPU_CHUNK_TOKENS)
    rate *= chunk_tokens / (chunk_tokens + _HALF_SPEED_TOKENS[bool(hardware.gpu)])
    products = _OTHER_WORK * shapes.flops_per_token * rows * job.seq_len / rate
    python = _BLOCK_SECONDS * len(shapes.blocks) * -(-rows // chunk_rows)
    return max(products, python) if hardware.gpu else products + python


def exchange_rate(job: TrainJob, hardware: Hardware) -> float:
    """At which the ranks sum or gather bytes."""
    rate = hardware.gpu.feed_rate if hardware.gpu else hardware.cpu.feed_rate / job.local_ranks**2
    return rate if job.ranks == job.local_ranks else min(rate, _NETWORK_RATE)


def best_plan(plans: list[TrainPlan], job: TrainJob) -> TrainPlan:
    """Of those about as fast as any, the one that wears the disk least. The first must be the smallest."""
    fitting = [plan for plan in plans if plan.fits]
    fitting = [
        plan for plan in fitting if (plan.layout.chunk_rows, plan.layout.pass_rows) == job.split
    ] or fitting
    if not fitting:
        return plans[0]
    fastest = min(plan.step_seconds for plan in fitting)
    quick = (plan for plan in fitting if plan.step_seconds <= fastest * _NEAR_ENOUGH)
    return min(quick, key=lambda plan: (plan.written_bytes_per_step >> 26, plan.step_seconds))
