"""The operations at which a transformers model hands over to us.

Each large weight is replaced by a `WeightProxy`, which turns the model's matmuls and lookups into
calls of `WeightHooks`. Inference, tracing and training each implement those in their own way.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, Self

import torch
from torch import nn

from outsize.backend.kernels.base import Kernels, ScoreParams
from outsize.errors import OutsizeError
from outsize.memory.kv_cache.page_pool import SequenceCache
from outsize.memory.kv_cache.slot_cache import SlotArrayId, SlotShape
from outsize.model.chunk import Chunk, Piece
from outsize.utils.units import MiB

_OPS_ATTRIBUTE = "outsize_ops"

MAX_PIECE_TOKENS = 64
"""No more than the smallest chunk has, so that a piece's memory is the same in every chunk."""
PIECE_SCORE_BYTES = 16 * MiB
"""What an indexer's scores may take for one piece, unless a single token's take more."""

StateKernel = Callable[..., torch.Tensor]


class UnsupportedModel(OutsizeError):
    """The model does something that cannot be reproduced in this execution mode."""


class NeedsValues(UnsupportedModel):
    """The model uses a weight for more than matmuls and lookups, so it has to be loaded whole."""

    def __init__(self, name: str, operation: str) -> None:
        super().__init__(f"The model uses {name} in a way that cannot be streamed ({operation}).")
        self.name = name


class PagedKVRef(NamedTuple):
    """What the paged cache hands the model for a layer's keys, or for its values.

    It is no tensor, so a model that reworks its cache fails loudly.
    """

    tensor: torch.Tensor
    """[heads, slots, dim]: the layer's whole pool, or only the chunk's own tokens.

    It is the latter if there are `rows`, or if the chunk has branches.
    """
    layer: int
    rows: torch.Tensor | None = None
    """The chunk's encoded rows. The keys of a layer that is stored in rows have them."""

    @property
    def shape(self) -> torch.Size:
        """The shape of `tensor`, with a batch of one before it."""
        return torch.Size((1, *self.tensor.shape))

    def to(self, *_: Any, **__: Any) -> Self:
        """Ignore a move to another device or dtype."""
        return self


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


class LiveCaller(Protocol):
    """What has to know of the ops that do not always do the same, such as a `Recorder`."""

    def call_live(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return what `function` gives, or what stands in for that."""


class ModelOps(WeightHooks):
    """The ops of inference, which also takes over the KV cache, attention and communication."""

    chunk: Chunk
    """The chunk whose forward is running."""
    recorder: LiveCaller | None = None
    """What is recording that forward, if anything is."""
    kernels: Kernels
    """For the layers that call kernels themselves."""

    @abstractmethod
    def store_kv(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> Any:
        """Cache [heads, tokens, dim] keys and values, and return a `PagedKVRef` for each."""

    def store_latent(self, layer: int, keys: torch.Tensor, value_dim: int) -> Any:
        """Do as `store_kv`, for a layer in which each value is the start of its key."""
        return self.store_kv(layer, keys, keys[..., :value_dim])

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
        """Attend as `Kernels.attend` does, but under a `MaskRule` or `SelectedKeys`.

        The keys and values are what `store_kv` returned, or tensors from the model's own cache.
        """

    def matmul_heads(self, x: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
        """Multiply by weights that are loaded whole, as `Kernels.matmul_heads` does."""
        self.kernels.matmul_heads(x, weights, out)

    @abstractmethod
    def update_states(
        self, array: SlotArrayId, shape: SlotShape, kernel: StateKernel, *inputs: Any
    ) -> torch.Tensor:
        """Return `kernel(*inputs, states, segments)`, for the states of the running chunk."""

    @abstractmethod
    def read_state(self, array: SlotArrayId, slot: int) -> torch.Tensor:
        """Return a copy of one state, as [1, ...]."""

    @abstractmethod
    def write_state(self, array: SlotArrayId, slot: int, state: torch.Tensor) -> None:
        """Keep one [1, ...] state."""

    @abstractmethod
    def extend_index(
        self,
        array: SlotArrayId,
        shape: SlotShape,
        seq_cache: SequenceCache,
        groups: range,
        keys: torch.Tensor,
    ) -> torch.Tensor:
        """Cache the [groups, dim] keys of some groups, and return those of all groups so far."""

    def pieces(self, score_heads: int) -> Iterable[Piece]:
        """Cut the running chunk for a module that scores every earlier token with so many heads."""
        return self.chunk.pieces(self._max_piece_tokens(score_heads))

    def _max_piece_tokens(self, score_heads: int) -> int:
        longest = max(span.positions.stop for span in self.chunk.spans)
        token_bytes = max(1, score_heads * longest * torch.float32.itemsize)
        return max(1, min(MAX_PIECE_TOKENS, PIECE_SCORE_BYTES // token_bytes))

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
