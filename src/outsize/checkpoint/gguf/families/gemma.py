"""Gemma 2, 3 and 4."""

from outsize.checkpoint.gguf.description import Fields, GgufDescription
from outsize.checkpoint.gguf.families import common
from outsize.checkpoint.gguf.family import USUAL_MODEL_TENSORS, GgufFamily, TensorTable
from outsize.checkpoint.gguf.rope import DEFAULT_THETA, DIVISORS_TENSOR, Rope
from outsize.checkpoint.gguf.settings import (
    Computed,
    Count,
    FixedKey,
    HasTensor,
    Keys,
    Number,
    Setting,
)
from outsize.checkpoint.gguf.tensor_rules import (
    Either,
    Joined,
)

_UNROTATED_DIVISOR = 1e30
"""What Gemma 4's converter divides a frequency by to leave its values unrotated."""


def _query_scalar(num_layers_of_27b: int) -> Setting:
    """Return the setting for `query_pre_attn_scalar`, in which only the 27B models differ."""

    def read(gguf: GgufDescription, fields: Fields) -> Fields:
        scalar = fields["head_dim"]
        if fields["num_hidden_layers"] == num_layers_of_27b:
            scalar = fields["hidden_size"] // fields["num_attention_heads"]
        return {"query_pre_attn_scalar": scalar}

    return Computed(read)


def _read_gemma_3_windows(gguf: GgufDescription, fields: Fields) -> Fields:
    if gguf.get("attention.sliding_window", int, 0):
        return common.WINDOW.read(gguf, fields) | common.window_layers(6).read(gguf, fields)
    no_window = {"sliding_window": fields["max_position_embeddings"]}
    return no_window | common.window_layers(1).read(gguf, fields)


def _write_gemma_3_windows(fields: Fields) -> Keys:
    return common.WINDOW.write(fields) | common.window_layers(6).write(fields)


class _Gemma4Attention(Setting):
    """The heads and the RoPE, which differ between the layers with a window and the global ones."""

    def read(self, gguf: GgufDescription, fields: Fields) -> Fields:
        """Read the sizes of both kinds of layer."""
        kinds = fields["layer_types"]
        kv_heads = gguf.per_layer(common.KV_HEADS_KEY, len(kinds))
        global_layers = [layer for layer, kind in enumerate(kinds) if kind == "full_attention"]
        window_kv_heads = [kv_heads[i] for i in range(len(kinds)) if i not in global_layers]
        global_dim = gguf.count("attention.key_length")
        per_layer_config = {
            str(layer): {"head_dim": global_dim, "num_key_value_heads": kv_heads[layer]}
            for layer in global_layers
        }
        return {
            "head_dim": gguf.count("attention.key_length_swa"),
            "num_key_value_heads": gguf.shared_count(common.KV_HEADS_KEY, window_kv_heads),
            "per_layer_config": per_layer_config,
            "attention_k_eq_v": any(_has_keys_only(gguf, layer) for layer in global_layers),
            "rope_parameters": self._read_rope(gguf, global_dim),
        }

    def _read_rope(self, gguf: GgufDescription, global_dim: int) -> Fields:
        divisors = gguf.positive_values(DIVISORS_TENSOR, global_dim // 2)
        num_rotated = divisors.count(1)
        if any(divisor < _UNROTATED_DIVISOR / 2 for divisor in divisors[num_rotated:]):
            raise gguf.tensors[DIVISORS_TENSOR].misshapen()
        return {
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": gguf.positive("rope.freq_base"),
                "partial_rotary_factor": num_rotated / len(divisors),
            },
            "sliding_attention": {
                "rope_type": "default",
                "rope_theta": gguf.positive("rope.freq_base_swa", DEFAULT_THETA),
            },
        }

    def write(self, fields: Fields) -> Keys:
        """Write the sizes of both kinds of layer."""
        global_layer = _global_layer(fields)
        rope = fields["rope_parameters"]
        return {
            "attention.key_length": global_layer["head_dim"],
            "attention.key_length_swa": fields["head_dim"],
            common.KV_HEADS_KEY: [
                (global_layer if kind == "full_attention" else fields)["num_key_value_heads"]
                for kind in fields["layer_types"]
            ],
            "rope.freq_base": float(rope["full_attention"]["rope_theta"]),
            "rope.freq_base_swa": float(rope["sliding_attention"]["rope_theta"]),
        }

    def write_tensors(self, fields: Fields) -> dict[str, list[float]]:
        """Write which of a global head's frequencies are rotated."""
        num_frequencies = _global_layer(fields)["head_dim"] // 2
        share = fields["rope_parameters"]["full_attention"].get("partial_rotary_factor", 1)
        num_rotated = int(num_frequencies * share)
        unrotated = [_UNROTATED_DIVISOR] * (num_frequencies - num_rotated)
        return {DIVISORS_TENSOR: [1.0] * num_rotated + unrotated}


def _has_keys_only(gguf: GgufDescription, layer: int) -> bool:
    has_keys = f"blk.{layer}.attn_k.weight" in gguf.tensors
    return has_keys and f"blk.{layer}.attn_v.weight" not in gguf.tensors


def _global_layer(fields: Fields) -> Fields:
    """Return the fields as they are for a layer with no window."""
    changes: Fields = next(iter((fields.get("per_layer_config") or {}).values()), {})
    return fields | changes


