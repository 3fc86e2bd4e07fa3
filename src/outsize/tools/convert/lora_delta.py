"""What merging a LoRA adapter adds to each weight."""

from dataclasses import dataclass
from math import prod

import torch
from transformers.pytorch_utils import Conv1D

from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.model.adapter import Adapter
from outsize.model.expert_lora import factor_name
from outsize.model.meta_model import MetaModel
from outsize.model.weight_mapping import match_tensors


@dataclass(frozen=True)
class LoraDelta:
    """Stands for `scale * left @ right`, with both factors still in the adapter's file."""

    left: StoredTensor  # [rows, rank], or for a stack [experts, rows, rank]
    right: StoredTensor  # [rank, columns], or for a stack [experts, rank, columns]
    scale: float
    first_expert: int = 0
    first_row: int = 0
    """With `first_expert`, where the part of the weight that it is added to starts."""

    @property
    def working_bytes(self) -> int:
        """Return the RAM that both factors take while they are merged."""
        return torch.float32.itemsize * (prod(self.left.shape) + prod(self.right.shape))


def find_deltas(meta_model: MetaModel, adapter: Adapter, adapter_name: str) -> dict[str, LoraDelta]:
    """Return the delta of each weight that the adapter changes, by the weight's name.

    `meta_model` must have the adapter's layers attached.
    """
    factors = match_tensors(meta_model, adapter.index, adapter.lora.names(), adapter_name)
    deltas = {}
    for module_name, lora_weights in adapter.lora.modules.items():
        name = f"{module_name}.weight"
        lora_a = factors[f"{module_name}.lora_A.weight"]  # [rank, inputs]
        lora_b = factors[f"{module_name}.lora_B.weight"]  # [outputs, rank]
        scale = lora_weights.scale
        if isinstance(meta_model.places[name].module, Conv1D):  # Its weight is [inputs, outputs].
            deltas[name] = LoraDelta(lora_a.transpose(0, 1), lora_b.transpose(0, 1), scale)
        else:
            deltas[name] = LoraDelta(lora_b, lora_a, scale)
    for name, lora_weights in adapter.lora.stacks.items():
        lora_a = factors[factor_name(name, "A")]
        lora_b = factors[factor_name(name, "B")]
        scale = lora_weights.scale
        if meta_model.places[name].module.is_transposed:
            deltas[name] = LoraDelta(lora_a.transpose(1, 2), lora_b.transpose(1, 2), scale)
        else:
            deltas[name] = LoraDelta(lora_b, lora_a, scale)
    return deltas
