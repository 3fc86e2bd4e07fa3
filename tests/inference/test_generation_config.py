"""A model's own settings for generation, from generation_config.json or from a GGUF."""

from unittest import mock

import pytest
import torch

import outsize
from outsize.inference.sampling_params import SamplingParams
from outsize.inference.startup.bundle import open_model
from outsize.options import Options
from outsize.utils.reporter import Reporter
from tests.support import ggufs, parity, tiny


def test_banned_tokens_give_transformers_answer(copy_of_llama, plain_llama, llama_references):
    usual = llama_references[0][0]
    bans = {"suppress_tokens": [usual[0], 9999], "bad_words_ids": [[usual[1]], [usual[2]], [257]]}
    tiny.edit_json(copy_of_llama / "generation_config.json", **bans)
    prompt = torch.tensor(parity.PROMPTS[:1])
    expected = plain_llama.generate(prompt, max_new_tokens=8, do_sample=False, **bans)
    with outsize.load(copy_of_llama, dtype="float32") as model:
        answer = model.generate(parity.PROMPTS[0], max_new_tokens=8)
    assert answer.token_ids == expected[0, prompt.shape[1] :].tolist()
    assert answer.token_ids[0] != usual[0]


def test_settings_that_are_not_applied_are_named(copy_of_llama):
    settings = {"no_repeat_ngram_size": 3, "typical_p": 1.0, "bad_words_ids": [[4, 5]]}
    tiny.edit_json(copy_of_llama / "generation_config.json", **settings)
    reporter = mock.Mock(Reporter)
    open_model(copy_of_llama, Options(), reporter)
    [(warning,), _] = reporter.warn.call_args
    assert "asks for no_repeat_ngram_size, bad_words_ids of several tokens, which" in warning


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {}),
        ({"temp": 0.0, "top_k": 5, "penalty_repeat": 1.1}, {"repetition_penalty": 1.1}),
        ({"temp": 0.6, "min_p": 0.0}, {"temperature": 0.6, "top_k": 40, "top_p": 0.95}),
        ({"top_k": 20}, {"temperature": 0.8, "top_k": 20, "top_p": 0.95, "min_p": 0.05}),
    ],
)
def test_a_ggufs_own_sampling(keys, expected, plain_llama, tmp_path):
    metadata = {f"general.sampling.{key}": value for key, value in keys.items()}
    metadata |= ggufs.BYTE_TOKENIZER | {"tokenizer.ggml.suppress_tokens": [3]}
    path = ggufs.save(plain_llama, tmp_path / "tiny.gguf", metadata=metadata)
    text = open_model(path, Options(), Reporter()).text
    assert (text.sampling, text.banned_ids) == (SamplingParams(**expected), {3})
