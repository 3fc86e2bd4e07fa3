"""Finds which method quantized a checkpoint, and has that method's reader combine its tensors."""

from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, Protocol

from outsize.checkpoint.quant_formats.auto_round import auto_round_reader
from outsize.checkpoint.quant_formats.awq import AwqReader
from outsize.checkpoint.quant_formats.bitsandbytes import BitsAndBytesReader
from outsize.checkpoint.quant_formats.compressed_tensors import CompressedTensorsReader
from outsize.checkpoint.quant_formats.floats import FloatReader
from outsize.checkpoint.quant_formats.g_idx import check_group_indices
from outsize.checkpoint.quant_formats.gptq import GptqReader
from outsize.checkpoint.quant_formats.modelopt import ModelOptReader
from outsize.checkpoint.quant_formats.mxfp4 import Mxfp4Reader
from outsize.checkpoint.quant_formats.quant_config import QuantConfig
from outsize.checkpoint.quant_formats.raw_tensors import RawTensors
from outsize.checkpoint.stored_tensor import Extent, StoredTensor
from outsize.errors import InputError

SETTINGS_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
"""Where AutoGPTQ, AutoAWQ and ModelOpt kept their settings before config.json had them."""

SETTINGS_KEYS = ("quantization_config", "compression_config")
"""The keys of a config.json under which the settings may be."""

_OLD_SETTING_NAMES = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}


class QuantReader(Protocol):
    """Reads one method's checkpoints. Its constructor refuses settings that it cannot read."""

    def take_weights(self, raw: RawTensors) -> Iterator[tuple[str, StoredTensor]]:
        """Take each quantized matrix's tensors, and yield it under its unquantized name."""


_READERS: dict[str, Callable[[QuantConfig], QuantReader]] = {
    "gptq": GptqReader,
    "awq": AwqReader,
    "fp8": FloatReader,
    "fbgemm_fp8": FloatReader,
    "mxfp8": FloatReader,
    "modelopt": ModelOptReader,
    "modelopt_fp4": ModelOptReader,
    "auto-round": auto_round_reader,
    "auto_round": auto_round_reader,
    "intel/auto-round": auto_round_reader,
    "bitsandbytes": BitsAndBytesReader,
    "mxfp4": Mxfp4Reader,
    "compressed-tensors": CompressedTensorsReader,
    "compressed_tensors": CompressedTensorsReader,
    "sparseml": CompressedTensorsReader,
}
"""The reader for each `quant_method`."""

_READABLE = "GPTQ, AWQ, FP8, MXFP4, compressed-tensors, ModelOpt, AutoRound, bitsandbytes and GGUF"


def settings_from_config(config: Mapping[str, Any]) -> Any:
    """Return the quantization settings from wherever a config.json has them, or None."""
    for section in (config, config.get("text_config")):
        if not isinstance(section, dict):
            continue
        for key in SETTINGS_KEYS:
            settings = section.get(key)
            if isinstance(settings, dict) and settings and "expert_dtype" in section:
                return {"expert_dtype": section["expert_dtype"], **settings}  # as in DeepSeek V4
            if settings:
                return settings
    return None


def settings_from_file(fields: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return one of `SETTINGS_FILES` as a `quantization_config`, unless it is another program's."""
    if isinstance(fields.get("quantization"), dict):
        return {"quant_method": "modelopt", **fields["quantization"]}
    settings = {_OLD_SETTING_NAMES.get(key, key): value for key, value in fields.items()}
    if "bits" not in settings:
        return None
    method = "awq" if "w_bit" in fields else "gptq"
    return {"quant_method": method} | settings


def find_method(model: str, config: Mapping[str, Any]) -> QuantReader | None:
    """Return the reader for a model's quantization, or None if its weights are not quantized.

    Raises `InputError` if outsize cannot read them.
    """
    fields = settings_from_config(config)
    mlx_fields = config.get("quantization")
    if not fields and not mlx_fields:
        return None
    settings = QuantConfig(model, fields or {})
    name = _method_name(settings, mlx_fields)
    reader_class = _READERS.get(name.lower())
    if reader_class is None or not fields:
        raise settings.unsupported(name[:80], _READABLE)
    return reader_class(settings)


def _method_name(settings: QuantConfig, mlx_fields: Any) -> str:
    """Return the method that the settings name or, for a message, the one that they suggest."""
    stated = settings.fields.get("quant_method")
    if stated is not None:
        return str(stated)
    if isinstance(mlx_fields, dict):
        return "MLX"
    if "load_in_4bit" in settings.fields or "load_in_8bit" in settings.fields:
        return "bitsandbytes"
    if "quant_algo" in settings.fields:
        return "modelopt"
    return str(mlx_fields or "an unnamed method")


def combine_quantized(
    model: str,
    config: Mapping[str, Any],
    extents: Mapping[str, Extent],
    open_file: Callable[[str], IO[bytes]],
) -> dict[str, StoredTensor]:
    """Return every tensor, with one packed weight for those that make up each quantized matrix."""
    reader = find_method(model, config)
    raw = RawTensors(model, extents, open_file)
    quantized = dict(reader.take_weights(raw)) if reader else {}
    unclaimed = raw.stems(".qweight", ".weight_packed")
    if unclaimed:
        raise InputError(
            f"{model} has {unclaimed[0]} quantized, "
            "and its config.json has no quantization_config to match."
        )
    check_group_indices(raw)
    plain = {key: StoredTensor.of(extent) for key, extent in raw.remaining.items()}
    return plain | quantized
