"""Reads AutoRound's checkpoints, which hold the tensors of GPTQ or of AWQ."""

from typing import Any

from outsize.checkpoint.quant_formats.awq import AwqReader
from outsize.checkpoint.quant_formats.gptq import GptqReader
from outsize.checkpoint.quant_formats.quant_config import QuantConfig

_DEFAULT_PACKING = "auto_round:auto_gptq"
_PACKINGS = {
    _DEFAULT_PACKING: "gptq",
    "auto_round:gptq": "gptq",
    "auto": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "gemm",
    "auto_round:awq": "gemm",
}
"""For each `packing_format`, the name that GPTQ's or AWQ's settings give to the same layout."""
_UNQUANTIZED_BITS = (16, 32)


def auto_round_reader(settings: QuantConfig) -> GptqReader | AwqReader:
    """Return the reader of the format that the settings name, told of every layer's variant."""
    if settings.fields.get("rotation_config") or settings.fields.get("spinquant_config"):
        raise settings.unsupported("AutoRound and a rotation", "it without one")
    settings.choice("AutoRound", "data_type", ("int", "int_sym", "int_asym"), default="int")
    packing = settings.choice("AutoRound", "packing_format", _PACKINGS, _DEFAULT_PACKING)
    layers = settings.section("extra_config")
    overrides = {name: _sizes(layers.section(name)) for name in layers.fields}
    dynamic = {
        name: sizes
        for name, sizes in overrides.items()
        if sizes.get("bits") not in _UNQUANTIZED_BITS
    }
    fields = _sizes(settings) | {"format": _PACKINGS[packing], "dynamic": dynamic}
    if fields["format"] == "gemm":
        return AwqReader(QuantConfig(settings.model, fields))
    return GptqReader(QuantConfig(settings.model, fields | {"desc_act": False}))


def _sizes(settings: QuantConfig) -> dict[str, Any]:
    return {key: value for key, value in settings.fields.items() if key in ("bits", "group_size")}
