import os

import pytest

from outsize.errors import OutsizeError
from outsize.planner.plan import Tier
from outsize.utils import host_limits
from tests.support import parity, tiny
from tests.support.parity import PROMPTS, Placement, Recorder


def streamed_bytes(builder):
    traced_model = builder.setup.traced_model
    return sum(each.num_bytes for each in (*traced_model.cycle, *traced_model.expert_layers))


def test_layer_major_prefill_reads_the_weights_once(llama):
    builder, reads = parity.prepare(llama), {}
    for chunks_per_pass in (1, 5):
        with parity.start(builder, Placement((Tier.DISK,), 9, chunks_per_pass)) as engine:
            parity.run(engine, Recorder(PROMPTS[1], 1, first_logit=-1))
            reads[engine.runner.executor.num_steps] = engine.runner.bytes_read() / streamed_bytes(
                builder
            )
    assert 1 <= reads[1] < 1.5 and reads[5] > 4


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text", "deepseek_v3"])
def test_sequences_share_each_read_of_the_weights(model_type, tmp_path):
    tiny.save_tiny(model_type, tmp_path)
    builder = parity.prepare(tmp_path)
    with parity.start(builder, parity.STREAMED, rows=8) as engine:
        parity.run(engine, *(Recorder([token, 4, 9]) for token in range(10, 18)))
        assert engine.runner.executor.num_steps == parity.NEW_TOKENS
        assert engine.runner.bytes_read() < 1.2 * parity.NEW_TOKENS * streamed_bytes(builder)


def test_experts_that_no_token_chose_are_not_read(tmp_path):
    tiny.save_tiny("mixtral", tmp_path, num_local_experts=32)
    builder = parity.prepare(tmp_path)
    with parity.start(builder, parity.STREAMED) as engine:
        parity.run(engine, Recorder([5], 1))
        assert engine.runner.bytes_read() < 0.3 * streamed_bytes(builder)


@pytest.mark.parametrize("io", ["direct", "cached"])
def test_a_read_error_names_the_file(copy_of_llama, io):
    with parity.start(parity.prepare(copy_of_llama), Placement((Tier.DISK,), io=io)) as engine:
        parity.run(engine, Recorder(PROMPTS[2]))
        os.truncate(copy_of_llama / "model.safetensors", 300_000)
        with pytest.raises(OutsizeError, match=r"model\.safetensors was changed"):
            parity.run(engine, Recorder([5]))


def test_resident_weights_are_shed_when_others_take_the_ram(
    llama, llama_references, monkeypatch, caplog
):
    builder = parity.prepare(llama)
    with parity.start(builder, parity.RESIDENT) as engine:
        parity.run(engine, Recorder(PROMPTS[2]))
        monkeypatch.setattr(host_limits, "ram_total_and_available", lambda: (1 << 30, 0))
        engine._headroom_checked_at -= 10
        parity.assert_matches(parity.run(engine, Recorder(PROMPTS[0])), llama_references[0])
        assert (
            engine.runner.bytes_read() > 5 * streamed_bytes(builder)
            and "RAM is running out" in caplog.text
        )
