"""Our attention function, and the mask that tells it which keys a query sees."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from transformers.masking_utils import causal_mask_function

from outsize.backend.kernels.base import AttentionMetadata, ScoreParams
from outsize.memory.kv_cache.page_pool import Window
from outsize.model.chunk import Chunk, page_table
from outsize.model.ops import UnsupportedModel, seams_of
from outsize.planner.kv import PAGE_SHIFT

# These say nothing that the mask does not. Any other argument with a value could change the answer.
_HARMLESS = {
    "dropout",
    "position_ids",
    "sliding_window",
    "use_cache",
    "return_dict",
    "logits_to_keep",
}
ONE_PAGE_SHIFT = 30


class PagedKVRef(NamedTuple):
    """A layer's pool of keys or of values. It is no tensor, so a model that reworks its cache fails loudly."""

    pool: torch.Tensor
    layer: int
    rows: torch.Tensor | None = None
    """Given when the layer is kept in rows. Then, or if the chunk has branches, `pool` holds only its own tokens."""

    def to(self, *_: Any, **__: Any) -> Self:
        return self


@dataclass
class MaskRule:
    """transformers' mask as the rule it is built from. Some models state their window nowhere else."""

    rule: Callable[..., Any]
    query_offset: int
    key_offset: int
    window: Window
    _visibilities: dict[Window, AttentionMetadata] = field(default_factory=dict)

    def to(self, *_: Any, **__: Any) -> Self:
        return self

    def paged(self, chunk: Chunk, window: Window) -> AttentionMetadata:
        """Over each span's pages in the pool of this window."""
        if window not in self._visibilities:
            starts, last = (
                torch.tensor(values, dtype=torch.int32)
                for values in (chunk.starts, chunk.positions())
            )
            pages = page_table([span.seq_cache.pages[window] for span in chunk.spans])
            self._visibilities[window] = AttentionMetadata(
                self._first_keys(last), last, starts, pages, PAGE_SHIFT
            )
        return self._visibilities[window]

    def cached(self, chunk: Chunk, num_keys: int) -> AttentionMetadata:
        """Over the keys that the model's own cache gave."""
        if num_keys != self.query_offset + chunk.num_tokens - self.key_offset:
            raise UnsupportedModel("The model's cache and its mask disagree.")
        if not self._visibilities:
            starts, page = (
                torch.tensor(chunk.starts, dtype=torch.int32),
                torch.zeros((1, 1), dtype=torch.int32),
            )
            last = torch.arange(chunk.num_tokens, dtype=torch.int32) + int(self.query_offset)
            first = (self._first_keys(last) - self.key_offset).clamp(min=0)
            self._visibilities[None] = AttentionMetadata(
                first, last - self.key_offset, starts, page, ONE_PAGE_SHIFT
            )
        return self._visibilities[None]

    def _first_keys(self, positions: torch.Tensor) -> torch.Tensor:
        """Bisects the rule. Causal, sliding and chunked masks all show a query one run of keys that ends at itself."""
        low, high = torch.zeros_like(positions), positions
        if self.rule is causal_mask_function:
            return low
        if self.rule(0, 0, positions, positions + 1).any():
            raise UnsupportedModel("The model's tokens look ahead, so it is not causal.")
        if self.rule(0, 0, positions, low).all():
            return low
        for _ in range(int(positions.max()).bit_length()):
            middle = (low + high) // 2
            seen = self.rule(0, 0, positions, middle)
            low, high = torch.where(seen, low, middle + 1), torch.where(seen, middle, high)
        return high


def make_mask(
    *,
    mask_function: Callable[..., Any],
    q_offset: int = 0,
    kv_offset: int = 0,
    local_size: Window = None,
    **_: Any,
) -> MaskRule:
    return MaskRule(mask_function, q_offset, kv_offset, local_size)


def attention(
    module: nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, dim]
    key: torch.Tensor | PagedKVRef,
    value: torch.Tensor | PagedKVRef,
    attention_mask: MaskRule,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    slopes: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    for name, given in others.items():
        if name not in _HARMLESS and given is not None and given is not (name == "is_causal"):
            raise UnsupportedModel(f"The model's attention takes {name}.")
    ops = seams_of(module)
    batch, heads, num_tokens, dim = query.shape
    if not isinstance(attention_mask, MaskRule) or batch != 1 or num_tokens != ops.chunk.num_tokens:
        raise UnsupportedModel("The model's attention does not follow its mask.")
    keys, values = (part.pool if isinstance(part, PagedKVRef) else part[0] for part in (key, value))
    if heads % len(keys) or len(keys) != len(values) or keys.shape[2] != dim:
        raise UnsupportedModel("The model's heads do not share keys evenly.")
    score_params = ScoreParams(dim**-0.5 if scaling is None else scaling, softcap, slopes)
    log_sums = None if s_aux is None else query.new_empty((num_tokens, heads), dtype=torch.float32)
    out = ops.attend(query[0], key, value, attention_mask, score_params, log_sums)
    if s_aux is not None and log_sums is not None:  # a sink is one more score, whose value is zero
        out.mul_(torch.sigmoid(log_sums - s_aux.float().view(-1))[..., None])
    return out[None], None


def mpt_attention(
    module: Any,
    hidden_states: torch.Tensor,
    position_bias: torch.Tensor,
    cache: Any,
    attention_mask: MaskRule,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """MPT predates the attention interface, so this stands in for its attention module's forward."""
    mixed = module.Wqkv(hidden_states)
    if module.clip_qkv:
        mixed = mixed.clamp(-module.clip_qkv, module.clip_qkv)
    query, key, value = mixed.unflatten(-1, (3, module.n_heads, -1)).permute(2, 0, 3, 1, 4)
    key, value = cache.update(key, value, module.layer_idx)
    own_bias = position_bias.narrow(0, getattr(module, "first_head", 0), module.n_heads)
    slopes = (own_bias[:, 0, -1] - own_bias[:, 0, -2]).float()
    out, _weights = attention(
        module, query, key, value, attention_mask, module.softmax_scale, slopes=slopes
    )
    return module.out_proj(out.flatten(2)), None
