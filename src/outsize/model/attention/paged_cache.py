"""What a chunk's forward is given as its cache."""

import copy
from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin

from outsize.model.chunk import Span
from outsize.model.ops import ModelOps, UnsupportedModel


class PagedCache(Cache):
    """The packed path: keys and values go to the chunk's pages."""

    def __init__(self, ops: ModelOps) -> None:
        super().__init__(layers=[])
        self._ops, self._start = ops, ops.chunk.spans[0].start
        self._num_tokens = ops.chunk.num_tokens
        self._written: set[int] = set()

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *_: Any,
        **__: Any,
    ) -> Any:
        if (
            layer_idx in self._written
            or key_states.ndim != 4
            or key_states.shape[2] != self._num_tokens
        ):
            raise UnsupportedModel("The model does not cache one key for each token and layer.")
        self._written.add(layer_idx)
        return self._ops.append(layer_idx, key_states[0], value_states[0])

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._start


def view_from(cache: Any, span: Span) -> Any:
    """The general path: the sequence's own cache, with the lengths it would report had earlier chunks finished.

    In layer-major order they have passed only some layers, and later chunks have passed others.
    """
    start, stop = span.positions.start, span.positions.stop

    def get_seq_length(layer_idx: int = 0) -> int:
        return min(max(start, int(cache.get_seq_length(layer_idx))), stop)

    def get_mask_sizes(query_length: int, layer_idx: int) -> tuple[int, int]:
        layer = next(
            (layer for layer in cache.layers[layer_idx:] if isinstance(layer, CacheLayerMixin)),
            None,
        )
        dropped = (
            max(0, start - layer.sliding_window + 1) if getattr(layer, "is_sliding", False) else 0
        )  # type: ignore[union-attr]
        return start - dropped + query_length, dropped

    view = copy.copy(cache)
    view.get_seq_length = view.get_query_offset = get_seq_length
    view.get_mask_sizes = get_mask_sizes
    return view
