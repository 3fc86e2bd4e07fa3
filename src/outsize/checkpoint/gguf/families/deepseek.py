"""DeepSeek V2 and V3, and the families that are built like them, such as Kimi and GLM."""

from dataclasses import replace

from outsize.checkpoint.gguf.description import Fields, GgufDescription
from outsize.checkpoint.gguf.families import common
from outsize.checkpoint.gguf.family import GgufFamily, MtpBlocks, TensorTable
from outsize.checkpoint.gguf.rope import Rope
from outsize.checkpoint.gguf.settings import (
    Computed,
    Count,
    FixedKey,
    HasTensor,
    Keys,
)
from outsize.checkpoint.gguf.tensor_rules import (
    Either,
    SplitByHead,
)

_SOFTMAX = 1
_INDEXER_TYPES_KEY = "attention.indexer.types"
_GLM_5_2_CONTEXT_TOKENS = 1 << 20


def _read_latent_heads(gguf: GgufDescription, fields: Fields) -> Fields:
    """Return the sizes of a head. Files that split `kv_b_proj` have these under other keys."""
    rope_dim = gguf.get("rope.dimension_count", int)
    key_dim = gguf.count("attention.key_length_mla", gguf.count("attention.key_length"))
    if not 0 <= rope_dim < key_dim:
        raise gguf.invalid("rope.dimension_count")
    return {
        "num_key_value_heads": fields["num_attention_heads"],
        "head_dim": rope_dim,
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": key_dim - rope_dim,
        "v_head_dim": gguf.count(
            "attention.value_length_mla", gguf.count("attention.value_length")
        ),
    }


def _write_latent_heads(fields: Fields) -> Keys:
    """Describe attention as llama.cpp computes it, with the latent vector as one KV head."""
    return {
        common.KV_HEADS_KEY: 1,
        "attention.q_lora_rank": fields.get("q_lora_rank") or 0,  # llama.cpp needs the key.
        "rope.dimension_count": fields["qk_rope_head_dim"],
        "attention.key_length": fields["kv_lora_rank"] + fields["qk_rope_head_dim"],
        "attention.value_length": fields["kv_lora_rank"],
        "attention.key_length_mla": fields["qk_nope_head_dim"] + fields["qk_rope_head_dim"],
        "attention.value_length_mla": fields["v_head_dim"],
    }


def _read_dense_layers(gguf: GgufDescription, fields: Fields) -> Fields:
    return {"first_k_dense_replace": gguf.get("leading_dense_block_count", int, 0)}


def _write_dense_layers(fields: Fields) -> Keys:
    kinds = fields.get("mlp_layer_types")
    count = kinds.count("dense") if kinds else fields["first_k_dense_replace"]
    return {"leading_dense_block_count": count}


def _read_top_k_method(gguf: GgufDescription, fields: Fields) -> Fields:
    return {"topk_method": "group_limited_greedy" if fields["n_group"] > 1 else "greedy"}


def _read_indexer_types(gguf: GgufDescription, fields: Fields) -> Fields:
    """Return which layers pick their own keys. Early files of GLM-5.2 do not say."""
    layers = range(fields["num_hidden_layers"])
    if gguf.is_array(_INDEXER_TYPES_KEY):
        flags = gguf.per_layer(_INDEXER_TYPES_KEY, len(layers))
    elif (
        gguf.architecture == "glm-dsa"
        and fields["max_position_embeddings"] >= _GLM_5_2_CONTEXT_TOKENS
    ):
        flags = [layer < 2 or layer % 4 == 2 for layer in layers]
    else:
        flags = [True] * len(layers)
    return {"indexer_types": ["full" if flag else "shared" for flag in flags]}


def _write_indexer_types(fields: Fields) -> Keys:
    return {_INDEXER_TYPES_KEY: [kind == "full" for kind in fields["indexer_types"]]}


def _has_softmax_router(gguf: GgufDescription) -> bool:
    """Tell V2 from V3. Early files have no key for it, but only V3 has a bias for each expert."""
    stated = gguf.get("expert_gating_func", int, 0)
    return stated == _SOFTMAX if stated else not gguf.has_tensor("exp_probs_b.bias")


MIXTURE = (
    common.MLP_SIZE,
    common.RMS_NORM,
    common.experts("n_routed_experts"),
    common.EXPERT_SIZE,
    Count("expert_shared_count", "n_shared_experts"),
    Computed(_read_dense_layers, _write_dense_layers),
    *common.GROUPED_ROUTER,
)
LATENT_HEADS = (
    Count("attention.q_lora_rank", "q_lora_rank", default=None),
    Count("attention.kv_lora_rank", "kv_lora_rank"),
    Computed(_read_latent_heads, _write_latent_heads),
)
_LATENT_ATTENTION = (*LATENT_HEADS, Rope(mscale_unit=0.1))
V3_ROUTER = (common.SIGMOID_ROUTER, common.NORMALIZED_ROUTER)
INDEXER = (
    Count("attention.indexer.head_count", "index_n_heads"),
    Count("attention.indexer.key_length", "index_head_dim"),
    Count("attention.indexer.top_k", "index_topk"),
)
INDEXER_TYPES = Computed(_read_indexer_types, _write_indexer_types)

