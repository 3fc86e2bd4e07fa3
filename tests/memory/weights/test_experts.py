"""What a mixture of experts reads, beside what transformers' routers choose."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from outsize.checkpoint.weight_files import WeightFiles
from outsize.planner.plan import Tier
from tests.support import parity, tiny
from tests.support.gpu_double import GpuDouble
from tests.support.parity import Placement, Recorder

_PROMPT = parity.PROMPTS[2]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """The folder, a greedy sequence, and the experts of its tokens as [layers, tokens, 2]."""
    folder = tmp_path_factory.mktemp("mixture")
    model = tiny.save_tiny("qwen3_moe", folder, num_experts=32, use_sliding_window=False)
    ids = model.generate(
        torch.tensor([_PROMPT]), max_new_tokens=80, do_sample=False, eos_token_id=None
    )
    return (
        folder,
        ids[0].tolist(),
        torch.stack(model(ids, output_router_logits=True).router_logits).topk(2).indices,
    )


def _expert_reads(builder, placement, recorder):
    """The slabs of experts that each pass after the prompt's reads."""
    shares, passes = builder.setup.traced_model.shares, []
    watching = mock.patch.object(WeightFiles, "fetch", autospec=True, side_effect=WeightFiles.fetch)
    with watching as fetch, parity.start(builder, placement) as engine:
        engine.add(recorder)
        while not engine.is_idle:
            fetch.reset_mock()
            engine.step()
            passes.append(
                [call.args[1] for call in fetch.call_args_list if shares[call.args[1]] < 1]
            )
    return passes[1:]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_token_reads_only_its_own_experts(mixture, on_gpu):
    (folder, ids, choices), gpu = mixture, GpuDouble()
    with mock.patch("outsize.backend.rates.gpu_rates", return_value=[1e14, 1e12, 2e10]):
        builder = parity.prepare(folder, gpu=gpu if on_gpu else None)
    matrices = builder.setup.traced_model.matrices
    with gpu:
        passes = _expert_reads(builder, parity.STREAMED, recorder := Recorder(_PROMPT))
    assert recorder.token_ids == ids[: len(recorder.token_ids)]
    for position, slabs in enumerate(passes, len(_PROMPT)):
        needed = [
            slab
            for layer, experts in enumerate(choices[:, position].tolist())
            for name in ("gate_up_proj", "down_proj")
            for expert in experts
            for slab in matrices[f"model.layers.{layer}.mlp.experts.{name}"][expert].slabs
        ]
        assert len(slabs) == len(needed) and set(slabs) == set(needed)


def test_the_busiest_experts_become_resident(mixture):
    folder, ids, _ = mixture
    builder, half = parity.prepare(folder), replace(Placement(), tiers=(Tier.DISK, Tier.RAM))
    adapting = _expert_reads(builder, half, recorder := Recorder(_PROMPT, 80))
    with mock.patch("outsize.memory.weights.expert_cache_policy._REVIEW_PASSES", 1000):
        fixed = _expert_reads(builder, half, Recorder(_PROMPT, 80))
    assert recorder.token_ids == ids
    assert sum(map(len, adapting[40:])) < 0.6 * sum(map(len, fixed[40:]))
