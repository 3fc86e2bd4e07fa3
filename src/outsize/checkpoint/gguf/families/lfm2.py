"""LFM2, whose layers have either attention or a short convolution."""

from outsize.checkpoint.gguf.description import Fields
from outsize.checkpoint.gguf.families import common
from outsize.checkpoint.gguf.family import GgufFamily, TensorTable
from outsize.checkpoint.gguf.rope import Rope
from outsize.checkpoint.gguf.settings import Computed, Count, HasTensor, Keys, Number
from outsize.checkpoint.gguf.tensor_rules import Convolution
from outsize.utils.integers import round_up

_SETTINGS = (
    *common.HEAD_DIM,
    common.attention_or("conv"),
    common.MLP_SIZE,
    Rope(),
    Number("attention.layer_norm_rms_epsilon", "norm_eps"),
    Count("shortconv.l_cache", "conv_L_cache"),
)
_LAYER: TensorTable = {
    "operator_norm.weight": "attn_norm.weight",
    "ffn_norm.weight": "ffn_norm.weight",
    "self_attn.q_proj.weight": "attn_q.weight",
    "self_attn.k_proj.weight": "attn_k.weight",
    "self_attn.v_proj.weight": "attn_v.weight",
    "self_attn.out_proj.weight": "attn_output.weight",
    "self_attn.q_layernorm.weight": "attn_q_norm.weight",
    "self_attn.k_layernorm.weight": "attn_k_norm.weight",
    "conv.in_proj.weight": "shortconv.in_proj.weight",
    "conv.conv.weight": Convolution("shortconv.conv.weight"),
    "conv.out_proj.weight": "shortconv.out_proj.weight",
    "feed_forward.w1.weight": "ffn_gate.weight",
    "feed_forward.w2.weight": "ffn_down.weight",
    "feed_forward.w3.weight": "ffn_up.weight",
}
_MODEL: TensorTable = {
    "model.embed_tokens.weight": "token_embd.weight",
    "model.embedding_norm.weight": "token_embd_norm.weight",
    "lm_head.weight": "output.weight",
}


def _write_mlp_size(fields: Fields) -> Keys:
    """Write the size that the dense model's code derives from `intermediate_size`."""
    size = fields["intermediate_size"]
    if fields["block_auto_adjust_ff_dim"]:
        size = int(2 * size / 3)
        if fields["block_ffn_dim_multiplier"] is not None:
            size = int(fields["block_ffn_dim_multiplier"] * size)
            size = round_up(size, fields["block_multiple_of"])
    return {"feed_forward_length": size}


FAMILIES = (
    GgufFamily(
        architecture="lfm2",
        model_type="lfm2",
        model_class="Lfm2ForCausalLM",
        settings=(
            *_SETTINGS,
            Computed(lambda gguf, fields: {"block_auto_adjust_ff_dim": False}, _write_mlp_size),
        ),
        layer_tensors=_LAYER,
        model_tensors=_MODEL,
    ),
    GgufFamily(
        architecture="lfm2moe",
        model_type="lfm2_moe",
        model_class="Lfm2MoeForCausalLM",
        settings=(
            *_SETTINGS,
            common.experts("num_experts"),
            common.EXPERT_SIZE,
            common.SIGMOID_ROUTER,
            Count("leading_dense_block_count", "num_dense_layers", default=0),
            HasTensor("use_expert_bias", "exp_probs_b.bias"),
        ),
        layer_tensors={
            **_LAYER,
            **common.routed_experts("feed_forward"),
            "feed_forward.expert_bias": "exp_probs_b.bias",
        },
        model_tensors=_MODEL,
    ),
)
