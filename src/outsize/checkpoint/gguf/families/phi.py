"""Phi-2, Phi-3 (which Phi-4 also is) and Phi-3.5's mixture of experts."""

from outsize.checkpoint.gguf.description import Fields, GgufDescription
from outsize.checkpoint.gguf.families import common
from outsize.checkpoint.gguf.family import GgufFamily
from outsize.checkpoint.gguf.rope import Rope, trained_context
from outsize.checkpoint.gguf.settings import (
    Computed,
    Count,
    Number,
)


def _read_trained_context(gguf: GgufDescription, fields: Fields) -> Fields:
    return {"original_max_position_embeddings": trained_context(gguf)}


def _read_mscales(gguf: GgufDescription, fields: Fields) -> Fields:
    """Repeat LongRoPE's scale under the names that the mixture's code looks for."""
    rope = fields["rope_parameters"]
    if rope["rope_type"] == "default":
        return {}
    scales = dict.fromkeys(("short_mscale", "long_mscale"), rope.get("attention_factor", 1.0))
    return {"rope_parameters": rope | scales}


_WINDOW = Count("attention.sliding_window", "sliding_window", default=None)

FAMILIES = (
    GgufFamily(
        architecture="phi2",
        model_type="phi",
        model_class="PhiForCausalLM",
        settings=(
            *common.HEADS,
            common.MLP_SIZE,
            Rope(is_partial=True),
            Number("attention.layer_norm_epsilon", "layer_norm_eps"),
        ),
        layer_tensors={
            "input_layernorm.weight": "attn_norm.weight",
            "self_attn.q_proj.weight": "attn_q.weight",
            "self_attn.k_proj.weight": "attn_k.weight",
            "self_attn.v_proj.weight": "attn_v.weight",
            "self_attn.dense.weight": "attn_output.weight",
            "mlp.fc1.weight": "ffn_up.weight",
            "mlp.fc2.weight": "ffn_down.weight",
        },
        model_tensors={
            "model.embed_tokens.weight": "token_embd.weight",
            "model.final_layernorm.weight": "output_norm.weight",
            "lm_head.weight": "output.weight",
        },
    ),
    GgufFamily(
        architecture="phi3",
        model_type="phi3",
        model_class="Phi3ForCausalLM",
        settings=(
            *common.DENSE_WITHOUT_ROPE,
            Rope(is_partial=True),
            Computed(_read_trained_context),
            _WINDOW,
        ),
        layer_tensors={
            **common.NORMS,
            "self_attn.qkv_proj.weight": "attn_qkv.weight",
            "self_attn.o_proj.weight": "attn_output.weight",
            "mlp.gate_up_proj.weight": "ffn_up.weight",
            "mlp.down_proj.weight": "ffn_down.weight",
        },
        merged_tensors=(),
    ),
    GgufFamily(
        architecture="phimoe",
        model_type="phimoe",
        model_class="PhimoeForCausalLM",
        settings=(
            *common.DENSE,
            Computed(_read_mscales),
            _WINDOW,
            common.experts("num_local_experts"),
            common.ATTENTION_BIAS,
            Computed(lambda gguf, fields: {"lm_head_bias": "output.bias" in gguf.tensors}),
        ),
        layer_tensors={
            **common.NORMS,
            **common.attention(),
            **common.routed_experts(router="router"),
        },
    ),
)
