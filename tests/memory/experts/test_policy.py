"""The cache of experts misses less than an LRU for each layer, and a prompt does not flush it."""

import numpy as np
import pytest

from benchmarks.routing import count_misses
from outsize.memory.experts.policy import NO_SLOT, ExpertCachePolicy
from outsize.planner.plan import ExpertPool


def _trace(num_tokens=100, num_layers=32, num_experts=64, top_k=6):
    """Routers that favour some experts, and drift slowly from one token to the next."""
    random = np.random.default_rng(0)
    favour = random.normal(size=(num_layers, num_experts))
    drift = random.normal(size=favour.shape)
    tokens = []
    for _ in range(num_tokens):
        drift = 0.6 * drift + 0.8 * random.normal(size=favour.shape)
        tokens.append(np.argsort(-favour - drift)[:, :top_k].tolist())
    return tokens


@pytest.mark.parametrize("share", [0.1, 0.25, 0.5])
def test_it_misses_less_than_an_lru_for_each_layer(share):
    ours, theirs = count_misses(_trace(), num_experts=64, share=share)
    assert ours < theirs


def test_a_long_prompt_leaves_the_busy_experts_in_the_cache():
    policy = ExpertCachePolicy([64] * 4, [ExpertPool((0, 1, 2, 3), 1, 24)])
    policy.fill()
    busy = [3, 17, 40]
    steps = [(np.bincount(busy, minlength=64), 1)] * 20 + [(np.full(64, 96), 2048)]
    for counts, num_tokens in steps:
        for layer in range(4):
            policy.record(layer, counts, num_tokens)
            missing = policy.pin(layer, np.flatnonzero(counts).tolist())
            while missing:
                del missing[: len(policy.admit(layer, missing[:4]))]
                policy.is_pinned[:] = False
            policy.is_pinned[:] = False
    assert (policy.slots[:, busy] != NO_SLOT).all()
