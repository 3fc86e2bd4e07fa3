"""The tokenizer in a GGUF, against transformers' own classes for the same vocabulary."""

import json

import pytest
import transformers

from outsize.checkpoint.gguf.tokenizer import build_tokenizer
from outsize.checkpoint.gguf.vocabulary import stop_ids
from outsize.checkpoint.resolve import open_source
from outsize.utils.reporter import Reporter
from tests.support import ggufs

TEXTS = (
    "It's 20245, and we'LL   see:\n\n\tthe naïve 语言 🙂 (there)!",
    "the theatre  is here ",
    "1234 4321\r\n",
)
PIECES = (
    "<unk>",
    "<s>",
    "</s>",
    "<end_of_turn>",
    "<b>",
    "bc",
    "ab",
    "▁a",
    "▁abc",
    "abc",
    "▁",
    "a",
    "b",
    "c",
)


def metadata_of(folder, **keys):
    stated = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return open_source(
        ggufs.write(folder / "words.gguf", "llama", stated), None, Reporter()
    ).metadata


def sentencepiece(folder, **keys):
    tokens = [*PIECES, *(f"<0x{byte:02X}>" for byte in range(256))]
    # Unknown, control, user-defined, normal and byte tokens.
    kinds = [2, 3, 3, 4, 4] + [1] * 9 + [6] * 256
    scores = [-float(token_id) for token_id in range(len(tokens))]
    return metadata_of(
        folder, model="llama", tokens=tokens, token_type=kinds, scores=scores, **keys
    )


@pytest.mark.parametrize(("pre", "name"), [("gpt-2", "GPT2Tokenizer"), ("qwen2", "Qwen2Tokenizer")])
def test_byte_level_words(pre, name, tmp_path):
    theirs = getattr(transformers, name)().train_new_from_iterator(
        [TEXTS] * 3, 300, show_progress=False
    )
    model = json.loads(theirs.backend_tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    merges = [" ".join(pair) for pair in model["merges"]]
    kinds = [3 if token == "<|endoftext|>" else 1 for token in tokens]
    ours = build_tokenizer(
        metadata_of(tmp_path, model="gpt2", pre=pre, tokens=tokens, merges=merges, token_type=kinds)
    )
    for text in TEXTS:
        assert ours.encode(f"{text}<|endoftext|>") == theirs.encode(f"{text}<|endoftext|>")
        assert ours.decode(ours.encode(f"{text}<|endoftext|>"), skip_special_tokens=True) == text


def test_llama_3_takes_whole_words_and_marks_the_start(tmp_path):
    keys = {
        "tokens": ["<s>", "1", "11", "111"],
        "merges": ["1 1"],
        "token_type": [3, 1, 1, 1],
        "bos_token_id": 0,
    }
    tokenizer = build_tokenizer(metadata_of(tmp_path, model="gpt2", pre="llama-bpe", **keys))
    assert tokenizer.encode("11111") == [0, 3, 2]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "<s> ▁abc ▁ ab <b> ▁ <0xC3> <0xA9> <end_of_turn>"),
        (
            {"add_space_prefix": False, "add_bos_token": False},
            "abc ▁ ab <b> <0xC3> <0xA9> <end_of_turn>",
        ),
    ],
)
def test_sentencepiece_joins_by_score(keys, expected, tmp_path):
    tokenizer = build_tokenizer(sentencepiece(tmp_path, **keys))
    token_ids = tokenizer.encode("abc ab<b>é<end_of_turn>")
    assert tokenizer.convert_ids_to_tokens(token_ids) == expected.split()
    token_ids = tokenizer.encode("abc é<b><end_of_turn>")
    assert tokenizer.decode(token_ids, skip_special_tokens=True) == "abc é<b>"


@pytest.mark.parametrize(
    ("stopping", "others"),
    [
        ("<|eot|> <eos> [EOT] </s> <|end|> <|fim_pad|> <|file_sep|>", "<|fim_prefix|> [PAD]"),
        ("<|call|> <|return|>", "<|end|>"),
        ("<turn|> <|tool_response>", "</s>"),
    ],
)
def test_the_tokens_that_end_an_answer(stopping, others, tmp_path):
    tokens = ["stated", *stopping.split(), *others.split()]
    metadata = metadata_of(tmp_path, tokens=tokens, eos_token_id=0)
    assert {tokens[token_id] for token_id in stop_ids(metadata)} == {"stated", *stopping.split()}
