"""Reads the fields of a generation config that go beyond `SamplingParams`."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from outsize.errors import InputError
from outsize.inference.tokenizer.tokenizer import Tokenizer

# Fields that change which tokens come, and that are not applied, each with its value for "off".
_UNAPPLIED_FIELDS = {
    "begin_suppress_tokens": None,
    "encoder_no_repeat_ngram_size": None,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": None,
    "eta_cutoff": None,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 1,
    "min_new_tokens": None,
    "no_repeat_ngram_size": None,
    "num_beams": 1,
    "penalty_alpha": None,
    "sequence_bias": None,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
    # These are llama.cpp's and Ollama's.
    "frequency_penalty": None,
    "mirostat": None,
    "presence_penalty": None,
    "seed": -1,
    "tfs_z": 1,
    "xtc_probability": None,
}


def eos_token_ids(
    generation_config: Mapping[str, Any], config: PreTrainedConfig, tokenizer: Tokenizer
) -> frozenset[int]:
    """Return the tokens that end an answer."""
    stated = getattr(config.get_text_config(decoder=True), "eos_token_id", None)
    stated = getattr(config, "eos_token_id", stated)
    stated = generation_config.get("eos_token_id", stated)
    eos_ids = set(stated if isinstance(stated, list) else [stated]) - {None}
    # A chat model's config often names only the end token of its base model.
    if tokenizer.eos_id is not None and (tokenizer.has_chat_template or not eos_ids):
        eos_ids.add(tokenizer.eos_id)
    return frozenset(eos_ids)


def banned_ids(
    config: Mapping[str, Any], eos_ids: frozenset[int], vocabulary_size: int
) -> frozenset[int]:
    """Return the tokens that the model must never give."""
    suppressed = _token_ids("suppress_tokens", config.get("suppress_tokens") or [])
    single_words = {word[0] for word in _bad_words(config) if len(word) == 1}
    token_ids = {*suppressed, *(single_words - eos_ids)}  # transformers spares the end token too.
    return frozenset(token_id for token_id in token_ids if 0 <= token_id < vocabulary_size)


def unapplied_fields(config: Mapping[str, Any]) -> list[str]:
    """Return the names of the settings that the config turns on, and that outsize lacks."""
    names = [
        name
        for name, off in _UNAPPLIED_FIELDS.items()
        if config.get(name) not in (None, 0, [], off)
    ]
    if any(len(word) > 1 for word in _bad_words(config)):
        names.append("bad_words_ids of several tokens")
    return names


def _bad_words(config: Mapping[str, Any]) -> list[list[int]]:
    words = config.get("bad_words_ids") or []
    if not isinstance(words, list):
        raise InputError("bad_words_ids must be a list of lists of token ids.")
    return [_token_ids("each of bad_words_ids", word) for word in words]


def _token_ids(name: str, value: Any) -> list[int]:
    if not isinstance(value, list) or not all(isinstance(item, int) for item in value):
        raise InputError(f"{name} must be a list of token ids.")
    return value
