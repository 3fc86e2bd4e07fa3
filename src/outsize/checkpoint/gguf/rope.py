"""Pairs a GGUF's RoPE settings with the `rope_parameters` of a config.json."""

import math
from dataclasses import dataclass

from outsize.checkpoint.gguf.description import MAX_CONTEXT_TOKENS, Fields, GgufDescription
from outsize.checkpoint.gguf.settings import Keys, Setting
from outsize.errors import InputError

DEFAULT_THETA = 10_000
DIVISORS_TENSOR = "rope_freqs.weight"

_SCALING_TYPES = ("none", "linear", "yarn", "longrope")
_YARN_FIELDS = {
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_LONG_ROPE_TENSORS = {
    "rope_factors_long.weight": "long_factor",
    "rope_factors_short.weight": "short_factor",
}
_ATTENTION_FACTOR_KEY = "rope.scaling.attn_factor"
_MSCALE_KEY = "rope.scaling.yarn_log_multiplier"
_TRAINED_CONTEXT_KEY = "rope.scaling.original_context_length"

# The values of Llama 3's config, which no GGUF states.
_LLAMA_3 = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@dataclass(frozen=True, kw_only=True)
class Rope(Setting):
    """Plain, linear, YaRN, Llama 3's or LongRoPE. It comes after the setting for `head_dim`."""

    is_partial: bool = False
    """Whether the model's code can rotate only a part of each head."""
    truncates_yarn: bool = True
    """YaRN's `truncate`, where the file does not say."""
    mscale_unit: float | None = None
    """What the converter multiplies YaRN's `mscale_all_dim` by, if the family has that."""
    has_divisors: bool = True
    """Whether `DIVISORS_TENSOR` stands for a part of the config, and not for a parameter."""
    has_window_theta: bool = False
    """Whether the layers with a sliding window have a plain RoPE of their own."""
    default_window_theta: float | None = None
    """Their base where the file does not say, if it is not that of the other layers."""

    def read(self, gguf: GgufDescription, fields: Fields) -> Fields:
        """Read the keys, and any tensors of factors."""
        head_dim = fields["head_dim"]
        rotary_dim = gguf.count("rope.dimension_count", head_dim, limit=head_dim)
        rope = self._read_scaling(gguf)
        if self.is_partial:
            rope["partial_rotary_factor"] = rotary_dim / head_dim
        elif rotary_dim != head_dim:
            raise gguf.invalid("rope.dimension_count")

        context_tokens = fields["max_position_embeddings"]
        if _LONG_ROPE_TENSORS.keys() & gguf.tensors.keys():
            rope |= _read_long_rope(gguf, rotary_dim, context_tokens)
        elif self.has_divisors and DIVISORS_TENSOR in gguf.tensors:
            rope |= _read_divisors(gguf, rope, rotary_dim, context_tokens)
        if "attention_factor" not in rope and gguf.positive(_ATTENTION_FACTOR_KEY, 1) != 1:
            raise gguf.invalid(_ATTENTION_FACTOR_KEY)

        if self.has_window_theta:
            default_theta = self.default_window_theta or rope["rope_theta"]
            window_theta = gguf.positive("rope.freq_base_swa", default_theta)
            window_rope = {"rope_type": "default", "rope_theta": window_theta}
            rope = {"full_attention": rope, "sliding_attention": window_rope}
        return {"rope_parameters": rope}

    def _read_scaling(self, gguf: GgufDescription) -> Fields:
        """Return the parameters of plain, linear or YaRN RoPE, which the keys alone describe."""
        rope: Fields = {
            "rope_type": "default",
            "rope_theta": gguf.positive("rope.freq_base", DEFAULT_THETA),
        }
        scaling_type = gguf.get("rope.scaling.type", str, "linear")
        factor = _scaling_factor(gguf)
        if scaling_type not in _SCALING_TYPES:
            raise gguf.invalid("rope.scaling.type")
        if scaling_type in ("none", "longrope") or factor == 1:  # LongRoPE's factors are tensors.
            return rope
        rope |= {"rope_type": scaling_type, "factor": factor}
        if scaling_type == "yarn":
            rope |= self._read_yarn(gguf, factor)
        return rope

    def _read_yarn(self, gguf: GgufDescription, factor: float) -> Fields:
        yarn: Fields = {
            "original_max_position_embeddings": trained_context(gguf),
            "truncate": gguf.get("rope.scaling.yarn_truncate", bool, self.truncates_yarn),
        }
        for key, field in _YARN_FIELDS.items():
            if gguf.get(key, float, 0):
                yarn[field] = gguf.positive(key)
        if gguf.get(_MSCALE_KEY, float, 0):
            if not self.mscale_unit:
                raise gguf.invalid(_MSCALE_KEY)
            mscale = round(gguf.positive(_MSCALE_KEY) / self.mscale_unit, 6)
            return yarn | {"mscale": mscale, "mscale_all_dim": mscale}
        attention_factor = gguf.positive(_ATTENTION_FACTOR_KEY, 1)
        if attention_factor != 1:
            yarn["attention_factor"] = attention_factor * _yarn_scale(factor)
        return yarn

    def write(self, fields: Fields) -> Keys:
        """Write all but the factors that go in tensors."""
        rope = _main_parameters(fields)
        keys: Keys = {
            "rope.freq_base": float(rope["rope_theta"]),
            "rope.dimension_count": _rotary_dim(fields),
        }
        if self.has_window_theta:
            window_rope = fields["rope_parameters"]["sliding_attention"]
            if window_rope["rope_type"] != "default":
                raise _cannot_state(f"{window_rope['rope_type']} RoPE in a sliding window")
            keys["rope.freq_base_swa"] = float(window_rope["rope_theta"])
        rope_type = rope["rope_type"]
        if rope_type in ("linear", "yarn"):
            keys |= {"rope.scaling.type": rope_type, "rope.scaling.factor": float(rope["factor"])}
        if rope_type == "yarn":
            keys |= self._write_yarn(rope)
        elif rope_type == "longrope":
            keys |= _write_long_rope(rope, fields["max_position_embeddings"])
        elif rope_type not in ("default", "linear", "llama3"):
            raise _cannot_state(f"{rope_type} RoPE")
        return keys

    def _write_yarn(self, rope: Fields) -> Keys:
        keys: Keys = {
            _TRAINED_CONTEXT_KEY: rope["original_max_position_embeddings"],
            "rope.scaling.yarn_truncate": rope.get("truncate", True),
        }
        keys |= {key: float(rope[name]) for key, name in _YARN_FIELDS.items() if rope.get(name)}
        mscale = rope.get("mscale_all_dim")
        if mscale:
            if not self.mscale_unit or rope.get("mscale") != mscale or rope.get("attention_factor"):
                raise _cannot_state("YaRN with this mscale")
            keys[_MSCALE_KEY] = self.mscale_unit * mscale
        elif rope.get("attention_factor"):
            keys[_ATTENTION_FACTOR_KEY] = rope["attention_factor"] / _yarn_scale(rope["factor"])
        return keys

    def write_tensors(self, fields: Fields) -> dict[str, list[float]]:
        """Write what Llama 3's RoPE and LongRoPE divide each frequency by."""
        rope = _main_parameters(fields)
        if rope["rope_type"] == "llama3":
            return {DIVISORS_TENSOR: _llama_3_divisors(rope, _rotary_dim(fields) // 2)}
        if rope["rope_type"] == "longrope":
            return {name: rope[field] for name, field in _LONG_ROPE_TENSORS.items()}
        return {}


def trained_context(gguf: GgufDescription) -> int:
    """Return the context, in tokens, that the model had before its RoPE was scaled."""
    context_tokens = gguf.get("context_length", int)
    return gguf.count(_TRAINED_CONTEXT_KEY, context_tokens, MAX_CONTEXT_TOKENS)


def _main_parameters(fields: Fields) -> Fields:
    """Return the RoPE of the layers that have no sliding window."""
    rope: Fields = fields["rope_parameters"].get("full_attention", fields["rope_parameters"])
    return rope


def _rotary_dim(fields: Fields) -> int:
    return int(fields["head_dim"] * _main_parameters(fields).get("partial_rotary_factor", 1))


def _cannot_state(what: str) -> InputError:
    return InputError(f"A GGUF cannot describe {what}, which this model has.")


def _scaling_factor(gguf: GgufDescription) -> float:
    # The second is the older name.
    factors = {key: gguf.get(key, float, 0) for key in ("rope.scaling.factor", "rope.scale_linear")}
    return next((gguf.positive(key) for key, factor in factors.items() if factor), 1)


def _yarn_scale(factor: float) -> float:
    """Return what YaRN usually multiplies the rotated values by."""
    return 1 + 0.1 * math.log(max(factor, 1))


def _read_long_rope(gguf: GgufDescription, rotary_dim: int, context_tokens: int) -> Fields:
    trained_tokens = trained_context(gguf)
    rope = {
        "rope_type": "longrope",
        "attention_factor": gguf.positive(_ATTENTION_FACTOR_KEY, 1),
        "factor": context_tokens / trained_tokens,
        "original_max_position_embeddings": trained_tokens,
    }
    for name, field in _LONG_ROPE_TENSORS.items():
        rope[field] = gguf.positive_values(name, rotary_dim // 2)
    return rope


def _write_long_rope(rope: Fields, context_tokens: int) -> Keys:
    trained_tokens = rope["original_max_position_embeddings"]
    factor = max(1, rope.get("factor") or context_tokens / trained_tokens)
    usual_scale = math.sqrt(1 + math.log(factor) / math.log(trained_tokens))
    scale = rope.get("long_mscale") or rope.get("attention_factor") or usual_scale
    return {_TRAINED_CONTEXT_KEY: trained_tokens, _ATTENTION_FACTOR_KEY: float(scale)}


def _read_divisors(
    gguf: GgufDescription, rope: Fields, rotary_dim: int, context_tokens: int
) -> Fields:
    """Return parameters under which transformers divides each frequency by the file's divisor.

    That is all that a GGUF keeps of Llama 3's RoPE. Unless Llama 3's own rule gives these
    divisors, they are passed on as they are, as a LongRoPE that is the same at any length.
    """
    if rope["rope_type"] == "yarn":  # transformers cannot do both.
        raise gguf.invalid("rope.scaling.type")
    stored_divisors = gguf.positive_values(DIVISORS_TENSOR, rotary_dim // 2)
    divisors = [divisor * rope.get("factor", 1) for divisor in stored_divisors]
    llama_3: Fields = _LLAMA_3 | {"factor": max(divisors)}
    expected = _llama_3_divisors(rope | llama_3, len(divisors))
    is_llama_3 = context_tokens > llama_3["original_max_position_embeddings"] and all(
        math.isclose(*pair, rel_tol=1e-4) for pair in zip(divisors, expected, strict=True)
    )
    if is_llama_3:
        return llama_3
    return {
        "rope_type": "longrope",
        "short_factor": divisors,
        "long_factor": divisors,
        "factor": 1.0,
        "attention_factor": gguf.positive(_ATTENTION_FACTOR_KEY, 1),
        "original_max_position_embeddings": context_tokens,
    }


def _llama_3_divisors(rope: Fields, num_frequencies: int) -> list[float]:
    """Divide slow frequencies fully, fast ones not at all, and the rest by something in between."""
    low = rope["low_freq_factor"]
    high = rope["high_freq_factor"]
    divisors = []
    for index in range(num_frequencies):
        wavelength = 2 * math.pi * rope["rope_theta"] ** (index / num_frequencies)
        num_turns = rope["original_max_position_embeddings"] / wavelength
        if num_turns <= low or num_turns >= high:
            unscaled_share = float(num_turns >= high)
        else:
            unscaled_share = (num_turns - low) / (high - low)
        divisors.append(1 / ((1 - unscaled_share) / rope["factor"] + unscaled_share))
    return divisors
