"""What the planner decides."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from outsize.planner.inputs import MemoryUsage, ShardSpec

PAGE_BYTES = 4096  # a direct read or write starts and ends on a multiple of this


class Tier(StrEnum):
    VRAM = "vram"
    RAM = "ram"
    DISK = "disk"


class MemoryItem(NamedTuple):
    tier: Tier
    name: str
    num_bytes: int


def total(parts: Sequence[MemoryItem], tier: Tier) -> int:
    return sum(part.num_bytes for part in parts if part.tier is tier)


def merged(parts: Sequence[MemoryItem]) -> tuple[MemoryItem, ...]:
    totals: dict[tuple[Tier, str], int] = {}
    for tier, name, num_bytes in parts:
        totals[tier, name] = totals.get((tier, name), 0) + num_bytes
    return tuple(MemoryItem(*key, num_bytes) for key, num_bytes in totals.items() if num_bytes)


class KVPoolSpec(NamedTuple):
    """The KV pages of the layers that have one window."""

    num_pages: int
    drops: bool
    """Whether pages are freed as the window passes them."""


@dataclass(frozen=True)
class KVLayout:
    tiers: tuple[Tier, ...]
    """Of each layer."""
    pools: dict[int | None, KVPoolSpec]
    block_pages: int
    """How many spilled pages attention takes at a time."""
    parked_bytes: int
    """The largest layer of one sequence's own cache."""
    attends_on_cpu: bool
    snapshots: bool


@dataclass(frozen=True)
class VerifyCosts:
    """What guesses cost: the seconds of a pass of each size that there is memory for."""

    cold: dict[int, float]
    warm: dict[int, float]
    """With the streamed weights in the page cache."""
    draft_seconds: float | None


@dataclass(frozen=True)
class ExecutionLayout:
    """The decisions that the job carries out."""

    tiers: tuple[Tier, ...] = field(repr=False)
    """Of each slab."""
    chunk_tokens: int
    chunks_per_pass: int
    """With more than one, a block's weights are held until every chunk has passed it."""
    pass_tokens: int
    """The tokens that a pass is filled up to, when there are answers in it."""
    ram_slots: int
    vram_slots: int
    slot_bytes: int
    io: str
    """`auto` starts with the page cache, and leaves it if the weights do not stay there."""
    kv: KVLayout = field(repr=False)
    depth: int = 1
    """How many passes are under way at once."""
    is_served: bool = False
    members: tuple["RankPlan", ...] = field(default=(), repr=False)
    """With several ranks, each one's own plan. They agree in how a pass is made up."""
    cpu_tokens: int = 0
    """Beside a GPU, the largest pass in which the CPU multiplies the weights that are in RAM."""
    guesses: VerifyCosts | None = field(default=None, repr=False)
    draft: "Plan | None" = field(default=None, repr=False)


class RankPlan(NamedTuple):
    shard_spec: ShardSpec
    host: int
    plan: "Plan"


@dataclass(frozen=True)
class Plan:
    """Where every byte of a job goes. One that does not fit describes the job at its `minimum`."""

    fits: bool
    parameters: int
    weights_bytes: int
    active_bytes: int
    """Of the weights that one token is multiplied by."""
    kv_bytes_per_token: int
    context_tokens: int
    prompt_tokens: int
    batch: int
    """How many sequences run at once."""
    budget: MemoryUsage
    planned_peak: MemoryUsage
    minimum: MemoryUsage
    first_token_seconds: float
    tokens_per_second: float
    """Of one answer once it has begun or, for several, of the whole job with its prompts."""
    bottleneck: str
    parts: tuple[MemoryItem, ...]
    layout: ExecutionLayout
    download_bytes: int = 0
    command: str = ""
    ranks: int = 1
    parallel: str = "none"
    """`tensor` or `pipeline` on several ranks. `parts` then has all VRAM, and the fullest host's RAM and disk."""
    tokens_per_pass: float = 1.0
    """What a draft is expected to yield. `tokens_per_second` counts on it."""
