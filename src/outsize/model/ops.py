"""The places where a transformers model hands over to us."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from outsize.backend.kernels.base import ScoreParams
from outsize.errors import OutsizeError
from outsize.model.chunk import Chunk


class UnsupportedModel(OutsizeError):
    """The model does something that this route cannot reproduce."""


class NeedsValues(UnsupportedModel):
    """The model uses a weight in some way other than a product or a lookup, so it has to be loaded whole."""

    def __init__(self, name: str, operation: str) -> None:
        super().__init__(f"The model uses {name} in a way that cannot be streamed ({operation}).")
        self.name = name


class WeightHooks(ABC):
    """A run carries these out; a trace only takes note of them."""

    @abstractmethod
    def linear(
        self, x: torch.Tensor, weight: "WeightProxy", bias: torch.Tensor | None
    ) -> torch.Tensor:
        """`F.linear`."""

    @abstractmethod
    def lookup(self, ids: torch.Tensor, weight: "WeightProxy") -> torch.Tensor:
        """`F.embedding`."""

    @abstractmethod
    def mode(self, choices: torch.Tensor, weights: Sequence["WeightProxy"]) -> list[int]:
        """How many of `choices` ([tokens, top_k]) fall on each expert of these weights."""

    def attach(self, model: nn.Module) -> None:
        """transformers gives its attention and experts functions only the module, so each module points here."""
        for module in model.modules():
            module.__dict__["outsize_seams"] = self


class ModelOps(WeightHooks):
    """Generation takes over the cache and attention too."""

    chunk: Chunk
    """The one whose forward is running."""

    @abstractmethod
    def append(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> Any:
        """Stores a chunk's [heads, tokens, dim] keys and values, and returns a `Paged` for each."""

    @abstractmethod
    def attend(
        self,
        queries: torch.Tensor,
        keys: Any,
        values: Any,
        mask: Any,
        score_params: ScoreParams,
        log_sums: torch.Tensor | None,
    ) -> torch.Tensor:
        """`Kernels.attend`, with a `Mask`, and keys and values that are `Paged` or from the model's own cache."""

    @abstractmethod
    def sum(self, x: torch.Tensor) -> torch.Tensor:
        """`Links.sum`."""

    @abstractmethod
    def gather(self, x: torch.Tensor, widths: Sequence[int], everywhere: bool) -> torch.Tensor:
        """`Links.gather`."""

    def join(
        self, chunks: Sequence[Chunk], forward: Callable[[Chunk], torch.Tensor]
    ) -> list[torch.Tensor]:
        """The forwards of different sequences' chunks, sharing what they can."""
        return [forward(chunk) for chunk in chunks]


def seams_of(module: nn.Module) -> ModelOps:
    ops: ModelOps = module.__dict__["outsize_seams"]
    return ops


class WeightProxy:
    """Stands in a module for a weight that is somewhere else.

    It answers the ways in which models multiply by a weight or look up its rows, whatever the module's class.
    """

    __slots__ = ("device", "dtype", "expert", "name", "ops", "shape", "transposed")
    requires_grad = False

    def __init__(
        self,
        ops: WeightHooks,
        name: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        expert: int = 0,
        transposed: bool = False,
    ) -> None:
        self.ops, self.name, self.shape, self.dtype, self.device = (
            ops,
            name,
            torch.Size(shape),
            dtype,
            device,
        )
        self.expert, self.transposed = expert, transposed

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> torch.Tensor:
        match function.__name__, (*args, *(kwargs or {}).values()):
            case "linear", (torch.Tensor() as x, WeightProxy(ndim=2) as weight, *bias):
                return weight.ops.linear(x, weight, bias[0] if bias else None)
            case "addmm", (
                torch.Tensor(ndim=1) as bias,
                torch.Tensor() as x,
                WeightProxy() as weight,
            ):
                return weight.ops.linear(x, weight.T, bias)
            case "matmul" | "__matmul__" | "mm", (
                torch.Tensor() as x,
                WeightProxy(ndim=2) as weight,
            ):
                return weight.ops.linear(x, weight.T, None)
            case "bmm", (torch.Tensor() as x, WeightProxy() as weight):
                return torch.stack(
                    [weight.ops.linear(rows, weight[i].T, None) for i, rows in enumerate(x)]
                )
            case "embedding", (
                torch.Tensor() as ids,
                WeightProxy(transposed=False) as weight,
                _,
                None,
                *_,
            ):
                return weight.ops.lookup(ids, weight)
            case operation, values:
                flat = [
                    item
                    for value in values
                    for item in (value if isinstance(value, list | tuple) else [value])
                ]
                raise NeedsValues(
                    next(item.name for item in flat if isinstance(item, WeightProxy)), operation
                )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> "WeightProxy":
        return self.transpose(0, 1)

    def t(self) -> "WeightProxy":
        return self.T

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def is_floating_point(self) -> bool:
        return True

    def transpose(self, dim0: int, dim1: int) -> "WeightProxy":
        if {dim0 % self.ndim, dim1 % self.ndim} != {self.ndim - 2, self.ndim - 1}:
            self._needs_values()
        shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        return WeightProxy(
            self.ops, self.name, shape, self.dtype, self.device, self.expert, not self.transposed
        )

    def __getitem__(self, expert: Any) -> "WeightProxy":
        if self.ndim != 3 or not isinstance(expert, int):
            self._needs_values()
        return WeightProxy(
            self.ops, self.name, self.shape[1:], self.dtype, self.device, expert, self.transposed
        )

    def to(self, *args: Any, **kwargs: Any) -> "WeightProxy":
        """A product takes the dtype of its other side, so a cast changes nothing but the label."""
        dtype = next(
            (value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype)),
            self.dtype,
        )
        return WeightProxy(
            self.ops, self.name, self.shape, dtype, self.device, self.expert, self.transposed
        )

    type = to

    def float(self) -> "WeightProxy":
        return self.to(torch.float32)

    def _needs_values(self, *_: Any) -> NoReturn:
        raise NeedsValues(self.name, "arithmetic or indexing")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __neg__ = (
        __matmul__
    ) = _needs_values

    def __getattr__(self, attribute: str) -> NoReturn:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        raise NeedsValues(self.name, attribute)
