"""One pass of training: all its chunks go through a unit while that is loaded, forward and then back.

Each chunk runs the model's own forward in a greenlet, which pauses at every block and embedding. The chunks' calls are
then made as one step of one autograd graph, so the way back is layer-major too. A block keeps only its inputs, and is
computed again when its turn comes.
"""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch.utils._pytree import tree_leaves

from outsize.model.experts import use_our_experts
from outsize.model.ops import UnsupportedModel, WeightHooks, WeightProxy
from outsize.model.training_model import TrainingModel
from outsize.train.linear_ops import BufferedLinear, LinearOps
from outsize.train.loss import HeadRows, LMHead, summed_loss
from outsize.train.offload.stages import BlockStage, LookupStage, PausedCall
from outsize.train.offload.unit_prefetcher import UnitBuffer, UnitLoad
from outsize.train.strategy import MicroBatch, seed_dropout
from outsize.train.units import Unit, Units


class LayerwisePass(WeightHooks):
    """`visit` gives the bay in which a unit is loaded."""

    def __init__(
        self,
        units: Units,
        training_model: TrainingModel,
        products: LinearOps,
        device: torch.device,
        on_gpu: bool,
        visit: Callable[[UnitLoad], AbstractContextManager[UnitBuffer]],
    ) -> None:
        self._units, self._training_model, self._products, self._device, self._visit = (
            units,
            training_model,
            products,
            device,
            visit,
        )
        self._on_gpu, self._places = on_gpu, training_model.meta_model.places
        self._anchor = torch.zeros(
            (), device=device, requires_grad=True
        )  # makes autograd visit what has no input
        self._bound: dict[str, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self._forwards = {
            name: partial(_with_changes, training_model.meta_model.blocks[name].forward)
            for name in units.blocks
        }
        self._seed, self._skipped = 0, frozenset[str]()
        self.unneeded: frozenset[str] = frozenset()
        """Products that no gradient depends on, such as a block's last, and that are not computed again."""
        self.attach(training_model.meta_model.model)
        use_our_experts(training_model.meta_model.model)
        for name in units.matrices:
            place = self._places[name]
            place.put(
                WeightProxy(
                    self, name, place.meta.shape, training_model.meta_model.dtype_of(name), device
                )
            )
        for name in units.blocks:
            training_model.meta_model.blocks[name].forward = partial(_pause_at_block, name)

    def run(
        self, chunks: Sequence[MicroBatch], outer: UnitBuffer, weight: float | None, seed: int
    ) -> torch.Tensor:
        """Returns the summed loss. Given a `weight`, it goes back too, for the gradients of that multiple of it."""
        self._seed = seed
        self._training_model.meta_model.model.train(weight is not None)
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(weight is not None))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(self._binding(self._units.outer, outer))
            forwards = [
                greenlet(partial(self._training_model.forward, chunk.input_ids)) for chunk in chunks
            ]
            for forward in forwards:
                stack.callback(forward.throw)  # unwinds those that an error left paused
            seed_dropout(self._device, seed, chunks[0].first_row)
            stops = [forward.switch() for forward in forwards]
            while not forwards[0].dead:
                results, stops = self._join(chunks, stops), []
                stops += [forward.switch(results.pop(0)) for forward in forwards]
            head = LMHead(
                partial(self._table_parts, self._units.head, True), self._products, self._on_gpu
            )
            loss = summed_loss(head, self._anchor, self._training_model.head.bias, chunks, stops)
            del stops
            if weight is not None:
                torch.autograd.backward(loss, torch.full_like(loss, weight))
        return loss.detach()

    def _join(self, chunks: Sequence[MicroBatch], calls: Sequence[PausedCall]) -> list[Any]:
        name = calls[0].name
        assert all(call.name == name for call in calls), (
            "the chunks of a pass take one way through the blocks"
        )
        if name in self._forwards:
            run = partial(self.run_block, name, [chunk.first_row for chunk in chunks])
            return BlockStage(
                calls, partial(self._visiting, self._units.blocks[name]), run
            ).results(self._anchor)
        return self._look_up(calls, partial(self._table_parts, self._units.ties[name][0], False))

    def run_block(
        self, name: str, first_rows: Sequence[int], index: int, call: PausedCall, slopes: Any = None
    ) -> Any:
        """One chunk's call. Given the `slopes` of its outputs, it backpropagates them."""
        seed_dropout(self._device, self._seed, first_rows[index], name)
        self._skipped = frozenset() if slopes is None else self.unneeded
        with torch.set_grad_enabled(slopes is not None), self._products.attention:
            output = self._forwards[name](*call.args, **call.kwargs)
        self._skipped = frozenset()
        if slopes is None:
            return output
        outputs = (leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor))
        pairs = [
            pair
            for pair in zip(outputs, slopes, strict=True)
            if pair[0].requires_grad and pair[1] is not None
        ]
        torch.autograd.backward([tensor for tensor, _ in pairs], [slope for _, slope in pairs])
        return None

    @contextmanager
    def _visiting(self, unit: Unit, backward: bool) -> Iterator[UnitBuffer]:
        with self._visit(UnitLoad(unit, backward)) as bay, self._binding(unit, bay):
            yield bay

    @contextmanager
    def _binding(self, unit: Unit, bay: UnitBuffer) -> Iterator[None]:
        for member in unit.members:
            weight, gradient = member.weight(bay.loaded), member.gradient(bay.gradients)
            self._bound[member.name] = weight, gradient
            if aliases := [n for n in self._units.ties[member.name] if n in self._units.vectors]:
                vector = weight.detach().requires_grad_()
                vector.register_post_accumulate_grad_hook(partial(_collect, gradient))
                for alias in aliases:
                    self._places[alias].put(vector)
        yield
        for member in unit.members:
            del self._bound[member.name]

    def _table_parts(self, name: str, is_head: bool, backward: bool) -> Iterator[HeadRows]:
        for unit in self._units.tables[name]:
            with self._visit(UnitLoad(unit, backward, is_head or not backward)) as bay:
                [member] = unit.members
                yield HeadRows(
                    member.first_row, member.weight(bay.loaded), member.gradient(bay.gradients)
                )

    def _resolve(self, handle: WeightProxy) -> tuple[torch.Tensor, torch.Tensor | None]:
        if not (bound := self._bound.get(self._units.ties[handle.name][0])):
            raise UnsupportedModel(f"It uses {handle.name} outside its block.")

        def select(tensor: torch.Tensor) -> torch.Tensor:
            matrix = tensor[handle.expert] if tensor.ndim == 3 else tensor
            return matrix.T if handle.transposed else matrix

        return select(bound[0]), None if bound[1] is None else select(bound[1])

    def linear(
        self, x: torch.Tensor, weight: WeightProxy, bias: torch.Tensor | None
    ) -> torch.Tensor:
        is_needed = weight.name not in self._skipped
        out: torch.Tensor = BufferedLinear.apply(
            x, bias, self._anchor, self._products, self._resolve(weight), is_needed
        )
        return out

    def lookup(self, ids: torch.Tensor, weight: WeightProxy) -> torch.Tensor:
        out: torch.Tensor
        if self._units.ties[weight.name][0] in self._units.tables:
            out = _pause(weight.name, ids)
        else:
            table = HeadRows(0, *self._resolve(weight))
            [out] = self._look_up(
                [PausedCall(weight.name, (ids,), {})], lambda backward: iter([table])
            )
        return out

    def _look_up(
        self, calls: Sequence[PausedCall], parts: Callable[[bool], Iterator[HeadRows]]
    ) -> list[torch.Tensor]:
        name = calls[0].name
        padding = getattr(self._places[name].module, "padding_idx", None)
        return LookupStage(
            calls, parts, padding, self._units.ties[name][0] in self._units.trained
        ).results(self._anchor)

    def mode(self, choices: torch.Tensor, weights: Sequence[WeightProxy]) -> list[int]:
        counts: list[int] = torch.bincount(choices.flatten())[
            : weights[0].shape[0] if weights else None
        ].tolist()
        return counts


