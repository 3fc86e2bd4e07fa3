"""Translates between a GGUF's settings for generation and a generation_config.json."""

from collections.abc import Mapping
from typing import Any

from outsize.checkpoint.gguf import vocabulary
from outsize.checkpoint.gguf.metadata import GgufMetadata

_SAMPLING_PREFIX = "general.sampling."
_SUPPRESSED_KEY = "tokenizer.ggml.suppress_tokens"
_FIELDS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_LLAMA_CPP_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
_TRANSFORMERS_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
_UNSUPPORTED_SAMPLERS = ("mirostat", "xtc_probability")


def read_generation_config(metadata: GgufMetadata) -> dict[str, Any]:
    """Return the generation_config.json that a file's metadata stands for."""
    stated = {}
    for key, field in _FIELDS.items():
        value = metadata.get(_SAMPLING_PREFIX + key, float, None)
        if value is not None:
            stated[field] = value if isinstance(value, int) else float(f"{value:.7g}")
    config = with_sampling(stated, _LLAMA_CPP_DEFAULTS)
    for key in _UNSUPPORTED_SAMPLERS:
        if value := metadata.values.get(_SAMPLING_PREFIX + key):
            config[key] = value
    if _SUPPRESSED_KEY in metadata.values:
        config["suppress_tokens"] = list(metadata.array(_SUPPRESSED_KEY))
    if stop_ids := vocabulary.stop_ids(metadata):
        config["eos_token_id"] = stop_ids
    return config


def with_sampling(stated: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return `stated` as fields of a generation config. If it asks to sample, add `defaults`."""
    if stated.keys().isdisjoint(defaults):
        return dict(stated)
    config = {**defaults, **stated}
    is_greedy = isinstance(config["temperature"], int | float) and config["temperature"] <= 0
    if is_greedy:
        others = {name: value for name, value in stated.items() if name not in defaults}
        return others | {"do_sample": False}
    return config | {"do_sample": True}


def generation_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metadata that stands for a generation_config.json."""
    stated = {name: value for name, value in config.items() if value is not None}
    if stated.get("do_sample"):
        stated = _TRANSFORMERS_DEFAULTS | stated
    else:
        stated = {name: stated[name] for name in stated.keys() - _TRANSFORMERS_DEFAULTS.keys()}
    keys: dict[str, Any] = {}
    for key, field in _FIELDS.items():
        if field in stated:
            value_type = int if field == "top_k" else float
            keys[_SAMPLING_PREFIX + key] = value_type(stated[field])
    if stated.get("suppress_tokens"):
        keys[_SUPPRESSED_KEY] = stated["suppress_tokens"]
    return keys