MIXTURE_TENSORS: TensorTable = {
    **common.mlp(),
    **common.routed_experts(),
    **common.mlp("mlp.shared_experts", "_shexp"),
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
}
LATENT_LAYER: TensorTable = {
    **common.NORMS,
    **MIXTURE_TENSORS,
    "self_attn.q_proj.weight": "attn_q.weight",
    "self_attn.q_a_proj.weight": "attn_q_a.weight",
    "self_attn.q_a_layernorm.weight": "attn_q_a_norm.weight",
    "self_attn.q_b_proj.weight": "attn_q_b.weight",
    "self_attn.kv_a_proj_with_mqa.weight": "attn_kv_a_mqa.weight",
    "self_attn.kv_a_layernorm.weight": "attn_kv_a_norm.weight",
    "self_attn.kv_b_proj.weight": Either(
        SplitByHead("attn_k_b.weight", "attn_v_b.weight"), "attn_kv_b.weight"
    ),
    "self_attn.o_proj.weight": "attn_output.weight",
}
INDEXER_TENSORS: TensorTable = {
    "self_attn.indexer.wq_b.weight": "indexer.attn_q_b.weight",
    "self_attn.indexer.wk.weight": "indexer.attn_k.weight",
    "self_attn.indexer.k_norm.weight": "indexer.k_norm.weight",
    "self_attn.indexer.weights_proj.weight": "indexer.proj.weight",
}
_MTP = MtpBlocks(
    count_field="num_nextn_predict_layers",
    layer_prefix="model.layers.{layer}.",
    tensors={
        "model.layers.{layer}.eh_proj.weight": "nextn.eh_proj.weight",
        "model.layers.{layer}.enorm.weight": "nextn.enorm.weight",
        "model.layers.{layer}.hnorm.weight": "nextn.hnorm.weight",
        "model.layers.{layer}.embed_tokens.weight": "nextn.embed_tokens.weight",
        "model.layers.{layer}.shared_head.norm.weight": "nextn.shared_head_norm.weight",
        "model.layers.{layer}.shared_head.head.weight": "nextn.shared_head_head.weight",
    },
)

_V3 = GgufFamily(
    architecture="deepseek2",
    model_type="deepseek_v3",
    model_class="DeepseekV3ForCausalLM",
    similar_types=("glm4_moe_lite",),
    settings=(*MIXTURE, *_LATENT_ATTENTION, *V3_ROUTER),
    layer_tensors=LATENT_LAYER,
    mtp=_MTP,
    harmless_keys=(common.KV_HEADS_KEY,),
)
_V3_2 = replace(
    _V3,
    architecture="deepseek32",
    model_type="deepseek_v32",
    model_class="DeepseekV32ForCausalLM",
    similar_types=(),
    settings=(*_V3.settings, *INDEXER),
    layer_tensors={**LATENT_LAYER, **INDEXER_TENSORS},
)

FAMILIES = (
    GgufFamily(
        architecture="deepseek2",
        applies=_has_softmax_router,
        model_type="deepseek_v2",
        model_class="DeepseekV2ForCausalLM",
        settings=(
            *MIXTURE,
            *_LATENT_ATTENTION,
            FixedKey("expert_gating_func", _SOFTMAX),
            Computed(_read_top_k_method),
        ),
        layer_tensors=LATENT_LAYER,
        harmless_keys=(common.KV_HEADS_KEY,),
    ),
    _V3,
    _V3_2,
    replace(
        _V3_2,
        architecture="glm-dsa",
        model_type="glm_moe_dsa",
        model_class="GlmMoeDsaForCausalLM",
        settings=(*_V3_2.settings, INDEXER_TYPES),
        spare_tensors=r"\.indexer\.",
    ),
    GgufFamily(
        architecture="glm4moe",
        model_type="glm4_moe",
        model_class="Glm4MoeForCausalLM",
        settings=(
            *MIXTURE,
            *V3_ROUTER,
            *common.HEADS,
            Rope(is_partial=True),
            common.ATTENTION_BIAS,
            HasTensor("use_qk_norm", "attn_q_norm.weight"),
        ),
        layer_tensors={
            **common.POST_ATTENTION_NORMS,
            **common.attention(),
            **common.HEAD_NORMS,
            **MIXTURE_TENSORS,
        },
        mtp=_MTP,
    ),
)
