"""Causal attention for training on a CPU.

The forward pass uses our native kernel, which is three times as fast as torch's. The backward pass
uses torch's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from outsize.backend.kernels.base import AttentionMetadata, Kernels, ScoreParams
from outsize.backend.kernels.library import usable_builds
from outsize.model.attention.interface import ONE_PAGE_SHIFT


class NativeAttention(TorchFunctionMode):
    """Redirects plain causal calls of `scaled_dot_product_attention` while it is active."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        # Without instructions for 16-bit products, torch's backward kernel is faster in float32.
        self._widens = "avx512bf16" not in usable_builds()

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_attention = function is torch.nn.functional.scaled_dot_product_attention
        if not (is_attention and _is_plain_causal(args, kwargs)):
            return function(*args, **kwargs)
        queries, keys, values = args
        scale = kwargs.get("scale")
        if scale is None:
            scale = queries.shape[-1] ** -0.5
        return _CausalAttention.apply(queries, keys, values, self._kernels, scale, self._widens)


def _is_plain_causal(args: Sequence[torch.Tensor], kwargs: dict[str, Any]) -> bool:
    """Return whether the kernel can take a call: causal self-attention with no mask or dropout."""
    if len(args) != 3 or not kwargs.get("is_causal"):
        return False
    if kwargs.get("attn_mask") is not None or kwargs.get("dropout_p"):
        return False
    queries, keys, values = args  # [rows, heads, tokens, head_dim]
    return (
        queries.ndim == 4
        and keys.shape == values.shape
        and queries.shape[2:] == keys.shape[2:]
        and len(queries) == len(keys)
        and all(tensor.stride(3) == 1 for tensor in args)
    )


def _causal_metadata(num_tokens: int) -> AttentionMetadata:
    """Describe one sequence, on one page, in which each token sees itself and all before it."""
    last_keys = torch.arange(num_tokens, dtype=torch.int32)
    first_keys = torch.zeros_like(last_keys)
    span_starts = torch.tensor([0, num_tokens], dtype=torch.int32)
    pages = span_starts.new_zeros((1, 1))
    return AttentionMetadata(first_keys, last_keys, span_starts, pages, ONE_PAGE_SHIFT)


class _CausalAttention(torch.autograd.Function):
    """Runs our kernel, and saves the softmax's log-sum-exp, which torch's backward kernel needs."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        kernels: Kernels,
        scale: float,
        widens: bool,
    ) -> torch.Tensor:
        num_rows, num_heads, num_tokens, _ = queries.shape
        metadata = _causal_metadata(num_tokens)
        score_params = ScoreParams(scale)
        log_sums = torch.empty((num_rows, num_tokens, num_heads))

        def attend(row: int) -> torch.Tensor:
            return kernels.attend(
                queries[row], keys[row], values[row], metadata, score_params, log_sums[row]
            )

        output = torch.stack([attend(row) for row in range(num_rows)])
        output = output.transpose(1, 2)  # [rows, heads, tokens, head_dim]
        ctx.scale = scale
        ctx.widens = widens
        ctx.save_for_backward(queries, keys, values, output, log_sums.transpose(1, 2))
        return output

    @staticmethod
    def backward(ctx: Any, *output_gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tensors = [output_gradients[0], *ctx.saved_tensors]
        if ctx.widens:
            tensors = [tensor.float() for tensor in tensors]
        input_gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tensors, dropout_p=0.0, is_causal=True, scale=ctx.scale
        )
        return *input_gradients, None, None, None
