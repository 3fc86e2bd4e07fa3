"""Cuts the Python between matmuls, which otherwise takes a fifth of a resident token's time.

Norms, RoPE and routers are fused if `op_matching` finds that a kernel gives their values. A gated
MLP is fused if its code is instruction for instruction Llama's, as most models' is.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn
from transformers.models.llama import modeling_llama as llama

from outsize.backend.kernels.compiled import CompiledKernels
from outsize.backend.kernels.library import RotationArgs
from outsize.backend.kernels.native_experts import NativeRouter
from outsize.backend.kernels.portable_pointwise import PortablePointwise
from outsize.checkpoint.slabs import SlabMatrix
from outsize.model import op_matching, patches
from outsize.model.op_matching import CHOICE_BIAS, NormForm, RouterForm
from outsize.model.ops import WeightProxy

Pointwise = CompiledKernels | PortablePointwise

_ROPE_FUNCTIONS = ("apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave")
_SILU_CLASS_NAMES = ("SiLU", "SiLUActivation")


def call_linears_directly(
    model: nn.Module, linear: Callable[..., Any], matrices: Mapping[str, Sequence[SlabMatrix]]
) -> None:
    """Have each plain `nn.Linear` call `linear`, skipping torch's dispatch and the proxy."""
    for module in model.modules():
        if type(module) is not nn.Linear or module._forward_hooks:
            continue
        weight = module._parameters["weight"]
        if isinstance(weight, WeightProxy) and weight.name in matrices:
            call = partial(
                linear, matrix=matrices[weight.name][0], transposed=False, bias=module.bias
            )
            replace_call(module, call)


def fuse(model: nn.Module, kernels: Pointwise, dtype: torch.dtype) -> None:
    """Give the model's norms, gated MLPs, rotary embeddings and routers to our kernels."""
    forms: dict[tuple[Any, ...], NormForm | RouterForm | None] = {}
    ropes: dict[Any, _FusedRope] = {}
    module: Any
    for module in model.modules():
        _fuse_rope(module, kernels, ropes)
        if "forward" in module.__dict__:  # It has been replaced already.
            continue
        if is_gated_mlp(module):
            projections = (module.gate_proj, module.up_proj, module.down_proj)
            replace_call(module, partial(_gated_mlp, kernels, *projections))
            continue
        if not _has_loaded_weight(module):
            continue
        kind = _kind_of(module)
        if kind not in forms:
            router_form = op_matching.match_router(module, dtype)
            forms[kind] = router_form or op_matching.match_norm(module)
        form = forms[kind]
        if isinstance(form, NormForm):
            replace_call(module, partial(_rms_norm, kernels, module.weight, form, module.forward))
        elif form:
            module.forward = FusedRouter(module, kernels, form)


