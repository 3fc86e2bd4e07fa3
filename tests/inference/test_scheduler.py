"""Whatever shares its passes, and wherever its cache lives, a sequence gets what transformers gives
it alone.
"""

import random
from unittest import mock

import pytest

from outsize.errors import OutsizeError
from outsize.inference.request_factory import make_request
from outsize.inference.sampling_params import SamplingParams
from outsize.planner.plan import Tier
from tests.support import parity, tiny
from tests.support.parity import PROMPTS, Placement, Recorder

ON_DISK = (Tier.DISK,)


def check(model, recorders):
    for recorder in recorders:
        parity.assert_matches(
            recorder, parity.reference(model, recorder.token_ids[: recorder.prompt_tokens])
        )


def last_only(prompt):
    return Recorder(prompt, first_logit=-1)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "mpt", "qwen3_next"])
@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_prompts_in_any_layout(model_type, seed, tmp_path):
    draw, model = random.Random(seed), tiny.save_tiny(model_type, tmp_path)
    stems = [draw.choices(range(3, 140), k=70) for _ in range(2)]
    prompts = [
        draw.choice(stems)[: draw.randint(0, 70)]
        + draw.choices(range(3, 140), k=draw.randint(1, 15))
        for _ in range(9)
    ]
    kv_tiers = [(Tier.RAM,), ON_DISK, (Tier.RAM, Tier.DISK)][seed]
    placement = Placement(
        (Tier.DISK, Tier.RAM),
        draw.randint(10, 40),
        1 + seed,
        ["direct", "cached"][seed % 2],
        kv_tiers,
    )
    with parity.start(
        parity.prepare(tmp_path), placement, rows=9, batch=draw.randint(2, 5)
    ) as engine:
        check(model, parity.run(engine, *map(last_only, prompts)))


@pytest.mark.parametrize(
    ("model_type", "tokens_saved"), [("llama", 5 * 64), ("qwen3_next", 4 * 64), ("phi3", 0)]
)
@pytest.mark.parametrize("kv_tiers", [(Tier.RAM,), ON_DISK])
def test_an_equal_prefix_is_computed_once_where_that_is_exact(
    model_type, tokens_saved, kv_tiers, tmp_path
):
    """Pages are shared whole.

    A recurrent model's snapshot comes from the second prompt. Long RoPE allows neither.
    """
    model, stem = tiny.save_tiny(model_type, tmp_path), (PROMPTS[0] + PROMPTS[1])[:70]
    with parity.start(parity.prepare(tmp_path), Placement(kv_tiers=kv_tiers), rows=6) as engine:
        check(model, parity.run(engine, *(last_only([*stem, token, 8]) for token in range(20, 26))))
        assert engine.num_tokens_run == 6 * (72 + parity.NEW_TOKENS - 1) - tokens_saved


@pytest.mark.parametrize("model_type", ["llama", "qwen3_next"])
def test_the_next_turn_of_a_chat_runs_only_its_new_tokens(model_type, tmp_path):
    model = tiny.save_tiny(model_type, tmp_path)
    with parity.start(parity.prepare(tmp_path), parity.RESIDENT) as engine:
        first = parity.run(engine, last_only(PROMPTS[0]))
        second = parity.run(engine, last_only(first.token_ids + PROMPTS[2]))
        assert engine.num_tokens_run == len(second.token_ids) - 1
        check(model, [second, parity.run(engine, last_only(PROMPTS[0][:20] + PROMPTS[2]))])


@pytest.mark.parametrize("kv_tiers", [(Tier.RAM,), ON_DISK])
def test_a_sliding_layer_keeps_only_its_window(kv_tiers, tmp_path, monkeypatch):
    monkeypatch.setattr("outsize.planner.kv.WINDOW_PASS_TOKENS", 64)
    model = tiny.save_tiny("gemma2", tmp_path, max_position_embeddings=900, sliding_window=40)
    prompts = [random.Random(0).choices(range(3, 140), k=length) for length in (800, 333, 800, 5)]
    with parity.start(
        parity.prepare(tmp_path, context=900),
        Placement((Tier.RAM,), 32, 2, kv_tiers=kv_tiers),
        4,
        2,
    ) as engine:
        pools = engine.scheduler.layout.kv.pools
        assert (pools[40].num_pages, pools[None].num_pages) == (10, 58)
        check(model, parity.run(engine, *map(last_only, prompts)))


def test_phi3_computes_its_cache_again_once_as_it_passes_its_threshold(tmp_path):
    model = tiny.save_tiny("phi3", tmp_path)  # the threshold is 40, where a pass ends too
    with parity.start(parity.prepare(tmp_path), Placement(chunk_tokens=10)) as engine:
        check(model, [parity.run(engine, last_only(PROMPTS[0]))])
        assert engine.num_tokens_run == 40 + 42


def test_new_sequences_join_as_others_end(llama):
    """Two at a time: one answer of 12 tokens beside four of 3 takes 12 passes, with no token of
    padding.
    """
    with parity.start(parity.prepare(llama), parity.RESIDENT, rows=5, batch=2) as engine:
        parity.run(
            engine, Recorder([5, 6], 12), *(Recorder([token, 6, 7], 3) for token in range(10, 14))
        )
        assert (engine.runner.executor.num_steps, engine.num_tokens_run) == (12, 13 + 4 * 5)


def test_a_long_prompt_does_not_hold_up_an_answer(llama):
    with parity.start(parity.prepare(llama), Placement(chunk_tokens=8), rows=2) as engine:
        for request in (short := Recorder([5]), long := Recorder(PROMPTS[1])):
            engine.add(request)
        for _ in range(4):
            engine.step()
        assert (len(short.answer), long.num_computed) == (4, 4 * 7)


def test_sampled_tokens_do_not_depend_on_neighbours(llama):
    builder = parity.prepare(llama)

    def answer(index, seed):
        return make_request(
            builder.setup,
            PROMPTS[index],
            SamplingParams(max_new_tokens=20, temperature=1.5, seed=seed),
        )

    with parity.start(builder, parity.RESIDENT) as engine:
        alone = parity.run(engine, answer(0, 7)).token_ids
    with parity.start(builder, parity.SPILLED, rows=4, batch=3) as engine:
        together = parity.run(engine, answer(2, 7), answer(0, 8), answer(1, 1), answer(0, 7))
    assert together[3].token_ids == alone != together[1].token_ids


def test_a_request_that_fails_or_is_cancelled_leaves_the_others_alone(llama, plain_llama):
    failing, cancelled, *others = (Recorder(prompt) for prompt in ([3, 4], [5], *PROMPTS))
    failing.process_logits = mock.Mock(side_effect=OutsizeError("not finite"))
    with parity.start(parity.prepare(llama), parity.RESIDENT, rows=5, batch=3) as engine:
        for request in (failing, cancelled, *others):
            engine.add(request)
        ended = [output.request for output in engine.step() if output.is_last]
        assert ended == [failing] and str(failing.error) == "not finite"
        engine.abort(cancelled)
        while not engine.is_idle:
            engine.step()
    check(plain_llama, others)
    assert len(cancelled.answer) == 1