def _pause(name: str, /, *args: Any, **kwargs: Any) -> Any:
    scheduler = getcurrent().parent
    assert scheduler
    return scheduler.switch(PausedCall(name, args, kwargs))


def _pause_at_block(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Some blocks leave keys for later ones in a dictionary. Its entries become inputs and outputs like any others."""
    shared = {key: value for key, value in kwargs.items() if isinstance(value, MutableMapping)}
    kwargs |= {key: dict(value) for key, value in shared.items()}
    for leaf in tree_leaves((args, kwargs)):
        if not isinstance(leaf, torch.Tensor | int | float | str | None):
            raise UnsupportedModel(
                f"Its blocks take a {type(leaf).__name__}, so they may not be safe to compute twice."
            )
    output, changes = _pause(name, *args, **kwargs)
    for key, value in shared.items():
        value.update(changes[key])
    return output


def _with_changes(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before = {key: dict(value) for key, value in kwargs.items() if isinstance(value, dict)}
    output = forward(*args, **kwargs)
    return output, {
        key: {k: v for k, v in kwargs[key].items() if v is not old.get(k)}
        for key, old in before.items()
    }


def _collect(total: torch.Tensor | None, vector: torch.Tensor) -> None:
    """Each chunk's part is added in float32."""
    assert total is not None and vector.grad is not None
    total += vector.grad
    vector.grad = None
