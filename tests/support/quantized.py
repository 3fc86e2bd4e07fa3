"""Random matrices in each quantized safetensors format, packed bit by bit from known values."""

import json
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from outsize.checkpoint.source import CheckpointSource
from outsize.checkpoint.stored_tensor import files_of
from outsize.checkpoint.weight_files import WeightFiles
from outsize.utils.integers import ceil_div
from tests.support import tiny

FP8 = torch.float8_e4m3fn
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class QuantizedMatrix(NamedTuple):
    """A matrix's values, and the tensors that a checkpoint would store for it."""

    values: torch.Tensor  # [outputs, inputs]
    tensors: dict[str, torch.Tensor]


class Format(NamedTuple):
    """A `quantization_config`, and how to make a matrix of (outputs, inputs) that follows it."""

    settings: dict
    make: Callable[[int, int], QuantizedMatrix]


def pack(fields, bits, dtype=np.int32):
    """Pack each row into one little-endian run of bits."""
    field_bits = (fields.numpy()[..., None] >> np.arange(bits)) & 1
    stream = field_bits.reshape(len(fields), -1).astype(np.uint8)
    padding_bits = -stream.shape[1] % (8 * np.dtype(dtype).itemsize)
    stream = np.pad(stream, [(0, 0), (0, padding_bits)])
    packed = np.packbits(stream, axis=1, bitorder="little")
    return torch.from_numpy(np.ascontiguousarray(packed).view(dtype))


def _integers(outputs, inputs, bits, group, is_scattered=False):
    """Return random levels, zeros and scales, and the group of each input."""
    groups = torch.arange(inputs) // (group if group > 0 else inputs)
    if is_scattered:
        groups = groups[torch.randperm(inputs)]
    shape = (outputs, int(groups.max()) + 1)
    levels = torch.randint(2**bits, (outputs, inputs))
    zeros = torch.randint(1, 2**bits, shape)
    scales = ((1 + torch.rand(shape)) * 0.2 / 2**bits).half()
    return levels, zeros, scales, groups


def gptq(outputs, inputs, bits=4, group=32, act_order=False, less=1):
    levels, zeros, scales, groups = _integers(outputs, inputs, bits, group, act_order)
    tensors = {
        "qweight": pack(levels, bits).T,
        "qzeros": pack(zeros.T - less, bits),
        "scales": scales.T,
    }
    return QuantizedMatrix(
        (levels - zeros[:, groups]) * scales.float()[:, groups], tensors | {"g_idx": groups.int()}
    )


def awq(outputs, inputs):
    levels, zeros, scales, groups = _integers(outputs, inputs, 4, 32)
    order = torch.arange(outputs).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    tensors = {
        "qweight": pack(levels[order].T, 4),
        "qzeros": pack(zeros[order].T, 4),
        "scales": scales.T,
    }
    return QuantizedMatrix((levels - zeros[:, groups]) * scales.float()[:, groups], tensors)


