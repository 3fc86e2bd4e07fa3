"""The attention and mask functions that transformers calls in the place of its own.

They check that the model asks for nothing that we cannot reproduce, and call `ModelOps.attend`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn
from transformers.masking_utils import causal_mask_function

from outsize.backend.kernels.base import AttentionMetadata, ScoreParams
from outsize.memory.kv_cache.page_pool import Window
from outsize.model import patches
from outsize.model.attention.latent import LatentKeys
from outsize.model.attention.sparse import SelectedKeys
from outsize.model.chunk import Chunk, page_table
from outsize.model.ops import PagedKVRef, UnsupportedModel, ops_of
from outsize.planner.kv import PAGE_SHIFT

ONE_PAGE_SHIFT = 30
"""A page size so large that contiguous keys all lie in page 0."""

# These say nothing that the mask does not. Any other argument with a value could change the answer.
_IGNORED_ARGUMENTS = {
    "dropout",
    "position_ids",
    "sliding_window",
    "use_cache",
    "return_dict",
    "logits_to_keep",
}
_SELECTION_ARGUMENTS = ("indices", "block_indices")  # They repeat what `SelectedKeys` says.


@dataclass
class MaskRule:
    """Stands in for transformers' attention mask, as the rule that the mask would be built from.

    Some models state their window nowhere else. One serves all the layers of its kind in one
    forward, so what is worked out from it is kept.
    """

    is_visible: Callable[..., Any]
    """Takes a batch index, a head index, queries' positions and keys' positions."""
    query_offset: int
    key_offset: int
    window: Window
    _metadata: dict[Window, AttentionMetadata] = field(default_factory=dict)
    _chunk: Chunk | None = None
    """The chunk that `_metadata` describes. A replayed forward uses one rule for many chunks."""

    def to(self, *_: Any, **__: Any) -> Self:
        """Ignore a move to another device or dtype."""
        return self

    def paged_metadata(self, chunk: Chunk, window: Window) -> AttentionMetadata:
        """Return which keys each token sees, among its sequence's pages in this window's pool."""
        if chunk is not self._chunk:
            self._chunk = chunk
            self._metadata = {}
        if window not in self._metadata:
            positions = torch.tensor(chunk.positions(), dtype=torch.int32)
            self._metadata[window] = AttentionMetadata(
                first_keys=self._first_visible_keys(positions),
                last_keys=positions,
                span_starts=torch.tensor(chunk.starts, dtype=torch.int32),
                pages=page_table([span.seq_cache.pages[window] for span in chunk.spans]),
                page_shift=PAGE_SHIFT,
            )
        return self._metadata[window]

    def own_cache_metadata(self, chunk: Chunk, num_keys: int) -> AttentionMetadata:
        """Return which keys each token sees, among the `num_keys` from the model's own cache."""
        if num_keys != self.query_offset + chunk.num_tokens - self.key_offset:
            raise UnsupportedModel("The model's cache and its mask disagree.")
        if not self._metadata:
            positions = torch.arange(chunk.num_tokens, dtype=torch.int32) + int(self.query_offset)
            self._metadata[None] = AttentionMetadata(
                first_keys=(self._first_visible_keys(positions) - self.key_offset).clamp(min=0),
                last_keys=positions - self.key_offset,
                span_starts=torch.tensor(chunk.starts, dtype=torch.int32),
                pages=torch.zeros((1, 1), dtype=torch.int32),
                page_shift=ONE_PAGE_SHIFT,
            )
        return self._metadata[None]

    def _first_visible_keys(self, positions: torch.Tensor) -> torch.Tensor:
        """Return the position of the first key that each query sees, by bisecting the rule.

        Causal, sliding and chunked masks all show a query one run of keys that ends at itself.
        """
        low = torch.zeros_like(positions)
        if self.is_visible is causal_mask_function:
            return low
        if self.is_visible(0, 0, positions, positions + 1).any():
            raise UnsupportedModel("The model's tokens look ahead, so it is not causal.")
        if self.is_visible(0, 0, positions, low).all():
            return low
        high = positions
        for _ in range(int(positions.max()).bit_length()):
            middle = (low + high) // 2
            sees_middle = self.is_visible(0, 0, positions, middle)
            low = torch.where(sees_middle, low, middle + 1)
            high = torch.where(sees_middle, middle, high)
        return high


