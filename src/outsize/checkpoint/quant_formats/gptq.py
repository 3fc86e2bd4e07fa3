"""GPTQ and AWQ: integers packed into words, laid out [inputs, outputs], with a zero and a scale for each group."""

from collections.abc import Iterator

import torch

from outsize.checkpoint.quant_formats.quant_grid import SCATTERED, NumberEncoding, QuantGrid
from outsize.checkpoint.quant_formats.raw_tensors import (
    FLOATS,
    WORDS,
    QuantConfig,
    RawTensors,
    reshaped,
    words,
)
from outsize.checkpoint.quant_formats.scaled_layout import ScaledLayout
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.errors import InputError

_GPTQ_BITS = 2, 3, 4, 8
_AFTER_ACTIVATION = "down_proj", "dense_4h_to_h", "c_proj", "fc_out"
_MATRIX = None, None


class Gptq:
    def __init__(self, settings: QuantConfig) -> None:
        fields = settings.fields
        if fields.get("is_marlin_format"):
            raise settings.unread("GPTQ in Marlin's layout", "gptq or gptq_v2")
        if fields.get("rotation") or settings.inner("meta").fields.get("rotation"):
            raise settings.unread("GPTQ and a rotation", "GPTQ without one")
        settings.choice("GPTQ", "pack_dtype", ("int32",), "int32")
        name = "checkpoint_format" if fields.get("checkpoint_format") else "format"
        is_first = settings.choice("GPTQ", name, ("gptq", "gptq_v2"), "gptq") == "gptq"
        self._zeros_code = NumberEncoding.LESS_ONE if is_first else NumberEncoding.PLAIN
        # `dynamic` gives some matrices settings of their own. Their shapes tell which, so its patterns are not run.
        dynamic = settings.inner("dynamic")
        variants = [settings] + [
            QuantConfig(settings.model, fields | dynamic.inner(key).fields)
            for key in dynamic.fields
        ]
        self._bits = list(
            dict.fromkeys(each.choice("GPTQ", "bits", _GPTQ_BITS) for each in variants)
        )
        self._group_sizes = list(dict.fromkeys(each.group_size() for each in variants))
        self._is_in_order = all(each.fields.get("desc_act") is False for each in variants)
        self._needs_order = all(each.fields.get("desc_act") for each in variants)

    def weights(self, raw: RawTensors) -> Iterator[tuple[str, StoredTensor]]:
        for stem in raw.stems(".qweight", ".qzeros"):
            yield f"{stem}.weight", self._packing(raw, stem).tensor().transpose(0, 1)

    def _packing(self, raw: RawTensors, stem: str) -> ScaledLayout:
        levels = raw.take(f"{stem}.qweight", WORDS, _MATRIX)
        outputs, order = levels.shape[1], f"{stem}.g_idx"
        zeros = raw.take(
            f"{stem}.qzeros", WORDS, *([None, words(outputs, bits)] for bits in self._bits)
        )
        bits = next(bits for bits in self._bits if words(outputs, bits) == zeros.shape[1])
        inputs, count = levels.shape[0] * 32 // bits, zeros.shape[0]
        counts = {
            -(-inputs // (size or inputs)): size or inputs for size in reversed(self._group_sizes)
        }
        if count not in counts:
            raise raw.misshapen(
                f"{stem}.qzeros", zeros, *([each, zeros.shape[1]] for each in counts)
            )
        scales, span, groups = (
            raw.take(f"{stem}.scales", FLOATS, [count, outputs]),
            (counts[count], 1),
            None,
        )
        if count == 1:
            raw.left.pop(order, None)
        elif self._needs_order or (order in raw.left and not self._is_in_order):
            span, groups = (
                (SCATTERED, 1),
                QuantGrid(reshaped(raw.groups(order, inputs, count), inputs, 1), (1, outputs)),
            )
        elif order in raw.left:
            raw.unused_orders.append(
                (order, raw.take(order, (*WORDS, torch.int64), [inputs]), counts[count])
            )
        return ScaledLayout(
            "GPTQ",
            (inputs, outputs),
            QuantGrid(levels, bits=bits, axis=0),
            QuantGrid(scales, span),
            zeros=QuantGrid(zeros, span, bits, code=self._zeros_code),
            groups=groups,
        )


class Awq:
    def __init__(self, settings: QuantConfig) -> None:
        for name in ("version", "format", "checkpoint_format"):
            settings.choice("AWQ", name, ("gemm",), "gemm")
        if str(settings.fields.get("backend")).lower() == "llm-awq":
            raise settings.unread("AWQ in the layout of llm-awq", "gemm")
        settings.choice("AWQ", "bits", (4,), 4)
        self._group_size = settings.group_size(128)

    def weights(self, raw: RawTensors) -> Iterator[tuple[str, StoredTensor]]:
        stems = dict.fromkeys(raw.stems(".qweight", ".qzeros"))
        # AWQ divides some models' activations by a scale for each. Dividing the next matrix instead does the same.
        activations = {}
        for stem in raw.stems(".scales"):
            if stem not in stems:
                siblings = (f"{stem.rpartition('.')[0]}.{name}" for name in _AFTER_ACTIVATION)
                if not (follower := next((name for name in siblings if name in stems), None)):
                    raise InputError(
                        f"{raw.model} has {stem}.scales, and outsize knows no matrix that they are for."
                    )
                activations[follower] = f"{stem}.scales"
        for stem in stems:
            yield (
                f"{stem}.weight",
                self._packing(raw, stem, activations.get(stem)).tensor().transpose(0, 1),
            )

    def _packing(self, raw: RawTensors, stem: str, activation: str | None) -> ScaledLayout:
        levels = raw.take(f"{stem}.qweight", WORDS, _MATRIX)
        inputs, outputs, divisors = levels.shape[0], 8 * levels.shape[1], None
        span = self._group_size or inputs, 1
        count = -(-inputs // span[0])
        zeros = raw.take(f"{stem}.qzeros", WORDS, [count, levels.shape[1]])
        scales = raw.take(f"{stem}.scales", FLOATS, [count, outputs])
        if activation:
            divisors = QuantGrid(
                reshaped(raw.take(activation, FLOATS, [inputs]), inputs, 1), (1, outputs)
            )
        return ScaledLayout(
            "AWQ",
            (inputs, outputs),
            QuantGrid(levels, bits=4, code=NumberEncoding.AWQ),
            QuantGrid(scales, span),
            zeros=QuantGrid(zeros, span, 4, code=NumberEncoding.AWQ),
            divisors=divisors,
        )
