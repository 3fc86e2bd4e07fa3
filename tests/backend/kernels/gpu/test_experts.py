"""A layer's experts in Triton, against float64."""

import pytest
import torch
import torch.nn.functional as F

from outsize.backend.kernels.gpu.experts import TritonExperts
from outsize.backend.kernels.native_experts import Activation, GateLayout, Nonlinearity
from tests.support.blocks import block_operand, random_blocks
from tests.support.triton import assert_rounds_to

NUM_EXPERTS = 4
TOP_K = 2
SWIGLU = Activation(Nonlinearity.SWISH, GateLayout.GATE_THEN_UP)


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def geglu(x):
    gate, up = x.chunk(2, -1)
    return F.gelu(gate, approximate="tanh") * up


def gpt_oss_gate(x):
    gate = x[..., ::2].clamp(max=0.5)
    return gate * torch.sigmoid(1.7 * gate) * (x[..., 1::2].clamp(-0.5, 0.5) + 1)


def table(weights, present):
    rows = [[each.data.data_ptr() for each in expert] for expert in weights]
    rows = [row if expert in present else [0] * len(row) for expert, row in enumerate(rows)]
    return torch.tensor([*rows, [0] * len(rows[0])], device=weights[0][0].data.device)


def check(experts, weights, outputs_of, num_tokens, dtype=torch.float32):
    """Expert 1 is absent or comes later, and one more than the layer has can be chosen."""
    device = weights[0][0].data.device
    shares, choices = torch.rand(num_tokens, NUM_EXPERTS + 1).topk(TOP_K)
    x = torch.randn(num_tokens, experts.hidden_size).to(dtype)
    routed = [each.to(device) for each in (x, choices, shares)]
    assert experts.is_right(routed[0], TOP_K, weights[0], is_grouped=num_tokens > 8)
    dense = torch.zeros(num_tokens, NUM_EXPERTS + 1).scatter(1, choices, shares)
    exact = outputs_of(x.double()) * dense.T[:NUM_EXPERTS, :, None]
    addresses = table(weights, (0, 2, 3))
    assert_rounds_to(experts.mix(*routed, addresses), exact[[0, 2, 3]].sum(0), roundings=3)
    whole = experts.mix_in_lots(*routed, [addresses, table(weights, (1,))])
    assert_rounds_to(whole, exact.sum(0), roundings=3)


@pytest.mark.parametrize("num_tokens", [3, 45])
@pytest.mark.parametrize(
    ("activation", "activate", "is_transposed"),
    [
        (SWIGLU, swiglu, False),
        (Activation(Nonlinearity.GELU_TANH, GateLayout.GATE_THEN_UP), geglu, False),
        (
            Activation(Nonlinearity.SWISH, GateLayout.GATE_BESIDE_UP, 1.7, 0.5, 1),
            gpt_oss_gate,
            True,
        ),
        (Activation(Nonlinearity.SQUARED_RELU, GateLayout.NO_GATE), lambda x: x.relu() ** 2, False),
    ],
)
def test_each_activation_with_biases(
    kernels, device, activation, activate, is_transposed, num_tokens
):
    up_width = 16 if activation.gate_layout is GateLayout.NO_GATE else 32
    stacks = [torch.randn(NUM_EXPERTS, *shape) / 6 for shape in ((up_width, 48), (48, 16))]
    biases = [torch.randn(stack.shape[:2]) for stack in stacks]
    stored = [stack.mT.contiguous().mT if is_transposed else stack for stack in stacks]
    weights = [
        [kernels.prepare(each.to(device)) for each in pair] for pair in zip(*stored, strict=True)
    ]
    up, down = weights[0]
    biases_there = tuple(bias.to(device) for bias in biases)
    experts = TritonExperts(kernels.launcher, [up], down, activation, biases_there)

    def outputs_of(x):
        hidden = activate(x @ stacks[0].double().mT + biases[0][:, None])
        return hidden @ stacks[1].double().mT + biases[1][:, None]

    check(experts, weights, outputs_of, num_tokens)


@pytest.mark.parametrize("num_tokens", [2, 9])
def test_a_packed_gate_that_lies_apart(kernels, device, dtype, num_tokens):
    weights, stacks = [], []
    for name, shape in (("Q8_0", (32, 64)), ("IQ4_NL", (32, 64)), ("Q8_0", (64, 32))):
        pairs = [random_blocks(name, *shape, seed=seed) for seed in range(NUM_EXPERTS)]
        operands = [block_operand(name, blocks.to(device, copy=True)) for blocks, _ in pairs]
        weights.append([kernels.prepare(operand) for operand in operands])
        stacks.append(torch.stack([values for _, values in pairs]).double())
    weights = list(zip(*weights, strict=True))
    *ups, down = weights[0]
    experts = TritonExperts(kernels.launcher, ups, down, SWIGLU, None)

    def outputs_of(x):
        return (F.silu(x @ stacks[0].mT) * (x @ stacks[1].mT)) @ stacks[2].mT

    check(experts, weights, outputs_of, num_tokens, dtype)
