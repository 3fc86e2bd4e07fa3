"""Chooses the block format of each kind of matrix, and tells which formats a model already has."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import torch

from outsize.checkpoint.ggml_blocks import FORMATS, BlockFormat, BlockLayout
from outsize.checkpoint.quant_layout import PackedExtent
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.errors import InputError
from outsize.planner.catalog.quantization import Quantization

_OPTION_FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}
"""The format for each value of --quantize."""

_STAND_IN_FORMATS = ("Q2_K", "Q3_K", "MXFP4", "Q4_0", "Q5_0", "Q6_K", "F8_E4M3", "Q8_0")
"""The formats that may stand in for a quantization that only a config describes, smallest first."""


class MatrixKind(NamedTuple):
    """How a forward step uses a matrix."""

    part: Literal["block", "experts", "outer"]
    """Embeddings, the head and whatever else lies outside the transformer blocks are `outer`."""
    transposed: bool = False
    """Whether it is [inputs, outputs]."""


@dataclass(frozen=True)
class QuantScheme:
    """The formats that the matrices in each part of a model may take."""

    name: str
    formats: Mapping[str, tuple[str, ...]]
    """For each `MatrixKind.part`, the names of block formats in order of preference."""
    stands_in_for: Quantization | None = None
    """If this is set, it decides the formats of the blocks' matrices instead."""

    @classmethod
    def asked(cls, quantize: str) -> Self:
        """Return the scheme for a value of --quantize. Embeddings and the head keep 8 bits."""
        formats = (_OPTION_FORMATS[quantize],)
        return cls(quantize, {"block": formats, "experts": formats, "outer": ("Q8_0",)})

    @classmethod
    def stated(cls, config_fields: Mapping[str, Any]) -> Self | None:
        """Return a scheme that stands in for a config's quantization, or None if it has none.

        It is for weights that are not at hand, and has the smallest formats that are as large.
        """
        stated = Quantization.of(config_fields.get("quantization_config") or None)
        return cls(stated.method, {}, stated) if stated else None

    def format_of(self, name: str, kind: MatrixKind, shape: tuple[int, ...]) -> BlockFormat | None:
        """Return the first format whose blocks divide a matrix's inputs, or None to leave it."""
        inputs_dim = -2 if kind.transposed else -1
        for format_name in self._candidates(name, kind):
            if shape[inputs_dim] % FORMATS[format_name].num_values == 0:
                return FORMATS[format_name]
        return None

    def _candidates(self, name: str, kind: MatrixKind) -> tuple[str, ...]:
        if self.stands_in_for is None or kind.part == "outer":
            return self.formats.get(kind.part, ())
        bits = self.stands_in_for.bits_of(name, is_experts=kind.part == "experts")
        if bits is None:
            return ()
        as_large = tuple(each for each in _STAND_IN_FORMATS if _has_bits(FORMATS[each], bits))
        return as_large or _STAND_IN_FORMATS[-1:]


def _has_bits(block_format: BlockFormat, bits: float) -> bool:
    """Return whether a format takes at least `bits` for each value."""
    return 8 * block_format.num_bytes >= bits * block_format.num_values


def plain_dtype(extent: Extent) -> torch.dtype | None:
    """Return the dtype that an extent's values are stored in, or None if they are quantized."""
    if not isinstance(extent, PackedExtent):
        return extent.dtype
    if isinstance(extent.packing, BlockLayout):  # It may only rearrange plain values.
        return extent.packing.format.dtype
    return None


def quantized_formats(tensors: Mapping[str, StoredTensor]) -> list[str]:
    """Return the names of the quantized formats in use, the one with most bytes first."""
    bytes_by_format: dict[str, int] = defaultdict(int)
    for tensor in tensors.values():
        for extent in tensor.extents:
            if isinstance(extent, PackedExtent) and plain_dtype(extent) is None:
                bytes_by_format[extent.packing.name] += extent.num_bytes
    return sorted(bytes_by_format, key=lambda name: bytes_by_format[name], reverse=True)


def require_unquantized(model: str, formats: list[str]) -> None:
    """Raise `InputError` if a model that is to be quantized has any quantized `formats`."""
    if formats:
        raise InputError(
            f"{model} is quantized already ({formats[0]}), and is read as it is stored. "
            "Leave out --quantize, or name the unquantized model."
        )
