"""Which method quantized a checkpoint, and its tensors as that method's reader sees them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from outsize.checkpoint.quant_formats.compressed_tensors import CompressedTensors
from outsize.checkpoint.quant_formats.floats import Fp8, Mxfp4
from outsize.checkpoint.quant_formats.g_idx import check_orders
from outsize.checkpoint.quant_formats.gptq import Awq, Gptq
from outsize.checkpoint.quant_formats.raw_tensors import QuantConfig, RawTensors
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.errors import InputError

SETTINGS_FILES = "quantize_config.json", "quant_config.json"
"""Where AutoGPTQ and AutoAWQ kept their settings before config.json had them."""
SETTINGS_KEYS = "quantization_config", "compression_config"
_OLD_NAMES = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}


class QuantMethod(Protocol):
    def weights(self, raw: RawTensors) -> Iterator[tuple[str, StoredTensor]]:
        """Takes each matrix's tensors, and gives it under the name that it would have unquantized."""


_METHODS: dict[str, Callable[[QuantConfig], QuantMethod]] = {
    "gptq": Gptq,
    "awq": Awq,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "mxfp4": Mxfp4,
    "compressed-tensors": CompressedTensors,
    "compressed_tensors": CompressedTensors,
    "sparseml": CompressedTensors,
}


def stated_settings(config: Mapping[str, Any]) -> Any:
    """From any of the places where a config.json may have them."""
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
    return next((part[key] for part in parts for key in SETTINGS_KEYS if part.get(key)), None)


def from_settings_file(fields: Mapping[str, Any]) -> dict[str, Any] | None:
    """As a `quantization_config`, unless the file is some other program's."""
    settings = {_OLD_NAMES.get(key, key): value for key, value in fields.items()}
    return (
        {"quant_method": "awq" if "w_bit" in fields else "gptq"} | settings
        if "bits" in settings
        else None
    )


def find_method(model: str, config: Mapping[str, Any]) -> QuantMethod | None:
    """None for plain weights. Raises if outsize cannot read them."""
    fields, mlx = stated_settings(config), config.get("quantization")
    if not (fields or mlx):
        return None
    settings = QuantConfig(model, fields or {})
    name = settings.fields.get("quant_method")
    if name is None:
        is_bitsandbytes = "load_in_4bit" in settings.fields or "load_in_8bit" in settings.fields
        name = (
            "MLX"
            if isinstance(mlx, dict)
            else "bitsandbytes"
            if is_bitsandbytes
            else mlx or "an unnamed method"
        )
    if not (method := _METHODS.get(str(name).lower())) or not fields:
        raise settings.unread(f"{name!s:.80}", "GPTQ, AWQ, FP8, MXFP4, compressed-tensors and GGUF")
    return method(settings)


def read_weights(
    model: str, config: Mapping[str, Any], extents: Mapping[str, Extent]
) -> dict[str, StoredTensor]:
    """Every tensor, with one packed weight in place of those that stand for each quantized matrix."""
    method, raw = find_method(model, config), RawTensors(model, extents)
    weights = dict(method.weights(raw)) if method else {}
    if stems := raw.stems(".qweight", ".weight_packed"):
        raise InputError(
            f"{model} has {stems[0]} quantized, and its config.json has no quantization_config to match."
        )
    check_orders(raw)
    return {key: StoredTensor.of(extent) for key, extent in raw.left.items()} | weights
