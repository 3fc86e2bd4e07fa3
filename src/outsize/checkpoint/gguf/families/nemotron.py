"""Nemotron-H and Nemotron 3, in which a layer is one of Mamba-2, attention, an MLP or experts."""

from dataclasses import replace

from outsize.checkpoint.gguf.description import Fields, GgufDescription
from outsize.checkpoint.gguf.families import common
from outsize.checkpoint.gguf.family import GgufFamily
from outsize.checkpoint.gguf.settings import (
    Computed,
    Count,
    HasTensor,
    Keys,
    Setting,
)
from outsize.checkpoint.gguf.tensor_rules import InterleavedHeads

_MLP_SIZE_KEY = "feed_forward_length"


def _layers(mlp_kind: str, size_field: str) -> Setting:
    """Return the setting for the layers' kinds. Mamba's have neither KV heads nor an MLP."""

    def read(gguf: GgufDescription, fields: Fields) -> Fields:
        kv_heads = gguf.per_layer(common.KV_HEADS_KEY, fields["num_hidden_layers"])
        mlp_sizes = gguf.per_layer(_MLP_SIZE_KEY, fields["num_hidden_layers"])
        kinds = [
            "full_attention" if num_heads else mlp_kind if mlp_size else "linear_attention"
            for num_heads, mlp_size in zip(kv_heads, mlp_sizes, strict=True)
        ]
        return {
            "layers_block_type": kinds,
            "num_key_value_heads": gguf.shared_count(common.KV_HEADS_KEY, kv_heads),
            size_field: gguf.shared_count(_MLP_SIZE_KEY, mlp_sizes),
        }

    def write(fields: Fields) -> Keys:
        kinds = fields["layers_block_type"]
        num_heads = fields["num_key_value_heads"]
        return {
            common.KV_HEADS_KEY: [num_heads if kind == "full_attention" else 0 for kind in kinds],
            _MLP_SIZE_KEY: [fields[size_field] if kind == mlp_kind else 0 for kind in kinds],
        }

    return Computed(read, write)


def _read_epsilon(gguf: GgufDescription, fields: Fields) -> Fields:
    epsilon = gguf.positive("attention.layer_norm_epsilon", 1e-5)
    return {"layer_norm_epsilon": gguf.positive("attention.layer_norm_rms_epsilon", epsilon)}


def _write_epsilon(fields: Fields) -> Keys:
    keys = ("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon")
    return dict.fromkeys(keys, fields["layer_norm_epsilon"])


_SETTINGS = (
    *common.HEAD_DIM,
    Computed(_read_epsilon, _write_epsilon),
    common.recurrent_heads("mamba_num_heads", "mamba_head_dim"),
    Count("ssm.conv_kernel", "conv_kernel"),
    Count("ssm.state_size", "ssm_state_size"),
    Count("ssm.group_count", "n_groups"),
    HasTensor("use_conv_bias", "ssm_conv1d.bias"),
    common.MLP_BIAS,
)

_DENSE = GgufFamily(
    architecture="nemotron_h",
    model_type="nemotron_h",
    model_class="NemotronHForCausalLM",
    settings=(*_SETTINGS, _layers("mlp", "intermediate_size")),
    layer_tensors={
        "norm.weight": "attn_norm.weight",
        **common.attention("mixer"),
        "mixer.q_proj.weight": InterleavedHeads("attn_q.weight"),
        "mixer.k_proj.weight": InterleavedHeads("attn_k.weight"),
        **common.mamba2("mixer", "mamba_num_heads", "n_groups"),
        **common.mlp("mixer"),
        **common.mlp("mixer.shared_experts", "_shexp"),
        "mixer.gate.weight": "ffn_gate_inp.weight",
        "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mixer.experts.up_proj": "ffn_up_exps.weight",
        "mixer.experts.down_proj": "ffn_down_exps.weight",
        "mixer.fc1_latent_proj.weight": "ffn_latent_down.weight",
        "mixer.fc2_latent_proj.weight": "ffn_latent_up.weight",
    },
    model_tensors={
        "model.embeddings.weight": "token_embd.weight",
        "model.norm_f.weight": "output_norm.weight",
        "lm_head.weight": "output.weight",
    },
    harmless_keys=("rope.dimension_count", "rope.freq_base"),  # The model has no RoPE.
)

FAMILIES = (
    replace(
        _DENSE,
        architecture="nemotron_h_moe",
        suits=lambda fields: "moe" in fields["layers_block_type"],
        settings=(
            *_SETTINGS,
            common.experts("n_routed_experts"),
            _layers("moe", "moe_intermediate_size"),
            common.EXPERT_SIZE,
            *common.GROUPED_ROUTER,
            common.NORMALIZED_ROUTER,
            Count("expert_shared_count", "n_shared_experts", default=1),
            Count("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"),
            Count("moe_latent_size", "moe_latent_size", default=None),
        ),
    ),
    _DENSE,
)
