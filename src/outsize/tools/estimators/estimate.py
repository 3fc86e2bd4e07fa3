"""What an engine is asked, and what it answers."""

from dataclasses import dataclass

from outsize.planner.catalog.dimensions import Dimensions
from outsize.planner.catalog.machines import Machine
from outsize.planner.inputs import MemoryUsage
from outsize.planner.plan import MemoryItem


@dataclass(frozen=True, kw_only=True)
class EngineQuery:
    """What is left out is the adviser's to choose."""

    model: Dimensions
    machine: Machine
    rows: int = 1
    prompt_tokens: int = 64
    """In training, the length of a row."""
    new_tokens: int = 512
    context_tokens: int | None = None
    dtype: str = "auto"
    ranks: int | None = None
    parallel: str = "auto"
    ram_bytes: int | None = None
    vram_bytes: int | None = None
    packs_kv: bool = False
    version: tuple[int, ...] | None = None
    trains: bool = False
    lora: int | None = None

    @property
    def usable_dtype(self) -> str:
        if self.dtype != "auto":
            return self.dtype
        lacks_bfloat16 = not all(card.supports_bfloat16 for card in self.machine.cards)
        return "float16" if self.model.dtype == "bfloat16" and lacks_bfloat16 else self.model.dtype

    @property
    def ram_budget(self) -> int:
        return self.machine.hardware.cpu.free_bytes if self.ram_bytes is None else self.ram_bytes


@dataclass(frozen=True, kw_only=True)
class EngineEstimate:
    """One that does not fit describes the job at its smallest."""

    fits: bool
    flags: str
    command: str
    weights_bytes: int
    """On all devices together."""
    kv_bytes_per_token: int
    context_tokens: int
    rows_at_once: int
    budget: MemoryUsage
    planned_peak: MemoryUsage
    minimum: MemoryUsage
    parts: tuple[MemoryItem, ...]
    """Of the fullest GPU, and of a host."""
    first_token_seconds: float
    tokens_per_second: float
    bottleneck: str
    notes: tuple[str, ...] = ()
    kv_cache_tokens: int | None = None


def roofline(question: EngineQuery, weights_bytes: int, at_once: int) -> tuple[float, float]:
    """The first token's seconds and then tokens a second, when `at_once` devices share each product."""
    model, hardware = question.model, question.machine.hardware
    processor = hardware.gpu or hardware.cpu
    reading = (
        weights_bytes * model.active_parameters / model.parameters / processor.memory_rate / at_once
    )
    arithmetic = 2 * model.active_parameters * question.rows / processor.flop_rate / at_once
    waiting = (
        2 * model.layers * hardware.link.latency_seconds if hardware.link and at_once > 1 else 0
    )
    first_seconds = max(reading, arithmetic * question.prompt_tokens) + waiting
    return first_seconds, question.rows / (max(reading, arithmetic) + waiting)
