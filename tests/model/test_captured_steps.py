"""Whole models on the Triton kernels, with their decode steps replayed as graphs."""

import pytest

from outsize.backend.kernels.gpu import uploads
from outsize.planner.plan import Tier
from tests.support import parity, tiny
from tests.support.parity import Placement, Recorder

IN_VRAM = Placement((Tier.VRAM,))
PROMPT = parity.PROMPTS[2][:5]


def prepare(model_type, folder, gpu):
    """Return the builder, and transformers' answer to `PROMPT`."""
    reference = parity.reference(tiny.save_tiny(model_type, folder), PROMPT)
    return parity.prepare(folder, gpu=gpu.accelerator, slab_bytes=1 << 20), reference


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2", "qwen3_5_text", "mamba2"])
def test_replayed_steps_match_transformers(triton_gpu, model_type, tmp_path):
    builder, reference = prepare(model_type, tmp_path, triton_gpu)
    with triton_gpu.running(), parity.start(builder, IN_VRAM) as engine:
        parity.assert_matches(parity.run(engine, Recorder(PROMPT)), reference)
        steps = engine.runner.inference_model.recorded_steps
        assert (steps.obstacles, steps.num_replays) == ({}, parity.NEW_TOKENS - 3)


def test_a_graph_serves_new_sequences_until_its_tables_outgrow_it(
    triton_gpu,
    llama,
    plain_llama,
    monkeypatch,
):
    monkeypatch.setattr(uploads, "_ROOM_STEP_BYTES", 16)
    monkeypatch.setattr(uploads, "_GROWTH", 1)
    builder = parity.prepare(llama, gpu=triton_gpu.accelerator, slab_bytes=1 << 20, context=256)
    with triton_gpu.running(), parity.start(builder, IN_VRAM) as engine:
        steps = engine.runner.inference_model.recorded_steps
        replays = []
        for prompt in (PROMPT, PROMPT[::-1], parity.PROMPTS[0] * 3):
            recorder = parity.run(engine, Recorder(prompt, first_logit=-1))
            parity.assert_matches(recorder, parity.reference(plain_llama, prompt))
            replays.append(steps.num_replays)
    assert replays == [3, 3 + 5, 3 + 5 + 4]


def test_a_failed_capture_changes_no_token(triton_gpu, tmp_path, monkeypatch):
    def refuse():
        raise RuntimeError("operation not permitted when stream is capturing")

    builder, reference = prepare("llama", tmp_path, triton_gpu)
    monkeypatch.setattr(triton_gpu.accelerator, "begin_graph", refuse)
    with (
        triton_gpu.running(),
        parity.start(builder, IN_VRAM) as engine,
        pytest.warns(UserWarning, match="CUDA graphs cannot be used.*not permitted"),
    ):
        parity.assert_matches(parity.run(engine, Recorder(PROMPT)), reference)


def test_a_forward_that_reads_its_positions_is_not_captured(triton_gpu, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tiny.save_tiny("llama", tmp_path, rope_parameters=rope, max_position_embeddings=8)
    reference = parity.reference(model, PROMPT)
    builder = parity.prepare(tmp_path, gpu=triton_gpu.accelerator, slab_bytes=1 << 20, context=16)
    with triton_gpu.running(), parity.start(builder, IN_VRAM) as engine:
        parity.assert_matches(parity.run(engine, Recorder(PROMPT)), reference)
        steps = engine.runner.inference_model.recorded_steps
        assert steps.obstacles and not steps.num_replays
