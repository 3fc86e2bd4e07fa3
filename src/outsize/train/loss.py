"""Cross-entropy that never holds all the logits.

The logits are computed one tile at a time, a tile being some tokens by some rows of the head. The
forward pass goes over the head once for each token's log-sum-exp, and the backward pass goes over
it again for the gradients. A frozen head needs only the first trip.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from outsize.model.lazy_logits import LazyLogits
from outsize.train.linear_ops import LinearOps
from outsize.train.strategy import MicroBatch


class TileShape(NamedTuple):
    """The most tokens, and the most rows of the head, that a tile has."""

    num_tokens: int
    num_rows: int


_CPU_TILE_SHAPE = TileShape(num_tokens=512, num_rows=2048)
_GPU_TILE_SHAPE = TileShape(num_tokens=2048, num_rows=8192)
_BYTES_PER_LOGIT = 10
_BYTES_PER_TRANSFORMED_LOGIT = 24  # Autograd keeps the intermediate values of scaling or capping.


class TableRows(NamedTuple):
    """Consecutive rows of a table, which is the weight of an embedding or of the head."""

    first_row: int
    weight: torch.Tensor  # [rows, hidden]
    gradient: torch.Tensor | None  # [rows, hidden] in float32, or None if the table is frozen


TableParts = Callable[[bool], Iterator[TableRows]]
"""Yields all of a table's rows in order, given whether they are for the backward pass.

Each part is valid only until the next is asked for.
"""


class Tile(NamedTuple):
    """The tokens and the rows of the head whose logits are computed together."""

    tokens: slice
    rows: TableRows

    @property
    def vocabulary(self) -> slice:
        """Return the token ids that the tile has logits for."""
        return slice(self.rows.first_row, self.rows.first_row + len(self.rows.weight))


Tiling = Callable[[Iterable[TableRows], int, TileShape], Iterator[Tile]]
"""`split_into_tiles`, or a function to use in its place."""


def split_into_tiles(
    parts: Iterable[TableRows], num_tokens: int, tile_shape: TileShape
) -> Iterator[Tile]:
    """Yield tiles that cover all the logits, finishing with each part of the head in turn."""
    for part in parts:
        for start in range(0, len(part.weight), tile_shape.num_rows):
            own = slice(start, start + tile_shape.num_rows)
            gradient = None if part.gradient is None else part.gradient[own]
            rows = TableRows(part.first_row + start, part.weight[own], gradient)
            for first_token in range(0, num_tokens, tile_shape.num_tokens):
                yield Tile(slice(first_token, first_token + tile_shape.num_tokens), rows)


def _tile_shape(on_gpu: bool) -> TileShape:
    return _GPU_TILE_SHAPE if on_gpu else _CPU_TILE_SHAPE


def tile_bytes(on_gpu: bool, transforms_logits: bool) -> int:
    """Return a bound on one tile's temporaries, given whether the model scales or caps logits."""
    shape = _tile_shape(on_gpu)
    bytes_per_logit = _BYTES_PER_TRANSFORMED_LOGIT if transforms_logits else _BYTES_PER_LOGIT
    return shape.num_tokens * shape.num_rows * bytes_per_logit


