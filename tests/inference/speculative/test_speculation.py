"""Guesses change how many passes an answer takes, and nothing else."""

import contextlib
import shutil
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers

import outsize
from outsize.backend.device.cuda import Cuda
from outsize.errors import BudgetError, InputError
from outsize.inference.request_factory import make_request
from outsize.inference.sampling_params import SamplingParams
from outsize.inference.speculative.draft_tree import DraftNode, DraftTree
from outsize.inference.speculative.ngrams import add_ngrams
from outsize.inference.speculative.speculator import Speculator
from outsize.planner.plan import Tier
from tests.serve.conftest import serving
from tests.support import parity, tiny
from tests.support.gpu_double import GpuDouble
from tests.support.parity import Placement

_NEW_TOKENS = 30
_GREEDY = SamplingParams(max_new_tokens=_NEW_TOKENS, ignore_eos=True)
_WIDE = Placement((Tier.DISK, Tier.RAM), chunk_tokens=64)


def save_pair(model_type, home, noise=0.02, **changes):
    """A model, and as its draft a copy that is often a little wrong."""
    model = tiny.save_tiny(model_type, home / "model", **changes)
    draft = tiny.tiny_model(model_type, **changes)
    draft.get_output_embeddings().weight.data += noise * torch.randn_like(
        draft.get_output_embeddings().weight
    )
    draft.save_pretrained(home / "draft")
    return model


def greedy(model, prompt):
    model.generation_config = transformers.GenerationConfig()
    ids = torch.tensor([prompt])
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=_NEW_TOKENS)[
        0
    ].tolist()


def _watching():
    return mock.patch.object(Speculator, "learn", autospec=True, side_effect=Speculator.learn)


def answer(builder, prompts, placement=_WIDE):
    answers = [make_request(builder.setup, prompt, _GREEDY) for prompt in prompts]
    with _watching() as spy, parity.start(builder, placement, rows=len(prompts)) as engine:
        parity.run(engine, *answers)
    return answers, [call.args[2] for call in spy.call_args_list]


@pytest.mark.parametrize(
    ("model_type", "placement"),
    [
        ("llama", _WIDE),
        ("gemma2", replace(_WIDE, kv_tiers=(Tier.DISK, Tier.RAM))),
        ("mpt", _WIDE),
        ("gpt_oss", _WIDE),
        ("phi3", _WIDE),
        ("qwen3_next", replace(_WIDE, kv_tiers=(Tier.DISK, Tier.RAM))),
        ("bloom", _WIDE),
    ],
)
def test_greedy_tokens_are_transformers(model_type, placement, tmp_path):
    model, prompt = save_pair(model_type, tmp_path), parity.PROMPTS[2]
    builder = parity.prepare(tmp_path / "model", draft=tmp_path / "draft")
    [own], draft_trees = answer(builder, [prompt], placement)
    assert own.token_ids == greedy(model, prompt) and len(draft_trees) < 0.7 * _NEW_TOKENS
    assert any(trial.span.branches for trial in draft_trees) == (
        model_type not in ("qwen3_next", "bloom")
    )
    if model_type == "llama":  # some tokens had to be run again
        assert any(trial.known_tokens - trial.span.start > 1 for trial in draft_trees)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    home = tmp_path_factory.mktemp("pair")
    return home / "model", home / "draft", save_pair("llama", home)


