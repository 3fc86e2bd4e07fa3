"""Sizes each layer's KV cache for a job, and the buffers that offloaded layers pass through."""

from dataclasses import dataclass
from typing import Self

from outsize.planner.inputs import InferenceJob, KVLayer, ModelShapes
from outsize.planner.plan import KVPoolSpec
from outsize.utils.integers import ceil_div

PAGE_SHIFT = 5
PAGE_TOKENS = 1 << PAGE_SHIFT

# How many blocks of offloaded pages can be on their way to attention at once.
STAGING_SLOTS = 3

# The most tokens in a forward step when a sliding window frees pages, since it frees them only
# between steps.
WINDOW_PASS_TOKENS = 2048

# The tokens of a prompt between two evictions. It is fixed, so that results do not depend on the
# plan.
EVICTION_STEP = 128

# A window starts in the middle of one page, and ends in the middle of another.
_WINDOW_EDGE_PAGES = 2

# On a server, most requests wait while the longest runs. This many typical ones run beside it.
_SERVED_BESIDE_LONGEST = 2

# A layer of a transformers cache is copied as it moves between tiers.
_LAYER_COPIES = 2

# A chat keeps the states after a shared system prompt, and those at the end of the latest turn.
_CHAT_SNAPSHOTS = 2

# A draft model's first tokens are often right, so the states after each are worth keeping.
_DRAFT_MODEL_CHECKPOINTS = 3


def pages_for(num_tokens: int) -> int:
    """Return how many KV pages hold `num_tokens` tokens."""
    return ceil_div(num_tokens, PAGE_TOKENS)


@dataclass(frozen=True)
class KVSizes:
    """The memory that a job's KV cache takes, layer by layer."""

    pools: dict[int | None, KVPoolSpec]
    """The pools of pages by attention window. There are none if the cache is not paged."""
    device_bytes: list[int]
    """The size of each layer when it is on the device."""
    offloaded_bytes: list[int]
    """The size of each layer when it is in any other tier."""
    eviction_bytes: int
    """The statistics that eviction keeps on the device, for all layers."""
    block_pages: int
    """How many offloaded pages attention takes at a time."""
    num_sequence_caches: int
    """How many transformers caches, or slots of recurrent states, exist at once."""
    num_rollback_caches: int
    """How many of those are for going back after rejected draft tokens."""
    max_hf_layer_bytes: int
    """The largest layer of one sequence's transformers cache."""
    staging_bytes: int
    """The buffers in each tier that an offloaded layer passes through."""

    @classmethod
    def for_job(cls, shapes: ModelShapes, job: InferenceJob, block_bytes: int) -> Self:
        """Size the cache for `job`. Offloaded pages move in blocks of about `block_bytes`."""
        layers = shapes.kv_layers
        windows = dict.fromkeys(layer.window for layer in layers if layer.token_bytes)
        pools = {window: _size_pool(window, job) for window in windows}
        num_snapshots = int(job.snapshots)
        num_rollback_caches = int(job.speculates)
        if shapes.has_state_slots and job.snapshots and job.may_chat:
            num_snapshots = _CHAT_SNAPSHOTS
        if shapes.has_state_slots and job.draft_seconds is not None:
            num_rollback_caches = _DRAFT_MODEL_CHECKPOINTS
        num_sequence_caches = job.batch + num_snapshots + num_rollback_caches

        def layer_bytes(layer: KVLayer, bytes_per_token: int) -> int:
            num_bytes = num_sequence_caches * layer.sequence_bytes
            if bytes_per_token:
                num_bytes += pools[layer.window].num_pages * PAGE_TOKENS * bytes_per_token
            return num_bytes

        page_bytes = PAGE_TOKENS * max((layer.row_bytes for layer in layers), default=0)
        block_pages = 0
        if pools:
            largest_pool_pages = max(pool.num_pages for pool in pools.values())
            block_pages = min(max(1, block_bytes // page_bytes), largest_pool_pages)

        max_hf_layer_bytes = max((layer.sequence_bytes for layer in layers), default=0)
        paged_staging_bytes = STAGING_SLOTS * block_pages * page_bytes
        num_staged = num_sequence_caches if shapes.has_state_slots else job.batch + _LAYER_COPIES
        evicting_layers = [layer for layer in layers if layer.tally_bytes]
        return cls(
            pools=pools,
            device_bytes=[layer_bytes(layer, layer.token_bytes) for layer in layers],
            offloaded_bytes=[layer_bytes(layer, layer.row_bytes) for layer in layers],
            eviction_bytes=sum(layer_bytes(layer, layer.tally_bytes) for layer in evicting_layers),
            block_pages=block_pages,
            num_sequence_caches=num_sequence_caches,
            num_rollback_caches=num_rollback_caches,
            max_hf_layer_bytes=max_hf_layer_bytes,
            staging_bytes=paged_staging_bytes + num_staged * max_hf_layer_bytes,
        )


def _size_pool(window: int | None, job: InferenceJob) -> KVPoolSpec:
    """Size the pool of the layers with `window`. It frees old pages if that makes it smaller."""
    whole_pages = _whole_sequence_pages(window, job)
    if window:
        window_pages = job.batch * (pages_for(window) + _WINDOW_EDGE_PAGES)
        in_flight_pages = job.depth * pages_for(WINDOW_PASS_TOKENS)
        if window_pages + in_flight_pages < whole_pages:
            return KVPoolSpec(window_pages + in_flight_pages, drops=True)
    return KVPoolSpec(whole_pages, drops=False)


def _whole_sequence_pages(window: int | None, job: InferenceJob) -> int:
    """Return the pages that hold the longest sequence beside typical ones, if none are freed."""
    longest_tokens = job.context_tokens
    typical_tokens = min(job.context_tokens, job.prompt_tokens + job.new_tokens)
    if window is None and job.kept_tokens:
        max_kept_tokens, typical_kept_tokens = job.kept_tokens
        longest_tokens = min(longest_tokens, max_kept_tokens)
        typical_tokens = min(typical_tokens, typical_kept_tokens)

    longest_pages = pages_for(longest_tokens)
    typical_pages = pages_for(typical_tokens)
    if job.is_served:
        num_beside_longest = min(_SERVED_BESIDE_LONGEST, job.batch - 1)
        return max(job.batch * typical_pages, longest_pages + num_beside_longest * typical_pages)
    return longest_pages + (job.batch - 1) * typical_pages
