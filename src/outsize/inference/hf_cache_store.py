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

    history: int
    twin: int | None = None


class HFCacheStore:
    def __init__(self, network: InferenceModel, parking: CacheOffloader) -> None:
        self._network, self._parking = network, parking
        self.changes: list[CacheEvent] | None = None
        """Where to note them, if other ranks have to follow."""
        self._followed: dict[int, SequenceCache] = {}

    def new(self) -> SequenceCache:
        return self._network.new_history()

    @torch.inference_mode()
    def copy(self, history: SequenceCache) -> SequenceCache:
        twin = SequenceCache(cache=copy.deepcopy(history.cache))
        for layer in self._parking.layers:
            self._parking.fetch(history, layer)
            twin.cache.layers[layer] = copy.deepcopy(history.cache.layers[layer])
            self._parking.park(history, layer)
            self._parking.park(twin, layer)
        if self.changes is not None:
            self.changes.append(CacheEvent(id(history), id(twin)))
        return twin

    def release(self, history: SequenceCache) -> None:
        self._parking.release(history)
        history.cache = None
        if self.changes is not None:
            self.changes.append(CacheEvent(id(history)))

    @staticmethod
    def labelled(chunk: Chunk) -> Chunk:
        """To send: each history holds its `id` in place of its cache."""
        return Chunk(tuple(replace(span, history=SequenceCache(cache=id(span.history))) for span in chunk.spans))

    def follow(self, changes: Iterable[CacheEvent], labelled: Iterable[Chunk]) -> list[Chunk]:
        """Does as rank 0 did, and returns its chunks with this rank's histories."""
        for history, twin in changes:
            if twin:
                self._followed[twin] = self.copy(self._followed[history])
            elif history in self._followed:
                self.release(self._followed.pop(history))
        return [Chunk(tuple(replace(s, history=self._own(s.history.cache)) for s in c.spans)) for c in labelled]

    def _own(self, label: int) -> SequenceCache:
        if label not in self._followed:
            self._followed[label] = self.new()
        return self._followed[label]
