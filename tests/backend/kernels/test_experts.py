"""The native call for a layer's experts, against float64."""

import pytest
import torch
import torch.nn.functional as F

from outsize.backend.kernels.compiled import CompiledKernels
from outsize.backend.kernels.library import usable_builds
from outsize.backend.kernels.native_experts import (
    Activation,
    ExpertPart,
    GateLayout,
    NativeExperts,
    Nonlinearity,
)
from outsize.checkpoint.ggml_blocks import FORMATS, BlockLayout
from tests.support.blocks import random_blocks

BUILDS = usable_builds()
NUM_EXPERTS = 6
TOP_K = 3
SWIGLU = Activation(Nonlinearity.SWISH, GateLayout.GATE_THEN_UP)


@pytest.fixture(scope="module", params=BUILDS)
def kernels(request):
    return CompiledKernels(BUILDS[request.param], threads=3)


def _swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def _geglu(x):
    gate, up = x.chunk(2, -1)
    return F.gelu(gate, approximate="tanh") * up


def _gpt_oss_gate(x):
    gate = x[..., ::2].clamp(max=0.5)
    return gate * torch.sigmoid(1.7 * gate) * (x[..., 1::2].clamp(-0.5, 0.5) + 1)


def _routed_tokens(num_tokens, hidden_size, dtype):
    """One expert more than the layer has can be chosen, as another rank's would be."""
    torch.manual_seed(num_tokens)
    weights, choices = torch.rand(num_tokens, NUM_EXPERTS + 1).topk(TOP_K)
    return torch.randn(num_tokens, hidden_size).to(dtype), choices, weights


def _reference(routed, ups, downs, activate, biases=(0, 0), weighs_inputs=False):
    x, choices, weights = routed
    dense = torch.zeros(len(x), NUM_EXPERTS + 1).scatter(1, choices, weights).double()
    dense = dense.T[:NUM_EXPERTS, :, None]
    inputs = x.double() * dense if weighs_inputs else x.double()
    outputs = activate(inputs @ ups.double().mT + biases[0]) @ downs.double().mT + biases[1]
    return (outputs * (dense > 0 if weighs_inputs else dense)).sum(0)


def _assert_close(got, exact, tolerance):
    assert (got.double() - exact).abs().max() <= tolerance * exact.abs().max()


def _addresses(*stacks):
    return torch.tensor([[each.data_ptr() for each in row] for row in zip(*stacks, strict=True)])


@pytest.mark.parametrize(
    ("activation", "activate", "is_transposed", "weighs_inputs"),
    [
        (SWIGLU, _swiglu, False, False),
        (SWIGLU, _swiglu, True, True),
        (Activation(Nonlinearity.GELU_TANH, GateLayout.GATE_THEN_UP), _geglu, False, False),
        (
            Activation(Nonlinearity.SWISH, GateLayout.GATE_BESIDE_UP, 1.7, 0.5, 1),
            _gpt_oss_gate,
            True,
            False,
        ),
        (
            Activation(Nonlinearity.SQUARED_RELU, GateLayout.NO_GATE),
            lambda x: x.relu() ** 2,
            False,
            False,
        ),
    ],
)
def test_plain_experts(kernels, activation, activate, is_transposed, weighs_inputs):
    torch.manual_seed(0)
    hidden_size, width = 530, 301
    up_width = width if activation.gate_layout is GateLayout.NO_GATE else 2 * width
    ups = torch.randn(NUM_EXPERTS, up_width, hidden_size) / 20
    downs = torch.randn(NUM_EXPERTS, hidden_size, width) / 20
    if is_transposed:
        ups, downs = (stack.mT.contiguous().mT for stack in (ups, downs))
    biases = (torch.randn(NUM_EXPERTS, up_width), torch.randn(NUM_EXPERTS, hidden_size))
    parts = [
        ExpertPart(kernels.prepare(ups[0]), False, 0, 0),
        ExpertPart(kernels.prepare(downs[0]), True, 0, 1),
    ]
    experts = NativeExperts(
        kernels, parts, _addresses(ups, downs), activation, torch.float32, biases, weighs_inputs
    )
    for num_tokens in (1, 5, 70):
        routed = _routed_tokens(num_tokens, hidden_size, torch.float32)
        by_expert = [bias[:, None] for bias in biases]
        exact = _reference(routed, ups, downs, activate, by_expert, weighs_inputs)
        _assert_close(experts.mix(*routed), exact, 1e-5)


def _quantized_stack(name, rows, columns, seed):
    data, values = random_blocks(name, NUM_EXPERTS * rows, columns, seed)
    return data.view(NUM_EXPERTS, -1), values.view(NUM_EXPERTS, rows, columns)


def _prepare(kernels, name, shape, data):
    (extent,) = BlockLayout(FORMATS[name], shape, ("", 0)).tensor().extents
    return kernels.prepare(extent.operand(data))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.04)])
def test_quantized_experts_give_the_same_sum_in_any_order(kernels, dtype, tolerance):
    hidden_size, width = 768, 256
    gate_data, gates = _quantized_stack("Q4_K", width, hidden_size, seed=1)
    up_data, ups = _quantized_stack("Q8_0", width, hidden_size, seed=2)
    down_data, downs = _quantized_stack("Q6_K", hidden_size, width, seed=3)
    parts = [
        ExpertPart(_prepare(kernels, "Q4_K", gates.shape[1:], gate_data[0]), False, 0, 0),
        ExpertPart(_prepare(kernels, "Q8_0", ups.shape[1:], up_data[0]), False, width, 1),
        ExpertPart(_prepare(kernels, "Q6_K", downs.shape[1:], down_data[0]), True, 0, 2),
    ]
    addresses = _addresses(gate_data, up_data, down_data)
    experts = NativeExperts(kernels, parts, addresses, SWIGLU, dtype)
    for num_tokens in (1, 4, 45):
        routed = _routed_tokens(num_tokens, hidden_size, dtype)
        at_once = experts.mix(*routed)
        exact = _reference(routed, torch.cat([gates, ups], 1), downs, _swiglu)
        _assert_close(at_once, exact, tolerance)

        outputs = torch.empty(num_tokens * TOP_K, hidden_size, dtype=dtype)
        in_two_calls = torch.empty_like(at_once)
        experts.run(*routed, outputs, experts=[4, 1])
        experts.run(*routed, outputs, experts=[0, 2, 3, 5], out=in_two_calls)
        assert in_two_calls.equal(at_once)
