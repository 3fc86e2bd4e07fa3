"""The three matmuls of a linear layer, for weights that autograd does not own.

They give the layer's output, the gradient of its input, and the gradient of its weight.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from outsize.backend.kernels.base import Kernels
from outsize.backend.kernels.compiled import CompiledKernels
from outsize.train.attention import NativeAttention

# The size of the largest temporary when a 16-bit matmul is added to a float32 total.
_CPU_TEMPORARY_VALUES = 1 << 20
_GPU_TEMPORARY_VALUES = 1 << 24


class LinearOps:
    """Multiplies with our CPU kernels or, given none, with torch's, as on a GPU."""

    def __init__(self, kernels: Kernels | None) -> None:
        self._kernels = kernels
        self._has_mixed_addmm = True
        self.attention_mode: AbstractContextManager[Any] = nullcontext()
        """The context in which to run a block, so that its attention uses our kernel if it can."""
        if isinstance(kernels, CompiledKernels):
            self.attention_mode = NativeAttention(kernels)
        self.before_output: Callable[[], None] = lambda: None
        """Called before each output is allocated, as a chance to release freed memory."""

    def linear(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """Return `x @ weight.T + bias` for a contiguous 2-D `x`.

        `dtype` is that of the result: float32, or by default the dtype of `x`.
        """
        self.before_output()
        dtype = dtype or x.dtype
        if bias is not None:
            bias = bias.to(dtype).contiguous()
        if self._kernels:
            output = x.new_empty((len(x), len(weight)), dtype=dtype)
            if len(x):
                self._kernels.matmul(x, self._kernels.prepare(weight), output, bias, add=False)
            return output
        if dtype == x.dtype:
            return torch.nn.functional.linear(x, weight.to(dtype), bias)
        output = _matmul_to_float32(x, weight.T.to(x.dtype))
        return output if bias is None else output.add_(bias)

    def accumulate(self, total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
        """Add `left @ right` to the float32 `total`."""
        if total.stride(1) != 1:  # The kernels write contiguous rows, so work on the transpose.
            total = total.T
            left, right = right.T, left.T
        if self._kernels:
            if left.numel():
                self._kernels.matmul(left, self._kernels.prepare(right.T), total, None, add=True)
        elif left.dtype == right.dtype == total.dtype:
            total.addmm_(left, right)
        else:
            self._accumulate_mixed(total, left, right.to(left.dtype))

    def _accumulate_mixed(
        self, total: torch.Tensor, left: torch.Tensor, right: torch.Tensor
    ) -> None:
        """Add a matmul of 16-bit factors to the float32 `total`, with no large temporary."""
        if left.is_cuda and self._has_mixed_addmm:
            try:
                torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
                return
            except RuntimeError:  # Older versions of torch refuse a sum wider than the factors.
                self._has_mixed_addmm = False
        max_values = _GPU_TEMPORARY_VALUES if left.is_cuda else _CPU_TEMPORARY_VALUES
        num_rows = max(1, max_values // total.shape[1])
        for total_rows, left_rows in zip(total.split(num_rows), left.split(num_rows), strict=True):
            total_rows += _matmul_to_float32(left_rows, right)


def _matmul_to_float32(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Multiply 16-bit factors, and return the result in float32."""
    if left.is_cuda:
        return torch.mm(left, right, out_dtype=torch.float32)
    return (left @ right).float()


class BufferedWeight(NamedTuple):
    """A weight in a planned buffer, and the float32 buffer for its gradient unless it is frozen."""

    weight: torch.Tensor
    gradient: torch.Tensor | None


class BufferedLinear(torch.autograd.Function):
    """A linear layer whose backward pass adds the weight's gradient to a planned buffer.

    Neither the weight's buffer nor the gradient's may be reused before the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        anchor: torch.Tensor,
        linear_ops: LinearOps,
        buffered: BufferedWeight,
        known_output: torch.Tensor | None,
    ) -> torch.Tensor:
        """Return the layer's output. Nothing is computed if `known_output` stands in for it.

        `anchor` requires a gradient, so that autograd comes back here even if `x` does not.
        """
        ctx.linear_ops = linear_ops
        ctx.buffered = buffered
        ctx.input_shape = x.shape
        rows = x.reshape(-1, x.shape[-1]).contiguous()  # [tokens, inputs]
        ctx.save_for_backward(None if buffered.gradient is None else rows)
        output = known_output
        if output is None:
            output = linear_ops.linear(rows, buffered.weight, bias)
        # Autograd would not let the model change an ordinary view in place.
        shape = (*x.shape[:-1], output.shape[-1])
        reshaped: torch.Tensor = torch.ops.aten._unsafe_view(output, shape)
        return reshaped

    @staticmethod
    def backward(ctx: Any, *output_gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Add to the weight's gradient, and return the gradients of the input and the bias."""
        weight, weight_gradient = ctx.buffered
        output_gradient = output_gradients[0].reshape(-1, len(weight)).contiguous()
        if weight_gradient is not None:
            [rows] = ctx.saved_tensors
            ctx.linear_ops.accumulate(weight_gradient, output_gradient.T, rows)
        input_gradient = None
        if ctx.needs_input_grad[0]:
            input_gradient = ctx.linear_ops.linear(output_gradient, weight.T).view(ctx.input_shape)
        bias_gradient = output_gradient.sum(0) if ctx.needs_input_grad[1] else None
        return input_gradient, bias_gradient, None, None, None, None
