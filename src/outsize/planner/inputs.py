"""The planner's inputs: the shapes of a model, the job to run, and the process's overheads.

The "device" is the processor that runs the model: the GPU if there is one, and otherwise the CPU.
"""

from dataclasses import dataclass

from outsize.utils.integers import round_up
from outsize.utils.units import MiB

# A budget that no job can fill. A plan made with it shows all the memory that the job could use.
UNLIMITED_BYTES = 1 << 60

# How much of torch's libraries a process maps depends on the page cache, so the runtime's size
# varies by about this share between runs.
_RUNTIME_JITTER_SHARE = 0.03


@dataclass(frozen=True, slots=True)
class SlabShape:
    """The size of a slab: a piece of a weight matrix that is placed and read as a whole."""

    num_bytes: int
    num_weights: int
    share: float
    """The share of tokens that are multiplied by it.

    It is 1 for a matrix, and 0 for a table that is read by row.
    """


@dataclass(frozen=True)
class ExpertShape:
    """One layer's experts. The sizes are those of a single expert, with all its matrices."""

    num_experts: int
    share: float
    """The share of tokens that choose any one of them."""
    num_weights: int
    num_bytes: int
    packed_slot_bytes: int
    """What it takes in a cache that holds every expert."""
    padded_slot_bytes: int
    """What it takes in a cache that it may be read into directly."""
    max_slab_bytes: int
    """Its largest slab, if it has to stream through the prefetch ring."""

    @property
    def num_chosen(self) -> float:
        """How many of them a token chooses."""
        return self.num_experts * self.share


@dataclass(frozen=True)
class ChunkShape:
    """The memory that a chunk of tokens takes in the model, at the end of the longest context."""

    num_tokens: int
    working_bytes: int
    """The peak of its activations."""
    paused_bytes: int
    """What it keeps while it waits between two blocks."""


@dataclass(frozen=True)
class KVLayer:
    """The size of one layer's KV cache, or of one of its indexes or recurrent states.

    In the packed execution mode, keys and indexes are kept in pages and sized by the token, and a
    recurrent state takes `sequence_bytes`. In the other modes each sequence has a transformers
    cache, of which this layer takes `sequence_bytes`.
    """

    token_bytes: int = 0
    """What a token takes in a page on the device."""
    row_bytes: int = 0
    """What a token takes once it is offloaded from the device."""
    window: int | None = None
    """The tokens in the layer's sliding window, or None if it attends to all."""
    tally_bytes: int = 0
    """The statistics that eviction keeps on the device for each token."""
    sequence_bytes: int = 0
    flops_per_key: int = 0
    """The cost of one token attending to one earlier token, or scoring it in an index."""
    max_keys: int | None = None
    """The most earlier tokens that a token reads, if the layer is sparse."""
    flops_per_token: int = 0
    """The cost of taking a recurrent state through one token."""


@dataclass(frozen=True)
class ShardSpec:
    """A rank's part of a model: some `blocks` of a pipeline, or else a slice of every block."""

    rank: int = 0
    ranks: int = 1
    blocks: range | None = None
    has_mtp_head: bool = False
    """Whether it is the whole model, and its head for multi-token prediction too."""

    @property
    def is_slice(self) -> bool:
        """Whether the model is split by tensor parallelism."""
        return self.ranks > 1 and self.blocks is None


