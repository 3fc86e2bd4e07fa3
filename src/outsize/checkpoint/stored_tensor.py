"""Describes tensors that stay in their files, and rearranges them without reading them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch

Shape = tuple[int, ...]

_TORCH_FUNCTIONS = ("cat", "stack", "chunk", "split", "transpose")
"""The functions of torch that accept a `StoredTensor`."""


def _replaced(values: Shape, dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim + 1 :])


def _inserted(values: Shape, dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim:])


def _removed(values: Shape, dim: int) -> Shape:
    return values[:dim] + values[dim + 1 :]


def _swapped(values: Shape, dim0: int, dim1: int) -> Shape:
    swapped = list(values)
    swapped[dim0] = values[dim1]
    swapped[dim1] = values[dim0]
    return tuple(swapped)


@dataclass(frozen=True, slots=True)
class Extent:
    """A strided view of bytes in one file, which is all or part of a tensor."""

    file: str
    offset: int
    """Where its first element is in the file, in bytes."""
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    """In elements, as in torch."""
    origin: Shape
    """The index of its first element in the whole tensor."""
    pitch: int = 0
    """The bytes from one run to the next in the file, if the gaps between runs are not read.

    The runs are then packed together in memory, and `strides` describe that. It is 0 for an extent
    that is read as one range.
    """

    @classmethod
    def dense(cls, file: str, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> "Extent":
        """Return the extent of a whole tensor that is stored row by row, with no gaps."""
        strides = tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))
        origin = (0,) * len(shape)
        return cls(file, offset, dtype, tuple(shape), strides, origin)

    @property
    def num_bytes(self) -> int:
        """The distance from its first byte to its last, gaps included."""
        if 0 in self.shape:
            return 0
        last_element = 0
        for size, stride in zip(self.shape, self.strides, strict=True):
            last_element += (size - 1) * stride
        return (last_element + 1) * self.dtype.itemsize

    @property
    def run_bytes(self) -> int:
        """The length of each range of the file that is read for it."""
        if self.pitch:
            return max(self.strides) * self.dtype.itemsize
        return self.num_bytes

    @property
    def reads(self) -> tuple[tuple["Extent", int], ...]:
        """The plain extents to read from files, each with its offset among this extent's bytes."""
        return ((self, 0),)

    @property
    def place(self) -> tuple[slice, ...]:
        """The slices that select this extent from the whole tensor."""
        return tuple(
            slice(start, start + size) for start, size in zip(self.origin, self.shape, strict=True)
        )

    def narrow(self, dim: int, start: int, length: int) -> "Extent":
        """Return a part, as `Tensor.narrow` does. It keeps its location in the whole tensor."""
        offset = self.offset + start * self.strides[dim] * self.dtype.itemsize
        shape = _replaced(self.shape, dim, length)
        origin = _replaced(self.origin, dim, self.origin[dim] + start)
        return self._with_geometry(offset, shape, self.strides, origin)

    def select(self, index: int) -> "Extent":
        """Return one index of the first dimension, without that dimension."""
        offset = self.offset + index * self.strides[0] * self.dtype.itemsize
        return self._with_geometry(offset, self.shape[1:], self.strides[1:], self.origin[1:])

    def _with_geometry(self, offset: int, shape: Shape, strides: Shape, origin: Shape) -> "Extent":
        """Return another view of the same stored values. This is faster than `replace`."""
        return Extent(self.file, offset, self.dtype, shape, strides, origin)

    def shifted(self, dim: int, distance: int) -> "Extent":
        """Return the same bytes, located `distance` further along `dim` of the whole tensor."""
        return replace(self, origin=_replaced(self.origin, dim, self.origin[dim] + distance))

    def view(self, data: torch.Tensor) -> torch.Tensor:
        """Return this extent's values, given its bytes at the start of `data`."""
        return data[: self.num_bytes].view(self.dtype).as_strided(self.shape, self.strides)

    def operand(self, data: torch.Tensor) -> Any:
        """Return this extent as `Kernels.prepare` takes it, sharing the memory of `data`."""
        return self.view(data)


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor on disk, as the extents that tile its shape.

    It works with `torch.cat`, `stack`, `chunk`, `split` and `transpose`, so that transformers' own
    rules for old checkpoint layouts can run on it. Any other function raises, so a rule that needs
    the values is never half applied.
    """

    shape: Shape
    extents: tuple[Extent, ...]

    @classmethod
    def of(cls, extent: Extent) -> "StoredTensor":
        """Return the tensor that consists of one extent."""
        return cls(extent.shape, (extent,))

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function.__name__ not in _TORCH_FUNCTIONS:
            raise NotImplementedError(f"torch.{function.__name__} needs the values")
        method = getattr(cls, function.__name__)
        return method(*args, **(kwargs or {}))

    @staticmethod
    def cat(parts: Sequence["StoredTensor"], dim: int = 0) -> "StoredTensor":
        """Join tensors along an existing dimension, as `torch.cat` does."""
        first_shape = parts[0].shape
        dim %= len(first_shape)
        extents: list[Extent] = []
        size = 0
        for part in parts:
            if _removed(part.shape, dim) != _removed(first_shape, dim):
                raise ValueError(
                    f"parts of shapes {list(first_shape)} and {list(part.shape)} do not join"
                )
            extents.extend(extent.shifted(dim, size) for extent in part.extents)
            size += part.shape[dim]
        return StoredTensor(_replaced(first_shape, dim, size), tuple(extents))

    @staticmethod
    def stack(parts: Sequence["StoredTensor"], dim: int = 0) -> "StoredTensor":
        """Join tensors along a new dimension, as `torch.stack` does."""
        return StoredTensor.cat([part._unsqueeze(dim) for part in parts], dim)

    def _unsqueeze(self, dim: int) -> "StoredTensor":
        extents = tuple(
            replace(
                extent,
                shape=_inserted(extent.shape, dim, 1),
                strides=_inserted(extent.strides, dim, 0),
                origin=_inserted(extent.origin, dim, 0),
            )
            for extent in self.extents
        )
        return StoredTensor(_inserted(self.shape, dim, 1), extents)

    def narrow(self, dim: int, start: int, length: int) -> "StoredTensor":
        """Return `length` indices of `dim` from `start` on, as `Tensor.narrow` does."""
        dim %= len(self.shape)
        extents = []
        for extent in self.extents:
            extent_start = extent.origin[dim]
            overlap_start = max(start, extent_start)
            overlap_stop = min(start + length, extent_start + extent.shape[dim])
            if overlap_start < overlap_stop:
                part = extent.narrow(
                    dim, overlap_start - extent_start, overlap_stop - overlap_start
                )
                extents.append(part.shifted(dim, -start))
        return StoredTensor(_replaced(self.shape, dim, length), tuple(extents))

    def split(self, sizes: Sequence[int], dim: int = 0) -> list["StoredTensor"]:
        """Cut `dim` into parts of the given sizes, as `torch.split` does."""
        if sum(sizes) != self.shape[dim]:
            raise ValueError(f"shape {list(self.shape)} does not split into {list(sizes)}")
        parts = []
        start = 0
        for size in sizes:
            parts.append(self.narrow(dim, start, size))
            start += size
        return parts

    def chunk(self, chunks: int, dim: int = 0) -> list["StoredTensor"]:
        """Cut `dim` into equal parts. Unlike `torch.chunk`, it raises if they cannot be equal."""
        return self.split([self.shape[dim] // chunks] * chunks, dim)

    def transpose(self, dim0: int, dim1: int) -> "StoredTensor":
        """Swap two dimensions, as `Tensor.transpose` does."""
        dim0 %= len(self.shape)
        dim1 %= len(self.shape)
        extents = tuple(
            replace(
                extent,
                shape=_swapped(extent.shape, dim0, dim1),
                strides=_swapped(extent.strides, dim0, dim1),
                origin=_swapped(extent.origin, dim0, dim1),
            )
            for extent in self.extents
        )
        return StoredTensor(_swapped(self.shape, dim0, dim1), extents)

    def contiguous(self) -> "StoredTensor":
        """Return this tensor as it is. transformers' rules call this after a transpose."""
        return self

    def boxes(self, first: int, count: int) -> Iterator[tuple["StoredTensor", slice]]:
        """Cover `count` values of the flattened tensor, from `first` on, with a few rectangles.

        Each comes with the slice of those `count` values that it holds.
        """
        num_covered = 0
        while num_covered < count:
            box = self._largest_box(first + num_covered, count - num_covered)
            num_values = prod(box.shape)
            yield box, slice(num_covered, num_covered + num_values)
            num_covered += num_values

    def _largest_box(self, first: int, max_values: int) -> "StoredTensor":
        """Return the largest rectangle that is a run of the flattened tensor from `first` on."""
        box = self
        for dim, size in enumerate(self.shape):
            values_per_index = prod(self.shape[dim + 1 :])
            index, values_before = divmod(first % (size * values_per_index), values_per_index)
            if values_before == 0 and max_values >= values_per_index:
                length = min(max_values // values_per_index, size - index)
                return box.narrow(dim, index, length)
            box = box.narrow(dim, index, 1)
        return box


def files_of(tensors: Iterable[StoredTensor]) -> set[str]:
    """Return the paths of all the files that these tensors are read from."""
    paths: set[str] = set()
    for tensor in tensors:
        for extent in tensor.extents:
            paths.update(raw.file for raw, _ in extent.reads)
    return paths
