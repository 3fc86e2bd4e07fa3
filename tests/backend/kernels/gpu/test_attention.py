"""Attention in Triton, against float64."""

import itertools

import pytest
import torch

from outsize.backend.kernels.base import AttentionMetadata, ScoreParams
from outsize.backend.kernels.gpu import TritonKernels
from tests.support.triton import ROUNDING, assert_rounds_to

MIXED = [range(70, 71), range(0, 35), range(61, 64), range(0, 1)]
DECODING = [range(130, 131), range(0, 1), range(63, 64), range(64, 65)]


def check(
    device,
    dtype,
    spans,
    heads=4,
    kv_heads=2,
    key_dim=64,
    value_dim=64,
    window=None,
    softcap=None,
    alibi=False,
):
    """Attention and the tally over shuffled pages, whose unused slots hold NaN.

    Returns the verdicts.
    """
    torch.manual_seed(0)
    num_pages = max(span.stop for span in spans) // 32 + 1
    pages, tiers = (torch.randperm(num_pages * len(spans)).view(-1, num_pages).int() for _ in "ab")
    cells = torch.randn(32 * pages.numel(), kv_heads, key_dim + value_dim).to(dtype)
    for own, span in zip(pages, spans, strict=True):
        cells[slots_of(own)[span.stop :]] = torch.nan
    last = torch.tensor([position for span in spans for position in span]).int()
    first = (last - (window or 1 << 20) + 1).clamp(min=0)
    starts = torch.tensor([0, *itertools.accumulate(map(len, spans))]).int()
    queries, slopes = (
        torch.randn(len(last), heads, key_dim).to(dtype).transpose(0, 1),
        torch.rand(heads),
    )

    kernels, metadata = TritonKernels(), AttentionMetadata(first, last, starts, pages, 5)
    score_params = ScoreParams(key_dim**-0.5, softcap, slopes.to(device) if alibi else None)
    keys, values = cells.to(device).transpose(0, 1).split([key_dim, value_dim], 2)
    log_sums = torch.full((len(last), heads), torch.nan, device=device)
    totals = torch.ones(keys.shape[:2], device=device)
    out = kernels.attend(queries.to(device), keys, values, metadata, score_params, log_sums)
    kernels.attention.add_key_weights(
        queries.to(device), keys, metadata, score_params, log_sums, totals, tiers
    )
    assert kernels.attend(queries.to(device), keys, values, metadata, score_params).allclose(
        out, atol=4 * ROUNDING[dtype]
    )

    expected_totals = torch.ones(totals.shape, dtype=torch.float64)
    for own, home, span, start in zip(pages, tiers, spans, starts.tolist(), strict=False):
        rows, numbers = slice(start, start + len(span)), torch.arange(span.stop)
        seen = (
            cells[slots_of(own)[: span.stop]]
            .double()
            .transpose(0, 1)
            .repeat_interleave(heads // kv_heads, 0)
        )
        scores, behind = (
            queries[:, rows].double() @ seen[..., :key_dim].mT * score_params.scale,
            last[rows, None] - numbers,
        )
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        scores = scores - slopes[:, None, None] * behind if alibi else scores
        scores = scores.masked_fill((behind < 0) | (numbers < first[rows, None]), -torch.inf)
        assert_rounds_to(out[rows], (scores.softmax(-1) @ seen[..., key_dim:]).transpose(0, 1))
        assert_rounds_to(log_sums[rows], scores.logsumexp(-1).T)
        expected_totals[:, slots_of(home)[: span.stop]] += (
            scores.softmax(-1).view(kv_heads, -1, span.stop).sum(1)
        )
    assert_rounds_to(totals, expected_totals)
    return kernels.launcher.verdicts


def slots_of(pages):
    return (32 * pages[:, None] + torch.arange(32)).flatten()


@pytest.mark.parametrize(
    ("spans", "shape"),
    [
        (MIXED, {}),
        (DECODING, {"key_dim": 128, "value_dim": 128}),
        (MIXED, {"heads": 6, "key_dim": 24, "value_dim": 40, "window": 19, "softcap": 2.0}),
        (
            MIXED,
            {"heads": 5, "kv_heads": 1, "key_dim": 13, "value_dim": 7, "window": 70, "alibi": True},
        ),
        (MIXED[2:], {"heads": 2, "key_dim": 256, "value_dim": 256, "softcap": 50.0}),
    ],
)
def test_attention_and_its_tally(device, dtype, spans, shape):
    assert check(device, dtype, spans, **shape) == {"attention": None, "eviction": None}


@pytest.mark.parametrize("window", [None, 200])
def test_a_long_context_is_shared_out(device, window):
    verdicts = check(device, torch.float32, [range(400, 403), range(5, 6)], window=window)
    assert verdicts["attention"] is None


def test_latent_attention_has_keys_of_two_parts(device):
    shape = {"heads": 20, "kv_heads": 1, "key_dim": 576, "value_dim": 512}
    assert check(device, torch.float16, DECODING, **shape) == {"attention": None}


def test_still_wider_heads_take_the_portable_kernels():
    assert check("cpu", torch.float32, DECODING, key_dim=1024, value_dim=1024) == {}
