"""Kernels for fake tensors. Each allocates what the hungriest real one would, and does nothing."""

from typing import Any

import torch

from outsize.backend.kernels.base import AttentionMetadata, ScoreParams
from outsize.backend.kernels.portable import PortableKernels
from outsize.backend.kernels.recurrent import (
    LinearAttentionInputs,
    RecurrentKernels,
    ScanInputs,
    StateSegments,
    linear_attention_workspace_bytes,
)


class _TracingRecurrentKernels(RecurrentKernels):
    """Never loops over tokens, so that a long chunk is traced as quickly as a short one."""

    def linear_attention(
        self, inputs: LinearAttentionInputs, states: torch.Tensor, segments: StateSegments
    ) -> torch.Tensor:
        out = inputs.values.new_empty(inputs.values.shape)
        operands = (inputs.queries, inputs.keys, inputs.values, inputs.log_decay, inputs.beta)
        copies_bytes = sum(operand.nbytes for operand in operands)
        torch.empty(copies_bytes + linear_attention_workspace_bytes(inputs), dtype=torch.uint8)
        return out

    def selective_scan(
        self, inputs: ScanInputs, states: torch.Tensor, segments: StateSegments
    ) -> torch.Tensor:
        out = torch.empty_like(inputs.x)
        inputs.a.new_empty((3, *inputs.a.shape))  # a state of zeros, and two steps of its decay
        return out


class TracingKernels(PortableKernels):
    """The kernels that layers call directly, and not through a `WeightProxy` or the KV cache."""

    recurrent: RecurrentKernels = _TracingRecurrentKernels()

    def matmul_heads(self, x: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
        """Allocate the product before it is copied to `out`."""
        torch.empty_like(out)

    def attend(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        metadata: AttentionMetadata,
        score_params: ScoreParams,
        log_sums: Any = None,
    ) -> torch.Tensor:
        """Allocate attention's output."""
        num_heads, num_tokens, _ = queries.shape
        return queries.new_empty((num_tokens, num_heads, values.shape[2]))
