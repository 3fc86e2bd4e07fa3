"""Tensor parallelism, as a change to a plain model.

A rank keeps a slice of each matrix, and hooks join the ranks' results. Attention is split by head
and an MLP by its inner width, as transformers' plan says. Experts are dealt out whole, and the
embedding and the head are split by token.

In a plan, "colwise" splits a layer's outputs, and "rowwise" its inputs.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.model.ops import UnsupportedModel, ops_of
from outsize.utils.integers import ceil_div

# For types that transformers has no plan for.
_OUR_PLANS = {
    "opt": {
        "model.decoder.layers.*.self_attn.q_proj": "colwise",
        "model.decoder.layers.*.self_attn.k_proj": "colwise",
        "model.decoder.layers.*.self_attn.v_proj": "colwise",
        "model.decoder.layers.*.self_attn.out_proj": "rowwise",
        "model.decoder.layers.*.fc1": "colwise",
        "model.decoder.layers.*.fc2": "rowwise",
    },
    "mpt": {
        "transformer.blocks.*.attn.Wqkv": "colwise_in_thirds",
        "transformer.blocks.*.attn.out_proj": "rowwise",
        "transformer.blocks.*.ffn.up_proj": "colwise",
        "transformer.blocks.*.ffn.down_proj": "rowwise",
    },
}
# Other attention modules work out their number of heads from their inputs.
_HEAD_COUNT_ATTRIBUTES = {"OPTAttention": "num_heads", "MptAttention": "n_heads"}
_LINEAR_STYLES = (
    "colwise",
    "colwise_in_thirds",
    "colwise_gather_output",
    "rowwise",
    "rowwise_split_input",
)
_VECTOR_VALUES = 16  # An uneven share still starts on a whole vector, where it can.


class ShardRanges(NamedTuple):
    """The ranges of one dimension of a tensor that a rank keeps."""

    dim: int
    ranges: tuple[range, ...]

    def take_from(self, whole: StoredTensor) -> StoredTensor:
        """Return the rank's part of a stored tensor."""
        parts = [whole.narrow(self.dim, kept.start, len(kept)) for kept in self.ranges]
        return StoredTensor.cat(parts, self.dim)


