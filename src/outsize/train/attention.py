"""Causal attention on a CPU: forward by the native kernel, which is three times as fast, and back by torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from outsize.backend.kernels.base import AttentionMetadata, Kernels, ScoreParams
from outsize.model.attention.interface import ONE_PAGE_SHIFT


class NativeAttention(TorchFunctionMode):
    """While it is active, it takes over those calls of `scaled_dot_product_attention` that it can."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.scaled_dot_product_attention and _is_plain(args, kwargs):
            scale = kwargs.get("scale")
            return _Attend.apply(
                *args, self._kernels, args[0].shape[-1] ** -0.5 if scale is None else scale
            )
        return function(*args, **kwargs)


def _is_plain(args: Sequence[torch.Tensor], kwargs: dict[str, Any]) -> bool:
    if (
        len(args) != 3
        or not kwargs.get("is_causal")
        or kwargs.get("attn_mask") is not None
        or kwargs.get("dropout_p")
    ):
        return False
    queries, keys, values = args
    alike = queries.ndim == 4 and keys.shape == values.shape and queries.shape[2:] == keys.shape[2:]
    return alike and len(queries) == len(keys) and all(part.stride(3) == 1 for part in args)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        kernels: Kernels,
        scale: float,
    ) -> torch.Tensor:
        rows, heads, num_tokens, _ = queries.shape
        last, starts = (
            torch.arange(num_tokens, dtype=torch.int32),
            torch.tensor([0, num_tokens], dtype=torch.int32),
        )
        metadata = AttentionMetadata(
            torch.zeros_like(last), last, starts, starts.new_zeros((1, 1)), ONE_PAGE_SHIFT
        )
        log_sums = torch.empty((rows, num_tokens, heads))
        each = zip(queries, keys, values, log_sums, strict=True)
        out = torch.stack(
            [kernels.attend(q, k, v, metadata, ScoreParams(scale), sums) for q, k, v, sums in each]
        )
        out, ctx.scale = out.transpose(1, 2), scale
        ctx.save_for_backward(queries, keys, values, out, log_sums.transpose(1, 2))
        return out

    @staticmethod
    def backward(ctx: Any, *slopes: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return *backward(slopes[0], *ctx.saved_tensors, 0.0, True, scale=ctx.scale), None, None
