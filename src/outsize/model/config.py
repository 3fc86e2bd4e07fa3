"""Reads config.json, and refuses what is not a causal language model that we can run."""

import re
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from outsize.checkpoint.quant_formats.methods import SETTINGS_KEYS, find_method
from outsize.checkpoint.source import CheckpointSource
from outsize.errors import InputError, first_line
from outsize.model.compatibility import census

_OTHER_TASKS = re.compile(
    r"For(MaskedLM|PreTraining|QuestionAnswering|MultipleChoice|\w+Classification)$"
)
_MAX_LAYERS = 2000


def read_config(source: CheckpointSource) -> PreTrainedConfig:
    """Always one of transformers' own classes: `auto_map` is never followed."""
    fields = source.config_fields()
    _check_fields(source.name, fields)
    fields = PreTrainedConfig._decode_special_floats(fields)
    fields = _without_quantization(fields)
    fields.pop("auto_map", None)
    if fields["model_type"] == "mistral" and "layer_types" in fields:  # as AutoConfig has it
        fields["model_type"] = "ministral"
    try:
        config: PreTrainedConfig = CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    except Exception as error:  # each config class validates in its own way
        raise InputError(
            f"The config.json of {source.name} is not valid: {first_line(error)}"
        ) from None
    text = config.get_text_config(decoder=True)
    only_encodes = getattr(text, "is_decoder", None) is False and "bert" in str(type(text)).lower()
    looks_ahead = getattr(text, "use_bidirectional_attention", None) in (
        True,
        "all",
    ) or not getattr(text, "is_causal", True)
    if only_encodes or looks_ahead or config.is_encoder_decoder:
        raise _not_causal(source.name, config.model_type)
    return config


def _without_quantization(fields: dict[str, Any]) -> dict[str, Any]:
    """To transformers, the weights are plain ones."""
    return {
        key: _without_quantization(value)
        if key == "text_config" and isinstance(value, dict)
        else value
        for key, value in fields.items()
        if key not in SETTINGS_KEYS
    }


def _check_fields(name: str, fields: dict[str, Any]) -> None:
    model_type = fields.get("model_type")
    if not isinstance(model_type, str):
        raise InputError(f"The config.json of {name} names no model_type.")
    if model_type not in CONFIG_MAPPING:
        raise InputError(
            f"{name} is of type {model_type!r}, which transformers {transformers.__version__} does not have. "
            "outsize never runs code from a checkpoint."
        )
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and model_type not in census():
        raise _not_causal(name, model_type)
    for architecture in fields.get("architectures") or []:
        if _OTHER_TASKS.search(str(architecture)):
            raise _not_causal(name, architecture)
    find_method(name, fields)
    for part in (fields, fields.get("text_config")):
        for key in ("num_hidden_layers", "n_layer", "n_layers", "num_layers"):
            if (
                isinstance(part, dict)
                and isinstance(part.get(key), int)
                and not 0 < part[key] <= _MAX_LAYERS
            ):
                raise InputError(f"The config.json of {name} is not valid: {key} is {part[key]:,}.")


def _not_causal(name: str, kind: str) -> InputError:
    return InputError(
        f"{name} is not a causal language model (it is {kind}), so outsize cannot generate with it."
    )


def context_limit(config: PreTrainedConfig) -> int | None:
    """The longest sequence that the model was made for. Recurrent and ALiBi models may state none."""
    text = config.get_text_config(decoder=True)
    for name in ("max_position_embeddings", "max_seq_len", "max_target_positions"):
        if isinstance(limit := getattr(text, name, None), int) and limit > 0:
            rope = getattr(text, "rope_parameters", None) or {}
            if rope.get("rope_type") in (
                "dynamic",
                "yarn",
            ):  # these may stretch it without restating it
                trained = rope.get("original_max_position_embeddings") or limit
                return max(limit, int(trained * (rope.get("factor") or 1)))
            return limit
    return None


def stretch_context(config: PreTrainedConfig, num_tokens: int) -> None:
    """For random weights, whose position tables can be any size."""
    text = config.get_text_config(decoder=True)
    for name in ("max_position_embeddings", "max_seq_len"):
        if isinstance(getattr(text, name, None), int) and 0 < getattr(text, name) < num_tokens:
            setattr(text, name, num_tokens)


def stated_dtype(config: PreTrainedConfig) -> torch.dtype | None:
    dtype = config.dtype or config.get_text_config(decoder=True).dtype
    return dtype if dtype in (torch.float32, torch.float16, torch.bfloat16) else None
