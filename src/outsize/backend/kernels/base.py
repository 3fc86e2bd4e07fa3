"""The contract that both sets of kernels meet."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from outsize.checkpoint.quant_layout import PackedTensor


@dataclass(frozen=True)
class AttentionMetadata:
    """Which keys each query sees. A span is the run of tokens that belong to one sequence.

    All are int32 tensors on the CPU. Keys are counted along their own sequence, and key `k` of span `s` lies in slot
    `pages[s][k >> page_shift] << page_shift | k % (1 << page_shift)`.
    """

    first_keys: torch.Tensor  # [tokens]
    last_keys: torch.Tensor  # [tokens], inclusive
    span_starts: torch.Tensor  # [spans + 1]
    pages: torch.Tensor  # [spans, pages]
    page_shift: int


@dataclass(frozen=True)
class ScoreParams:
    """score = softcap * tanh(q . k * scale / softcap) - slope * distance"""

    scale: float
    softcap: float | None = None
    slopes: torch.Tensor | None = None  # [heads], float32


class Kernels(Protocol):
    def prepare(self, weight: torch.Tensor | PackedTensor) -> Any:
        """What `matmul` takes for a weight of [outputs, inputs], in any layout and type. It shares the memory."""

    def matmul(
        self,
        x: torch.Tensor,
        weight: Any,
        out: torch.Tensor,
        bias: torch.Tensor | None,
        add: bool,
        same_x: bool = False,
    ) -> None:
        """Writes `x @ weight.T + bias` into `out`, or adds it. The rows of `out` are contiguous, and so are the rows
        or the columns of `x`.

        `same_x` promises that the last call had this very `x`, which then need not be laid out again.
        """

    def attend(
        self,
        queries: torch.Tensor,  # [heads, tokens, key_dim]
        keys: torch.Tensor,  # [kv_heads, slots, key_dim]
        values: torch.Tensor,  # [kv_heads, slots, value_dim]
        metadata: AttentionMetadata,
        score_params: ScoreParams,
        log_sums: torch.Tensor
        | None = None,  # [tokens, heads], float32: receives each softmax's log-sum-exp
    ) -> torch.Tensor:
        """Returns [tokens, heads, value_dim]."""
