"""Has each format's own library quantize and decode matrices, and compares what outsize reads.

    pip install --no-deps --target LIBS auto-gptq autoawq compressed-tensors loguru \\
        threadpoolctl device-smi pypcre tokenicer logbar defuser \\
        auto-round py-cpuinfo bitsandbytes nvidia-modelopt pulp
    pip install --target LIBS datasets omegaconf scipy
    pip download --no-deps gptqmodel  # and unpack its gptqmodel/ into LIBS
    PYTHONPATH=LIBS python -m tests.peers.makers_check [--write]

`--write` renews the samples that CI reads. compressed-tensors has dropped g_idx, so run it with
0.10.2 too. Scales are widened to float32 before a library decodes, since it would otherwise round
the values to their type.
"""

import importlib.util
import json
import sys
import tempfile
import types
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import save_file

from outsize.checkpoint.source import CheckpointSource
from tests.support import quantized

SAMPLES = Path(__file__).parents[1] / "checkpoint" / "quant_formats" / "samples"
SAMPLE_STEP = 31


def skip_heavy_imports():
    """Stub these packages' `__init__`, which would load every model and GPU kernel."""
    for name in ("auto_gptq", "awq", "awq.modules.linear", "gptqmodel", "gptqmodel.models"):
        package = importlib.util.module_from_spec(importlib.util.find_spec(name))
        package.DEBUG_ON = False
        package.DEVICE_THREAD_POOL = None
        sys.modules[name] = package


def _gptq_grid(quantizer, weight, group, act_order):
    """Return the rounded weight, with the scales, zeros and groups that `quantizer` finds."""
    size = group if group > 0 else weight.shape[1]
    groups = torch.arange(weight.shape[1]) // size
    groups = groups[torch.randperm(len(groups))] if act_order else groups
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    scales = []
    zeros = []
    for number in range(int(groups.max()) + 1):
        quantizer.find_params(weight[:, groups == number], weight=True)
        quantizer.scale = quantizer.scale.half().float()
        linear.weight.data[:, groups == number] = quantizer.quantize(weight[:, groups == number])
        scales.append(quantizer.scale)
        zeros.append(quantizer.zero)
    return linear, torch.cat(scales, 1), torch.cat(zeros, 1), groups.int()


def _gptq_quantizer(bits, sym):
    quantizer = import_module("auto_gptq.quantization.quantizer").Quantizer()
    quantizer.configure(bits, perchannel=True, sym=sym)
    return quantizer


def auto_gptq(weight, bits, group, sym=False, act_order=False):
    layer = import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(
        bits, group, *weight.shape[::-1], False
    )
    layer.pack(*_gptq_grid(_gptq_quantizer(bits, sym), weight, group, act_order))
    tensors = dict(layer.state_dict(), scales=layer.scales.half())
    settings = quantized.gptq_settings(bits, group, act_order, sym=sym)
    return (
        f"auto-gptq {version('auto_gptq')}",
        settings,
        tensors,
        layer(torch.eye(weight.shape[1])).T,
    )


def gptqmodel(weight, bits, group, format, act_order=False):
    formats = import_module("gptqmodel.utils.model")
    layer = import_module("gptqmodel.nn_modules.qlinear.torch").TorchLinear(
        bits=bits,
        group_size=group,
        sym=False,
        desc_act=act_order,
        in_features=weight.shape[1],
        out_features=len(weight),
        bias=False,
        pack_dtype=torch.int32,
    )
    # These rows get a zero of 0, which the first format cannot hold plainly.
    weight[::5] = weight[::5].abs()
    layer.pack_original(*_gptq_grid(_gptq_quantizer(bits, False), weight, group, act_order))
    if format == "gptq":
        formats.convert_gptq_v2_to_v1_format_module(
            layer, types.SimpleNamespace(bits=bits, pack_dtype=torch.int32)
        )
    tensors = {
        name: getattr(layer, name).clone() for name in ("qweight", "qzeros", "scales", "g_idx")
    }
    if format == "gptq":
        formats.convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
    layer.scales = layer.scales.float()
    values = (
        import_module("gptqmodel.nn_modules.qlinear").PackableQuantLinear.dequantize_weight(layer).T
    )
    settings = quantized.gptq_settings(bits, group, act_order, sym=False, checkpoint_format=format)
    return f"gptqmodel {import_module('gptqmodel.version').__version__}", settings, tensors, values


def autoawq(weight, group):
    gemm = import_module("awq.modules.linear.gemm")
    linear, scales, zeros, _ = _gptq_grid(_gptq_quantizer(4, False), weight, group, False)
    layer = gemm.WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
    values = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group).T
    settings = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group,
        "version": "gemm",
        "zero_point": True,
    }
    return f"autoawq {version('autoawq')}", settings, dict(layer.state_dict()), values


