"""Native products with quantized safetensors, against float64 on the values that were packed."""

import itertools
from functools import partial

import pytest
import torch

from outsize.backend.kernels.compiled import CompiledKernels
from outsize.backend.kernels.library import QuantizedWeightArgs, usable_builds
from outsize.checkpoint.slabs import cut
from outsize.checkpoint.source import CheckpointSource
from outsize.checkpoint.weight_files import WeightFiles
from tests.backend.kernels.test_quantized import check_product, exact_tokens
from tests.support import quantized
from tests.support.quantized import FORMATS, Format, compressed_settings

BUILDS = usable_builds()
NATIVE_NAMES = ("gptq", "gptq-act-order", "gptq-8-one-group", "awq", "fp8-tensor", "fbgemm")
NATIVE_NAMES += ("pack", "int", "nvfp4", "mxfp4", "modelopt-nvfp4", "deepseek-fp4")
NATIVE = {name: FORMATS[name] for name in NATIVE_NAMES} | {
    "gptq-128": Format(quantized.gptq_settings(4, 128), partial(quantized.gptq, group=128)),
    "fp8-blocks": Format(
        {"quant_method": "fp8", "weight_block_size": [24, 128]},
        partial(quantized.bytewise, span=(24, 128), name="weight_scale_inv"),
    ),
    "pack-zeros": Format(
        compressed_settings("pack-quantized", num_bits=4, group_size=64, symmetric=False),
        partial(quantized.packed_integers, group=64, symmetric=False),
    ),
    "pack-8": Format(
        compressed_settings("pack-quantized", num_bits=8, group_size=32),
        partial(quantized.packed_integers, bits=8),
    ),
}


def stored_matrix(folder, format):
    torch.manual_seed(0)
    values, tensors = format.make(208, 640)
    quantized.write(folder, format.settings, quantized.named("m", tensors))
    (extent,) = CheckpointSource("model", folder).index()["m.weight"].extents
    return extent, values


def operand(extent):
    data = torch.empty(extent.num_bytes, dtype=torch.uint8)
    with WeightFiles({raw.file for raw, _ in extent.reads}) as files:
        files.read(extent, data)
    return extent.operand(data)


@pytest.mark.parametrize("name", NATIVE)
def test_a_matrix_and_each_of_its_slabs(name, tmp_path):
    extent, values = stored_matrix(tmp_path, NATIVE[name])
    for build in BUILDS.values():
        kernels = CompiledKernels(build, threads=2)
        for slab in (extent, *cut(extent, extent.num_bytes // 3)):
            prepared = kernels.prepare(operand(slab))
            assert isinstance(prepared, QuantizedWeightArgs)
            for count, dtype in itertools.product((1, 3, 40), (torch.float32, torch.bfloat16)):
                x = exact_tokens(count, slab.shape[1]).to(dtype)
                check_product(kernels, prepared, x, values[slab.place], add=count == 3)
