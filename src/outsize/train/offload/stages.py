"""A block or an embedding as one step of the graph, for all the chunks of a pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from outsize.train.loss import HeadRows
from outsize.train.offload.unit_prefetcher import UnitBuffer

Slopes = Sequence[torch.Tensor | None]
_ALIGNMENT = 64


class PausedCall(NamedTuple):
    """Where a chunk's forward paused."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Saved:
    """An input that waits in a bay, or in its home."""

    def __init__(self, tensor: torch.Tensor, bay: UnitBuffer) -> None:
        self._start, self._num_bytes, self._shape, self._dtype = (
            bay.input_bytes,
            tensor.nbytes,
            tensor.shape,
            tensor.dtype,
        )
        bay.input_bytes += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        self.view(bay).copy_(tensor)

    def view(self, bay: UnitBuffer) -> torch.Tensor:
        return bay.inputs[self._start :][: self._num_bytes].view(self._dtype).view(self._shape)


class _Stage(ABC):
    @abstractmethod
    def forward(self) -> list[torch.Tensor]: ...

    @abstractmethod
    def backward(self, slopes: Slopes) -> Slopes: ...


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stage: _Stage, anchor: torch.Tensor, *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.stage = stage
        ctx.set_materialize_grads(False)
        return tuple(stage.forward())

    @staticmethod
    def backward(ctx: Any, *slopes: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.stage.backward(slopes)


class BlockStage(_Stage):
    def __init__(
        self,
        calls: Sequence[PausedCall],
        visiting: Callable[[bool], AbstractContextManager[UnitBuffer]],
        run: Callable[..., Any],
    ) -> None:
        self._calls, self._visiting, self._run = list(calls), visiting, run
        self._outputs: list[Any] = []
        self._counts: list[int] = []

    def results(self, anchor: torch.Tensor) -> list[Any]:
        """What each chunk's call returns."""
        inputs = [
            leaf
            for leaf in tree_leaves(self._calls)
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad
        ]
        tensors, outputs = iter(_Step.apply(self, anchor, *inputs)), self._outputs
        self._outputs = []
        return [tree_map_only(torch.Tensor, lambda _: next(tensors), output) for output in outputs]

    def forward(self) -> list[torch.Tensor]:
        with self._visiting(False) as bay:
            for index, call in enumerate(self._calls):
                self._calls[index] = tree_map_only(
                    torch.Tensor, lambda t: _Saved(t, bay) if t.requires_grad else t, call
                )
                self._outputs.append(self._run(index, call))
        tensors = [
            [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
            for output in self._outputs
        ]
        self._counts = [len(own) for own in tensors]
        return [tensor for own in tensors for tensor in own]

    def backward(self, slopes: Slopes) -> Slopes:
        remaining, inputs = iter(slopes), list[torch.Tensor]()

        def restore(saved: _Saved) -> torch.Tensor:
            inputs.append(saved.view(bay).detach().requires_grad_())
            return inputs[-1]

        with self._visiting(True) as bay:
            for index, (call, count) in enumerate(zip(self._calls, self._counts, strict=True)):
                self._run(
                    index, tree_map_only(_Saved, restore, call), list(islice(remaining, count))
                )
        self._calls.clear()
        return [tensor.grad for tensor in inputs]


class LookupStage(_Stage):
    """It asks a GPU no questions, so every part of the table takes every id, and ignores those that are not its own."""

    def __init__(
        self,
        calls: Sequence[PausedCall],
        parts: Callable[[bool], Iterator[HeadRows]],
        padding: int | None,
        is_trained: bool,
    ) -> None:
        self._ids = [call.args[0] for call in calls]
        self._parts, self._padding, self._is_trained = parts, padding, is_trained

    def results(self, anchor: torch.Tensor) -> list[Any]:
        return list(_Step.apply(self, anchor))

    @staticmethod
    def _own(ids: torch.Tensor, rows: HeadRows) -> tuple[torch.Tensor, torch.Tensor]:
        numbers = ids.long() - rows.first
        return numbers % len(rows.weight), ((numbers >= 0) & (numbers < len(rows.weight)))[
            ..., None
        ]

    def forward(self) -> list[torch.Tensor]:
        outputs: list[torch.Tensor] = []
        for rows in self._parts(False):
            for index, ids in enumerate(self._ids):
                numbers, is_own = self._own(ids, rows)
                if rows.first:
                    outputs[index] = rows.weight[numbers].where(is_own, outputs[index])
                else:
                    outputs.append(rows.weight[numbers])
        return outputs

    def backward(self, slopes: Slopes) -> Slopes:
        for rows in self._parts(True) if self._is_trained else ():
            for ids, own_slopes in zip(self._ids, slopes, strict=True):
                if own_slopes is not None and rows.gradient is not None:
                    numbers, is_own = self._own(ids, rows)
                    if (
                        self._padding is not None
                    ):  # as in `nn.Embedding`, that row learns nothing here
                        is_own &= (ids != self._padding)[..., None]
                    values = own_slopes.where(is_own, 0).float().reshape(-1, own_slopes.shape[-1])
                    rows.gradient.index_add_(0, numbers.flatten(), values)
        return []
