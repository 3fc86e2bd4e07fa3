"""Tiny random models of any type, made by shrinking the type's default config.

Every window and RoPE threshold ends up below the length of the test prompts, and the weights are
large enough for a mistake to show in the logits.
"""

import copy
import dataclasses
import json

import tokenizers
import torch
from transformers import (
    CONFIG_MAPPING,
    PreTrainedTokenizerFast,
)

from outsize.model.model_classes import auto_class

VOCABULARY = 160
LAYERS = 4

# For each size, the config fields that are set to it.
_FIELDS_BY_SIZE = {
    64: """
        hidden_size n_embd d_model emb_dim embedding_size embedding_dim word_embed_proj_dim
        input_embedding_size output_embedding_size attention_hidden_size lru_width
        out_hidden_size
    """,
    96: """
        intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim ffn_hidden_size
        intermediate_size_mlp dense_intermediate_size dim_ff d_inner
        prefix_dense_intermediate_size
    """,
    32: """
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank
        o_lora_rank router_hidden_size moe_hidden_size projector_hidden_size
        projection_hidden_size projection_intermediate_size hc_lowrank
    """,
    4: """
        num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads
        linear_num_value_heads num_decoder_attention_heads linear_num_heads
        swa_num_attention_heads
    """,
    2: """
        num_key_value_heads num_kv_heads kv_n_heads linear_num_key_heads num_experts_per_tok
        moe_topk moe_k top_k_experts moe_top_k num_experts_per_token n_group n_groups
        mamba_n_groups swa_num_key_value_heads o_groups num_global_key_value_heads depth
    """,
    16: """
        head_dim d_head dim_head kv_channels v_head_dim linear_key_head_dim
        linear_value_head_dim linear_head_dim swa_head_dim index_head_dim global_head_dim
        hidden_size_per_layer_input mamba_d_head mamba_head_dim
    """,
    8: """
        num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim
        qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size mamba_n_heads
        mamba_num_heads chunk_size mamba_chunk_size time_step_rank mamba_dt_rank laurel_rank
        floor_scale
    """,
    1: """
        topk_group first_k_dense_replace num_dense_layers
    """,
    7: """
        sliding_window window_size attention_window_size attention_chunk_size
        sliding_window_size
    """,
    14: """
        local_attention index_topk
    """,
    128: """
        max_position_embeddings n_positions max_seq_len max_target_positions
    """,
    VOCABULARY: """
        vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size
    """,
}
_LAYER_COUNT_FIELDS = """
    num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers
    num_decoder_layers num_blocks
"""
_SIZES = {
    name: size
    for size, names in [*_FIELDS_BY_SIZE.items(), (LAYERS, _LAYER_COUNT_FIELDS)]
    for name in names.split()
}
_DECODER_FLAGS = {"is_decoder": True, "is_encoder_decoder": False, "causal": True}
_MAX_PARAMETERS = 100e6

_LONG_ROPE = {
    "original_max_position_embeddings": 40,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "original_max_position_embeddings": 40,
        "factor": 3.2,
        "short_factor": [1.0] * 8,
        "long_factor": [1.0 + n for n in range(8)],
    },
}
_SHORT_MROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
}
_WINDOWS = {"use_sliding_window": True, "max_window_layers": 2}
# With few heads, many keys score exactly zero after the indexer's ReLU, and so tie.
_SIZES["index_n_heads"] = 32
_QWEN4_INDEXER = {
    "indexer_n_heads": 32,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
}
_QWEN4_NGRAMS = {
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 32,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 4,
    "eos_token_id": 50,
}
_SHARED_INDEXES = {"indexer_types": ["full", "shared"] * 2}
_MAMBA2 = {"mamba_expand": 2, "mamba_d_ssm": 128}
_SHARED_KV = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}

# What the general rules do not get right, and features that are off by default.
# None drops a field.
_OVERRIDES = {
    "phi3": _LONG_ROPE,
    "qwen2": _WINDOWS,
    "qwen3": _WINDOWS,
    "qwen2_moe": _WINDOWS,
    "qwen3_moe": {"use_sliding_window": True},
    "gemma2": {
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 9,
    },
    "gemma3n_text": _SHARED_KV | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARED_KV | {"enable_moe_block": True, "per_layer_config": None},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "opt": {"word_embed_proj_dim": 32},
    "falcon": {"num_kv_heads": None},
    "mamba2": {"num_heads": 8},
    "falcon_h1": _MAMBA2,
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "qwen2_vl_text": _SHORT_MROPE,
    "qwen2_5_vl_text": _SHORT_MROPE,
    "zaya": {"num_experts_per_tok": 1},
    "longcat_flash": {"head_dim": 8, "qk_head_dim": 16},
    "dots1": {"n_shared_experts": 1},
    "qwen4_text": _QWEN4_INDEXER,
    "qwen4_moe_text": _QWEN4_INDEXER | _QWEN4_NGRAMS,
    "qwen4_exp_text": _QWEN4_INDEXER | _QWEN4_NGRAMS,
    "glm_moe_dsa": _SHARED_INDEXES,
    "glm5_next_text": {"qk_rope_head_dim": 0, "index_kpool": 2},
    "mistral_large4_text": _SHARED_INDEXES | {"kv_source_layers": None},
    "minimax_m3_vl_text": {
        "index_n_heads": 2,
        "index_block_size": 4,
        "index_topk_blocks": 3,
        "layer_types": ["full_attention", "indexed_attention"] * 2,
    },
    "deepseek_v4": {
        "index_topk": 5,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 12},
        "layer_types": [
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
            "compressed_sparse_attention",
        ],
    },
    "muse_spark_audio": {"hidden_sizes": (8, 8, 8, 8)},
    "xmod": {"default_language": "en_XX"},
}


