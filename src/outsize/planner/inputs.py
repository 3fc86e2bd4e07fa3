"""What the planner is told."""

from dataclasses import dataclass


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
class Shapes:
    """A model, for one context length."""

    parameters: int
    weights_bytes: int
    slabs: tuple[SlabShape, ...]
    """In the order of a pass."""
    block_slabs: tuple[int, ...]
    """How many slabs each block has."""
    fixed_bytes: int
    """Norms, biases and other tensors that stay beside the processor whole."""
    kv_bytes_per_token: int
    kv_bytes: int
    chunks: tuple[ChunkShape, ...]
    """The sizes to choose from, smallest first."""
    attention_flops: int
    """For one token looking at one earlier token, over all blocks."""


@dataclass(frozen=True)
class Job:
    context_tokens: int
    prompt_tokens: int
    io: str = "auto"
    uses_scratch: bool = False
    """Whether streamed weights have to be written to scratch space first."""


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


@dataclass(frozen=True)
class Footprint:
    """A budget or a peak, in bytes. `vram` has an entry for each GPU in use."""

    ram: int
    vram: tuple[int, ...] = ()
    disk: int = 0

    def within(self, budget: "Footprint") -> bool:
        vram_fits = all(used <= limit for used, limit in zip(self.vram, budget.vram, strict=True))
        return self.ram <= budget.ram and vram_fits and self.disk <= budget.disk
