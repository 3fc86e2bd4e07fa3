"""Reads AWQ checkpoints, in AutoAWQ's GEMM layout.

Each matrix is stored as [inputs, outputs], in three tensors:

    qweight  [inputs, outputs / 8]   4-bit levels, packed into words
    qzeros   [groups, outputs / 8]   zero points, packed the same way
    scales   [groups, outputs]
"""

from collections.abc import Collection, Iterator

from outsize.checkpoint.quant_formats.quant_config import QuantConfig
from outsize.checkpoint.quant_formats.quant_grid import WORD_BITS, NumberEncoding, QuantGrid
from outsize.checkpoint.quant_formats.raw_tensors import (
    ANY_MATRIX,
    FLOAT_DTYPES,
    WORD_DTYPES,
    RawTensors,
    fit_group_size,
    reshaped,
)
from outsize.checkpoint.quant_formats.scaled_layout import ScaledLayout
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.errors import InputError

_BITS = 4
_DEFAULT_GROUP_SIZE = 128
_MATRICES_AFTER_ACTIVATION = ("down_proj", "dense_4h_to_h", "c_proj", "fc_out")
"""What various models call the matrix that follows an MLP's activation."""


class AwqReader:
    """Combines the tensors of each AWQ matrix."""

    def __init__(self, settings: QuantConfig) -> None:
        for name in ("version", "format", "checkpoint_format"):
            settings.choice("AWQ", name, ("gemm",), default="gemm")
        if str(settings.fields.get("backend")).lower() == "llm-awq":
            raise settings.unsupported("AWQ in the layout of llm-awq", "gemm")
        variants = settings.variants()
        for variant in variants:
            variant.choice("AWQ", "bits", (_BITS,), default=_BITS)
        group_sizes = [variant.group_size(_DEFAULT_GROUP_SIZE) for variant in variants]
        self._possible_group_sizes = list(dict.fromkeys(group_sizes))

    def take_weights(self, raw: RawTensors) -> Iterator[tuple[str, StoredTensor]]:
        """Take each quantized matrix's tensors, and yield it as [outputs, inputs]."""
        stems = raw.stems(".qweight", ".qzeros")
        activation_keys = _find_activation_scales(raw, set(stems))
        for stem in stems:
            layout = self._take_matrix(raw, stem, activation_keys.get(stem))
            yield f"{stem}.weight", layout.tensor().transpose(0, 1)

    def _take_matrix(self, raw: RawTensors, stem: str, activation_key: str | None) -> ScaledLayout:
        levels = raw.take(f"{stem}.qweight", WORD_DTYPES, ANY_MATRIX)
        num_inputs, words_per_row = levels.shape
        num_outputs = words_per_row * WORD_BITS // _BITS
        zeros = raw.take(f"{stem}.qzeros", WORD_DTYPES, [None, words_per_row])
        group_size = fit_group_size(f"{stem}.qzeros", zeros, num_inputs, self._possible_group_sizes)
        scales = raw.take(f"{stem}.scales", FLOAT_DTYPES, [zeros.shape[0], num_outputs])
        divisors = None
        if activation_key:
            extent = raw.take(activation_key, FLOAT_DTYPES, [num_inputs])
            divisors = QuantGrid(reshaped(extent, num_inputs, 1), span=(1, num_outputs))
        span = (group_size, 1)
        return ScaledLayout(
            "AWQ",
            (num_inputs, num_outputs),
            levels=QuantGrid(levels, bits=_BITS, encoding=NumberEncoding.AWQ),
            scales=QuantGrid(scales, span),
            zeros=QuantGrid(zeros, span, bits=_BITS, encoding=NumberEncoding.AWQ),
            divisors=divisors,
        )


def _find_activation_scales(raw: RawTensors, matrix_stems: Collection[str]) -> dict[str, str]:
    """Return the key of each activation's scales, under the stem of the matrix that follows it.

    AWQ divides some models' activations by these. Dividing the next matrix instead does the same.
    """
    keys = {}
    for stem in raw.stems(".scales"):
        if stem in matrix_stems:
            continue
        parent, _, _ = stem.rpartition(".")
        siblings = [f"{parent}.{name}" for name in _MATRICES_AFTER_ACTIVATION]
        next_matrices = [sibling for sibling in siblings if sibling in matrix_stems]
        if not next_matrices:
            raise InputError(
                f"{raw.model} has {stem}.scales, and outsize knows no matrix that they are for."
            )
        keys[next_matrices[0]] = f"{stem}.scales"
    return keys
