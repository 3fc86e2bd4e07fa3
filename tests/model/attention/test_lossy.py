"""H2O and the int8 cache, against plain implementations inside transformers' own forward."""

import random

import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM

import outsize
from outsize.errors import InputError
from outsize.planner.kv import EVICTION_STEP
from outsize.planner.plan import Tier
from tests.support import parity, tiny
from tests.support.parity import Placement, Recorder

LONG = [random.Random(length).choices(range(3, 250), k=length) for length in (300, 129, 40)]
CONTEXT = 320


def with_attention(folder, function):
    AttentionInterface.register("reference", function)
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="reference").eval()


def attend(query, key, value, seen, scaling):
    """For [heads, tokens, dim], with `seen` for each head of keys. Returns the output and each key's weight."""
    group = len(query) // len(key)
    key, value, seen = (part.repeat_interleave(group, 0) for part in (key, value, seen))
    weights = (query @ key.mT * scaling).masked_fill(~seen, -torch.inf).softmax(-1)
    return (weights @ value).transpose(0, 1), weights.sum(1).unflatten(0, (-1, group)).sum(1)


def plain_h2o(prompt_tokens, keep):
    def attention(module, query, key, value, mask, scaling, **_):
        (query,), (key,), (value,), length = query, key, value, key.shape[2]
        stops = [
            *range(EVICTION_STEP, prompt_tokens, EVICTION_STEP),
            *range(prompt_tokens, length + 1),
        ]
        alive, received, outputs = (
            torch.ones(len(key), length, dtype=torch.bool),
            torch.zeros(len(key), length),
            [],
        )
        for start, stop in zip([0, *stops], stops, strict=False):
            causal = torch.arange(length) <= torch.arange(start, stop)[:, None]
            output, weights = attend(
                query[:, start:stop], key, value, causal & alive[:, None], scaling
            )
            outputs.append(output)
            received += weights
            for head in range(len(key)):
                older = [at for at in range(stop - (keep - keep // 2)) if alive[head, at]]
                older.sort(key=received[head].tolist().__getitem__, reverse=True)
                alive[head, older[keep // 2 :]] = False
        return torch.cat(outputs)[None], None

    return attention


def plain_int8(module, query, key, value, mask, scaling, **_):
    key, value = (
        (x / (scale := x.abs().amax(-1, keepdim=True) / 127)).round() * scale
        for x in (key[0], value[0])
    )
    causal = torch.ones(len(key), key.shape[1], key.shape[1], dtype=torch.bool).tril()
    return attend(query[0], key, value, causal, scaling)[0][None], None


@torch.no_grad()
def logits_of(model, recorder):
    return model(torch.tensor([recorder.token_ids[:-1]]), use_cache=False).logits[0]


@pytest.mark.parametrize("kv_keep", [0.25, 33])
@pytest.mark.parametrize(
    ("placement", "batch"),
    [
        (Placement(chunk_tokens=128), 1),
        (Placement((Tier.DISK,), 140, 3, kv_tiers=(Tier.DISK, Tier.RAM)), 3),
    ],
)
def test_h2o_matches_a_plain_one(llama, kv_keep, placement, batch):
    with parity.start(
        parity.prepare(llama, context=CONTEXT, kv_keep=kv_keep), placement, 3, batch
    ) as engine:
        assert (
            engine.scheduler.layout.kv.pools[None].num_pages <= 3 * batch
        )  # of 10 without eviction
        recorders = parity.run(engine, *(Recorder(prompt, 15) for prompt in LONG))
    for recorder in recorders:
        keep = kv_keep if kv_keep > 1 else int(kv_keep * recorder.prompt_tokens)
        parity.assert_close(
            recorder.logits,
            logits_of(with_attention(llama, plain_h2o(recorder.prompt_tokens, keep)), recorder),
        )


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss"])
def test_h2o_is_exact_when_its_slots_hold_the_sequence(model_type, tmp_path):
    model = tiny.save_tiny(model_type, tmp_path)
    references = [parity.reference(model, prompt) for prompt in parity.PROMPTS]
    parity.assert_batches(parity.prepare(tmp_path, kv_keep=50), references, parity.RESIDENT)


@pytest.mark.parametrize("placement", [parity.RESIDENT, parity.LAYER_MAJOR])
def test_int8_matches_a_plain_one(llama, plain_llama, placement):
    with parity.start(parity.prepare(llama, context=CONTEXT, kv_dtype="int8"), placement) as engine:
        recorder = parity.run(engine, Recorder(LONG[1]))
    plain, exact = (
        logits_of(with_attention(llama, plain_int8), recorder),
        logits_of(plain_llama, recorder),
    )
    # A value on the edge between two steps can round either way.
    assert (recorder.logits - plain).norm() < 0.3 * (plain - exact).norm() < 0.01 * exact.norm()


def test_both_together_stay_near_eviction_alone(llama):
    with parity.start(
        parity.prepare(llama, kv_keep=20, kv_dtype="int8"),
        Placement(kv_tiers=(Tier.DISK, Tier.RAM)),
    ) as engine:
        recorder = parity.run(engine, Recorder(LONG[2]))
    expected = logits_of(with_attention(llama, plain_h2o(40, 20)), recorder)
    assert (recorder.logits - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("qwen3_next", {"kv_dtype": "int8"}, "cache of their own"),
        ("mpt", {"kv_evict": "h2o"}, "ALiBi"),
        ("gemma4_text", {"kv_keep": 0.5}, "share keys"),
        *(
            ("llama", {"kv_keep": value}, "--kv-keep is")
            for value in (0, 1, 1.5, "most", "-3", "0,4")
        ),
    ],
)
def test_what_cannot_be_done_is_refused(model_type, options, message, tmp_path):
    tiny.save_tiny(model_type, tmp_path)
    with pytest.raises(InputError, match=message):
        outsize.plan(tmp_path, **options)
