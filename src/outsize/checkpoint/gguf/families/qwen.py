"""Qwen, from Qwen2 to the hybrids of attention and the gated delta rule."""

from dataclasses import replace

from outsize.checkpoint.gguf.description import Fields, GgufDescription
from outsize.checkpoint.gguf.families import common
from outsize.checkpoint.gguf.family import USUAL_MODEL_TENSORS, GgufFamily, MtpBlocks, TensorTable
from outsize.checkpoint.gguf.merged_tensors import MergedTensor, merged_qkv
from outsize.checkpoint.gguf.rope import Rope
from outsize.checkpoint.gguf.settings import (
    Computed,
    Count,
    FixedField,
    HasTensor,
    Keys,
    LayerKinds,
)
from outsize.checkpoint.gguf.tensor_rules import (
    Convolution,
    DecayRate,
    Either,
    Joined,
    OneRow,
    PlusOne,
    Reordered,
)

_SECTIONS_KEY = "rope.dimension_sections"
_DEFAULT_SECTIONS = (11, 11, 10)
_IGNORED_WINDOW = ("attention.sliding_window",)  # llama.cpp has no window for these.


def _value_dim(fields: Fields) -> int:
    return int(fields["linear_num_value_heads"] * fields["linear_value_head_dim"])


def _key_dim(fields: Fields) -> int:
    return int(fields["linear_num_key_heads"] * fields["linear_key_head_dim"])


def _value_heads(fields: Fields, head_dim: int = 1, start: int = 0) -> list[range]:
    """Return where the file has each value head, in the model's order.

    transformers keeps together the value heads that share a key head. The file has the first
    value head of every key head, then the second of each, and so on.
    """
    num_key_heads = fields["linear_num_key_heads"]
    num_value_heads = fields["linear_num_value_heads"]
    if num_key_heads >= num_value_heads:
        return [range(start, start + num_value_heads * head_dim)]
    return [
        range(start + head * head_dim, start + (head + 1) * head_dim)
        for key_head in range(num_key_heads)
        for head in range(key_head, num_value_heads, num_key_heads)
    ]


def _values(fields: Fields, start: int = 0) -> list[range]:
    return _value_heads(fields, fields["linear_value_head_dim"], start)


def _queries_keys_and_values(fields: Fields) -> list[range]:
    first_value = 2 * _key_dim(fields)
    return [range(first_value), *_values(fields, first_value)]


def _by_key_head(fields: Fields) -> list[range]:
    """Return the runs of Qwen3-Next's q, k, v and z, which it has together for each key head."""
    num_key_heads = fields["linear_num_key_heads"]
    sizes = [_key_dim(fields)] * 2 + [_value_dim(fields)] * 2
    runs = []
    for head in range(num_key_heads):
        for part, size in enumerate(sizes):
            length = size // num_key_heads
            start = sum(sizes[:part]) + head * length
            runs.append(range(start, start + length))
    return runs


def _read_sections(gguf: GgufDescription, fields: Fields) -> Fields:
    """Return how RoPE's frequencies are shared between time, height and width."""
    sections = gguf.integers(_SECTIONS_KEY) if gguf.is_array(_SECTIONS_KEY) else _DEFAULT_SECTIONS
    return {"rope_parameters": fields["rope_parameters"] | {"mrope_section": list(sections[:3])}}


def _write_sections(fields: Fields) -> Keys:
    return {_SECTIONS_KEY: [*fields["rope_parameters"].get("mrope_section", _DEFAULT_SECTIONS), 0]}


