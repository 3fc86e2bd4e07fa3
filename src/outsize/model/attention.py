"""Our attention function, and the mask that tells it which keys a query sees."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from transformers.masking_utils import causal_mask_function

from outsize.kernels.base import Scoring, Visibility
from outsize.memory.pages import PAGE_SHIFT
from outsize.model.chunk import Chunk
from outsize.model.seams import Unsupported, seams_of

# These say nothing that the mask does not. Any other argument with a value could change the answer.
_HARMLESS = {"dropout", "position_ids", "sliding_window", "use_cache", "return_dict", "logits_to_keep"}
_ONE_PAGE_SHIFT = 30


class Paged(NamedTuple):
    """A layer's pool of keys or of values. It is no tensor, so a model that reworks its cache fails loudly."""

    pool: torch.Tensor

    def to(self, *_: Any, **__: Any) -> Self:
        return self


@dataclass
class Mask:
    """transformers' mask as the rule it is built from. Some models state their window nowhere else."""

    rule: Callable[..., Any]
    query_offset: int
    key_offset: int
    _visibility: Visibility | None = None

    def to(self, *_: Any, **__: Any) -> Self:
        return self

    def visibility(self, chunk: Chunk, cached_keys: int | None) -> Visibility:
        """`cached_keys` is how many the model's own cache gave for this layer, or None on the packed path."""
        if cached_keys is not None and cached_keys != self.query_offset + chunk.num_tokens - self.key_offset:
            raise Unsupported("The model's cache and its mask disagree.")
        if self._visibility is None:
            starts = torch.tensor(chunk.starts, dtype=torch.int32)
            if cached_keys is None:
                last = torch.tensor(chunk.positions(), dtype=torch.int32)
                self._visibility = Visibility(self._first_keys(last), last, starts, chunk.page_table(), PAGE_SHIFT)
            else:
                last = torch.arange(chunk.num_tokens, dtype=torch.int32) + int(self.query_offset)
                first = (self._first_keys(last) - self.key_offset).clamp(min=0)
                page = torch.zeros((1, 1), dtype=torch.int32)
                self._visibility = Visibility(first, last - self.key_offset, starts, page, _ONE_PAGE_SHIFT)
        return self._visibility

    def _first_keys(self, positions: torch.Tensor) -> torch.Tensor:
        """Bisects the rule. Causal, sliding and chunked masks all show a query one run of keys that ends at itself."""
        low, high = torch.zeros_like(positions), positions
        if self.rule is causal_mask_function:
            return low
        if self.rule(0, 0, positions, positions + 1).any():
            raise Unsupported("The model's tokens look ahead, so it is not causal.")
        if self.rule(0, 0, positions, low).all():
            return low
        for _ in range(int(positions.max()).bit_length()):
            middle = (low + high) // 2
            seen = self.rule(0, 0, positions, middle)
            low, high = torch.where(seen, low, middle + 1), torch.where(seen, middle, high)
        return high


def make_mask(*, mask_function: Callable[..., torch.Tensor], q_offset: int = 0, kv_offset: int = 0, **_: Any) -> Mask:
    return Mask(mask_function, q_offset, kv_offset)


def attention(
    module: nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, dim]
    key: torch.Tensor | Paged,
    value: torch.Tensor | Paged,
    attention_mask: Mask,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    slopes: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    for name, given in others.items():
        if name not in _HARMLESS and given is not None and given is not (name == "is_causal"):
            raise Unsupported(f"The model's attention takes {name}.")
    seams = seams_of(module)
    batch, heads, num_tokens, dim = query.shape
    if not isinstance(attention_mask, Mask) or batch != 1 or num_tokens != seams.chunk.num_tokens:
        raise Unsupported("The model's attention does not follow its mask.")
    keys, values = (part.pool if isinstance(part, Paged) else part[0] for part in (key, value))
    if heads % len(keys) or len(keys) != len(values) or keys.shape[2] != dim:
        raise Unsupported("The model's heads do not share keys evenly.")
    scoring = Scoring(dim**-0.5 if scaling is None else scaling, softcap, slopes)
    log_sums = None if s_aux is None else query.new_empty((num_tokens, heads), dtype=torch.float32)
    out = seams.attend(query[0], keys, values, attention_mask, scoring, log_sums)
    if s_aux is not None and log_sums is not None:  # a sink is one more score, whose value is zero
        out.mul_(torch.sigmoid(log_sums - s_aux.float().view(-1))[..., None])
    return out[None], None


def mpt_attention(
    module: Any, hidden_states: torch.Tensor, position_bias: torch.Tensor, cache: Any, attention_mask: Mask, **_: Any
) -> tuple[torch.Tensor, None]:
    """MPT predates the attention interface, so this stands in for its attention module's forward."""
    mixed = module.Wqkv(hidden_states)
    if module.clip_qkv:
        mixed = mixed.clamp(-module.clip_qkv, module.clip_qkv)
    query, key, value = mixed.unflatten(-1, (3, module.n_heads, -1)).permute(2, 0, 3, 1, 4)
    key, value = cache.update(key, value, module.layer_idx)
    slopes = (position_bias[:, 0, -1] - position_bias[:, 0, -2]).float()
    out, _weights = attention(module, query, key, value, attention_mask, module.softmax_scale, slopes=slopes)
    return module.out_proj(out.flatten(2)), None
