"""A tiny model of each family that outsize reads from GGUF.

Each entry of `MODELS` is a model type, and the changes to `tiny.tiny_model`'s config that a GGUF
needs, since llama.cpp assumes some values and has no key for them.
"""

import json
import re
import zlib
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import CONFIG_MAPPING

from tests.support import tiny

_RECORDINGS = Path(__file__).with_name("gguf_recordings.json")

_NO_WINDOWS = {"use_sliding_window": False, "layer_types": ["full_attention"] * tiny.LAYERS}
_GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 8.0,
    "original_max_position_embeddings": 16,
}
# Three value heads for each of two key heads, so that their order shows.
_DELTA = {"linear_num_value_heads": 6}
_LATENT = {"v_head_dim": 32, "qk_nope_head_dim": 64}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "logits_scaling": 2.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.125,
}
_GRANITE_HYBRID = _GRANITE | {"mamba_n_heads": 2, "mamba_d_head": 64}
_NEMOTRON = {"mamba_head_dim": 8, "mamba_num_heads": 16}


def _llama_3(trained):
    rope = {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": trained,
    }
    return {
        "rope_parameters": rope,
        "max_position_embeddings": 16 * trained,
        "tie_word_embeddings": True,
    }


def _deepseek_yarn(mscale):
    return {"rope_parameters": _YARN | {"mscale": mscale, "mscale_all_dim": mscale}}


MODELS = {
    "llama": ("llama", {"attention_bias": True}),
    "llama 3": ("llama", _llama_3(8192)),
    "llama 3 with other thresholds": ("llama", _llama_3(32)),
    "llama 4": (
        "llama4_text",
        {
            "attention_chunk_size": 8192,
            "floor_scale": 8192,
            "interleave_moe_layer_step": 2,
            "moe_layers": None,
            "no_rope_layers": None,
            "layer_types": None,
        },
    ),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "mixtral": ("mixtral", {"sliding_window": None}),
    "ministral 3": (
        "ministral3",
        {
            "sliding_window": None,
            "rope_parameters": _YARN
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
        },
    ),
    "smollm3": ("smollm3", _NO_WINDOWS | {"no_rope_layers": [1, 1, 1, 0]}),
    "qwen2": ("qwen2", _NO_WINDOWS),
    "qwen2 moe": ("qwen2_moe", _NO_WINDOWS),
    "qwen3": ("qwen3", _NO_WINDOWS),
    "qwen3 with yarn": ("qwen3", _NO_WINDOWS | {"rope_parameters": _YARN}),
    "qwen3 moe": ("qwen3_moe", {"use_sliding_window": False, "norm_topk_prob": True}),
    "qwen3 next": ("qwen3_next", _DELTA),
    "qwen3.5": ("qwen3_5_text", _DELTA),
    "qwen3.5 moe": ("qwen3_5_moe_text", _DELTA),
    "deepseek v2": (
        "deepseek_v2",
        _LATENT | _deepseek_yarn(0.707) | {"q_lora_rank": None, "n_group": 1},
    ),
    "deepseek v3": ("deepseek_v3", _LATENT | _deepseek_yarn(1.0) | {"scoring_func": "sigmoid"}),
    "deepseek v3.2": (
        "deepseek_v32",
        _LATENT | {"scoring_func": "sigmoid", "mlp_layer_types": None},
    ),
    "glm 4.5": ("glm4_moe", {"use_qk_norm": True, "attention_bias": True, "head_dim": 32}),
    "glm 4.7 flash": (
        "glm4_moe_lite",
        _LATENT | {"scoring_func": "sigmoid", "first_k_dense_replace": 1, "mlp_layer_types": None},
    ),
    "glm 5": (
        "glm_moe_dsa",
        _LATENT | {"indexer_types": ["full", "shared"] * 2, "mlp_layer_types": None},
    ),
    "qwen3.8 flash next": (
        "qwen4_exp_text",
        _DELTA
        | {"ple_layer_ids": [3], "output_gate_type": "sigmoid", "partial_rotary_factor": 0.25},
    ),
    "deepseek v4": (
        "deepseek_v4",
        {
            "num_key_value_heads": 1,
            "mlp_layer_types": ["hash_moe"] + ["moe"] * 3,
            "partial_rotary_factor": 0.5,
            "rope_parameters": _YARN,
        },
    ),
    "glm 5.3 flash": ("glm5_next", _LATENT | {"mlp_layer_types": ["dense"] + ["sparse"] * 3}),
    "mistral large 4": ("mistral_large4", _LATENT | {"mlp_layer_types": None, "n_group": 1}),
    "muse glimmer": ("muse_glimmer", {}),
    "muse spark": ("muse_spark", {}),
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
    "gemma 4": (
        "gemma4_text",
        {
            "enable_moe_block": False,
            "use_double_wide_mlp": True,
            "global_head_dim": 32,
            "final_logit_softcapping": 3.0,
        },
    ),
    "gemma 4 moe": (
        "gemma4_text",
        {
            "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "global_head_dim": 32,
            "num_global_key_value_heads": 1,
        },
    ),
    "gpt-oss": ("gpt_oss", {}),
    "minimax m2": ("minimax_m2", {"rotary_dim": 8, "partial_rotary_factor": 0.5}),
    "minimax m3": (
        "minimax_m3_vl",
        {
            "layer_types": ["full_attention"] + ["indexed_attention"] * 3,
            "mlp_layer_types": ["dense"] + ["sparse"] * 3,
            "shared_intermediate_size": 96,
            "partial_rotary_factor": 0.5,
            "rotary_dim": 8,
            "index_n_heads": 2,
            "index_block_size": 4,
            "index_topk_blocks": 3,
        },
    ),
    "nemotron h": (
        "nemotron_h",
        _NEMOTRON | {"layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"]},
    ),
    "nemotron 3": (
        "nemotron_h",
        _NEMOTRON
        | {
            "layers_block_type": ["linear_attention", "moe", "full_attention", "moe"],
            "moe_latent_size": 32,
        },
    ),
    "phi2": ("phi", {"intermediate_size": 256, "num_key_value_heads": 4}),
    "phi3": ("phi3", {}),
    "phi moe": ("phimoe", {"attention_bias": True, "lm_head_bias": True}),
    "granite": ("granite", _GRANITE),
    "granite moe": ("granitemoe", _GRANITE),
    "granite moe shared": ("granitemoeshared", _GRANITE),
    "granite hybrid": ("granitemoehybrid", _GRANITE_HYBRID),
    "granite hybrid dense": (
        "granitemoehybrid",
        _GRANITE_HYBRID
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96},
    ),
    "olmo": ("olmo", {"clip_qkv": 1.0}),
    "olmo 2": ("olmo2", {}),
    "olmo 3": ("olmo3", {}),
    "olmoe": ("olmoe", {}),
    "lfm2": ("lfm2", {"block_auto_adjust_ff_dim": False}),
    "lfm2 moe": ("lfm2_moe", {}),
    "command r": ("cohere", {"use_qk_norm": True}),
    "command a": ("cohere2", {"layer_types": None}),
}


