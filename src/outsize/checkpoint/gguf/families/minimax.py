"""MiniMax M2 and M3."""

from outsize.checkpoint.gguf.description import Fields, GgufDescription
from outsize.checkpoint.gguf.families import common
from outsize.checkpoint.gguf.family import USUAL_MODEL_TENSORS, GgufFamily, TensorTable
from outsize.checkpoint.gguf.rope import Rope
from outsize.checkpoint.gguf.settings import (
    Computed,
    Count,
    FixedKey,
    Keys,
    Number,
)
from outsize.checkpoint.gguf.tensor_rules import (
    Joined,
)


def _read_dense_layers(gguf: GgufDescription, fields: Fields) -> Fields:
    num_dense = gguf.get("leading_dense_block_count", int, 0)
    layers = range(fields["num_hidden_layers"])
    has_indexer = [f"blk.{layer}.indexer.q_proj.weight" in gguf.tensors for layer in layers]
    if gguf.is_array("attention.indexer.types"):
        has_indexer = list(map(bool, gguf.per_layer("attention.indexer.types", len(layers))))
    return {
        "mlp_layer_types": ["dense" if layer < num_dense else "sparse" for layer in layers],
        "layer_types": ["indexed_attention" if flag else "full_attention" for flag in has_indexer],
    }


def _write_dense_layers(fields: Fields) -> Keys:
    return {
        "leading_dense_block_count": fields["mlp_layer_types"].count("dense"),
        "attention.indexer.types": [kind == "indexed_attention" for kind in fields["layer_types"]],
    }


def _read_shared_size(gguf: GgufDescription, fields: Fields) -> Fields:
    num_shared = gguf.count("expert_shared_count")
    return {"shared_intermediate_size": num_shared * fields["intermediate_size"]}


def _write_shared_size(fields: Fields) -> Keys:
    num_shared = fields["shared_intermediate_size"] // fields["intermediate_size"]
    return {"expert_shared_count": num_shared}


_SETTINGS = (
    *common.HEADS,
    common.RMS_NORM,
    Rope(is_partial=True),
    common.experts("num_local_experts"),
    Count("expert_feed_forward_length", "intermediate_size"),
    common.SIGMOID_ROUTER,
)
_LAYER = {**common.NORMS, **common.attention(), **common.HEAD_NORMS, **common.routed_experts()}
_M3_LAYER: TensorTable = {
    **_LAYER,
    "self_attn.indexer.q_proj.weight": "indexer.q_proj.weight",
    "self_attn.indexer.k_proj.weight": "indexer.k_proj.weight",
    "self_attn.indexer.q_norm.weight": "indexer.q_norm.weight",
    "self_attn.indexer.k_norm.weight": "indexer.k_norm.weight",
    "mlp.gate_up_proj.weight": Joined("ffn_gate.weight", "ffn_up.weight"),
    "mlp.down_proj.weight": "ffn_down.weight",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.shared_experts.gate_up_proj.weight": Joined(
        "ffn_gate_shexp.weight", "ffn_up_shexp.weight"
    ),
    "mlp.shared_experts.down_proj.weight": "ffn_down_shexp.weight",
}

FAMILIES = (
    GgufFamily(
        architecture="minimax-m2",
        model_type="minimax_m2",
        model_class="MiniMaxM2ForCausalLM",
        settings=(*_SETTINGS, common.MLP_SIZE),
        layer_tensors={**_LAYER, "mlp.e_score_correction_bias": "exp_probs_b.bias"},
    ),
    GgufFamily(
        architecture="minimax-m3",
        model_type="minimax_m3_vl_text",
        model_class="MiniMaxM3VLForCausalLM",
        settings=(
            *_SETTINGS,
            Count("feed_forward_length", "dense_intermediate_size"),
            Computed(_read_shared_size, _write_shared_size),
            Computed(_read_dense_layers, _write_dense_layers),
            Number("expert_weights_scale", "routed_scaling_factor", default=1),
            FixedKey("expert_weights_norm", True),
            Count("attention.indexer.head_count", "index_n_heads"),
            Count("attention.indexer.key_length", "index_head_dim"),
            Count("attention.indexer.top_k", "index_topk_blocks"),
            Count("attention.indexer.block_size", "index_block_size"),
            Count("attention.indexer.local_blocks", "index_local_blocks", default=0),
        ),
        layer_tensors=common.plus_one(_M3_LAYER),
        model_tensors=common.plus_one(USUAL_MODEL_TENSORS),
    ),
)
