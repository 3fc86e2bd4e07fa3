"""Chooses the cache manager for a loaded model."""

from outsize.inference.kv_cache.hf_manager import HFCacheManager
from outsize.inference.kv_cache.manager import KVCacheManager
from outsize.inference.kv_cache.paged_manager import PagedCacheManager
from outsize.inference.kv_cache.prompt_cache import PromptCache
from outsize.inference.kv_cache.state_manager import StateCacheManager
from outsize.inference.model_runner import ModelRunner
from outsize.memory.kv_cache.page_pool import PagePool
from outsize.model.compatibility import ExecutionMode
from outsize.options import Options
from outsize.planner.plan import Plan


def make_cache_manager(
    runner: ModelRunner, plan: Plan, options: Options, prompt_cache: PromptCache | None
) -> KVCacheManager:
    """Return the manager for the kind of cache that `runner` has."""
    model = runner.inference_model
    layout = plan.layout
    # With dynamic RoPE or eviction, a token's keys depend on the rest of its sequence.
    is_repeatable = not (model.depends_on_length or options.evicts)
    reuses_prefixes = is_repeatable and model.mode is not ExecutionMode.UNCHUNKED
    # A pool that drops pages behind a sliding window has none to spare for finished chats.
    has_spare_pages = not any(pool.drops for pool in layout.kv.pools.values())
    max_cached = plan.batch if layout.is_served and has_spare_pages else 0
    if runner.hf_caches:
        return HFCacheManager(runner.hf_caches, reuses_prefixes, max_cached, layout.kv.snapshots)
    pool = PagePool(layout.kv.pools)
    allocates_lazily = layout.is_served and is_repeatable
    if runner.has_state_slots:
        return StateCacheManager(pool, layout.kv, reuses_prefixes, allocates_lazily, prompt_cache)
    return PagedCacheManager(pool, reuses_prefixes, max_cached, allocates_lazily, prompt_cache)
