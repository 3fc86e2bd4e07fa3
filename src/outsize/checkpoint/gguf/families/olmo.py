"""OLMo, from the first to the third, and OLMoE."""

from outsize.checkpoint.gguf.families import common
from outsize.checkpoint.gguf.family import GgufFamily
from outsize.checkpoint.gguf.rope import Rope
from outsize.checkpoint.gguf.settings import FixedKey, Number

_CLIP = Number("attention.clamp_kqv", "clip_qkv", default=None)
_POST_NORM_LAYER = {
    **common.attention(),
    **common.HEAD_NORMS,
    **common.mlp(),
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    "post_feedforward_layernorm.weight": "post_ffw_norm.weight",
}

FAMILIES = (
    GgufFamily(
        architecture="olmo",
        model_type="olmo",
        model_class="OlmoForCausalLM",
        settings=(
            *common.HEADS,
            common.MLP_SIZE,
            Rope(),
            _CLIP,
            FixedKey("attention.layer_norm_epsilon", 1e-5),
        ),
        layer_tensors={**common.INTERLEAVED_ATTENTION, **common.mlp()},
    ),
    GgufFamily(
        architecture="olmo2",
        applies=lambda gguf: gguf.get("attention.sliding_window", int, 0) > 0,
        model_type="olmo3",
        model_class="Olmo3ForCausalLM",
        settings=(
            *common.DENSE_WITHOUT_ROPE,
            Rope(has_window_theta=True),
            common.WINDOW,
            common.window_layers(default_period=4),
        ),
        layer_tensors=_POST_NORM_LAYER,
    ),
    GgufFamily(
        architecture="olmo2",
        model_type="olmo2",
        model_class="Olmo2ForCausalLM",
        settings=common.DENSE,
        layer_tensors=_POST_NORM_LAYER,
    ),
    GgufFamily(
        architecture="olmoe",
        model_type="olmoe",
        model_class="OlmoeForCausalLM",
        settings=(*common.DENSE, common.experts("num_experts")),
        layer_tensors={
            **common.NORMS,
            **common.attention(),
            **common.HEAD_NORMS,
            **common.routed_experts(),
        },
    ),
)
