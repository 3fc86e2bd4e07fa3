"""Runs one forward step over the weights, for any number of chunks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet

from outsize.backend.device.base import Accelerator
from outsize.checkpoint.stored_tensor import Extent
from outsize.memory.experts.store import ExpertStore
from outsize.memory.weights.weight_ops import WeightOps
from outsize.model.attention.paged import PagedAttention
from outsize.model.chunk import Chunk
from outsize.model.inference_model import InferenceModel
from outsize.utils.greenlets import pausable


class LayerMajorExecutor:
    """Takes all of a step's chunks through one block before the next, with no forward rewritten.

    Each chunk runs the model's own forward in a greenlet, which pauses before and after every
    block. A block's weights are held while the chunks go through it in turn, so they are read
    once, and a later chunk finds the keys and the state that the earlier ones left.
    """

    def __init__(
        self,
        model: InferenceModel,
        weights: WeightOps,
        experts: ExpertStore,
        block_slabs: Mapping[str, Sequence[Extent]],
        paged_attention: PagedAttention | None,
        gpu: Accelerator | None = None,
    ) -> None:
        self._gpu = gpu
        self._model = model
        self._weights = weights
        self._experts = experts
        self._block_slabs = block_slabs
        self._paged_attention = paged_attention
        self.num_steps = 0

    @torch.inference_mode()
    def run(
        self,
        chunks: Sequence[Chunk],
        on_logits: Callable[[Chunk, torch.Tensor], None],
        on_block: Callable[[], None] | None = None,
    ) -> None:
        """Run the chunks, and give each one's logits to `on_logits` before the next one's exist.

        `on_block` is called after each block. If this raises, the chunks' caches are unusable.
        """
        self.num_steps += 1
        with self._gpu.computing() if self._gpu else nullcontext():
            self._run(chunks, on_logits, on_block)

    @torch.inference_mode()
    def run_mtp_head(
        self, chunk: Chunk, previous_hidden: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Do as `MtpRunner.draft` does, between two forward steps."""
        assert self._model.mtp and self._paged_attention
        with self._gpu.computing() if self._gpu else nullcontext():
            self._paged_attention.begin_pass([chunk])
            return self._model.mtp.draft(chunk, previous_hidden)

    def _run(
        self,
        chunks: Sequence[Chunk],
        on_logits: Callable[[Chunk, torch.Tensor], None],
        on_block: Callable[[], None] | None,
    ) -> None:
        self._weights.begin_pass(sum(chunk.num_tokens for chunk in chunks))
        self._experts.begin_step(len(chunks))
        if self._paged_attention:
            self._paged_attention.begin_pass(chunks)
        is_alone = len(chunks) == 1

        if is_alone and on_block is None:
            on_logits(chunks[0], self._model.forward(chunks[0], may_replay=True))
            return

        def forward(chunk: Chunk) -> None:
            on_logits(chunk, self._model.forward(chunk, alone=is_alone))

        calls = [partial(forward, chunk) for chunk in chunks]
        with self._pausing_at_blocks(), pausable(calls) as forwards:
            next_blocks = self._resume(chunks, forwards)
            while not forwards[0].dead:
                assert len(set(next_blocks)) == 1, "all chunks take one way through the blocks"
                with nullcontext() if is_alone else self._holding_weights(next_blocks[0]):
                    self._resume(chunks, forwards)
                if on_block:
                    on_block()
                next_blocks = self._resume(chunks, forwards)

    def _holding_weights(self, block_name: str) -> AbstractContextManager[None]:
        return self._weights.weight_store.holding(self._block_slabs[block_name])

    def _resume(self, chunks: Sequence[Chunk], forwards: Sequence[greenlet]) -> list[Any]:
        """Run each chunk to its next pause, and return the names of the blocks that they are at."""
        block_names = []
        for chunk, forward in zip(chunks, forwards, strict=True):
            self._model.ops.chunk = chunk
            block_names.append(forward.switch())
        return block_names

    @contextmanager
    def _pausing_at_blocks(self) -> Iterator[None]:
        # A hook may run in a nested greenlet of the matmul batcher, so it names where to go.
        executor = getcurrent()

        def pause(block_name: str, *_: object) -> None:
            executor.switch(block_name)

        with ExitStack() as stack:
            for name, block in self._model.blocks.items():
                stack.enter_context(block.register_forward_pre_hook(partial(pause, name)))
                stack.enter_context(block.register_forward_hook(partial(pause, name)))
            yield