def model_of(name, **changes):
    """Return one of `MODELS`, with any changes to its text config."""
    model_type, fields = MODELS[name]
    fields = fields | changes
    if "text_config" in CONFIG_MAPPING[model_type].sub_configs:
        fields = {
            "text_config": tiny.tiny_fields(CONFIG_MAPPING[model_type])["text_config"] | fields
        }
    model = tiny.tiny_model(model_type, **fields)
    for name, tensor in model.state_dict().items():
        if name.endswith(("correction_bias", "expert_bias", "layer_scalar")):  # These are buffers.
            tensor.add_(0.1 * torch.randn_like(tensor))
        elif name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 8).argsort()[:, :2])
        elif model_type == "deepseek_v4" and ".experts." in name:  # Its converter takes only FP4.
            mxfp4 = gguf.GGMLQuantizationType.MXFP4
            tensor.copy_(torch.tensor(gguf.dequantize(gguf.quantize(tensor.numpy(), mxfp4), mxfp4)))
    return model


def recordings():
    """Return `summarize` of the file that llama.cpp's converter made of each model."""
    return json.loads(_RECORDINGS.read_text()) if _RECORDINGS.exists() else {}


def save_recordings(by_name):
    lines = [
        f"{json.dumps(name)}: {json.dumps(by_name[name])}" for name in MODELS if name in by_name
    ]
    _RECORDINGS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def summarize(path):
    """Return a GGUF's architecture and keys, and a checksum for each kind of tensor."""
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    keys = {
        key.removeprefix(f"{architecture}."): field.contents()
        for key, field in reader.fields.items()
        if key.startswith(f"{architecture}.")
    }
    tensors = {}
    for tensor in sorted(reader.tensors, key=lambda tensor: tensor.name):
        # The weights depend on the position and the shape, so a value out of place changes the sum.
        seed = zlib.crc32(f"{tensor.name} {np.trim_zeros(tensor.shape - 1, 'b')}".encode())
        is_quantized = tensor.data.dtype == np.uint8
        values = gguf.dequantize(tensor.data, tensor.tensor_type) if is_quantized else tensor.data
        values = values.flatten().clip(-1e3, 1e3)
        checksum = np.random.RandomState(seed).standard_normal(len(values)) @ values
        kind = re.sub(r"^blk\.\d+\.", "", tensor.name)
        tensors[kind] = tensors.get(kind, 0) + checksum
    checksums = {kind: round(float(checksum), 3) for kind, checksum in tensors.items()}
    return {"architecture": architecture, "keys": keys, "checksums": checksums}
