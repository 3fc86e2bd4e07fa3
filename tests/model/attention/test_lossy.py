"""H2O and the int8 cache, against plain implementations inside transformers' own forward."""

import random

import pytest

import outsize
from outsize.errors import InputError
from outsize.planner.plan import Tier
from tests.model.attention.references import (
    CONTEXT,
    logits_of,
    logits_with_attention,
    plain_h2o,
    plain_int8,
)
from tests.support import parity
from tests.support.parity import Placement, Recorder

PROMPTS = [random.Random(length).choices(range(3, 250), k=length) for length in (300, 129, 40)]


@pytest.mark.parametrize("kv_keep", [0.25, 33])
@pytest.mark.parametrize(
    ("placement", "batch"),
    [
        (Placement(chunk_tokens=128), 1),
        (Placement((Tier.DISK,), 140, 3, kv_tiers=(Tier.DISK, Tier.RAM)), 3),
    ],
)
def test_h2o_matches_a_plain_one(llama, kv_keep, placement, batch):
    builder = parity.prepare(llama, context=CONTEXT, kv_keep=kv_keep)
    with parity.start(builder, placement, 3, batch) as engine:
        assert engine.scheduler.layout.kv.pools[None].num_pages <= 3 * batch  # not 10
        recorders = parity.run(engine, *(Recorder(prompt, 15) for prompt in PROMPTS))
    for recorder in recorders:
        kept_tokens = kv_keep if kv_keep > 1 else int(kv_keep * recorder.prompt_tokens)
        attention = plain_h2o(recorder.prompt_tokens, kept_tokens)
        parity.assert_close(recorder.logits, logits_with_attention(llama, attention, recorder))


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss"])
def test_h2o_is_exact_when_its_slots_hold_the_sequence(model_type, tiny_checkpoint):
    folder, references = tiny_checkpoint(model_type)
    parity.assert_batches(parity.prepare(folder, kv_keep=50), references, parity.RESIDENT)


@pytest.mark.parametrize("placement", [parity.RESIDENT, parity.LAYER_MAJOR])
def test_int8_matches_a_plain_one(llama, plain_llama, placement):
    with parity.start(parity.prepare(llama, context=CONTEXT, kv_dtype="int8"), placement) as engine:
        recorder = parity.run(engine, Recorder(PROMPTS[1]))
    plain = logits_with_attention(llama, plain_int8, recorder)
    exact = logits_of(plain_llama, recorder)
    # A value on the edge between two levels can round either way.
    assert (recorder.logits - plain).norm() < 0.3 * (plain - exact).norm() < 0.01 * exact.norm()


def test_both_together_stay_near_eviction_alone(llama):
    builder = parity.prepare(llama, kv_keep=20, kv_dtype="int8")
    with parity.start(builder, Placement(kv_tiers=(Tier.DISK, Tier.RAM))) as engine:
        recorder = parity.run(engine, Recorder(PROMPTS[2]))
    expected = logits_with_attention(llama, plain_h2o(40, 20), recorder)
    assert (recorder.logits - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("bloom", {"kv_dtype": "int8"}, "cache of their own"),
        ("minimax_m3_vl_text", {"kv_keep": 0.5}, "choose their own keys"),
        ("mpt", {"kv_evict": "h2o"}, "ALiBi"),
        ("gemma4_text", {"kv_keep": 0.5}, "share keys"),
    ],
)
def test_what_a_model_cannot_do_is_refused(model_type, options, message, tiny_checkpoint):
    with pytest.raises(InputError, match=message):
        outsize.plan(tiny_checkpoint(model_type).folder, **options)


@pytest.mark.parametrize("kv_keep", [0, 1, 1.5, "most", "-3", "0,4"])
def test_a_bad_amount_to_keep_is_refused(llama, kv_keep):
    with pytest.raises(InputError, match="--kv-keep is"):
        outsize.plan(llama, kv_keep=kv_keep)
