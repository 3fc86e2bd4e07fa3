"""Cross-entropy without the full logits: one trip over the head for each token's sum, and one for the gradients."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from outsize.model.lazy_logits import LazyLogits
from outsize.train.linear_ops import LinearOps
from outsize.train.strategy import MicroBatch

_TILES = (512, 2048), (2048, 8192)  # tokens by words, on a CPU and on a GPU


class HeadRows(NamedTuple):
    """Of a table, with the float32 buffer for their gradient if they are trained."""

    first: int
    weight: torch.Tensor
    gradient: torch.Tensor | None


@dataclass(frozen=True)
class LMHead:
    parts: Callable[[bool], Iterator[HeadRows]]
    """All its rows in order, on the way back or not."""
    products: LinearOps
    on_gpu: bool
    gradient: Callable[[], torch.Tensor | None] = lambda: None
    """What to hand autograd for the weight, once the way back is done."""


def tile_bytes(on_gpu: bool, capped: bool) -> int:
    """A bound on the temporaries of one tile."""
    tokens, words = _TILES[on_gpu]
    return tokens * words * (24 if capped else 10)


def summed_loss(
    head: LMHead,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    chunks: Sequence[MicroBatch],
    logits: Sequence[LazyLogits],
) -> torch.Tensor:
    """`weight` is the head's, or any tensor that requires a gradient if the head keeps that itself."""
    hidden = torch.cat(
        [own.hidden.flatten(0, 1)[chunk.places] for chunk, own in zip(chunks, logits, strict=True)]
    )
    targets = torch.cat([chunk.targets for chunk in chunks])
    loss: torch.Tensor = _Loss.apply(
        hidden, bias, weight, head, LazyLogits(hidden.new_empty(0), logits[0].steps), targets
    )
    return loss


def _tiles(
    head: LMHead, num_tokens: int, backward: bool
) -> Iterator[tuple[slice, slice, HeadRows]]:
    """Tokens, words, and those words' rows."""
    max_num_tokens, max_words = _TILES[head.on_gpu]
    for first, weight, gradient in head.parts(backward):
        for start in range(0, len(weight), max_words):
            own = slice(start, start + max_words)
            rows = HeadRows(first + start, weight[own], None if gradient is None else gradient[own])
            for token in range(0, num_tokens, max_num_tokens):
                yield (
                    slice(token, token + max_num_tokens),
                    slice(rows.first, rows.first + len(rows.weight)),
                    rows,
                )


def _columns(targets: torch.Tensor, words: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """Each target's column in a tile, and whether it really is there: both [tokens, 1]."""
    columns = targets.clamp(words.start, words.stop - 1)
    return (columns - words.start)[:, None], (columns == targets)[:, None]


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        bias: torch.Tensor | None,
        weight: torch.Tensor,
        head: LMHead,
        logits: LazyLogits,
        targets: torch.Tensor,
    ) -> torch.Tensor:
        log_sums = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
        picked = torch.zeros_like(log_sums)
        for tokens, words, rows in _tiles(head, len(hidden), False):
            own_bias = None if bias is None else bias[words]
            tile = logits.finish(
                head.products.linear(hidden[tokens], rows.weight, own_bias, torch.float32)
            )
            columns, is_here = _columns(targets[tokens], words)
            picked[tokens] += tile.gather(1, columns).where(is_here, 0)
            best = tile.amax(1, keepdim=True)
            log_sums[tokens] = log_sums[tokens].logaddexp(
                tile.sub_(best).exp_().sum(1, keepdim=True).log_() + best
            )
        ctx.save_for_backward(hidden, bias, targets, log_sums)
        ctx.head, ctx.logits = head, logits
        return (log_sums - picked).sum()

    @staticmethod
    def backward(ctx: Any, *scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (hidden, bias, targets, log_sums), products = ctx.saved_tensors, ctx.head.products
        of_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        of_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for tokens, words, rows in _tiles(ctx.head, len(hidden), True):
            raw = products.linear(
                hidden[tokens], rows.weight, None if bias is None else bias[words], torch.float32
            )
            with torch.enable_grad():
                tile = ctx.logits.finish(raw.requires_grad_(bool(ctx.logits.steps)))
            slopes = (
                tile - log_sums[tokens] if tile.requires_grad else tile.sub_(log_sums[tokens])
            ).exp_()
            columns, is_here = _columns(targets[tokens], words)
            slopes.scatter_add_(1, columns, -is_here.float()).mul_(scale[0])
            if tile.requires_grad:
                [slopes] = torch.autograd.grad(tile, raw, slopes)
            if of_bias is not None:
                of_bias[words] += slopes.sum(0)
            slopes = slopes.to(hidden.dtype)
            products.accumulate(of_hidden[tokens], slopes, rows.weight)
            if rows.gradient is not None:
                products.accumulate(rows.gradient, slopes.T, hidden[tokens])
        return of_hidden.to(hidden.dtype), of_bias, ctx.head.gradient(), None, None, None
