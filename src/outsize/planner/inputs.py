"""What the planner is told."""

from dataclasses import dataclass

from outsize.utils.units import MiB

# How much of torch's libraries a process maps depends on the page cache, and a stated minimum has to work next time.
_JITTER_SHARE = 0.03


@dataclass(frozen=True, slots=True)
class SlabShape:
    num_bytes: int
    num_weights: int
    share: float
    """Of tokens that are multiplied by it: 1 when dense, less for an expert, 0 for a table that is read by row."""


@dataclass(frozen=True)
class ChunkShape:
    """The memory of a chunk's forward pass, at the end of the longest context."""

    num_tokens: int
    working_bytes: int
    paused_bytes: int
    """What it keeps while it waits between two blocks."""


@dataclass(frozen=True)
class KVLayer:
    """One layer's cache: pages on the packed path, and `sequence_bytes` of the model's own on the others."""

    token_bytes: int = 0
    row_bytes: int = 0
    """What a token takes away from the processor."""
    window: int | None = None
    tally_bytes: int = 0
    """What eviction keeps beside the processor for each token."""
    sequence_bytes: int = 0


@dataclass(frozen=True)
class ShardSpec:
    """A rank's part of a model: some `blocks` of a pipeline, or else a slice of every one."""

    rank: int = 0
    ranks: int = 1
    blocks: range | None = None

    @property
    def is_slice(self) -> bool:
        return self.ranks > 1 and self.blocks is None


@dataclass(frozen=True)
class ModelShapes:
    """A model, or a rank's part of one, for one context length."""

    parameters: int
    weights_bytes: int
    slabs: tuple[SlabShape, ...]
    """In the order of a pass."""
    block_slabs: tuple[int, ...]
    """How many slabs each block has."""
    fixed_bytes: int
    """Norms, biases and other tensors that stay beside the processor whole."""
    kv_bytes_per_token: int
    kv_layers: tuple[KVLayer, ...]
    chunks: tuple[ChunkShape, ...]
    """The sizes to choose from, smallest first."""
    attention_flops: int
    """For one token looking at one earlier token, over all blocks."""
    unspilled_bytes: int = 0
    """Of each sequence's cache, that no layer accounts for."""
    sequence_bytes: int = 0
    """Working memory for each further sequence in a chunk."""
    layer_major: bool = True
    """Whether a pass can have several chunks."""
    exchanges: int = 0
    """How often a chunk waits for other ranks."""
    exchanged_bytes: int = 0
    """In all those, for each token."""
    block_bytes: tuple[int, ...] = ()
    suits_cpu: bool = True
    """Whether the CPU's kernels multiply its weights as they are stored."""

    @property
    def hf_cache_bytes(self) -> int:
        """Of one sequence, unless it is kept in pages."""
        is_paged = any(layer.token_bytes for layer in self.kv_layers)
        return (
            0
            if is_paged
            else self.unspilled_bytes + sum(layer.sequence_bytes for layer in self.kv_layers)
        )


@dataclass(frozen=True)
class InferenceJob:
    context_tokens: int
    """Of the longest sequence. The other lengths are of a usual one."""
    prompt_tokens: int
    io: str = "auto"
    uses_scratch: bool = False
    """Whether streamed weights have to be written to scratch space first."""
    new_tokens: int = 1
    rows: int = 1
    batch: int = 1
    """How many rows run at once. The planner chooses it."""
    kept_tokens: tuple[int, int] | None = None
    """With eviction, the most that any sequence keeps, and what a usual one does."""
    snapshots: bool = False
    """Whether to keep a copy of one cache, for prompts that start alike."""
    is_served: bool = False
    """Whether requests come at any time. They then take turns, and take their pages as they grow."""
    depth: int = 1
    """How many passes are under way at once, in different stages. The planner chooses it."""
    speculates: bool = False
    draft_seconds: float | None = None
    """For a step of the draft model, if there is one."""

    @property
    def caches(self) -> int:
        """Of a model that keeps its own. Guesses need a copy to go back to."""
        return self.batch + self.snapshots + self.speculates


@dataclass(frozen=True)
class Overheads:
    """What the process holds, or will, besides the model."""

    runtime_bytes: int
    """RAM for Python, torch, the tokenizer and text."""
    workspace_bytes: int
    """The kernels' scratch and the allocator's slack, beside the processor."""
    gpu_context_bytes: int = 0
    startup_peak_bytes: int = 0
    """The most RAM that getting this far has taken."""
    sequence_bytes: int = 0
    """RAM for each running sequence's tokens and text."""
    draft_ram_bytes: int = 0
    draft_vram_bytes: int = 0

    def steady(self, min_bytes: int) -> int:
        """A minimum that can be stated."""
        return -(-(min_bytes + int(_JITTER_SHARE * self.runtime_bytes)) // MiB) * MiB


@dataclass(frozen=True)
class MemoryUsage:
    """A budget or a peak, in bytes. `vram` has an entry for each GPU in use."""

    ram: int
    vram: tuple[int, ...] = ()
    disk: int = 0

    def within(self, budget: "MemoryUsage") -> bool:
        vram_fits = all(used <= limit for used, limit in zip(self.vram, budget.vram, strict=True))
        return self.ram <= budget.ram and vram_fits and self.disk <= budget.disk
