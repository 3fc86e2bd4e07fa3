"""Translates a GGUF's RoPE settings to the `rope_parameters` of a config.json."""

import math

from outsize.checkpoint.gguf.description import MAX_CONTEXT_TOKENS, Fields, GgufDescription

DEFAULT_THETA = 10_000

_SCALING_TYPES = ("none", "linear", "yarn", "longrope")
_YARN_FIELDS = {
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_attn_factor": "attention_factor",
}

# The values of Llama 3's config, which no GGUF states.
_LLAMA_3_LOW_FREQ_FACTOR = 1.0
_LLAMA_3_HIGH_FREQ_FACTOR = 4.0
_LLAMA_3_TRAINED_TOKENS = 8192


def rope_parameters(gguf: GgufDescription, *, truncates_yarn: bool) -> Fields:
    """Return the parameters of plain, linear or YaRN RoPE, which the metadata alone describes."""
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
    rope["rope_type"] = scaling_type
    rope["factor"] = factor
    if scaling_type == "yarn":
        rope["original_max_position_embeddings"] = trained_context(gguf)
        rope["truncate"] = gguf.get("rope.scaling.yarn_truncate", bool, truncates_yarn)
        for key, field in _YARN_FIELDS.items():
            if gguf.get(key, float, 0):
                rope[field] = gguf.positive(key)
    return rope


def _scaling_factor(gguf: GgufDescription) -> float:
    for key in ("rope.scaling.factor", "rope.scale_linear"):  # The second is the older name.
        if gguf.get(key, float, 0):
            return gguf.positive(key)
    return 1


def trained_context(gguf: GgufDescription) -> int:
    """Return the context, in tokens, that the model had before its RoPE was scaled."""
    context_tokens = gguf.get("context_length", int)
    return gguf.count("rope.scaling.original_context_length", context_tokens, MAX_CONTEXT_TOKENS)


def parameters_from_divisors(theta: float, divisors: list[float], context_tokens: int) -> Fields:
    """Return parameters under which transformers divides each frequency by its divisor.

    That is all that a GGUF keeps of Llama 3's RoPE. Unless Llama 3's own rule gives these
    divisors, they are passed on as they are, as a LongRoPE that is the same at any length.
    """
    if context_tokens > _LLAMA_3_TRAINED_TOKENS and _follow_llama_3_rule(theta, divisors):
        return {
            "rope_type": "llama3",
            "factor": max(divisors),
            "low_freq_factor": _LLAMA_3_LOW_FREQ_FACTOR,
            "high_freq_factor": _LLAMA_3_HIGH_FREQ_FACTOR,
            "original_max_position_embeddings": _LLAMA_3_TRAINED_TOKENS,
        }
    return {
        "rope_type": "longrope",
        "short_factor": divisors,
        "long_factor": divisors,
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": context_tokens,
    }


def _follow_llama_3_rule(theta: float, divisors: list[float]) -> bool:
    """Return whether slow frequencies are divided fully, fast ones not, and the rest in between."""
    low = _LLAMA_3_LOW_FREQ_FACTOR
    high = _LLAMA_3_HIGH_FREQ_FACTOR
    for index, divisor in enumerate(divisors):
        wavelength = 2 * math.pi * theta ** (index / len(divisors))
        num_turns = _LLAMA_3_TRAINED_TOKENS / wavelength
        unscaled_share = min(1, max(0, (num_turns - low) / (high - low)))
        expected = 1 / ((1 - unscaled_share) / max(divisors) + unscaled_share)
        if not math.isclose(divisor, expected, rel_tol=1e-4):
            return False
    return True
