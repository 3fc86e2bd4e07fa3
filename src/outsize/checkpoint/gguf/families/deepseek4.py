"""DeepSeek V4, and GLM-5.3-Flash, which has the same hyper-connections."""

from outsize.checkpoint.gguf.description import Fields, GgufDescription
from outsize.checkpoint.gguf.families import common, deepseek
from outsize.checkpoint.gguf.family import USUAL_MODEL_TENSORS, GgufFamily, TensorTable
from outsize.checkpoint.gguf.rope import Rope
from outsize.checkpoint.gguf.settings import (
    Computed,
    Count,
    FixedKey,
    Flag,
    Keys,
    Number,
    Setting,
)
from outsize.checkpoint.gguf.tensor_rules import (
    DecayRate,
    JoinedConvolutions,
)

_RATIOS_KEY = "attention.compress_ratios"
_CLAMP_KEYS = ("swiglu_clamp_exp", "swiglu_clamp_shexp")
_SPARSE = "compressed_sparse_attention"
_HEAVY = "heavily_compressed_attention"
_SPARSE_RATIO = 4
_USUAL_HEAVY_RATIO = 128
_SQRT_SOFTPLUS = 4


def _read_clamp(gguf: GgufDescription, fields: Fields) -> Fields:
    """Return the limit of every SwiGLU's inputs, which the file repeats for each layer."""
    limits = {limit for key in _CLAMP_KEYS for limit in gguf.numbers(key)}
    if len(limits) != 1:
        raise gguf.invalid(_CLAMP_KEYS[0])
    return {"swiglu_limit": float(limits.pop())}


def _write_clamp(fields: Fields) -> Keys:
    return dict.fromkeys(_CLAMP_KEYS, [float(fields["swiglu_limit"])] * fields["num_hidden_layers"])


def _read_layers(gguf: GgufDescription, fields: Fields) -> Fields:
    layers = range(fields["num_hidden_layers"])
    ratios = gguf.integers(_RATIOS_KEY)[: len(layers)]  # One more is for the MTP block.
    heavy_ratios = [ratio for ratio in ratios if ratio not in (0, _SPARSE_RATIO)]
    heavy_ratio = gguf.shared_count(_RATIOS_KEY, heavy_ratios or [_USUAL_HEAVY_RATIO])
    kinds = {0: "sliding_attention", _SPARSE_RATIO: _SPARSE, heavy_ratio: _HEAVY}
    num_hashed = gguf.get("hash_layer_count", int, 0)
    return {
        "layer_types": [kinds[ratio] for ratio in ratios],
        "compress_rates": {_SPARSE: _SPARSE_RATIO, _HEAVY: heavy_ratio},
        "mlp_layer_types": ["hash_moe" if layer < num_hashed else "moe" for layer in layers],
    }


def _write_layers(fields: Fields) -> Keys:
    return {
        _RATIOS_KEY: [fields["compress_rates"].get(kind, 0) for kind in fields["layer_types"]],
        "hash_layer_count": fields["mlp_layer_types"].count("hash_moe"),
    }


