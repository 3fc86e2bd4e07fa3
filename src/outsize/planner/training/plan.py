"""The inputs and outputs of the training planners.

An optimizer step's rows are split into passes, and a pass's rows into chunks. A pass goes forward
and then backward through the whole model, and all its chunks use a unit of weights while that unit
is loaded. A chunk is the micro-batch that the device computes at once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

from outsize.planner.hardware import Hardware
from outsize.planner.inputs import MemoryUsage
from outsize.planner.plan import PAGE_BYTES, MemoryItem, Tier
from outsize.utils.integers import ceil_div, round_up
from outsize.utils.units import MiB

# Master weights, gradients and AdamW's two moments are all float32.
FLOAT32_BYTES = 4

# A GPU's allocator rounds sizes up and splits blocks, so activations take this much more there.
_GPU_ALLOCATOR_FACTOR = 1.5

# Recurrent layers pad a row to a multiple of this.
_ROW_PADDING_TOKENS = 256

# What a worker thread moves at a time, on a CPU and on a GPU.
_PIECE_BYTES = (4 * MiB, 16 * MiB)


class StateKind(StrEnum):
    """What a unit keeps while it is not loaded, in the order in which they get the best tier."""

    MASTERS = "weights"
    MOMENTS = "moments"
    GRADIENTS = "gradients"
    INPUTS = "block inputs"
    FROZEN = "frozen weights"


def whole_pages(num_bytes: int) -> int:
    """Round a size up to whole pages, as direct reads and writes need."""
    return round_up(num_bytes, PAGE_BYTES)


def piece_bytes(hardware: Hardware) -> int:
    """Return how much of the training state a worker thread moves at a time."""
    cpu_bytes, gpu_bytes = _PIECE_BYTES
    return gpu_bytes if hardware.gpu else cpu_bytes


def expanded_values(piece_bytes: int, on_gpu: bool) -> int:
    """Return how many quantized weights a worker thread dequantizes at a time.

    They are few on a CPU, to stay in its caches, and many on a GPU, to save kernel launches.
    """
    return piece_bytes if on_gpu else piece_bytes // 8


@dataclass(frozen=True)
class UnitShape:
    """The size of a unit: weights that are loaded together.

    A unit is a block, some rows of an embedding or of the head, or all that is left over.
    """

    num_trained: int
    """How many of its parameters are trained."""
    frozen_bytes: int
    """The size of its frozen weights in their tier, where quantized ones stay quantized."""
    loaded_bytes: int
    """The size of all its weights while they are loaded."""
    loads: int
    """How many times one pass loads it."""
    input_bytes: int = 0
    """The input that a block saves for the backward pass, for one row."""
    num_packed: int = 0
    """How many quantized weights are dequantized at each load."""
    output_bytes: int = 0
    """The outputs of matmuls that a block could save beside its input, for one row."""

    def bytes_of(self, kind: StateKind, pass_rows: int) -> int:
        """Return the size of one kind of the unit's state, in passes of `pass_rows` rows."""
        if kind is StateKind.INPUTS:
            return whole_pages(self.input_bytes * pass_rows)
        if kind is StateKind.FROZEN:
            return self.frozen_bytes
        if kind is StateKind.MOMENTS:
            return 2 * FLOAT32_BYTES * self.num_trained
        return FLOAT32_BYTES * self.num_trained


@dataclass(frozen=True)
class TrainShapes:
    """The sizes of a model in training, for one length of row."""

    parameters: int
    trained: int
    """How many parameters are trained."""
    dtype_bytes: int
    """The size of one value in the dtype that the model computes in."""
    units: tuple[UnitShape, ...]
    """Every unit. The first stays loaded throughout."""
    fixed_bytes: int
    """Buffers and frozen vectors, which stay on the device."""
    pass_row_bytes: int
    """What each row of a pass holds between blocks."""
    chunk_row_bytes: int
    """What each row of a chunk adds to that inside a block."""
    loss_bytes: int
    """The working memory of the loss."""
    flops_per_token: float
    spared_bytes: int = 0
    """What is saved by keeping frozen weights quantized."""
    keepable_flops_per_token: float = 0
    """The arithmetic that is not done again if the blocks keep their `output_bytes`."""

    def for_layout(self, layout: "TrainLayout") -> "TrainShapes":
        """Return the shapes with any outputs that the layout keeps counted among the inputs."""
        if not layout.keeps_outputs:
            return self
        units = [
            replace(unit, input_bytes=unit.input_bytes + unit.output_bytes, output_bytes=0)
            for unit in self.units
        ]
        return replace(
            self,
            units=tuple(units),
            flops_per_token=self.flops_per_token - self.keepable_flops_per_token,
            keepable_flops_per_token=0,
        )

    @property
    def is_packed(self) -> bool:
        """Whether any weights are quantized. Ranks then replicate the model instead of sharding."""
        return any(unit.num_packed for unit in self.units)

    @property
    def blocks(self) -> list[UnitShape]:
        """The units that are blocks of the model."""
        return [unit for unit in self.units if unit.input_bytes]

    def chunk_bytes(self, chunk_rows: int) -> int:
        """Return the peak that one chunk adds, in a block or in the loss."""
        return max(chunk_rows * self.chunk_row_bytes, self.loss_bytes)

    def working_bytes(self, chunk_rows: int, pass_rows: int, on_gpu: bool) -> int:
        """Return the peak of a pass's activations on the device."""
        num_bytes = pass_rows * self.pass_row_bytes + self.chunk_bytes(chunk_rows)
        return int(num_bytes * _GPU_ALLOCATOR_FACTOR) if on_gpu else num_bytes


