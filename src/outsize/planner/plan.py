"""What the planner decides."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from outsize.planner.inputs import Footprint


class Tier(StrEnum):
    VRAM = "vram"
    RAM = "ram"
    DISK = "disk"


class Part(NamedTuple):
    tier: Tier
    name: str
    num_bytes: int


@dataclass(frozen=True)
class Layout:
    """The decisions that the job carries out."""

    homes: tuple[Tier, ...] = field(repr=False)
    """Of each slab."""
    chunk_tokens: int
    chunks_per_pass: int
    """With more than one, a block's weights are held until every chunk has passed it."""
    ram_slots: int
    vram_slots: int
    slot_bytes: int
    io: str
    """`auto` starts with the page cache, and leaves it if the weights do not stay there."""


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
    budget: Footprint
    planned_peak: Footprint
    minimum: Footprint
    first_token_seconds: float
    tokens_per_second: float
    bottleneck: str
    parts: tuple[Part, ...]
    layout: Layout
    download_bytes: int = 0
    command: str = ""
