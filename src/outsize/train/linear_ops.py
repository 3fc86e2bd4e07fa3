"""The three products of a linear layer, on weights that autograd does not own."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from outsize.backend.kernels.base import Kernels
from outsize.backend.kernels.compiled import CompiledKernels
from outsize.train.attention import NativeAttention

_BLOCK_VALUES = 1 << 20, 1 << 24  # in the largest temporary, on a CPU and on a GPU


class LinearOps:
    """With no `kernels` it is torch that multiplies, as on a GPU."""

    def __init__(self, kernels: Kernels | None) -> None:
        self._kernels, self._can_add_wider = kernels, True
        self.attention = (
            NativeAttention(kernels) if isinstance(kernels, CompiledKernels) else nullcontext()
        )
        self.before: Callable[[], None] = lambda: None
        """Called ahead of each new output."""

    def linear(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """`x @ weight.T + bias` for a contiguous 2-D `x`, in the dtype of `x` or in float32."""
        self.before()
        dtype = dtype or x.dtype
        bias = None if bias is None else bias.to(dtype).contiguous()
        if self._kernels:
            out = x.new_empty((len(x), len(weight)), dtype=dtype)
            if len(x):
                self._kernels.matmul(x, self._kernels.prepare(weight), out, bias, False)
            return out
        if dtype == x.dtype:
            return torch.nn.functional.linear(x, weight.to(dtype), bias)
        out = _widened(x, weight.T.to(x.dtype))
        return out if bias is None else out.add_(bias)

    def accumulate(self, total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
        """Adds `left @ right` to a float32 `total`."""
        if total.stride(1) != 1:
            total, left, right = total.T, right.T, left.T
        if self._kernels:
            if left.numel():
                self._kernels.matmul(left, self._kernels.prepare(right.T), total, None, True)
        elif left.dtype == right.dtype == total.dtype:
            total.addmm_(left, right)
        elif not (left.is_cuda and self._add_in_one_call(total, left, right.to(left.dtype))):
            step, right = (
                max(1, _BLOCK_VALUES[left.is_cuda] // total.shape[1]),
                right.to(left.dtype),
            )
            for part, rows in zip(total.split(step), left.split(step), strict=True):
                part += _widened(rows, right)

    def _add_in_one_call(
        self, total: torch.Tensor, left: torch.Tensor, right: torch.Tensor
    ) -> bool:
        """Older versions of torch refuse a sum that is wider than the factors."""
        try:
            if self._can_add_wider:
                torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
        except RuntimeError:
            self._can_add_wider = False
        return self._can_add_wider


def _widened(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """A product of 16-bit factors, in float32."""
    return (
        torch.mm(left, right, out_dtype=torch.float32) if left.is_cuda else (left @ right).float()
    )


class BufferedLinear(torch.autograd.Function):
    """Adds the weight's gradient to a planned buffer. The bay of both must not be refilled before the way back."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        anchor: torch.Tensor,
        products: LinearOps,
        weights: tuple[torch.Tensor, torch.Tensor | None],
        is_needed: bool,
    ) -> torch.Tensor:
        ctx.products, (ctx.weight, ctx.gradient), ctx.shape = products, weights, x.shape
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        ctx.save_for_backward(None if ctx.gradient is None else rows)
        out = (
            products.linear(rows, ctx.weight, bias)
            if is_needed
            else rows.new_zeros((len(rows), len(ctx.weight)))
        )
        # Not a view, which the model could not change in place.
        return torch.ops.aten._unsafe_view(out, (*x.shape[:-1], out.shape[1]))  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, *slopes_of: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        slopes = slopes_of[0].reshape(-1, len(ctx.weight)).contiguous()
        if ctx.gradient is not None:
            ctx.products.accumulate(ctx.gradient, slopes.T, ctx.saved_tensors[0])
        of_x = (
            ctx.products.linear(slopes, ctx.weight.T).view(ctx.shape)
            if ctx.needs_input_grad[0]
            else None
        )
        return of_x, slopes.sum(0) if ctx.needs_input_grad[1] else None, None, None, None, None
