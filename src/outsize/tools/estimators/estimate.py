"""The input and output of an estimate for another engine, and the speed model they share."""

from dataclasses import dataclass
from typing import NamedTuple

from outsize.planner.catalog.dimensions import Dimensions
from outsize.planner.catalog.machines import Machine
from outsize.planner.inputs import MemoryUsage
from outsize.planner.plan import MemoryItem


@dataclass(frozen=True, kw_only=True)
class EngineQuery:
    """A job to estimate. The estimator chooses whatever is None or `auto`."""

    model: Dimensions
    machine: Machine
    rows: int = 1
    """How many sequences the job has. In training, how many are in a step."""
    prompt_tokens: int = 64
    """The length of a prompt. In training, the length of a row."""
    new_tokens: int = 512
    context_tokens: int | None = None
    dtype: str = "auto"
    ranks: int | None = None
    parallel: str = "auto"
    ram_bytes: int | None = None
    """The budget for each host."""
    vram_bytes: int | None = None
    """The budget for each GPU."""
    packs_kv: bool = False
    """Whether the KV cache is quantized to 8 bits."""
    version: tuple[int, ...] | None = None
    """The engine's version, such as (0, 6)."""
    trains: bool = False
    lora: int | None = None
    """The rank of the LoRA adapter that is trained, or None to train the whole model."""

    @property
    def supports_bfloat16(self) -> bool:
        """Whether the machine computes in bfloat16, as one without GPUs does."""
        return all(gpu.supports_bfloat16 for gpu in self.machine.cards)

    @property
    def usable_dtype(self) -> str:
        """The dtype that was asked for, or else the model's own if the GPUs support it."""
        if self.dtype != "auto":
            return self.dtype
        if self.model.dtype == "bfloat16" and not self.supports_bfloat16:
            return "float16"
        return self.model.dtype

    @property
    def ram_budget_bytes(self) -> int:
        """The RAM budget that was given, or else all that a host has free."""
        return self.machine.hardware.cpu.free_bytes if self.ram_bytes is None else self.ram_bytes


@dataclass(frozen=True, kw_only=True)
class EngineEstimate:
    """How a job would run in an engine. One that does not fit describes it at its smallest."""

    fits: bool
    flags: str
    command: str
    weights_bytes: int
    """The weights on all devices together."""
    kv_bytes_per_token: int
    context_tokens: int
    rows_at_once: int
    budget: MemoryUsage
    planned_peak: MemoryUsage
    minimum: MemoryUsage
    parts: tuple[MemoryItem, ...]
    """The memory breakdown of the fullest GPU, and of a host."""
    first_token_seconds: float
    tokens_per_second: float
    bottleneck: str
    notes: tuple[str, ...] = ()
    kv_cache_tokens: int | None = None
    """What the engine's pool for the KV cache holds, if it has one."""
    is_offloaded: bool = False
    """Whether some of the model stays in RAM beside a GPU."""


class Speed(NamedTuple):
    """How fast a job prefills, and then decodes."""

    first_token_seconds: float
    tokens_per_second: float


def roofline(query: EngineQuery, weights_bytes: int, num_devices: int) -> Speed:
    """Estimate the speed when `num_devices` share each matmul.

    A forward step takes as long as the slower of reading its weights and doing its arithmetic.
    """
    model = query.model
    hardware = query.machine.hardware
    device = hardware.gpu or hardware.cpu

    active_bytes = weights_bytes * model.active_parameters / model.parameters
    reading_seconds = active_bytes / device.memory_rate / num_devices
    decode_flops = 2 * model.active_parameters * query.rows
    arithmetic_seconds = decode_flops / device.flop_rate / num_devices
    link_seconds = 0.0
    if hardware.link and num_devices > 1:  # Each block has two all-reduces.
        link_seconds = 2 * model.layers * hardware.link.latency_seconds

    prefill_seconds = max(reading_seconds, arithmetic_seconds * query.prompt_tokens) + link_seconds
    decode_seconds = max(reading_seconds, arithmetic_seconds) + link_seconds
    return Speed(prefill_seconds, query.rows / decode_seconds)
