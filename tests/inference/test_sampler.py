import pytest
import torch
import transformers

from outsize.errors import InputError, OutsizeError
from outsize.inference.sampler import Sampler
from outsize.inference.sampling_params import SamplingParams

LOGITS = torch.randn(200, generator=torch.Generator().manual_seed(0)) * 2


def transformers_distribution(seen, temperature, top_k, top_p, min_p, repetition_penalty):
    steps = transformers.LogitsProcessorList()
    steps.append(transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty))
    steps += [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or 999),
    ]
    steps += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    return steps(torch.tensor([seen]), LOGITS[None].clone())[0].softmax(0)


@pytest.mark.parametrize(
    "values",
    [
        (1.0, 0, 1.0, 0.0, 1.0),
        (0.7, 12, 1.0, 0.0, 1.5),
        (1.3, 0, 0.6, 0.0, 1.0),
        (2.0, 0, 0.9, 0.2, 1.0),
        (0.9, 40, 0.9, 0.1, 1.2),
    ],
)
@pytest.mark.parametrize("is_large", [False, True])
def test_samples_follow_transformers_distribution(values, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr("outsize.inference.large_vocabulary.MIN_VOCABULARY", 0)
        monkeypatch.setattr("outsize.inference.large_vocabulary._BLOCK", 7)
    settings = dict(
        zip(("temperature", "top_k", "top_p", "min_p", "repetition_penalty"), values, strict=True)
    )
    seen, sampler, draws = (
        LOGITS.topk(3).indices.tolist(),
        Sampler(SamplingParams(seed=1, **settings)),
        4000,
    )
    expected = transformers_distribution(seen, **settings)
    shares = (
        torch.bincount(
            torch.tensor([sampler.sample(LOGITS.clone(), seen).token for _ in range(draws)]),
            minlength=200,
        )
        / draws
    )
    assert not shares[expected == 0].any()
    assert ((shares - expected).abs() <= 4.5 * (expected / draws).sqrt() + 1 / draws).all()


def test_a_seed_repeats_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    samplers = [Sampler(SamplingParams(temperature=1, seed=seed)) for seed in (5, 5, 6)]
    first, again, other = (
        [sampler.sample(LOGITS.clone(), []).token for _ in range(20)] for sampler in samplers
    )
    assert first == again != other and torch.get_rng_state().equal(state)


def test_defaults_come_from_the_generation_config():
    assert SamplingParams.from_generation_config({"temperature": 0.6}).temperature == 0
    sampled = SamplingParams.from_generation_config(
        {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    )
    assert sampled == SamplingParams(temperature=0.6, top_p=0.9, top_k=50)
    assert sampled.overridden({"temperature": 0, "top_p": None}) == SamplingParams(
        top_p=0.9, top_k=50
    )
    assert SamplingParams().overridden({"top_k": 5}).temperature == 1


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"max_new_tokens": 0},
        {"stop": [""]},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(InputError, match=next(iter(setting)).replace("_", "-")):
        SamplingParams(**setting)


def test_overflowed_logits_are_an_error():
    with pytest.raises(OutsizeError, match="not finite"):
        Sampler(SamplingParams()).sample(torch.tensor([1.0, torch.nan]), [])


def test_drawing_among_a_gpus_candidates_gives_the_same_tokens():
    params = SamplingParams(temperature=0.8, top_k=20, top_p=0.9, seed=3)
    whole, by_candidates = Sampler(params), Sampler(params)
    assert by_candidates.needs_only_top_k
    rows = torch.randn(50, 3000, generator=torch.Generator().manual_seed(0))
    tokens = [by_candidates.sample_top_k(row).token for row in rows]
    assert tokens == [whole.sample(row.clone(), ()).token for row in rows]
    assert tokens != rows.argmax(1).tolist()
