"""Latent attention (arXiv 2405.04434), with its up-projection absorbed.

The cache holds one vector for each token: the latent, and then the rotated key that all heads
share. The model would expand that into every head's keys and values at every step. Instead, the
keys' part of the projection is applied to the queries, and the values' part to the output.
"""

from typing import Any, NamedTuple

import torch

from outsize.model.ops import ModelOps, PagedKVRef, UnsupportedModel


class UpProjection(NamedTuple):
    """The matrix that would expand a latent, cut by head."""

    weight: torch.Tensor  # [heads, nope_dim + value_dim, rank]
    nope_dim: int
    """The part of a query or key that is not rotated."""
    lora: tuple[torch.Tensor, torch.Tensor] | None
    """An adapter's A, and its scaled B as [heads, nope_dim + value_dim, lora_rank]."""

    def absorb_into(self, queries: torch.Tensor, ops: ModelOps) -> torch.Tensor:
        """Turn [heads, tokens, dim] queries into ones that score the cached vectors themselves."""
        by_token = queries.transpose(0, 1)
        num_tokens, num_heads, dim = by_token.shape
        rank = self.weight.shape[2]
        unrotated = by_token[..., : self.nope_dim]
        absorbed = queries.new_empty((num_tokens, num_heads, rank + dim - self.nope_dim))
        absorbed[..., rank:] = by_token[..., self.nope_dim :]
        ops.matmul_heads(unrotated, self.weight[:, : self.nope_dim].mT, absorbed[..., :rank])
        if self.lora:
            a, b = self.lora
            reduced = torch.einsum("thd,hdr->thr", unrotated, b[:, : self.nope_dim])
            absorbed[..., :rank] += reduced @ a
        return absorbed.transpose(0, 1)

    def expand(self, latents: torch.Tensor, ops: ModelOps) -> torch.Tensor:
        """Turn attention's [tokens, heads, rank] mixes of latents into mixes of values."""
        value_weight = self.weight[:, self.nope_dim :]
        values = latents.new_empty((*latents.shape[:2], value_weight.shape[1]))
        ops.matmul_heads(latents, value_weight, values)
        if self.lora:
            a, b = self.lora
            values += torch.einsum("thr,hdr->thd", latents @ a.T, b[:, self.nope_dim :])
        return values


class LatentKeys(NamedTuple):
    """What a model is given in the place of its expanded keys."""

    cached: PagedKVRef
    up_projection: UpProjection

    @property
    def shape(self) -> torch.Size:
        """The shape of the cached vectors, which sparse models read the number of keys from."""
        return self.cached.shape


def skip_expansion(
    module: Any, keys: PagedKVRef, values: PagedKVRef
) -> tuple[LatentKeys, PagedKVRef]:
    """Stand in for a module's `expand_kv`, which takes what the cache's `update` returned."""
    linear = module.kv_b_proj
    if linear.bias is not None:
        raise UnsupportedModel("The model's latent attention has a bias.")
    by_head = (-1, module.qk_nope_head_dim + module.v_head_dim)
    lora = None
    if hasattr(linear, "lora_A"):
        scaled_b = linear.lora_B.weight * linear.lora_scale
        lora = (linear.lora_A.weight.detach(), scaled_b.unflatten(0, by_head))
    weight = linear.weight.unflatten(0, by_head)
    return LatentKeys(keys, UpProjection(weight, module.qk_nope_head_dim, lora)), values
