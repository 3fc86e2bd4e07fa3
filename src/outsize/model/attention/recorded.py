"""Gives a recording the native calls of a plain layer's attention, so that no op has to be live.

Only the tables that say where a step's keys are have to be made again for each replay.
"""

from functools import partial

import torch

from outsize.backend.kernels.base import AttentionMetadata, ScoreParams
from outsize.backend.kernels.compiled import CompiledKernels
from outsize.backend.recording.recorder import Recorder
from outsize.memory.kv_cache.kv_cache import KVCache
from outsize.memory.kv_cache.page_pool import Window
from outsize.memory.kv_cache.page_stores import PlainStore
from outsize.model.attention.interface import MaskRule
from outsize.model.ops import ModelOps, PagedKVRef


class RecordedAttention:
    """Does what `PagedAttention` does, for layers whose pages lie in RAM as they are."""

    def __init__(self, ops: ModelOps, cache: KVCache, kernels: CompiledKernels) -> None:
        self._ops = ops
        self._cache = cache
        self._kernels = kernels

    def serves(self, layer: int) -> bool:
        """Return whether a forward is being recorded, and this layer is of that kind."""
        recorder = self._ops.recorder
        is_recording = isinstance(recorder, Recorder) and not recorder.is_paused
        return is_recording and isinstance(self._cache.stores[layer], PlainStore)

    def store_kv(
        self, layer: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[PagedKVRef, PagedKVRef]:
        """Write [heads, tokens, dim] keys and values to the running chunk's slots."""
        store = self._cache.stores[layer]
        recorder = self._ops.recorder
        assert isinstance(store, PlainStore)
        assert isinstance(recorder, Recorder)
        slots = recorder.call_live_once(self._slots, self._cache.shapes[layer].window)
        for states, pool in ((keys, store.keys), (values, store.values)):
            self._kernels.write_slots(states.to(pool.dtype), pool, slots)
        return PagedKVRef(store.keys, layer), PagedKVRef(store.values, layer)

    def attend(
        self,
        queries: torch.Tensor,
        keys: PagedKVRef,
        values: PagedKVRef,
        mask: MaskRule,
        score_params: ScoreParams,
        log_sums: torch.Tensor | None,
    ) -> torch.Tensor:
        """Return attention's output as [tokens, heads, value_dim]."""
        metadata = partial(self._metadata, mask, self._cache.shapes[keys.layer].window)
        return self._kernels.attend(
            queries, keys.tensor, values.tensor, metadata, score_params, log_sums
        )

    def _slots(self, window: Window) -> torch.Tensor:
        return torch.tensor(self._ops.chunk.slots(window))

    def _metadata(self, mask: MaskRule, window: Window) -> AttentionMetadata:
        return mask.paged_metadata(self._ops.chunk, window)
