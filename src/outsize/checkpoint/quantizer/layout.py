"""Where quantized tensors lie in a file, real or imagined."""

from collections.abc import Mapping
from math import lcm, prod
from typing import NamedTuple

import torch

from outsize.checkpoint.ggml_blocks import FORMATS, BlockLayout
from outsize.checkpoint.quantizer.scheme import MatrixKind, QuantScheme
from outsize.checkpoint.random_weights import random_file
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.checkpoint.weight_files import ALIGNMENT


class PlacedTensor(NamedTuple):
    """A tensor in blocks. A `transposed` one is stored with its last two dimensions swapped, inputs last."""

    format: str
    shape: tuple[int, ...]
    transposed: bool
    offset: int

    @property
    def num_bytes(self) -> int:
        return prod(self.shape) // FORMATS[self.format].values * FORMATS[self.format].num_bytes

    def tensor(self, file: str) -> StoredTensor:
        *lead, rows, columns = self.shape
        stored = (*lead, columns, rows) if self.transposed else self.shape
        tensor = BlockLayout(
            FORMATS[self.format], (prod(stored[:-1]), stored[-1]), (file, self.offset)
        ).tensor(stored)
        return tensor.transpose(-2, -1) if self.transposed else tensor


def _rounded_up(offset: int, unit: int) -> int:
    return -(-offset // unit) * unit


def cache_layout(
    tensors: Mapping[str, StoredTensor], kinds: Mapping[str, MatrixKind], scheme: QuantScheme
) -> dict[str, PlacedTensor]:
    """In the order of `kinds`, each on a page of its own after the header's. Tied ones share a place."""
    places: dict[tuple[StoredTensor, MatrixKind], PlacedTensor] = {}
    layout, offset = {}, ALIGNMENT
    for name, kind in kinds.items():
        if format := scheme.format_of(kind, (source := tensors[name]).shape):
            if (source, kind) not in places:
                places[source, kind] = placed = PlacedTensor(
                    format.name, source.shape, kind.transposed, offset
                )
                offset = _rounded_up(offset + placed.num_bytes, ALIGNMENT)
            layout[name] = places[source, kind]
    return layout


def random_layout(
    shapes: Mapping[str, tuple[int, ...]],
    dtype: torch.dtype,
    kinds: Mapping[str, MatrixKind],
    scheme: QuantScheme | None,
) -> dict[str, StoredTensor]:
    """Places tensors one after another, where `RandomFiles` has values or whole blocks."""
    tensors, offset = {}, 0
    for name, shape in shapes.items():
        if scheme and name in kinds and (format := scheme.format_of(kinds[name], shape)):
            offset = _rounded_up(offset, lcm(format.num_bytes, 16))
            tensors[name] = PlacedTensor(format.name, shape, kinds[name].transposed, offset).tensor(
                random_file(format.name)
            )
        else:
            offset = _rounded_up(offset, dtype.itemsize)
            tensors[name] = StoredTensor.of(Extent.dense(random_file(), offset, dtype, shape))
        offset += tensors[name].extents[0].num_bytes
    return tensors
