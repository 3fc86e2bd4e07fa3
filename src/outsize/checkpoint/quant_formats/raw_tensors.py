"""A checkpoint's tensors as the quantizing library left them, checked as a reader takes each."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import IO, NamedTuple

import torch

from outsize.checkpoint.quant_formats.quant_config import ONE_GROUP, join_with_or
from outsize.checkpoint.quant_formats.quant_grid import WORD_BITS, NumberEncoding, QuantGrid, Span
from outsize.checkpoint.stored_tensor import Extent
from outsize.errors import InputError
from outsize.utils.integers import ceil_div

WORD_DTYPES = (torch.int32,)
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)

ShapePattern = Sequence[int | None]
"""A shape in which None stands for any size."""

ANY_MATRIX = (None, None)


def num_words(num_fields: int, bits: int) -> int:
    """Return how many 32-bit words hold `num_fields` numbers of `bits` bits."""
    return ceil_div(num_fields * bits, WORD_BITS)


def reshaped(extent: Extent, *shape: int) -> Extent:
    """Return a dense extent's values in another shape."""
    return Extent.dense(extent.file, extent.offset, extent.dtype, shape)


class UsedGroupIndex(NamedTuple):
    """A `g_idx` that decoding follows, to find each input's group."""

    key: str
    extent: Extent
    num_groups: int


class IgnoredGroupIndex(NamedTuple):
    """A `g_idx` that is not followed, since the config says that the groups are in plain order."""

    key: str
    extent: Extent
    group_size: int


class RawTensors:
    """The tensors of the checkpoint `model`, from which a reader takes those that it combines.

    `open_file` opens the file of an extent, which may still be on the hub.
    """

    def __init__(
        self, model: str, extents: Mapping[str, Extent], open_file: Callable[[str], IO[bytes]]
    ) -> None:
        self.model = model
        self._open_file = open_file
        self.remaining = dict(extents)
        """Those that no matrix has taken."""
        self.used_group_indices: list[UsedGroupIndex] = []
        self.ignored_group_indices: list[IgnoredGroupIndex] = []

    def stems(self, *suffixes: str) -> list[str]:
        """Return the remaining keys that end in any of `suffixes`, without it, each once."""
        stems = []
        for key in self.remaining:
            stems += [key.removesuffix(suffix) for suffix in suffixes if key.endswith(suffix)]
        return list(dict.fromkeys(stems))

    def discard(self, key: str) -> None:
        """Remove a tensor that is not needed, if it is there."""
        self.remaining.pop(key, None)

    def take(self, key: str, dtypes: Sequence[torch.dtype], *shapes: ShapePattern) -> Extent:
        """Remove and return a dense tensor with one of `dtypes`, and one of any `shapes` given."""
        extent = self.remaining.pop(key, None)
        if extent is None:
            raise InputError(
                f"{self.model} lacks the tensor {key}, which its quantization calls for."
            )
        if extent.dtype not in dtypes:
            raise InputError(
                f"{extent.file} stores {key} as {join_with_or([extent.dtype])}; "
                f"its quantization calls for {join_with_or(dtypes)}."
            )
        if not extent.num_bytes or not _is_dense(extent):
            raise InputError(
                f"{extent.file} stores {key} empty or out of order, so it cannot be read in place."
            )
        if shapes and not any(_matches(extent.shape, pattern) for pattern in shapes):
            raise shape_error(key, extent, shapes)
        return extent

    def is_local(self, extent: Extent) -> bool:
        """Return whether a tensor's file has been downloaded."""
        return Path(extent.file).exists()

    def read_start(self, extent: Extent, max_bytes: int) -> bytes:
        """Return the first bytes of a dense tensor."""
        with self._open_file(extent.file) as file:
            file.seek(extent.offset)
            return file.read(min(extent.num_bytes, max_bytes))

    def take_group_index(self, key: str, num_inputs: int, num_groups: int) -> Extent:
        """Take a `g_idx` that decoding will follow, and note it so that its values are checked."""
        extent = self.take(key, WORD_DTYPES, [num_inputs])
        self.used_group_indices.append(UsedGroupIndex(key, extent, num_groups))
        return extent

    def ignore_group_index(self, key: str, num_inputs: int, group_size: int) -> None:
        """Take a `g_idx` that should be in plain order, and note it so that this is checked."""
        extent = self.take(key, (*WORD_DTYPES, torch.int64), [num_inputs])
        self.ignored_group_indices.append(IgnoredGroupIndex(key, extent, group_size))


def shape_error(key: str, extent: Extent, shapes: Sequence[ShapePattern]) -> InputError:
    """Return the error to raise for a tensor that has none of `shapes`."""
    descriptions = [str(list(shape)).replace("None", "any") for shape in shapes]
    return InputError(
        f"{key} has shape {list(extent.shape)} in {extent.file}, "
        f"but its quantization calls for {join_with_or(dict.fromkeys(descriptions))}."
    )


def fit_grid(
    key: str, extent: Extent, matrix_shape: Sequence[int], spans: Sequence[Span]
) -> QuantGrid:
    """Return a matrix's scales or zeros as a grid, with the first of `spans` that their shape fits.

    One number for each row may be stored as a vector, and one for the matrix as a scalar.
    """
    stored_shape = extent.shape + (1,) * (2 - len(extent.shape))
    is_exponent = extent.dtype in EXPONENT_DTYPES
    encoding = NumberEncoding.EXPONENT if is_exponent else NumberEncoding.PLAIN
    grid_shapes = []
    for span in spans:
        grid_shape = (ceil_div(matrix_shape[0], span[0]), ceil_div(matrix_shape[1], span[1]))
        if grid_shape == stored_shape:
            return QuantGrid(reshaped(extent, *stored_shape), span, encoding=encoding)
        grid_shapes.append(grid_shape)
    raise shape_error(key, extent, grid_shapes)


def fit_group_size(key: str, zeros: Extent, num_inputs: int, sizes: Sequence[int]) -> int:
    """Return the first of the group `sizes` that makes as many groups as `zeros` has rows."""
    sizes_by_num_groups = {}
    for size in reversed(sizes):
        group_size = num_inputs if size == ONE_GROUP else size
        sizes_by_num_groups[ceil_div(num_inputs, group_size)] = group_size
    num_groups, width = zeros.shape
    if num_groups not in sizes_by_num_groups:
        raise shape_error(key, zeros, [(count, width) for count in sizes_by_num_groups])
    return sizes_by_num_groups[num_groups]


def _matches(shape: Sequence[int], pattern: ShapePattern) -> bool:
    if len(shape) != len(pattern):
        return False
    return all(wanted in (None, size) for size, wanted in zip(shape, pattern, strict=True))


def _is_dense(extent: Extent) -> bool:
    """Return whether it is stored row by row with no gaps, which a pickled view need not be."""
    if extent.num_bytes != prod(extent.shape) * extent.dtype.itemsize:
        return False
    strides = [
        stride for size, stride in zip(extent.shape, extent.strides, strict=True) if size > 1
    ]
    return strides == sorted(strides, reverse=True)
