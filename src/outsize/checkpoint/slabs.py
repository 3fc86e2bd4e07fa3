"""Cuts weights into slabs: the pieces that are assigned a tier, read and multiplied."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import lcm

from outsize.checkpoint.quant_layout import PackedExtent
from outsize.checkpoint.stored_order import Permutation, in_stored_order
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.utils.integers import ceil_div, round_down, round_up

_ROW_MULTIPLE = 16
"""Keeps the edges of slabs on whole vectors and tensor-core tiles."""


@dataclass(frozen=True, eq=False, slots=True)
class SlabMatrix:
    """A 2-D weight, or one expert of a 3-D one. Each slab is an extent that one read can fetch."""

    shape: tuple[int, int]
    slabs: tuple[Extent, ...]
    permutation: Permutation | None = None
    """Set if the slabs make up the matrix with its rows or columns in another order."""


def cut(extent: Extent, slab_bytes: int) -> Iterator[Extent]:
    """Cut an extent into even parts of at most `slab_bytes` (or one stored row), in file order."""
    is_one_value = max(extent.shape, default=1) == 1
    if extent.num_bytes <= slab_bytes or is_one_value:
        yield extent
        return
    dim = _outermost_dim(extent)
    size = extent.shape[dim]
    slab_length = _slab_length(extent, dim, slab_bytes)
    for start in range(0, size, slab_length):
        part = extent.narrow(dim, start, min(slab_length, size - start))
        if slab_length == 1 and len(part.shape) > 2:  # One matrix of a stack may be too large.
            yield from cut(part, slab_bytes)
        else:
            yield part


def _outermost_dim(extent: Extent) -> int:
    """Return the dimension with the largest stride, among those that can be cut."""
    dims = [dim for dim, size in enumerate(extent.shape) if size > 1]
    return max(dims, key=lambda dim: extent.strides[dim])


def _slab_length(extent: Extent, dim: int, slab_bytes: int) -> int:
    """Return how many indices of `dim` go in each slab."""
    size = extent.shape[dim]
    if isinstance(extent, PackedExtent):
        min_length = extent.min_length(dim)
        max_length = max(min_length, slab_bytes * size // extent.num_bytes)
    else:
        min_length = 1
        max_length = max(1, slab_bytes // (extent.strides[dim] * extent.dtype.itemsize))
    multiple = lcm(min_length, _ROW_MULTIPLE)
    if multiple > max_length:
        multiple = min_length
    num_slabs = ceil_div(size, round_down(max_length, multiple))
    return round_up(ceil_div(size, num_slabs), multiple)


def _cut_without_gaps(extent: Extent, slab_bytes: int) -> Iterator[Extent]:
    """Cut some columns of a matrix into slabs that neither read nor hold the other columns."""
    is_transposed = extent.strides[1] > extent.strides[0]
    outer_dim = 1 if is_transposed else 0
    inner_dim = 1 - outer_dim
    stride = extent.strides[outer_dim]
    width = extent.shape[inner_dim]
    has_gaps = extent.strides[inner_dim] == 1 and stride > width
    if not has_gaps or isinstance(extent, PackedExtent):  # A packed one skips its gaps itself.
        yield from cut(extent, slab_bytes)
        return
    strides_in_memory = (1, width) if is_transposed else (width, 1)
    slab_bytes_with_gaps = slab_bytes // width * stride
    for slab in cut(extent, slab_bytes_with_gaps):
        yield replace(slab, strides=strides_in_memory, pitch=stride * extent.dtype.itemsize)


def matrices(
    tensor: StoredTensor, slab_bytes: int, *, is_slice: bool = False
) -> tuple[SlabMatrix, ...]:
    """Cut a 2-D tensor into one matrix of slabs, or a 3-D tensor into one for each expert.

    `is_slice` says that the tensor is one rank's share, so the rest of each row is to be skipped.
    """
    cut_extent = _cut_without_gaps if is_slice else cut
    shape = (tensor.shape[-2], tensor.shape[-1])
    slab_matrices = []
    for model_extents in _extents_by_matrix(tensor):
        extents: Sequence[Extent] = model_extents
        permutation = None
        if len(tensor.shape) == 2:  # Experts are multiplied in other ways, which permute nothing.
            extents, permutation = in_stored_order(extents, shape)
        slabs: list[Extent] = []
        for extent in extents:
            slabs.extend(cut_extent(extent, slab_bytes))
        slab_matrices.append(SlabMatrix(shape, tuple(slabs), permutation))
    return tuple(slab_matrices)


def _extents_by_matrix(tensor: StoredTensor) -> list[list[Extent]]:
    """Return the 2-D extents of each matrix in a 2-D or 3-D tensor."""
    if len(tensor.shape) != 3:
        return [list(tensor.extents)]
    by_matrix: list[list[Extent]] = [[] for _ in range(tensor.shape[0])]
    for extent in tensor.extents:
        for index in range(extent.shape[0]):
            by_matrix[extent.origin[0] + index].append(extent.select(index))
    return by_matrix


def join(first: Extent, second: Extent) -> Extent | None:
    """Return one extent for two slabs of a matrix, if `second` starts just where `first` ends."""
    first_read, _ = first.reads[0]
    second_read, _ = second.reads[0]
    is_one_range = len(first.reads) == 1 and not first_read.pitch
    if not is_one_range or second_read.offset != first_read.offset + first_read.num_bytes:
        return None
    rows, columns = first.shape
    one_below_the_other = (rows + second.shape[0], columns)
    side_by_side = (rows, columns + second.shape[1])
    for dim, shape in enumerate((one_below_the_other, side_by_side)):
        joined = replace(first, shape=shape)
        if joined.narrow(dim, first.shape[dim], second.shape[dim]) == second:
            return joined
    return None
