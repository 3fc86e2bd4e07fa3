"""Makes, copies and frees the caches of models that run on transformers' own cache classes.

Each rank has its part of every cache, so rank 0 logs what it does, and the others replay that.
"""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch

from outsize.memory.kv_cache.cache_offloader import CacheOffloader
from outsize.memory.kv_cache.page_pool import SequenceCache
from outsize.model.chunk import Chunk
from outsize.model.inference_model import InferenceModel


class CacheEvent(NamedTuple):
    """A cache was copied or, with no `copy_id`, released. Caches go by their `id` on rank 0."""

    cache_id: int
    copy_id: int | None = None


class HFCacheStore:
    """One rank's transformers caches, some of whose layers may be offloaded."""

    def __init__(self, model: InferenceModel, offloader: CacheOffloader) -> None:
        self._model = model
        self._offloader = offloader
        self._events: list[CacheEvent] | None = None
        self._replicas: dict[int, SequenceCache] = {}

    def new(self) -> SequenceCache:
        """Return an empty cache."""
        return self._model.new_seq_cache()

    @torch.inference_mode()
    def copy(self, seq_cache: SequenceCache) -> SequenceCache:
        """Return a copy. Offloaded layers are brought back and copied one at a time."""
        duplicate = SequenceCache(cache=copy.deepcopy(seq_cache.cache))
        for layer in self._offloader.layers:
            self._offloader.fetch(seq_cache, layer)
            duplicate.cache.layers[layer] = copy.deepcopy(seq_cache.cache.layers[layer])
            self._offloader.park(seq_cache, layer)
            self._offloader.park(duplicate, layer)
        self._log(CacheEvent(id(seq_cache), id(duplicate)))
        return duplicate

    def release(self, seq_cache: SequenceCache) -> None:
        """Free a cache, wherever its layers are."""
        self._offloader.release(seq_cache)
        seq_cache.cache = None
        self._log(CacheEvent(id(seq_cache)))

    def take_events(self) -> list[CacheEvent]:
        """Return what rank 0 has done since the last call. The first call starts the log."""
        events = self._events or []
        self._events = []
        return events

    def _log(self, event: CacheEvent) -> None:
        if self._events is not None:
            self._events.append(event)

    @staticmethod
    def with_cache_ids(chunk: Chunk) -> Chunk:
        """Return a chunk to send to other ranks, with each cache's id in the place of the cache."""
        spans = [
            replace(span, seq_cache=SequenceCache(cache=id(span.seq_cache))) for span in chunk.spans
        ]
        return Chunk(tuple(spans))

    def replay(self, events: Iterable[CacheEvent], chunks: Iterable[Chunk]) -> list[Chunk]:
        """Do what rank 0 did, and return its `chunks` with this rank's caches in them."""
        for cache_id, copy_id in events:
            if copy_id:
                self._replicas[copy_id] = self.copy(self._replicas[cache_id])
            elif cache_id in self._replicas:
                self.release(self._replicas.pop(cache_id))
        return [self._with_replicas(chunk) for chunk in chunks]

    def _with_replicas(self, chunk: Chunk) -> Chunk:
        spans = []
        for span in chunk.spans:
            cache_id = span.seq_cache.cache
            if cache_id not in self._replicas:
                self._replicas[cache_id] = self.new()
            spans.append(replace(span, seq_cache=self._replicas[cache_id]))
        return Chunk(tuple(spans))