@dataclass(frozen=True)
class TrainJob:
    """The size of an optimizer step, and the ranks that share it."""

    rows: int
    """The rows of one step, over all ranks."""
    seq_len: int
    ranks: int = 1
    local_ranks: int = 1
    """How many of the ranks are on each host."""
    split: tuple[int, int] | None = None
    """The rows of a chunk and of a pass to keep if they fit, as when a run resumes.

    Another split would round differently, and draw other dropout masks.
    """
    is_dpo: bool = False
    """Whether rows come in pairs that share a pass, after a forward pass of the reference model."""

    @property
    def min_pass_rows(self) -> int:
        """The number of which the rows of every pass are a multiple."""
        return 2 if self.is_dpo else 1

    @property
    def rows_per_rank(self) -> int:
        """The most rows that one rank has in a step."""
        return round_up(ceil_div(self.rows, self.ranks), self.min_pass_rows)

    def candidate_splits(self) -> list[tuple[int, int]]:
        """Return the rows of a chunk and of a pass for each split to try, smallest first."""
        multiple = self.min_pass_rows
        pass_sizes = [multiple * size for size in _even_part_sizes(self.rows_per_rank // multiple)]
        return [
            (chunk_rows, pass_rows)
            for pass_rows in pass_sizes
            for chunk_rows in _even_part_sizes(pass_rows)
        ]


def _even_part_sizes(num_rows: int) -> list[int]:
    """Return the size of the largest part when rows are split evenly in 1, 2, 3, 4, 6, 8..."""
    sizes = set()
    for power in range(num_rows.bit_length() + 1):
        sizes.add(ceil_div(num_rows, 2**power))
        sizes.add(ceil_div(num_rows, 3 * 2**power))
    return sorted(sizes)


@dataclass(frozen=True)
class TrainLayout:
    """The decisions that the trainer carries out."""

    chunk_rows: int
    pass_rows: int
    tiers: tuple[Mapping[StateKind, Tier], ...] = field(default=(), repr=False)
    """For each unit, the tier of each kind of its state."""
    bays: int = 0
    """How many unit buffers there are. With two, units move while the device computes."""
    workers: int = 0
    """How many threads move the state between tiers."""
    reserve_bytes: int = 0
    """The RAM that freed memory, which is kept for reuse, must leave for the next matmul."""
    keeps_outputs: bool = False
    """Whether blocks save their matmuls' outputs, so that only the rest is recomputed."""
    offloaded_units: frozenset[int] = field(default=frozenset(), repr=False)
    """The indices of the units whose shards the ranks keep in RAM instead of VRAM."""

    @property
    def offloads(self) -> bool:
        """Whether sharded ranks keep any of their shards in RAM instead of VRAM."""
        return bool(self.offloaded_units)


@dataclass(frozen=True)
class TrainPlan:
    """Where every byte of training goes. Its RAM is that of a host, and its VRAM that of a GPU."""

    fits: bool
    parameters: int
    trained_parameters: int
    weights_bytes: int
    batch: int
    """The rows of one optimizer step, or with DPO its pairs of rows, over all ranks."""
    seq_len: int
    ranks: int
    budget: MemoryUsage
    planned_peak: MemoryUsage
    minimum: MemoryUsage
    """The smallest budget that the job fits in."""
    step_seconds: float
    tokens_per_second: float
    written_bytes_per_step: int
    """What a host writes to its disk in a step."""
    read_bytes_per_step: int
    """What a host reads from its disk in a step."""
    bottleneck: str
    parts: tuple[MemoryItem, ...]
    """The memory breakdown."""
    layout: TrainLayout
    download_bytes: int = 0
    command: str = ""
    """The command line that runs the job."""

    @classmethod
    def for_job(
        cls,
        shapes: TrainShapes,
        job: TrainJob,
        *,
        budget: MemoryUsage,
        planned_peak: MemoryUsage,
        step_seconds: float,
        **other_fields: Any,
    ) -> Self:
        """Make a plan, filling in the fields that follow from the model and the job."""
        return cls(
            fits=planned_peak.within(budget),
            parameters=shapes.parameters,
            trained_parameters=shapes.trained,
            weights_bytes=shapes.parameters * shapes.dtype_bytes - shapes.spared_bytes,
            batch=job.rows // job.min_pass_rows,
            seq_len=job.seq_len,
            ranks=job.ranks,
            budget=budget,
            planned_peak=planned_peak,
            step_seconds=step_seconds,
            tokens_per_second=job.rows * job.seq_len / step_seconds,
            **other_fields,
        )

    @property
    def checkpoint_bytes(self) -> int:
        """The size of a checkpoint: a master weight and two moments for each trained parameter."""
        return 3 * FLOAT32_BYTES * self.trained_parameters

    def rows_per_row(self, num_tokens: int) -> int:
        """Return how many rows of `num_tokens` take no more memory than one of `seq_len`."""
        return max(1, self.seq_len // round_up(num_tokens, _ROW_PADDING_TOKENS))
