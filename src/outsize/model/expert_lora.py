"""LoRA on stacked experts, and how PEFT stores it.

A stack such as `mlp.experts.down_proj` is one parameter that holds every expert's matrix. Its two
factors are stacks too, `mlp.experts.lora_A.down_proj` of [experts, rank, inputs] and
`mlp.experts.lora_B.down_proj` of [experts, outputs, rank]. PEFT has other names for them, and
flattens each into a matrix.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from outsize.checkpoint.stored_tensor import StoredTensor

STACK_NAMES = ("gate_up_proj", "up_proj", "down_proj")
"""What a module of experts calls its stacks, in the order in which it declares them."""


def expert_stacks(model: nn.Module) -> dict[str, Any]:
    """Return the stacks that LoRA can change, by name, each with the module that holds it."""
    stacks = {}
    for name, module in model.named_modules():
        if hasattr(module, "has_gate") and hasattr(module, "down_proj"):
            up_name = "gate_up_proj" if module.has_gate else "up_proj"
            stacks[f"{name}.{up_name}"] = module
            stacks[f"{name}.down_proj"] = module
    return stacks


def factor_name(stack: str, factor: str) -> str:
    """Return the name of the parameter that is a stack's factor `A` or `B`."""
    module, _, attribute = stack.rpartition(".")
    return f"{module}.lora_{factor}.{attribute}"


def attach_factors(
    module: Any, attribute: str, *, rank: int, scale: float, dtype: torch.dtype
) -> None:
    """Give one stack of a module of experts its two factors, on the meta device."""
    num_experts, num_outputs, num_inputs = getattr(module, attribute).shape
    if module.is_transposed:
        num_inputs, num_outputs = num_outputs, num_inputs
    if not has_factors(module):
        module.lora_A = nn.Module()
        module.lora_B = nn.Module()
        module.lora_scales = {}
    factor_a = torch.empty((num_experts, rank, num_inputs), device="meta", dtype=dtype)
    factor_b = torch.empty((num_experts, num_outputs, rank), device="meta", dtype=dtype)
    module.lora_A.register_parameter(attribute, nn.Parameter(factor_a))
    module.lora_B.register_parameter(attribute, nn.Parameter(factor_b))
    module.lora_scales[attribute] = scale


def has_factors(module: nn.Module) -> bool:
    """Return whether an adapter changes any stack of a module of experts."""
    return "lora_scales" in module.__dict__


def add_update(
    module: Any, attribute: str, expert: int, x: torch.Tensor, output: torch.Tensor
) -> torch.Tensor:
    """Return `output`, which is `x` times one expert's matrix, plus what any adapter adds."""
    if not has_factors(module) or attribute not in module.lora_scales:
        return output
    x = torch.nn.functional.linear(x, getattr(module.lora_A, attribute)[expert])
    x = torch.nn.functional.linear(x, getattr(module.lora_B, attribute)[expert])
    return torch.add(output, x, alpha=module.lora_scales[attribute])


def peft_modules(stacks: Iterable[str]) -> dict[str, str]:
    """Return the module under which PEFT stores the factors of each of these stacks.

    PEFT wraps a module of experts once for each stack that it adapts, the first stack innermost.
    """
    names = set(stacks)
    modules = {}
    for stack in names:
        module, _, attribute = stack.rpartition(".")
        later_attributes = STACK_NAMES[STACK_NAMES.index(attribute) + 1 :]
        num_wrappers = sum(f"{module}.{later}" in names for later in later_attributes)
        modules[stack] = module + ".base_layer" * num_wrappers
    return modules


def peft_shape(factor: str, shape: torch.Size) -> tuple[int, int]:
    """Return the shape of the matrix as which PEFT stores a factor of this shape."""
    if factor == "A":
        num_experts, rank, num_inputs = shape
        return num_experts * rank, num_inputs
    num_experts, num_outputs, rank = shape
    return num_outputs, rank * num_experts


def as_stack(factor: str, matrix: StoredTensor, rank: int) -> StoredTensor:
    """Return a view of PEFT's matrix as the stack that it stands for.

    The rows of A are grouped by expert, whereas the columns of B take the experts in turn.
    """
    [extent] = matrix.extents
    num_rows, num_columns = extent.shape
    row_stride, column_stride = extent.strides
    if factor == "A":
        shape = (num_rows // rank, rank, num_columns)
        strides = (rank * row_stride, row_stride, column_stride)
    else:
        num_experts = num_columns // rank
        shape = (num_experts, num_rows, rank)
        strides = (column_stride, row_stride, num_experts * column_stride)
    return StoredTensor.of(replace(extent, shape=shape, strides=strides, origin=(0, 0, 0)))
