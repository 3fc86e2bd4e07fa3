"""Runs a mixture of experts so that its backward pass is cheap.

Indexing a tensor once for each expert would give each a gradient of that tensor's whole size. So
the tokens are sorted by expert once, and then split.
"""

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

    order = choices.flatten().argsort(stable=True)[: sum(counts)]
    sorted_tokens = order // choices.shape[1]
    sorted_inputs = hidden_states.index_select(0, sorted_tokens)
    sorted_weights = routing_weights.flatten()[order, None]
    groups = [each.split(counts) for each in (sorted_tokens, sorted_inputs, sorted_weights)]

    out = torch.zeros_like(hidden_states, dtype=torch.float32)
    for expert, (tokens, x, weights) in enumerate(zip(*groups, strict=True)):
        if len(tokens):
            x = _run_expert(module, up_name, expert, x, weights)
            out.index_add_(0, tokens, x.float())
    return out.to(hidden_states.dtype)


def _run_expert(
    module: Any, up_name: str, expert: int, x: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Return one expert's output for its tokens, times their routing `weights` of [tokens, 1]."""
    x = _multiply(module, up_name, expert, x)
    if module.has_bias:
        x = x + getattr(module, f"{up_name}_bias")[expert]
    x = module._apply_gate(x) if module.has_gate else module.act_fn(x)

    if is_linear_in_down_proj(module):
        # Weighting the input gives the same sum, and autograd then keeps no output.
        x = _multiply(module, "down_proj", expert, (x * weights).to(x.dtype))
        return x + weights * module.down_proj_bias[expert] if module.has_bias else x
    x = _multiply(module, "down_proj", expert, x)
    if module.has_bias:
        x = x + module.down_proj_bias[expert]
    experts = torch.full((len(x),), expert, device=x.device)
    normalized: torch.Tensor = module._apply_post_expert_norm(x, experts)
    return normalized * weights


def _multiply(module: Any, name: str, expert: int, x: torch.Tensor) -> torch.Tensor:
    weight = getattr(module, name)[expert]
    output = torch.nn.functional.linear(x, weight.T if module.is_transposed else weight)
    return expert_lora.add_update(module, name, expert, x, output)
