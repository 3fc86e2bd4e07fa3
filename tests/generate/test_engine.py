import os

import pytest
import torch

from outsize.errors import OutsizeError
from outsize.hardware import limits
from outsize.planner.plan import Tier
from tests import parity, tiny
from tests.parity import PROMPTS, Placement


def streamed_bytes(preparation):
    return sum(slab.num_bytes for slab in preparation.blueprint.cycle)


def test_layer_major_prefill_reads_the_weights_once(llama):
    preparation = parity.prepare(llama)
    plan, reads = preparation.plan(), {}
    for chunks_per_pass in (1, 5):
        with parity.start(preparation, plan, Placement((Tier.DISK,), 9, chunks_per_pass)) as engine:
            engine.logits(PROMPTS[1])
            reads[engine.passes] = engine.bytes_read / streamed_bytes(preparation)
    assert 1 <= reads[1] < 1.5 and reads[5] > 4


def test_experts_that_no_token_chose_are_not_read(tmp_path):
    tiny.save_tiny("mixtral", tmp_path, num_local_experts=32)
    preparation = parity.prepare(tmp_path)
    with parity.start(preparation, preparation.plan(), parity.STREAMED) as engine:
        engine.logits([5])
        assert engine.bytes_read < 0.3 * streamed_bytes(preparation)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_next", "phi3"])
def test_a_shared_prefix_is_reused_only_where_that_is_exact(model_type, tmp_path):
    model, preparation = tiny.save_tiny(model_type, tmp_path), parity.prepare(tmp_path)
    with parity.start(preparation, preparation.plan(), Placement(chunk_tokens=10)) as engine:
        for prompt in (PROMPTS[0], PROMPTS[0] + PROMPTS[2], PROMPTS[0][:30] + PROMPTS[2][:5], PROMPTS[0][:30]):
            parity.assert_close(engine.logits(prompt), model(torch.tensor([prompt])).logits[0, -1:].detach())
        assert engine.passes == {"llama": 4 + 2 + 1 + 1, "qwen3_next": 4 + 2 + 4 + 3, "phi3": 4 + 5 + 4 + 3}[model_type]


@pytest.mark.parametrize("io", ["direct", "cached"])
def test_a_read_error_names_the_file(copy_of_llama, io):
    preparation = parity.prepare(copy_of_llama)
    with parity.start(preparation, preparation.plan(), Placement((Tier.DISK,), io=io)) as engine:
        engine.logits(PROMPTS[2])
        os.truncate(copy_of_llama / "model.safetensors", 300_000)
        with pytest.raises(OutsizeError, match=r"Cannot read .*model\.safetensors"):
            engine.logits([*PROMPTS[2], 5])


def test_resident_weights_are_shed_when_others_take_the_ram(llama, llama_references, monkeypatch, caplog):
    preparation = parity.prepare(llama)
    with parity.start(preparation, preparation.plan(), parity.RESIDENT) as engine:
        engine.logits(PROMPTS[2])
        monkeypatch.setattr(limits, "ram_total_and_available", lambda: (1 << 30, 0))
        engine._checked_at -= 10
        parity.assert_close(parity.greedy(engine, PROMPTS[0])[1], llama_references[0][1])
        assert engine.bytes_read > 5 * streamed_bytes(preparation) and "RAM is running out" in caplog.text
