"""Works out from a `quantization_config` alone how many bits each of a model's matrices takes.

The config may say anything, so a value of the wrong type counts as absent.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Self

_SCALE_BITS = 16
_MXFP4_BITS = 4.25
_DEFAULT_BITS = 8
_UNQUANTIZED_BITS = 16

_BITS_BY_NAME = {"nvfp4": 4.5, "fp4": _MXFP4_BITS, "mxfp8": 8.25, "fp8": 8}
"""The first of these that is part of a format's name tells its size."""

_IGNORE_KEYS = (
    "ignore",
    "ignored_layers",
    "exclude_modules",
    "modules_to_not_convert",
    "llm_int8_skip_modules",
)
_OVERRIDE_KEYS = ("quantized_layers", "extra_config")
_WRAPPER_PREFIX = re.compile(r"language_model\\?\.")
"""A multimodal checkpoint has this in its names, and its text model may not."""


@dataclass(frozen=True)
class Quantization:
    """How a checkpoint's weights are quantized. Bits include a weight's share of the scales."""

    method: str
    bits: float | None
    """For the matrices of the blocks, or None if they are not quantized."""
    expert_bits: float | None
    ignored: tuple[str, ...]
    """Names, globs and `re:` patterns of the modules that are not quantized."""
    bits_by_module: dict[str, float] = field(hash=False)

    @classmethod
    def of(cls, fields: Any) -> Self | None:
        """Read a config's `quantization_config`. Return None if it is not a dictionary."""
        if not isinstance(fields, dict):
            return None
        method = str(fields.get("quant_method", "unnamed"))
        is_mixed = fields.get("quant_algo") == "MIXED_PRECISION"
        bits = None if is_mixed else _stated_bits(fields)
        expert_format = fields.get("moe_quant_algo") or fields.get("expert_dtype")
        patterns = [name for key in _IGNORE_KEYS for name in _typed(fields, key, list)]
        bits_by_module = {}
        for key in _OVERRIDE_KEYS:
            for module, overrides in _typed(fields, key, dict).items():
                if isinstance(overrides, dict):
                    own_fields = overrides if is_mixed else fields | overrides
                    bits_by_module[_module_name(module)] = _stated_bits(own_fields)
        return cls(
            method=method,
            bits=None if method == "mxfp4" else bits,  # It quantizes only experts.
            expert_bits=_named_bits(expert_format) or bits,
            ignored=tuple(_WRAPPER_PREFIX.sub("", str(pattern)) for pattern in patterns),
            bits_by_module=bits_by_module,
        )

    def bits_of(self, parameter: str, is_experts: bool) -> float | None:
        """Return the bits of a block's matrix or stack of experts, or None if it stays plain."""
        module = _module_name(parameter.removesuffix(".weight"))
        if any(_names_module(pattern, module) for pattern in self.ignored):
            return None
        while module and module not in self.bits_by_module:
            module, _, _ = module.rpartition(".")
        bits = self.bits_by_module.get(module, self.expert_bits if is_experts else self.bits)
        return bits if bits and bits < _UNQUANTIZED_BITS else None


def _typed(fields: dict[str, Any], key: str, kind: type) -> Any:
    value = fields.get(key)
    return value if isinstance(value, kind) else kind()


def _module_name(name: str) -> str:
    """Return the same name for a module with or without a wrapper, and for all of its experts."""
    return re.sub(r"\.experts\..*", ".experts", _WRAPPER_PREFIX.sub("", name))


def _names_module(pattern: str, module: str) -> bool:
    """Return whether a pattern is for `module` or for one that contains it."""
    if pattern.startswith("re:"):
        with suppress(re.error):
            return bool(re.match(pattern.removeprefix("re:"), module))
    return fnmatchcase(f".{module}.", f"*.{pattern}.*")


def _named_bits(format_name: object) -> float | None:
    name = str(format_name).lower()
    return next((bits for part, bits in _BITS_BY_NAME.items() if part in name), None)


def _stated_bits(fields: dict[str, Any]) -> float:
    if fields.get("load_in_4bit"):  # Each 64 weights have a scale of 32 bits, or of 8.
        return 4 + (8 if fields.get("bnb_4bit_use_double_quant") else 32) / 64
    scheme = _weights_scheme(fields)
    bits = _typed(scheme, "bits", int) or _typed(scheme, "num_bits", int)
    if not bits:
        return _named_bits(fields.get("quant_algo") or fields.get("quant_method")) or _DEFAULT_BITS
    group_size = _typed(scheme, "group_size", int)
    if group_size <= 0:
        return float(bits)
    if scheme.get("type") == "float":
        group_bits = 8
    elif "num_bits" in scheme and scheme.get("symmetric") is not False:
        group_bits = _SCALE_BITS
    else:
        group_bits = _SCALE_BITS + bits  # A zero point is as wide as a weight.
    return float(bits + group_bits / group_size)


def _weights_scheme(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a `quantization_config` that has the weights' bits and group size.

    compressed-tensors nests them in its first group, and other methods have them at the top.
    """
    first_group = next(iter(_typed(fields, "config_groups", dict).values()), None)
    if isinstance(first_group, dict):
        return dict(_typed(first_group, "weights", dict))
    return fields
