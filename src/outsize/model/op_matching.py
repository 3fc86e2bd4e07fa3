"""Finds out which of our kernels computes what a module does, by running both on test inputs.

transformers writes the same norm, RoPE or router in many ways, and a few that differ in the same
words. So neither names nor code decide: a module is fused only if the values agree.
"""

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import nn

from outsize.backend.kernels.library import RotationArgs
from outsize.backend.kernels.native_experts import (
    Activation,
    GateLayout,
    Nonlinearity,
    RouterArgs,
)
from outsize.backend.kernels.portable_pointwise import PortablePointwise
from outsize.model.ops import WeightHooks, WeightProxy

CHOICE_BIAS = "e_score_correction_bias"
"""What a router calls the bias that counts for its choice alone."""

_TOLERANCE = 1e-4
# Small inputs show a norm's epsilon, and large ones any clamp.
_MAGNITUDES = (1e-3, 1.0, 10.0, 1e3)
_ROUTED_TOKENS = 16
_KERNELS = PortablePointwise()  # Those of the CPU and of the GPU compute the same.


class NormForm(NamedTuple):
    """The arguments with which a kernel's `rms_norm` stands in for a module."""

    epsilon: float
    shift: float
    is_gated: bool


class RouterForm(NamedTuple):
    """How a kernel's router stands in for a module, and the dtypes that the module works in."""

    args: RouterArgs
    matmul_dtype: torch.dtype
    logits_dtype: torch.dtype
    weights_dtype: torch.dtype


def match_norm(module: Any) -> NormForm | None:
    """Return the form of a module that is an RMSNorm with a weight, or None for any other."""
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    num_arguments = len(inspect.signature(module.forward).parameters)
    if _own_tensors(module) != {"weight"} or module.weight.ndim != 1:
        return None
    if not isinstance(epsilon, float) or num_arguments > 2:
        return None
    width = len(module.weight)
    weight = _random(width)
    x = _random(2, len(_MAGNITUDES), width) * torch.tensor(_MAGNITUDES)[:, None]
    gates = [_random(*x.shape, seed=1)] * (num_arguments - 1)
    expected = _attempt(_with_tensors(module, weight=weight), x, *gates)
    dtype = module.weight.dtype
    forward = _with_tensors(module, weight=weight.to(dtype))
    in_own_dtype = _attempt(forward, *(each.to(dtype) for each in (x, *gates)))
    if getattr(in_own_dtype, "dtype", None) is not dtype:
        return None
    for shift in (0.0, 1.0):
        if _agree(_KERNELS.rms_norm(x, weight, epsilon, shift, *gates), expected):
            return NormForm(epsilon, shift, is_gated=bool(gates))
    return None


def match_rope(apply_rope: Callable[..., Any], dim: int, num_angles: int) -> RotationArgs | None:
    """Return how `apply_rope(queries, keys, cos, sin)` rotates heads of `dim` values, if we can."""
    queries = _random(1, 4, 3, dim)
    keys = _random(1, 2, 3, dim, seed=1)
    cos, sin = _random(2, 1, 3, num_angles, seed=2)
    expected = _attempt(apply_rope, queries.clone(), keys.clone(), cos, sin)
    if not isinstance(expected, tuple) or len(expected) != 2:
        return None
    half = num_angles // 2
    pairs_and_second_angles = [(half, half), (half, 0), (num_angles, 0)]
    for (pairs, second_angle), reads, writes in product(pairs_and_second_angles, (0, 1), (0, 1)):
        if 2 * pairs > dim:
            continue
        rotation = RotationArgs(pairs, reads, writes, second_angle, num_angles)
        rotated = _KERNELS.rotate_both(queries, keys, cos, sin, rotation)
        if all(map(_agree, rotated, expected)):
            return rotation
    return None


def match_activation(experts: Any) -> Activation | None:
    """Return what a module of experts does between its two projections, if the kernel can."""
    x = _random(len(_MAGNITUDES), 64) * torch.tensor(_MAGNITUDES)[:, None]
    expected = _attempt(experts._apply_gate if experts.has_gate else experts.act_fn, x.clone())
    limit = getattr(experts, "limit", None) or getattr(experts, "swiglu_limit", None) or math.inf
    alpha = getattr(experts, "alpha", None) or getattr(experts, "swiglu_alpha", None) or 1.0
    for fields in product(Nonlinearity, GateLayout, {1.0, alpha}, {math.inf, limit}, (0.0, 1.0)):
        activation = Activation(*fields)
        if _agree(activation.apply(x), expected):
            return activation
    return None


