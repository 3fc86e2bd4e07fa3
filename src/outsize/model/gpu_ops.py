"""Gives a model's small operations to the GPU's kernels, since on a GPU each costs a launch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from outsize.backend.kernels.gpu import TritonKernels
from outsize.backend.kernels.gpu.weights import GpuWeight
from outsize.checkpoint.slabs import SlabMatrix
from outsize.memory.weights.weight_ops import WeightOps
from outsize.model import fused_ops
from outsize.model.ops import WeightProxy


def fuse(
    model: nn.Module,
    kernels: TritonKernels,
    weights: WeightOps,
    matrices: Mapping[str, Sequence[SlabMatrix]],
    dtype: torch.dtype,
) -> None:
    """Do what `fused_ops.fuse` does, and make one launch of a resident MLP's gate and up."""

    def resident_weight(linear: nn.Module) -> GpuWeight | None:
        weight = linear._parameters.get("weight")
        is_plain = type(linear) is nn.Linear and linear.bias is None and not linear._forward_hooks
        if is_plain and isinstance(weight, WeightProxy) and weight.name in matrices:
            return weights.gpu_weight(matrices[weight.name][0])
        return None

    modules: Any = model.modules()
    mlps = [
        each for each in modules if fused_ops.is_gated_mlp(each) and "forward" not in vars(each)
    ]
    fused_ops.fuse(model, kernels.pointwise, dtype)
    for mlp in mlps:
        gate, up = resident_weight(mlp.gate_proj), resident_weight(mlp.up_proj)
        if gate and up:
            forward = partial(_gated_mlp, kernels, gate, up, mlp.down_proj, mlp.forward)
            fused_ops.replace_call(mlp, forward)


def _gated_mlp(
    kernels: TritonKernels,
    gate: GpuWeight,
    up: GpuWeight,
    down: nn.Module,
    fallback: Callable[[torch.Tensor], Any],
    x: torch.Tensor,
) -> Any:
    hidden = kernels.products.multiply_gated(x.contiguous().view(-1, x.shape[-1]), gate, up)
    if hidden is None:
        return fallback(x)
    return down(hidden.view(*x.shape[:-1], -1))
