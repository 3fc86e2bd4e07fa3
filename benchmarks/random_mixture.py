"""Writes a GGUF file with the whole shape of Qwen3-30B-A3B, typed as Q4_K_M, and random weights.

python -m benchmarks.random_mixture FILE

It is a process of its own, since it imports torch.
"""

import sys
from collections.abc import Iterator
from math import prod
from pathlib import Path

import gguf
import numpy as np
import torch

from outsize.checkpoint.random_weights import RandomFiles, random_file
from outsize.checkpoint.stored_tensor import Extent

_LAYERS = 48
_HIDDEN = 2048
_HEADS = 32
_KV_HEADS = 4
_HEAD_DIM = 128
_EXPERTS = 128
_TOP_K = 8
_EXPERT_WIDTH = 768
_VOCABULARY = 151_936
# A token's own embedding has to outweigh what the blocks add, or all tokens would route alike.
_EMBEDDING_GAIN = 200
_ROUTER_STD = 0.02


def _tensors() -> Iterator[tuple[str, tuple[int, ...], str]]:
    """Yield each tensor's name, shape and type."""
    yield "token_embd", (_VOCABULARY, _HIDDEN), "Q4_K"
    for layer in range(_LAYERS):
        block = f"blk.{layer}"
        finer_type = "Q6_K" if layer % 2 else "Q4_K"  # Q4_K_M favours half of the layers.
        for norm, width in (("attn", _HIDDEN), ("attn_q", _HEAD_DIM), ("attn_k", _HEAD_DIM)):
            yield f"{block}.{norm}_norm", (width,), "F32"
        yield f"{block}.attn_q", (_HEADS * _HEAD_DIM, _HIDDEN), "Q4_K"
        yield f"{block}.attn_k", (_KV_HEADS * _HEAD_DIM, _HIDDEN), "Q4_K"
        yield f"{block}.attn_v", (_KV_HEADS * _HEAD_DIM, _HIDDEN), finer_type
        yield f"{block}.attn_output", (_HIDDEN, _HEADS * _HEAD_DIM), "Q4_K"
        yield f"{block}.ffn_norm", (_HIDDEN,), "F32"
        yield f"{block}.ffn_gate_inp", (_EXPERTS, _HIDDEN), "F32"
        yield f"{block}.ffn_gate_exps", (_EXPERTS, _EXPERT_WIDTH, _HIDDEN), "Q4_K"
        yield f"{block}.ffn_up_exps", (_EXPERTS, _EXPERT_WIDTH, _HIDDEN), "Q4_K"
        yield f"{block}.ffn_down_exps", (_EXPERTS, _HIDDEN, _EXPERT_WIDTH), finer_type
    yield "output_norm", (_HIDDEN,), "F32"
    yield "output", (_VOCABULARY, _HIDDEN), "Q6_K"


def _num_bytes(shape: tuple[int, ...], type_name: str) -> int:
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    return prod(shape) // block_values * block_bytes


def _write_header(path: Path) -> None:
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_block_count(_LAYERS)
    writer.add_context_length(40960)
    writer.add_vocab_size(_VOCABULARY)
    writer.add_embedding_length(_HIDDEN)
    writer.add_feed_forward_length(_TOP_K * _EXPERT_WIDTH)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(_KV_HEADS)
    writer.add_key_length(_HEAD_DIM)
    writer.add_value_length(_HEAD_DIM)
    writer.add_expert_count(_EXPERTS)
    writer.add_expert_used_count(_TOP_K)
    writer.add_expert_feed_forward_length(_EXPERT_WIDTH)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    writer.add_tokenizer_model("none")
    for name, shape, type_name in _tensors():
        stored_type = gguf.GGMLQuantizationType[type_name]
        num_bytes = _num_bytes(shape, type_name)
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype("f4"), num_bytes, stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()


def _tensor_data() -> Iterator[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    files = RandomFiles(torch.float32)
    offsets = {"Q4_K": 0, "Q6_K": 0}
    for name, shape, type_name in _tensors():
        if len(shape) == 1:
            yield torch.ones(shape)
        elif type_name == "F32":
            yield _ROUTER_STD * torch.randn(shape, generator=generator)
        else:
            data = torch.empty(_num_bytes(shape, type_name), dtype=torch.uint8)
            source = random_file(type_name)
            files.read(Extent.dense(source, offsets[type_name], data.dtype, data.shape), data)
            offsets[type_name] += len(data)
            if name == "token_embd":  # Each block of Q4_K starts with its two scales.
                blocks = data.view(-1, _num_bytes((256,), type_name))
                blocks.view(torch.float16)[:, :2] *= _EMBEDDING_GAIN
            yield data


def write(path: Path) -> None:
    """Write the file, which takes 18.6 GB and has no vocabulary."""
    _write_header(path)
    with path.open("ab") as file:
        for data in _tensor_data():
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            file.write(data.numpy().data)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