def make_mask(
    *,
    mask_function: Callable[..., Any],
    q_offset: int = 0,
    kv_offset: int = 0,
    local_size: Window = None,
    **_: Any,
) -> MaskRule:
    """Keep the rule of a mask in the place of building it. The argument names are transformers'."""
    rule = patches.mask_rule_on_cpu(mask_function)
    return MaskRule(rule, query_offset=q_offset, key_offset=kv_offset, window=local_size)


def attention_forward(
    module: nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, dim]
    key: torch.Tensor | PagedKVRef | LatentKeys,
    value: torch.Tensor | PagedKVRef,
    attention_mask: MaskRule | SelectedKeys,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,  # [heads]: the scores of attention sinks
    slopes: torch.Tensor | None = None,  # [heads]: ALiBi's
    **other_arguments: Any,
) -> tuple[torch.Tensor, None]:
    """Return attention's output as [1, tokens, heads, value_dim], and no attention weights."""
    if isinstance(attention_mask, SelectedKeys):
        other_arguments |= dict.fromkeys(_SELECTION_ARGUMENTS)
    _check_other_arguments(other_arguments)
    ops = ops_of(module)
    batch_size, num_heads, num_tokens, dim = query.shape
    is_whole_chunk = batch_size == 1 and num_tokens == ops.chunk.num_tokens
    if not isinstance(attention_mask, MaskRule | SelectedKeys) or not is_whole_chunk:
        raise UnsupportedModel("The model's attention does not follow its mask.")

    queries = query[0]
    up_projection = None
    if isinstance(key, LatentKeys):
        key, up_projection = key
        queries = up_projection.absorb_into(queries, ops)
    _, num_key_heads, _, key_dim = key.shape
    if num_heads % num_key_heads or num_key_heads != value.shape[1] or key_dim != queries.shape[2]:
        raise UnsupportedModel("The model's heads do not share keys evenly.")

    scale = dim**-0.5 if scaling is None else scaling
    score_params = ScoreParams(scale, softcap, slopes)
    if s_aux is None:
        out = ops.attend(queries, key, value, attention_mask, score_params, None)
    else:
        log_sums = query.new_empty((num_tokens, num_heads), dtype=torch.float32)
        out = ops.attend(queries, key, value, attention_mask, score_params, log_sums)
        apply_sinks(out, log_sums, s_aux)
    if up_projection:
        out = up_projection.expand(out, ops)
    return out[None], None


def apply_sinks(out: torch.Tensor, log_sums: torch.Tensor, sinks: torch.Tensor) -> None:
    """Scale attention's output down for each head's sink: one more score, whose value is zero."""
    out.mul_(torch.sigmoid(log_sums - sinks.float().view(-1))[..., None])


def _check_other_arguments(arguments: Mapping[str, Any]) -> None:
    """Refuse any argument that asks for something. Only `is_causal` may be, and has to be, True."""
    for name, value in arguments.items():
        if name in _IGNORED_ARGUMENTS or value is None:
            continue
        harmless_value = name == "is_causal"
        if value is not harmless_value:
            raise UnsupportedModel(f"The model's attention takes {name}.")


def mpt_attention_forward(
    module: Any,
    hidden_states: torch.Tensor,
    position_bias: torch.Tensor,  # [heads, 1, keys]
    cache: Any,
    attention_mask: MaskRule,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Stand in for the forward of MPT's attention module, which has no attention function."""
    qkv = module.Wqkv(hidden_states)
    if module.clip_qkv:
        qkv = qkv.clamp(-module.clip_qkv, module.clip_qkv)
    query, key, value = qkv.unflatten(-1, (3, module.n_heads, -1)).permute(2, 0, 3, 1, 4)
    key, value = cache.update(key, value, module.layer_idx)
    # Under tensor parallelism, this rank has only some of the heads.
    own_bias = position_bias.narrow(0, getattr(module, "first_head", 0), module.n_heads)
    slopes = (own_bias[:, 0, -1] - own_bias[:, 0, -2]).float()
    out, _weights = attention_forward(
        module, query, key, value, attention_mask, scaling=module.softmax_scale, slopes=slopes
    )
    return module.out_proj(out.flatten(2)), None
