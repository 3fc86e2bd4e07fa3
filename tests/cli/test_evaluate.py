import json
import math

import pytest
import torch
from transformers import AutoTokenizer

import outsize
from outsize.cli.main import app
from outsize.errors import InputError
from outsize.inference.startup.setup import prepare
from outsize.options import Options
from outsize.utils.reporter import Reporter

TEXT = "The café by the river closed at 9, and nobody said why.\n\n  It rained. " * 9


@torch.no_grad()
def plain_logprobs(model, token_ids):
    ids = torch.tensor(token_ids)
    return (
        model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None]).flatten().tolist()
    )


def evaluate(capsys, *words):
    app(["eval", *map(str, words), "--json"], standalone_mode=False)
    return json.loads(capsys.readouterr().out)


def test_perplexity_matches_transformers(llama, plain_llama, tmp_path, capsys):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    ids = AutoTokenizer.from_pretrained(llama).encode(TEXT)
    logprobs = [
        value
        for at in range(0, len(ids) - 1, 199)
        for value in plain_logprobs(plain_llama, ids[at : at + 200])
    ]
    expected = pytest.approx(math.exp(-sum(logprobs) / len(logprobs)), rel=1e-5)
    exact = evaluate(capsys, llama, tmp_path / "text", "--context", 200)
    assert (exact["perplexity"], exact["tokens"]) == (expected, len(ids) - 1)
    lossy = evaluate(capsys, llama, tmp_path / "text", "--context", 200, "--kv-keep", 8)
    assert lossy["exact_perplexity"] == expected != lossy["perplexity"]
    assert lossy["change"] == lossy["perplexity"] / lossy["exact_perplexity"] - 1


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"a", "fewer than two tokens"), (b"\xff\xd8\xff\xe0\0\x10JFIF\0", "not UTF-8")],
)
def test_a_text_that_cannot_be_scored(llama, tmp_path, capsys, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(InputError, match=message):
        evaluate(capsys, llama, tmp_path / "text")


def test_score(llama, plain_llama):
    encode = AutoTokenizer.from_pretrained(llama).encode
    cases = [
        ("Why", " not?", "Why", " not?"),
        ("", "Hi", "<end>", "Hi"),
        (encode("a"), encode("bc"), "a", "bc"),
        ([{"role": "user", "content": "Hi"}], "Yes", "<user>Hi<end>", "Yes"),
        (TEXT[:9], TEXT[9:], TEXT[:9], TEXT[9:]),
    ]
    with outsize.load(llama) as model:
        for context, continuation, before, after in cases:
            expected = plain_logprobs(plain_llama, encode(before + after))[-len(encode(after)) :]
            assert model.score(context, continuation) == pytest.approx(expected, abs=1e-4)
        with pytest.raises(InputError, match="continuation is empty"):
            model.score("a", "")


@pytest.mark.hub
def test_a_text_read_in_pieces_gets_the_tokens_of_the_whole():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = prepare(name, Options(), Reporter(), planning_only=True).tokenizer
    pieces = (TEXT[at : at + 7] for at in range(0, len(TEXT), 7))
    assert list(tokenizer.encode_stream(pieces)) == AutoTokenizer.from_pretrained(name).encode(TEXT)
