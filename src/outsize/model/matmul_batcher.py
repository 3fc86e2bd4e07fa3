"""Lets sequences that each need their own forward share every product with a weight."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from greenlet import getcurrent, greenlet

from outsize.checkpoint.slabs import SlabMatrix
from outsize.checkpoint.stored_tensor import Extent
from outsize.memory.weights.weight_ops import WeightOps


class _Product(NamedTuple):
    x: torch.Tensor
    matrix: SlabMatrix
    transposed: bool
    bias: torch.Tensor | None


class _Exchange(NamedTuple):
    x: torch.Tensor
    function: Callable[[torch.Tensor], torch.Tensor]


@dataclass
class _Forward:
    run: greenlet
    enter: Callable[[], None]
    waits_for: object = None
    place: int = -1


class MatmulBatcher:
    """Each forward runs in a greenlet that pauses at a product. The earliest weight then serves all its waiters."""

    def __init__(self, weights: WeightOps, cycle: Sequence[Extent]) -> None:
        self._weights, self._leader = weights, greenlet()
        self._places: Mapping[Extent, int] = {
            slab: place for place, slab in reversed(list(enumerate(cycle)))
        }
        self._chosen: set[SlabMatrix] = set()
        self._among: Sequence[Extent] = ()
        self.is_joining = False

    def linear(
        self, x: torch.Tensor, matrix: SlabMatrix, transposed: bool, bias: torch.Tensor | None
    ) -> torch.Tensor:
        if not self.is_joining:
            return self._weights.linear(x, matrix, transposed, bias)
        out: torch.Tensor = self._leader.switch(_Product(x, matrix, transposed, bias))
        return out

    def exchange(
        self, x: torch.Tensor, function: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        """With other ranks. It waits for every forward, since each rank's would come to it in another order."""
        out: torch.Tensor = (
            self._leader.switch(_Exchange(x, function)) if self.is_joining else function(x)
        )
        return out

    def expect(self, chosen: Sequence[SlabMatrix], among: Sequence[Extent]) -> None:
        """`WeightOps.expect`, once all the sequences have chosen."""
        if self.is_joining:
            self._chosen, self._among = (
                {*chosen, *(self._chosen if among is self._among else ())},
                among,
            )
        else:
            self._weights.expect(chosen, among)

    def run(
        self, calls: Sequence[tuple[Callable[[], None], Callable[[], torch.Tensor]]]
    ) -> list[torch.Tensor]:
        """Each call is a function that makes its sequence the current one, and its forward."""
        self._leader, self.is_joining = getcurrent(), True
        forwards = [_Forward(greenlet(forward), enter) for enter, forward in calls]
        try:
            for forward in forwards:
                self._resume(forward)
            while waiting := [forward for forward in forwards if not forward.run.dead]:
                self._serve(waiting)
        finally:
            self.is_joining, self._among = False, ()
            for forward in forwards:
                forward.run.throw()  # unwinds those that an error left paused
        return [
            forward.waits_for for forward in forwards if isinstance(forward.waits_for, torch.Tensor)
        ]

    def _resume(self, forward: _Forward, *result: torch.Tensor) -> None:
        forward.enter()
        forward.waits_for = product = forward.run.switch(*result)
        if isinstance(product, _Product):
            forward.place = self._places.get(product.matrix.slabs[0], forward.place)

    def _serve(self, waiting: Sequence[_Forward]) -> None:
        if self._among:
            self._weights.expect(
                sorted(self._chosen, key=lambda matrix: self._places[matrix.slabs[0]]), self._among
            )
            self._among = ()
        products = [(f, f.waits_for) for f in waiting if isinstance(f.waits_for, _Product)]
        if products:
            first = min(products, key=lambda pair: pair[0].place)[1]
            alike = [(f, p.x) for f, p in products if p[1:3] == first[1:3] and _same(p, first)]
            self._share(alike, lambda rows: self._weights.linear(rows, *first[1:]))
        else:
            exchanges = [(f, f.waits_for) for f in waiting if isinstance(f.waits_for, _Exchange)]
            self._share(
                [(forward, exchange.x) for forward, exchange in exchanges], exchanges[0][1].function
            )

    def _share(
        self,
        alike: Sequence[tuple[_Forward, torch.Tensor]],
        function: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        rows = [x.reshape(-1, x.shape[-1]) for _, x in alike]
        out = function(torch.cat(rows))
        for (forward, x), part in zip(alike, out.split([len(part) for part in rows]), strict=True):
            self._resume(forward, part.view(*x.shape[:-1], out.shape[1]))


def _same(product: _Product, other: _Product) -> bool:
    addresses = [None if each.bias is None else each.bias.data_ptr() for each in (product, other)]
    return product.x.dtype is other.x.dtype and addresses[0] == addresses[1]
