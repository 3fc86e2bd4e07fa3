"""Reads the FP8 and FP4 checkpoints of NVIDIA's Model Optimizer."""

from collections.abc import Iterator

from outsize.checkpoint.quant_formats.floats import FloatReader
from outsize.checkpoint.quant_formats.quant_config import QuantConfig
from outsize.checkpoint.quant_formats.raw_tensors import RawTensors
from outsize.checkpoint.stored_tensor import StoredTensor
from outsize.errors import InputError

_ALGORITHMS = (
    "fp8",
    "fp8_per_channel_per_token",
    "fp8_pb_wo",
    "mxfp8",
    "nvfp4",
    "w4a16_nvfp4",
    "w4a8_nvfp4_fp8",
    "mxfp4",
    "w4a16_mxfp4",
    "w4a8_mxfp4_fp8",
)
_MIXED = "mixed_precision"
_FP8_BLOCK_SHAPE = (128, 128)


class ModelOptReader:
    """Checks that each layer's algorithm stores nothing but floats and their scales."""

    def __init__(self, settings: QuantConfig) -> None:
        if settings.choice("ModelOpt", "quant_algo", (*_ALGORITHMS, _MIXED)) == _MIXED:
            layers = settings.section("quantized_layers")
            for name in layers.fields:
                layers.section(name).choice("ModelOpt", "quant_algo", _ALGORITHMS)
        self._floats = FloatReader(settings, _FP8_BLOCK_SHAPE)

    def take_weights(self, raw: RawTensors) -> Iterator[tuple[str, StoredTensor]]:
        """Take each quantized weight and its scales, and yield them as one tensor."""
        smoothed = raw.stems(".pre_quant_scale")
        if smoothed:
            raise InputError(
                f"{raw.model} has {smoothed[0]}.pre_quant_scale, which outsize does not apply."
            )
        return self._floats.take_weights(raw)
