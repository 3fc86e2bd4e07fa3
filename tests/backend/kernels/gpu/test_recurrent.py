"""The Triton kernels of recurrent layers, against token loops in float64."""

import pytest
import torch
import torch.nn.functional as F

from outsize.backend.kernels.recurrent import (
    NO_SLOT,
    LinearAttentionInputs,
    ScanInputs,
    Segment,
    StateSegments,
)
from tests.support.triton import assert_rounds_to

NUM_TOKENS = 17
# A new sequence that leaves a snapshot, one token in place, and a start from the snapshot.
SEGMENTS = StateSegments(
    [
        Segment(0, 10, NO_SLOT, 3),
        Segment(10, 12, 3, 0),
        Segment(12, 13, 1, 1),
        Segment(13, 17, 3, 2),
    ]
)
NUM_SLOTS = 5


def check(device, run, states, step):
    """`run` takes the states. `step` takes one state and a token, and gives both their results."""
    exact_states, exact = states.double(), []
    for start, stop, source, target in SEGMENTS:
        state = 0 * exact_states[0] if source == NO_SLOT else exact_states[source]
        for token in range(start, stop):
            state, output = step(state, token)
            exact.append(output)
        exact_states[target] = state
    states = states.to(device)
    assert_rounds_to(run(states), torch.stack(exact))
    assert_rounds_to(states, exact_states)


@pytest.mark.parametrize(("width", "silu"), [(4, True), (3, False)])
def test_causal_conv(kernels, device, dtype, width, silu):
    x = torch.randn(NUM_TOKENS, 75).to(dtype)[:, 5:]
    weight, bias = torch.randn(70, width).to(dtype), torch.randn(70).to(dtype)

    def step(state, token):
        window = torch.cat([state, x[token, None].double()])
        total = (window * weight.T).sum(0)
        return window[1:], F.silu(total + bias) if silu else total

    def run(states):
        operands = (x.to(device), weight.to(device), bias.to(device) if silu else None)
        return kernels.recurrent.causal_conv(*operands, states, SEGMENTS, silu=silu)

    check(device, run, torch.randn(NUM_SLOTS, width - 1, 70).to(dtype), step)


@pytest.mark.parametrize("rule", ["delta", "delta by channel", "mamba2"])
def test_linear_attention(kernels, device, rule):
    is_delta = rule != "mamba2"
    queries, keys = torch.randn(2, NUM_TOKENS, 2, 9)
    values, beta = torch.randn(NUM_TOKENS, 4, 21), torch.rand(NUM_TOKENS, 4)
    log_decay = -0.2 * torch.rand(NUM_TOKENS, 4, 9 if "channel" in rule else 1)

    def by_head(vectors):
        vectors = vectors.double().repeat_interleave(2, 0)
        return (F.normalize(vectors, dim=1) if is_delta else vectors)[..., None]

    def step(state, token):
        key = by_head(keys[token])
        state = state * log_decay[token].double().exp()[..., None]
        value = values[token] - is_delta * (key * state).sum(1)
        state = state + key * (beta[token, :, None] * value)[:, None]
        return state, 0.3 * (by_head(queries[token]) * state).sum(1)

    def run(states):
        tensors = (each.to(device) for each in (queries, keys, values, log_decay, beta))
        inputs = LinearAttentionInputs(*tensors, is_delta, normalizes=is_delta, scale=0.3)
        return kernels.recurrent.linear_attention(inputs, states, SEGMENTS)

    check(device, run, torch.randn(NUM_SLOTS, 4, 9, 21), step)


def test_selective_scan(kernels, device):
    x, steps = torch.randn(NUM_TOKENS, 70), torch.rand(NUM_TOKENS, 70)
    a, (b, c) = -torch.rand(7, 70), torch.randn(2, NUM_TOKENS, 7)

    def step(state, token):
        state = (steps[token] * a.double()).exp() * state + b[token].outer(steps[token] * x[token])
        return state, c[token].double() @ state

    def run(states):
        inputs = ScanInputs(*(each.to(device) for each in (x, steps, a, b, c)))
        return kernels.recurrent.selective_scan(inputs, states, SEGMENTS)

    check(device, run, torch.randn(NUM_SLOTS, 7, 70), step)
