"""Gathers the GPU's kernels behind the `Kernels` interface."""

from typing import Any

import torch

from outsize.backend.kernels.base import AttentionMetadata, ScoreParams
from outsize.backend.kernels.gpu.attention import TritonAttention
from outsize.backend.kernels.gpu.launcher import Launcher
from outsize.backend.kernels.gpu.matmul import TritonMatmul
from outsize.backend.kernels.gpu.pointwise import TritonPointwise
from outsize.backend.kernels.gpu.recurrent import TritonRecurrent
from outsize.backend.kernels.gpu.uploads import Uploads
from outsize.backend.kernels.gpu.weights import GpuWeight, describe_weight
from outsize.backend.kernels.portable import PortableKernels
from outsize.checkpoint.quant_layout import PackedTensor


class TritonKernels(PortableKernels):
    """Implements `Kernels` with cuBLAS for plain weights, and with Triton for the rest.

    A kernel that does not compile or is wrong gives way to that of `PortableKernels`.
    """

    def __init__(self, launcher: Launcher | None = None) -> None:
        self.launcher = launcher or Launcher()
        self.uploads = Uploads()
        self.products = TritonMatmul(self.launcher)
        self.pointwise = TritonPointwise(self.launcher)
        self.attention = TritonAttention(self.launcher, self.uploads)
        self.recurrent = TritonRecurrent(self.launcher, self.uploads)

    def prepare(self, weight: torch.Tensor | PackedTensor) -> Any:
        """Return a `GpuWeight`, or the weight as it is if the programs cannot take it."""
        return describe_weight(weight) or weight

    def matmul(
        self,
        x: torch.Tensor,
        weight: Any,
        out: torch.Tensor,
        bias: torch.Tensor | None,
        add: bool,
        same_x: bool = False,
    ) -> None:
        """Multiply as `Kernels.matmul` says."""
        if isinstance(weight, GpuWeight):
            suits_cublas = weight.source.dtype is x.dtype is out.dtype and not add
            if not suits_cublas and self.products.multiply(x, weight, out, bias, add):
                return
            weight = weight.source
        super().matmul(x, weight, out, bias, add)

    def matmul_heads(self, x: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
        """Multiply as `Kernels.matmul_heads` says."""
        if not self.products.multiply_heads(x, weights, out):
            super().matmul_heads(x, weights, out)

    def attend(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        metadata: AttentionMetadata,
        score_params: ScoreParams,
        log_sums: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Compute paged attention as `Kernels.attend` says."""
        return self.attention.attend(queries, keys, values, metadata, score_params, log_sums)
