"""Pipeline parallelism, as a change to a plain model: a rank runs the whole forward, but only some of its blocks.

The blocks before its own give what the rank before it sent, and the first after them ends the forward. The stages run
from rank 1 to the last rank and then rank 0, so that the logits arise where tokens are chosen.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from outsize.distributed.communicator import Communicator
from outsize.model.chunk import Chunk
from outsize.model.ops import ModelOps


class _Finished(BaseException):
    """Passes through the model's own handlers."""


class PipelineStage:
    def __init__(
        self, blocks: Sequence[nn.Module], own: range, ops: ModelOps, links: Communicator
    ) -> None:
        self._ops, self._links = ops, links
        self._is_first, self.is_last = own.start == 0, own.stop == len(blocks)
        self._states: dict[Chunk, Any] = {}
        for block in blocks[: own.start]:
            block.forward = self._recall
        if not self.is_last:
            last = blocks[own.stop - 1]
            last.forward = partial(self._remember, last.forward)
            blocks[own.stop].forward = self._finish

    def run(self, chunks: Sequence[Chunk], forward: Callable[[], torch.Tensor]) -> torch.Tensor:
        """`forward` takes these chunks through the model. Only the last stage has logits."""
        try:
            if not self._is_first:
                self._states.update(zip(chunks, self._links.take_over(), strict=True))
            logits = forward()
            if not self.is_last:
                self._links.pass_on([self._states[chunk] for chunk in chunks])
            return logits
        finally:
            for chunk in chunks:
                self._states.pop(chunk, None)

    def through_own_blocks(
        self, forward: Callable[[Chunk], torch.Tensor], chunk: Chunk
    ) -> torch.Tensor:
        try:
            return forward(chunk)
        except _Finished:
            return torch.empty(0)

    def _recall(self, *_: object, **__: object) -> Any:
        return self._states[self._ops.chunk]

    def _remember(self, forward: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        output = forward(*args, **kwargs)
        self._states[self._ops.chunk] = output
        return output

    def _finish(self, *_: object, **__: object) -> NoReturn:
        raise _Finished
