"""The models that the benchmarks use: published ones, and random ones of any size.

A random one is in bfloat16, has Llama's layout or Qwen3 MoE's, and is written in a few MiB of RAM.
"""

import json
import os
import random
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

from huggingface_hub import snapshot_download

Config = dict[str, Any]
_Shapes = dict[str, list[int]]

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALLEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

BF16_BYTES = 2
_F32_BYTES = 4
_SAFETENSORS_ALIGNMENT_BYTES = 8
_NUM_RANDOM_VALUES = 4_194_301  # It is prime, so that no two rows of a matrix are alike.
_WRITES_PER_FLUSH = 32

LLAMA_2_13B: Config = {
    "hidden_size": 5120,
    "intermediate_size": 13824,
    "num_hidden_layers": 40,
    "num_attention_heads": 40,
    "num_key_value_heads": 40,
    "vocab_size": 32000,
}
LLAMA_3_8B: Config = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
LLAMA_3_70B_TWO_LAYERS: Config = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 2,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
LLAMA_1B: Config = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}
MIXTURE: Config = {
    "model_type": "qwen3_moe",
    "hidden_size": 1024,
    "moe_intermediate_size": 512,
    "num_experts": 64,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "intermediate_size": 512,
    "vocab_size": 32000,
}
QWEN3_30B_A3B: Config = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "vocab_size": 151936,
}
QWEN3_5_35B_A3B: Config = {
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "vocab_size": 248320,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
OPT_6_7B: Config = {
    "model_type": "opt",
    "dtype": "float16",
    "hidden_size": 4096,
    "word_embed_proj_dim": 4096,
    "ffn_dim": 16384,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 50272,
    "max_position_embeddings": 2048,
}


def download(model: str = MODEL) -> Path:
    """Download a published model if need be, and return its folder."""
    patterns = ["*.json", "*.txt", "*.safetensors"]
    return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*"))


def write_random_llama(folder: Path, config: Config) -> None:
    """Write config.json and model.safetensors."""
    defaults = {
        "model_type": "llama",
        "dtype": "bfloat16",
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(defaults | config))

    entries = {}
    data_bytes = 0
    for name, shape in _model_shapes(config).items():
        start = data_bytes
        data_bytes += BF16_BYTES * prod(shape)
        offsets = [start, data_bytes]
        entries[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % _SAFETENSORS_ALIGNMENT_BYTES)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        _write_random_values(file, data_bytes)


def start_llama_gguf(path: Path, config: Config) -> Any:
    """Return a `GGUFWriter` that has a Llama's settings, and no vocabulary."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(4096)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    return writer


def write_random_gguf(path: Path, config: Config) -> None:
    """Write a Llama as one GGUF file, with no vocabulary."""
    # These are imported only here, since this process's size is the least peak that it can measure.
    import gguf
    import numpy as np

    writer = start_llama_gguf(path, config)
    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    data_bytes = 0
    for name, shape in _model_shapes(config).items():
        is_norm = len(shape) == 1
        num_bytes = prod(shape) * (_F32_BYTES if is_norm else BF16_BYTES)
        writer.add_tensor_info(
            name=f"{gguf_names.get_name(name)}.weight",
            tensor_shape=shape,
            tensor_dtype=np.dtype(np.float16),
            tensor_nbytes=num_bytes,
            raw_dtype=gguf.GGMLQuantizationType["F32" if is_norm else "BF16"],
        )
        data_bytes += num_bytes
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    with path.open("ab") as file:
        padding_bytes = -file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT
        file.write(bytes(padding_bytes))
        _write_random_values(file, data_bytes)


def write_word_tokenizer(folder: Path, words: Sequence[str]) -> None:
    """Write a tokenizer that knows only `words`."""
    unique_words = dict.fromkeys(["?", *words])
    vocabulary = {word: token for token, word in enumerate(unique_words)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    tokenizer_config = {"tokenizer_class": "TokenizersBackend"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))


def _model_shapes(config: Config) -> _Shapes:
    """Return the shape of each module's weight, in the order in which they are stored."""
    hidden_size = config["hidden_size"]
    shapes = {"model.embed_tokens": [config["vocab_size"], hidden_size]}
    for layer in range(config["num_hidden_layers"]):
        shapes |= _prefixed(f"model.layers.{layer}", _block_shapes(config))
    shapes["model.norm"] = [hidden_size]
    shapes["lm_head"] = [config["vocab_size"], hidden_size]
    return shapes


def _block_shapes(config: Config) -> _Shapes:
    hidden_size = config["hidden_size"]
    intermediate_size = config["intermediate_size"]
    head_size = hidden_size // config["num_attention_heads"]
    kv_size = head_size * config["num_key_value_heads"]
    shapes = {
        "input_layernorm": [hidden_size],
        "self_attn.q_proj": [hidden_size, hidden_size],
        "self_attn.k_proj": [kv_size, hidden_size],
        "self_attn.v_proj": [kv_size, hidden_size],
        "self_attn.o_proj": [hidden_size, hidden_size],
        "post_attention_layernorm": [hidden_size],
    }
    mlp = {
        "gate_proj": [intermediate_size, hidden_size],
        "up_proj": [intermediate_size, hidden_size],
        "down_proj": [hidden_size, intermediate_size],
    }
    num_experts = config.get("num_experts")
    if not num_experts:
        return shapes | _prefixed("mlp", mlp)
    shapes["self_attn.q_norm"] = [head_size]
    shapes["self_attn.k_norm"] = [head_size]
    shapes["mlp.gate"] = [num_experts, hidden_size]
    for expert in range(num_experts):
        shapes |= _prefixed(f"mlp.experts.{expert}", mlp)
    return shapes


def _prefixed(prefix: str, shapes: _Shapes) -> _Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _write_random_values(file: BinaryIO, num_bytes: int) -> None:
    """Write bfloat16 values of either sign from 1/128 to 1/32, and leave few in the page cache."""
    values = bytearray(random.Random(0).randbytes(BF16_BYTES * _NUM_RANDOM_VALUES))
    # A value's second byte has its sign, which stays random, and the top of its exponent.
    values[1::2] = bytes(0x3C | (high_byte & 0x80) for high_byte in values[1::2])
    for num_writes, start in enumerate(range(0, num_bytes, len(values)), start=1):
        file.write(values[: num_bytes - start])
        if num_writes % _WRITES_PER_FLUSH == 0:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
