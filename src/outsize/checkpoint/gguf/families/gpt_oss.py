"""gpt-oss."""

from outsize.checkpoint.gguf.families import common
from outsize.checkpoint.gguf.family import GgufFamily
from outsize.checkpoint.gguf.rope import Rope
from outsize.checkpoint.gguf.settings import Count
from outsize.checkpoint.gguf.tensor_rules import Alternating, Either, Transposed

FAMILIES = (
    GgufFamily(
        architecture="gpt-oss",
        model_type="gpt_oss",
        model_class="GptOssForCausalLM",
        settings=(
            *common.DENSE_WITHOUT_ROPE,
            Rope(truncates_yarn=False),
            common.experts("num_local_experts"),
            Count("expert_feed_forward_length", "intermediate_size"),
            common.WINDOW,
            common.window_layers(default_period=2),
        ),
        layer_tensors={
            **common.POST_ATTENTION_NORMS,
            **common.attention(),
            "self_attn.sinks": Either("attn_sinks.weight", "attn_sinks"),
            "mlp.router.weight": "ffn_gate_inp.weight",
            "mlp.experts.gate_up_proj": Transposed(
                Alternating("ffn_gate_exps.weight", "ffn_up_exps.weight")
            ),
            "mlp.experts.gate_up_proj_bias": Alternating("ffn_gate_exps.bias", "ffn_up_exps.bias"),
            "mlp.experts.down_proj": Transposed("ffn_down_exps.weight"),
            "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
        },
    ),
)
