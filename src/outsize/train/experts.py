"""Runs a mixture of experts so that its backward pass is cheap.

Indexing a tensor once for each expert would give each a gradient of that tensor's whole size. So
the tokens are sorted by expert once, and only the matmuls take one expert at a time.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from outsize.model import expert_lora, patches
from outsize.model.ops import WeightProxy, ops_of


def use_training_experts(model: nn.Module) -> None:
    """Have every mixture of experts in `model` run through `experts_forward`."""
    patches.set_experts(model, experts_forward, name="outsize_training")


def is_linear_in_down_proj(module: Any) -> bool:
    """Return whether no gradient inside a module of experts needs its last matmuls' outputs."""
    return not module.has_post_expert_norm


def experts_forward(
    module: Any, hidden_states: torch.Tensor, choices: torch.Tensor, routing_weights: torch.Tensor
) -> torch.Tensor:
    """Return each token's weighted sum of its experts' outputs, as inference's function does."""
    up_name = "gate_up_proj" if module.has_gate else "up_proj"
    stacks = (getattr(module, up_name), module.down_proj)
    counts = ops_of(module).route(
        choices, [each for each in stacks if isinstance(each, WeightProxy)]
    )

    used_experts = [expert for expert, count in enumerate(counts) if count]
    sizes = [counts[expert] for expert in used_experts]
    order = choices.flatten().argsort(stable=True)[: sum(sizes)]
    tokens = order // choices.shape[1]
    experts = choices.flatten()[order]
    weights = routing_weights.flatten()[order, None]

    def multiply(name: str, x: torch.Tensor) -> Iterator[torch.Tensor]:
        return map(partial(_multiply, module, name), used_experts, x.split(sizes))

    def biases(name: str) -> torch.Tensor:
        stack: torch.Tensor = getattr(module, f"{name}_bias")
        return stack.float()[experts]  # Its gradient is then summed in float32.

    x = torch.cat(list(multiply(up_name, hidden_states.index_select(0, tokens))))
    if module.has_bias:
        x = x + biases(up_name).to(x.dtype)
    x = module._apply_gate(x) if module.has_gate else module.act_fn(x)

    out = torch.zeros_like(hidden_states, dtype=torch.float32)
    if is_linear_in_down_proj(module):
        # Weighting the inputs gives the same sum, and autograd then keeps no output.
        outputs = multiply("down_proj", (x * weights).to(x.dtype))
        for own_tokens, output in zip(tokens.split(sizes), outputs, strict=True):
            out.index_add_(0, own_tokens, output.float())
        if module.has_bias:
            out.index_add_(0, tokens, biases("down_proj") * weights)
    else:
        x = torch.cat(list(multiply("down_proj", x)))
        if module.has_bias:
            x = x + biases("down_proj").to(x.dtype)
        out.index_add_(0, tokens, module._apply_post_expert_norm(x, experts).float() * weights)
    return out.to(hidden_states.dtype)


def _multiply(module: Any, name: str, expert: int, x: torch.Tensor) -> torch.Tensor:
    weight = getattr(module, name)[expert]
    output = torch.nn.functional.linear(x, weight.T if module.is_transposed else weight)
    return expert_lora.add_update(module, name, expert, x, output)
