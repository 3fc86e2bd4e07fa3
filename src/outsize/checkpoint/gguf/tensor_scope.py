"""Hands the rules a layer's tensors by their short names, and describes how to decode them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from math import prod

from torch import Tensor

from outsize.checkpoint.ggml_blocks import BlockLayout
from outsize.checkpoint.gguf.description import Fields, GgufDescription
from outsize.checkpoint.gguf.header import GgufTensor
from outsize.checkpoint.stored_tensor import Extent, Shape, StoredTensor
from outsize.errors import InputError


def bias_name(weight_name: str) -> str:
    """Return the name of the bias that goes with a `.weight`."""
    return weight_name.removesuffix(".weight") + ".bias"


@dataclass(frozen=True)
class TensorScope:
    """The tensors of one layer, or of the model's top level, as one rule sees them."""

    gguf: GgufDescription
    fields: Fields
    prefix: str
    is_bias: bool = False
    """Whether a name that ends in `.weight` stands for the bias beside it."""
    claimed: Collection[str] = ()
    """Names that a rule has for itself, although they look like a quantized matrix's scales."""
    taken: list[GgufTensor] = field(default_factory=list, init=False)

    def _full_name(self, name: str) -> str:
        return self.prefix + (bias_name(name) if self.is_bias else name)

    def take(self, name: str) -> GgufTensor | None:
        """Return a tensor if the file has it, and note that it has a use."""
        tensor = self.gguf.tensors.get(self._full_name(name))
        if tensor:
            self.gguf.used.add(tensor.name)
            self.taken.append(tensor)
        return tensor

    def take_both(self, first: str, second: str) -> tuple[GgufTensor, GgufTensor] | None:
        """Return two tensors that go together, or None if the file has neither."""
        first_tensor = self.take(first)
        second_tensor = self.take(second)
        if first_tensor and second_tensor:
            return first_tensor, second_tensor
        if present := first_tensor or second_tensor:
            absent = self._full_name(second if first_tensor else first)
            raise InputError(f"{present.file} has {present.name}, and the model lacks {absent}.")
        return None

    def describe(
        self,
        tensors: Sequence[GgufTensor],
        shape: Shape,
        *,
        head_rows: int = 0,
        restore: Callable[[Tensor], Tensor] | None = None,
    ) -> StoredTensor:
        """Return a tensor of `shape` with rows from each of `tensors` in turn.

        The other arguments are `BlockLayout`'s.
        """
        first = tensors[0]
        dtype = first.format.dtype
        moves_rows = len(tensors) > 1 or head_rows
        scales = self._take_scales(first) if len(tensors) == 1 else None
        if dtype and not (moves_rows or restore or scales):
            return StoredTensor.of(Extent.dense(first.file, first.offset, dtype, shape))

        # Only rows can be moved, so each value of a bias is read as a row.
        is_column = moves_rows and first.name.endswith(".bias")
        stored_shape = (*shape, 1) if is_column else shape
        if stored_shape[-1] % first.format.num_values:
            raise first.misshapen()
        layout = BlockLayout(
            first.format,
            (prod(stored_shape[:-1]), stored_shape[-1]),
            *[(tensor.file, tensor.offset) for tensor in tensors],
            head_rows=head_rows,
            restore=restore,
            scales=scales,
        )
        stored = layout.tensor(stored_shape)
        return _without_last_dimension(stored) if is_column else stored

    def _take_scales(self, weight: GgufTensor) -> Extent | None:
        """Return what multiplies a matrix, or each of a stack, as NVFP4 and FP8 files have it."""
        stem = weight.name.removesuffix(".weight")
        # This one is for hardware that rounds the inputs to the same format. outsize does not.
        self.gguf.used.add(f"{stem}.input_scale")
        scales = self.gguf.tensors.get(f"{stem}.scale")
        if scales is None or scales.name.removeprefix(self.prefix) in self.claimed:
            return None
        num_matrices = prod(weight.shape[:-2])
        if scales.format.dtype is None or prod(scales.shape) not in (1, num_matrices):
            raise scales.misshapen()
        self.gguf.used.add(scales.name)
        return Extent.dense(scales.file, scales.offset, scales.format.dtype, scales.shape)


def _without_last_dimension(column: StoredTensor) -> StoredTensor:
    # Only a first dimension can be dropped, so the one of size 1 goes there, and the rest go back.
    (extent,) = column.transpose(0, -1).extents
    return StoredTensor.of(extent.select(0)).transpose(0, -1)