class TensorParallel:
    """Cuts a model on the meta device down to one rank's share. None is larger than rank 0's."""

    def __init__(self, model: PreTrainedModel, rank: int, num_ranks: int) -> None:
        self._rank = rank
        self._num_ranks = num_ranks
        self._shards: dict[int, ShardRanges] = {}
        """By the `id` of the parameter."""
        self.collective_widths: dict[nn.Module, int] = {}
        """For each module that ends in a collective, the values that it moves for each token."""

        plan = _OUR_PLANS.get(model.config.model_type) or model.tp_plan or {}
        text_config = model.config.get_text_config(decoder=True)
        head = model.get_output_embeddings()
        if not any(style.startswith("rowwise") for style in plan.values()):
            raise UnsupportedModel("transformers has no plan to split its matrices")
        num_heads = text_config.num_attention_heads
        if num_heads % num_ranks:
            raise UnsupportedModel(f"its {num_heads} heads do not divide by {num_ranks}")

        for name, module in list(model.named_modules()):
            pattern = re.sub(r"\b\d+\b", "*", name)
            self._shard_planned_members(module, pattern, plan, head)
            self._shard_head_count(module)
            if hasattr(module, "has_gate") and hasattr(module, "down_proj"):
                self._deal_experts(module, text_config.hidden_size)
        if type(head) is nn.Linear:
            embedding = model.get_input_embeddings()
            if isinstance(embedding, nn.Embedding):
                self._shard_outputs(head)
                self._end_in_gather(head, everywhere=False)  # Only rank 0 chooses tokens.
                self._shard_embedding(embedding)

    def shard_of(self, parameter: torch.Tensor) -> ShardRanges | None:
        """Return what this rank keeps of a parameter, or None if it keeps all of it."""
        return self._shards.get(id(parameter))

    def _shard_planned_members(
        self, parent: nn.Module, pattern: str, plan: Mapping[str, str], head: nn.Module | None
    ) -> None:
        """Split those of a module's own parameters and linear layers that the plan names."""
        for name, parameter in parent.named_parameters(recurse=False):
            # Such a vector has a value for each head, as attention sinks do.
            if plan.get(f"{pattern}.{name}") == "colwise" and parameter.ndim == 1:
                self._shrink(parameter, 0, [self._own_range(len(parameter))])
        for name, module in parent.named_children():
            style = plan.get(f"{pattern}.{name}")
            if style not in _LINEAR_STYLES or module is head:
                continue
            if type(module) is not nn.Linear:
                raise UnsupportedModel(f"its {name} is no plain matrix")
            if style == "colwise" and name in ("k_proj", "v_proj") and hasattr(parent, "head_dim"):
                self._shard_kv_heads(module, parent)
            else:
                self._shard_linear(module, style)

    def _shard_linear(self, module: nn.Linear, style: str) -> None:
        if style.startswith("rowwise"):
            self._shard_inputs(module, splits_input=style == "rowwise_split_input")
        elif style == "colwise_in_thirds":  # Queries, keys and values are in one matrix.
            third = module.out_features // 3
            own = self._own_range(third)
            starts = (0, third, 2 * third)
            self._keep_outputs(module, [range(at + own.start, at + own.stop) for at in starts])
        else:
            self._shard_outputs(module)
            if style == "colwise_gather_output":
                self._end_in_gather(module, everywhere=True)

    def _shard_outputs(self, module: nn.Linear) -> None:
        self._keep_outputs(module, [self._own_range(module.out_features)])

    def _shard_kv_heads(self, module: nn.Linear, attention: Any) -> None:
        """Keep whole heads of keys or values. With fewer heads than ranks, several keep each."""
        head_dim = attention.head_dim
        num_heads = module.out_features // head_dim
        if num_heads % self._num_ranks and self._num_ranks % num_heads:
            raise UnsupportedModel(f"its {num_heads} key heads do not divide by {self._num_ranks}")
        first_head = self._rank * num_heads // self._num_ranks
        stop_head = first_head + max(1, num_heads // self._num_ranks)
        self._keep_outputs(module, [range(first_head * head_dim, stop_head * head_dim)])

    def _keep_outputs(self, module: Any, ranges: Sequence[range]) -> None:
        self._shrink(module.weight, 0, ranges)
        if module.bias is not None:
            self._shrink(module.bias, 0, ranges)
        if hasattr(module, "lora_B"):
            self._shrink(module.lora_B.weight, 0, ranges)

    def _shard_inputs(self, module: Any, splits_input: bool) -> None:
        """Keep some of a layer's inputs. With `splits_input`, it is still given all of them."""
        own = self._own_range(module.in_features)
        self._shrink(module.weight, 1, [own])
        if hasattr(module, "lora_A"):
            self._shrink(module.lora_A.weight, 1, [own])
        if self._rank != 0:  # The sum must have the bias only once.
            module.bias = None
        if splits_input:
            module.register_forward_pre_hook(lambda _, args: args[0][..., own.start : own.stop])
        self._end_in_all_reduce(module, module.out_features)

    def _shard_head_count(self, module: Any) -> None:
        """Tell an attention module that states its number of heads which of them it has."""
        if attribute := _HEAD_COUNT_ATTRIBUTES.get(type(module).__name__):
            own = self._own_range(getattr(module, attribute))
            setattr(module, attribute, len(own))
            module.first_head = own.start

    def _shard_embedding(self, embedding: Any) -> None:
        own = self._own_range(embedding.num_embeddings)
        self._shrink(embedding.weight, 0, [own])
        embedding.forward = partial(_look_up_own_tokens, own, embedding.forward)
        self._end_in_all_reduce(embedding, embedding.embedding_dim)

    def _deal_experts(self, experts: Any, hidden_size: int) -> None:
        """Keep some of the experts, whole. With fewer experts than ranks, keep them all."""
        num_experts = len(experts.down_proj)
        if num_experts < self._num_ranks:
            return
        own = self._own_range(num_experts)
        for parameter in experts.parameters():
            if len(parameter) == num_experts:
                self._shrink(parameter, 0, [own])
        experts.own_experts = own
        experts.all_experts = num_experts
        self._end_in_all_reduce(experts, hidden_size)

    def _end_in_all_reduce(self, module: nn.Module, width: int) -> None:
        module.register_forward_hook(_all_reduce_output)
        self.collective_widths[module] = width

    def _end_in_gather(self, module: nn.Linear, everywhere: bool) -> None:
        widths = [len(share) for share in self._split(module.out_features)]
        module.register_forward_hook(partial(_gather_output, widths, everywhere))
        self.collective_widths[module] = module.out_features if everywhere else 0

    def _shrink(self, parameter: torch.Tensor, dim: int, ranges: Sequence[range]) -> None:
        """Note which part of a parameter this rank keeps, and give it the shape of that part."""
        if id(parameter) in self._shards:  # A tied one comes twice.
            return
        self._shards[id(parameter)] = ShardRanges(dim, tuple(ranges))
        shape = list(parameter.shape)
        shape[dim] = sum(map(len, ranges))
        parameter.data = parameter.new_empty(shape)

    def _own_range(self, size: int) -> range:
        return self._split(size)[self._rank]

    def _split(self, size: int) -> list[range]:
        """Return every rank's share of a dimension."""
        num_ranks = self._num_ranks
        if size < num_ranks:
            raise UnsupportedModel(
                f"a matrix of {size} rows or experts does not divide by {num_ranks}"
            )
        is_uneven = size % num_ranks != 0
        has_vector_each = size % _VECTOR_VALUES == 0 and size >= _VECTOR_VALUES * num_ranks
        step = _VECTOR_VALUES if is_uneven and has_vector_each else 1
        num_steps = size // step
        edges = [ceil_div(num_steps * rank, num_ranks) * step for rank in range(num_ranks + 1)]
        return [range(start, stop) for start, stop in pairwise(edges)]


def _all_reduce_output(module: nn.Module, _: object, output: torch.Tensor) -> torch.Tensor:
    return ops_of(module).all_reduce(output)


def _gather_output(
    widths: Sequence[int], everywhere: bool, module: nn.Module, _: object, output: torch.Tensor
) -> torch.Tensor:
    return ops_of(module).gather(output, widths, everywhere)


def _look_up_own_tokens(
    own: range, forward: Callable[[torch.Tensor], torch.Tensor], ids: torch.Tensor
) -> torch.Tensor:
    """Return the embeddings of this rank's tokens, and zeros for those of other ranks."""
    shifted = ids - own.start
    clamped = shifted.clamp(0, len(own) - 1)
    return forward(clamped).masked_fill_((clamped != shifted)[..., None], 0)
