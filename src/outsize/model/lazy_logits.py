"""Logits that are described instead of computed, so that a loss can take them a tile at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partialmethod
from typing import Any, Self

import torch

from outsize.model.ops import UnsupportedModel

_ELEMENTWISE_OPS = {"mul", "div", "tanh", "sigmoid"}


@dataclass(frozen=True, eq=False)
class LazyLogits:
    """The head's input, and what the model went on to do to the head's output.

    Some models scale their logits, and some cap them.
    """

    hidden: torch.Tensor
    steps: tuple[tuple[str, tuple[float, ...]], ...] = ()
    """Each is the name of a torch function, and its arguments after the first."""

    def finish(self, products: torch.Tensor) -> torch.Tensor:
        """Return the logits, given any part of the head's output."""
        for name, operands in self.steps:
            products = getattr(torch, name)(products, *operands)
        return products

    def _followed_by(self, name: str, *operands: Any) -> Self:
        are_numbers = all(isinstance(operand, int | float) for operand in operands)
        if name not in _ELEMENTWISE_OPS or not are_numbers:
            raise UnsupportedModel(
                f"The model's head goes on to {name} its logits, which the loss cannot follow."
            )
        return replace(self, steps=(*self.steps, (name, operands)))

    __mul__ = __rmul__ = partialmethod(_followed_by, "mul")
    __truediv__ = partialmethod(_followed_by, "div")

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Record a torch function that the model calls on its logits."""
        logits = next(value for value in args if isinstance(value, cls))
        operands = [value for value in args if value is not logits]
        return logits._followed_by(function.__name__, *operands)

    def to(self, *_: Any, **__: Any) -> Self:
        """Ignore a cast, since the loss works in float32 anyway."""
        return self

    float = contiguous = to
