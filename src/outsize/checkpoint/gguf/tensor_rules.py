"""The things that llama.cpp's converter does to a parameter, each of which can be done or undone.

A rule reads lazily: it only says where the parameter's values lie in the file. It writes real
tensors. Where it makes no difference, a rule takes either another rule or a tensor's name.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from outsize.checkpoint.gguf.description import Fields
from outsize.checkpoint.gguf.tensor_scope import TensorScope
from outsize.checkpoint.stored_tensor import Extent, Shape, StoredTensor


class TensorRule(ABC):
    """How one of transformers' parameters is stored in a GGUF."""

    @abstractmethod
    def read(self, scope: TensorScope) -> StoredTensor | None:
        """Return the parameter, or None if the scope has no such tensor.

        Raise `ValueError` if the tensors' shapes do not fit.
        """

    @abstractmethod
    def write(self, values: Tensor, fields: Fields) -> dict[str, Tensor]:
        """Return the GGUF's tensors for a parameter, by name.

        `values` may also be one matrix of a stack, or a multiple of `row_multiple` rows.
        """

    def row_multiple(self, fields: Fields) -> int | None:
        """Return how few of a matrix's rows `write` can take at once, or None if it needs all."""
        return None


RuleOrName = TensorRule | str


def as_rule(rule: RuleOrName) -> TensorRule:
    """Return the rule, or the one for a tensor of this name that is stored as it is."""
    return Unchanged(rule) if isinstance(rule, str) else rule


@dataclass(frozen=True)
class Unchanged(TensorRule):
    """Stored as it is. Subclasses change its shape or its values."""

    name: str

    def read(self, scope: TensorScope) -> StoredTensor | None:
        """Describe the tensor in the model's shape."""
        tensor = scope.take(self.name)
        if tensor is None:
            return None
        return scope.describe(
            [tensor], self._model_shape(tensor.shape), restore=self._restorer(scope.fields)
        )

    def _restorer(self, fields: Fields) -> Callable[[Tensor], Tensor] | None:
        """Return the function that gives the model's values, if they are not the stored ones."""
        return None

    def _model_shape(self, stored_shape: Shape) -> Shape:
        return stored_shape

    def write(self, values: Tensor, fields: Fields) -> dict[str, Tensor]:
        """Name the values."""
        return {self.name: self._as_stored(values, fields)}

    def _as_stored(self, values: Tensor, fields: Fields) -> Tensor:
        return values

    def row_multiple(self, fields: Fields) -> int | None:
        """Return 1, since each row is written by itself."""
        return 1


class PlusOne(Unchanged):
    """A norm that multiplies by `1 + weight`, for which the converter stores that sum."""

    def _restorer(self, fields: Fields) -> Callable[[Tensor], Tensor] | None:
        return lambda values: values - 1

    def _as_stored(self, values: Tensor, fields: Fields) -> Tensor:
        return values + 1


class Convolution(Unchanged):
    """A depthwise convolution of [channels, 1, width], stored without its second dimension."""

    def _model_shape(self, stored_shape: Shape) -> Shape:
        if len(stored_shape) != 2:  # It is the bias.
            return stored_shape
        return (stored_shape[0], 1, stored_shape[1])

    def _as_stored(self, values: Tensor, fields: Fields) -> Tensor:
        return values.squeeze(1) if values.ndim == 3 else values


class OneRow(Unchanged):
    """A linear layer with one output, which some files store as a vector."""

    def _model_shape(self, stored_shape: Shape) -> Shape:
        return (1, prod(stored_shape))


@dataclass(frozen=True)
class Folded(Unchanged):
    """A vector that is stored as a matrix, whose rows the field `rows_field` counts."""

    rows_field: str | None = None

    def _model_shape(self, stored_shape: Shape) -> Shape:
        return (prod(stored_shape),)

    def _as_stored(self, values: Tensor, fields: Fields) -> Tensor:
        return values.view(fields[self.rows_field], -1) if self.rows_field else values


