"""Cuts the Python between matmuls, which otherwise takes a fifth of a resident token's time.

A module is fused only if its code is instruction for instruction Llama's, as most models' is.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from transformers.models.llama import modeling_llama as llama

from outsize.backend.kernels.compiled import CompiledKernels
from outsize.checkpoint.slabs import SlabMatrix
from outsize.model import patches
from outsize.model.ops import WeightProxy

_APPLY_ROPE = "apply_rotary_pos_emb"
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
            module.forward = call
            module._compiled_call_impl = call  # `Module.__call__` goes straight to this.


def fuse(model: nn.Module, kernels: CompiledKernels) -> None:
    """Give the model's RMS norms, gated MLPs and rotary embeddings to the native kernels."""
    for module in model.modules():
        if "forward" in module.__dict__:  # It has been replaced already.
            continue
        if fused := _fused_forward(module, kernels):
            module.forward = fused


def _fused_forward(module: Any, kernels: CompiledKernels) -> Callable[..., Any] | None:
    """Return a faster forward for this module, if it is of a kind that has one."""
    forward = inspect.unwrap(type(module).forward)
    if not isinstance(forward, FunctionType):
        return None
    if _has_same_code(forward, llama.LlamaRMSNorm.forward):
        return partial(_rms_norm, kernels, module.weight, module.variance_epsilon, module.forward)
    is_gated_mlp = _has_same_code(forward, llama.LlamaMLP.forward)
    if is_gated_mlp and type(module.act_fn).__name__ in _SILU_CLASS_NAMES:
        return partial(_gated_mlp, kernels, module.gate_proj, module.up_proj, module.down_proj)
    if _applies_rope_as_llama(forward):
        apply_rope = partial(_apply_rope, kernels, forward.__globals__[_APPLY_ROPE])
        return partial(patches.with_global_replaced(forward, _APPLY_ROPE, apply_rope), module)
    return None


def _code_of(function: Any) -> CodeType | None:
    if isinstance(function, nn.Module):
        # With the `kernels` package installed, transformers wraps some functions in a module
        # whose forward calls them.
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", object())
    return getattr(inspect.unwrap(function), "__code__", None)


def _has_same_code(function: Any, reference: Any) -> bool:
    code = _code_of(function)
    reference_code = _code_of(reference)
    if code is None or reference_code is None:
        return False
    return (
        code.co_code == reference_code.co_code
        and code.co_names == reference_code.co_names
        and code.co_consts[1:] == reference_code.co_consts[1:]  # The first is the docstring.
    )


def _applies_rope_as_llama(forward: FunctionType) -> bool:
    return _APPLY_ROPE in forward.__code__.co_names and all(
        _has_same_code(forward.__globals__.get(name), getattr(llama, name))
        for name in (_APPLY_ROPE, "rotate_half")
    )


def _rms_norm(
    kernels: CompiledKernels,
    weight: torch.Tensor,
    epsilon: float,
    fallback: Callable[..., torch.Tensor],
    x: torch.Tensor,
) -> torch.Tensor:
    if x.dtype is weight.dtype and x.shape[-1:] == weight.shape and x.is_contiguous():
        return kernels.rms_norm(x, weight, epsilon)
    return fallback(x)


def _gated_mlp(
    kernels: CompiledKernels, gate: nn.Module, up: nn.Module, down: nn.Module, x: torch.Tensor
) -> Any:
    return down(kernels.silu_gate(gate(x).contiguous(), up(x).contiguous()))


def _apply_rope(
    kernels: CompiledKernels, fallback: Callable[..., Any], *args: torch.Tensor, **kwargs: Any
) -> Any:
    if len(args) == 4 and not kwargs:
        queries, keys, cos, sin = args
        if _can_rotate(queries, cos) and _can_rotate(keys, sin) and cos.shape == sin.shape:
            return kernels.rotate(queries, cos, sin), kernels.rotate(keys, cos, sin)
    return fallback(*args, **kwargs)


def _can_rotate(x: torch.Tensor, angles: torch.Tensor) -> bool:
    """Return whether `x` is as the kernel needs it: one sequence, stored token after token."""
    if x.ndim != 4 or x.dtype is not angles.dtype:
        return False
    batch_size, num_heads, num_tokens, dim = x.shape
    _, head_stride, token_stride, dim_stride = x.stride()
    is_token_major = (
        dim_stride == 1
        and (num_heads == 1 or head_stride == dim)
        and (num_tokens == 1 or token_stride == num_heads * dim)
    )
    return (
        is_token_major
        and batch_size == 1
        and dim % 2 == 0
        and angles.shape == (1, num_tokens, dim)
        and angles.is_contiguous()
    )
