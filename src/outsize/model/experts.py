"""Runs only the experts that a token chose, so that the others are never read."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from outsize.model import expert_lora, patches
from outsize.model.ops import WeightProxy, ops_of

_MIX_ATTRIBUTE = "outsize_mix"


def use_our_experts(model: nn.Module) -> None:
    """Have every mixture of experts in `model` run through `experts_forward`."""
    patches.set_experts(model, experts_forward)
    for module in model.modules():
        if type(module).__name__ == "Llama4TextMoe":
            _route_llama4(module)


def replace_mixing(module: nn.Module, mix: Callable[..., torch.Tensor]) -> None:
    """Have `experts_forward` hand this module's tokens, choices and weights over to `mix`."""
    module.__dict__[_MIX_ATTRIBUTE] = mix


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
    if own_experts := getattr(module, "own_experts", None):
        choices = _to_local_experts(choices, own_experts)
    if mix := module.__dict__.get(_MIX_ATTRIBUTE):
        mixed: torch.Tensor = mix(hidden_states, choices, routing_weights)
        return mixed

    weights = (getattr(module, up_name(module)), module.down_proj)
    proxies = [weight for weight in weights if isinstance(weight, WeightProxy)]
    top_k = choices.shape[1]
    out = torch.zeros_like(hidden_states, dtype=torch.float32)
    choices_by_expert = choices.flatten().argsort(stable=True)
    counts = ops_of(module).route(choices, proxies)
    start = 0
    for expert, count in enumerate(counts):
        if not count:
            continue
        own_choices = choices_by_expert[start : start + count]
        start += count
        tokens = own_choices // top_k
        own_weights = routing_weights.flatten()[own_choices, None]
        x = run_expert(module, expert, hidden_states[tokens], own_weights).float()
        out.index_add_(0, tokens, x if weighs_inputs(module) else x * own_weights)
    return out.to(hidden_states.dtype)


def run_expert(module: Any, expert: int, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Return one expert's outputs. The [tokens, 1] `weights` count only if it `weighs_inputs`."""
    if weighs_inputs(module):
        x = x * weights
    x = _project(module, up_name(module), expert, x)
    x = module._apply_gate(x) if module.has_gate else module.act_fn(x)
    x = _project(module, "down_proj", expert, x)
    if module.has_post_expert_norm:
        x = module._apply_post_expert_norm(x, torch.full((len(x),), expert, device=x.device))
    return x


def up_name(module: Any) -> str:
    """Return what a module of experts calls the stack of its first projection."""
    return "gate_up_proj" if module.has_gate else "up_proj"


def weighs_inputs(module: nn.Module) -> bool:
    """Return whether the routing weights scale the experts' inputs, and not their outputs."""
    return "weighs_inputs" in module.__dict__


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


def _route_llama4(block: Any) -> None:
    """Make Llama 4's experts like any others. Its own code runs them all, on inputs of zero."""
    experts = block.experts
    experts.has_gate = experts.is_transposed = experts.weighs_inputs = True
    experts.has_bias = experts.has_post_expert_norm = False
    experts._apply_gate = partial(_gate_then_up, experts.act_fn)
    experts.forward = partial(experts_forward, experts)
    block.forward = partial(_llama4_forward, block)


def _gate_then_up(nonlinearity: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> Any:
    gate, up = x.chunk(2, dim=-1)
    return up * nonlinearity(gate)


def _llama4_forward(block: Any, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    x = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    choices = logits.topk(block.top_k).indices
    return block.shared_expert(x) + block.experts(x, choices, scores.gather(1, choices)), logits
