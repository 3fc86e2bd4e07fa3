"""What a mixture of experts reads, beside what transformers' routers choose."""

from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from outsize.checkpoint.weight_files import WeightFiles
from outsize.errors import OutsizeError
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


@pytest.fixture(scope="module")
def builder(mixture):
    return parity.prepare(mixture.folder, draft="none")


@pytest.fixture(autouse=True)
def no_history(monkeypatch, tmp_path):
    monkeypatch.setattr("outsize.memory.experts.history._FOLDER", tmp_path)


def _decode(builder, placement, mixture, new_tokens=parity.NEW_TOKENS):
    """Return the experts that each forward step reads, as layers and numbers, part by part."""
    owners = {
        extent: (index, expert)
        for index, layer in enumerate(builder.setup.traced_model.expert_layers)
        for expert in range(layer.num_experts)
        for _, extent in (*layer.parts(expert), *layer.slabs(expert))
    }
    real_fetch = WeightFiles.fetch
    steps = []

    def fetch(files, extent, *args, **kwargs):
        if extent in owners:
            steps[-1].append(owners[extent])
        return real_fetch(files, extent, *args, **kwargs)

    recorder = Recorder(_PROMPT, new_tokens)
    with (
        parity.start(builder, placement) as engine,
        mock.patch.object(WeightFiles, "fetch", fetch),
    ):
        engine.add(recorder)
        while not engine.is_idle:
            steps.append([])
            engine.step()
    assert recorder.token_ids == mixture.token_ids[: len(recorder.token_ids)]
    return steps


def _chosen(mixture, position):
    by_layer = mixture.choices[:, position].tolist()
    return {(layer, expert) for layer, experts in enumerate(by_layer) for expert in experts}


@pytest.mark.parametrize("on_gpu", [False, True])
def test_with_no_cache_a_token_reads_only_its_own_experts(mixture, on_gpu):
    gpu = GpuDouble()
    with mock.patch("outsize.backend.rates.gpu_rates", return_value=[1e14, 1e12, 2e10]):
        builder = parity.prepare(mixture.folder, gpu=gpu if on_gpu else None, draft="none")
    with gpu:
        _, *steps = _decode(builder, parity.STREAMED, mixture)
    assert len(steps) == parity.NEW_TOKENS - 1
    for position, reads in enumerate(steps, start=len(_PROMPT)):
        assert set(reads) == _chosen(mixture, position)


@pytest.mark.parametrize("cpu_tokens", [0, 4])
@pytest.mark.parametrize("tiers", ["vram", "vram ram", "vram disk", "ram", "vram ram disk"])
def test_caches_beside_a_gpu_keep_the_answer(mixture, tiers, cpu_tokens):
    gpu = GpuDouble()
    with mock.patch("outsize.backend.rates.gpu_rates", return_value=[1e14, 1e12, 2e10]):
        builder = parity.prepare(mixture.folder, gpu=gpu, draft="none")
    placement = Placement(tuple(map(Tier, tiers.split())), cpu_tokens=cpu_tokens)
    with gpu:
        steps = _decode(builder, placement, mixture)
    assert any(steps) == (tiers not in ("vram", "ram"))


@pytest.mark.parametrize("num_slots", [2, 3, 9])
@pytest.mark.parametrize("is_native", [True, False])
def test_a_thrashing_cache_gives_the_very_logits_of_a_full_one(builder, num_slots, is_native):
    logits = []
    with mock.patch("outsize.model.loaded_experts.is_native", return_value=is_native):
        for placement in (parity.RESIDENT, Placement(expert_slots=num_slots)):
            with parity.start(builder, placement) as engine:
                logits.append(parity.run(engine, Recorder(_PROMPT)).logits)
    assert torch.equal(*logits)


def test_the_cache_keeps_what_comes_back_and_a_second_run_starts_with_it(mixture, builder):
    placement = Placement(expert_slots=32 * len(mixture.choices) // 2)
    first = _decode(builder, placement, mixture, _NEW_TOKENS)
    num_parts = builder.setup.traced_model.expert_layers[0].num_parts(0)
    num_chosen = 2 * len(mixture.choices) * (_NEW_TOKENS - 40)
    assert sum(map(len, first[40:])) / num_parts < 0.3 * num_chosen  # Chance would miss half.
    second = _decode(builder, placement, mixture, _NEW_TOKENS)
    assert sum(map(len, second[:20])) < 0.8 * sum(map(len, first[:20]))


def test_chunks_of_one_step_share_the_reads_of_a_layer(mixture, builder):
    placement = Placement(chunk_tokens=4, chunks_per_pass=3, expert_slots=32)
    with mock.patch("outsize.memory.experts.pipeline._MAX_READS_AHEAD", 0):
        prefill, *_ = _decode(builder, placement, mixture)
    num_parts = builder.setup.traced_model.expert_layers[0].num_parts(0)
    assert len(prefill) == num_parts * len(set(prefill)) > 0


def test_a_failed_read_ends_one_answer_and_leaves_the_cache_sound(mixture, builder):
    with parity.start(builder, Placement(expert_slots=9)) as engine:
        engine.add(Recorder(_PROMPT))
        engine.step()
        with (
            mock.patch.object(WeightFiles, "fetch", side_effect=OutsizeError("no disk")),
            pytest.raises(OutsizeError, match="no disk"),
        ):
            engine.step()
        answer = parity.run(engine, Recorder(_PROMPT))
    assert answer.token_ids == mixture.token_ids[: len(answer.token_ids)]


def test_resident_experts_can_be_given_up_midway(mixture, builder):
    with parity.start(builder, parity.RESIDENT) as engine:
        recorder = Recorder(_PROMPT, 20)
        engine.add(recorder)
        for _ in range(8):
            engine.step()
        assert engine.runner.inference_model.recorded_steps.num_replays > 0
        assert engine.runner.shed(builder.setup.traced_model.weights_bytes // 2) > 0
        parity.run(engine)
        assert engine.runner.experts.counts.num_missed > 0
    assert recorder.token_ids == mixture.token_ids[: len(recorder.token_ids)]


@pytest.mark.parametrize("has_async_reads", [True, False])
def test_large_experts_are_read_directly_and_the_result_counts_them(tmp_path, has_async_reads):
    folder = tmp_path / "model"
    model = tiny.save_tiny("qwen3_moe", folder, num_experts=8, moe_intermediate_size=512)
    builder = parity.prepare(folder, draft="none")
    expert_bytes = sum(builder.setup.traced_model.expert_layers[0].part_bytes)
    with (
        mock.patch.dict("outsize.checkpoint.async_reads._SYSCALLS", clear=not has_async_reads),
        mock.patch("outsize.memory.experts.pipeline._MAX_READS_AHEAD", 0),
        parity.start(builder, Placement(expert_slots=6)) as engine,
    ):
        parity.assert_matches(
            parity.run(engine, Recorder(_PROMPT)), parity.reference(model, _PROMPT)
        )
        counts = engine.runner.experts.counts
        assert 0 < counts.num_missed < counts.num_needed
        assert engine.bytes_read() == counts.num_missed * expert_bytes