@pytest.mark.parametrize("device", ["cpu", "double", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_answers_share_their_passes_and_their_draft(pair, device):
    folder, draft, model = pair
    gpu = None if device == "cpu" else GpuDouble() if device == "double" else Cuda()
    placement = replace(_WIDE, tiers=(Tier.VRAM, Tier.RAM)) if gpu else _WIDE
    prompts = parity.PROMPTS[2], parity.PROMPTS[0]
    with mock.patch("outsize.backend.rates.gpu_rates", return_value=[1e14, 1e12, 2e10]):
        builder = parity.prepare(folder, gpu=gpu, draft=draft, context=70)
    with (
        gpu if device == "double" else contextlib.nullcontext(),
        mock.patch("outsize.inference.startup.draft_model._CACHE_SHARE", 9),
    ):
        answers, draft_trees = answer(builder, prompts, placement)
    assert [own.token_ids for own in answers] == [greedy(model, prompt) for prompt in prompts]
    assert len(draft_trees) < _NEW_TOKENS


def test_a_quantized_model_keeps_its_own_tokens(pair, tmp_path):
    results = []
    for draft in ("none", pair[1]):
        with outsize.load(
            pair[0], quantize="int8", scratch=tmp_path, dtype="float32", draft=draft
        ) as model:
            results.append(
                model.generate(parity.PROMPTS[2], max_new_tokens=_NEW_TOKENS, ignore_eos=True)
            )
    assert (
        results[0].token_ids == results[1].token_ids
        and results[1].passes < results[0].passes / 2 == _NEW_TOKENS / 2
    )


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_oss"])
def test_a_draft_in_16_bits_is_rounded_as_it_loads(model_type, tmp_path):
    tiny.tiny_model(model_type).bfloat16().save_pretrained(folder := tmp_path / "model")
    with (
        outsize.load(folder, draft=folder, device="cpu") as model,
        outsize.load(folder, quantize="int8", scratch=tmp_path, device="cpu") as cached,
    ):
        if not model._loaded.builder.setup.environment.hardware.kernels.startswith("avx"):
            pytest.skip("only x86 kernels multiply bytes")
        runners = (
            model._loaded.engine.scheduler.speculator.draft_proposer.runner,
            cached._loaded.engine.runner,
        )
        ours, theirs = (
            torch.cat(list(runner.weights.weight_store.in_ram.values())) for runner in runners
        )
        assert (
            ours.equal(theirs)
            and model.generate([5, 6], max_new_tokens=30, ignore_eos=True).passes < 20
        )


def test_a_server_keeps_its_logprobs_and_penalties(llama):
    choices, asked = (
        [],
        {"prompt": "Why?", "max_tokens": 24, "seed": 1, "logprobs": 1, "frequency_penalty": 0.5},
    )
    for draft in ("none", llama):
        with serving(llama, draft=draft, context=64) as server, _watching() as spy:
            choices += server.http.post(
                "/v1/completions", json=asked | {"temperature": 0.3}
            ).json()["choices"]
    plain, drafted = (choice["logprobs"] for choice in choices)
    assert plain["tokens"] == drafted["tokens"] and 0 < spy.call_count < 16
    assert plain["token_logprobs"] == pytest.approx(drafted["token_logprobs"], abs=1e-4)


def test_a_draft_that_is_always_wrong_is_soon_left_alone(pair, tmp_path):
    save_pair("llama", tmp_path, noise=5)
    [own], draft_trees = answer(
        parity.prepare(pair[0], draft=tmp_path / "draft"), [parity.PROMPTS[2]]
    )
    assert own.token_ids == greedy(pair[2], parity.PROMPTS[2])
    assert (
        sum(len(trial.trunk) for trial in draft_trees[1:]) < 2 * len(draft_trees)
        and len(draft_trees[0].trunk) > 3
    )


def test_repeated_text_is_guessed_unasked(tmp_path):
    model = tiny.tiny_model("llama", num_hidden_layers=1)
    model.model.layers[
        0
    ].self_attn.o_proj.weight.data.zero_()  # each token then depends on the last alone, and loops
    model.save_pretrained(tmp_path)
    with outsize.load(tmp_path) as loaded:
        result = loaded.generate([5, 6], max_new_tokens=90, ignore_eos=True)
    assert result.token_ids[:_NEW_TOKENS] == greedy(model, [5, 6])[2:] and result.passes < 45


def test_the_longest_match_is_continued():
    add_ngrams(root := DraftNode(), [7, 1, 2, 3, 4, 9, 2, 5, 1, 2], 3)
    assert [guess.token for guess in root.rate({"n-grams": 1}, True)] == [3, 4, 9]


def _chi_squared(tmp_path, count=250):
    """Of the second and third tokens, which guesses can decide, against their exact joint
    distribution.
    """
    model, prompt = (
        save_pair(
            "llama",
            tmp_path,
            noise=0.1,
            vocab_size=4,
            num_hidden_layers=1,
            bos_token_id=0,
            eos_token_id=0,
        ),
        [1, 2],
    )
    texts = torch.cartesian_prod(*[torch.arange(4)] * 3)
    logprobs = (
        model(torch.cat([torch.tensor(prompt).expand(64, -1), texts], 1)).logits[:, 1:-1] / 1.5
    ).log_softmax(-1)
    expected = count * logprobs.gather(2, texts[..., None]).sum((1, 2)).exp().view(4, 16).sum(0)
    with outsize.load(tmp_path / "model", draft=tmp_path / "draft") as loaded:
        results = [
            loaded.generate(prompt, max_new_tokens=3, temperature=1.5, seed=n, ignore_eos=True)
            for n in range(count)
        ]
    assert sum(result.passes for result in results) < 2.5 * count
    seen = Counter(4 * result.token_ids[1] + result.token_ids[2] for result in results)
    return sum((seen[cell] - own) ** 2 / own for cell, own in enumerate(expected.tolist()))


def test_sampled_tokens_keep_the_models_distribution(tmp_path):
    assert (
        _chi_squared(tmp_path) < 37.7
    )  # chance exceeds it once in a thousand, with 15 degrees of freedom


def test_that_test_fails_if_any_guess_is_accepted(tmp_path):
    def follow(trial, token, real=DraftTree.follow):
        return real(trial, trial.trunk[0].token if trial.trunk else token)

    with mock.patch.object(DraftTree, "follow", follow):
        assert _chi_squared(tmp_path) > 37.7


def test_another_vocabulary_is_refused(llama, pair, tmp_path):
    with pytest.raises(InputError, match=r"another vocabulary .* \(160 tokens, not 260\)"):
        outsize.plan(llama, draft=pair[1])
    path = shutil.copytree(llama, tmp_path / "draft") / "tokenizer.json"
    own = tiny.read_json(path)["model"]
    tiny.edit_json(
        path, model=own | {"vocab": {token: 255 - number for token, number in own["vocab"].items()}}
    )
    with pytest.raises(InputError, match=r"another vocabulary .* \(token 255 is"):
        outsize.plan(llama, draft=path.parent)


def test_a_draft_that_does_not_fit_is_named(pair, tmp_path):
    shutil.copy(pair[1] / "config.json", tmp_path)
    tiny.edit_json(tmp_path / "config.json", intermediate_size=1 << 20)
    least = outsize.plan(pair[0], random_weights=True).minimum.ram
    with pytest.raises(BudgetError, match=r"GiB for the draft.* a smaller --draft"):
        outsize.load(pair[0], random_weights=True, draft=tmp_path, ram=least + 2**27)
