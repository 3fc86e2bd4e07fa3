"""Tensor parallelism, as a change to a plain model: a rank keeps a slice of each matrix, and hooks join the results.

Attention is split by head and an MLP by its inner width, as transformers' plan says. Experts are dealt out whole, and
the embedding and the head are split by token.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.model.ops import UnsupportedModel, seams_of

_OUR_PLANS = {
    "opt": {
        **{f"model.decoder.layers.*.self_attn.{name}_proj": "colwise" for name in "qkv"},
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
_HEAD_COUNTS = {
    "OPTAttention": "num_heads",
    "MptAttention": "n_heads",
}  # others work it out from their inputs
_STYLES = "colwise", "colwise_in_thirds", "colwise_gather_output", "rowwise", "rowwise_split_input"
_UNIT = 16  # an uneven share still starts on a whole vector


class ShardRanges(NamedTuple):
    """The runs of one dimension that a rank keeps."""

    dim: int
    runs: tuple[range, ...]

    def of(self, whole: StoredTensor) -> StoredTensor:
        return StoredTensor.cat(
            [whole.narrow(self.dim, run.start, len(run)) for run in self.runs], self.dim
        )


class TensorParallel:
    """Cuts a model on the meta device down to one rank's share. No share is larger than rank 0's."""

    def __init__(self, model: PreTrainedModel, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self.cuts: dict[int, ShardRanges] = {}
        """By the `id` of the parameter."""
        self.exchanges: dict[nn.Module, int] = {}
        """The modules that end in one, with the values in it for each token."""
        plan = _OUR_PLANS.get(model.config.model_type) or model.tp_plan or {}
        text, head = model.config.get_text_config(decoder=True), model.get_output_embeddings()
        if not any(style.startswith("rowwise") for style in plan.values()):
            raise UnsupportedModel("transformers has no plan to split its matrices")
        if text.num_attention_heads % ranks:
            raise UnsupportedModel(f"its {text.num_attention_heads} heads do not divide by {ranks}")
        for name, module in list(model.named_modules()):
            self._slice_children(module, re.sub(r"\b\d+\b", "*", name), plan, head)
            if hasattr(module, "has_gate") and hasattr(module, "down_proj"):
                self._deal_experts(module, text.hidden_size)
        if type(head) is nn.Linear and isinstance(
            table := model.get_input_embeddings(), nn.Embedding
        ):
            self._slice_outputs(head, gathers=True, everywhere=False)
            self._slice_table(table)

    def _runs(self, size: int) -> list[range]:
        """Of every rank."""
        unit = (
            _UNIT if size % self._ranks and size % _UNIT == 0 and size >= _UNIT * self._ranks else 1
        )
        if size < self._ranks:
            raise UnsupportedModel(
                f"a matrix of {size} rows or experts does not divide by {self._ranks}"
            )
        edges = [-(-size // unit * rank // self._ranks) * unit for rank in range(self._ranks + 1)]
        return list(map(range, edges, edges[1:]))

    def _cut(self, parameter: torch.Tensor | None, dim: int, *runs: range) -> None:
        if parameter is not None and id(parameter) not in self.cuts:  # a tied one comes twice
            self.cuts[id(parameter)] = ShardRanges(dim, runs)
            shape = (*parameter.shape[:dim], sum(map(len, runs)), *parameter.shape[dim + 1 :])
            parameter.data = parameter.new_empty(shape)

    def _slice_children(
        self, parent: Any, pattern: str, plan: Mapping[str, str], head: nn.Module | None
    ) -> None:
        for name, parameter in parent.named_parameters(recurse=False):
            if (
                plan.get(f"{pattern}.{name}") == "colwise" and parameter.ndim == 1
            ):  # one for each head, as sinks are
                self._cut(parameter, 0, self._runs(len(parameter))[self._rank])
        for name, module in parent.named_children():
            if (style := plan.get(f"{pattern}.{name}")) not in _STYLES or module is head:
                continue
            if type(module) is not nn.Linear:
                raise UnsupportedModel(f"its {name} is no plain matrix")
            if style.startswith("rowwise"):
                self._slice_inputs(module, splits=style == "rowwise_split_input")
            elif (
                style == "colwise" and name in ("k_proj", "v_proj") and hasattr(parent, "head_dim")
            ):
                self._keep_rows(
                    module, self._kv_rows(module.out_features // parent.head_dim, parent.head_dim)
                )
            elif style == "colwise_in_thirds":
                own = self._runs(third := module.out_features // 3)[self._rank]
                self._keep_rows(
                    module, *(range(own.start + at, own.stop + at) for at in (0, third, 2 * third))
                )
            else:
                self._slice_outputs(module, gathers=style == "colwise_gather_output")
        if count := _HEAD_COUNTS.get(type(parent).__name__):
            own = self._runs(getattr(parent, count))[self._rank]
            setattr(parent, count, len(own))
            parent.first_head = own.start

    def _kv_rows(self, heads: int, head_dim: int) -> range:
        """With fewer heads than ranks, several ranks keep the same one."""
        if heads % self._ranks and self._ranks % heads:
            raise UnsupportedModel(f"its {heads} key heads do not divide by {self._ranks}")
        first = self._rank * heads // self._ranks
        return range(first * head_dim, (first + max(1, heads // self._ranks)) * head_dim)

    def _keep_rows(self, module: Any, *runs: range) -> None:
        for parameter in (
            module.weight,
            module.bias,
            module.lora_B.weight if hasattr(module, "lora_B") else None,
        ):
            self._cut(parameter, 0, *runs)

    def _slice_outputs(self, module: nn.Linear, gathers: bool, everywhere: bool = True) -> None:
        runs = self._runs(module.out_features)
        self._keep_rows(module, runs[self._rank])
        if gathers:
            module.register_forward_hook(partial(_gather, [len(run) for run in runs], everywhere))
            self.exchanges[module] = module.out_features * everywhere

    def _slice_inputs(self, module: Any, splits: bool) -> None:
        own = self._runs(module.in_features)[self._rank]
        for parameter in (
            module.weight,
            module.lora_A.weight if hasattr(module, "lora_A") else None,
        ):
            self._cut(parameter, 1, own)
        if self._rank:
            module.bias = None
        if splits:
            module.register_forward_pre_hook(lambda _, args: args[0][..., own.start : own.stop])
        self._end_in_sum(module, module.out_features)

    def _slice_table(self, table: nn.Embedding) -> None:
        own = self._runs(table.num_embeddings)[self._rank]
        self._cut(table.weight, 0, own)
        table.forward = partial(_look_up_own, own, table.forward)  # type: ignore[method-assign]
        self._end_in_sum(table, table.embedding_dim)

    def _deal_experts(self, experts: Any, width: int) -> None:
        if (count := len(experts.down_proj)) < self._ranks:
            return
        own = self._runs(count)[self._rank]
        for parameter in experts.parameters():
            if len(parameter) == count:
                self._cut(parameter, 0, own)
        experts.own_experts, experts.all_experts = own, count
        self._end_in_sum(experts, width)

    def _end_in_sum(self, module: nn.Module, width: int) -> None:
        module.register_forward_hook(lambda module, _, output: seams_of(module).sum(output))
        self.exchanges[module] = width


def _gather(
    widths: Sequence[int], everywhere: bool, module: nn.Module, _: object, own: torch.Tensor
) -> torch.Tensor:
    return seams_of(module).gather(own, widths, everywhere)


def _look_up_own(
    own: range, forward: Callable[[torch.Tensor], torch.Tensor], ids: torch.Tensor
) -> torch.Tensor:
    """Zeros for the tokens of other ranks."""
    shifted = ids - own.start
    kept = shifted.clamp(0, len(own) - 1)
    return forward(kept).masked_fill_((kept != shifted)[..., None], 0)
