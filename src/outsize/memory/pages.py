"""The KV cache of the packed path: fixed pages that sequences take and give back."""

import heapq
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

PAGE_SHIFT = 5
PAGE_TOKENS = 1 << PAGE_SHIFT


class KVShape(NamedTuple):
    """One layer's keys and values for one token."""

    heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype

    @property
    def num_bytes(self) -> int:
        return self.heads * (self.key_dim + self.value_dim) * self.dtype.itemsize


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_TOKENS)


class PagePool:
    """A page holds the same tokens in every layer. Low pages go first, so a lone sequence lies in one piece."""

    def __init__(self, shapes: Mapping[int, KVShape], num_tokens: int, allocate: Callable[[int], torch.Tensor]) -> None:
        self._free = list(range(pages_for(num_tokens)))
        slots = len(self._free) * PAGE_TOKENS
        arena = allocate(slots * sum(shape.num_bytes for shape in shapes.values()))
        self.layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """Keys and values, each [heads, slots, dim]."""
        layers = arena.split([slots * shape.num_bytes for shape in shapes.values()])
        for (layer, (heads, key_dim, value_dim, dtype)), data in zip(shapes.items(), layers, strict=True):
            keys, values = data.view(dtype).split([heads * slots * key_dim, heads * slots * value_dim])
            self.layers[layer] = keys.view(heads, slots, key_dim), values.view(heads, slots, value_dim)

    def resize(self, pages: list[int], num_tokens: int) -> None:
        """Grows or shrinks a sequence's list of pages to hold this many tokens."""
        while len(pages) > pages_for(num_tokens):
            heapq.heappush(self._free, pages.pop())
        while len(pages) < pages_for(num_tokens):
            pages.append(heapq.heappop(self._free))
