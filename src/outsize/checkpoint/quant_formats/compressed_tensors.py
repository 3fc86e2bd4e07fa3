"""Reads compressed-tensors checkpoints, as llm-compressor writes them.

The config has groups of modules, each with a scheme of its own. A module's matrix is stored as
[outputs, inputs], in `weight` or `weight_packed`, with `weight_scale`. Some schemes add
`weight_zero_point`, `weight_g_idx` or `weight_global_scale`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

import torch

from outsize.checkpoint.quant_formats.quant_config import ONE_GROUP, QuantConfig
from outsize.checkpoint.quant_formats.quant_grid import SCATTERED, NumberEncoding, QuantGrid, Span
from outsize.checkpoint.quant_formats.raw_tensors import (
    ANY_MATRIX,
    EXPONENT_DTYPES,
    FLOAT_DTYPES,
    FP8_DTYPES,
    WORD_DTYPES,
    RawTensors,
    fit_grid,
    num_words,
    reshaped,
)
from outsize.checkpoint.quant_formats.scaled_layout import ScaledLayout
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.errors import InputError

_METHOD = "compressed-tensors"
_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
_FLOAT_BITS = (4, 8)
_INTEGER_BITS = range(2, 9)

_WHOLE_SIDE = ONE_GROUP
"""In a scheme's span, this stands for all of a matrix's rows, or all of its columns."""


class _TargetMatch(IntEnum):
    """How closely a scheme's targets name a module, as the library ranks them."""

    NONE = 0
    CLASS = 1
    PATTERN = 2
    NAME = 3


@dataclass(frozen=True)
class _Scheme:
    """How one group of modules is quantized."""

    targets: tuple[str, ...]
    is_dense: bool
    """Whether the weights may have been saved before they were compressed."""
    is_float: bool
    bits: int
    is_symmetric: bool
    has_global_scale: bool
    span: Span
    """The rows and columns that share a scale."""

    @classmethod
    def read(cls, group: QuantConfig, default_format: str) -> Self:
        """Read one entry of `config_groups`."""
        weights = group.section("weights")
        targets = group.fields.get("targets") or []
        if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
            raise group.invalid("targets", targets)
        format_name = group.choice(_METHOD, "format", _FORMATS, default=default_format)
        is_float = weights.choice(_METHOD, "type", ("int", "float"), default="int") == "float"
        allowed_bits = _FLOAT_BITS if is_float else _INTEGER_BITS
        bits = weights.choice(_METHOD, "num_bits", allowed_bits, default=8)
        strategy = weights.choice(_METHOD, "strategy", _STRATEGIES, _default_strategy(weights))
        return cls(
            targets=tuple(targets),
            is_dense=format_name == "dense",
            is_float=is_float,
            bits=bits,
            is_symmetric=weights.fields.get("symmetric") is not False,
            has_global_scale=strategy == "tensor_group",
            span=_read_span(weights, strategy),
        )

    def match(self, module: str) -> _TargetMatch:
        """Return how closely this scheme's targets name `module`."""
        if module in self.targets:
            return _TargetMatch.NAME
        for target in self.targets:
            if target.startswith("re:") and re.match(target.removeprefix("re:"), module):
                return _TargetMatch.PATTERN
        # A checkpoint does not say what class a module has, so one such as Linear matches any.
        if any(target.isidentifier() and target[0].isupper() for target in self.targets):
            return _TargetMatch.CLASS
        return _TargetMatch.NONE

    def span_in(self, shape: tuple[int, int]) -> Span:
        """Return the rows and columns that share a scale in a matrix of this shape."""
        rows, columns = self.span
        if rows == _WHOLE_SIDE:
            rows = shape[0]
        if columns == _WHOLE_SIDE:
            columns = shape[1]
        return rows, columns


def _default_strategy(weights: QuantConfig) -> str:
    if weights.group_size() != ONE_GROUP:
        return "group"
    if weights.fields.get("group_size") == -1:
        return "channel"
    return "tensor"


def _read_span(weights: QuantConfig, strategy: str) -> Span:
    if strategy == "tensor":
        return _WHOLE_SIDE, _WHOLE_SIDE
    if strategy == "channel":
        return 1, _WHOLE_SIDE
    if strategy == "block":
        block_shape = weights.block_shape("block_structure")
        if block_shape is None:
            raise weights.invalid("block_structure", None)
        return block_shape
    return 1, weights.group_size()


class CompressedTensorsReader:
    """Combines the tensors of each matrix, according to its module's scheme."""

    def __init__(self, settings: QuantConfig) -> None:
        _refuse_sparsity_and_rotation(settings)
        self._settings = settings
        default_format = settings.choice(_METHOD, "format", _FORMATS, default="dense")
        config_groups = settings.section("config_groups")
        groups = [config_groups.section(name) for name in config_groups.fields]
        self._schemes = [
            _Scheme.read(group, default_format) for group in groups if group.fields.get("weights")
        ]

    def take_weights(self, raw: RawTensors) -> Iterator[tuple[str, StoredTensor]]:
        """Take each quantized matrix's tensors, and yield it under its unquantized name."""
        for stem in raw.stems(".weight_packed", ".weight_scale"):
            scheme = self._find_scheme(stem)
            weight = raw.remaining.get(f"{stem}.weight")
            is_uncompressed = weight is not None and weight.dtype in FLOAT_DTYPES
            if scheme.is_dense and is_uncompressed:
                continue
            yield f"{stem}.weight", _take_matrix(raw, stem, scheme).tensor()

    def _find_scheme(self, module: str) -> _Scheme:
        if not self._schemes:
            raise InputError(
                f"The quantization config of {self._settings.model} has no scheme for {module}."
            )
        if len(self._schemes) == 1:
            return self._schemes[0]
        try:
            return max(self._schemes, key=lambda scheme: scheme.match(module))
        except re.error as error:
            raise self._settings.invalid("a pattern in targets", error.pattern) from None


