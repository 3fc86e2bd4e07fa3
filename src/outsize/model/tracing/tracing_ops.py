"""The ops of a model that runs on fake tensors.

Each one records what it was asked for, and allocates what the real op would. Some tensors here are
made only to be counted, and dropped at once.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from outsize.backend.kernels.base import ScoreParams
from outsize.memory.kv_cache.kv_layout import KVShape
from outsize.model.attention.interface import MaskRule, PagedKVRef
from outsize.model.meta_model import MetaModel
from outsize.model.ops import ModelOps, WeightProxy
from outsize.model.tracing.weight_usage import UseKind, WeightUsage, WeightUse


class TracingOps(ModelOps):
    """Records a forward step in `usage`, which the caller replaces before each one."""

    def __init__(self, meta_model: MetaModel) -> None:
        self._meta_model = meta_model
        self.usage = WeightUsage()
        self.whole_names: dict[int, str] = {}
        """The names of the tensors that are loaded whole, by their `id`."""
        self.orientations = defaultdict[str, set[bool]](set)
        """For each matrix, the values of `transposed` with which it has been multiplied."""
        self._expert_weights: set[str] = set()
        self._last_stored_layer: int | None = None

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
                WeightUse(weight.name, UseKind.MATMUL, expert, share)
                for expert in range(num_own_experts)
                for weight in weights
            ]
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

    def attend(
        self,
        queries: torch.Tensor,
        keys: Any,
        values: Any,
        mask: MaskRule,
        score_params: ScoreParams,
        log_sums: torch.Tensor | None,
    ) -> torch.Tensor:
        """Record how a layer of the KV cache is attended to, and allocate the worst case."""
        num_heads, num_tokens, _ = queries.shape
        if not isinstance(keys, PagedKVRef):
            return queries.new_empty((num_tokens, num_heads, values.shape[3]))
        self._record_attention(keys.layer, mask, score_params)
        shape = self.usage.kv[keys.layer]
        out = queries.new_empty((num_tokens, num_heads, shape.value_dim))
        # A layer that is stored in rows takes those, a block's output, and two parts to merge.
        rows_bytes = num_tokens * shape.row_bytes
        merge_bytes = (out.itemsize + 2 * torch.float32.itemsize) * out.numel()
        torch.empty(rows_bytes + merge_bytes, dtype=torch.uint8)
        return out

    def _record_attention(self, layer: int, mask: MaskRule, score_params: ScoreParams) -> None:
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

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """Allocate the result, and the buffer that the backend has too."""
        return torch.empty_like(x).clone()

    def gather(self, x: torch.Tensor, widths: Sequence[int], everywhere: bool) -> torch.Tensor:
        """Allocate the backend's buffer and the ranks' parts, and then their join."""
        buffer_and_parts = x.new_empty((2, *x.shape[:-1], sum(widths)))
        return buffer_and_parts[0].clone()
