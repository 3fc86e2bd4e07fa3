"""Makes a block or an embedding one node of the autograd graph, for all micro-batches of a pass."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_map_only

from outsize.train.loss import TableParts, TableRows
from outsize.train.offload.paused_call import PausedCall, tensors_in
from outsize.train.offload.unit_prefetcher import UnitBuffer
from outsize.utils.integers import round_up

Gradients = Sequence[torch.Tensor | None]
"""A gradient for each of some tensors, or None where the loss does not depend on one."""

_INPUT_ALIGNMENT_BYTES = 64


class _Stage(Protocol):
    """The work of one node of the graph."""

    def forward(self) -> list[torch.Tensor]:
        """Return the output tensors of all micro-batches."""

    def backward(self, output_gradients: Gradients) -> Gradients:
        """Add to the gradients of the stage's weights, and return those of its inputs."""


class _StageNode(torch.autograd.Function):
    """Hands both passes over to a stage. The tensor arguments only connect it to the graph."""

    @staticmethod
    def forward(
        ctx: Any, stage: _Stage, anchor: torch.Tensor, *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.stage = stage
        ctx.set_materialize_grads(False)
        return tuple(stage.forward())

    @staticmethod
    def backward(
        ctx: Any, *output_gradients: torch.Tensor | None
    ) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.stage.backward(output_gradients)


class _SavedInput:
    """A block's input, copied to the end of the inputs in a unit buffer.

    The prefetcher moves those to their tier, and back into a buffer for the backward pass.
    """

    def __init__(self, tensor: torch.Tensor, buffer: UnitBuffer) -> None:
        self._span = slice(buffer.input_bytes, buffer.input_bytes + tensor.nbytes)
        self._shape = tensor.shape
        self._dtype = tensor.dtype
        buffer.input_bytes += round_up(tensor.nbytes, _INPUT_ALIGNMENT_BYTES)
        self.view_in(buffer).copy_(tensor)

    def view_in(self, buffer: UnitBuffer) -> torch.Tensor:
        """Return the input as a view of `buffer`."""
        return buffer.inputs[self._span].view(self._dtype).view(self._shape)


def _save_if_differentiable(buffer: UnitBuffer, tensor: torch.Tensor) -> torch.Tensor | _SavedInput:
    """Save an activation in `buffer`. Masks and positions, which blocks share, stay as they are."""
    return _SavedInput(tensor, buffer) if tensor.requires_grad else tensor


class KeptOutputs:
    """The outputs of matmuls in one call of a block, which its recomputation then does not repeat.

    They follow the inputs in the unit buffer, as long as that holds no more than `max_bytes`.
    """

    def __init__(self, buffer: UnitBuffer, max_bytes: int) -> None:
        self.buffer = buffer
        """Where the block is loaded, which may differ between the two passes."""
        self._max_bytes = max_bytes
        self._saved: dict[Hashable, deque[_SavedInput | None]] = defaultdict(deque)

    def keep(self, key: Hashable, output: torch.Tensor) -> None:
        """Save an output, if there is room."""
        if self._max_bytes:
            fits = self.buffer.input_bytes + output.nbytes <= self._max_bytes
            self._saved[key].append(_SavedInput(output, self.buffer) if fits else None)

    def take(self, key: Hashable) -> torch.Tensor | None:
        """Return the next output under `key`, or None. It is a copy, which a model may change."""
        saved = self._saved[key].popleft() if self._saved.get(key) else None
        return saved.view_in(self.buffer).clone() if saved else None


class BlockStage:
    """Every micro-batch's call of one block, which saves its inputs and is recomputed later.

    `load_block` takes whether the load is for the backward pass. `run_block` is
    `LayerwisePass.run_block`, and `first_rows` has the first row of each call's micro-batch.
    `max_saved_bytes` is the room for inputs and kept outputs together, or 0 to keep no outputs.
    """

    def __init__(
        self,
        calls: Sequence[PausedCall],
        first_rows: Sequence[int],
        load_block: Callable[[bool], AbstractContextManager[UnitBuffer]],
        run_block: Callable[[PausedCall, int, KeptOutputs, Gradients | None], Any],
        max_saved_bytes: int,
    ) -> None:
        self._calls = list(calls)
        self._first_rows = first_rows
        self._load_block = load_block
        self._run_block = run_block
        self._max_saved_bytes = max_saved_bytes
        self._kept: list[KeptOutputs] = []
        self._results: list[Any] = []
        self._output_counts: list[int] = []

    def apply(self, anchor: torch.Tensor) -> list[Any]:
        """Add the stage to the graph, and return what each micro-batch's call returns."""
        inputs = [tensor for tensor in tensors_in(self._calls) if tensor.requires_grad]
        outputs = iter(_StageNode.apply(self, anchor, *inputs))
        results = self._results
        self._results = []  # The graph keeps this stage, which must not keep the outputs alive.
        # Replace each tensor in the results with its counterpart in the graph.
        return [tree_map_only(torch.Tensor, lambda _: next(outputs), result) for result in results]

    def forward(self) -> list[torch.Tensor]:
        """Save each call's inputs and run it. Return the tensors of all the results."""
        with self._load_block(False) as buffer:
            save = partial(_save_if_differentiable, buffer)
            calls = self._calls
            self._calls = [tree_map_only(torch.Tensor, save, call) for call in calls]
            self._kept = [KeptOutputs(buffer, self._max_saved_bytes) for _ in calls]
            for call, first_row, kept in zip(calls, self._first_rows, self._kept, strict=True):
                self._results.append(self._run_block(call, first_row, kept, None))
        outputs = []
        for result in self._results:
            tensors = tensors_in(result)
            self._output_counts.append(len(tensors))
            outputs += tensors
        return outputs

    def backward(self, output_gradients: Gradients) -> Gradients:
        """Recompute each call from its saved inputs, and return the gradients of those."""
        remaining_gradients = iter(output_gradients)
        inputs: list[torch.Tensor] = []
        with self._load_block(True) as buffer:

            def restore(saved: _SavedInput) -> torch.Tensor:
                tensor = saved.view_in(buffer).detach().requires_grad_()
                inputs.append(tensor)
                return tensor

            for index, saved_call in enumerate(self._calls):
                call = tree_map_only(_SavedInput, restore, saved_call)
                own_gradients = list(islice(remaining_gradients, self._output_counts[index]))
                self._kept[index].buffer = buffer
                self._run_block(call, self._first_rows[index], self._kept[index], own_gradients)
        self._calls.clear()
        self._kept.clear()
        return [tensor.grad for tensor in inputs]


class LookupStage:
    """Every micro-batch's lookup in one embedding, which is loaded a part at a time.

    Finding out which ids fall in a part would mean waiting for a GPU. So every part looks up every
    id, and ignores those that are not its own.
    """

    def __init__(
        self,
        ids: Sequence[torch.Tensor],
        parts: TableParts,
        padding_id: int | None,
        is_trained: bool,
    ) -> None:
        self._ids = ids
        self._parts = parts
        self._padding_id = padding_id
        self._is_trained = is_trained

    def apply(self, anchor: torch.Tensor) -> list[torch.Tensor]:
        """Add the stage to the graph, and return each micro-batch's embeddings."""
        return list(_StageNode.apply(self, anchor))

    def forward(self) -> list[torch.Tensor]:
        """Look up every id. The first part makes the outputs, and later parts correct them."""
        outputs: list[torch.Tensor] = []
        for part in self._parts(False):
            for index, ids in enumerate(self._ids):
                rows, is_in_part = _locate_ids(ids, part)
                if part.first_row == 0:
                    outputs.append(part.weight[rows])
                else:
                    outputs[index] = part.weight[rows].where(is_in_part, outputs[index])
        return outputs

    def backward(self, output_gradients: Gradients) -> Gradients:
        """Add each token's gradient to the row that it looked up. The ids have no gradients."""
        if not self._is_trained:
            return []
        for part in self._parts(True):
            for ids, output_gradient in zip(self._ids, output_gradients, strict=True):
                if output_gradient is None or part.gradient is None:
                    continue
                rows, is_in_part = _locate_ids(ids, part)
                if self._padding_id is not None:  # As in `nn.Embedding`, that row learns nothing.
                    is_in_part &= (ids != self._padding_id)[..., None]
                width = output_gradient.shape[-1]
                own_gradient = output_gradient.where(is_in_part, 0).float().reshape(-1, width)
                part.gradient.index_add_(0, rows.flatten(), own_gradient)
        return []


def _locate_ids(ids: torch.Tensor, part: TableRows) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a valid row of `part` for each id, and as [..., 1] whether that is the id's own."""
    num_rows = len(part.weight)
    offsets = ids.long() - part.first_row
    rows = offsets % num_rows
    is_in_part = (offsets >= 0) & (offsets < num_rows)
    return rows, is_in_part[..., None]