def _read_gemma_4_mlp(gguf: GgufDescription, fields: Fields) -> Fields:
    sizes = gguf.per_layer("feed_forward_length", fields["num_hidden_layers"])
    return {"intermediate_size": sizes[0], "use_double_wide_mlp": sizes[-1] != sizes[0]}


def _write_gemma_4_mlp(fields: Fields) -> Keys:
    size = fields["intermediate_size"]
    num_wide = fields["num_kv_shared_layers"] if fields["use_double_wide_mlp"] else 0
    num_narrow = fields["num_hidden_layers"] - num_wide
    return {"feed_forward_length": [size] * num_narrow + [2 * size] * num_wide}


def _read_per_layer_vocabulary(gguf: GgufDescription, fields: Fields) -> Fields:
    table = gguf.tensors.get("per_layer_token_embd.weight")
    return {"vocab_size_per_layer_input": table.shape[0] if table else fields["vocab_size"]}


_FINAL_SOFTCAP = Number("final_logit_softcapping", "final_logit_softcapping", default=None)
_LAYER: TensorTable = {
    **common.POST_ATTENTION_NORMS,
    **common.attention(),
    **common.HEAD_NORMS,
    **common.mlp(),
    "pre_feedforward_layernorm.weight": "ffn_norm.weight",
    "post_feedforward_layernorm.weight": "post_ffw_norm.weight",
}

_GEMMA_4 = GgufFamily(
    architecture="gemma4",
    model_type="gemma4_text",
    model_class="Gemma4ForCausalLM",
    similar_types=("gemma4_unified_text",),
    settings=(
        common.RMS_NORM,
        common.WINDOW,
        common.window_layers(default_period=6),
        _Gemma4Attention(),
        FixedKey("attention.value_length", lambda fields: _global_layer(fields)["head_dim"]),
        FixedKey("rope.dimension_count", lambda fields: _global_layer(fields)["head_dim"]),
        FixedKey("attention.value_length_swa", lambda fields: fields["head_dim"]),
        FixedKey("rope.dimension_count_swa", lambda fields: fields["head_dim"]),
        Count("attention.shared_kv_layers", "num_kv_shared_layers", default=0),
        Count("embedding_length_per_layer_input", "hidden_size_per_layer_input", default=0),
        Computed(_read_per_layer_vocabulary),
        Computed(_read_gemma_4_mlp, _write_gemma_4_mlp),
        _FINAL_SOFTCAP,
        HasTensor("enable_moe_block", "ffn_gate_inp.weight"),
        Count("expert_count", "num_experts", default=None),
        Count("expert_used_count", "top_k_experts", default=None),
        Count("expert_feed_forward_length", "moe_intermediate_size", default=None),
    ),
    layer_tensors={
        **_LAYER,
        "layer_scalar": "layer_output_scale.weight",
        "per_layer_input_gate.weight": "inp_gate.weight",
        "per_layer_projection.weight": "proj.weight",
        "post_per_layer_input_norm.weight": "post_norm.weight",
        "router.proj.weight": "ffn_gate_inp.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": Either(
            "ffn_gate_up_exps.weight", Joined("ffn_gate_exps.weight", "ffn_up_exps.weight")
        ),
        "experts.down_proj": "ffn_down_exps.weight",
        "pre_feedforward_layernorm_2.weight": "pre_ffw_norm_2.weight",
        "post_feedforward_layernorm_1.weight": "post_ffw_norm_1.weight",
        "post_feedforward_layernorm_2.weight": "post_ffw_norm_2.weight",
    },
    model_tensors={
        **USUAL_MODEL_TENSORS,
        "model.embed_tokens_per_layer.weight": "per_layer_token_embd.weight",
        "model.per_layer_model_projection.weight": "per_layer_model_proj.weight",
        "model.per_layer_projection_norm.weight": "per_layer_proj_norm.weight",
    },
    spare_tensors=r"\.(k_proj|v_proj|k_norm)\.weight",
)

FAMILIES = (
    GgufFamily(
        architecture="gemma2",
        model_type="gemma2",
        model_class="Gemma2ForCausalLM",
        settings=(
            *common.DENSE,
            _query_scalar(num_layers_of_27b=46),
            Count("attention.sliding_window", "sliding_window", default=4096),
            common.window_layers(default_period=2),
            Number("attn_logit_softcapping", "attn_logit_softcapping", default=50),
            Number("final_logit_softcapping", "final_logit_softcapping", default=30),
        ),
        layer_tensors=common.plus_one(_LAYER),
        model_tensors=common.plus_one(USUAL_MODEL_TENSORS),
    ),
    GgufFamily(
        architecture="gemma3",
        model_type="gemma3_text",
        model_class="Gemma3ForCausalLM",
        settings=(
            *common.DENSE_WITHOUT_ROPE,
            Rope(has_window_theta=True, default_window_theta=DEFAULT_THETA),
            _query_scalar(num_layers_of_27b=62),
            Computed(_read_gemma_3_windows, _write_gemma_3_windows),
            _FINAL_SOFTCAP,
        ),
        layer_tensors=common.plus_one(_LAYER),
        model_tensors=common.plus_one(USUAL_MODEL_TENSORS),
        # Early converters wrote these. llama.cpp reads neither.
        harmless_keys=("attention.scale", "attn_logit_softcapping"),
    ),
    _GEMMA_4,
)
