"""Cohere's Command models."""

from outsize.checkpoint.gguf.families import common
from outsize.checkpoint.gguf.family import GgufFamily
from outsize.checkpoint.gguf.rope import Rope
from outsize.checkpoint.gguf.settings import HasTensor, Number

_SETTINGS = (
    *common.HEADS,
    common.MLP_SIZE,
    Rope(),
    common.ATTENTION_BIAS,
    Number("attention.layer_norm_epsilon", "layer_norm_eps"),
    Number("logit_scale", "logit_scale", default=1),
)
_LAYER = {
    "input_layernorm.weight": "attn_norm.weight",
    **common.attention(),
    **common.HEAD_NORMS,
    **common.mlp(),
}

FAMILIES = (
    GgufFamily(
        architecture="command-r",
        model_type="cohere",
        model_class="CohereForCausalLM",
        settings=(*_SETTINGS, HasTensor("use_qk_norm", "attn_q_norm.weight")),
        layer_tensors=_LAYER,
    ),
    GgufFamily(
        architecture="cohere2",
        model_type="cohere2",
        model_class="Cohere2ForCausalLM",
        settings=(*_SETTINGS, common.WINDOW, common.window_layers(default_period=4)),
        layer_tensors=_LAYER,
    ),
)
