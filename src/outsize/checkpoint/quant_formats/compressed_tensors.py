"""compressed-tensors, as llm-compressor writes it: groups of modules, each with a scheme of its own."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from outsize.checkpoint.quant_formats.quant_grid import SCATTERED, NumberEncoding, QuantGrid, Span
from outsize.checkpoint.quant_formats.raw_tensors import (
    EXPONENTS,
    FLOATS,
    FP8,
    WORDS,
    QuantConfig,
    RawTensors,
    reshaped,
    words,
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
_STRATEGIES = "tensor", "channel", "group", "tensor_group", "block"


@dataclass(frozen=True)
class _Scheme:
    targets: tuple[str, ...]
    is_dense: bool
    is_float: bool
    bits: int
    is_symmetric: bool
    has_global_scale: bool
    span: Span
    """0 for a whole side."""

    @classmethod
    def read(cls, group: QuantConfig, format: str) -> "_Scheme":
        weights, targets = group.inner("weights"), group.fields.get("targets") or []
        if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
            raise group.invalid("targets", targets)
        is_dense = group.choice(_METHOD, "format", _FORMATS, format) == "dense"
        is_float = weights.choice(_METHOD, "type", ("int", "float"), "int") == "float"
        bits = weights.choice(_METHOD, "num_bits", (4, 8) if is_float else range(2, 9), 8)
        size = weights.group_size(0)
        usual = (
            "group" if size else "channel" if weights.fields.get("group_size") == -1 else "tensor"
        )
        strategy = weights.choice(_METHOD, "strategy", _STRATEGIES, usual)
        span = (
            weights.block("block_structure")
            if strategy == "block"
            else (0, 0)
            if strategy == "tensor"
            else (1, 0)
        )
        if span is None:
            raise weights.invalid("block_structure", None)
        is_symmetric = weights.fields.get("symmetric") is not False
        span = (1, size) if strategy.endswith("group") else span
        return cls(
            tuple(targets), is_dense, is_float, bits, is_symmetric, strategy == "tensor_group", span
        )

    def closeness(self, module: str) -> int:
        """As the library ranks targets: a module's own name, then a pattern, then a class such as Linear."""
        if module in self.targets:
            return 3
        if any(re.match(target[3:], module) for target in self.targets if target.startswith("re:")):
            return 2
        return any(target.isidentifier() and target[0].isupper() for target in self.targets)


class CompressedTensors:
    def __init__(self, settings: QuantConfig) -> None:
        sparse = settings.inner("sparsity_config").fields.get("format", "dense")
        if sparse != "dense" or settings.fields.get("moe_sparsity_config"):
            what = "pruned experts" if sparse == "dense" else f"sparse weights ({sparse!s:.80})"
            raise settings.unread(f"{_METHOD} and {what}", "whole, dense ones")
        if settings.inner("transform_config").fields.get("config_groups"):
            raise settings.unread(f"{_METHOD} and a rotation (transform_config)", "it without one")
        format, groups = (
            settings.choice(_METHOD, "format", _FORMATS, "dense"),
            settings.inner("config_groups"),
        )
        each = [groups.inner(name) for name in groups.fields]
        self._schemes = [
            _Scheme.read(group, format) for group in each if group.fields.get("weights")
        ]
        self._settings = settings

    def weights(self, raw: RawTensors) -> Iterator[tuple[str, StoredTensor]]:
        for stem in raw.stems(".weight_packed", ".weight_scale"):
            scheme, plain = self._scheme(stem), raw.left.get(f"{stem}.weight")
            if not (scheme.is_dense and plain and plain.dtype in FLOATS):
                yield f"{stem}.weight", _packing(raw, stem, scheme).tensor()

    def _scheme(self, module: str) -> _Scheme:
        if not self._schemes:
            raise InputError(
                f"The quantization config of {self._settings.model} has no scheme for {module}."
            )
        if len(self._schemes) == 1:
            return self._schemes[0]
        try:
            return max(self._schemes, key=lambda scheme: scheme.closeness(module))
        except re.error as error:
            raise self._settings.invalid("a pattern in targets", error.pattern) from None


def _levels(raw: RawTensors, stem: str, scheme: _Scheme) -> tuple[str, QuantGrid]:
    matrix = None, None
    if scheme.is_float and scheme.bits == 4:
        levels = QuantGrid(
            raw.take(f"{stem}.weight_packed", (torch.uint8,), matrix),
            bits=4,
            code=NumberEncoding.FP4,
        )
        return "NVFP4" if scheme.has_global_scale else "MXFP4", levels
    if scheme.is_float:
        return "FP8", QuantGrid(raw.take(f"{stem}.weight", FP8, matrix))
    if f"{stem}.weight" in raw.left:
        return f"INT{scheme.bits}", QuantGrid(raw.take(f"{stem}.weight", (torch.int8,), matrix))
    raw.left.pop(
        f"{stem}.weight_shape", None
    )  # its values are not in the header, and the packed shape says as much
    return f"INT{scheme.bits}", QuantGrid(
        raw.take(f"{stem}.weight_packed", WORDS, matrix), bits=scheme.bits
    )


def _packing(raw: RawTensors, stem: str, scheme: _Scheme) -> ScaledLayout:
    name, levels = _levels(raw, stem, scheme)
    fields, cells = levels.unit(1)
    shape = outputs, inputs = levels.extent.shape[0], levels.extent.shape[1] * fields // cells
    key, span = f"{stem}.weight_scale", (scheme.span[0] or outputs, scheme.span[1] or inputs)
    dtypes = FLOATS + FP8 + EXPONENTS if scheme.is_float else FLOATS
    scales = raw.scales(key, raw.take(key, dtypes), shape, [span])
    rows, count = scales.extent.shape
    middle = (
        1 << (scheme.bits - 1) if levels.bits and not scheme.is_float else 0
    )  # packed integers are unsigned
    zeros = divisors = groups = None
    if (key := f"{stem}.weight_g_idx") in raw.left and count > 1:
        groups = QuantGrid(reshaped(raw.groups(key, inputs, count), 1, inputs), (outputs, 1))
        scales = replace(scales, span=(span[0], SCATTERED))
    if not scheme.is_symmetric:
        key = f"{stem}.weight_zero_point"
        if middle and key in raw.left and raw.left[key].dtype in WORDS:
            extent = raw.take(key, WORDS, [words(rows, scheme.bits), count])
            zeros, middle = QuantGrid(extent, scales.span, scheme.bits, axis=0), 0
        else:
            extent = raw.take(key, FP8 if scheme.is_float else (torch.int8,))
            zeros = replace(raw.scales(key, extent, shape, [span]), span=scales.span)
    if scheme.has_global_scale:
        key = f"{stem}.weight_global_scale"
        divisors = raw.scales(key, raw.take(key, FLOATS), shape, [shape])
    return ScaledLayout(
        name, shape, levels, scales, middle=middle, zeros=zeros, divisors=divisors, groups=groups
    )
