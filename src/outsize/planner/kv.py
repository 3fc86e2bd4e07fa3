"""How large each layer's KV cache is for a job, and what it takes to keep some layers away from the processor."""

from dataclasses import dataclass
from typing import Self

from outsize.planner.inputs import InferenceJob, KVLayer, ModelShapes
from outsize.planner.plan import KVPoolSpec

PAGE_SHIFT = 5
PAGE_TOKENS = 1 << PAGE_SHIFT
STAGING_SLOTS = 3
WINDOW_PASS_TOKENS = (
    2048  # the most that a pass takes when pages are dropped, since they go only between passes
)
EVICTION_STEP = (
    128  # tokens of a prompt between evictions; fixed, so that results do not depend on the plan
)


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_TOKENS)


def _pool(window: int | None, job: InferenceJob) -> KVPoolSpec:
    """Room for the longest sequence beside usual ones."""
    longest, usual = job.context_tokens, min(job.context_tokens, job.prompt_tokens + job.new_tokens)
    if window is None and job.kept_tokens:
        longest, usual = min(longest, job.kept_tokens[0]), min(usual, job.kept_tokens[1])
    whole = pages_for(longest) + (job.batch - 1) * pages_for(usual)
    if job.is_served:  # most wait while the longest runs
        whole = max(
            job.batch * pages_for(usual),
            pages_for(longest) + min(2, job.batch - 1) * pages_for(usual),
        )
    sliding = (
        job.batch * (pages_for(window) + 2) + job.depth * pages_for(WINDOW_PASS_TOKENS)
        if window
        else whole
    )
    return KVPoolSpec(min(whole, sliding), drops=sliding < whole)


@dataclass(frozen=True)
class KVSizes:
    pools: dict[int | None, KVPoolSpec]
    near_bytes: list[int]
    far_bytes: list[int]
    tally_bytes: int
    block_pages: int
    parked_bytes: int
    staging_bytes: int
    """In each tier that a spilled layer passes through."""

    @classmethod
    def of(cls, shapes: ModelShapes, job: InferenceJob, block_bytes: int) -> Self:
        layers, num_caches = shapes.kv_layers, job.caches
        pools = {layer.window: _pool(layer.window, job) for layer in layers if layer.token_bytes}

        def size(layer: KVLayer, token_bytes: int) -> int:
            num_tokens = pools[layer.window].num_pages * PAGE_TOKENS if token_bytes else 0
            return num_tokens * token_bytes + num_caches * layer.sequence_bytes

        page_bytes = PAGE_TOKENS * max((layer.row_bytes for layer in layers), default=0)
        block_pages = (
            min(max(1, block_bytes // page_bytes), max(p.num_pages for p in pools.values()))
            if pools
            else 0
        )
        parked_bytes = max((layer.sequence_bytes for layer in layers), default=0)
        return cls(
            pools,
            [size(layer, layer.token_bytes) for layer in layers],
            [size(layer, layer.row_bytes) for layer in layers],
            sum(size(layer, layer.tally_bytes) for layer in layers if layer.tally_bytes),
            block_pages,
            parked_bytes,
            STAGING_SLOTS * block_pages * page_bytes
            + (job.batch + 2) * parked_bytes,  # a layer is copied as it moves
        )
