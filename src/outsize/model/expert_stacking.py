"""Stacks experts that a checkpoint stores one by one, where transformers has no rule to.

Quantizing libraries save every expert as modules of its own, whatever the original model did.
"""

import re
from collections.abc import Callable, Mapping

import torch

from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.errors import InputError, first_line

_EXPERT_KEY = re.compile(r"(?P<module>.+\.experts)\.\d+\.(?:gate|up|down)_proj\.weight")


def stack_experts(
    index: Mapping[str, StoredTensor],
    rename: Callable[[str], str],
    parameters: Mapping[str, torch.Tensor],
    model_name: str,
) -> dict[str, StoredTensor]:
    """Return the `gate_up_proj` and `down_proj` of each module whose experts are in `index`.

    `rename` turns a key of the checkpoint into the name of one of the model's `parameters`.
    """
    modules = {match["module"] for match in map(_EXPERT_KEY.fullmatch, index) if match}
    stacks: dict[str, StoredTensor] = {}
    for module in sorted(modules):
        # Some files keep Gemma 4's experts under `moe`, as its first release did.
        stacked_module = module.replace(".moe.experts", ".experts")
        gate_up_name = rename(f"{stacked_module}.gate_up_proj")
        down_name = rename(f"{stacked_module}.down_proj")
        # Only gpt-oss's experts have biases, and they interleave the gate with the other rows.
        if gate_up_name not in parameters or f"{gate_up_name}_bias" in parameters:
            continue
        shapes = (parameters[gate_up_name].shape, parameters[down_name].shape)
        gate_up, down = _stack_module(index, module, shapes[0][0], model_name)
        if (gate_up.shape, down.shape) != shapes:  # Llama 4 has them as [inputs, outputs].
            gate_up, down = gate_up.transpose(1, 2), down.transpose(1, 2)
        stacks |= {gate_up_name: gate_up, down_name: down}
    return stacks


def _stack_module(
    index: Mapping[str, StoredTensor], module: str, num_experts: int, model_name: str
) -> tuple[StoredTensor, StoredTensor]:
    def stack(projection: str) -> StoredTensor:
        keys = [f"{module}.{expert}.{projection}.weight" for expert in range(num_experts)]
        return StoredTensor.stack([index[key] for key in keys])

    try:
        return StoredTensor.cat([stack("gate_proj"), stack("up_proj")], 1), stack("down_proj")
    except KeyError as error:
        raise InputError(
            f"{model_name} lacks the tensor {error.args[0]}, which its config calls for."
        ) from None
    except ValueError as error:
        raise InputError(
            f"{model_name} has experts of different sizes in {module}: {first_line(error)}."
        ) from None
