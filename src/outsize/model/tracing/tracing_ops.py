"""The ops of a model that runs on fake tensors.

Each one records what it was asked for, and allocates what the real op would. Some tensors here are
made only to be counted, and dropped at once.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from outsize.backend.kernels.base import ScoreParams
from outsize.backend.kernels.native_experts import scratch_rows
from outsize.memory.kv_cache.kv_layout import KVShape
from outsize.memory.kv_cache.page_pool import SequenceCache
from outsize.memory.kv_cache.slot_cache import SlotArrayId, SlotShape
from outsize.model.attention.interface import MaskRule
from outsize.model.attention.sparse import SelectedKeys
from outsize.model.chunk import Piece
from outsize.model.meta_model import MetaModel
from outsize.model.ops import (
    MAX_PIECE_TOKENS,
    PIECE_SCORE_BYTES,
    ModelOps,
    PagedKVRef,
    StateKernel,
    WeightProxy,
)
from outsize.model.tracing.tracing_kernels import TracingKernels
from outsize.model.tracing.weight_usage import CacheWork, UseKind, WeightUsage, WeightUse

_SCORE_COPIES = 3  # An indexer has its scores, their scaled copy and that one's ReLU.
_INDEX_SLOT_BYTES = 48  # for the integers that find a group's slot

_BYTES_PER_CHOICE = 32  # for its weight in float32, and for sorting it by expert


class TracingOps(ModelOps):
    """Records a forward step in `usage`, which the caller replaces before each one."""

    def __init__(self, meta_model: MetaModel) -> None:
        self._meta_model = meta_model
        self.kernels = TracingKernels()
        self.usage = WeightUsage()
        self.whole_names: dict[int, str] = {}
        """The names of the tensors that are loaded whole, by their `id`."""
        self.orientations = defaultdict[str, set[bool]](set)
        """For each matrix, the values of `transposed` with which it has been multiplied."""
        self._expert_weights: set[str] = set()
        self._last_stored_layer: int | None = None
        self._score_heads = 0

    def record_if_whole(self, tensor: torch.Tensor) -> None:
        """Record a use of `tensor`, if it is one of the model's whole tensors."""
        if name := self.whole_names.get(id(tensor)):
            self.usage.uses.append(WeightUse(name, UseKind.WHOLE))

    def linear(
        self, x: torch.Tensor, weight: WeightProxy, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Record a matmul. An expert's was recorded already, with the router's choice."""
        self.orientations[weight.name].add(weight.transposed)
        if bias is not None:
            self.record_if_whole(bias)
        if weight.name not in self._expert_weights:
            self.usage.uses.append(WeightUse(weight.name, UseKind.MATMUL, weight.expert))
        out = x.contiguous().new_empty((*x.shape[:-1], weight.shape[0]))
        if weight.transposed:
            # Its slabs each give a part of every sum, and the parts are added up in float32.
            torch.empty_like(out, dtype=torch.float32)
        return out

    def lookup(self, ids: torch.Tensor, weight: WeightProxy) -> torch.Tensor:
        """Record a lookup, whose rows may be decoded in float32 before they are cast."""
        self.usage.uses.append(WeightUse(weight.name, UseKind.LOOKUP, weight.expert, share=0.0))
        rows = torch.empty((*ids.shape, weight.shape[1]), dtype=torch.float32)
        return rows.to(weight.dtype, copy=True)

    def route(self, choices: torch.Tensor, weights: Sequence[WeightProxy]) -> list[int]:
        """Record a use of every expert, and return the worst case: every token on the first."""
        if weights:
            num_own_experts = weights[0].shape[0]
            module = self._meta_model.places[weights[0].name].module
            # Under tensor parallelism, the router also chooses among other ranks' experts.
            num_experts = getattr(module, "all_experts", num_own_experts)
            share = min(1.0, choices.shape[1] / num_experts)
            self.usage.uses += [
                WeightUse(weight.name, UseKind.MATMUL, share=share, is_routed=True)
                for weight in weights
            ]
            num_tokens, top_k = choices.shape
            num_bytes = _mixing_bytes(num_tokens, top_k, weights[-1], bool(module.is_transposed))
            torch.empty(num_bytes, dtype=torch.uint8)
            self._expert_weights.update(weight.name for weight in weights)
        return [len(choices)]

    def store_kv(
        self, layer: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[PagedKVRef, PagedKVRef]:
        """Record the shape of a layer of the KV cache."""
        self.usage.kv[layer] = KVShape(
            heads=len(keys), key_dim=keys.shape[2], value_dim=values.shape[2], dtype=keys.dtype
        )
        self._last_stored_layer = layer
        return PagedKVRef(keys, layer), PagedKVRef(values, layer)

    def store_latent(
        self, layer: int, keys: torch.Tensor, value_dim: int
    ) -> tuple[PagedKVRef, PagedKVRef]:
        """Record the shape of a layer whose values take no memory."""
        refs: tuple[PagedKVRef, PagedKVRef] = super().store_latent(layer, keys, value_dim)
        self.usage.kv[layer] = self.usage.kv[layer]._replace(is_latent=True)
        return refs

    def attend(
        self,
        queries: torch.Tensor,
        keys: Any,
        values: Any,
        mask: MaskRule | SelectedKeys,
        score_params: ScoreParams,
        log_sums: torch.Tensor | None,
    ) -> torch.Tensor:
        """Record how a layer of the KV cache is attended to, and allocate the worst case."""
        num_heads, num_tokens, _ = queries.shape
        if not isinstance(keys, PagedKVRef):
            return queries.new_empty((num_tokens, num_heads, values.shape[3]))
        self._record_attention(keys.layer, mask, score_params)
        shape = self.usage.kv[keys.layer]
        flops_per_key = 2 * num_heads * (shape.key_dim + shape.value_dim)
        flops_per_key += self.usage.cache_work.get(keys.layer, CacheWork()).flops_per_key
        max_keys = mask.positions.shape[2] if isinstance(mask, SelectedKeys) else None
        self.usage.cache_work[keys.layer] = CacheWork(flops_per_key, max_keys)
        out = queries.new_empty((num_tokens, num_heads, shape.value_dim))
        # A layer that is stored in rows takes those, a block's output, and two parts to merge.
        rows_bytes = num_tokens * shape.row_bytes
        merge_bytes = (out.itemsize + 2 * torch.float32.itemsize) * out.numel()
        if isinstance(mask, SelectedKeys):
            merge_bytes += mask.workspace_bytes + mask.positions.nbytes
        torch.empty(rows_bytes + merge_bytes, dtype=torch.uint8)
        return out

    def _record_attention(
        self, layer: int, mask: MaskRule | SelectedKeys, score_params: ScoreParams
    ) -> None:
        shape = self.usage.kv[layer]
        window = mask.window
        if layer != self._last_stored_layer:
            self.usage.lent_layers.add(layer)
            if window != shape.window:  # Its readers disagree, so it has to keep every key.
                window = None
        self._last_stored_layer = None
        self.usage.kv[layer] = shape._replace(window=window)
        if score_params.slopes is not None:
            self.usage.has_alibi = True

    def update_states(
        self, array: SlotArrayId, shape: SlotShape, kernel: StateKernel, *inputs: Any
    ) -> torch.Tensor:
        """Record the shape of a state, and run the kernel on one slot of it."""
        self.usage.slot_arrays[array] = shape
        states = torch.empty((1, *shape.shape), dtype=shape.dtype)
        return kernel(*inputs, states, self.chunk.state_segments)

    def read_state(self, array: SlotArrayId, slot: int) -> torch.Tensor:
        """Allocate a state that an earlier piece has written."""
        shape = self.usage.slot_arrays[array]
        return torch.empty((1, *shape.shape), dtype=shape.dtype)

    def write_state(self, array: SlotArrayId, slot: int, state: torch.Tensor) -> None:
        """Record the shape of a state."""
        self.usage.slot_arrays[array] = SlotShape(tuple(state.shape[1:]), state.dtype)

    def extend_index(
        self,
        array: SlotArrayId,
        shape: SlotShape,
        seq_cache: SequenceCache,
        groups: range,
        keys: torch.Tensor,
    ) -> torch.Tensor:
        """Record the shape of an index, and allocate all of one sequence's keys."""
        self.usage.slot_arrays[array] = shape
        group_flops = 2 * max(1, self._score_heads) * shape.shape[0]
        self.usage.cache_work[array] = CacheWork(group_flops // (shape.group_tokens or 1))
        all_keys = keys.new_empty((groups.stop, *shape.shape))
        torch.empty(groups.stop * _INDEX_SLOT_BYTES, dtype=torch.uint8)
        return all_keys

    def pieces(self, score_heads: int) -> Iterator[Piece]:
        """Yield only the last two pieces, which take the most memory."""
        self._score_heads = score_heads
        max_tokens = self._max_piece_tokens(score_heads)
        # Earlier in the sequence, more tokens fit in a piece, and may fill its share better.
        spare_bytes = 0 if max_tokens == MAX_PIECE_TOKENS else PIECE_SCORE_BYTES // max_tokens
        spare = torch.empty(_SCORE_COPIES * spare_bytes, dtype=torch.uint8)
        first, *others = self.chunk.pieces(max_tokens)[-2:]
        yield first._replace(state_source=self.chunk.spans[0].state_source)
        yield from others
        del spare

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """Allocate the result, and the buffer that the backend has too."""
        return torch.empty_like(x).clone()

    def gather(self, x: torch.Tensor, widths: Sequence[int], everywhere: bool) -> torch.Tensor:
        """Allocate the backend's buffer and the ranks' parts, and then their join."""
        buffer_and_parts = x.new_empty((2, *x.shape[:-1], sum(widths)))
        return buffer_and_parts[0].clone()


def _mixing_bytes(num_tokens: int, top_k: int, down: WeightProxy, is_transposed: bool) -> int:
    """Return the most that `LoadedExperts` takes besides the sums: every choice's output, and rows.

    Those are the native kernel's scratch, or else what one expert makes of all the tokens.
    """
    hidden_size, intermediate_size = (down.transpose(1, 2) if is_transposed else down).shape[1:]
    row_values = hidden_size + 3 * intermediate_size
    num_values = num_tokens * top_k * hidden_size + 2 * scratch_rows(num_tokens, top_k) * row_values
    return num_values * down.dtype.itemsize + num_tokens * top_k * _BYTES_PER_CHOICE
