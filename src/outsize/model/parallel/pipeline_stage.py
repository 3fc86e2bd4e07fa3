"""Pipeline parallelism, as a change to a plain model.

A rank runs the model's whole forward, but only some of its blocks. The blocks before its own
return what the rank before it sent, and the first one after them ends the forward. The stages run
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


class _StageFinished(BaseException):
    """Ends a forward early. It is no `Exception`, so the model's own handlers let it through."""


class PipelineStage:
    """Makes a model run only `own_blocks`, by replacing the forwards of the others."""

    def __init__(
        self,
        blocks: Sequence[nn.Module],
        own_blocks: range,
        ops: ModelOps,
        communicator: Communicator,
    ) -> None:
        self._ops = ops
        self._communicator = communicator
        self._is_first = own_blocks.start == 0
        self._is_last = own_blocks.stop == len(blocks)
        self._block_outputs: dict[Chunk, Any] = {}
        """For each running chunk: what the stage before sent, and later what this one will send."""
        for block in blocks[: own_blocks.start]:
            block.forward = self._return_received
        if not self._is_last:
            last_own = blocks[own_blocks.stop - 1]
            last_own.forward = partial(self._run_and_keep_output, last_own.forward)
            blocks[own_blocks.stop].forward = self._finish

    def run(self, chunks: Sequence[Chunk], forward: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Receive the chunks' hidden states, run `forward` on them, and send them on.

        Only the last stage returns logits.
        """
        try:
            if not self._is_first:
                self._block_outputs.update(zip(chunks, self._communicator.take_over(), strict=True))
            logits = forward()
            if not self._is_last:
                self._communicator.pass_on([self._block_outputs[chunk] for chunk in chunks])
            return logits
        finally:
            for chunk in chunks:
                self._block_outputs.pop(chunk, None)

    def through_own_blocks(
        self, forward: Callable[[Chunk], torch.Tensor], chunk: Chunk
    ) -> torch.Tensor:
        """Call `forward`, and return its logits, or an empty tensor if it ends with this stage."""
        try:
            return forward(chunk)
        except _StageFinished:
            return torch.empty(0)

    def _return_received(self, *_: object, **__: object) -> Any:
        return self._block_outputs[self._ops.chunk]

    def _run_and_keep_output(
        self, forward: Callable[..., Any], *args: object, **kwargs: object
    ) -> Any:
        output = forward(*args, **kwargs)
        self._block_outputs[self._ops.chunk] = output
        return output

    def _finish(self, *_: object, **__: object) -> NoReturn:
        raise _StageFinished
