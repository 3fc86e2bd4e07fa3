"""Blocks that keep their matmuls' outputs, against the same blocks recomputed."""

from dataclasses import replace

import pytest

from outsize.planner.plan import Tier
from outsize.train.linear_ops import LinearOps
from outsize.train.offload import layerwise_pass
from outsize.train.planning import plan_training
from tests.support import training
from tests.support.marks import slow


@pytest.fixture(autouse=True)
def tiny_matmuls_are_kept(monkeypatch):
    monkeypatch.setattr(layerwise_pass, "_MIN_KEPT_MATMUL_INPUTS", 8)


@pytest.mark.parametrize(
    "case",
    [
        ("qwen3_moe", "experts"),
        *slow(("gpt2", ""), ("gpt_oss", ""), ("qwen3_5_moe_text", "lora"), ("opt", "")),
    ],
    ids="-".join,
)
def test_the_weights_are_the_same_and_the_planned_matmuls_are_spared(case, tmp_path, monkeypatch):
    model_type, mode = case
    training.save_tiny(model_type, tmp_path / "model")
    setup = training.prepare(tmp_path / "model", **training.MODES.get(mode, {}))
    linear = LinearOps.linear
    flops = []

    def count_flops(self, x, weight, *args, **kwargs):
        flops[-1] += 2 * len(x) * weight.numel()
        return linear(self, x, weight, *args, **kwargs)

    monkeypatch.setattr(LinearOps, "linear", count_flops)
    outcomes = []
    for keeps_outputs in (False, True):
        flops.append(0)
        placement = replace(training.ON_DISK, keeps_outputs=keeps_outputs)
        with training.start(setup, placement) as run:
            outcomes.append(training.train(run, setup, 2, tmp_path / str(keeps_outputs)))
    recomputed, kept = outcomes
    assert kept.losses == recomputed.losses
    assert all(kept.weights[name].equal(values) for name, values in recomputed.weights.items())

    num_tokens = sum(input_ids.numel() for input_ids, _ in training.batches(2))
    planned_flops = num_tokens * setup.trace(setup.seq_len).shapes.keepable_flops_per_token
    assert flops[0] - flops[1] == pytest.approx(planned_flops, rel=0.05)


def test_outputs_are_kept_only_where_there_is_room(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 2048}
    training.save_tiny("llama", tmp_path / "model", **sizes)
    setup = training.prepare(tmp_path / "model", lora=4).with_sizes(seq_len=128)
    roomy = plan_training(setup)
    assert roomy.layout.keeps_outputs
    assert {part.tier for part in roomy.parts} == {Tier.RAM}
    tight = plan_training(setup.with_options(replace(setup.options, ram=1)))
    assert not tight.layout.keeps_outputs