def _refuse_sparsity_and_rotation(settings: QuantConfig) -> None:
    sparsity = settings.section("sparsity_config").fields.get("format", "dense")
    if sparsity != "dense":
        found = f"{_METHOD} and sparse weights ({sparsity!s:.80})"
        raise settings.unsupported(found, "whole, dense ones")
    if settings.fields.get("moe_sparsity_config"):
        raise settings.unsupported(f"{_METHOD} and pruned experts", "whole, dense ones")
    if settings.section("transform_config").fields.get("config_groups"):
        raise settings.unsupported(f"{_METHOD} and a rotation (transform_config)", "it without one")


def _take_matrix(raw: RawTensors, stem: str, scheme: _Scheme) -> ScaledLayout:
    levels = _take_levels(raw, stem, scheme)
    num_outputs, cells_per_row = levels.extent.shape
    unit = levels.packing_unit(1)
    num_inputs = cells_per_row * unit.num_numbers // unit.num_cells
    shape = (num_outputs, num_inputs)

    scales = _take_scales(raw, f"{stem}.weight_scale", scheme, shape)
    num_groups = scales.extent.shape[1]
    group_index = None
    if f"{stem}.weight_g_idx" in raw.remaining and num_groups > 1:
        extent = raw.take_group_index(f"{stem}.weight_g_idx", num_inputs, num_groups)
        group_index = QuantGrid(reshaped(extent, 1, num_inputs), span=(num_outputs, 1))
        scales = replace(scales, span=(scales.span[0], SCATTERED))

    # Packed integers are made unsigned by adding half their range.
    is_unsigned = levels.bits > 0 and not scheme.is_float
    middle = 1 << (scheme.bits - 1) if is_unsigned else 0
    zeros = None
    if not scheme.is_symmetric:
        key = f"{stem}.weight_zero_point"
        if is_unsigned and key in raw.remaining and raw.remaining[key].dtype in WORD_DTYPES:
            zeros = _take_packed_zeros(raw, key, scheme, scales)
            middle = 0  # Packed zeros have had it added too, so it cancels.
        else:
            zeros = replace(_take_plain_zeros(raw, key, scheme, shape), span=scales.span)

    divisors = None
    if scheme.has_global_scale:
        key = f"{stem}.weight_global_scale"
        divisors = fit_grid(key, raw.take(key, FLOAT_DTYPES), shape, spans=[shape])

    return ScaledLayout(
        _format_name(scheme),
        shape,
        levels=levels,
        scales=scales,
        middle=middle,
        zeros=zeros,
        divisors=divisors,
        group_index=group_index,
    )


def _format_name(scheme: _Scheme) -> str:
    if not scheme.is_float:
        return f"INT{scheme.bits}"
    if scheme.bits == 8:
        return "FP8"
    return "NVFP4" if scheme.has_global_scale else "MXFP4"


def _take_levels(raw: RawTensors, stem: str, scheme: _Scheme) -> QuantGrid:
    plain_key = f"{stem}.weight"
    packed_key = f"{stem}.weight_packed"
    if scheme.is_float and scheme.bits == 4:
        extent = raw.take(packed_key, (torch.uint8,), ANY_MATRIX)
        return QuantGrid(extent, bits=4, encoding=NumberEncoding.FP4)
    if scheme.is_float:
        return QuantGrid(raw.take(plain_key, FP8_DTYPES, ANY_MATRIX))
    if plain_key in raw.remaining:
        return QuantGrid(raw.take(plain_key, (torch.int8,), ANY_MATRIX))
    # The values of this one are not in the header, and the packed shape says as much.
    raw.discard(f"{stem}.weight_shape")
    return QuantGrid(raw.take(packed_key, WORD_DTYPES, ANY_MATRIX), bits=scheme.bits)


def _take_scales(raw: RawTensors, key: str, scheme: _Scheme, shape: tuple[int, int]) -> QuantGrid:
    dtypes = FLOAT_DTYPES + FP8_DTYPES + EXPONENT_DTYPES if scheme.is_float else FLOAT_DTYPES
    return fit_grid(key, raw.take(key, dtypes), shape, spans=[scheme.span_in(shape)])


def _take_packed_zeros(raw: RawTensors, key: str, scheme: _Scheme, scales: QuantGrid) -> QuantGrid:
    """Take a zero point for each scale. Unlike the levels, they are packed along the outputs."""
    num_rows, num_groups = scales.extent.shape
    extent = raw.take(key, WORD_DTYPES, [num_words(num_rows, scheme.bits), num_groups])
    return QuantGrid(extent, scales.span, bits=scheme.bits, packed_dim=0)


def _take_plain_zeros(
    raw: RawTensors, key: str, scheme: _Scheme, shape: tuple[int, int]
) -> QuantGrid:
    dtypes = FP8_DTYPES if scheme.is_float else (torch.int8,)
    return fit_grid(key, raw.take(key, dtypes), shape, spans=[scheme.span_in(shape)])