class _GivenLogits(WeightHooks):
    """Answers a router's matmul with logits that were chosen beforehand."""

    def __init__(self, logits: torch.Tensor) -> None:
        self.logits = logits
        self.x: torch.Tensor | None = None

    def linear(
        self, x: torch.Tensor, weight: WeightProxy, bias: torch.Tensor | None
    ) -> torch.Tensor:
        self.x = x
        return self.logits.to(x.dtype) + (0 if bias is None else bias.to(x.dtype))

    def lookup(self, ids: torch.Tensor, weight: WeightProxy) -> torch.Tensor:
        raise NotImplementedError("A router has no table.")

    def route(self, choices: torch.Tensor, weights: Sequence[WeightProxy]) -> list[int]:
        raise NotImplementedError("A router has no experts.")


def match_router(module: Any, dtype: torch.dtype) -> RouterForm | None:
    """Return the form of a module that maps states to logits, weights and choices, or None."""
    names = _own_tensors(module)
    weight = module._parameters.get("weight")
    is_router = isinstance(weight, WeightProxy) and isinstance(getattr(module, "top_k", None), int)
    if not is_router or not names <= {"weight", "bias", CHOICE_BIAS}:
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    num_experts, hidden_size = weight.shape
    hooks = _GivenLogits(_random(_ROUTED_TOKENS, num_experts))
    tensors: dict[str, Any] = {
        name: _random(num_experts, seed=seed) / 4 for seed, name in enumerate(sorted(names), 1)
    }
    tensors["weight"] = WeightProxy(hooks, "", weight.shape, weight.dtype, torch.device("cpu"))
    forward = _with_tensors(module, **tensors)

    x = _random(_ROUTED_TOKENS, hidden_size).to(dtype)
    expected = _attempt(forward, x.float())
    logits = hooks.logits + tensors.get("bias", 0)
    if not _is_routing(expected, logits, module.top_k) or not _agree(x.float(), hooks.x):
        return None
    in_own_dtype = _attempt(forward, x)
    if in_own_dtype is None or hooks.x is None:
        return None
    for args in _router_candidates(module, num_experts):
        routing = _KERNELS.route(logits, args, tensors.get(CHOICE_BIAS), torch.float32)
        if _agree(_by_expert(logits, *routing), _by_expert(*expected)):
            return RouterForm(args, hooks.x.dtype, in_own_dtype[0].dtype, in_own_dtype[1].dtype)
    return None


def _is_routing(output: Any, logits: torch.Tensor, top_k: int) -> bool:
    """Return whether a router gave these logits, and then weights and choices."""
    if not isinstance(output, tuple) or len(output) != 3 or not _agree(logits, output[0]):
        return False
    _, weights, choices = output
    return weights.shape == choices.shape == (len(logits), top_k) and choices.dtype is torch.int64


def _router_candidates(module: Any, num_experts: int) -> Iterator[RouterArgs]:
    groups = getattr(module, "num_group", None) or getattr(module, "n_group", None) or 1
    top_groups = getattr(module, "topk_group", None) or groups
    if num_experts % groups or num_experts < 2 * groups:
        groups = top_groups = 1
    scale = getattr(module, "routed_scaling_factor", None) or 1.0
    for uses_sigmoid, normalizes in product((0, 1), (0, 1)):
        yield RouterArgs(
            None, num_experts, module.top_k, uses_sigmoid, groups, top_groups, normalizes, scale
        )


def _by_expert(logits: torch.Tensor, weights: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
    """Return each token's weight for every expert, which does not depend on the choices' order."""
    return torch.zeros_like(logits).scatter(1, choices, weights)


def _own_tensors(module: nn.Module) -> set[str]:
    """Return the names of a module's parameters and buffers, or none if it has submodules."""
    if module._modules:
        return set()
    tensors = module._parameters | module._buffers
    return {name for name, tensor in tensors.items() if tensor is not None}


def _with_tensors(module: nn.Module, **tensors: Any) -> Callable[..., Any]:
    """Return the forward of a copy of `module` that has these parameters and buffers."""
    other = copy.copy(module)
    other.__dict__ |= tensors
    return other.forward


def _random(*shape: int, seed: int = 0) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _attempt(function: Callable[..., Any], *args: torch.Tensor) -> Any:
    """Return what a model's function gives, or None if it does not take such arguments."""
    try:
        with torch.no_grad():
            return function(*args)
    except Exception:  # It is the model's own code, which may raise anything.
        return None


def _agree(ours: torch.Tensor, theirs: Any) -> bool:
    if not isinstance(theirs, torch.Tensor) or ours.shape != theirs.shape:
        return False
    allowed = _TOLERANCE * theirs.abs().amax(-1, keepdim=True)
    return bool(((ours - theirs).abs() <= allowed).all())
