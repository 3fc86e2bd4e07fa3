"""Tensors that stay in their files, and the rearranging that can be done without reading them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch

Shape = tuple[int, ...]


def _put(values: Shape, dim: int, *new: int) -> Shape:
    return values[:dim] + new + values[dim + 1 :]


def _swap(values: Shape, a: int, b: int) -> Shape:
    return _put(_put(values, a, values[b]), b, values[a])


@dataclass(frozen=True, slots=True)
class Extent:
    """A strided view of bytes in one file, and where it lies in the tensor that it is part of."""

    file: str
    offset: int
    dtype: torch.dtype
    shape: Shape
    strides: Shape  # in elements
    origin: Shape
    pitch: int = 0
    """Of a slab whose runs are packed together as they are read: the bytes from one to the next in the file."""

    @classmethod
    def dense(cls, file: str, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> "Extent":
        strides = tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return cls(file, offset, dtype, tuple(shape), strides, (0,) * len(shape))

    @property
    def num_bytes(self) -> int:
        """From the first byte to the last, gaps included."""
        last = sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        return 0 if 0 in self.shape else (last + 1) * self.dtype.itemsize

    @property
    def reads(self) -> tuple[tuple["Extent", int], ...]:
        """What has to be read from files, and where each goes among this extent's bytes."""
        return ((self, 0),)

    @property
    def place(self) -> tuple[slice, ...]:
        """An index of this part in the whole tensor."""
        return tuple(slice(at, at + size) for at, size in zip(self.origin, self.shape, strict=True))

    def narrow(self, dim: int, start: int, length: int) -> "Extent":
        """Like `Tensor.narrow`. The part keeps its place in the whole tensor."""
        offset = self.offset + start * self.strides[dim] * self.dtype.itemsize
        origin = _put(self.origin, dim, self.origin[dim] + start)
        return self._viewed(offset, _put(self.shape, dim, length), self.strides, origin)

    def select(self, index: int) -> "Extent":
        """Like indexing the first dimension."""
        offset = self.offset + index * self.strides[0] * self.dtype.itemsize
        return self._viewed(offset, self.shape[1:], self.strides[1:], self.origin[1:])

    def _viewed(self, offset: int, shape: Shape, strides: Shape, origin: Shape) -> "Extent":
        return Extent(self.file, offset, self.dtype, shape, strides, origin)

    def moved(self, dim: int, distance: int) -> "Extent":
        return replace(self, origin=_put(self.origin, dim, self.origin[dim] + distance))

    def view(self, data: torch.Tensor) -> torch.Tensor:
        """This extent's values, given bytes that start at its offset."""
        return data[: self.num_bytes].view(self.dtype).as_strided(self.shape, self.strides)

    def operand(self, data: torch.Tensor) -> Any:
        """The same, as `Kernels.prepare` takes them. It shares the memory."""
        return self.view(data)


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """Extents that tile a shape.

    It answers `torch.cat`, `stack`, `chunk`, `split` and `transpose`, so that transformers' own rules for old
    checkpoint layouts can run on it. Anything else raises, so a rule that needs the values is never half applied.
    """

    shape: Shape
    extents: tuple[Extent, ...]

    @classmethod
    def of(cls, extent: Extent) -> "StoredTensor":
        return cls(extent.shape, (extent,))

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function.__name__ not in ("cat", "stack", "chunk", "split", "transpose"):
            raise NotImplementedError(f"torch.{function.__name__} needs the values")
        return getattr(cls, function.__name__)(*args, **(kwargs or {}))

    @staticmethod
    def cat(parts: Sequence["StoredTensor"], dim: int = 0) -> "StoredTensor":
        dim %= len(parts[0].shape)
        extents, size = [], 0
        for part in parts:
            if _put(part.shape, dim) != _put(parts[0].shape, dim):
                raise ValueError(
                    f"parts of shapes {list(parts[0].shape)} and {list(part.shape)} do not join"
                )
            extents += [extent.moved(dim, size) for extent in part.extents]
            size += part.shape[dim]
        return StoredTensor(_put(parts[0].shape, dim, size), tuple(extents))

    @staticmethod
    def stack(parts: Sequence["StoredTensor"], dim: int = 0) -> "StoredTensor":
        return StoredTensor.cat([part._unsqueeze(dim) for part in parts], dim)

    def _unsqueeze(self, dim: int) -> "StoredTensor":
        def insert(values: Shape, value: int) -> Shape:
            return (*values[:dim], value, *values[dim:])

        extents = (
            replace(
                e,
                shape=insert(e.shape, 1),
                strides=insert(e.strides, 0),
                origin=insert(e.origin, 0),
            )
            for e in self.extents
        )
        return StoredTensor(insert(self.shape, 1), tuple(extents))

    def narrow(self, dim: int, start: int, length: int) -> "StoredTensor":
        dim %= len(self.shape)
        extents = []
        for extent in self.extents:
            first = max(start, extent.origin[dim])
            stop = min(start + length, extent.origin[dim] + extent.shape[dim])
            if first < stop:
                extents.append(
                    extent.narrow(dim, first - extent.origin[dim], stop - first).moved(dim, -start)
                )
        return StoredTensor(_put(self.shape, dim, length), tuple(extents))

    def boxes(self, first: int, count: int) -> Iterator[tuple["StoredTensor", slice]]:
        """A run of values, counted row by row, as a few rectangular parts, each with its stretch of the run."""
        done = 0
        while done < count:
            box, size = self, 1
            for dim in range(len(self.shape)):
                size = prod(self.shape[dim + 1 :])
                index, rest = divmod((first + done) % (size * self.shape[dim]), size)
                length = 0 if rest else min((count - done) // size, self.shape[dim] - index)
                box = box.narrow(dim, index, max(1, length))
                if length:
                    size *= length
                    break
            yield box, slice(done, done + size)
            done += size

    def split(self, sizes: Sequence[int], dim: int = 0) -> list["StoredTensor"]:
        if sum(sizes) != self.shape[dim]:
            raise ValueError(f"shape {list(self.shape)} does not split into {list(sizes)}")
        return [self.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes)]

    def chunk(self, chunks: int, dim: int = 0) -> list["StoredTensor"]:
        return self.split([self.shape[dim] // chunks] * chunks, dim)

    def transpose(self, dim0: int, dim1: int) -> "StoredTensor":
        dims = dim0 % len(self.shape), dim1 % len(self.shape)
        extents = (
            replace(
                e,
                shape=_swap(e.shape, *dims),
                strides=_swap(e.strides, *dims),
                origin=_swap(e.origin, *dims),
            )
            for e in self.extents
        )
        return StoredTensor(_swap(self.shape, *dims), tuple(extents))

    def contiguous(self) -> "StoredTensor":
        return self


def files_of(tensors: Iterable[StoredTensor]) -> set[str]:
    return {raw.file for tensor in tensors for extent in tensor.extents for raw, _ in extent.reads}
