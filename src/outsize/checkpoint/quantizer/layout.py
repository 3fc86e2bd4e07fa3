"""Gives each quantized tensor its location in a cache file, or in a file of random weights."""

from collections.abc import Mapping
from math import lcm, prod
from typing import NamedTuple

import torch

from outsize.checkpoint.ggml_blocks import FORMATS, BlockLayout
from outsize.checkpoint.quantizer.scheme import MatrixKind, QuantScheme
from outsize.checkpoint.random_weights import random_file
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.checkpoint.weight_files import ALIGNMENT
from outsize.utils.integers import round_up

_RANDOM_BLOCKS_ALIGNMENT_BYTES = 16


class PlacedTensor(NamedTuple):
    """A tensor in a block format, at an offset of some file. Cache files store these fields."""

    format: str
    shape: tuple[int, ...]
    """As the model has it."""
    transposed: bool
    """Whether it is stored with its last two dimensions swapped, which puts its inputs last."""
    offset: int

    @property
    def num_bytes(self) -> int:
        """Its size in the file."""
        return FORMATS[self.format].stored_bytes(prod(self.shape))

    def tensor(self, file: str) -> StoredTensor:
        """Return it as a tensor of `shape` that is read from `file`."""
        *stack_dims, rows, columns = self.shape
        stored_shape = (*stack_dims, columns, rows) if self.transposed else self.shape
        matrix_shape = (prod(stored_shape[:-1]), stored_shape[-1])
        layout = BlockLayout(FORMATS[self.format], matrix_shape, (file, self.offset))
        return self.swap_if_transposed(layout.tensor(stored_shape))

    def swap_if_transposed(self, tensor: StoredTensor) -> StoredTensor:
        """Turn a tensor from the model's order of dimensions to the file's, or back."""
        return tensor.transpose(-2, -1) if self.transposed else tensor


def cache_layout(
    tensors: Mapping[str, StoredTensor], kinds: Mapping[str, MatrixKind], scheme: QuantScheme
) -> dict[str, PlacedTensor]:
    """Return where a cache file has each matrix that `scheme` quantizes.

    They are in the order of `kinds`, and each starts on a new page. Tied ones share a location.
    """
    layout = {}
    placed_by_source: dict[tuple[StoredTensor, MatrixKind], PlacedTensor] = {}
    offset = ALIGNMENT  # The first page is the header's.
    for name, kind in kinds.items():
        source = tensors[name]
        block_format = scheme.format_of(name, kind, source.shape)
        if block_format is None:
            continue
        if (source, kind) not in placed_by_source:
            placed = PlacedTensor(block_format.name, source.shape, kind.transposed, offset)
            placed_by_source[source, kind] = placed
            offset = round_up(offset + placed.num_bytes, ALIGNMENT)
        layout[name] = placed_by_source[source, kind]
    return layout


def random_layout(
    shapes: Mapping[str, tuple[int, ...]],
    dtype: torch.dtype,
    kinds: Mapping[str, MatrixKind],
    scheme: QuantScheme | None,
) -> dict[str, StoredTensor]:
    """Return tensors of these shapes that `RandomFiles` can read, one after another.

    Each starts where the pattern of its imaginary file has a whole value or a whole block.
    """
    tensors = {}
    offset = 0
    for name, shape in shapes.items():
        block_format = None
        if scheme and name in kinds:
            block_format = scheme.format_of(name, kinds[name], shape)
        if block_format is None:
            offset = round_up(offset, dtype.itemsize)
            tensor = StoredTensor.of(Extent.dense(random_file(), offset, dtype, shape))
        else:
            offset = round_up(offset, lcm(block_format.num_bytes, _RANDOM_BLOCKS_ALIGNMENT_BYTES))
            placed = PlacedTensor(block_format.name, shape, kinds[name].transposed, offset)
            tensor = placed.tensor(random_file(block_format.name))
        tensors[name] = tensor
        offset += tensor.extents[0].num_bytes
    return tensors
