"""Which block format each kind of matrix takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import torch

from outsize.checkpoint.ggml_blocks import FORMATS, BlockFormat, BlockLayout
from outsize.checkpoint.quant_layout import PackedExtent
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.errors import InputError
from outsize.planner.catalog.dimensions import Quantization

_ASKED = {"int8": "Q8_0", "int4": "Q4_0"}
_STAND_INS = "Q2_K", "Q3_K", "MXFP4", "Q4_0", "Q5_0", "Q6_K", "Q8_0"  # smallest first


class MatrixKind(NamedTuple):
    """What a pass does with a matrix. Embeddings, the head and whatever else lies outside the blocks are `outer`."""

    part: Literal["block", "experts", "outer"]
    transposed: bool = False
    """Whether it is [inputs, outputs]."""


@dataclass(frozen=True)
class QuantScheme:
    """A matrix takes the first of its part's formats whose blocks divide its inputs."""

    name: str
    formats: Mapping[str, tuple[str, ...]]

    @classmethod
    def asked(cls, quantize: str) -> Self:
        inner = (_ASKED[quantize],)
        return cls(quantize, {"block": inner, "experts": inner, "outer": ("Q8_0",)})

    @classmethod
    def stated(cls, config_fields: Mapping[str, Any]) -> Self | None:
        """For weights that are not at hand: the smallest formats that are as large as the config's."""
        if not (stated := Quantization.of(config_fields.get("quantization_config") or None)):
            return None
        large = (
            name
            for name in _STAND_INS
            if 8 * FORMATS[name].num_bytes >= stated.bits * FORMATS[name].values
        )
        inner = tuple(large) or _STAND_INS[-1:]
        return cls(
            stated.method, {"experts": inner, "block": () if stated.method == "mxfp4" else inner}
        )

    def format_of(self, kind: MatrixKind, shape: tuple[int, ...]) -> BlockFormat | None:
        formats = (FORMATS[name] for name in self.formats.get(kind.part, ()))
        return next(
            (each for each in formats if shape[-1 - kind.transposed] % each.values == 0), None
        )


def plain_dtype(extent: Extent) -> torch.dtype | None:
    """Of its values in their file, or None if they are quantized."""
    if not isinstance(extent, PackedExtent):
        return extent.dtype
    return extent.packing.format.dtype if isinstance(extent.packing, BlockLayout) else None


def quantized_formats(tensors: Mapping[str, StoredTensor]) -> list[str]:
    """The one with most bytes first."""
    sizes: dict[str, int] = {}
    for extent in (extent for tensor in tensors.values() for extent in tensor.extents):
        if isinstance(extent, PackedExtent) and not plain_dtype(extent):
            sizes[extent.packing.name] = sizes.get(extent.packing.name, 0) + extent.num_bytes
    return sorted(sizes, key=sizes.__getitem__, reverse=True)


def require_unquantized(model: str, formats: list[str]) -> None:
    if formats:
        raise InputError(
            f"{model} is quantized already ({formats[0]}), and is read as it is stored. "
            "Leave out --quantize, or name the unquantized model."
        )