def _declared_defaults(config_class):
    """Return the default of each field, as the config class declares it."""
    return {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(config_class)
    }


def _built_defaults(config_class):
    """Return the fields of a default config, with those that it derives, if one can be built."""
    try:
        config = config_class()
    except Exception:
        return {}
    return vars(config) | {"num_hidden_layers": getattr(config, "num_hidden_layers", None)}


def _shrink_per_layer(name, values):
    """Shorten a list that has a value for each layer, keeping each of its kinds in turn."""
    kinds = [_SIZES["num_attention_heads"]] if "heads" in name else list(dict.fromkeys(values))
    return (kinds * LAYERS)[:LAYERS]


def _special_token(name):
    """Return an id within the tiny vocabulary, which differs between most special tokens."""
    return 0 if name.startswith("pad") else VOCABULARY - 1 - len(name) % 7


def tiny_fields(config_class):
    """Return the arguments that make a tiny config of this class."""
    declared = _declared_defaults(config_class)
    built = _built_defaults(config_class)
    fields = {name: _SIZES[name] for name in declared if name in _SIZES}
    if "kv_lora_rank" in fields:  # Latent attention derives these.
        fields.pop("head_dim", None)
        fields["num_key_value_heads"] = fields["num_attention_heads"]

    num_layers = built.get("num_hidden_layers")
    for name, default in declared.items():
        value = built.get(name, default)
        is_per_layer = isinstance(value, list | tuple) and len(value) == num_layers
        is_rope = name == "rope_parameters" and isinstance(value, dict)
        if name.endswith(("_token_id", "_token_index")) and value is not None:
            fields[name] = _special_token(name)
        elif is_per_layer and name not in fields:
            fields[name] = _shrink_per_layer(name, value)
        elif name in config_class.sub_configs and dataclasses.is_dataclass(value):
            fields[name] = tiny_fields(type(value)) | {"model_type": value.model_type}
        elif is_rope and "original_max_position_embeddings" in value:
            fields[name] = value | {"original_max_position_embeddings": 16}

    fields |= {name: value for name, value in _DECODER_FLAGS.items() if name in declared}
    fields |= _OVERRIDES.get(config_class.model_type, {})
    return {name: value for name, value in fields.items() if value is not None}


def tiny_model(model_type, **changes):
    """Return a tiny float32 model with seeded random weights. `changes` are to its config."""
    config_class = CONFIG_MAPPING[model_type]
    # A config writes into the dictionaries that it is given.
    config = config_class(**copy.deepcopy(tiny_fields(config_class) | changes))
    factory = auto_class(model_type)
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in factory.from_config(config).parameters())
    assert size < _MAX_PARAMETERS, f"shrinking left {size:,} parameters"

    torch.manual_seed(0)
    model = factory.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                # By default a recurrent state is gone within a token, and rounding runs wild.
                parameter.uniform_(-4, -2)
            elif parameter.ndim > 1:
                parameter.normal_(std=0.12)
            elif parameter.is_floating_point():
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def save_tiny(model_type, folder, **changes):
    """Save a tiny model in its type's published layout, and return what transformers loads."""
    model = tiny_model(model_type, **changes)
    model.save_pretrained(folder)
    return auto_class(model_type).from_pretrained(folder, dtype=torch.float32).eval()


def save_tokenizer(folder):
    """Save a tokenizer with a token for each byte, then <user> and <end>, and a chat template."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: token_id for token_id, letter in enumerate(alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<user>", "<end>"])
    template = (
        "{% for m in messages %}"
        "{% if m.role == 'user' %}<user>{% endif %}{{ m.content }}<end>"
        "{% endfor %}"
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=template
    )
    tokenizer.save_pretrained(folder)


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, **changes):
    """Set some top-level keys of a JSON file."""
    path.write_text(json.dumps(read_json(path) | changes))
