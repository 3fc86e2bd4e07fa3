"""The settings and tensors that many families share."""

from outsize.checkpoint.gguf.description import Fields, GgufDescription
from outsize.checkpoint.gguf.family import TensorTable
from outsize.checkpoint.gguf.rope import Rope
from outsize.checkpoint.gguf.settings import (
    Computed,
    Count,
    FixedKey,
    Flag,
    HasTensor,
    Keys,
    LayerKinds,
    Number,
    Setting,
)
from outsize.checkpoint.gguf.tensor_rules import (
    Convolution,
    DecayRate,
    Either,
    Folded,
    InterleavedHeads,
    Joined,
    PlusOne,
    TensorRule,
)

KV_HEADS_KEY = "attention.head_count_kv"


def _read_head_dim(gguf: GgufDescription, fields: Fields) -> Fields:
    usual = fields["hidden_size"] // fields["num_attention_heads"]
    return {"head_dim": gguf.count("attention.key_length", usual)}


def _read_kv_heads(gguf: GgufDescription, fields: Fields) -> Fields:
    if gguf.is_array(KV_HEADS_KEY):
        counts = gguf.per_layer(KV_HEADS_KEY, fields["num_hidden_layers"])
        return {"num_key_value_heads": gguf.shared_count(KV_HEADS_KEY, counts)}
    return {"num_key_value_heads": gguf.count(KV_HEADS_KEY, fields["num_attention_heads"])}


HEAD_DIM = (
    Computed(_read_head_dim, lambda fields: {"attention.key_length": fields["head_dim"]}),
    FixedKey("attention.value_length", lambda fields: fields["head_dim"]),
)
KV_HEADS = Computed(_read_kv_heads, lambda fields: {KV_HEADS_KEY: fields["num_key_value_heads"]})
HEADS = (*HEAD_DIM, KV_HEADS)
MLP_SIZE = Count("feed_forward_length", "intermediate_size")
RMS_NORM = Number("attention.layer_norm_rms_epsilon", "rms_norm_eps")
DENSE_WITHOUT_ROPE = (*HEADS, MLP_SIZE, RMS_NORM)
DENSE = (*DENSE_WITHOUT_ROPE, Rope())
"""The settings of a model like Llama."""

ATTENTION_BIAS = HasTensor("attention_bias", "attn_q.bias")
MLP_BIAS = HasTensor("mlp_bias", "ffn_up.bias")
WINDOW = Count("attention.sliding_window", "sliding_window")
EXPERT_SIZE = Count("expert_feed_forward_length", "moe_intermediate_size")
SIGMOID_ROUTER = FixedKey("expert_gating_func", 2)
GROUPED_ROUTER = (
    Count("expert_group_count", "n_group", default=1),
    Count("expert_group_used_count", "topk_group", default=1),
    Number("expert_weights_scale", "routed_scaling_factor", default=1),
)
NORMALIZED_ROUTER = Flag("expert_weights_norm", "norm_topk_prob")


def window_layers(default_period: int) -> Setting:
    """Return the setting for which layers have a sliding window."""
    return LayerKinds(
        "attention.sliding_window_pattern",
        "layer_types",
        "sliding_attention",
        "full_attention",
        default_period,
    )


def experts(count_field: str, chosen_field: str = "num_experts_per_tok") -> Setting:
    """Return the setting for how many experts a layer has, and how many a token chooses."""

    def read(gguf: GgufDescription, fields: Fields) -> Fields:
        count = gguf.count("expert_count")
        return {count_field: count, chosen_field: gguf.count("expert_used_count", limit=count)}

    def write(fields: Fields) -> Keys:
        return {"expert_count": fields[count_field], "expert_used_count": fields[chosen_field]}

    return Computed(read, write)


def has_experts(gguf: GgufDescription) -> bool:
    """Return whether the model is a mixture of experts."""
    return bool(gguf.get("expert_count", int, 0))


