"""Cuts weights into slabs: the unit that is placed, read and multiplied."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import lcm

from outsize.checkpoint.quant_layout import PackedExtent
from outsize.checkpoint.stored_tensor import Extent, StoredTensor

_ROW_MULTIPLE = 16  # keeps slab edges on whole vectors and tensor-core tiles


@dataclass(frozen=True, eq=False, slots=True)
class SlabMatrix:
    """A 2-D weight, or one expert of a 3-D one. Each slab is an extent that one read can fetch."""

    shape: tuple[int, int]
    slabs: tuple[Extent, ...]


def cut(extent: Extent, slab_bytes: int) -> Iterator[Extent]:
    """Even parts of at most `slab_bytes` (or one stored row), in file order."""
    if extent.num_bytes <= slab_bytes or max(extent.shape, default=1) == 1:
        yield extent
        return
    dim = max(
        (d for d, size in enumerate(extent.shape) if size > 1), key=extent.strides.__getitem__
    )
    size = extent.shape[dim]
    most, least = max(1, slab_bytes // (extent.strides[dim] * extent.dtype.itemsize)), 1
    if isinstance(extent, PackedExtent):
        rows, columns = extent.packing.step
        width, stride = extent.packing.shape[1], extent.strides[dim]
        least = rows if stride == width else columns if stride < width else 1
        most = max(least, slab_bytes * size // extent.num_bytes)
    multiple = lcm(least, _ROW_MULTIPLE) if most >= lcm(least, _ROW_MULTIPLE) else least
    count = -(-size // (most // multiple * multiple))
    step = -(-size // (count * multiple)) * multiple
    for start in range(0, size, step):
        part = extent.narrow(dim, start, min(step, size - start))
        yield from cut(part, slab_bytes) if step == 1 and len(part.shape) > 2 else [part]


def _cut_without_gaps(extent: Extent, slab_bytes: int) -> Iterator[Extent]:
    """Some columns of a matrix are a short run from each row, and what lies between is neither read nor held."""
    outer = int(extent.strides[1] > extent.strides[0])
    stride, width = extent.strides[outer], extent.shape[1 - outer]
    if extent.strides[1 - outer] != 1 or stride <= width or isinstance(extent, PackedExtent):
        return cut(extent, slab_bytes)
    strides, pitch = (1, width) if outer else (width, 1), stride * extent.dtype.itemsize
    return (
        replace(slab, strides=strides, pitch=pitch)
        for slab in cut(extent, slab_bytes // width * stride)
    )


def matrices(
    tensor: StoredTensor, slab_bytes: int, *, is_slice: bool = False
) -> tuple[SlabMatrix, ...]:
    """The one matrix of a 2-D tensor, or one for each index of a 3-D tensor's first dimension."""
    groups = [list(tensor.extents)]
    if len(tensor.shape) == 3:
        groups = [[] for _ in range(tensor.shape[0])]
        for extent in tensor.extents:
            for index in range(extent.shape[0]):
                groups[extent.origin[0] + index].append(extent.select(index))
    shape, slabs = (tensor.shape[-2], tensor.shape[-1]), _cut_without_gaps if is_slice else cut
    return tuple(
        SlabMatrix(shape, tuple(slab for part in group for slab in slabs(part, slab_bytes)))
        for group in groups
    )


def join(first: Extent, second: Extent) -> Extent | None:
    """One extent for two slabs of a matrix, if `second` takes up exactly where `first` ends."""
    (raw, _), *others = first.reads
    if second.reads[0][0].offset == raw.offset + raw.num_bytes and not raw.pitch and not others:
        for dim in range(2):
            shape = (
                first.shape[0] + second.shape[0] * (1 - dim),
                first.shape[1] + second.shape[1] * dim,
            )
            joined = replace(first, shape=shape)
            if joined.narrow(dim, first.shape[dim], second.shape[dim]) == second:
                return joined
    return None