def packed_integers(outputs, inputs, bits=4, group=32, symmetric=True, act_order=False):
    levels, zeros, scales, groups = _integers(outputs, inputs, bits, group, act_order)
    tensors = {
        "weight_packed": pack(levels, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(levels.shape),
    }
    if not symmetric:
        tensors["weight_zero_point"] = pack(zeros.T, bits).T
    if act_order:
        tensors["weight_g_idx"] = groups.int()
    zero_points = 2 ** (bits - 1) if symmetric else zeros[:, groups]
    return QuantizedMatrix((levels - zero_points) * scales.float()[:, groups], tensors)


def bytewise(outputs, inputs, dtype=FP8, span=(1, 999), name="weight_scale", shape=None):
    levels = (30 * torch.randn(outputs, inputs)).clamp(-127, 127).to(dtype)
    scales = (1 + torch.rand(ceil_div(outputs, span[0]), ceil_div(inputs, span[1]))) / 400
    values = (
        levels.float()
        * scales[torch.arange(outputs) // span[0]][:, torch.arange(inputs) // span[1]]
    )
    stored = scales if shape is None else scales.reshape(shape)
    return QuantizedMatrix(
        values, {"weight": levels, name: stored, "input_scale": torch.tensor(0.5)}
    )


def fp4(outputs, inputs, is_nvidias=False):
    codes = torch.randint(16, (outputs, inputs))
    group = 16 if is_nvidias else 32
    signs = 1 - codes // 8 * 2
    levels = _FP4[codes % 8] * signs
    tensors = {"weight_packed": pack(codes, 4, np.uint8)}
    if is_nvidias:
        stored = (1 + 3 * torch.rand(outputs, inputs // group)).to(FP8)
        scales = stored.float() / 64
        tensors["weight_global_scale"] = torch.tensor([64.0])
    else:
        stored = torch.randint(121, 124, (outputs, inputs // group), dtype=torch.uint8)
        scales = 2.0 ** (stored.int() - 127)
    return QuantizedMatrix(
        levels * scales.repeat_interleave(group, 1), tensors | {"weight_scale": stored}
    )


def modelopt_nvfp4(outputs, inputs):
    values, tensors = fp4(outputs, inputs, is_nvidias=True)
    stored = {
        "weight": tensors["weight_packed"],
        "weight_scale": tensors["weight_scale"],
        "weight_scale_2": 1 / tensors["weight_global_scale"][0],
        "input_scale": torch.tensor(0.5),
    }
    return QuantizedMatrix(values, stored)


def deepseek_fp4(outputs, inputs):
    values, tensors = fp4(outputs, inputs)
    stored = {
        "weight": tensors["weight_packed"].view(torch.int8),
        "scale": tensors["weight_scale"].view(torch.float8_e8m0fnu),
    }
    return QuantizedMatrix(values, stored)


def nf4(outputs, inputs, is_nested=False):
    indices = torch.randint(16, (outputs * inputs,))
    codebook = torch.randn(16).sort().values
    num_blocks = ceil_div(len(indices), 64)
    state = {"shape": [outputs, inputs], "blocksize": 64}
    scales = (1 + torch.rand(num_blocks)) / 20
    tensors = {"absmax": scales, "quant_map": codebook}
    if is_nested:
        state |= {"nested_blocksize": 32, "nested_offset": 0.01 + float(torch.rand(())) / 20}
        tensors["absmax"] = torch.randint(256, (num_blocks,), dtype=torch.uint8)
        tensors["nested_quant_map"] = torch.rand(256)
        tensors["nested_absmax"] = torch.rand(ceil_div(num_blocks, 32)) / 20
        scales = tensors["nested_quant_map"][tensors["absmax"].long()]
        scales = scales * tensors["nested_absmax"][torch.arange(num_blocks) // 32]
        scales += state["nested_offset"]
    text = bytearray(json.dumps(state).encode())
    tensors["quant_state.bitsandbytes__nf4"] = torch.frombuffer(text, dtype=torch.uint8)
    pairs = (16 * indices[0::2] + indices[1::2]).to(torch.uint8)[:, None]
    values = codebook[indices] * scales[torch.arange(len(indices)) // 64]
    return QuantizedMatrix(
        values.view(outputs, inputs), {"weight": pairs} | named("weight", tensors)
    )


def rowwise_int8(outputs, inputs):
    levels = torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8)
    magnitudes = (1 + torch.rand(outputs)) / 10
    tensors = {"weight": levels, "SCB": magnitudes}
    return QuantizedMatrix(levels * magnitudes[:, None] / 127, tensors)


def gptq_settings(bits=4, group_size=32, desc_act=False, **more):
    return {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group_size,
        "desc_act": desc_act,
    } | more


def compressed_settings(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": groups,
        "ignore": ["lm_head"],
    }


_GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 32}
_FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [32, 32]}
FORMATS = {
    "gptq": Format(gptq_settings(), gptq),
    "gptq-act-order": Format(gptq_settings(desc_act=True), partial(gptq, act_order=True)),
    "gptq-2-v2": Format(
        gptq_settings(2, checkpoint_format="gptq_v2"), partial(gptq, bits=2, less=0)
    ),
    "gptq-3": Format(gptq_settings(3, 64), partial(gptq, bits=3, group=64)),
    "gptq-8-one-group": Format(gptq_settings(8, -1, True), partial(gptq, bits=8, group=-1)),
    "awq": Format({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, awq),
    "fp8-blocks": Format(
        {"quant_method": "fp8", "weight_block_size": [24, 40]},
        partial(bytewise, span=(24, 40), name="weight_scale_inv"),
    ),
    "fp8-tensor": Format({"quant_method": "fp8"}, partial(bytewise, span=(999, 999), shape=())),
    "fp8-channels": Format(
        {"quant_method": "fp8"},
        partial(bytewise, dtype=torch.float8_e5m2, shape=(-1,)),
    ),
    "fbgemm": Format({"quant_method": "fbgemm_fp8"}, bytewise),
    "pack": Format(compressed_settings("pack-quantized", **_GROUPS), packed_integers),
    "pack-zeros-act-order": Format(
        compressed_settings("pack-quantized", **_GROUPS, symmetric=False, actorder="group"),
        partial(packed_integers, symmetric=False, act_order=True),
    ),
    "pack-6-channels": Format(
        compressed_settings("pack-quantized", num_bits=6, strategy="channel", symmetric=False),
        partial(packed_integers, bits=6, group=-1, symmetric=False),
    ),
    "int": Format(
        compressed_settings("int-quantized", num_bits=8, strategy="channel"),
        partial(bytewise, dtype=torch.int8),
    ),
    "float": Format(
        compressed_settings("float-quantized", type="float", num_bits=8, strategy="channel"),
        bytewise,
    ),
    "nvfp4": Format(
        compressed_settings(
            "nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group", group_size=16
        ),
        partial(fp4, is_nvidias=True),
    ),
    "mxfp4": Format(compressed_settings("mxfp4-pack-quantized", type="float", **_GROUPS), fp4),
    "modelopt-nvfp4": Format({"quant_method": "modelopt", "quant_algo": "NVFP4"}, modelopt_nvfp4),
    "modelopt-fp8-blocks": Format(
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
        lambda outputs, inputs: bytewise(
            outputs, inputs, span=(128, 128), shape=(ceil_div(outputs, 128), 1, -1, 1)
        ),
    ),
    "deepseek-fp8": Format(_FP8_BLOCKS, partial(bytewise, span=(32, 32), name="scale")),
    "deepseek-fp4": Format(_FP8_BLOCKS, deepseek_fp4),
    "mistral-fp8": Format(_FP8_BLOCKS, partial(bytewise, span=(32, 32), name="qscale_weight")),
    "auto-round": Format(gptq_settings(quant_method="auto-round"), gptq),
    "nf4": Format({"quant_method": "bitsandbytes"}, nf4),
    "nf4-nested": Format({"load_in_4bit": True}, partial(nf4, is_nested=True)),
    "llm-int8": Format({"load_in_8bit": True}, rowwise_int8),
}


SCALED_FORMATS = [name for name in FORMATS if name not in ("nf4", "nf4-nested", "llm-int8")]
"""Those that are read as a `ScaledLayout`."""


def write(folder, settings, tensors, config=None):
    """Write a checkpoint in two shards, with each module's tensors dealt out between them."""
    folder.mkdir(exist_ok=True)
    keys = sorted(tensors)
    for shard in range(2):
        own = {
            key: tensors[key].clone(memory_format=torch.contiguous_format) for key in keys[shard::2]
        }
        save_file(own, folder / f"model-{shard}.safetensors")
    (folder / "config.json").write_text("{}")
    tiny.edit_json(folder / "config.json", **(config or {}), quantization_config=settings)
    return folder


def named(stem, tensors):
    return {f"{stem}.{name}": tensor for name, tensor in tensors.items()}


def load(stored):
    values = torch.empty(stored.shape)
    with WeightFiles(files_of([stored])) as files:
        files.load(stored, values)
    return values


def quantize(plain, folder, settings, replace):
    """Write a quantized copy of a model, and return what transformers makes of its values.

    `replace(key, tensor)` returns a tensor's new values and stored form, or None to leave it.
    """
    values = load_file(plain / "model.safetensors")
    tensors = {}
    torch.manual_seed(0)
    for key, tensor in values.items():
        values[key], own = replace(key, tensor) or (tensor, {key: tensor})
        tensors |= own
    config = tiny.read_json(plain / "config.json")
    write(folder, settings, tensors, config)
    with tempfile.TemporaryDirectory() as decoded:
        shutil.copy(plain / "config.json", decoded)
        save_file(
            {key: value.contiguous() for key, value in values.items()},
            f"{decoded}/model.safetensors",
        )
        return AutoModelForCausalLM.from_pretrained(decoded, dtype=torch.float32).eval()


def quantize_projections(plain, folder, format):
    settings, make = FORMATS[format]

    def replace(key, tensor):
        if key.endswith("_proj.weight"):
            values, tensors = make(*tensor.shape)
            return values, named(key.removesuffix(".weight"), tensors)

    return quantize(plain, folder, settings, replace)


def stored_matrix(format, folder, outputs, inputs):
    """Write a random matrix, and return its values and its extent."""
    settings, make = FORMATS[format]
    values, tensors = make(outputs, inputs)
    write(folder, settings, named("m", tensors))
    (extent,) = CheckpointSource("model", folder).index()["m.weight"].extents
    return values, extent


def operand(extent, device="cpu"):
    """Read an extent, and return it as the weight that `Kernels.prepare` takes."""
    data = torch.empty(extent.num_bytes, dtype=torch.uint8)
    with WeightFiles({raw.file for raw, _ in extent.reads}) as files:
        files.read(extent, data)
    return extent.operand(data.to(device))
