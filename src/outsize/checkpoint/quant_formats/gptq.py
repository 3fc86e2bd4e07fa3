"""Reads GPTQ checkpoints, as AutoGPTQ and GPTQModel write them.

Each matrix is stored as [inputs, outputs], in up to four tensors:

    qweight  [inputs * bits / 32, outputs]   levels, packed into words
    qzeros   [groups, outputs * bits / 32]   zero points, packed into words
    scales   [groups, outputs]
    g_idx    [inputs]                        each input's group, which act-order shuffles
"""

from collections.abc import Iterator

from outsize.checkpoint.quant_formats.quant_config import QuantConfig
from outsize.checkpoint.quant_formats.quant_grid import (
    SCATTERED,
    WORD_BITS,
    NumberEncoding,
    QuantGrid,
)
from outsize.checkpoint.quant_formats.raw_tensors import (
    ANY_MATRIX,
    FLOAT_DTYPES,
    WORD_DTYPES,
    RawTensors,
    fit_group_size,
    num_words,
    reshaped,
)
from outsize.checkpoint.quant_formats.scaled_layout import ScaledLayout
from outsize.checkpoint.stored_tensor import Extent, StoredTensor

_SUPPORTED_BITS = (2, 3, 4, 8)
_ZEROS_ENCODINGS = {"gptq": NumberEncoding.MINUS_ONE, "gptq_v2": NumberEncoding.PLAIN}


class GptqReader:
    """Combines the tensors of each GPTQ matrix."""

    def __init__(self, settings: QuantConfig) -> None:
        fields = settings.fields
        if fields.get("is_marlin_format"):
            raise settings.unsupported("GPTQ in Marlin's layout", "gptq or gptq_v2")
        if fields.get("rotation") or settings.section("meta").fields.get("rotation"):
            raise settings.unsupported("GPTQ and a rotation", "GPTQ without one")
        settings.choice("GPTQ", "pack_dtype", ("int32",), default="int32")
        format_key = "checkpoint_format" if fields.get("checkpoint_format") else "format"
        format_name = settings.choice("GPTQ", format_key, _ZEROS_ENCODINGS, default="gptq")
        self._zeros_encoding = _ZEROS_ENCODINGS[format_name]

        variants = settings.variants()
        self._possible_bits = [each.choice("GPTQ", "bits", _SUPPORTED_BITS) for each in variants]
        group_sizes = [each.group_size() for each in variants]
        self._possible_group_sizes = list(dict.fromkeys(group_sizes))
        self._never_act_order = all(each.fields.get("desc_act") is False for each in variants)
        self._always_act_order = all(each.fields.get("desc_act") for each in variants)

    def take_weights(self, raw: RawTensors) -> Iterator[tuple[str, StoredTensor]]:
        """Take each quantized matrix's tensors, and yield it as [outputs, inputs]."""
        for stem in raw.stems(".qweight", ".qzeros"):
            yield f"{stem}.weight", self._take_matrix(raw, stem).tensor().transpose(0, 1)

    def _take_matrix(self, raw: RawTensors, stem: str) -> ScaledLayout:
        levels = raw.take(f"{stem}.qweight", WORD_DTYPES, ANY_MATRIX)
        num_outputs = levels.shape[1]
        zeros, bits = self._take_zeros(raw, f"{stem}.qzeros", num_outputs)
        num_inputs = levels.shape[0] * WORD_BITS // bits
        num_groups = zeros.shape[0]
        group_size = fit_group_size(f"{stem}.qzeros", zeros, num_inputs, self._possible_group_sizes)
        scales = raw.take(f"{stem}.scales", FLOAT_DTYPES, [num_groups, num_outputs])

        span = (group_size, 1)
        group_index = None
        index_key = f"{stem}.g_idx"
        has_index = index_key in raw.remaining
        if num_groups == 1:
            raw.discard(index_key)
        elif self._always_act_order or (has_index and not self._never_act_order):
            span = (SCATTERED, 1)
            extent = raw.take_group_index(index_key, num_inputs, num_groups)
            group_index = QuantGrid(reshaped(extent, num_inputs, 1), span=(1, num_outputs))
        elif has_index:
            raw.ignore_group_index(index_key, num_inputs, group_size)

        return ScaledLayout(
            "GPTQ",
            (num_inputs, num_outputs),
            levels=QuantGrid(levels, bits=bits, packed_dim=0),
            scales=QuantGrid(scales, span),
            zeros=QuantGrid(zeros, span, bits=bits, encoding=self._zeros_encoding),
            group_index=group_index,
        )

    def _take_zeros(self, raw: RawTensors, key: str, num_outputs: int) -> tuple[Extent, int]:
        """Take a matrix's zero points, and return them with the bits that their width shows."""
        bits_by_width: dict[int, int] = {}
        for bits in self._possible_bits:
            bits_by_width.setdefault(num_words(num_outputs, bits), bits)
        shapes = [(None, width) for width in bits_by_width]
        zeros = raw.take(key, WORD_DTYPES, *shapes)
        return zeros, bits_by_width[zeros.shape[1]]
