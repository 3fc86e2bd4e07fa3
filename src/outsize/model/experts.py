"""Runs a mixture of experts one expert at a time, so that one that no token chose is never read."""

from typing import Any

import torch
from torch import nn

from outsize.model import expert_lora, patches
from outsize.model.ops import WeightProxy, ops_of


def use_our_experts(model: nn.Module) -> None:
    """Have every mixture of experts in `model` run through `experts_forward`."""
    patches.set_experts(model, experts_forward)


def experts_forward(
    module: Any, hidden_states: torch.Tensor, choices: torch.Tensor, routing_weights: torch.Tensor
) -> torch.Tensor:
    """Return, for each token, the weighted sum of its experts' outputs.

    Args:
        module: One of transformers' modules of experts, whose weights are stacked in 3-D tensors.
        hidden_states: [tokens, hidden].
        choices: [tokens, top_k]. The experts that the router chose.
        routing_weights: [tokens, top_k]. How much each choice counts.
    """
    up_name = "gate_up_proj" if module.has_gate else "up_proj"
    weights = (getattr(module, up_name), module.down_proj)
    proxies = [weight for weight in weights if isinstance(weight, WeightProxy)]
    if own_experts := getattr(module, "own_experts", None):
        choices = _to_local_experts(choices, own_experts)
    top_k = choices.shape[1]

    out = torch.zeros_like(hidden_states, dtype=torch.float32)
    choices_by_expert = choices.flatten().argsort(stable=True)
    # Counting also starts the reads of the chosen experts, which the projections then wait for.
    counts = ops_of(module).route(choices, proxies)
    start = 0
    for expert, count in enumerate(counts):
        if not count:
            continue
        own_choices = choices_by_expert[start : start + count]
        start += count
        tokens = own_choices // top_k
        x = _project(module, up_name, expert, hidden_states[tokens])
        x = _project(module, "down_proj", expert, _activate(module, x))
        if module.has_post_expert_norm:
            x = module._apply_post_expert_norm(x, torch.full_like(tokens, expert))
        out.index_add_(0, tokens, x.float() * routing_weights.flatten()[own_choices, None])
    return out.to(hidden_states.dtype)


def _to_local_experts(choices: torch.Tensor, own_experts: range) -> torch.Tensor:
    """Count experts from this rank's first. Others' become one past its last, and never run."""
    is_own = (choices >= own_experts.start) & (choices < own_experts.stop)
    return torch.where(is_own, choices - own_experts.start, len(own_experts))


def _project(module: Any, name: str, expert: int, x: torch.Tensor) -> torch.Tensor:
    """Multiply `x` by one expert's matrix in the stack `name`, with its bias and any adapter."""
    weight = getattr(module, name)[expert]
    bias = getattr(module, f"{name}_bias")[expert] if module.has_bias else None
    output = torch.nn.functional.linear(x, weight.T if module.is_transposed else weight, bias)
    return expert_lora.add_update(module, name, expert, x, output)


def _activate(module: Any, x: torch.Tensor) -> Any:
    return module._apply_gate(x) if module.has_gate else module.act_fn(x)
