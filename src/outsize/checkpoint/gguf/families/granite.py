"""Granite: dense, with experts, and with Mamba-2 layers."""

from dataclasses import replace

from outsize.checkpoint.gguf.description import Fields, GgufDescription
from outsize.checkpoint.gguf.families import common
from outsize.checkpoint.gguf.family import GgufFamily, TensorTable
from outsize.checkpoint.gguf.rope import Rope
from outsize.checkpoint.gguf.settings import (
    Computed,
    Count,
    FixedKey,
    HasTensor,
    Keys,
    Number,
)
from outsize.checkpoint.gguf.tensor_rules import (
    Joined,
)

_USES_ROPE_KEY = "rope.scaling.finetuned"  # Granite's converter gives this key a new meaning.
_SHARED_SIZE_KEY = "expert_shared_feed_forward_length"


def _read_attention_scale(gguf: GgufDescription, fields: Fields) -> Fields:
    return {"attention_multiplier": gguf.positive("attention.scale", fields["head_dim"] ** -0.5)}


def _write_attention_scale(fields: Fields) -> Keys:
    return {"attention.scale": float(fields["attention_multiplier"])}


def _read_hybrid(gguf: GgufDescription, fields: Fields) -> Fields:
    inner_size = fields["mamba_n_heads"] * fields["mamba_d_head"]
    return {
        "position_embedding_type": "rope" if gguf.get(_USES_ROPE_KEY, bool, True) else "nope",
        "mamba_expand": inner_size // fields["hidden_size"],
        "shared_intermediate_size": gguf.count(_SHARED_SIZE_KEY, fields["intermediate_size"]),
    }


def _write_hybrid(fields: Fields) -> Keys:
    keys: Keys = {
        _USES_ROPE_KEY: fields["position_embedding_type"] == "rope",
        _SHARED_SIZE_KEY: fields["shared_intermediate_size"],
    }
    if not fields["num_local_experts"]:
        keys["feed_forward_length"] = fields["shared_intermediate_size"]
    return keys


def _shared_mlp(suffix: str) -> TensorTable:
    return {
        "shared_mlp.input_linear.weight": Joined(
            f"ffn_gate{suffix}.weight", f"ffn_up{suffix}.weight"
        ),
        "shared_mlp.output_linear.weight": f"ffn_down{suffix}.weight",
    }


_SETTINGS = (
    *common.HEAD_DIM,
    common.MLP_SIZE,
    common.RMS_NORM,
    Rope(),
    common.ATTENTION_BIAS,
    Number("embedding_scale", "embedding_multiplier", default=1),
    Number("residual_scale", "residual_multiplier", default=1),
    Number("logit_scale", "logits_scaling", default=1),
    Computed(_read_attention_scale, _write_attention_scale),
)
_PLAIN_SETTINGS = (*_SETTINGS, common.KV_HEADS, FixedKey(_USES_ROPE_KEY, True))
_HYBRID_SETTINGS = (
    *_SETTINGS,
    common.attention_or("linear_attention"),
    common.recurrent_heads("mamba_n_heads", "mamba_d_head"),
    Count("ssm.conv_kernel", "mamba_d_conv"),
    Count("ssm.state_size", "mamba_d_state"),
    Count("ssm.group_count", "mamba_n_groups"),
    HasTensor("mamba_conv_bias", "ssm_conv1d.bias"),
    Count("expert_count", "num_local_experts", default=0),
    Count("expert_used_count", "num_experts_per_tok", default=0),
    Computed(_read_hybrid, _write_hybrid),
)
# The converter writes these even for a model of the hybrid type that has no Mamba layer.
_MAMBA_KEYS = tuple(
    f"ssm.{key}"
    for key in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")
)

_LAYER = {**common.NORMS, **common.INTERLEAVED_ATTENTION}
_MIXTURE_LAYER = {
    **_LAYER,
    **common.routed_experts("block_sparse_moe", router="router"),
    **_shared_mlp("_shexp"),
}
_MAMBA = common.mamba2("mamba", "mamba_n_heads", "mamba_n_groups")

_MIXTURE = GgufFamily(
    architecture="granitemoe",
    model_type="granitemoe",
    model_class="GraniteMoeForCausalLM",
    settings=(*_PLAIN_SETTINGS, common.experts("num_local_experts")),
    layer_tensors=_MIXTURE_LAYER,
    harmless_keys=_MAMBA_KEYS,
)
_DENSE_HYBRID = GgufFamily(
    architecture="granitehybrid",
    model_type="granitemoehybrid",
    model_class="GraniteMoeHybridForCausalLM",
    settings=_HYBRID_SETTINGS,
    layer_tensors={**_LAYER, **_MAMBA, **_shared_mlp("")},
)

FAMILIES = (
    GgufFamily(
        architecture="granite",
        model_type="granite",
        model_class="GraniteForCausalLM",
        settings=(*_PLAIN_SETTINGS, common.MLP_BIAS),
        layer_tensors={**_LAYER, **common.mlp()},
        harmless_keys=_MAMBA_KEYS,
    ),
    replace(
        _MIXTURE,
        applies=lambda gguf: gguf.get(_SHARED_SIZE_KEY, int, 0) > 0,
        model_type="granitemoeshared",
        model_class="GraniteMoeSharedForCausalLM",
        settings=(*_MIXTURE.settings, Count(_SHARED_SIZE_KEY, "shared_intermediate_size")),
    ),
    _MIXTURE,
    replace(
        _DENSE_HYBRID,
        applies=common.has_experts,
        suits=lambda fields: bool(fields["num_local_experts"]),
        layer_tensors={**_MIXTURE_LAYER, **_MAMBA},
    ),
    _DENSE_HYBRID,
)