class _TwoRopes(Setting):
    """V4's RoPE. Only compressed layers scale theirs, and that leaves the magnitudes alone."""

    _ROPE = Rope(is_partial=True)
    _COMPRESSED_THETA = Number("attention.compress_rope_freq_base", "compress_rope_theta")

    def read(self, gguf: GgufDescription, fields: Fields) -> Fields:
        """Return the fields of the published config, from which transformers derives both."""
        rope = self._ROPE.read(gguf, fields)["rope_parameters"]
        shared = {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor")}
        return shared | {"rope_parameters": rope} | self._COMPRESSED_THETA.read(gguf, fields)

    def write(self, fields: Fields) -> Keys:
        """Write the compressed layers' scaling, with the other layers' base."""
        ropes = fields["rope_parameters"]
        rope = ropes["compress"] | {
            "rope_theta": ropes["main"]["rope_theta"],
            "attention_factor": None,
        }
        return self._ROPE.write(fields | {"rope_parameters": rope}) | self._COMPRESSED_THETA.write(
            fields
        )


def _read_glm_layers(gguf: GgufDescription, fields: Fields) -> Fields:
    layers = range(fields["num_hidden_layers"])
    kv_heads = gguf.per_layer(common.KV_HEADS_KEY, len(layers))
    num_dense = fields["first_k_dense_replace"]
    return {
        "layer_types": ["indexed_attention" if count else "linear_attention" for count in kv_heads],
        "mlp_layer_types": ["dense" if layer < num_dense else "sparse" for layer in layers],
        "linear_num_heads": fields["num_attention_heads"],
        "linear_lower_bound": gguf.get("kda.gate_lower_bound", float, None),
    }


def _write_glm_layers(fields: Fields) -> Keys:
    bound = fields["linear_lower_bound"]
    return {
        common.KV_HEADS_KEY: [int(kind != "linear_attention") for kind in fields["layer_types"]],
        "kda.gate_lower_bound": None if bound is None else float(bound),
    }


def _compressor(module: str, stem: str) -> TensorTable:
    return {
        f"{module}.position_bias": f"{stem}_ape.weight",
        f"{module}.kv_proj.weight": f"{stem}_kv.weight",
        f"{module}.gate_proj.weight": f"{stem}_gate.weight",
        f"{module}.kv_norm.weight": f"{stem}_norm.weight",
    }


_SETTINGS = (
    Computed(_read_clamp, _write_clamp),
    Count("hyper_connection.count", "hc_mult"),
    Count("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters"),
    Number("hyper_connection.epsilon", "hc_eps"),
    *deepseek.INDEXER,
)
_HYPER_CONNECTIONS = {
    f"{block}_hc.{part}": f"hc_{block}_{part}.weight"
    for block in ("attn", "ffn")
    for part in ("fn", "base", "scale")
}

FAMILIES = (
    GgufFamily(
        architecture="deepseek4",
        model_type="deepseek_v4",
        model_class="DeepseekV4ForCausalLM",
        settings=(
            *_SETTINGS,
            *common.HEADS,
            common.RMS_NORM,
            common.WINDOW,
            _TwoRopes(),
            Computed(_read_layers, _write_layers),
            Count("attention.q_lora_rank", "q_lora_rank"),
            Count("attention.output_group_count", "o_groups"),
            Count("attention.output_lora_rank", "o_lora_rank"),
            common.experts("n_routed_experts"),
            common.EXPERT_SIZE,
            common.NORMALIZED_ROUTER,
            Count("expert_shared_count", "n_shared_experts"),
            Number("expert_weights_scale", "routed_scaling_factor", default=1),
            FixedKey("expert_gating_func", _SQRT_SOFTPLUS),
            FixedKey(
                "embedding_length_out", lambda fields: fields["hidden_size"] * fields["hc_mult"]
            ),
        ),
        layer_tensors={
            **common.NORMS,
            **deepseek.MIXTURE_TENSORS,
            **_HYPER_CONNECTIONS,
            **_compressor("self_attn.compressor", "attn_compressor"),
            **_compressor("self_attn.compressor.indexer", "indexer_compressor"),
            "self_attn.compressor.indexer.q_b_proj.weight": "indexer.attn_q_b.weight",
            "self_attn.compressor.indexer.scorer.weights_proj.weight": "indexer.proj.weight",
            "self_attn.sinks": "attn_sinks.weight",
            "self_attn.q_a_proj.weight": "attn_q_a.weight",
            "self_attn.q_a_norm.weight": "attn_q_a_norm.weight",
            "self_attn.q_b_proj.weight": "attn_q_b.weight",
            "self_attn.kv_proj.weight": "attn_kv.weight",
            "self_attn.kv_norm.weight": "attn_kv_a_norm.weight",
            "self_attn.o_a_proj.weight": "attn_output_a.weight",
            "self_attn.o_b_proj.weight": "attn_output_b.weight",
            "mlp.gate.tid2eid": "ffn_gate_tid2eid.weight",
        },
        model_tensors={
            **USUAL_MODEL_TENSORS,
            **{
                f"model.hc_head.hc_{part}": f"output_hc_{part}.weight"
                for part in ("fn", "base", "scale")
            },
        },
    ),
    GgufFamily(
        architecture="glm5-next",
        model_type="glm5_next_text",
        wrapper_type="glm5_next",
        model_class="Glm5NextForConditionalGeneration",
        settings=(
            *_SETTINGS,
            *deepseek.MIXTURE,
            *deepseek.V3_ROUTER,
            *deepseek.LATENT_HEADS,
            deepseek.INDEXER_TYPES,
            Computed(_read_glm_layers, _write_glm_layers),
            Count("ssm.conv_kernel", "linear_conv_kernel_dim"),
            Count("kda.head_dim", "linear_head_dim"),
            Count("attention.indexer.kpool", "index_kpool"),
            Flag("attention.indexer.kpool_select_tail", "index_kpool_always_select_tail", True),
            FixedKey("attention.layer_norm_epsilon", 1e-6),
        ),
        layer_tensors={
            **common.attention(),
            **deepseek.LATENT_LAYER,
            **deepseek.INDEXER_TENSORS,
            **_HYPER_CONNECTIONS,
            "self_attn.indexer.index_kpool_compress_ape": "indexer_compressor_ape.weight",
            "self_attn.indexer.index_kpool_compress_gate": "indexer_compressor_gate.weight",
            "self_attn.conv1d.weight": JoinedConvolutions(
                tuple(f"ssm_conv1d_{part}.weight" for part in "qkv")
            ),
            "self_attn.forget_gate.dt_bias": "ssm_dt.bias",
            "self_attn.forget_gate.A_log": DecayRate("ssm_a"),
            "self_attn.forget_gate.f_a_proj.weight": "ssm_f_a.weight",
            "self_attn.forget_gate.f_b_proj.weight": "ssm_f_b.weight",
            "self_attn.b_proj.weight": "ssm_beta.weight",
            "self_attn.g_a_proj.weight": "ssm_g_a.weight",
            "self_attn.g_b_proj.weight": "ssm_g_b.weight",
            "self_attn.o_norm.weight": "ssm_norm.weight",
        },
        spare_tensors=r"\.indexer\.",
    ),
)
