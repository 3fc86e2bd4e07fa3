"""Mixture-of-experts, one expert at a time, so that an expert no token chose is never needed."""

from typing import Any

import torch
from torch import nn
from transformers.integrations.moe import ExpertsInterface

from outsize.model.ops import WeightProxy, seams_of


def use_our_experts(model: nn.Module) -> None:
    ExpertsInterface.register("outsize", experts)
    for module in model.modules():
        if config := module.__dict__.get("config"):
            config._experts_implementation_internal = "outsize"


def experts(
    module: Any, hidden_states: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    """`hidden_states` is [tokens, hidden]; the router's `choices` and `shares` are [tokens, top_k]."""
    ops = seams_of(module)
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    handles = [weight for name in names if isinstance(weight := getattr(module, name), WeightProxy)]

    if own := getattr(
        module, "own_experts", None
    ):  # another rank's become one past the last, and are never run
        choices = torch.where(
            (choices >= own.start) & (choices < own.stop), choices - own.start, len(own)
        )

    def project(x: torch.Tensor, name: str, expert: int) -> torch.Tensor:
        weight = getattr(module, name)[expert]
        bias = getattr(module, f"{name}_bias")[expert] if module.has_bias else None
        return torch.nn.functional.linear(x, weight.T if module.is_transposed else weight, bias)

    out = torch.zeros_like(hidden_states, dtype=torch.float32)
    order, start = choices.flatten().argsort(stable=True), 0
    for expert, count in enumerate(ops.mode(choices, handles)):
        if count:
            picks, start = order[start : start + count], start + count
            tokens = picks // choices.shape[1]
            x = project(hidden_states[tokens], names[0], expert)
            x = project(
                module._apply_gate(x) if module.has_gate else module.act_fn(x), names[1], expert
            )
            if module.has_post_expert_norm:
                x = module._apply_post_expert_norm(x, torch.full_like(tokens, expert))
            out.index_add_(0, tokens, x.float() * shares.flatten()[picks, None])
    return out.to(hidden_states.dtype)
