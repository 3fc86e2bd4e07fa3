"""Tiny models that a GGUF can describe, and their GGUFs as the gguf library writes them."""

import gguf
import torch
from tokenizers.pre_tokenizers import ByteLevel

from tests.support import tiny

_NO_WINDOWS = {"use_sliding_window": False, "layer_types": ["full_attention"] * tiny.LAYERS}
_LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
_GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}


def _llama_3(trained):
    rope = _LLAMA_3 | {"original_max_position_embeddings": trained}
    return {
        "rope_parameters": rope,
        "max_position_embeddings": 16 * trained,
        "tie_word_embeddings": True,
    }


MODELS = {
    "llama": ("llama", {"attention_bias": True}),
    "llama 3": ("llama", _llama_3(8192)),
    "llama 3 with other thresholds": ("llama", _llama_3(32)),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "mixtral": ("mixtral", {"sliding_window": None}),
    "qwen2": ("qwen2", _NO_WINDOWS),
    "qwen3": ("qwen3", _NO_WINDOWS),
    "qwen3 moe": ("qwen3_moe", {"use_sliding_window": False, "norm_topk_prob": True}),
    "gemma 2": ("gemma2", {"query_pre_attn_scalar": 16}),
    "gemma 3": (
        "gemma3_text",
        {
            "query_pre_attn_scalar": 16,
            "num_hidden_layers": 6,
            "layer_types": None,
            "rope_parameters": _GEMMA_ROPE,
        },
    ),
    "gpt-oss": ("gpt_oss", {}),
    "phi3": ("phi3", {}),
}
_ARCHITECTURES = {
    "mistral": "LLAMA",
    "mixtral": "LLAMA",
    "qwen3_moe": "QWEN3MOE",
    "gemma3_text": "GEMMA3",
}
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}<user>{% endif %}"
    "{{ m.content }}<end>{% endfor %}"
)
BYTE_TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [*sorted(ByteLevel.alphabet()), "<user>", "<end>"],
    "tokenizer.ggml.token_type": [1] * 256 + [3, 3],
    "tokenizer.ggml.merges": ["n o"],
    "tokenizer.ggml.eos_token_id": 257,
    "tokenizer.chat_template": TEMPLATE,
}


def model_of(name, **changes):
    """Return one of `MODELS`, with any changes to its config."""
    model_type, fields = MODELS[name]
    return tiny.tiny_model(model_type, **fields | changes)


def write(path, architecture, metadata, tensors=(), **options):
    """Write a GGUF. Each tensor is a name, an array, and the type of its blocks if it has any."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(key, value, kind)
    for name, data, kind in tensors:
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save(model, path, kind="F32", metadata=None, **options):
    """Save a model with its matrices as `kind`, and leave it with their rounded values."""
    config = model.config
    architecture = gguf.MODEL_ARCH[_ARCHITECTURES.get(config.model_type, config.model_type.upper())]
    family = gguf.MODEL_ARCH_NAMES[architecture]
    name_map = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    tensors = [(key, factors.numpy(), None) for key, factors in _rope_tensors(model)]
    for parameter_name, parameter in model.named_parameters():
        for key, values in _parts(family, parameter_name, parameter):
            data, ggml_type = _convert(family, key, values, kind, config)
            tensors.append((name_map.get_name(key, (".weight", ".bias")), data, ggml_type))
    stated = {f"{family}.{key}": value for key, value in _metadata(model).items()}
    stated |= metadata or {}
    stated = {key: value for key, value in stated.items() if value is not None}
    return write(path, family, stated, tensors, **options)


def _convert(family, key, values, kind, config):
    """Round `values` in place, and return them as llama.cpp's converter would, with their type."""
    is_matrix = values.ndim > 1 and not key.endswith(("bias", "gate.weight", "router.weight"))
    ggml_type = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
    data = gguf.quantize(values.contiguous().numpy().copy(), ggml_type)
    values.copy_(torch.from_numpy(gguf.dequantize(data, ggml_type)))
    if family == "llama" and ("q_proj" in key or "k_proj" in key):
        halves = data.reshape(-1, 2, config.head_dim // 2, *data.shape[1:])
        data = halves.swapaxes(1, 2).reshape(data.shape)
    if family.startswith("gemma") and "norm" in key:
        data = data + 1
    return data, ggml_type


def _parts(architecture, key, values):
    """Return views of a parameter, under the names that llama.cpp's converter looks up."""
    values = values.data
    if key.endswith("sinks"):
        return [(f"{key}.weight", values)]
    if ".experts." not in key:
        return [(key, values)]
    key = key.replace("_bias", ".bias") if key.endswith("bias") else f"{key}.weight"
    if architecture == "gpt-oss" and values.ndim == 3:
        values = values.mT
    if "gate_up" not in key:
        return [(key, values)]
    halves = (values[:, ::2], values[:, 1::2]) if architecture == "gpt-oss" else values.chunk(2, 1)
    return [
        (key.replace("gate_up", half), part)
        for half, part in zip(("gate", "up"), halves, strict=True)
    ]


def _rope_tensors(model):
    rope = model.config.rope_parameters
    if rope.get("rope_type") == "llama3":
        rotary = model.model.rotary_emb
        yield (
            "rope_freqs.weight",
            rotary.compute_default_rope_parameters(model.config)[0] / rotary.inv_freq,
        )
    if rope.get("rope_type") == "longrope":
        for reach in ("long", "short"):
            yield f"rope_factors_{reach}.weight", torch.tensor(rope[f"{reach}_factor"])


def _metadata(model):
    fields = model.config.to_dict()
    rope = fields["rope_parameters"].get("full_attention", fields["rope_parameters"])
    return {
        "block_count": fields["num_hidden_layers"],
        "context_length": fields["max_position_embeddings"],
        "embedding_length": fields["hidden_size"],
        "feed_forward_length": fields["intermediate_size"],
        "expert_feed_forward_length": fields.get(
            "moe_intermediate_size", fields["intermediate_size"]
        ),
        "expert_count": fields.get("num_local_experts", fields.get("num_experts")),
        "expert_used_count": fields.get("num_experts_per_tok"),
        "attention.head_count": fields["num_attention_heads"],
        "attention.head_count_kv": fields["num_key_value_heads"],
        "attention.key_length": fields.get("head_dim"),
        "attention.layer_norm_rms_epsilon": fields["rms_norm_eps"],
        "attention.sliding_window": fields.get("sliding_window"),
        "attn_logit_softcapping": fields.get("attn_logit_softcapping"),
        "final_logit_softcapping": fields.get("final_logit_softcapping"),
        "rope.freq_base": rope["rope_theta"],
        "rope.scaling.type": rope["rope_type"] if rope["rope_type"] in ("linear", "yarn") else None,
        "rope.scaling.factor": rope["factor"] if rope["rope_type"] in ("linear", "yarn") else None,
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
        "rope.scaling.attn_factor": model.model.rotary_emb.attention_scaling
        if "long_factor" in rope
        else None,
    }