@dataclass(frozen=True)
class LMHead:
    """The weight of the model's head, as the loss reads it: a part at a time."""

    parts: TableParts
    linear_ops: LinearOps
    on_gpu: bool
    is_frozen: bool
    take_gradient: Callable[[], torch.Tensor | None] = lambda: None
    """Returns what to hand autograd as the weight's gradient, once the backward pass is done."""
    tiling: Tiling = split_into_tiles

    def tiles(self, num_tokens: int, backward: bool) -> Iterator[Tile]:
        """Return the tiles of one trip over the head."""
        return self.tiling(self.parts(backward), num_tokens, _tile_shape(self.on_gpu))

    def project(self, tile: Tile, hidden: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Return a tile of the head's output in float32, before any scaling or capping."""
        tile_bias = None if bias is None else bias[tile.vocabulary]
        return self.linear_ops.linear(
            hidden[tile.tokens], tile.rows.weight, tile_bias, dtype=torch.float32
        )


def row_losses(
    head: LMHead,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    micro_batches: Sequence[MicroBatch],
    logits: Sequence[LazyLogits],
) -> torch.Tensor:
    """Return each row's summed cross-entropy, given each micro-batch's lazy logits.

    `weight` receives `head.take_gradient()` from autograd. If the head keeps its gradient itself,
    pass any tensor that requires a gradient.
    """
    hidden = _select_hidden_states(micro_batches, logits)
    targets = torch.cat([micro_batch.targets for micro_batch in micro_batches])
    # Only the scaling and capping are kept, so that the full hidden states can be freed.
    transform = LazyLogits(hidden.new_empty(0), logits[0].steps)
    trains_bias = bias is not None and bias.requires_grad
    if head.is_frozen and hidden.requires_grad and not trains_bias and not transform.steps:
        losses = _FrozenHeadCrossEntropy.apply(hidden, bias, head, targets)  # [targets]
    else:
        losses = _CrossEntropy.apply(hidden, bias, weight, head, transform, targets)
    own_losses = losses.split([len(micro_batch.targets) for micro_batch in micro_batches])
    return torch.cat(list(map(_sum_by_row, micro_batches, own_losses)))


def _sum_by_row(micro_batch: MicroBatch, target_losses: torch.Tensor) -> torch.Tensor:
    shape = micro_batch.input_ids.shape
    zeros = target_losses.new_zeros(shape.numel())
    sums = zeros.index_copy(0, micro_batch.target_positions, target_losses).view(shape).sum(1)
    return sums[:0] if micro_batch.is_dummy else sums


def _select_hidden_states(
    micro_batches: Sequence[MicroBatch], logits: Sequence[LazyLogits]
) -> torch.Tensor:
    """Return the head's input at the tokens that have a target, as [targets, hidden]."""
    selected = [
        own_logits.hidden.flatten(0, 1)[micro_batch.target_positions]
        for micro_batch, own_logits in zip(micro_batches, logits, strict=True)
    ]
    return torch.cat(selected)


def _locate_targets(targets: torch.Tensor, tile: Tile) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each target's column in the tile, and whether it is there at all: both [tokens, 1].

    A target that is outside the tile gets the nearest column.
    """
    tile_targets = targets[tile.tokens]
    vocabulary = tile.vocabulary
    nearest = tile_targets.clamp(vocabulary.start, vocabulary.stop - 1)
    columns = nearest - vocabulary.start
    is_in_tile = nearest == tile_targets
    return columns[:, None], is_in_tile[:, None]


def _log_sum_exp_in_place(logits: torch.Tensor) -> torch.Tensor:
    """Return each row's log-sum-exp as [tokens, 1]. This overwrites `logits`."""
    largest = logits.amax(1, keepdim=True)
    sums = logits.sub_(largest).exp_().sum(1, keepdim=True)
    return sums.log_() + largest


def _output_gradient(
    output: torch.Tensor,
    transform: LazyLogits,
    tile: Tile,
    *,
    targets: torch.Tensor,
    log_sums: torch.Tensor,
    loss_gradients: torch.Tensor,
) -> torch.Tensor:
    """Return the gradient for one tile of the head's `output`, which this may overwrite.

    For the logits it is the softmax, less one at the target. Autograd takes that back through any
    scaling or capping.
    """
    is_transformed = bool(transform.steps)
    with torch.enable_grad():
        logits = transform.finish(output.requires_grad_(is_transformed))
    if is_transformed:  # Autograd may need the logits, so they cannot be overwritten.
        gradient = (logits - log_sums[tile.tokens]).exp_()
    else:
        gradient = logits.sub_(log_sums[tile.tokens]).exp_()
    columns, is_in_tile = _locate_targets(targets, tile)
    gradient.scatter_add_(1, columns, -is_in_tile.float())
    gradient.mul_(loss_gradients[tile.tokens, None])
    if is_transformed:
        [gradient] = torch.autograd.grad(logits, output, gradient)
    return gradient


class _CrossEntropy(torch.autograd.Function):
    """The head and the loss as one node of the graph, which keeps no logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        bias: torch.Tensor | None,
        weight: torch.Tensor,
        head: LMHead,
        transform: LazyLogits,
        targets: torch.Tensor,
    ) -> torch.Tensor:
        log_sums = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
        target_logits = torch.zeros_like(log_sums)
        for tile in head.tiles(len(hidden), backward=False):
            logits = transform.finish(head.project(tile, hidden, bias))  # [tokens, rows]
            columns, is_in_tile = _locate_targets(targets, tile)
            target_logits[tile.tokens] += logits.gather(1, columns).where(is_in_tile, 0)
            log_sums[tile.tokens] = log_sums[tile.tokens].logaddexp(_log_sum_exp_in_place(logits))
        ctx.save_for_backward(hidden, bias, targets, log_sums)
        ctx.head = head
        ctx.transform = transform
        return (log_sums - target_logits).flatten()

    @staticmethod
    def backward(ctx: Any, *loss_gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, bias, targets, log_sums = ctx.saved_tensors
        head: LMHead = ctx.head
        hidden_gradient = torch.zeros_like(hidden, dtype=torch.float32)
        bias_gradient = None
        if ctx.needs_input_grad[1]:
            bias_gradient = torch.zeros_like(bias, dtype=torch.float32)
        for tile in head.tiles(len(hidden), backward=True):
            gradient = _output_gradient(
                head.project(tile, hidden, bias),
                ctx.transform,
                tile,
                targets=targets,
                log_sums=log_sums,
                loss_gradients=loss_gradients[0],
            )
            if bias_gradient is not None:
                bias_gradient[tile.vocabulary] += gradient.sum(0)
            gradient = gradient.to(hidden.dtype)
            head.linear_ops.accumulate(hidden_gradient[tile.tokens], gradient, tile.rows.weight)
            if tile.rows.gradient is not None:
                head.linear_ops.accumulate(tile.rows.gradient, gradient.T, hidden[tile.tokens])
        weight_gradient = head.take_gradient()
        return hidden_gradient.to(hidden.dtype), bias_gradient, weight_gradient, None, None, None


class _FrozenHeadCrossEntropy(torch.autograd.Function):
    """Finds each token's loss and its gradient in one trip over the head, which spares a matmul.

    The gradient is the mean of the head's rows under the softmax, less the target's row. As in
    flash attention, that mean is rescaled whenever a tile adds to the softmax's denominator.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        bias: torch.Tensor | None,
        head: LMHead,
        targets: torch.Tensor,
    ) -> torch.Tensor:
        log_sums = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
        target_logits = torch.zeros_like(log_sums)
        # The target's row is kept apart, since its probability less one needs all of float32.
        target_rows = torch.zeros_like(hidden)
        gradient = torch.zeros_like(hidden, dtype=torch.float32)
        for tile in head.tiles(len(hidden), backward=False):
            tokens = tile.tokens
            logits = head.project(tile, hidden, bias)  # [tokens, rows]
            columns, is_in_tile = _locate_targets(targets, tile)
            target_logits[tokens] += logits.gather(1, columns).where(is_in_tile, 0)
            target_rows[tokens].addcmul_(tile.rows.weight[columns[:, 0]], is_in_tile.to(hidden))

            largest = logits.amax(1, keepdim=True)
            tile_log_sums = _log_sum_exp_in_place(logits)  # This leaves exp(logits - largest).
            new_log_sums = log_sums[tokens].logaddexp(tile_log_sums)
            gradient[tokens] *= (log_sums[tokens] - new_log_sums).exp_()
            log_sums[tokens] = new_log_sums
            probabilities = logits.mul_((largest - new_log_sums).exp_())
            probabilities.scatter_(1, columns, probabilities.gather(1, columns) * ~is_in_tile)
            head.linear_ops.accumulate(gradient[tokens], probabilities.to(hidden), tile.rows.weight)
        losses = log_sums - target_logits
        step = _tile_shape(head.on_gpu).num_tokens  # All at once would take a float32 copy.
        for start in range(0, len(hidden), step):
            tokens = slice(start, start + step)
            gradient[tokens].addcmul_(target_rows[tokens], torch.expm1(-losses[tokens]))
        ctx.save_for_backward(gradient)
        ctx.dtype = hidden.dtype
        return losses.flatten()

    @staticmethod
    def backward(ctx: Any, *loss_gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        [gradient] = ctx.saved_tensors
        return gradient.mul_(loss_gradients[0][:, None]).to(ctx.dtype), None, None, None