def replace_call(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Have calls of `module` go to `forward`."""
    module.forward = forward
    if not (module._forward_hooks or module._forward_pre_hooks):
        module._compiled_call_impl = forward  # `Module.__call__` goes straight to this.


def _has_loaded_weight(module: nn.Module) -> bool:
    """Return whether a module has a `weight` that this rank uses."""
    weight = module._parameters.get("weight")
    if isinstance(weight, WeightProxy):
        return True
    return weight is not None and not weight.is_meta


def _kind_of(module: Any) -> tuple[Any, ...]:
    """Return a key that is the same for modules that differ only in their tensors' values."""
    settings = [
        item for item in module.__dict__.items() if isinstance(item[1], int | float | str | None)
    ]
    return (type(module), module.weight.shape, module.weight.dtype, *settings)


def _rms_norm(
    kernels: Pointwise,
    weight: torch.Tensor,
    form: NormForm,
    fallback: Callable[..., torch.Tensor],
    *args: torch.Tensor,
    **kwargs: Any,
) -> torch.Tensor:
    if not kwargs and len(args) == 1 + form.is_gated:
        x = args[0]
        if x.dtype is weight.dtype and x.shape[-1:] == weight.shape:
            if not form.is_gated:
                return kernels.rms_norm(x, weight, form.epsilon, form.shift)
            gate = args[1]
            if gate is not None and gate.dtype is x.dtype and gate.shape == x.shape:
                return kernels.rms_norm(x, weight, form.epsilon, form.shift, gate.contiguous())
    return fallback(*args, **kwargs)


def is_gated_mlp(module: Any) -> bool:
    """Return whether a module computes `down_proj(silu(gate_proj(x)) * up_proj(x))`."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    reference = inspect.unwrap(llama.LlamaMLP.forward).__code__
    if code is None or (code.co_code, code.co_names) != (reference.co_code, reference.co_names):
        return False
    return type(module.act_fn).__name__ in _SILU_CLASS_NAMES


def _gated_mlp(
    kernels: Pointwise, gate: nn.Module, up: nn.Module, down: nn.Module, x: torch.Tensor
) -> Any:
    return down(kernels.silu_gate(gate(x).contiguous(), up(x).contiguous()))


def _fuse_rope(module: nn.Module, kernels: Pointwise, ropes: dict[Any, "_FusedRope"]) -> None:
    """Have a module's forward find a `_FusedRope` in the place of each RoPE that it calls."""
    forward = inspect.unwrap(type(module).forward)
    if replaced := module.__dict__.get("forward"):
        is_bound = isinstance(replaced, partial) and replaced.args == (module,)
        forward = replaced.func if is_bound and not replaced.keywords else None
    if not isinstance(forward, FunctionType):
        return
    for name in _ROPE_FUNCTIONS:
        if name in forward.__code__.co_names and name in forward.__globals__:
            original = forward.__globals__[name]
            rope = ropes.setdefault(original, _FusedRope(kernels, original))
            forward = patches.with_global_replaced(forward, name, rope)
            module.forward = partial(forward, module)


class _FusedRope:
    """Stands in for a model's function that rotates queries and keys."""

    def __init__(self, kernels: Pointwise, original: Callable[..., Any]) -> None:
        self._kernels = kernels
        self._original = original
        self._rotations: dict[tuple[int, int], RotationArgs | None] = {}
        """By the size of a head and the number of angles."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 4 and not kwargs and _can_rotate(*args):
            queries, keys, cos, sin = args
            sizes = (queries.shape[3], cos.shape[2])
            if sizes not in self._rotations:
                self._rotations[sizes] = op_matching.match_rope(self._original, *sizes)
            if rotation := self._rotations[sizes]:
                cos = cos.contiguous()
                sin = sin.contiguous()
                return self._kernels.rotate_both(queries, keys, cos, sin, rotation)
        return self._original(*args, **kwargs)


def _can_rotate(
    queries: torch.Tensor, keys: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> bool:
    """Return whether these are one sequence's [1, heads, tokens, dim], and its tokens' angles."""
    if not queries.ndim == keys.ndim == 4 or cos.ndim != 3:
        return False
    batch_size, _, num_tokens, dim = queries.shape
    return (
        batch_size == 1
        and keys.shape[2:] == (num_tokens, dim)
        and cos.shape[:2] == (1, num_tokens)
        and cos.shape == sin.shape
        and queries.dtype is keys.dtype is cos.dtype is sin.dtype
        and queries.stride(3) == keys.stride(3) == 1
    )


class FusedRouter:
    """Stands in for a router's forward, which returns logits, weights and choices."""

    def __init__(self, module: Any, kernels: Pointwise, form: RouterForm) -> None:
        self._weight: WeightProxy = module.weight
        self._bias = module._parameters.get("bias")
        self._form = form
        choice_bias = getattr(module, CHOICE_BIAS, None)
        if choice_bias is not None:
            choice_bias = choice_bias.float()
        self._route: Callable[..., tuple[torch.Tensor, torch.Tensor]]
        if isinstance(kernels, CompiledKernels):
            self._route = NativeRouter(kernels, form.args, choice_bias).route
        else:
            self._route = partial(kernels.route, args=form.args, bias=choice_bias)

    def __call__(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Route the tokens of [..., hidden] states."""
        form = self._form
        x = hidden_states.reshape(-1, self._weight.shape[1]).to(form.matmul_dtype)
        logits = self._weight.ops.linear(x, self._weight, self._bias).contiguous()
        weights, choices = self._route(logits, dtype=form.weights_dtype)
        return logits.to(form.logits_dtype), weights, choices

    def likely_experts(self, hidden_states: torch.Tensor) -> list[int]:
        """Return the experts that these states would choose, each token's best first."""
        _, _, choices = self(hidden_states)
        return list(dict.fromkeys(choices.T.flatten().tolist()))
