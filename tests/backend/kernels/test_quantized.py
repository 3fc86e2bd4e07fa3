"""Products with packed weights, against float64 on the values that the gguf library decodes."""

import itertools

import pytest
import torch

from outsize.backend.kernels.compiled import CompiledKernels
from outsize.backend.kernels.library import QuantizedWeightArgs, usable_builds
from outsize.backend.kernels.portable import PortableKernels
from outsize.checkpoint.ggml_blocks import FORMATS, BlockLayout
from tests.support.blocks import QUANTIZED, random_blocks

BUILDS = usable_builds()


@pytest.fixture(scope="module", params=[*BUILDS, "portable"])
def kernels(request):
    return (
        CompiledKernels(BUILDS[request.param], threads=2)
        if request.param in BUILDS
        else PortableKernels()
    )


def _extent(name, shape, *offsets, **layout):
    return (
        BlockLayout(FORMATS[name], shape, *[("", offset) for offset in offsets or [0]], **layout)
        .tensor()
        .extents[0]
    )


def exact_tokens(count, width):
    """Whole numbers that reach 127 in every 32, so that rounding them to bytes loses nothing."""
    x = torch.randint(-127, 128, (count, width), generator=torch.Generator().manual_seed(count))
    x[:, 5::32] = 127
    return x * 2.0 ** -(6 + torch.arange(width) // 32 % 3)


def check_product(kernels, prepared, x, values, add=False):
    around, bias = torch.randn(len(x), len(values) + 8), torch.randn(len(values))
    before, out = around.clone(), around[:, 4:-4]
    kernels.matmul(x, prepared, out, bias, add)
    exact = x.double() @ values.double().T
    assert (out - bias - add * before[:, 4:-4] - exact).abs().max() < 1e-4 * exact.abs().max()
    assert around[:, :4].equal(before[:, :4]) and around[:, -4:].equal(before[:, -4:])


@pytest.mark.parametrize("name", QUANTIZED)
def test_each_format(kernels, name):
    width = {256: 768, 128: 640, 64: 576}.get(FORMATS[name].num_values, 608)
    data, values = random_blocks(name, 107, width)
    prepared = kernels.prepare(_extent(name, values.shape).operand(data.flatten()))
    assert isinstance(prepared, QuantizedWeightArgs) == isinstance(kernels, CompiledKernels)
    for count, dtype in itertools.product((1, 2, 7, 9, 50), (torch.float32, torch.bfloat16)):
        check_product(
            kernels, prepared, exact_tokens(count, width).to(dtype), values, add=count % 3 == 1
        )


@pytest.mark.parametrize("name", ["Q8_0", "Q6_K"])
def test_the_largest_products_do_not_overflow(kernels, name):
    data = torch.full(
        (12, 272 if name == "Q8_0" else 210), 127 if name == "Q8_0" else 255, dtype=torch.uint8
    )
    data[:, 1 :: 34 if name == "Q8_0" else 208] = 60
    weight = _extent(name, (12, 256)).operand(data.flatten())
    for count in (1, 20):
        check_product(
            kernels,
            kernels.prepare(weight),
            torch.ones(count, 256, dtype=torch.bfloat16),
            weight[:],
        )


@pytest.mark.parametrize("count", [1, 40])
def test_rounding_tokens_costs_about_what_bfloat16_does(kernels, count):
    data, values = random_blocks("Q4_0", 64, 1024)
    x, out = (
        torch.randn(count, 1024, generator=torch.Generator().manual_seed(0)).bfloat16(),
        torch.empty(count, 64),
    )
    prepared = kernels.prepare(_extent("Q4_0", values.shape).operand(data.flatten()))
    kernels.matmul(x, prepared, out, None, False)
    assert (out - x.float() @ values.T).norm() < 2**-7 * out.norm()
    x[0, 77] = torch.nan
    kernels.matmul(x, prepared, out, None, False)
    assert out[0].isnan().all() and out[1:].isfinite().all()


@pytest.mark.parametrize(
    ("count", "dtype"), list(itertools.product((1, 20), (torch.float32, torch.bfloat16)))
)
def test_rows_in_another_order_and_other_views(kernels, count, dtype):
    (data, values), x = random_blocks("Q4_0", 1248, 64), exact_tokens(count, 64).to(dtype)
    by_half = values.view(-1, 3, 2, 64).transpose(1, 2).flatten(0, 2)
    heads, pairs = (
        _extent("Q4_0", values.shape, head_rows=6),
        _extent("Q4_0", values.shape, 0, data.numel() // 2),
    )
    check_product(kernels, kernels.prepare(heads.operand(data.flatten())), x, by_half)
    check_product(
        kernels,
        kernels.prepare(pairs.operand(data.flatten())),
        x,
        torch.stack(values.chunk(2), 1).flatten(0, 1),
    )
    plain = _extent("F32", values.shape, head_rows=6).operand(values.view(torch.uint8).flatten())
    check_product(kernels, kernels.prepare(plain), x, by_half, add=True)
    check_product(
        kernels,
        kernels.prepare(heads.operand(data.flatten()).T),
        exact_tokens(count, 1248).to(dtype),
        by_half.T,
    )


@pytest.mark.parametrize("build", BUILDS)
def test_blocks_are_read_from_a_file(build, tmp_path):
    (data, values), kernels = (
        random_blocks("Q8_0", 1200, 1024),
        CompiledKernels(BUILDS[build], threads=2),
    )
    (tmp_path / "blocks").write_bytes(b"odd" + data.numpy().tobytes())
    with (tmp_path / "blocks").open("rb") as file:
        prepared = kernels.prepare_in_file(
            file.fileno(), _extent("Q8_0", values.shape, 3, head_rows=6).narrow(0, 6, 1194)
        )
        check_product(
            kernels,
            prepared,
            exact_tokens(3, 1024).bfloat16(),
            values.view(-1, 3, 2, 1024).transpose(1, 2).flatten(0, 2)[6:],
        )
