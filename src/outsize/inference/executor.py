"""One pass over the weights, for any number of chunks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet

from outsize.checkpoint.stored_tensor import Extent
from outsize.memory.weights.weight_ops import WeightOps
from outsize.model.attention.paged import PagedAttention
from outsize.model.chunk import Chunk
from outsize.model.inference_model import InferenceModel


class LayerMajorExecutor:
    """Layer-major order without rewriting any forward.

    Each chunk runs the model's own forward in a greenlet, which pauses before and after every block. A block's weights
    are held while the chunks go through it in turn, so they are read once, and a later chunk finds the earlier
    ones' keys and state.
    """

    def __init__(
        self,
        inference_model: InferenceModel,
        weights: WeightOps,
        block_slabs: Mapping[str, Sequence[Extent]],
        paged: PagedAttention | None,
    ) -> None:
        self._inference_model, self._weights, self._block_slabs, self._paged = (
            inference_model,
            weights,
            block_slabs,
            paged,
        )
        self.passes = 0

    @torch.inference_mode()
    def run(
        self,
        chunks: Sequence[Chunk],
        on_logits: Callable[[Chunk, torch.Tensor], None],
        on_block: Callable[[], None] | None = None,
    ) -> None:
        """Each chunk's logits are handed over, and gone, before the next's exist.

        If it raises, the chunks' histories are no longer usable.
        """
        self.passes += 1
        self._weights.begin_pass(sum(chunk.num_tokens for chunk in chunks))
        if self._paged:
            self._paged.begin_pass(chunks)
        alone = len(chunks) == 1

        def forward(chunk: Chunk) -> None:
            on_logits(chunk, self._inference_model.forward(chunk, alone=alone))

        if alone and on_block is None:
            return forward(chunks[0])
        forwards = [greenlet(partial(forward, chunk)) for chunk in chunks]
        with self._pausing(forwards):
            stops = self._advance(chunks, forwards)
            while not forwards[0].dead:
                assert all(stop == stops[0] for stop in stops), (
                    "the chunks of a pass take one way through the blocks"
                )
                with (
                    nullcontext()
                    if alone
                    else self._weights.weight_store.holding(self._block_slabs[stops[0]])
                ):
                    self._advance(chunks, forwards)
                if on_block:
                    on_block()
                stops = self._advance(chunks, forwards)

    def _advance(self, chunks: Sequence[Chunk], forwards: Sequence[greenlet]) -> list[Any]:
        """Runs each chunk to its next pause. Returns the name of the block ahead of each."""
        stops = []
        for chunk, forward in zip(chunks, forwards, strict=True):
            self._inference_model.ops.chunk = chunk
            stops.append(forward.switch())
        return stops

    @contextmanager
    def _pausing(self, forwards: Sequence[greenlet]) -> Iterator[None]:
        scheduler = getcurrent()

        def pause(name: str, *_: object) -> None:
            scheduler.switch(name)

        with ExitStack() as stack:
            for name, block in self._inference_model.blocks.items():
                stack.callback(block.register_forward_pre_hook(partial(pause, name)).remove)
                stack.callback(block.register_forward_hook(partial(pause, name)).remove)
            for forward in forwards:
                stack.callback(forward.throw)  # unwinds those that an error left paused
            yield
