"""The small operations between the matmuls, in plain PyTorch: the reference for our kernels."""

import torch
import torch.nn.functional as F

from outsize.backend.kernels.library import RotationArgs
from outsize.backend.kernels.native_experts import RouterArgs


class PortablePointwise:
    """Computes in float32 what the methods of the same names in `CompiledKernels` do."""

    def rms_norm(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        epsilon: float,
        shift: float = 0.0,
        gate: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Normalize the last dimension, and multiply by `weight + shift` and by `silu(gate)`."""
        out = F.rms_norm(x.float(), weight.shape, weight.float() + shift, epsilon)
        if gate is not None:
            out *= F.silu(gate.float())
        return out.to(x.dtype)

    def rotate(
        self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, rotation: RotationArgs
    ) -> torch.Tensor:
        """Apply RoPE to [1, heads, tokens, dim], with angles of [1, tokens, angles]."""
        pairs = rotation.pairs
        halves = (slice(0, pairs), slice(pairs, 2 * pairs))
        neighbours = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        reads = neighbours if rotation.reads_neighbours else halves
        writes = neighbours if rotation.writes_neighbours else halves
        first, second = (x[..., side].float() for side in reads)
        angles = slice(rotation.second_angle, rotation.second_angle + pairs)
        out = x.clone()
        out[..., writes[0]] = first * cos[..., :pairs] - second * sin[..., :pairs]
        out[..., writes[1]] = second * cos[..., angles] + first * sin[..., angles]
        return out

    def rotate_both(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        cos: torch.Tensor,
        sin: torch.Tensor,
        rotation: RotationArgs,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Apply `rotate` to queries and to keys."""
        return self.rotate(queries, cos, sin, rotation), self.rotate(keys, cos, sin, rotation)

    def silu_gate(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        """Return `silu(gate) * up`. It may overwrite `gate`."""
        return F.silu(gate).mul_(up)

    def route(
        self, logits: torch.Tensor, args: RouterArgs, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return weights of `dtype` and choices, for logits of [tokens, experts]."""
        logits = logits.float()
        scores = logits.sigmoid() if args.uses_sigmoid else logits.softmax(-1)
        ranks = scores if args.uses_sigmoid else logits
        if bias is not None:
            ranks = scores + bias
        if args.top_groups < args.groups:
            grouped = ranks.unflatten(1, (args.groups, -1))
            group_order = _best_first(grouped.topk(2).values.sum(-1))
            losers = group_order[:, args.top_groups :, None].expand(-1, -1, grouped.shape[2])
            ranks = grouped.scatter(1, losers, -torch.inf).flatten(1)
        choices = _best_first(ranks)[:, : args.top_k].contiguous()
        weights = scores.gather(1, choices)
        if args.normalizes:
            weights /= weights.sum(-1, keepdim=True) + 1e-20
        return (weights * args.scale).to(dtype), choices


def store_kv(
    keys: torch.Tensor,
    values: torch.Tensor,
    cached_keys: torch.Tensor,
    cached_values: torch.Tensor,
    slots: torch.Tensor,
) -> None:
    """Write [heads, tokens, dim] keys and values to their slots of [heads, slots, dim]."""
    cached_keys.index_copy_(1, slots, keys)
    if cached_values.data_ptr() != cached_keys.data_ptr():  # A latent value is part of its key.
        cached_values.index_copy_(1, slots, values)


def best_tokens(logits: torch.Tensor) -> torch.Tensor:
    """Return each row's likeliest token, or -1 if its logit is not finite."""
    best_logits, token_ids = logits.max(-1)
    return token_ids.masked_fill_(~best_logits.isfinite(), -1)


def _best_first(values: torch.Tensor) -> torch.Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)
