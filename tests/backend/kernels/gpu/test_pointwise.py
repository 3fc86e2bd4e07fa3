"""The small Triton kernels, against float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from outsize.backend.kernels.library import RotationArgs
from outsize.backend.kernels.native_experts import RouterArgs
from tests.support.triton import assert_rounds_to


@pytest.mark.parametrize("is_gated", [False, True])
def test_a_norm_of_strided_heads(kernels, device, dtype, is_gated):
    x = torch.randn(1, 3, 2, 80).to(device, dtype)[..., :40]
    weight, gate = torch.randn(40).to(device, dtype), torch.randn(x.shape).to(device, dtype)
    out = kernels.pointwise.rms_norm(x, weight, 0.5, 1.0, gate if is_gated else None)
    exact = x.double() / (x.double().square().mean(-1, True) + 0.5).sqrt() * (weight.double() + 1)
    assert_rounds_to(out, (exact * F.silu(gate.double()) if is_gated else exact).cpu())


def test_a_gate(kernels, device, dtype):
    gate, up = torch.randn(2, 3, 500).to(dtype)
    exact = F.silu(gate.double()) * up.double()
    assert_rounds_to(kernels.pointwise.silu_gate(gate.to(device), up.to(device)), exact)


@pytest.mark.parametrize(("reads", "writes"), list(itertools.product((0, 1), repeat=2)))
def test_rope_multiplies_pairs_as_complex_numbers(kernels, device, reads, writes):
    heads = [torch.randn(1, 3, count, 32).transpose(1, 2) for count in (4, 2)]
    angles = torch.randn(1, 3, 6)
    cos, sin = (each.repeat(1, 1, 2).to(device) for each in (angles.cos(), angles.sin()))
    rotation = RotationArgs(6, reads, writes, 6, 12)
    outs = kernels.pointwise.rotate_both(*(x.to(device) for x in heads), cos, sin, rotation)
    for x, out in zip(heads, outs, strict=True):
        turned = x[..., :12].double()
        parts = (turned[..., ::2], turned[..., 1::2]) if reads else turned.chunk(2, -1)
        pairs = torch.view_as_real(torch.complex(*parts) * torch.exp(1j * angles.double()))
        turned = (pairs if writes else pairs.mT).flatten(-2)
        assert_rounds_to(out, torch.cat([turned, x[..., 12:]], -1))


@pytest.mark.parametrize("normalizes", [0, 1])
def test_a_softmax_router_prefers_the_first_of_equals(kernels, device, normalizes):
    logits = torch.randn(5, 12).round()
    args = RouterArgs(None, 12, 3, 0, 1, 1, normalizes, 1.0)
    weights, choices = kernels.pointwise.route(logits.to(device), args, None, torch.float32)
    assert choices.tolist() == [
        sorted(range(12), key=lambda expert: -row[expert])[:3] for row in logits.tolist()
    ]
    exact = logits.double().softmax(-1).topk(3).values
    assert_rounds_to(weights, exact / exact.sum(-1, True) if normalizes else exact)


def test_a_router_with_groups_and_a_bias(kernels, device):
    logits, bias = torch.randn(6, 24), torch.randn(24) - 1
    args = RouterArgs(None, 24, 5, 1, 6, 2, 1, 2.5)
    weights, choices = kernels.pointwise.route(
        logits.to(device), args, bias.to(device), torch.float32
    )
    for scores, own_weights, own in zip(logits.double().sigmoid(), weights, choices, strict=True):
        ranks = (scores + bias).tolist()
        groups = [range(first, first + 4) for first in range(0, 24, 4)]
        groups.sort(key=lambda group: -sum(sorted(ranks[expert] for expert in group)[-2:]))
        best = sorted([*groups[0], *groups[1]], key=lambda expert: -ranks[expert])[:5]
        assert own.tolist() == best
        assert_rounds_to(own_weights, 2.5 * scores[best] / scores[best].sum())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_logits_still_choose_experts_that_exist(kernels, device):
    logits = torch.randn(2, 12, device=device)
    logits[1] = torch.nan
    args = RouterArgs(None, 12, 3, 0, 1, 1, 1, 1.0)
    weights, choices = kernels.pointwise.route(logits, args, None, torch.float32)
    assert choices[1].tolist() == [0, 1, 2] and weights[1].isnan().all()


def test_keys_and_values_reach_their_slots(kernels, device):
    keys, values = (torch.randn(3, 2, dim, device=device).transpose(0, 1) for dim in (24, 16))
    cached_keys, cached_values = (torch.zeros(2, 9, dim, device=device) for dim in (24, 16))
    slots = torch.tensor([7, 0, 4], device=device)
    kernels.pointwise.store_kv(keys, values, cached_keys, cached_values, slots)
    for cached, new in ((cached_keys, keys), (cached_values, values)):
        assert cached[:, [7, 0, 4]].equal(new) and cached.count_nonzero() == new.numel()


def test_the_best_token_is_the_first_largest_and_finite(kernels, device):
    logits = torch.randn(5, 9000)
    logits[0, [8200, 77, 8269]] = 9
    logits[1, 8999] = 9
    logits[2, 5], logits[3, 8500], logits[4] = torch.nan, torch.inf, -torch.inf
    assert kernels.pointwise.best_tokens(logits.to(device)).tolist() == [77, 8999, -1, -1, -1]
