"""The operations at which a transformers model hands over to us.

Each large weight is replaced by a `WeightProxy`, which turns the model's matmuls and lookups into
calls of `WeightHooks`. Inference, tracing and training each implement those in their own way.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from outsize.backend.kernels.base import ScoreParams
from outsize.backend.recording.recorder import Recorder
from outsize.errors import OutsizeError
from outsize.model.chunk import Chunk

_OPS_ATTRIBUTE = "outsize_ops"


class UnsupportedModel(OutsizeError):
    """The model does something that cannot be reproduced in this execution mode."""


class NeedsValues(UnsupportedModel):
    """The model uses a weight for more than matmuls and lookups, so it has to be loaded whole."""

    def __init__(self, name: str, operation: str) -> None:
        super().__init__(f"The model uses {name} in a way that cannot be streamed ({operation}).")
        self.name = name


class WeightHooks(ABC):
    """What a model does with the weights that it does not hold."""

    @abstractmethod
    def linear(
        self, x: torch.Tensor, weight: "WeightProxy", bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Return `x @ weight.T + bias`, as `torch.nn.functional.linear` does."""

    @abstractmethod
    def lookup(self, ids: torch.Tensor, weight: "WeightProxy") -> torch.Tensor:
        """Return `weight[ids]`, as `torch.nn.functional.embedding` does."""

    @abstractmethod
    def route(self, choices: torch.Tensor, weights: Sequence["WeightProxy"]) -> list[int]:
        """Return how many of a router's [tokens, top_k] `choices` fall on each expert.

        `weights` are the stacked matrices of those experts, which are about to be used.
        """

    def attach(self, model: nn.Module) -> None:
        """Point every module at these hooks, for `ops_of`.

        transformers gives its attention and experts functions nothing else to find them by.
        """
        for module in model.modules():
            module.__dict__[_OPS_ATTRIBUTE] = self


class ModelOps(WeightHooks):
    """The ops of inference, which also takes over the KV cache, attention and communication."""

    chunk: Chunk
    """The chunk whose forward is running."""
    recorder: Recorder | None = None
    """What is recording that forward, if anything is."""

    @abstractmethod
    def store_kv(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> Any:
        """Cache [heads, tokens, dim] keys and values, and return a `PagedKVRef` for each."""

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
        """Attend as `Kernels.attend` does, but under a `MaskRule`.

        The keys and values are what `store_kv` returned, or tensors from the model's own cache.
        """

    @abstractmethod
    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """Return the sum of `x` over the ranks."""

    @abstractmethod
    def gather(self, x: torch.Tensor, widths: Sequence[int], everywhere: bool) -> torch.Tensor:
        """Join the ranks' parts of the last dimension: on rank 0, or else `everywhere`."""

    def forward_together(
        self, chunks: Sequence[Chunk], forward: Callable[[Chunk], torch.Tensor]
    ) -> list[torch.Tensor]:
        """Run `forward` on the chunks of different sequences, sharing what work can be shared."""
        return [forward(chunk) for chunk in chunks]


def ops_of(module: nn.Module) -> ModelOps:
    """Return the ops that were attached to this module's model."""
    ops: ModelOps = module.__dict__[_OPS_ATTRIBUTE]
    return ops


class WeightProxy:
    """Stands in a module for a weight that is stored somewhere else.

    It answers the ways in which models multiply by a weight or look up its rows, whatever the
    module's class. Any other use raises `NeedsValues`. Transposing it, casting it or picking one
    expert of a stack gives another proxy, which only remembers that.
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
        self.ops = ops
        self.name = name
        self.shape = torch.Size(shape)
        self.dtype = dtype
        self.device = device
        self.expert = expert
        self.transposed = transposed

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> torch.Tensor:
        """Turn a torch function that was called with a proxy into a call of the hooks."""
        operands = (*args, *kwargs.values()) if kwargs else args
        match function.__name__, operands:
            case "linear", (torch.Tensor() as x, WeightProxy(ndim=2) as weight, *rest):
                return weight.ops.linear(x, weight, rest[0] if rest else None)
            case "addmm", (torch.Tensor() as bias, torch.Tensor() as x, WeightProxy() as weight):
                if bias.ndim == 1:
                    return weight.ops.linear(x, weight.T, bias)
            case "matmul" | "__matmul__" | "mm", (torch.Tensor() as x, WeightProxy() as weight):
                if weight.ndim == 2:
                    return weight.ops.linear(x, weight.T, None)
            case "bmm", (torch.Tensor() as x, WeightProxy() as weight):
                return torch.stack(
                    [weight.ops.linear(rows, weight[i].T, None) for i, rows in enumerate(x)]
                )
            case "embedding", (torch.Tensor() as ids, WeightProxy() as weight, _, max_norm, *_):
                if max_norm is None and not weight.transposed:
                    return weight.ops.lookup(ids, weight)
        raise NeedsValues(_find_proxy(operands).name, function.__name__)

    @property
    def ndim(self) -> int:
        """2 for a matrix, and 3 for a stack of experts' matrices."""
        return len(self.shape)

    @property
    def T(self) -> "WeightProxy":
        """The transposed matrix."""
        return self.transpose(0, 1)

    def t(self) -> "WeightProxy":
        """Return the transposed matrix."""
        return self.T

    def size(self, dim: int | None = None) -> torch.Size | int:
        """Return the shape, or the size of one dimension."""
        return self.shape if dim is None else self.shape[dim]

    def is_floating_point(self) -> bool:
        """Return True, since even a quantized weight stands for real numbers."""
        return True

    def transpose(self, dim0: int, dim1: int) -> "WeightProxy":
        """Swap two dimensions, which have to be the last two."""
        if {dim0 % self.ndim, dim1 % self.ndim} != {self.ndim - 2, self.ndim - 1}:
            self._needs_values()
        shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        return WeightProxy(
            self.ops, self.name, shape, self.dtype, self.device, self.expert, not self.transposed
        )

    def __getitem__(self, expert: Any) -> "WeightProxy":
        """Return one expert's matrix from a stack."""
        if self.ndim != 3 or not isinstance(expert, int):
            self._needs_values()
        return WeightProxy(
            self.ops, self.name, self.shape[1:], self.dtype, self.device, expert, self.transposed
        )

    def to(self, *args: Any, **kwargs: Any) -> "WeightProxy":
        """Change only the stated dtype, since a matmul takes the dtype of its other operand."""
        dtypes = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype)]
        dtype = dtypes[0] if dtypes else self.dtype
        return WeightProxy(
            self.ops, self.name, self.shape, dtype, self.device, self.expert, self.transposed
        )

    type = to

    def float(self) -> "WeightProxy":
        """Return the proxy with float32 as its stated dtype."""
        return self.to(torch.float32)

    def _needs_values(self, *_: Any) -> NoReturn:
        raise NeedsValues(self.name, "arithmetic or indexing")

    __add__ = __radd__ = __sub__ = __rsub__ = __neg__ = _needs_values
    __mul__ = __rmul__ = __truediv__ = __matmul__ = _needs_values

    def __getattr__(self, attribute: str) -> NoReturn:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        raise NeedsValues(self.name, attribute)


def _find_proxy(operands: Iterable[Any]) -> WeightProxy:
    """Return the first proxy among a torch function's operands, which may be lists of tensors."""
    flat: list[Any] = []
    for operand in operands:
        flat += operand if isinstance(operand, list | tuple) else [operand]
    return next(item for item in flat if isinstance(item, WeightProxy))
