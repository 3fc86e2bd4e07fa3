"""Writes random bf16 checkpoints of Llama's layout or Qwen3 MoE's, of any size, in a few MiB of RAM."""

import json
import os
import random
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import BinaryIO

LLAMA_2_13B = {
    "hidden_size": 5120,
    "intermediate_size": 13824,
    "num_hidden_layers": 40,
    "num_attention_heads": 40,
    "num_key_value_heads": 40,
    "vocab_size": 32000,
}
LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
LLAMA_3_70B_TWO_LAYERS = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 2,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}
MIXTURE = {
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
OPT_6_7B = {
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


def _shapes(config: dict[str, int]) -> dict[str, list[int]]:
    hidden, wide, vocabulary = (
        config["hidden_size"],
        config["intermediate_size"],
        config["vocab_size"],
    )
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {
        "input_layernorm": [hidden],
        "self_attn.q_proj": [hidden, hidden],
        "self_attn.k_proj": [keys, hidden],
        "self_attn.v_proj": [keys, hidden],
        "self_attn.o_proj": [hidden, hidden],
        "post_attention_layernorm": [hidden],
        "mlp.gate_proj": [wide, hidden],
        "mlp.up_proj": [wide, hidden],
        "mlp.down_proj": [hidden, wide],
    }
    if experts := config.get("num_experts"):
        mlp = {
            name.removeprefix("mlp."): block.pop(name)
            for name in list(block)
            if name.startswith("mlp.")
        }
        block |= {
            f"self_attn.{name}_norm": [hidden // config["num_attention_heads"]] for name in "qk"
        }
        block |= {"mlp.gate": [experts, hidden]}
        block |= {
            f"mlp.experts.{n}.{name}": shape for n in range(experts) for name, shape in mlp.items()
        }
    layers = {
        f"model.layers.{n}.{name}": shape
        for n in range(config["num_hidden_layers"])
        for name, shape in block.items()
    }
    return {
        "model.embed_tokens": [vocabulary, hidden],
        **layers,
        "model.norm": [hidden],
        "lm_head": [vocabulary, hidden],
    }


def write_random_llama(folder: Path, config: dict[str, int]) -> None:
    fields = {
        "model_type": "llama",
        "dtype": "bfloat16",
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(fields | config))
    header, num_bytes = {}, 0
    for name, shape in _shapes(config).items():
        stop = num_bytes + 2 * prod(shape)
        header[f"{name}.weight"], num_bytes = (
            {"dtype": "BF16", "shape": shape, "data_offsets": [num_bytes, stop]},
            stop,
        )
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        _fill(file, num_bytes)


def write_random_gguf(path: Path, config: dict[str, int]) -> None:
    """Of a Llama, with no vocabulary."""
    import gguf  # only here, since this process's size is the least peak that it can measure
    import numpy as np

    writer, shapes = gguf.GGUFWriter(path, "llama"), _shapes(config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(4096)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    sizes = {name: (4 if len(shape) == 1 else 2) * prod(shape) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType["F32" if len(shape) == 1 else "BF16"]
        writer.add_tensor_info(
            f"{names.get_name(name)}.weight", shape, np.dtype(np.float16), sizes[name], kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
        _fill(file, sum(sizes.values()))


def _fill(file: BinaryIO, num_bytes: int) -> None:
    values = bytearray(random.Random(0).randbytes(2 * 4_194_301))
    values[1::2] = bytes(
        0x3C | high & 0x80 for high in values[1::2]
    )  # either sign, from 1/128 to 1/32
    for index, start in enumerate(range(0, num_bytes, len(values))):
        file.write(values[: num_bytes - start])
        if index % 32 == 31:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_word_tokenizer(folder: Path, words: Sequence[str]) -> None:
    vocabulary = {word: number for number, word in enumerate(dict.fromkeys(["?", *words]))}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": model,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "TokenizersBackend"})
    )
