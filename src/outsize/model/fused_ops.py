"""Cuts the Python between matmuls, which otherwise takes a fifth of a resident token's time.

A module is fused only if its code is instruction for instruction Llama's, as that of most models is.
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
from outsize.model.ops import WeightProxy


def call_linears_directly(
    model: nn.Module, linear: Callable[..., Any], matrices: Mapping[str, Sequence[SlabMatrix]]
) -> None:
    for module in model.modules():
        is_plain = type(module) is nn.Linear and not module._forward_hooks
        if (
            is_plain
            and isinstance(handle := module._parameters["weight"], WeightProxy)
            and handle.name in matrices
        ):
            direct = partial(
                linear, matrix=matrices[handle.name][0], transposed=False, bias=module.bias
            )
            module.forward = module._compiled_call_impl = direct


def fuse(model: nn.Module, kernels: CompiledKernels) -> None:
    module: Any
    for module in model.modules():
        forward = inspect.unwrap(type(module).forward)
        if "forward" in module.__dict__ or not isinstance(forward, FunctionType):
            continue
        if _same(forward, llama.LlamaRMSNorm.forward):
            module.forward = partial(
                _rms_norm, kernels, module.weight, module.variance_epsilon, module.forward
            )
        elif _same(forward, llama.LlamaMLP.forward) and type(module.act_fn).__name__ in (
            "SiLU",
            "SiLUActivation",
        ):
            module.forward = partial(
                _mlp, kernels, module.gate_proj, module.up_proj, module.down_proj
            )
        elif _rotates_as_llama(forward):
            # A copy of the function with one global replaced, so that other users of transformers see no change.
            rotate = partial(_rotate, kernels, forward.__globals__["apply_rotary_pos_emb"])
            names = forward.__globals__ | {"apply_rotary_pos_emb": rotate}
            fused = FunctionType(
                forward.__code__, names, None, forward.__defaults__, forward.__closure__
            )
            fused.__kwdefaults__ = forward.__kwdefaults__
            module.forward = partial(fused, module)


def _code_of(function: Any) -> CodeType | None:
    """With the `kernels` package installed, transformers wraps some functions in a module whose forward calls them."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", object())
    return getattr(inspect.unwrap(function), "__code__", None)


def _same(ours: Any, theirs: Any) -> bool:
    first, second = _code_of(ours), _code_of(theirs)
    if first is None or second is None:
        return False
    same_constants = first.co_consts[1:] == second.co_consts[1:]  # the first is the docstring
    return bool(
        first.co_code == second.co_code and first.co_names == second.co_names and same_constants
    )


def _rotates_as_llama(forward: FunctionType) -> bool:
    names = "apply_rotary_pos_emb", "rotate_half"
    return names[0] in forward.__code__.co_names and all(
        _same(forward.__globals__.get(name), getattr(llama, name)) for name in names
    )


def _rms_norm(
    kernels: CompiledKernels,
    weight: torch.Tensor,
    epsilon: float,
    own: Callable[..., torch.Tensor],
    x: torch.Tensor,
) -> torch.Tensor:
    if x.dtype is weight.dtype and x.shape[-1:] == weight.shape and x.is_contiguous():
        return kernels.rms_norm(x, weight, epsilon)
    return own(x)


def _mlp(
    kernels: CompiledKernels, gate: nn.Module, up: nn.Module, down: nn.Module, x: torch.Tensor
) -> Any:
    return down(kernels.silu_gate(gate(x).contiguous(), up(x).contiguous()))


def _rotate(
    kernels: CompiledKernels, own: Callable[..., Any], *args: torch.Tensor, **options: Any
) -> Any:
    if len(args) == 4 and not options:
        q, k, cos, sin = args
        if _is_token_major(q, cos) and _is_token_major(k, sin) and cos.shape == sin.shape:
            return kernels.rotate(q, cos, sin), kernels.rotate(k, cos, sin)
    return own(*args, **options)


def _is_token_major(x: torch.Tensor, angles: torch.Tensor) -> bool:
    if x.ndim != 4 or x.dtype is not angles.dtype:
        return False
    batch, heads, num_tokens, dim = x.shape
    _, head_stride, token_stride, dim_stride = x.stride()
    dense = (
        dim_stride == 1
        and (heads == 1 or head_stride == dim)
        and (num_tokens == 1 or token_stride == heads * dim)
    )
    return (
        dense
        and batch == 1
        and dim % 2 == 0
        and angles.shape == (1, num_tokens, dim)
        and angles.is_contiguous()
    )