@dataclass(frozen=True)
class ModelShapes:
    """The sizes of a model, or of a rank's part of one, for one context length."""

    parameters: int
    weights_bytes: int
    slabs: tuple[SlabShape, ...]
    """Every slab, in the order in which a forward step uses them. Experts have none."""
    block_slabs: tuple[int, ...]
    """How many slabs each block has."""
    fixed_bytes: int
    """Norms, biases and other tensors that always stay on the device whole."""
    kv_bytes_per_token: int
    kv_layers: tuple[KVLayer, ...]
    chunks: tuple[ChunkShape, ...]
    """The chunk sizes to choose from, smallest first."""
    attention_flops: int
    """The cost of attending to one earlier token over all blocks, unless `kv_layers` have it."""
    unspilled_bytes: int = 0
    """The part of each sequence's cache that belongs to no layer, and so stays on the device."""
    sequence_bytes: int = 0
    """The working memory for each further sequence in a chunk."""
    layer_major: bool = True
    """Whether a forward step can have several chunks."""
    exchanges: int = 0
    """How many times a chunk waits for other ranks."""
    exchanged_bytes: int = 0
    """What all those exchanges send for each token."""
    block_bytes: tuple[int, ...] = ()
    """The weights of each block."""
    suits_cpu: bool = True
    """Whether the CPU's kernels can multiply the weights as they are stored."""
    has_state_slots: bool = False
    """Whether the layers with `sequence_bytes` are recurrent states in packed mode."""
    verifies_trees: bool = True
    """Whether draft tokens may branch. Otherwise they have to form a chain."""
    experts: tuple[ExpertShape, ...] = ()

    @property
    def multiplied_bytes(self) -> int:
        """The size of all the weights that any token may be multiplied by."""
        experts_bytes = sum(layer.num_experts * layer.num_bytes for layer in self.experts)
        return experts_bytes + sum(slab.num_bytes for slab in self.slabs if slab.share)

    @property
    def active_bytes(self) -> int:
        """The size of the weights that one token is multiplied by."""
        experts_bytes = sum(layer.num_chosen * layer.num_bytes for layer in self.experts)
        return int(experts_bytes + sum(slab.num_bytes * slab.share for slab in self.slabs))

    @property
    def is_paged(self) -> bool:
        """Whether the KV cache is kept in pages, rather than in a transformers cache."""
        return any(layer.token_bytes for layer in self.kv_layers)

    @property
    def sequence_cache_bytes(self) -> int:
        """What one sequence caches outside pages: its states, or its whole transformers cache."""
        layers_bytes = sum(layer.sequence_bytes for layer in self.kv_layers)
        return layers_bytes if self.is_paged else layers_bytes + self.unspilled_bytes


@dataclass(frozen=True)
class InferenceJob:
    """The sequences that are to be generated or scored, and how."""

    context_tokens: int
    """The length of the longest sequence."""
    prompt_tokens: int
    """The length of a typical prompt."""
    io: str = "auto"
    """How streamed weights are read: `direct`, `cached` or `auto`."""
    uses_scratch: bool = False
    """Whether streamed weights have to be written to scratch space first."""
    new_tokens: int = 1
    """The length of a typical answer."""
    rows: int = 1
    """How many sequences the whole job has."""
    batch: int = 1
    """How many sequences run at once. The planner chooses it."""
    kept_tokens: tuple[int, int] | None = None
    """With eviction, the most tokens that any sequence keeps, and what a typical one keeps."""
    snapshots: bool = False
    """Whether to keep copies of what is cached outside pages, for prompts that start alike."""
    is_served: bool = False
    """Whether requests arrive at any time. They then take turns, and get pages as they grow."""
    depth: int = 1
    """How many forward steps are in flight in a pipeline's stages. The planner chooses it."""
    speculates: bool = False
    """Whether to use speculative decoding."""
    draft_seconds: float | None = None
    """The time of one step of the draft model, or None if there is no draft model."""
    uses_mtp: bool = False
    """Whether the draft model is the model's own head for multi-token prediction."""

    @property
    def may_chat(self) -> bool:
        """Whether a later prompt may be the next turn of an earlier one."""
        return self.is_served or self.rows == 1


@dataclass(frozen=True)
class Overheads:
    """The memory that the process holds, or will hold, besides the model."""

    runtime_bytes: int
    """RAM for Python, torch, the tokenizer and text."""
    workspace_bytes: int
    """The kernels' scratch memory and the allocator's slack, on the device."""
    gpu_context_bytes: int = 0
    """VRAM for CUDA itself."""
    startup_peak_bytes: int = 0
    """The most RAM that the process has used before planning."""
    sequence_bytes: int = 0
    """RAM for each running sequence's tokens and text."""
    draft_ram_bytes: int = 0
    draft_vram_bytes: int = 0

    def with_margin(self, min_bytes: int) -> int:
        """Return a minimum to tell the user: whole MiB, and enough for the next run too."""
        jitter_bytes = int(_RUNTIME_JITTER_SHARE * self.runtime_bytes)
        return round_up(min_bytes + jitter_bytes, MiB)


@dataclass(frozen=True)
class MemoryUsage:
    """A budget or a peak, in bytes. `vram` has an entry for each GPU in use."""

    ram: int
    vram: tuple[int, ...] = ()
    disk: int = 0

    def within(self, budget: "MemoryUsage") -> bool:
        """Return whether the RAM, every GPU's VRAM and the disk are all within `budget`."""
        vram_fits = all(used <= limit for used, limit in zip(self.vram, budget.vram, strict=True))
        return self.ram <= budget.ram and vram_fits and self.disk <= budget.disk
