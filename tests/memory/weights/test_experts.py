"""What a mixture of experts reads, beside what transformers' routers choose."""

from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from outsize.checkpoint.weight_files import WeightFiles
from outsize.planner.plan import Tier
from tests.support import parity, tiny
from tests.support.gpu_double import GpuDouble
from tests.support.parity import Placement, Recorder

_PROMPT = parity.PROMPTS[2]
_NEW_TOKENS = 80


class Mixture(NamedTuple):
    folder: Path
    token_ids: list[int]
    """The prompt, and transformers' greedy answer."""
    choices: torch.Tensor
    """[layers, tokens, 2]: the experts of those tokens."""


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    model = tiny.save_tiny("qwen3_moe", folder, num_experts=32, use_sliding_window=False)
    ids = model.generate(
        torch.tensor([_PROMPT]), max_new_tokens=_NEW_TOKENS, do_sample=False, eos_token_id=None
    )
    router_logits = torch.stack(model(ids, output_router_logits=True).router_logits)
    return Mixture(folder, ids[0].tolist(), router_logits.topk(2).indices)


def _expert_reads(builder, placement, recorder):
    """Return the slabs of experts that each forward step after the prompt's reads."""
    shares = builder.setup.traced_model.shares
    real_fetch = WeightFiles.fetch
    steps = [[]]

    def fetch(files, slab, *args, **kwargs):
        if shares[slab] < 1:
            steps[-1].append(slab)
        return real_fetch(files, slab, *args, **kwargs)

    with (
        mock.patch.object(WeightFiles, "fetch", fetch),
        parity.start(builder, placement) as engine,
    ):
        engine.add(recorder)
        engine.step()
        while not engine.is_idle:
            steps.append([])
            engine.step()
    return steps[1:]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_token_reads_only_its_own_experts(mixture, on_gpu):
    gpu = GpuDouble()
    with mock.patch("outsize.backend.rates.gpu_rates", return_value=[1e14, 1e12, 2e10]):
        builder = parity.prepare(mixture.folder, gpu=gpu if on_gpu else None)
    matrices = builder.setup.traced_model.matrices
    recorder = Recorder(_PROMPT)
    with gpu:
        steps = _expert_reads(builder, parity.STREAMED, recorder)
    assert recorder.token_ids == mixture.token_ids[: len(recorder.token_ids)]
    assert len(steps) == parity.NEW_TOKENS - 1
    for position, slabs in enumerate(steps, start=len(_PROMPT)):
        needed = []
        for layer, experts in enumerate(mixture.choices[:, position].tolist()):
            for name in ("gate_up_proj", "down_proj"):
                stack = matrices[f"model.layers.{layer}.mlp.experts.{name}"]
                needed += [slab for expert in experts for slab in stack[expert].slabs]
        assert len(slabs) == len(needed)
        assert set(slabs) == set(needed)


def test_the_busiest_experts_become_resident(mixture):
    builder = parity.prepare(mixture.folder)
    half_on_disk = Placement(tiers=(Tier.DISK, Tier.RAM))
    recorder = Recorder(_PROMPT, _NEW_TOKENS)
    swapping = _expert_reads(builder, half_on_disk, recorder)
    with mock.patch("outsize.memory.weights.expert_cache_policy._STEPS_PER_REVIEW", 1000):
        fixed = _expert_reads(builder, half_on_disk, Recorder(_PROMPT, _NEW_TOKENS))
    assert recorder.token_ids == mixture.token_ids
    assert sum(map(len, swapping[40:])) < 0.6 * sum(map(len, fixed[40:]))
