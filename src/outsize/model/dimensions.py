"""Takes a model's dimensions from its config, and from the tensors that transformers builds for it."""

import re
from collections import Counter
from typing import Any

import torch
from transformers import PreTrainedConfig

from outsize.checkpoint.source import CheckpointSource
from outsize.errors import InputError
from outsize.model.config import context_limit, read_config, stated_dtype
from outsize.model.meta_model import MetaModel
from outsize.planner.catalog.dimensions import Dimensions, Quantization, TensorDimensions


def read_dimensions(source: CheckpointSource) -> Dimensions:
    config = read_config(source)
    text, model = config.get_text_config(decoder=True), MetaModel(config, torch.float32).model
    counts = Counter(
        (re.sub(r"\.\d+\.", ".*.", name), tuple(p.shape)) for name, p in model.named_parameters()
    )
    layers, hidden, heads = (
        _first(text, name) for name in ("num_hidden_layers", "hidden_size", "num_attention_heads")
    )
    if not (layers and hidden):
        raise InputError(
            f"The config.json of {source.name} does not state its layers and width in the usual way."
        )
    routed, window = _first(text, "num_experts_per_tok"), _first(text, "sliding_window")
    ffn = _first(
        text,
        *["moe_intermediate_size"] * bool(routed),
        "intermediate_size",
        "ffn_dim",
        "ffn_hidden_size",
    )
    kinds = (
        getattr(text, "layer_types", None)
        or ["sliding_attention" if window else "full_attention"] * layers
    )
    shares_one_head = getattr(text, "multi_query", False) and not getattr(
        text, "new_decoder_architecture", False
    )
    return Dimensions(
        name=source.name,
        model_type=config.model_type,
        dtype=str(stated_dtype(config) or torch.float32).removeprefix("torch."),
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=1
        if shares_one_head
        else _first(text, "num_key_value_heads", "num_kv_heads") or heads,
        head_dim=_first(text, "qk_head_dim", "head_dim") or hidden // max(1, heads),
        ffn=(ffn or 4 * hidden) * max(1, routed),
        vocabulary=text.vocab_size,
        context=context_limit(config),
        tensors=tuple(
            TensorDimensions(name, shape, copies) for (name, shape), copies in counts.items()
        ),
        full_layers=kinds.count("full_attention") if heads else 0,
        sliding_layers=kinds.count("sliding_attention"),
        window=window,
        latent=_first(text, "kv_lora_rank")
        and _first(text, "kv_lora_rank") + _first(text, "qk_rope_head_dim"),
        experts=_first(text, "num_local_experts", "num_experts", "n_routed_experts"),
        routed_experts=routed,
        is_gated=any("gate" in name for name, _ in counts),
        has_rope=any("inv_freq" in name for name, _ in model.named_buffers()),
        has_sdpa=bool(model._supports_sdpa),
        quantization=Quantization.of(source.config_fields().get("quantization_config")),
    )


def _first(config: PreTrainedConfig, *names: str) -> int:
    values: list[Any] = [getattr(config, name, None) for name in names]
    return next((value for value in values if isinstance(value, int) and value > 0), 0)