_SECTIONS = Computed(_read_sections, _write_sections)
_SHARED_EXPERT_SETTINGS = (
    common.experts("num_experts"),
    common.EXPERT_SIZE,
    Count("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
)
_HYBRID_SETTINGS = (
    *common.HEADS,
    common.RMS_NORM,
    common.ATTENTION_BIAS,
    Rope(is_partial=True),
    Count("ssm.conv_kernel", "linear_conv_kernel_dim"),
    Count("ssm.group_count", "linear_num_key_heads"),
    Count("ssm.state_size", "linear_key_head_dim"),
    common.recurrent_heads("linear_num_value_heads", "linear_value_head_dim"),
    LayerKinds(
        "attention.recurrent_layers",
        "layer_types",
        "linear_attention",
        "full_attention",
        default_period=4,
        period_key="full_attention_interval",
    ),
)

_LAYER = {**common.NORMS, **common.attention(), **common.mlp()}
_SHARED_EXPERT_TENSORS: TensorTable = {
    **common.routed_experts(),
    **common.mlp("mlp.shared_expert", "_shexp"),
    "mlp.shared_expert_gate.weight": OneRow("ffn_gate_inp_shexp.weight"),
}
_HYBRID_LAYER: TensorTable = {
    **common.plus_one({**common.POST_ATTENTION_NORMS, **common.HEAD_NORMS}),
    **common.attention(),
    "linear_attn.norm.weight": "ssm_norm.weight",
}
_NEXT_DELTA_RULE: TensorTable = {
    "linear_attn.in_proj_qkvz.weight": Either(
        Reordered(Joined("attn_qkv.weight", "attn_gate.weight", _value_dim), _by_key_head),
        "ssm_in.weight",
    ),
    "linear_attn.in_proj_ba.weight": "ssm_ba.weight",
    "linear_attn.conv1d.weight": Convolution("ssm_conv1d.weight"),
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": DecayRate("ssm_a"),
    "linear_attn.out_proj.weight": "ssm_out.weight",
}
_DELTA_RULE: TensorTable = {
    "linear_attn.in_proj_qkv.weight": Reordered("attn_qkv.weight", _queries_keys_and_values),
    "linear_attn.in_proj_z.weight": Reordered("attn_gate.weight", _values),
    "linear_attn.in_proj_b.weight": Reordered("ssm_beta.weight", _value_heads),
    "linear_attn.in_proj_a.weight": Reordered("ssm_alpha.weight", _value_heads),
    "linear_attn.conv1d.weight": Reordered(
        Convolution("ssm_conv1d.weight"), _queries_keys_and_values
    ),
    "linear_attn.dt_bias": Reordered(Either("ssm_dt.bias", "ssm_dt"), _value_heads),
    "linear_attn.A_log": Reordered(DecayRate("ssm_a"), _value_heads),
    "linear_attn.out_proj.weight": Reordered("ssm_out.weight", _values, dim=1),
}
_HYBRID_MERGES = (
    merged_qkv(queries_per_output=2),
    MergedTensor(
        "attn_qkv_gate",
        ("attn_qkv", "attn_gate"),
        "ssm_out",
        lambda num_rows, value_dim: (num_rows - value_dim, value_dim),
    ),
    MergedTensor(
        "ssm_beta_alpha",
        ("ssm_beta", "ssm_alpha"),
        "ssm_out",
        lambda num_rows, _: (num_rows // 2, num_rows // 2),
    ),
)
_MTP = MtpBlocks(
    count_field="mtp_num_hidden_layers",
    layer_prefix="mtp.layers.{index}.",
    tensors={
        "mtp.fc.weight": "nextn.eh_proj.weight",
        "mtp.pre_fc_norm_embedding.weight": PlusOne("nextn.enorm.weight"),
        "mtp.pre_fc_norm_hidden.weight": PlusOne("nextn.hnorm.weight"),
        "mtp.norm.weight": PlusOne("nextn.shared_head_norm.weight"),
    },
)

_QWEN3_5 = GgufFamily(
    architecture="qwen35",
    model_type="qwen3_5_text",
    model_class="Qwen3_5ForCausalLM",
    settings=(*_HYBRID_SETTINGS, _SECTIONS, common.MLP_SIZE),
    layer_tensors={**_HYBRID_LAYER, **_DELTA_RULE, **common.mlp()},
    model_tensors=common.plus_one(USUAL_MODEL_TENSORS),
    merged_tensors=_HYBRID_MERGES,
    mtp=_MTP,
)
QWEN3_5_MOE = replace(
    _QWEN3_5,
    architecture="qwen35moe",
    model_type="qwen3_5_moe_text",
    model_class="Qwen3_5MoeForCausalLM",
    settings=(*_HYBRID_SETTINGS, _SECTIONS, *_SHARED_EXPERT_SETTINGS),
    layer_tensors={**_HYBRID_LAYER, **_DELTA_RULE, **_SHARED_EXPERT_TENSORS},
)

FAMILIES = (
    GgufFamily(
        architecture="qwen2",
        model_type="qwen2",
        model_class="Qwen2ForCausalLM",
        settings=common.DENSE,
        layer_tensors=_LAYER,
        harmless_keys=_IGNORED_WINDOW,
    ),
    GgufFamily(
        architecture="qwen2moe",
        model_type="qwen2_moe",
        model_class="Qwen2MoeForCausalLM",
        settings=(*common.DENSE, *_SHARED_EXPERT_SETTINGS, HasTensor("qkv_bias", "attn_q.bias")),
        layer_tensors={**_LAYER, **_SHARED_EXPERT_TENSORS},
    ),
    GgufFamily(
        architecture="qwen3",
        model_type="qwen3",
        model_class="Qwen3ForCausalLM",
        settings=(*common.DENSE, common.ATTENTION_BIAS),
        layer_tensors={**_LAYER, **common.HEAD_NORMS},
        harmless_keys=_IGNORED_WINDOW,
    ),
    GgufFamily(
        architecture="qwen3moe",
        model_type="qwen3_moe",
        model_class="Qwen3MoeForCausalLM",
        settings=(
            *common.DENSE,
            common.ATTENTION_BIAS,
            common.experts("num_local_experts"),
            common.EXPERT_SIZE,
            FixedField("norm_topk_prob", True),
        ),
        layer_tensors={**_LAYER, **common.HEAD_NORMS, **common.routed_experts()},
        harmless_keys=_IGNORED_WINDOW,
    ),
    _QWEN3_5,
    QWEN3_5_MOE,
    replace(
        _QWEN3_5,
        architecture="qwen3next",
        model_type="qwen3_next",
        model_class="Qwen3NextForCausalLM",
        settings=(*_HYBRID_SETTINGS, common.MLP_SIZE, *_SHARED_EXPERT_SETTINGS),
        layer_tensors={**_HYBRID_LAYER, **_NEXT_DELTA_RULE, **_SHARED_EXPERT_TENSORS},
    ),
)