def transformers_fp8(weight, block, scale_fmt="float"):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer = types.SimpleNamespace(quantization_config=config)
    tensors = Fp8Quantize(quantizer).convert({"weight": weight})
    values = Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32)
    return (
        f"transformers {version('transformers')}",
        json.loads(config.to_json_string(False)),
        tensors,
        values,
    )


def transformers_mxfp4(weight):
    """Its quantizer needs Triton, so the bytes are random."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (2, len(weight) // 2, weight.shape[1] // 32, 16), dtype=torch.uint8)
    scales = torch.randint(110, 135, blocks.shape[:3], dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    tensors = {"weight_blocks": blocks, "weight_scales": scales}
    return f"transformers {version('transformers')}", {"quant_method": "mxfp4"}, tensors, values


def auto_round(weight, bits, packing_format):
    module = "qlinear_torch_zp" if packing_format.endswith("auto_gptq") else "qlinear_torch"
    layer_class = import_module(f"auto_round_extension.torch.{module}").QuantLinear
    layer = layer_class(bits, 32, *weight.shape[::-1], False)
    groups = weight.unflatten(1, (-1, 32))
    scales = ((groups.amax(2) - groups.amin(2)) / (2**bits - 3)).half().float()
    zeros = (-groups.amin(2) / scales).round() + 1
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    layer.device = "cpu"
    layer.pack(linear, scales, zeros, device="cpu")
    tensors = {key: tensor.clone() for key, tensor in layer.state_dict().items()}
    settings = {"quant_method": "auto-round", "packing_format": packing_format}
    settings |= {"bits": bits, "group_size": 32, "data_type": "int"}
    values = layer.float()(torch.eye(weight.shape[1])).T
    return f"auto-round {version('auto_round')}", settings, tensors, values


def bitsandbytes(weight, quant_type, is_nested):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    packed, state = quantize_4bit(weight, quant_type=quant_type, compress_statistics=is_nested)
    tensors = {"weight": packed} | quantized.named("weight", state.as_dict(packed=True))
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    values = dequantize_4bit(packed, state)
    return f"bitsandbytes {version('bitsandbytes')}", settings, tensors, values


def modelopt_nvfp4(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, factor = NVFP4QTensor.quantize(weight, 16)
    tensors = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
    values = packed.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    return f"ModelOpt {version('nvidia_modelopt')}", settings, tensors, values


def compressed_tensors(weight, format, **fields):
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = q.QuantizationArgs(**fields)
    scheme = q.QuantizationScheme(targets=["Linear"], weights=args)
    state = {"weight": weight}
    rows, columns = fields.get("block_structure") or (
        len(weight) if args.strategy == "tensor" else 1,
        fields.get("group_size") or weight.shape[1],
    )
    tiles = weight
    more = {}
    if fields.get("actorder"):
        order = torch.randperm(weight.shape[1])
        tiles = weight[:, order]
        state["weight_g_idx"] = (order.argsort() // columns).int()
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = more["global_scale"] = generate_gparam(
            weight.min(), weight.max()
        )
    tiles = torch.nn.functional.pad(tiles, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    tiles = tiles.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    limits = [
        each.flatten() if args.strategy == "tensor" else each
        for each in (tiles.amin((1, 3)), tiles.amax((1, 3)))
    ]
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(*limits, args, **more)
    compressor = BaseCompressor.load_from_registry(format)
    if hasattr(compressor, "compress_weight"):  # before it dropped g_idx
        inputs = {key.removeprefix("weight_"): value for key, value in state.items()}
        tensors = {key: value for key, value in state.items() if key != "weight"}
        tensors |= compressor.compress_weight(quantization_args=args, **inputs)
        if args.symmetric:
            del tensors["weight_zero_point"]
        values = compressor.decompress_weight(dict(tensors), args)
    else:
        tensors = compressor.compress(state, scheme)
        values = compressor.decompress(tensors, scheme)["weight"]
    config = q.QuantizationConfig(
        config_groups={"group_0": scheme}, format=format, quantization_status="compressed"
    )
    settings = json.loads(json.dumps(config.model_dump(exclude_none=True), default=str))
    return f"compressed-tensors {version('compressed_tensors')}", settings, tensors, values


def _compressed(format, num_bits, strategy, **fields):
    return partial(
        compressed_tensors,
        format=f"{format}-quantized",
        num_bits=num_bits,
        strategy=strategy,
        **fields,
    )


WITH_G_IDX = {"pack-act-order": _compressed("pack", 4, "group", group_size=16, actorder="group")}
CASES = {
    **{f"gptq-{bits}": partial(auto_gptq, bits=bits, group=32) for bits in (2, 3, 4, 8)},
    "gptq-act-order": partial(auto_gptq, bits=4, group=16, sym=True, act_order=True),
    "gptq-3-act-order": partial(auto_gptq, bits=3, group=16, act_order=True),
    "gptq-one-group": partial(auto_gptq, bits=4, group=-1, sym=True, act_order=True),
    **{
        f"gptqmodel-{bits}-v{number}": partial(
            gptqmodel, bits=bits, group=32, format=format, act_order=bits == 4
        )
        for bits in (2, 3, 4, 8)
        for number, format in ((1, "gptq"), (2, "gptq_v2"))
    },
    "awq": partial(autoawq, group=32),
    "fp8-blocks": partial(transformers_fp8, block=(16, 32)),
    "fp8-exponents": partial(transformers_fp8, block=(16, 32), scale_fmt="ue8m0"),
    "fp8-tensor": partial(transformers_fp8, block=None),
    "gpt-oss": transformers_mxfp4,
    **{
        f"auto-round-{bits}{suffix}": partial(auto_round, bits=bits, packing_format=packing)
        for bits in (2, 3, 4, 8)
        for suffix, packing in (("", "auto_round:auto_gptq"), ("-v2", "auto_round"))
    },
    **{
        f"bnb-{kind}{suffix}": partial(bitsandbytes, quant_type=kind, is_nested=bool(suffix))
        for kind in ("nf4", "fp4")
        for suffix in ("", "-nested")
    },
    "modelopt-nvfp4": modelopt_nvfp4,
    "pack": _compressed("pack", 4, "group", group_size=32),
    **{
        f"pack-{n}-zeros": _compressed("pack", n, "group", group_size=32, symmetric=False)
        for n in range(2, 9)
    },
    "pack-channels": _compressed("pack", 8, "channel"),
    "pack-tensor-zeros": _compressed("pack", 4, "tensor", symmetric=False),
    "int": _compressed("int", 8, "channel"),
    "int-zeros": _compressed("int", 8, "channel", symmetric=False),
    "float-tensor": _compressed("float", 8, "tensor", type="float"),
    "float-channels": _compressed("float", 8, "channel", type="float"),
    "float-ragged-blocks": _compressed("float", 8, "block", type="float", block_structure=[24, 40]),
    "nvfp4": _compressed(
        "nvfp4-pack", 4, "tensor_group", type="float", group_size=16, scale_dtype=quantized.FP8
    ),
    "mxfp4": _compressed(
        "mxfp4-pack", 4, "group", type="float", group_size=32, scale_dtype=torch.uint8
    ),
    "mxfp8": _compressed("mxfp8", 8, "group", type="float", group_size=32, scale_dtype=torch.uint8),
}
KEPT = (
    "gptq-3",
    "gptq-act-order",
    "gptqmodel-2-v1",
    "gptqmodel-4-v2",
    "awq",
    "fp8-exponents",
    "gpt-oss",
    "pack",
    "pack-3-zeros",
    "pack-act-order",
    "int-zeros",
    "float-ragged-blocks",
    "nvfp4",
    "mxfp4",
    "auto-round-4",
    "bnb-nf4-nested",
    "modelopt-nvfp4",
)
"""The cases whose samples are in the repository."""


@torch.no_grad()
def check(name, make, shape):
    torch.manual_seed(0)
    maker, settings, tensors, values = make(torch.randn(shape))
    tensors = {
        key: tensor.contiguous() for key, tensor in quantized.named("layer", tensors).items()
    }
    with tempfile.TemporaryDirectory() as path:
        folder = quantized.write(Path(path), settings, tensors)
        ours = quantized.load(CheckpointSource(name, folder).index()["layer.weight"])
    is_exact = torch.equal(ours, values.float())
    if name.startswith("modelopt"):  # It multiplies its two scales first.
        torch.testing.assert_close(ours, values, rtol=2**-22, atol=0)
    elif values.dtype is torch.float32:
        assert is_exact, f"{name} differs from {maker} by {(ours - values).abs().max()}"
    else:  # It decodes FP4 only in bfloat16, which rounds NVFP4's scales and then their products.
        torch.testing.assert_close(ours, values.float(), rtol=2**-7, atol=0)
    print(f"{name} {list(shape)}: {'equals' if is_exact else 'rounds to'} {maker}")
    tensors["decoded"] = values.flatten()[::SAMPLE_STEP].clone()
    return tensors, {"maker": maker, "settings": settings}


def main():
    skip_heavy_imports()
    has_g_idx = version("compressed_tensors").startswith("0.10.")
    cases = WITH_G_IDX if has_g_idx else CASES
    for name, make in cases.items():
        check(name, make, (384, 1024))
        tensors, notes = check(name, make, (32, 64))
        if "--write" in sys.argv and name in KEPT:
            save_file(tensors, SAMPLES / f"{name}.safetensors", {"notes": json.dumps(notes)})


if __name__ == "__main__":
    main()
