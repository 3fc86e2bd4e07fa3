"""LoRA (arXiv 2106.09685): two thin matrices beside a frozen one, whose product is added to it.

Once attached, they are ordinary weights of the model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from outsize.errors import InputError
from outsize.model.expert_lora import attach_factors, expert_stacks, factor_name


class LoraWeights(NamedTuple):
    """The size of one layer's two matrices, and what their product is multiplied by."""

    rank: int
    scale: float


@dataclass(frozen=True)
class Lora:
    """What an adapter changes, by name. It holds no values."""

    modules: Mapping[str, LoraWeights]
    """The linear layers."""
    stacks: Mapping[str, LoraWeights] = field(default_factory=dict)
    """The parameters that hold a matrix for each expert."""

    def attach(self, model: nn.Module, dtype: torch.dtype) -> None:
        """Give each layer and stack its `lora_A` and `lora_B`, on the meta device."""
        self._attach_to_linears(model, dtype)
        stacks = expert_stacks(model)
        for name, (rank, scale) in self.stacks.items():
            if name not in stacks:
                raise InputError(
                    f"The adapter changes {name}, which is no stack of experts here. "
                    "Is it for this model?"
                )
            attribute = name.rpartition(".")[2]
            attach_factors(stacks[name], attribute, rank=rank, scale=scale, dtype=dtype)

    def _attach_to_linears(self, model: nn.Module, dtype: torch.dtype) -> None:
        linears = linear_modules(model)
        for name, (rank, scale) in self.modules.items():
            if name not in linears:
                raise InputError(
                    f"The adapter changes {name}, which is no linear layer here. "
                    "Is it for this model?"
                )
            module = linears[name]
            if isinstance(module, Conv1D):
                num_inputs, num_outputs = module.weight.shape
            else:
                num_outputs, num_inputs = module.weight.shape
            module.lora_A = nn.Linear(num_inputs, rank, bias=False, device="meta", dtype=dtype)
            module.lora_B = nn.Linear(rank, num_outputs, bias=False, device="meta", dtype=dtype)
            module.lora_scale = scale
            module.register_forward_hook(_add_update)

    def names(self) -> list[str]:
        """Return the names of the parameters that `attach` adds."""
        names = [f"{module}.lora_{factor}.weight" for module in self.modules for factor in "AB"]
        return names + self.stack_factor_names()

    def stack_factor_names(self) -> list[str]:
        """Return those of `names` that belong to stacks of experts."""
        return [factor_name(stack, factor) for stack in self.stacks for factor in "AB"]


def _add_update(module: Any, args: Sequence[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    return torch.add(output, module.lora_B(module.lora_A(args[0])), alpha=module.lora_scale)


def linear_modules(model: nn.Module) -> dict[str, Any]:
    """Return the layers that LoRA can change, by name.

    That leaves out a subclass with its own forward, such as a router that returns its choices.
    """
    plain_forwards = (nn.Linear.forward, Conv1D.forward)
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).forward in plain_forwards or type(module).__name__ == "FalconLinear"
    }
