"""Quantizations that outsize does not read, and broken matrices, are refused by name."""

import pytest
import torch

from outsize.checkpoint.source import CheckpointSource
from outsize.errors import InputError
from outsize.model.config import read_config
from tests.support import parity, quantized, tiny
from tests.support.quantized import FORMATS, named, write

GPTQ = FORMATS["gptq"].settings
AWQ = FORMATS["awq"].settings
AUTO_ROUND = FORMATS["auto-round"].settings
PACK = FORMATS["pack"].settings
SETTINGS = {
    "with hqq, and outsize reads GPTQ": {"quant_method": "hqq"},
    "ModelOpt whose quant_algo is w4a16_awq": {"quant_algo": "W4A16_AWQ"},
    "ModelOpt whose quant_algo is nvfp4_svd": {
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4_SVD"}},
    },
    "packing_format is auto_round:fake": AUTO_ROUND | {"packing_format": "auto_round:fake"},
    "AutoRound and a rotation": AUTO_ROUND | {"rotation_config": {"algorithm": "hadamard"}},
    "AutoRound whose data_type is mx_fp": AUTO_ROUND | {"data_type": "mx_fp"},
    "with exl2": {"quant_method": "exl2"},
    "with an unnamed method": {"bits": 4},
    "quantization_config is 'gptq'": "gptq",
    "GPTQ whose bits is 5, and outsize reads 2, 3, 4 or 8": GPTQ | {"bits": 5},
    "bits is None": {"quant_method": "gptq"},
    "checkpoint_format is marlin": GPTQ | {"checkpoint_format": "marlin"},
    "pack_dtype is int16": GPTQ | {"pack_dtype": "int16"},
    "GPTQ and a rotation": GPTQ | {"meta": {"rotation": "hadamard"}},
    "group_size is '128'": GPTQ | {"group_size": "128"},
    "AWQ whose version is gemv, and outsize reads gemm": AWQ | {"version": "GEMV"},
    "layout of llm-awq": AWQ | {"backend": "llm-awq"},
    r"weight_block_size is \[0, 128\]": {"quant_method": "fp8", "weight_block_size": [0, 128]},
    "format is marlin-24": PACK | {"format": "marlin-24"},
    r"sparse weights \(sparse-24-bitmask\)": PACK
    | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "transform_config": PACK | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
    "strategy is token": quantized.compressed_settings("int-quantized", strategy="token"),
    r"config_groups is \[1\]": PACK | {"config_groups": [1]},
}


@pytest.mark.parametrize("message", SETTINGS)
def test_what_is_not_read_is_refused_from_the_config_alone(message, tmp_path):
    write(tmp_path, SETTINGS[message], {}, {"model_type": "llama"})
    with pytest.raises(InputError, match=message):
        read_config(CheckpointSource("model", tmp_path))


def test_mlx_is_named(tmp_path):
    fields = {"bits": 4, "group_size": 64}
    write(tmp_path, fields, {}, {"model_type": "llama", "quantization": fields})
    with pytest.raises(InputError, match="quantized with MLX"):
        read_config(CheckpointSource("model", tmp_path))


DAMAGE = [
    ("gptq", "scales", None, r"lacks the tensor m\.scales"),
    ("gptq", "qweight", None, r"lacks the tensor m\.qweight"),
    (
        "gptq",
        "qweight",
        torch.Tensor.float,
        r"m\.qweight as float32; its quantization calls for int32",
    ),
    ("gptq", "qweight", lambda t: t[:0], r"m\.qweight empty"),
    ("gptq", "qzeros", lambda t: t[:1], r"m\.qzeros has shape \[1, 4\].*calls for \[2, 4\]"),
    ("gptq", "qzeros", lambda t: t[:, :2], r"calls for \[any, 4\]"),
    ("gptq", "g_idx", lambda t: t.flip(0), "has desc_act off, but m.g_idx is not in plain order"),
    ("gptq-act-order", "g_idx", None, r"lacks the tensor m\.g_idx"),
    (
        "gptq-act-order",
        "g_idx",
        lambda t: t * 2,
        r"m\.g_idx names group 2, and the groups are 0 to 1",
    ),
    ("pack-zeros-act-order", "weight_g_idx", lambda t: t - 1, "names group -1"),
    ("pack-zeros-act-order", "weight_zero_point", None, r"lacks the tensor m\.weight_zero_point"),
    ("awq", "scales", lambda t: t.T, r"m\.scales has shape \[32, 2\]"),
    ("fp8-blocks", "weight_scale_inv", None, r"lacks the tensor m\.weight_scale_inv"),
    ("fp8-blocks", "weight_scale_inv", lambda t: t[:1], r"has shape \[1, 2\].*calls for \[2, 2\]"),
    ("fbgemm", "weight", torch.Tensor.bfloat16, r"m\.weight as bfloat16"),
    ("pack", "weight_scale", None, r"lacks the tensor m\.weight_scale"),
    ("nvfp4", "weight_global_scale", None, r"lacks the tensor m\.weight_global_scale"),
    ("modelopt-nvfp4", "weight_scale_2", None, r"lacks the tensor m\.weight_scale_2"),
    ("modelopt-nvfp4", "weight", lambda t: t[None], "one stack of experts in FP4"),
    ("deepseek-fp4", "scale", lambda t: t[:, :1], r"m\.scale has shape \[32, 1\]"),
    ("nf4", "weight", lambda t: t[1:], "not the rows of a 32 by 64 matrix"),
    ("nf4", "weight.quant_state.bitsandbytes__nf4", lambda t: t[1:], "describes no matrix"),
    ("nf4-nested", "weight.nested_absmax", None, r"lacks the tensor m\.weight\.nested_absmax"),
]


@pytest.mark.parametrize(("format", "name", "change", "message"), DAMAGE)
def test_a_broken_matrix_is_refused_with_its_cause(format, name, change, message, tmp_path):
    settings, make = FORMATS[format]
    tensors = make(32, 64).tensors
    tensor = tensors.pop(name)
    if change:
        tensors[name] = change(tensor)
    write(tmp_path, settings, named("m", tensors))
    with pytest.raises(InputError, match=message):
        CheckpointSource("model", tmp_path).index()


@pytest.mark.parametrize(
    ("format", "message"),
    [("gptq", "has no quantization_config"), ("fbgemm", "as torch.float8_e4m3fn, without the")],
)
def test_quantized_weights_are_never_taken_for_plain_ones(llama, format, message, tmp_path):
    quantized.quantize_projections(llama, tmp_path, format)
    tiny.edit_json(tmp_path / "config.json", quantization_config=None)
    with pytest.raises(InputError, match=message):
        parity.prepare(tmp_path)
