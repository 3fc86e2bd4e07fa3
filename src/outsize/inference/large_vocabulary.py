"""Samples from a large vocabulary without sorting it, and without copying its logits.

Both functions look at the logits in blocks, of which only a few are then looked into.
"""

import numpy as np
import torch

MIN_VOCABULARY = 4096
"""A smaller one is sorted as quickly."""

_BLOCK = 128
_JUST_UNDER_ONE = 1 - 1e-6


def top_k(logits: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `count` largest logits in order, and their tokens, as `Tensor.topk` does."""
    blocks, _ = _in_blocks(logits)
    if len(logits) < MIN_VOCABULARY or count > len(blocks):
        return logits.topk(count)
    # So many blocks each have a logit that is at least this large.
    floor = float(blocks.amax(1).topk(count, sorted=False).values.min())
    token_ids = torch.from_numpy(np.flatnonzero(logits.numpy() >= floor))
    best, places = logits[token_ids].topk(count)
    return best, token_ids[places]


def draw(weights: torch.Tensor, top_p: float, min_p: float, generator: torch.Generator) -> int:
    """Draw a token in proportion to `weights`, whose largest is 1. They are overwritten.

    A drawn token is inside `top_p` if the likelier ones add up to less than that. If it is not,
    neither is any unlikelier one, so the next draw is among the likelier ones alone.
    """
    cumulative = _cumulative_block_sums(weights)
    nucleus_weight = top_p * float(cumulative[-1])
    if min_p:
        torch.threshold_(weights, min_p * _JUST_UNDER_ONE, 0)
        cumulative = _cumulative_block_sums(weights)
    while True:
        block = _draw_index(cumulative, generator)
        in_block = weights[block * _BLOCK : (block + 1) * _BLOCK]
        token = block * _BLOCK + _draw_index(in_block.cumsum(0, dtype=torch.float64), generator)
        if top_p >= 1:
            return token
        torch.threshold_(weights, float(weights[token]), 0)
        cumulative = _cumulative_block_sums(weights)
        likelier_weight = float(cumulative[-1])
        if likelier_weight < nucleus_weight or not likelier_weight:
            return token


def _in_blocks(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return views of the whole blocks, as [blocks, _BLOCK], and of the values after them."""
    num_in_blocks = len(values) - len(values) % _BLOCK
    return values[:num_in_blocks].view(-1, _BLOCK), values[num_in_blocks:]


def _cumulative_block_sums(weights: torch.Tensor) -> torch.Tensor:
    blocks, rest = _in_blocks(weights)
    return torch.cat([blocks.sum(1), rest.sum(0, keepdim=True)]).cumsum(0, dtype=torch.float64)


def _draw_index(cumulative: torch.Tensor, generator: torch.Generator) -> int:
    """Draw an index, given the running sums of the weights. One of no weight is never drawn."""
    sums = cumulative.numpy()
    share = 1 - float(torch.rand((), generator=generator, dtype=torch.float64))  # in (0, 1]
    return int(sums.searchsorted(share * sums[-1]))
