"""The caches of models that keep their own. Each rank has its part of every one, so rank 0 notes what it does."""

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
    """By the `id` of rank 0's histories. With no `twin`, it was released."""

    seq_cache: int
    twin: int | None = None


class HFCacheStore:
    def __init__(self, inference_model: InferenceModel, offloader: CacheOffloader) -> None:
        self._inference_model, self._offloader = inference_model, offloader
        self.changes: list[CacheEvent] | None = None
        """Where to note them, if other ranks have to follow."""
        self._followed: dict[int, SequenceCache] = {}

    def new(self) -> SequenceCache:
        return self._inference_model.new_seq_cache()

    @torch.inference_mode()
    def copy(self, seq_cache: SequenceCache) -> SequenceCache:
        twin = SequenceCache(cache=copy.deepcopy(seq_cache.cache))
        for layer in self._offloader.layers:
            self._offloader.fetch(seq_cache, layer)
            twin.cache.layers[layer] = copy.deepcopy(seq_cache.cache.layers[layer])
            self._offloader.park(seq_cache, layer)
            self._offloader.park(twin, layer)
        if self.changes is not None:
            self.changes.append(CacheEvent(id(seq_cache), id(twin)))
        return twin

    def release(self, seq_cache: SequenceCache) -> None:
        self._offloader.release(seq_cache)
        seq_cache.cache = None
        if self.changes is not None:
            self.changes.append(CacheEvent(id(seq_cache)))

    @staticmethod
    def labelled(chunk: Chunk) -> Chunk:
        """To send: each history holds its `id` in place of its cache."""
        return Chunk(
            tuple(
                replace(span, seq_cache=SequenceCache(cache=id(span.seq_cache)))
                for span in chunk.spans
            )
        )

    def follow(self, changes: Iterable[CacheEvent], labelled: Iterable[Chunk]) -> list[Chunk]:
        """Does as rank 0 did, and returns its chunks with this rank's histories."""
        for seq_cache, twin in changes:
            if twin:
                self._followed[twin] = self.copy(self._followed[seq_cache])
            elif seq_cache in self._followed:
                self.release(self._followed.pop(seq_cache))
        return [
            Chunk(tuple(replace(s, seq_cache=self._own(s.seq_cache.cache)) for s in c.spans))
            for c in labelled
        ]

    def _own(self, label: int) -> SequenceCache:
        if label not in self._followed:
            self._followed[label] = self.new()
        return self._followed[label]
