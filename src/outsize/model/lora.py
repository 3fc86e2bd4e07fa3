"""LoRA (arXiv 2106.09685): two thin matrices beside a frozen one. They become ordinary weights of the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from outsize.errors import InputError


class LoraWeights(NamedTuple):
    rank: int
    scale: float


@dataclass(frozen=True)
class Lora:
    modules: Mapping[str, LoraWeights]

    def attach(self, model: nn.Module, dtype: torch.dtype) -> None:
        linears = linear_modules(model)
        for name, (rank, scale) in self.modules.items():
            if name not in linears:
                raise InputError(
                    f"The adapter changes {name}, which is no linear layer here. Is it for this model?"
                )
            module = linears[name]
            outputs, inputs = module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
            module.lora_A = nn.Linear(inputs, rank, bias=False, device="meta", dtype=dtype)
            module.lora_B = nn.Linear(rank, outputs, bias=False, device="meta", dtype=dtype)
            module.register_forward_hook(partial(_add_update, scale))

    def names(self) -> list[str]:
        return [f"{module}.lora_{factor}.weight" for module in self.modules for factor in "AB"]


def _add_update(
    scale: float, module: Any, args: Sequence[torch.Tensor], output: torch.Tensor
) -> torch.Tensor:
    return torch.add(output, module.lora_B(module.lora_A(args[0])), alpha=scale)


def linear_modules(model: nn.Module) -> dict[str, Any]:
    """Not a subclass with its own forward, such as a router that returns its choices."""
    plain = nn.Linear.forward, Conv1D.forward
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).forward in plain or type(module).__name__ == "FalconLinear"
    }
