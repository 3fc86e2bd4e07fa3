"""The planner's output: a `Plan` for the user to read, and the layout that the engine follows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from outsize.planner.inputs import MemoryUsage, ShardSpec

# A direct read or write of a file starts and ends on a multiple of this.
PAGE_BYTES = 4096


class Tier(StrEnum):
    """A kind of storage, from the fastest to the slowest."""

    VRAM = "vram"
    RAM = "ram"
    DISK = "disk"


class MemoryItem(NamedTuple):
    """One line of a plan's memory breakdown, such as the weights that are in RAM."""

    tier: Tier
    name: str
    num_bytes: int


def total(parts: Sequence[MemoryItem], tier: Tier) -> int:
    """Return the bytes of all the items that are in `tier`."""
    return sum(part.num_bytes for part in parts if part.tier is tier)


def runtime_vram_bytes(parts: Sequence[MemoryItem]) -> int:
    """Return the VRAM that a plan keeps for CUDA itself, which no tensor may take."""
    return total([part for part in parts if part.name == "runtime"], Tier.VRAM)


def merge_items(parts: Sequence[MemoryItem]) -> tuple[MemoryItem, ...]:
    """Add up the items that share a tier and a name, in order, and drop those that are empty."""
    sizes: dict[tuple[Tier, str], int] = {}
    for tier, name, num_bytes in parts:
        sizes[tier, name] = sizes.get((tier, name), 0) + num_bytes
    return tuple(
        MemoryItem(tier, name, num_bytes) for (tier, name), num_bytes in sizes.items() if num_bytes
    )


class KVPoolSpec(NamedTuple):
    """The pool of KV pages that the layers with the same attention window share."""

    num_pages: int
    drops: bool
    """Whether pages are freed as the window passes them."""


class ExpertPool(NamedTuple):
    """Slots of one size, which the experts of some layers share."""

    layers: tuple[int, ...]
    slot_bytes: int
    num_slots: int
    is_complete: bool = False
    """Whether each of those experts has a slot for good."""


@dataclass(frozen=True)
class KVLayout:
    """Where the KV cache is kept, and how its offloaded layers are read."""

    tiers: tuple[Tier, ...]
    """The tier of each layer."""
    pools: dict[int | None, KVPoolSpec]
    """The pools by attention window. None is that of the layers with full attention."""
    block_pages: int
    """How many offloaded pages attention takes at a time."""
    parked_bytes: int
    """The largest layer of one sequence's transformers cache."""
    attends_on_cpu: bool
    """Whether decoding attends to offloaded pages on the CPU, rather than send them to the GPU."""
    snapshots: bool
    """Whether copies of what is cached outside pages are kept, for prompts that start alike."""
    snapshots_turns: bool = False
    """Whether recurrent states are also kept at the end of each prompt, for a chat's next turn."""
    num_sequence_caches: int = 1
    """How many transformers caches, or slots of recurrent states, exist at once."""
    num_rollback_caches: int = 0
    """How many of those are for going back after rejected draft tokens."""


@dataclass(frozen=True)
class VerifyCosts:
    """The seconds that a forward step takes to verify draft tokens, by its number of tokens.

    Only the sizes that there is memory for are listed.
    """

    cold: dict[int, float]
    """The times when streamed weights are read from the disk."""
    warm: dict[int, float]
    """The times when streamed weights are in the page cache."""
    draft_seconds: float | None
    """The time of one step of the draft model, or None if there is no draft model."""
    uses_mtp: bool = False
    """Whether the draft model is the model's own head for multi-token prediction."""


@dataclass(frozen=True)
class ExecutionLayout:
    """The decisions that the engine carries out."""

    tiers: tuple[Tier, ...] = field(repr=False)
    """The tier of each slab."""
    chunk_tokens: int
    """The most tokens that go through the model together."""
    chunks_per_pass: int
    """The most chunks in a forward step. A block's weights are held until all have used them."""
    pass_tokens: int
    """The tokens that a forward step is filled up to, when some of its sequences are decoding."""
    ram_slots: int
    """The slots of the prefetch ring in RAM. Each holds one streamed slab."""
    vram_slots: int
    """The slots of the prefetch ring in VRAM."""
    slot_bytes: int
    io: str
    """How weights are read. `auto` uses the page cache until they fail to stay there."""
    kv: KVLayout = field(repr=False)
    depth: int = 1
    """How many forward steps are in flight at once."""
    is_served: bool = False
    """Whether requests arrive at any time, and get their pages as they grow."""
    members: tuple["RankPlan", ...] = field(default=(), repr=False)
    """With several ranks, each one's own plan. They agree on the size of a forward step."""
    cpu_tokens: int = 0
    """With a GPU, the largest step in which the CPU multiplies the weights that are in RAM."""
    guesses: VerifyCosts | None = field(default=None, repr=False)
    """What speculative decoding costs, or None if it is off."""
    draft: "Plan | None" = field(default=None, repr=False)
    """The plan of the draft model, if there is one."""
    ram_experts: tuple[ExpertPool, ...] = field(default=(), repr=False)
    """The cache of experts in RAM. Without one, missed experts stream through the ring."""
    vram_experts: tuple[ExpertPool, ...] = field(default=(), repr=False)
    has_mtp_head: bool = False
    """Whether the model is loaded with its head for multi-token prediction."""


class RankPlan(NamedTuple):
    """One rank's part of the model, the number of its host, and its own plan."""

    shard_spec: ShardSpec
    host: int
    plan: "Plan"


@dataclass(frozen=True)
class Plan:
    """Where every byte of an inference job goes, and how fast the job should run.

    A plan that does not fit describes the job at its `minimum`.
    """

    fits: bool
    parameters: int
    weights_bytes: int
    active_bytes: int
    """The bytes of weights that one token is multiplied by."""
    kv_bytes_per_token: int
    context_tokens: int
    prompt_tokens: int
    batch: int
    """How many sequences run at once."""
    budget: MemoryUsage
    planned_peak: MemoryUsage
    minimum: MemoryUsage
    """The smallest budget that the job fits in."""
    first_token_seconds: float
    tokens_per_second: float
    """The decoding speed of one sequence or, for several, of the whole job with its prompts."""
    bottleneck: str
    """What limits that speed, such as `disk` or `memory bandwidth`."""
    parts: tuple[MemoryItem, ...]
    """The memory breakdown. On several ranks: all VRAM, and the fullest host's RAM and disk."""
    layout: ExecutionLayout
    download_bytes: int = 0
    command: str = ""
    """The command line that runs the job."""
    ranks: int = 1
    parallel: str = "none"
    """How several ranks split the model: `tensor` or `pipeline`."""
    tokens_per_pass: float = 1.0
    """The tokens that a step should yield with a draft model. `tokens_per_second` counts on it."""
