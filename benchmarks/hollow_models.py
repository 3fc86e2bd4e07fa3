"""Writes checkpoints of published shapes whose weights are holes in a sparse file.

They take no time and no disk, and serve wherever only the shapes and formats count.

    python -m benchmarks.hollow_models NAME FOLDER
"""

import json
import os
import sys
from collections.abc import Callable
from math import prod
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.checkpoints import (
    LLAMA_3_8B,
    QWEN3_5_35B_A3B,
    QWEN3_30B_A3B,
    Config,
    start_llama_gguf,
)

_Tensors = dict[str, tuple[str, list[int]]]
"""The dtype and the shape of each."""

_DTYPE_BYTES = {"BF16": 2, "F16": 2, "I32": 4}
_GPTQ_GROUP = 128
_LEVELS_PER_WORD = 8

_LLAMA = LLAMA_3_8B | {"model_type": "llama", "tie_word_embeddings": False}


def _shapes(config: Config) -> dict[str, list[int]]:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    return {name: list(tensor.shape) for name, tensor in model.state_dict().items()}


def _write_safetensors(folder: Path, config: Config, tensors: _Tensors) -> Path:
    (folder / "config.json").write_text(json.dumps(config))
    entries = {}
    stop = 0
    for name, (dtype, shape) in tensors.items():
        start, stop = stop, stop + _DTYPE_BYTES[dtype] * prod(shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + stop)
    return folder


def _write_bfloat16(folder: Path, config: Config) -> Path:
    tensors = {name: ("BF16", shape) for name, shape in _shapes(config).items()}
    return _write_safetensors(folder, config, tensors)


def _write_gptq(folder: Path) -> Path:
    """Write 4-bit GPTQ with act-order, as most published ones are."""
    tensors: _Tensors = {}
    for name, shape in _shapes(_LLAMA).items():
        if not name.endswith("_proj.weight"):
            tensors[name] = ("F16", shape)
            continue
        stem = name.removesuffix("weight")
        num_outputs, num_inputs = shape
        num_groups = num_inputs // _GPTQ_GROUP
        tensors[f"{stem}qweight"] = ("I32", [num_inputs // _LEVELS_PER_WORD, num_outputs])
        tensors[f"{stem}qzeros"] = ("I32", [num_groups, num_outputs // _LEVELS_PER_WORD])
        tensors[f"{stem}scales"] = ("F16", [num_groups, num_outputs])
        tensors[f"{stem}g_idx"] = ("I32", [num_inputs])
    settings = {"quant_method": "gptq", "bits": 4, "group_size": _GPTQ_GROUP, "desc_act": True}
    return _write_safetensors(folder, _LLAMA | {"quantization_config": settings}, tensors)


def _write_q4_k_m(folder: Path) -> Path:
    """Write a GGUF in Q4_K, but for the head and half the value and down matrices in Q6_K."""
    path = folder / "model.gguf"
    writer = start_llama_gguf(path, _LLAMA)
    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, _LLAMA["num_hidden_layers"])
    data_bytes = gguf.GGUF_DEFAULT_ALIGNMENT
    for name, shape in _shapes(_LLAMA).items():
        is_finer = name == "lm_head.weight" or (
            name.endswith(("v_proj.weight", "down_proj.weight")) and int(name.split(".")[2]) % 2
        )
        kind = gguf.GGMLQuantizationType[
            "F32" if len(shape) == 1 else "Q6_K" if is_finer else "Q4_K"
        ]
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        num_bytes = prod(shape) // block_values * block_bytes
        gguf_name = gguf_names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor_info(gguf_name, shape, np.dtype(np.float16), num_bytes, kind)
        data_bytes += num_bytes
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + data_bytes)
    return path


WRITERS: dict[str, Callable[[Path], Path]] = {
    "dense": lambda folder: _write_bfloat16(folder, _LLAMA),
    "q4_k_m": _write_q4_k_m,
    "gptq": _write_gptq,
    "experts": lambda folder: _write_bfloat16(folder, QWEN3_30B_A3B),
    "hybrid": lambda folder: _write_bfloat16(folder, QWEN3_5_35B_A3B),
}
"""Each writes a model into a folder, and returns the path to load."""


if __name__ == "__main__":
    WRITERS[sys.argv[1]](Path(sys.argv[2]))
