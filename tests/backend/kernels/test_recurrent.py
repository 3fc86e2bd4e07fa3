"""The kernels of recurrent and latent layers, in every build, against token loops in float64."""

import pytest
import torch
import torch.nn.functional as F

from outsize.backend.kernels.base import AttentionMetadata, ScoreParams
from outsize.backend.kernels.compiled import CompiledKernels
from outsize.backend.kernels.library import usable_builds
from outsize.backend.kernels.portable import PortableKernels
from outsize.backend.kernels.recurrent import (
    NO_SLOT,
    LinearAttentionInputs,
    ScanInputs,
    Segment,
    StateSegments,
)

BUILDS = usable_builds()
ROUNDING = {torch.float32: 5e-5, torch.bfloat16: 2**-7}
NUM_TOKENS = 110
# A new sequence that leaves a snapshot, one token in place, and a start from the snapshot.
SEGMENTS = StateSegments(
    [
        Segment(0, 70, NO_SLOT, 3),
        Segment(70, 72, 3, 0),
        Segment(72, 73, 1, 1),
        Segment(73, 110, 3, 2),
    ]
)
NUM_SLOTS = 5


@pytest.fixture(scope="module", params=[*BUILDS, "portable"])
def kernels(request):
    if request.param == "portable":
        return PortableKernels()
    return CompiledKernels(BUILDS[request.param], threads=3)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_rounds_to(got, exact):
    assert (got.double() - exact).abs().max() <= ROUNDING[got.dtype] * exact.abs().max()


def run_token_by_token(states, step):
    """Return the outputs and the final states. `step` takes a state and a token, and gives both."""
    states = states.double().clone()
    outputs = []
    for start, stop, source, target in SEGMENTS:
        state = torch.zeros_like(states[0]) if source == NO_SLOT else states[source]
        for token in range(start, stop):
            state, output = step(state, token)
            outputs.append(output)
        states[target] = state
    return torch.stack(outputs), states


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize(("num_channels", "width", "silu"), [(37, 4, True), (1100, 3, False)])
def test_causal_conv(kernels, dtype, num_channels, width, silu):
    x = torch.randn(NUM_TOKENS, num_channels + 5).to(dtype)[:, 5:]
    weight = torch.randn(num_channels, width).to(dtype)
    bias = torch.randn(num_channels).to(dtype) if silu else None
    states = torch.randn(NUM_SLOTS, width - 1, num_channels).to(dtype)

    def step(state, token):
        window = torch.cat([state, x[token, None].double()])
        total = (window * weight.T).sum(0)
        return window[1:], F.silu(total + bias) if silu else total

    exact, exact_states = run_token_by_token(states, step)
    out = kernels.recurrent.causal_conv(x, weight, bias, states, SEGMENTS, silu=silu)
    assert_rounds_to(out, exact)
    assert states.double().equal(exact_states)


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("rule", ["delta", "delta by channel", "mamba2"])
@pytest.mark.parametrize(("key_dim", "value_dim"), [(9, 21), (64, 128)])
def test_linear_attention(kernels, dtype, rule, key_dim, value_dim):
    is_delta_rule = rule != "mamba2"
    inputs = LinearAttentionInputs(
        queries=torch.randn(NUM_TOKENS, 2, key_dim).to(dtype),
        keys=torch.randn(NUM_TOKENS, 2, key_dim).to(dtype),
        values=torch.randn(NUM_TOKENS, 4, value_dim).to(dtype),
        log_decay=-0.2 * torch.rand(NUM_TOKENS, 4, key_dim if "channel" in rule else 1),
        beta=torch.rand(NUM_TOKENS, 4),
        is_delta_rule=is_delta_rule,
        normalizes=is_delta_rule,
        scale=0.3,
    )
    states = torch.randn(NUM_SLOTS, 4, key_dim, value_dim)

    def by_head(vectors):
        vectors = vectors.double().repeat_interleave(2, 0)
        return (F.normalize(vectors, dim=1) if is_delta_rule else vectors)[..., None]

    def step(state, token):
        key = by_head(inputs.keys[token])
        state = state * inputs.log_decay[token].double().exp()[..., None]
        value = inputs.values[token].double()
        if is_delta_rule:
            value = value - (key * state).sum(1)
        state = state + key * (inputs.beta[token, :, None] * value)[:, None]
        return state, 0.3 * (by_head(inputs.queries[token]) * state).sum(1)

    exact, exact_states = run_token_by_token(states, step)
    assert_rounds_to(kernels.recurrent.linear_attention(inputs, states, SEGMENTS), exact)
    assert_rounds_to(states, exact_states)


def test_selective_scan(kernels):
    num_channels = 150
    inputs = ScanInputs(
        x=torch.randn(NUM_TOKENS, num_channels),
        step=torch.rand(NUM_TOKENS, num_channels),
        a=-torch.rand(7, num_channels),
        b=torch.randn(NUM_TOKENS, 7),
        c=torch.randn(NUM_TOKENS, 7),
    )
    states = torch.randn(NUM_SLOTS, 7, num_channels)
    x, time_step, a, b, c = (tensor.double() for tensor in inputs)

    def step(state, token):
        state = (time_step[token] * a).exp() * state + b[token].outer(time_step[token] * x[token])
        return state, c[token] @ state

    exact, exact_states = run_token_by_token(states, step)
    assert_rounds_to(kernels.recurrent.selective_scan(inputs, states, SEGMENTS), exact)
    assert_rounds_to(states, exact_states)


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("num_tokens", [1, 5, 70])
@pytest.mark.parametrize("transposed", [False, True])
def test_matmul_heads(kernels, dtype, num_tokens, transposed):
    x = torch.randn(num_tokens, 3, 50).to(dtype)[..., :40]
    weights = torch.randn(3, 90, 72).to(dtype)
    weights = weights[:, :40].mT if transposed else weights[:, 18:, :40].contiguous()
    out = torch.zeros(num_tokens, 3, 80, dtype=dtype)
    kernels.matmul_heads(x, weights, out[..., :72])
    assert_rounds_to(out[..., :72], torch.einsum("thi,hoi->tho", x.double(), weights.double()))
    assert not out[..., 72:].any()


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("num_heads", [4, 16, 40])
def test_a_decoding_token_attends_to_many_latents(kernels, dtype, num_heads):
    """Its keys are shared among the threads, and its values are the starts of its keys."""
    keys = torch.randn(1, 1000, 72).to(dtype)
    values = keys[..., :64]
    queries = torch.randn(num_heads, 1, 72).to(dtype)
    slots = torch.randperm(1000, dtype=torch.int32)[None]
    first_key, last_key, starts = (torch.tensor(x, dtype=torch.int32) for x in ([7], [950], [0, 1]))
    metadata = AttentionMetadata(first_key, last_key, starts, slots, page_shift=0)
    log_sums = torch.empty(1, num_heads)

    out = kernels.attend(queries, keys, values, metadata, ScoreParams(0.2), log_sums)

    seen = keys[0, slots[0, 7:951]].double()
    scores = 0.2 * queries[:, 0].double() @ seen.T
    assert_rounds_to(out[0], scores.softmax(1) @ seen[:, :64])
    assert_rounds_to(log_sums[0], scores.logsumexp(1))
