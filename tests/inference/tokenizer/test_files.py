"""A tokenizer that is one file, in the format of another library."""

import base64
import json

import pytest
import sentencepiece
from transformers import LlamaConfig

from outsize.checkpoint.source import CheckpointSource
from outsize.inference.tokenizer.tokenizer import Tokenizer

PIECES = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the"]
ENCODED = [base64.b64encode(piece).decode() for piece in PIECES]
TEXT = "the theme"
PIECE_IDS = [257, 258, ord("m"), ord("e")]


def write_tiktoken(folder):
    lines = [f"{piece} {rank}\n" for rank, piece in enumerate(ENCODED)]
    (folder / "tiktoken.model").write_text("".join(lines))
    return PIECE_IDS


def write_tekken(folder):
    special = ["<unk>", "<s>", "</s>", "<pad>"]
    tekken = {
        "config": {"pattern": r" ?\p{L}+|\S|\s", "default_num_special_tokens": len(special)},
        "vocab": [{"rank": rank, "token_bytes": piece} for rank, piece in enumerate(ENCODED)],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(special)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return [len(special) + token_id for token_id in PIECE_IDS]


def write_sentencepiece(folder):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the theme of the theatre"]),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=18,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(TEXT)


@pytest.mark.parametrize("write", [write_tiktoken, write_tekken, write_sentencepiece])
def test_a_lone_vocabulary_is_read(write, tmp_path):
    expected = write(tmp_path)
    source = CheckpointSource("tiny", tmp_path)
    tokenizer = Tokenizer(source, LlamaConfig(), own=True, random_weights=False)
    assert tokenizer.backend.encode(TEXT, add_special_tokens=False) == expected
