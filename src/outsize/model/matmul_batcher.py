"""Lets sequences that each need a forward of their own share every matmul with a weight.

Each forward runs in a greenlet that pauses when it comes to a matmul. The weight that comes
earliest in the model then serves all the forwards that wait for it, with one read.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from greenlet import greenlet

from outsize.checkpoint.slabs import SlabMatrix
from outsize.checkpoint.stored_tensor import Extent
from outsize.memory.weights.weight_ops import WeightOps
from outsize.model.chunk import Chunk
from outsize.utils.greenlets import pausable, pause

_RowFunction = Callable[..., torch.Tensor]


class _Matmul(NamedTuple):
    """What a forward asks for when it pauses at a weight."""

    x: torch.Tensor
    matrix: SlabMatrix
    transposed: bool
    bias: torch.Tensor | None

    def can_batch_with(self, other: "_Matmul") -> bool:
        """Return whether the two differ only in their rows."""
        return (
            self.matrix is other.matrix
            and self.transposed == other.transposed
            and self.x.dtype is other.x.dtype
            and _address(self.bias) == _address(other.bias)
        )


class _Collective(NamedTuple):
    """What a forward asks for when it pauses to communicate with other ranks, or at experts."""

    inputs: Sequence[torch.Tensor]
    function: _RowFunction


@dataclass
class _Forward:
    """One sequence's forward, and where it has got to."""

    greenlet: greenlet
    chunk: Chunk
    latest: _Matmul | _Collective | torch.Tensor | None = None
    """What it is paused for, or its result once it has finished."""
    position: int = -1
    """Of its latest weight, in the order of a forward step."""


class MatmulBatcher:
    """Batches the matmuls and collectives of the forwards in `run`, and passes others through.

    Args:
        weights: What multiplies.
        cycle: The slabs, in the order in which a forward step multiplies by them.
        set_chunk: Called with a forward's chunk whenever that forward is about to go on.
    """

    def __init__(
        self, weights: WeightOps, cycle: Sequence[Extent], set_chunk: Callable[[Chunk], None]
    ) -> None:
        self._weights = weights
        self._set_chunk = set_chunk
        self._positions: dict[Extent, int] = {}
        for position, slab in enumerate(cycle):
            self._positions.setdefault(slab, position)
        self._is_batching = False

    def linear(
        self, x: torch.Tensor, matrix: SlabMatrix, transposed: bool, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Multiply as `WeightOps.linear` does."""
        if not self._is_batching:
            return self._weights.linear(x, matrix, transposed, bias)
        out: torch.Tensor = pause(_Matmul(x, matrix, transposed, bias))
        return out

    def collective(self, function: _RowFunction, *inputs: torch.Tensor) -> torch.Tensor:
        """Return `function(*inputs)`, which is called once on the rows of all the forwards.

        It waits for every forward. On each rank they would come to an exchange in another order,
        and an expert is read only once if all of its tokens are known.
        """
        if not self._is_batching:
            return function(*inputs)
        out: torch.Tensor = pause(_Collective(inputs, function))
        return out

    def run(
        self, chunks: Sequence[Chunk], forward: Callable[[Chunk], torch.Tensor]
    ) -> list[torch.Tensor]:
        """Run `forward` on all the chunks side by side, and return its results."""
        with pausable(partial(forward, chunk) for chunk in chunks) as greenlets:
            forwards = [_Forward(*pair) for pair in zip(greenlets, chunks, strict=True)]
            self._is_batching = True
            try:
                for each in forwards:
                    self._resume(each)
                while paused := [each for each in forwards if not each.greenlet.dead]:
                    self._serve(paused)
            finally:
                self._is_batching = False
        return [each.latest for each in forwards if isinstance(each.latest, torch.Tensor)]

    def _resume(self, forward: _Forward, *answer: torch.Tensor) -> None:
        """Run a forward to its next pause, giving it the answer to its last, if it has paused."""
        self._set_chunk(forward.chunk)
        forward.latest = forward.greenlet.switch(*answer)
        if isinstance(forward.latest, _Matmul):
            first_slab = forward.latest.matrix.slabs[0]
            forward.position = self._positions.get(first_slab, forward.position)

    def _serve(self, paused: Sequence[_Forward]) -> None:
        """Do the earliest matmul that any forward waits for, or else the collective that all do."""
        matmuls = [(each, each.latest) for each in paused if isinstance(each.latest, _Matmul)]
        if matmuls:
            self._serve_matmul(matmuls)
            return
        collectives = [each.latest for each in paused if isinstance(each.latest, _Collective)]
        inputs = [collective.inputs for collective in collectives]
        self._apply_and_resume(collectives[0].function, paused, inputs)

    def _serve_matmul(self, matmuls: Sequence[tuple[_Forward, _Matmul]]) -> None:
        _, first = min(matmuls, key=lambda pair: pair[0].position)
        forwards = []
        inputs = []
        for forward, matmul in matmuls:
            if matmul.can_batch_with(first):
                forwards.append(forward)
                inputs.append([matmul.x])

        def multiply(rows: torch.Tensor) -> torch.Tensor:
            return self._weights.linear(rows, first.matrix, first.transposed, first.bias)

        self._apply_and_resume(multiply, forwards, inputs)

    def _apply_and_resume(
        self,
        function: _RowFunction,
        forwards: Sequence[_Forward],
        inputs: Sequence[Sequence[torch.Tensor]],
    ) -> None:
        """Call `function` once on the rows of all `inputs`, and give each forward its own back."""
        rows = [[x.reshape(-1, x.shape[-1]) for x in own_inputs] for own_inputs in inputs]
        self._is_batching = False  # Its own matmuls belong to no forward.
        out = function(*(torch.cat(parts) for parts in zip(*rows, strict=True)))
        self._is_batching = True
        parts = out.split([len(own_rows[0]) for own_rows in rows])
        for forward, (x, *_), part in zip(forwards, inputs, parts, strict=True):
            self._resume(forward, part.view(*x.shape[:-1], out.shape[1]))


def _address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
