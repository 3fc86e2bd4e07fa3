"""Sparse attention: each token attends only to the keys that an indexer has selected for it.

The kernels need nothing new for it. A token becomes a sequence of its own, whose pages are single
keys. Keys that lie in several places are attended to part by part, and merged by log-sum-exp.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from outsize.backend.kernels.base import AttentionMetadata, Kernels, ScoreParams
from outsize.planner.kv import PAGE_SHIFT, PAGE_TOKENS

NOT_SELECTED = -1
"""Pads a selection that has fewer keys than others."""

_TOKENS_PER_CALL = 64
_BYTES_PER_SELECTED_KEY = 48  # for the integers that turn its position into a slot
_NO_LOG_SUM = -1e30  # It is finite, so that subtracting it from minus infinity gives no NaN.


@dataclass(frozen=True)
class SelectedKeys:
    """Stands in for the mask that transformers would build from an indexer's choices."""

    positions: torch.Tensor
    """[groups, tokens, keys], in each token's own sequence. A group is all heads, or a KV head."""
    window = None

    @classmethod
    def from_top_k(cls, config: Any, topk_indices: torch.Tensor, *_: Any, **__: Any) -> Self:
        """Stand in for transformers' `build_attention_mask_from_topk`."""
        return cls(topk_indices.flatten(0, -3))

    def repeat_interleave(self, *_: Any, **__: Any) -> Self:
        """Ignore the copying of a KV head's selection to each head that shares it."""
        return self

    @property
    def workspace_bytes(self) -> int:
        """A bound on the temporaries that attending to the selection takes."""
        _, num_tokens, num_keys = self.positions.shape
        return min(num_tokens, _TOKENS_PER_CALL) * num_keys * _BYTES_PER_SELECTED_KEY


class KeyPart(NamedTuple):
    """Some consecutive keys of one sequence, and the rows of the chunk that may select them."""

    keys: torch.Tensor  # [kv_heads, slots, key_dim]
    values: torch.Tensor  # [kv_heads, slots, value_dim]
    rows: range
    positions: range
    pages: list[int] | None = None
    """The pages that hold them. With None, they lie in consecutive slots."""

    def slots(self, positions: torch.Tensor) -> torch.Tensor:
        """Return the slot of each position. One outside the part gets that of the nearest key."""
        offsets = (positions - self.positions.start).clamp_(0, len(self.positions) - 1)
        if self.pages is None:
            return offsets
        pages = torch.tensor(self.pages, dtype=torch.int32)
        return pages[offsets >> PAGE_SHIFT] * PAGE_TOKENS + offsets % PAGE_TOKENS


class SparseAttention:
    """The attention of some [heads, tokens, dim] queries, to which keys are added part by part."""

    def __init__(
        self,
        queries: torch.Tensor,
        selected: SelectedKeys,
        score_params: ScoreParams,
        value_dim: int,
    ) -> None:
        num_heads, num_tokens, _ = queries.shape
        self._queries = queries
        self._positions = selected.positions.to("cpu", torch.int32)
        self._score_params = score_params
        self.out = queries.new_zeros((num_tokens, num_heads, value_dim), dtype=torch.float32)
        self.log_sums = self.out.new_full((num_tokens, num_heads), _NO_LOG_SUM)

    def add(self, part: KeyPart, kernels: Kernels) -> None:
        """Attend to the selected keys that are in `part`, with kernels for the part's device."""
        num_groups = len(self._positions)
        group_heads = len(self._queries) // num_groups
        keys_by_group = part.keys.chunk(num_groups)
        values_by_group = part.values.chunk(num_groups)
        for group in range(num_groups):
            heads = slice(group * group_heads, (group + 1) * group_heads)
            for first_row in part.rows[::_TOKENS_PER_CALL]:
                rows = slice(first_row, min(part.rows.stop, first_row + _TOKENS_PER_CALL))
                metadata, is_empty = _metadata(part, self._positions[group, rows])
                queries = self._queries[heads, rows].to(part.keys.device)
                log_sums = queries.new_empty((len(is_empty), group_heads), dtype=torch.float32)
                out = kernels.attend(
                    queries,
                    keys_by_group[group],
                    values_by_group[group],
                    metadata,
                    self._score_params,
                    log_sums,
                )
                log_sums.masked_fill_(is_empty.to(log_sums.device)[:, None], -torch.inf)
                merge_softmax(self.out[rows, heads], self.log_sums[rows, heads], out, log_sums)


def _metadata(part: KeyPart, positions: torch.Tensor) -> tuple[AttentionMetadata, torch.Tensor]:
    """Describe [tokens, keys] selections to a kernel, and say which have no key in the part.

    The kernels need a key for every token, so such a token is given one that it did not select.
    """
    is_outside = (positions < part.positions.start) | (positions >= part.positions.stop)
    inside_first = is_outside.argsort(dim=1, stable=True)
    num_inside = (~is_outside).sum(1, dtype=torch.int32)
    metadata = AttentionMetadata(
        first_keys=torch.zeros_like(num_inside),
        last_keys=(num_inside - 1).clamp_(min=0),
        span_starts=torch.arange(len(positions) + 1, dtype=torch.int32),
        pages=part.slots(positions).gather(1, inside_first),
        page_shift=0,
    )
    return metadata, num_inside == 0


def merge_softmax(
    total: torch.Tensor,  # [tokens, heads, value_dim]
    total_log_sums: torch.Tensor,  # [tokens, heads]
    part: torch.Tensor,
    part_log_sums: torch.Tensor,
) -> None:
    """Fold the attention over some more keys into `total` and `total_log_sums`."""
    part_log_sums = part_log_sums.to(total.device)
    part_share = torch.sigmoid(part_log_sums - total_log_sums)
    total.lerp_(part.to(total), part_share[..., None].to(total.dtype))
    total_log_sums.copy_(torch.logaddexp(total_log_sums, part_log_sums))
