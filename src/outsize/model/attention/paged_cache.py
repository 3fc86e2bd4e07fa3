"""The objects that a chunk's forward is given as its transformers cache."""

import copy
from collections.abc import Collection
from typing import Any, NamedTuple, Self

import torch
from transformers.cache_utils import Cache, CacheLayerMixin

from outsize.memory.kv_cache.slot_cache import SlotArrayId
from outsize.model.chunk import Span
from outsize.model.ops import ModelOps, UnsupportedModel


class StateRef(NamedTuple):
    """What the paged cache hands the model for a layer's recurrent states. It is no tensor."""

    ops: ModelOps
    array: SlotArrayId

    def to(self, *_: Any, **__: Any) -> Self:
        """Ignore a move to another device or dtype."""
        return self


class PagedCache(Cache):
    """The cache of one forward in packed mode, which leads to the chunk's pages and slots."""

    def __init__(
        self, ops: ModelOps, latent_layers: Collection[int], position_ids: torch.Tensor
    ) -> None:
        super().__init__(layers=[])
        self.ops = ops
        self._latent_layers = latent_layers
        self._position_ids = position_ids
        self._start = ops.chunk.spans[0].start
        self._num_tokens = ops.chunk.num_tokens
        self._written_layers: set[int] = set()

    def update(
        self,
        key_states: torch.Tensor,  # [1, heads, tokens, dim]
        value_states: torch.Tensor,
        layer_idx: int,
        *_: Any,
        **__: Any,
    ) -> Any:
        """Store a layer's keys and values, and return references to them for attention."""
        has_key_per_token = key_states.ndim == 4 and key_states.shape[2] == self._num_tokens
        if layer_idx in self._written_layers or not has_key_per_token:
            raise UnsupportedModel("The model does not cache one key for each token and layer.")
        self._written_layers.add(layer_idx)
        if layer_idx not in self._latent_layers:
            return self.ops.store_kv(layer_idx, key_states[0], value_states[0])
        # Such a layer passes its latents as the keys, and its rotated keys as the values.
        keys = torch.cat([key_states[0], value_states[0]], dim=-1)
        return self.ops.store_latent(layer_idx, keys, value_dim=key_states.shape[3])

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Any:
        """Return a reference to the states, which our functions for recurrent layers take."""
        return StateRef(self.ops, SlotArrayId(layer_idx, f"recurrent{state_idx}"))

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        """Ask the model to keep no earlier states, since the chunk's spans say which are kept."""
        return 0

    def update_recurrent_state(self, recurrent_states: Any, *_: Any, **__: Any) -> Any:
        """Do nothing, since the kernel has updated the states in place."""
        if not isinstance(recurrent_states, StateRef):
            raise UnsupportedModel("The model has a kind of recurrent layer that we do not know.")
        return recurrent_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Return how many tokens came before the chunk's first span."""
        return self._start

    def row_offsets(self, layer_idx: int = 0) -> torch.Tensor:
        """Return how far each token's position in its sequence is beyond its row in the chunk."""
        positions = self._position_ids[0]
        return positions - torch.arange(len(positions), device=positions.device)


def view_at_span(cache: Any, span: Span) -> Any:
    """Return a sequence's own cache, with the lengths that it would report on reaching `span`.

    In layer-major order, its real lengths say something else: earlier chunks have passed only
    some layers, and later chunks have passed others.
    """
    start = span.positions.start
    stop = span.positions.stop

    def get_seq_length(layer_idx: int = 0) -> int:
        return min(max(start, int(cache.get_seq_length(layer_idx))), stop)

    def get_mask_sizes(query_length: int, layer_idx: int) -> tuple[int, int]:
        layer = _first_attention_layer(cache.layers[layer_idx:])
        num_dropped = 0
        if getattr(layer, "is_sliding", False):
            num_dropped = max(0, start - layer.sliding_window + 1)
        return start - num_dropped + query_length, num_dropped

    view = copy.copy(cache)
    view.get_seq_length = get_seq_length
    view.get_query_offset = get_seq_length
    view.get_mask_sizes = get_mask_sizes
    return view


def _first_attention_layer(layers: list[Any]) -> Any:
    """Return the first cache layer that holds keys, skipping recurrent ones, or None."""
    return next((layer for layer in layers if isinstance(layer, CacheLayerMixin)), None)
