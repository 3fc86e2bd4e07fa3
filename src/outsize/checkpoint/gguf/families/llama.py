"""Llama, and the families that llama.cpp converts as it does Llama."""

from outsize.checkpoint.gguf.description import Fields, GgufDescription
from outsize.checkpoint.gguf.families import common
from outsize.checkpoint.gguf.family import GgufFamily
from outsize.checkpoint.gguf.rope import Rope, trained_context
from outsize.checkpoint.gguf.settings import (
    Computed,
    Count,
    FixedField,
    Keys,
    LayerKinds,
)
from outsize.checkpoint.gguf.tensor_rules import (
    Transposed,
)

_LAYER = {**common.NORMS, **common.INTERLEAVED_ATTENTION, **common.mlp()}
_NO_WINDOW = FixedField("sliding_window", None)
_IGNORED_WINDOW = ("attention.sliding_window",)  # llama.cpp has no window for these.
_ROPE_LAYERS = LayerKinds("attention.rope_pattern", "no_rope_layers", 1, 0, default_period=4)
_TEMPERATURE_KEY = "attention.temperature_scale"

_LLAMA_4_CHUNK_TOKENS = 8192
_MAVERICK_EXPERTS = 128


def _read_temperature(gguf: GgufDescription, fields: Fields) -> Fields:
    """Return how Ministral 3 scales its queries at positions past its original context."""
    temperature = {
        "llama_4_scaling_beta": gguf.positive(_TEMPERATURE_KEY),
        "original_max_position_embeddings": trained_context(gguf),
    }
    return {"rope_parameters": fields["rope_parameters"] | temperature}


def _write_temperature(fields: Fields) -> Keys:
    rope = fields["rope_parameters"]
    return {
        _TEMPERATURE_KEY: float(rope["llama_4_scaling_beta"]),
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
    }


def _read_llama_4(gguf: GgufDescription, fields: Fields) -> Fields:
    """Return what llama.cpp assumes. A window of 0 means that no layer attends in chunks."""
    has_chunks = gguf.get("attention.sliding_window", int, _LLAMA_4_CHUNK_TOKENS) != 0
    return {
        "attention_chunk_size": _LLAMA_4_CHUNK_TOKENS if has_chunks else None,
        "use_qk_norm": fields["num_local_experts"] != _MAVERICK_EXPERTS,
    }


def _write_llama_4(fields: Fields) -> Keys:
    has_chunks = "chunked_attention" in fields["layer_types"]
    return {"attention.sliding_window": None if has_chunks else 0}


FAMILIES = (
    GgufFamily(
        architecture="llama",
        applies=common.has_experts,
        model_type="mixtral",
        model_class="MixtralForCausalLM",
        settings=(*common.DENSE, common.experts("num_local_experts"), _NO_WINDOW),
        layer_tensors={**_LAYER, **common.routed_experts()},
        harmless_keys=_IGNORED_WINDOW,
    ),
    GgufFamily(
        architecture="llama",
        model_type="llama",
        model_class="LlamaForCausalLM",
        similar_types=("mistral",),
        settings=(*common.DENSE, common.ATTENTION_BIAS, common.MLP_BIAS),
        layer_tensors=_LAYER,
        harmless_keys=_IGNORED_WINDOW,
    ),
    GgufFamily(
        architecture="mistral3",
        applies=lambda gguf: gguf.get(_TEMPERATURE_KEY, float, 0) != 0,
        model_type="ministral3",
        model_class="Ministral3ForCausalLM",
        settings=(
            *common.DENSE_WITHOUT_ROPE,
            Rope(mscale_unit=1),
            Computed(_read_temperature, _write_temperature),
        ),
        layer_tensors=_LAYER,
    ),
    GgufFamily(
        architecture="mistral3",
        model_type="mistral",
        model_class="MistralForCausalLM",
        settings=(*common.DENSE_WITHOUT_ROPE, Rope(mscale_unit=1), _NO_WINDOW),
        layer_tensors=_LAYER,
        harmless_keys=_IGNORED_WINDOW,
    ),
    GgufFamily(
        architecture="smollm3",
        model_type="smollm3",
        model_class="SmolLM3ForCausalLM",
        settings=(*common.DENSE, common.ATTENTION_BIAS, common.MLP_BIAS, _ROPE_LAYERS),
        layer_tensors=_LAYER,
    ),
    GgufFamily(
        architecture="llama4",
        model_type="llama4_text",
        model_class="Llama4ForCausalLM",
        settings=(
            *common.HEADS,
            common.RMS_NORM,
            Rope(),
            _ROPE_LAYERS,
            Count("feed_forward_length", "intermediate_size_mlp"),
            Count("expert_feed_forward_length", "intermediate_size"),
            Count("interleave_moe_layer_step", "interleave_moe_layer_step"),
            common.experts("num_local_experts"),
            Computed(_read_llama_4, _write_llama_4),
        ),
        layer_tensors={
            **common.NORMS,
            **common.attention(),
            **common.mlp("feed_forward"),
            **common.mlp("feed_forward.shared_expert", "_shexp"),
            "feed_forward.router.weight": "ffn_gate_inp.weight",
            "feed_forward.experts.gate_up_proj": Transposed(common.GATE_AND_UP),
            "feed_forward.experts.down_proj": Transposed("ffn_down_exps.weight"),
        },
    ),
)
