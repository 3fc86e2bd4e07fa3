"""Logits that are described instead of computed, so that a loss can take them a tile at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partialmethod
from typing import Any, Self

import torch

from outsize.model.ops import UnsupportedModel

_ELEMENTWISE = {"mul", "div", "tanh", "sigmoid"}


@dataclass(frozen=True, eq=False)
class LazyLogits:
    """The head's input, and what the model did to the head's output: some scale it, and some cap it."""

    hidden: torch.Tensor
    steps: tuple[tuple[str, tuple[float, ...]], ...] = ()

    def finish(self, products: torch.Tensor) -> torch.Tensor:
        """The logits, from any part of the head's output."""
        for name, numbers in self.steps:
            products = getattr(torch, name)(products, *numbers)
        return products

    def _then(self, name: str, *numbers: Any) -> Self:
        if name not in _ELEMENTWISE or not all(
            isinstance(number, int | float) for number in numbers
        ):
            raise UnsupportedModel(
                f"The model's head goes on to {name} its logits, which the loss cannot follow."
            )
        return replace(self, steps=(*self.steps, (name, numbers)))

    __mul__ = __rmul__ = partialmethod(_then, "mul")
    __truediv__ = partialmethod(_then, "div")

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        logits = next(value for value in args if isinstance(value, cls))
        return logits._then(function.__name__, *(value for value in args if value is not logits))

    def to(self, *_: Any, **__: Any) -> Self:
        """The loss works in float32 anyway."""
        return self

    float = contiguous = to
