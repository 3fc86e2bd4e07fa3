"""The interface that every set of kernels implements, and the arguments of its attention."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from outsize.backend.kernels.recurrent import RecurrentKernels
from outsize.checkpoint.quant_layout import PackedTensor


@dataclass(frozen=True)
class AttentionMetadata:
    """Says which keys each query sees, and where in the paged KV cache they lie.

    A span is the run of query tokens that belong to one sequence. Keys are numbered along their own
    sequence. With `page_size = 1 << page_shift`, key `k` of span `s` lies in the slot
    `pages[s][k // page_size] * page_size + k % page_size`. All tensors are int32 and on the CPU.
    """

    first_keys: torch.Tensor  # [tokens]
    last_keys: torch.Tensor  # [tokens], inclusive
    span_starts: torch.Tensor  # [spans + 1]
    pages: torch.Tensor  # [spans, pages]
    page_shift: int


@dataclass(frozen=True)
class ScoreParams:
    """Says how a query and a key give an attention score.

    The score is `softcap * tanh(dot(query, key) * scale / softcap) - slope * distance`. The cap and
    the ALiBi slope are each optional.
    """

    scale: float
    softcap: float | None = None
    slopes: torch.Tensor | None = None  # [heads], float32


class Kernels(Protocol):
    """The operations that take nearly all of a forward step's time."""

    recurrent: RecurrentKernels
    """Those of the layers that carry a state."""

    def prepare(self, weight: torch.Tensor | PackedTensor) -> Any:
        """Return the form in which `matmul` takes a weight. It shares the weight's memory.

        The weight is [outputs, inputs], with any strides and of any dtype.
        """

    def matmul(
        self,
        x: torch.Tensor,
        weight: Any,
        out: torch.Tensor,
        bias: torch.Tensor | None,
        add: bool,
        same_x: bool = False,
    ) -> None:
        """Write `x @ weight.T + bias` into `out`, or with `add`, add it to `out`.

        `weight` comes from `prepare`. The rows of `out` must be contiguous, and so must either the
        rows or the columns of `x`. `same_x` promises that the previous call had this very `x`,
        which then need not be laid out again.
        """

    def matmul_heads(self, x: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
        """Write `x[:, h] @ weights[h].T` into `out[:, h]`, for each head `h`.

        `x` is [tokens, heads, inputs], `weights` is [heads, outputs, inputs], and `out` is [tokens,
        heads, outputs]. All have one dtype. The last dimension of `x` and `out` is contiguous.
        """

    def attend(
        self,
        queries: torch.Tensor,  # [heads, tokens, key_dim]
        keys: torch.Tensor,  # [kv_heads, slots, key_dim]
        values: torch.Tensor,  # [kv_heads, slots, value_dim]
        metadata: AttentionMetadata,
        score_params: ScoreParams,
        log_sums: torch.Tensor | None = None,  # [tokens, heads], float32
    ) -> torch.Tensor:
        """Compute paged attention, and return its output as [tokens, heads, value_dim].

        If `log_sums` is given, it receives the log-sum-exp of each softmax.
        """
