"""What differs between the families of models that outsize reads from GGUF.

`FAMILIES`, at the end, lists them. What a file leaves unsaid is as llama.cpp assumes it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from outsize.checkpoint.gguf import rope
from outsize.checkpoint.gguf.description import Fields, GgufDescription
from outsize.checkpoint.gguf.metadata import GgufArray


@dataclass(frozen=True)
class GgufFamily:
    """How to see the GGUFs of one architecture as a transformers model."""

    config_fields: Callable[[GgufDescription, Fields], Fields]
    """Given the fields that all families have, returns those to add or replace."""
    tensor_names: Mapping[str, str] = field(default_factory=dict)
    """transformers' name for each tensor of a layer that Llama lacks, or names otherwise."""
    interleaves_heads: bool = False
    """Whether llama.cpp's converter interleaves the halves of each query and key head."""
    adds_one_to_norms: bool = False
    """Whether the converter stores `1 + weight` for each norm."""
    has_gpt_oss_experts: bool = False
    """Whether transformers has experts as [inputs, outputs], with gate and up alternating."""
    truncates_yarn: bool = True
    """YaRN's `truncate`, where the file does not say."""


def _model_class(model_type: str, class_prefix: str) -> Fields:
    return {"model_type": model_type, "architectures": [f"{class_prefix}ForCausalLM"]}


def _expert_counts(gguf: GgufDescription) -> Fields:
    num_experts = gguf.count("expert_count")
    return {
        "num_local_experts": num_experts,
        "num_experts_per_tok": gguf.count("expert_used_count", limit=num_experts),
    }


def _layer_types(gguf: GgufDescription, common: Fields, default_period: int) -> list[str]:
    """Return which layers have a sliding window.

    The file has either a flag for each layer, or a period whose last layer has full attention.
    """
    key = gguf.full_key("attention.sliding_window_pattern")
    num_layers = common["num_hidden_layers"]
    if isinstance(gguf.metadata.values.get(key), GgufArray):
        has_window = list(gguf.metadata.array(key, length=num_layers))
    else:
        period = gguf.metadata.count(key, default_period)
        has_window = [(layer + 1) % period != 0 for layer in range(num_layers)]
    return ["sliding_attention" if flag else "full_attention" for flag in has_window]


def _llama(gguf: GgufDescription, common: Fields) -> Fields:
    """Return the fields of Llama, Mistral or Mixtral, which llama.cpp does not tell apart."""
    rope_parameters = _llama_rope(gguf, common)
    if gguf.get("expert_count", int, 0):
        return {
            **_model_class("mixtral", "Mixtral"),
            **_expert_counts(gguf),
            "rope_parameters": rope_parameters,
            "sliding_window": None,
        }
    return {
        **_model_class("llama", "Llama"),
        "rope_parameters": rope_parameters,
        "attention_bias": "blk.0.attn_q.bias" in gguf.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in gguf.tensors,
    }


