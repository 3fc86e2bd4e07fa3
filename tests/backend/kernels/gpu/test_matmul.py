"""Products with packed weights in Triton, against float64 on independently decoded values."""

import pytest
import torch
import torch.nn.functional as F

from outsize.backend.kernels.gpu import matmul
from outsize.checkpoint.ggml_blocks import FORMATS, BlockLayout
from outsize.checkpoint.slabs import cut
from outsize.checkpoint.stored_tensor import Extent
from tests.support import quantized
from tests.support.blocks import QUANTIZED, block_operand, random_blocks
from tests.support.triton import assert_rounds_to


def check_products(kernels, operand, values, device, dtype=None, add=False):
    """Check a few rows, more rows, and a lookup. Neighbouring outputs must stay as they were."""
    weight = kernels.prepare(operand)
    num_outputs, num_inputs = values.shape
    # The interpreter is slow at the small tiles that many rows of float32 take.
    dtypes = {1: dtype or torch.float32, 19: dtype or torch.float16}
    if dtype:
        dtypes[3] = dtype
    for num_tokens, dtype in dtypes.items():
        x = torch.randn(num_tokens, num_inputs).to(dtype)
        bias = (values.std() * torch.randn(num_outputs)).to(dtype)
        before = (values.std() * torch.randn(num_tokens, num_outputs + 8)).to(dtype)
        around = before.to(device, copy=True)
        assert kernels.products.multiply(
            x.to(device), weight, around[:, 4:-4], bias.to(device), add
        )
        exact = before.double()
        exact[:, 4:-4] = x.double() @ values.double().T + bias + add * exact[:, 4:-4]
        assert_rounds_to(around, exact, roundings=2)

    ids = torch.tensor([num_outputs - 1, 0, 1])
    rows = torch.empty(3, num_inputs, dtype=dtypes[1], device=device)
    assert kernels.products.expand(weight, rows, ids.to(device))
    assert_rounds_to(rows, values[ids].double())


@pytest.mark.parametrize("name", QUANTIZED)
def test_each_block_format(kernels, device, name):
    blocks, values = random_blocks(name, 6, 512)
    check_products(kernels, block_operand(name, blocks.to(device)), values, device)


@pytest.mark.parametrize("add", [False, True])
def test_each_dtype(kernels, device, dtype, add):
    blocks, values = random_blocks("Q8_0", 37, 96)
    check_products(kernels, block_operand("Q8_0", blocks.to(device)), values, device, dtype, add)


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_plain_weights_either_way_round_and_as_blocks(kernels, device, stored):
    values = torch.randn(20, 48).to(stored)
    name = next(name for name, each in FORMATS.items() if each.dtype is stored)
    for operand in (
        values.to(device),
        values.T.contiguous().to(device).T,
        block_operand(name, values.view(torch.uint8).to(device)),
    ):
        check_products(kernels, operand, values.float(), device)


def test_interleaved_heads_rows_from_two_files_and_scales(kernels, device):
    blocks, values = random_blocks("Q4_0", 16, 64)
    by_head = block_operand("Q4_0", blocks.to(device), head_rows=8)
    halves = values.view(2, 4, 2, 64).transpose(1, 2).reshape(16, 64)
    check_products(kernels, by_head, halves, device)

    layout = BlockLayout(FORMATS["Q4_0"], (16, 64), ("a", 0), ("b", 0))
    data = torch.cat([blocks[::2], blocks[1::2]]).flatten().to(device)
    check_products(kernels, layout.tensor().extents[0].operand(data), values, device)

    scales = torch.tensor([2.0, -3.0])
    stored_scales = Extent.dense("", 0, torch.float32, (2,))
    layout = BlockLayout(FORMATS["Q4_0"], (16, 64), ("", 0), scales=stored_scales)
    data = torch.cat([blocks[4:].flatten(), scales.view(torch.uint8)]).to(device)
    scaled = values * scales.repeat_interleave(8)[:, None]
    operand = layout.tensor().extents[0].narrow(0, 4, 12).operand(data)
    check_products(kernels, operand, scaled[4:], device)


@pytest.mark.parametrize("name", quantized.SCALED_FORMATS)
def test_each_safetensors_format_in_slabs(kernels, device, name, tmp_path):
    values, extent = quantized.stored_matrix(name, tmp_path, 96, 160)
    slabs = list(cut(extent, extent.num_bytes // 2))
    for slab in (slabs[-1], extent.narrow(0, 43, 21)):
        check_products(kernels, quantized.operand(slab, device), values[slab.place], device)


def test_a_long_prompt_expands_the_weight_in_pieces(kernels, device, monkeypatch):
    monkeypatch.setattr(matmul, "_EXPANDED_VALUES", 1024)
    blocks, values = random_blocks("Q6_K", 10, 256)
    x, bias, out = torch.randn(300, 256), torch.randn(10), torch.empty(300, 10, device=device)
    weight = kernels.prepare(block_operand("Q6_K", blocks.to(device)))
    kernels.matmul(x.to(device), weight, out, bias.to(device), add=False)
    assert_rounds_to(out, x.double() @ values.double().T + bias)


def test_a_gate_and_its_projection_take_one_launch(kernels, device):
    weights, values = [], []
    for name in ("Q4_K", "IQ4_XS"):
        blocks, decoded = random_blocks(name, 9, 256)
        weights.append(kernels.prepare(block_operand(name, blocks.to(device))))
        values.append(decoded.double())
    x = torch.randn(2, 256)
    out = kernels.products.multiply_gated(x.to(device), *weights)
    assert_rounds_to(out, F.silu(x.double() @ values[0].T) * (x.double() @ values[1].T))


@pytest.mark.parametrize("transposed", [False, True])
def test_each_head_has_its_own_matrix(kernels, device, transposed):
    x = torch.randn(2, 3, 50, device=device)[..., :40]
    weights = torch.randn(3, 90, 72, device=device)
    weights = weights[:, :40].mT if transposed else weights[:, 18:, :40]
    out = torch.zeros(2, 3, 80, device=device)
    assert kernels.products.multiply_heads(x, weights, out[..., :72])
    exact = torch.einsum("thi,hoi->tho", x.double(), weights.double()).cpu()
    assert_rounds_to(out, F.pad(exact, (0, 8)))
