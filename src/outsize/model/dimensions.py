"""Takes a model's dimensions from its config, and from the tensors that transformers builds."""

import re
from collections import Counter

import torch
from torch import nn
from transformers import PreTrainedConfig

from outsize.checkpoint.source import CheckpointSource
from outsize.errors import InputError
from outsize.model.config import context_limit, read_config, stated_dtype
from outsize.model.meta_model import MetaModel
from outsize.planner.catalog.dimensions import Dimensions, TensorDimensions
from outsize.planner.catalog.quantization import Quantization

_DEFAULT_FFN_RATIO = 4  # times the hidden size


def read_dimensions(source: CheckpointSource) -> Dimensions:
    """Return what the estimators of other engines need to know of a model. No weight is read."""
    config = read_config(source)
    text_config = config.get_text_config(decoder=True)
    model = MetaModel(config, torch.float32).model
    num_layers = _stated_size(text_config, "num_hidden_layers")
    hidden_size = _stated_size(text_config, "hidden_size")
    if not (num_layers and hidden_size):
        raise InputError(
            f"The config.json of {source.name} does not state its layers and width "
            "in the usual way."
        )
    num_heads = _stated_size(text_config, "num_attention_heads")
    head_dim = _stated_size(text_config, "qk_head_dim", "head_dim")
    experts_per_token = _stated_size(text_config, "num_experts_per_tok")
    window = _stated_size(text_config, "sliding_window")
    default_layer_type = "sliding_attention" if window else "full_attention"
    layer_types = getattr(text_config, "layer_types", None) or [default_layer_type] * num_layers
    tensors = _count_tensors(model)
    return Dimensions(
        name=source.name,
        model_type=config.model_type,
        dtype=str(stated_dtype(config) or torch.float32).removeprefix("torch."),
        layers=num_layers,
        hidden=hidden_size,
        heads=num_heads,
        kv_heads=_num_kv_heads(text_config, num_heads),
        head_dim=head_dim or hidden_size // max(1, num_heads),
        ffn=_active_ffn_size(text_config, hidden_size, experts_per_token),
        vocabulary=text_config.vocab_size,
        context=context_limit(config),
        tensors=tensors,
        full_layers=layer_types.count("full_attention") if num_heads else 0,
        sliding_layers=layer_types.count("sliding_attention"),
        window=window,
        latent=_latent_size(text_config),
        experts=_stated_size(text_config, "num_local_experts", "num_experts", "n_routed_experts"),
        routed_experts=experts_per_token,
        is_gated=any("gate" in tensor.name for tensor in tensors),
        has_rope=any("inv_freq" in name for name, _ in model.named_buffers()),
        has_sdpa=bool(model._supports_sdpa),
        quantization=Quantization.of(source.config_fields().get("quantization_config")),
    )


def _stated_size(config: PreTrainedConfig, *names: str) -> int:
    """Return the first of these fields that is a positive integer, or else 0."""
    for name in names:
        value = getattr(config, name, None)
        if isinstance(value, int) and value > 0:
            return value
    return 0


def _count_tensors(model: nn.Module) -> tuple[TensorDimensions, ...]:
    """Return the parameters, with those that differ only in their block's number as one."""
    counts = Counter(
        (re.sub(r"\.\d+\.", ".*.", name), tuple(parameter.shape))
        for name, parameter in model.named_parameters()
    )
    return tuple(TensorDimensions(name, shape, count) for (name, shape), count in counts.items())


def _num_kv_heads(config: PreTrainedConfig, num_heads: int) -> int:
    is_multi_query = getattr(config, "multi_query", False)
    # Falcon's new architecture ignores that field.
    if is_multi_query and not getattr(config, "new_decoder_architecture", False):
        return 1
    return _stated_size(config, "num_key_value_heads", "num_kv_heads") or num_heads


def _active_ffn_size(config: PreTrainedConfig, hidden_size: int, experts_per_token: int) -> int:
    """Return the inner width of the MLP, or of all the experts that one token goes through."""
    names = ["intermediate_size", "ffn_dim", "ffn_hidden_size"]
    if experts_per_token:
        names.insert(0, "moe_intermediate_size")
    size = _stated_size(config, *names) or _DEFAULT_FFN_RATIO * hidden_size
    return size * max(1, experts_per_token)


def _latent_size(config: PreTrainedConfig) -> int:
    """Return the values that latent attention caches for a token, or 0 for other attention."""
    rank = _stated_size(config, "kv_lora_rank")
    return rank + _stated_size(config, "qk_rope_head_dim") if rank else 0
