"""Reads config.json, and refuses what is not a causal language model that we can run."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from outsize.checkpoint.quant_formats.methods import SETTINGS_KEYS, find_method
from outsize.checkpoint.source import CheckpointSource
from outsize.errors import InputError, first_line
from outsize.model.compatibility import is_listed, modes_for
from outsize.model.model_classes import generating_types

_OTHER_TASKS = re.compile(
    r"For(MaskedLM|PreTraining|QuestionAnswering|MultipleChoice|\w+Classification)$"
)
_SAME_TYPES = {"kimi_k2": "deepseek_v3"}
"""Types that transformers lacks, and that are another under a new name."""
_LAYER_COUNT_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_MAX_LAYERS = 2000  # Even on the meta device, building each layer takes time and memory.


def read_config(source: CheckpointSource) -> PreTrainedConfig:
    """Return the config as one of transformers' own classes. `auto_map` is never followed."""
    fields = source.config_fields()
    if isinstance(fields.get("model_type"), str):
        fields["model_type"] = _SAME_TYPES.get(fields["model_type"], fields["model_type"])
    _check_model_type(source.name, fields)
    find_method(source.name, fields)  # Refuses a quantization that we cannot read.
    _check_layer_count(source.name, fields)

    # To transformers, the weights are plain ones.
    fields = without_quantization(PreTrainedConfig._decode_special_floats(fields))
    fields.pop("auto_map", None)
    if fields["model_type"] == "mistral" and "layer_types" in fields:  # as AutoConfig has it
        fields["model_type"] = "ministral"
    try:
        config: PreTrainedConfig = CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    except Exception as error:  # Each config class validates in its own way.
        raise InputError(
            f"The config.json of {source.name} is not valid: {first_line(error)}"
        ) from None
    if not (_is_causal(config) and _has_text_model_that_runs(config)):
        raise _not_causal_error(source.name, config.model_type)
    return config


def without_quantization(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a config's fields, and of its text config's, that names no quantization."""
    plain = {key: value for key, value in fields.items() if key not in SETTINGS_KEYS}
    if isinstance(plain.get("text_config"), dict):
        plain["text_config"] = without_quantization(plain["text_config"])
    return plain


def _check_model_type(name: str, fields: Mapping[str, Any]) -> None:
    model_type = fields.get("model_type")
    if not isinstance(model_type, str):
        raise InputError(f"The config.json of {name} names no model_type.")
    if model_type not in CONFIG_MAPPING:
        raise InputError(
            f"{name} is of type {model_type!r}, which transformers {transformers.__version__} "
            "does not have. outsize never runs code from a checkpoint."
        )
    if model_type not in generating_types():
        raise _not_causal_error(name, model_type)
    for architecture in fields.get("architectures") or []:
        if _OTHER_TASKS.search(str(architecture)):
            raise _not_causal_error(name, architecture)


def _check_layer_count(name: str, fields: Mapping[str, Any]) -> None:
    for part in (fields, fields.get("text_config")):
        if not isinstance(part, dict):
            continue
        for key in _LAYER_COUNT_KEYS:
            count = part.get(key)
            if isinstance(count, int) and not 0 < count <= _MAX_LAYERS:
                raise InputError(f"The config.json of {name} is not valid: {key} is {count:,}.")


def _has_text_model_that_runs(config: PreTrainedConfig) -> bool:
    """Return whether the type is known, or is a multimodal model around one that is."""
    if is_listed(config.model_type):
        return True
    text_type = config.get_text_config(decoder=True).model_type
    return text_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and bool(modes_for(text_type))


def _is_causal(config: PreTrainedConfig) -> bool:
    text_config = config.get_text_config(decoder=True)
    is_bert = "bert" in str(type(text_config)).lower()
    if is_bert and getattr(text_config, "is_decoder", None) is False:
        return False
    if getattr(text_config, "use_bidirectional_attention", None) in (True, "all"):
        return False
    if not getattr(text_config, "is_causal", True):
        return False
    return not config.is_encoder_decoder


def _not_causal_error(name: str, kind: str) -> InputError:
    return InputError(
        f"{name} is not a causal language model (it is {kind}), so outsize cannot generate with it."
    )


def other_modalities(config: PreTrainedConfig) -> list[str]:
    """Return what a multimodal model takes besides text, such as "vision". We run none of it."""
    return [name for name in ("vision", "audio") if getattr(config, f"{name}_config", None)]


def context_limit(config: PreTrainedConfig) -> int | None:
    """Return the most tokens that the model was made for. Recurrent and ALiBi ones may not say."""
    text_config = config.get_text_config(decoder=True)
    for name in ("max_position_embeddings", "max_seq_len", "max_target_positions"):
        limit = getattr(text_config, name, None)
        if isinstance(limit, int) and limit > 0:
            return _limit_with_rope_scaling(text_config, limit)
    return None


def _limit_with_rope_scaling(text_config: PreTrainedConfig, stated_limit: int) -> int:
    """Allow for the kinds of RoPE that may stretch the context without restating it."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("dynamic", "yarn"):
        return stated_limit
    trained_tokens = rope.get("original_max_position_embeddings") or stated_limit
    factor = rope.get("factor") or 1
    return max(stated_limit, int(trained_tokens * factor))


def stretch_context(config: PreTrainedConfig, num_tokens: int) -> None:
    """Raise the config's context to `num_tokens`. Only random weights have tables of any size."""
    text_config = config.get_text_config(decoder=True)
    for name in ("max_position_embeddings", "max_seq_len"):
        limit = getattr(text_config, name, None)
        if isinstance(limit, int) and 0 < limit < num_tokens:
            setattr(text_config, name, num_tokens)


def stated_dtype(config: PreTrainedConfig) -> torch.dtype | None:
    """Return the dtype that the config states, if it is one that we compute in."""
    dtype = config.dtype or config.get_text_config(decoder=True).dtype
    return dtype if dtype in (torch.float32, torch.float16, torch.bfloat16) else None