def attention_or(other_kind: str) -> Setting:
    """Return the setting for a hybrid's layers, in which those of `other_kind` have no KV heads."""

    def read(gguf: GgufDescription, fields: Fields) -> Fields:
        counts = gguf.per_layer(KV_HEADS_KEY, fields["num_hidden_layers"])
        return {
            "num_key_value_heads": gguf.shared_count(KV_HEADS_KEY, counts),
            "layer_types": ["full_attention" if count else other_kind for count in counts],
        }

    def write(fields: Fields) -> Keys:
        num_heads = fields["num_key_value_heads"]
        kinds = fields["layer_types"]
        return {KV_HEADS_KEY: [0 if kind == other_kind else num_heads for kind in kinds]}

    return Computed(read, write)


def recurrent_heads(count_field: str, dim_field: str) -> Setting:
    """Return the setting for the number and size of a recurrent layer's heads."""

    def read(gguf: GgufDescription, fields: Fields) -> Fields:
        count = gguf.count("ssm.time_step_rank")
        dim, remainder = divmod(gguf.count("ssm.inner_size"), count)
        if remainder:
            raise gguf.invalid("ssm.inner_size")
        return {count_field: count, dim_field: dim}

    def write(fields: Fields) -> Keys:
        count = fields[count_field]
        return {"ssm.time_step_rank": count, "ssm.inner_size": count * fields[dim_field]}

    return Computed(read, write)


def attention(module: str = "self_attn") -> TensorTable:
    """Return the four projections of attention."""
    return {
        f"{module}.q_proj.weight": "attn_q.weight",
        f"{module}.k_proj.weight": "attn_k.weight",
        f"{module}.v_proj.weight": "attn_v.weight",
        f"{module}.o_proj.weight": "attn_output.weight",
    }


def mlp(module: str = "mlp", suffix: str = "") -> TensorTable:
    """Return the three projections of a gated MLP. A shared expert's have the suffix `_shexp`."""
    return {
        f"{module}.{name}_proj.weight": f"ffn_{name}{suffix}.weight"
        for name in ("gate", "up", "down")
    }


GATE_AND_UP: TensorRule = Either(
    Joined("ffn_gate_exps.weight", "ffn_up_exps.weight"), "ffn_gate_up_exps.weight"
)


def routed_experts(module: str = "mlp", router: str = "gate") -> TensorTable:
    """Return a router, and the stacks of its experts."""
    return {
        f"{module}.{router}.weight": "ffn_gate_inp.weight",
        f"{module}.experts.gate_up_proj": GATE_AND_UP,
        f"{module}.experts.down_proj": "ffn_down_exps.weight",
    }


def mamba2(module: str, heads_field: str, groups_field: str) -> TensorTable:
    """Return the tensors of a Mamba-2 layer."""
    return {
        f"{module}.in_proj.weight": "ssm_in.weight",
        f"{module}.conv1d.weight": Convolution("ssm_conv1d.weight"),
        f"{module}.dt_bias": "ssm_dt.bias",
        f"{module}.A_log": DecayRate("ssm_a", heads_field),
        f"{module}.D": Folded("ssm_d", heads_field),
        f"{module}.norm.weight": Folded("ssm_norm.weight", groups_field),
        f"{module}.out_proj.weight": "ssm_out.weight",
    }


def plus_one(table: TensorTable) -> TensorTable:
    """Return a table of named tensors, with 1 added to each that is a norm."""
    return {
        name: PlusOne(rule) if isinstance(rule, str) and rule.endswith("norm.weight") else rule
        for name, rule in table.items()
    }


INTERLEAVED_ATTENTION: TensorTable = {
    **attention(),
    "self_attn.q_proj.weight": InterleavedHeads("attn_q.weight"),
    "self_attn.k_proj.weight": InterleavedHeads("attn_k.weight"),
}
HEAD_NORMS: TensorTable = {
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
}
NORMS: TensorTable = {
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "ffn_norm.weight",
}
POST_ATTENTION_NORMS: TensorTable = {
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "post_attention_norm.weight",
}
"""The same two norms, under the names that newer architectures give them."""