class DecayRate(Folded):
    """A recurrent layer's `A_log`, for which the converter stores `-exp(A_log)`."""

    def _restorer(self, fields: Fields) -> Callable[[Tensor], Tensor] | None:
        return lambda values: torch.log(-values)

    def _as_stored(self, values: Tensor, fields: Fields) -> Tensor:
        return super()._as_stored(-values.exp(), fields)


class InterleavedHeads(Unchanged):
    """A query or key projection, stored with the two halves of each head interleaved."""

    def read(self, scope: TensorScope) -> StoredTensor | None:
        """Have the layout put each head's halves one after the other."""
        tensor = scope.take(self.name)
        if tensor is None:
            return None
        head_dim = scope.fields["head_dim"]
        if len(tensor.shape) > 2 or tensor.shape[0] % head_dim or head_dim % 2:
            raise ValueError("it is not made of heads")
        return scope.describe([tensor], tensor.shape, head_rows=head_dim)

    def _as_stored(self, values: Tensor, fields: Fields) -> Tensor:
        halves: Tensor = values.unflatten(0, (-1, 2, fields["head_dim"] // 2))
        return halves.transpose(1, 2).reshape(values.shape)

    def row_multiple(self, fields: Fields) -> int | None:
        """Return the rows of one head."""
        return int(fields["head_dim"])


@dataclass(frozen=True)
class Joined(TensorRule):
    """A matrix, or a stack of them, that has the rows of one tensor and then those of another."""

    first: str
    second: str
    second_rows: Callable[[Fields], int] | None = None
    """How many rows `second` has, if not half."""

    def read(self, scope: TensorScope) -> StoredTensor | None:
        """Join the two."""
        pair = scope.take_both(self.first, self.second)
        if pair is None:
            return None
        parts = [scope.describe([tensor], tensor.shape) for tensor in pair]
        return StoredTensor.cat(parts, dim=-1 if scope.is_bias else -2)

    def write(self, values: Tensor, fields: Fields) -> dict[str, Tensor]:
        """Split the rows."""
        num_rows = values.shape[-2]
        second_rows = self.second_rows(fields) if self.second_rows else num_rows // 2
        first, second = values.tensor_split([num_rows - second_rows], dim=-2)
        return {self.first: first, self.second: second}


@dataclass(frozen=True)
class JoinedConvolutions(TensorRule):
    """A depthwise convolution of [channels, 1, width], stored as several of equal size."""

    names: Sequence[str]

    def read(self, scope: TensorScope) -> StoredTensor | None:
        """Join their channels."""
        parts = []
        for tensor in filter(None, map(scope.take, self.names)):
            *channels, width = tensor.shape
            parts.append(scope.describe([tensor], (prod(channels), 1, width)))
        return StoredTensor.cat(parts) if parts else None

    def write(self, values: Tensor, fields: Fields) -> dict[str, Tensor]:
        """Split the channels."""
        return dict(zip(self.names, values[None].chunk(len(self.names), dim=1), strict=True))


@dataclass(frozen=True)
class StoredInKey(TensorRule):
    """A few 64-bit integers, which go in the metadata so that nothing rounds them."""

    key: str

    def read(self, scope: TensorScope) -> StoredTensor | None:
        """Describe their place in the file's header."""
        gguf = scope.gguf
        array = gguf.metadata.array(gguf.full_key(self.key))
        if len(array.data) != len(array) * torch.int64.itemsize:
            raise gguf.invalid(self.key)
        return StoredTensor.of(
            Extent.dense(gguf.metadata.path, array.offset, torch.int64, [len(array)])
        )

    def write(self, values: Tensor, fields: Fields) -> dict[str, Tensor]:
        """Give no tensor. The caller adds the key."""
        return {}


@dataclass(frozen=True)
class Alternating(TensorRule):
    """A stack of matrices or biases whose outputs come from each of two tensors in turn."""

    even: str
    odd: str

    def read(self, scope: TensorScope) -> StoredTensor | None:
        """Have the layout take a row from each."""
        pair = scope.take_both(self.even, self.odd)
        if pair is None:
            return None
        even, odd = pair
        if (even.shape, even.ggml_type) != (odd.shape, odd.ggml_type):
            raise ValueError("the two differ")
        num_experts, num_outputs, *inputs = even.shape
        return scope.describe(pair, (num_experts, 2 * num_outputs, *inputs))

    def write(self, values: Tensor, fields: Fields) -> dict[str, Tensor]:
        """Take every other output."""
        return {self.even: values[:, ::2], self.odd: values[:, 1::2]}


@dataclass(frozen=True)
class Transposed(TensorRule):
    """A stack of matrices that transformers has as [inputs, outputs]."""

    rule: RuleOrName

    def read(self, scope: TensorScope) -> StoredTensor | None:
        """Swap the last two dimensions."""
        stored = as_rule(self.rule).read(scope)
        return stored and stored.transpose(-2, -1)

    def write(self, values: Tensor, fields: Fields) -> dict[str, Tensor]:
        """Swap the last two dimensions."""
        return as_rule(self.rule).write(values.mT, fields)


@dataclass(frozen=True)
class Reordered(TensorRule):
    """A tensor whose indices along `dim` are stored in another order."""

    rule: RuleOrName
    runs: Callable[[Fields], Sequence[range]]
    """Gives runs of the stored indices, in the model's order."""
    dim: int = 0

    def read(self, scope: TensorScope) -> StoredTensor | None:
        """Cut out each run, and join them."""
        stored = as_rule(self.rule).read(scope)
        if stored is None:
            return None
        runs = self.runs(scope.fields)
        if self.dim >= len(stored.shape) or sum(map(len, runs)) != stored.shape[self.dim]:
            raise ValueError("its size is not the config's")
        parts = [stored.narrow(self.dim, run.start, len(run)) for run in runs]
        return StoredTensor.cat(parts, self.dim)

    def write(self, values: Tensor, fields: Fields) -> dict[str, Tensor]:
        """Put each index where the file has it."""
        stored_indices = torch.tensor([index for run in self.runs(fields) for index in run])
        reordered = values.index_select(self.dim, stored_indices.argsort().to(values.device))
        return as_rule(self.rule).write(reordered, fields)


@dataclass(frozen=True)
class SplitByHead(TensorRule):
    """Latent attention's `kv_b_proj`, stored as two stacks with a matrix for each head.

    The keys' are [latent, key], which is transposed, and the values' are [value, latent].
    """

    keys: str
    values: str

    def read(self, scope: TensorScope) -> StoredTensor | None:
        """Put each head's keys above its values, and the heads one below the other."""
        pair = scope.take_both(self.keys, self.values)
        if pair is None:
            return None
        keys, values = (scope.describe([tensor], tensor.shape) for tensor in pair)
        num_heads = scope.fields["num_attention_heads"]
        if any(len(stack.shape) != 3 or stack.shape[0] != num_heads for stack in (keys, values)):
            raise ValueError("it is not a matrix for each head")
        stacks = [keys.transpose(1, 2).extents[0], values.extents[0]]
        matrices = [stack.select(head) for head in range(num_heads) for stack in stacks]
        return StoredTensor.cat([StoredTensor.of(matrix) for matrix in matrices])

    def write(self, values: Tensor, fields: Fields) -> dict[str, Tensor]:
        """Split each head's rows."""
        heads = values.unflatten(0, (fields["num_attention_heads"], -1))
        key_dim = heads.shape[1] - fields["v_head_dim"]
        return {self.keys: heads[:, :key_dim].mT, self.values: heads[:, key_dim:]}


@dataclass(frozen=True)
class Either(TensorRule):
    """A parameter that files store in one of two ways."""

    usual: RuleOrName
    other: RuleOrName

    def read(self, scope: TensorScope) -> StoredTensor | None:
        """Read whichever the file has. A few have both."""
        usual = as_rule(self.usual).read(scope)
        other = as_rule(self.other).read(scope)
        return usual or other

    def write(self, values: Tensor, fields: Fields) -> dict[str, Tensor]:
        """Write the usual form."""
        return as_rule(self.usual).write(values, fields)