def _llama_rope(gguf: GgufDescription, common: Fields) -> Fields:
    parameters: Fields = common["rope_parameters"]
    head_dim = common["head_dim"]
    if gguf.count("rope.dimension_count", head_dim) != head_dim:
        raise gguf.invalid("rope.dimension_count")
    if "rope_freqs.weight" not in gguf.tensors:
        return parameters
    if parameters["rope_type"] == "yarn":  # transformers cannot do both.
        raise gguf.invalid("rope.scaling.type")
    linear_factor = parameters.get("factor", 1)
    stored_divisors = gguf.positive_values("rope_freqs.weight", head_dim // 2)
    divisors = [divisor * linear_factor for divisor in stored_divisors]
    return parameters | rope.parameters_from_divisors(
        parameters["rope_theta"], divisors, common["max_position_embeddings"]
    )


def _qwen2(gguf: GgufDescription, common: Fields) -> Fields:
    return _model_class("qwen2", "Qwen2")


def _qwen3(gguf: GgufDescription, common: Fields) -> Fields:
    return {
        **_model_class("qwen3", "Qwen3"),
        "attention_bias": "blk.0.attn_q.bias" in gguf.tensors,
    }


def _qwen3_moe(gguf: GgufDescription, common: Fields) -> Fields:
    expert_size = gguf.count("expert_feed_forward_length")
    return {
        **_qwen3(gguf, common),
        **_model_class("qwen3_moe", "Qwen3Moe"),
        **_expert_counts(gguf),
        "moe_intermediate_size": expert_size,
        "norm_topk_prob": True,
    }


def _gemma_query_scalar(common: Fields, num_layers_of_27b: int) -> int:
    """Return `query_pre_attn_scalar`. No file states it, and only the 27B models differ."""
    if common["num_hidden_layers"] == num_layers_of_27b:
        return int(common["hidden_size"] // common["num_attention_heads"])
    return int(common["head_dim"])


def _gemma2(gguf: GgufDescription, common: Fields) -> Fields:
    return {
        **_model_class("gemma2", "Gemma2"),
        "query_pre_attn_scalar": _gemma_query_scalar(common, num_layers_of_27b=46),
        "sliding_window": gguf.count("attention.sliding_window", 4096),
        "layer_types": _layer_types(gguf, common, default_period=2),
        "attn_logit_softcapping": gguf.positive("attn_logit_softcapping", 50),
        "final_logit_softcapping": gguf.positive("final_logit_softcapping", 30),
    }


def _gemma3(gguf: GgufDescription, common: Fields) -> Fields:
    has_window = gguf.get("attention.sliding_window", int, 0) != 0
    window_theta = gguf.positive("rope.freq_base_swa", rope.DEFAULT_THETA)
    if has_window:
        window_tokens = gguf.count("attention.sliding_window")
        period = 6
    else:
        window_tokens = common["max_position_embeddings"]
        period = 1
    return {
        **_model_class("gemma3_text", "Gemma3"),
        "query_pre_attn_scalar": _gemma_query_scalar(common, num_layers_of_27b=62),
        "sliding_window": window_tokens,
        "layer_types": _layer_types(gguf, common, default_period=period),
        "rope_parameters": {
            "full_attention": common["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": window_theta},
        },
        "final_logit_softcapping": gguf.get("final_logit_softcapping", float, 0) or None,
    }


def _gpt_oss(gguf: GgufDescription, common: Fields) -> Fields:
    return {
        **_model_class("gpt_oss", "GptOss"),
        **_expert_counts(gguf),
        "intermediate_size": gguf.count("expert_feed_forward_length"),
        "sliding_window": gguf.count("attention.sliding_window"),
        "layer_types": _layer_types(gguf, common, default_period=2),
    }


def _phi3(gguf: GgufDescription, common: Fields) -> Fields:
    rotary_dim = gguf.count("rope.dimension_count", common["head_dim"])
    trained_tokens = rope.trained_context(gguf)
    parameters = common["rope_parameters"] | {
        "partial_rotary_factor": rotary_dim / common["head_dim"]
    }
    if "rope_factors_long.weight" in gguf.tensors and "rope_factors_short.weight" in gguf.tensors:
        parameters |= {
            "rope_type": "longrope",
            "attention_factor": gguf.positive("rope.scaling.attn_factor", 1),
            "factor": common["max_position_embeddings"] / trained_tokens,
            "original_max_position_embeddings": trained_tokens,
            "long_factor": gguf.positive_values("rope_factors_long.weight", rotary_dim // 2),
            "short_factor": gguf.positive_values("rope_factors_short.weight", rotary_dim // 2),
        }
    window_tokens = gguf.get("attention.sliding_window", int, 0)
    return {
        **_model_class("phi3", "Phi3"),
        "rope_parameters": parameters,
        "original_max_position_embeddings": trained_tokens,
        "sliding_window": window_tokens if window_tokens > 0 else None,
    }


_HEAD_NORM_NAMES = {
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
}
_EXPERT_NAMES = {
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.gate_up_proj",
    "ffn_up_exps": "mlp.experts.gate_up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
}
_GEMMA_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GPT_OSS_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_sinks": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
}
_PHI3_NAMES = {
    "attn_qkv": "self_attn.qkv_proj",
    "ffn_up": "mlp.gate_up_proj",
}

FAMILIES = {
    "llama": GgufFamily(_llama, _EXPERT_NAMES, interleaves_heads=True),
    "qwen2": GgufFamily(_qwen2),
    "qwen3": GgufFamily(_qwen3, _HEAD_NORM_NAMES),
    "qwen3moe": GgufFamily(_qwen3_moe, _HEAD_NORM_NAMES | _EXPERT_NAMES),
    "gemma2": GgufFamily(_gemma2, _GEMMA_NAMES, adds_one_to_norms=True),
    "gemma3": GgufFamily(_gemma3, _GEMMA_NAMES | _HEAD_NORM_NAMES, adds_one_to_norms=True),
    "gpt-oss": GgufFamily(
        _gpt_oss, _EXPERT_NAMES | _GPT_OSS_NAMES, has_gpt_oss_experts=True, truncates_yarn=False
    ),
    "phi3": GgufFamily(_phi3, _PHI3_NAMES),
}
"""Each family, under its `general.architecture`."""
