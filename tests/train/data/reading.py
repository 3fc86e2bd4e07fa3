"""What the tests of every kind of data share. The tokenizer has a token for each byte."""

import json
from itertools import islice

import tokenizers

USER, END = 256, 257
_LETTERS = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
_UNPRINTABLE = [byte for byte in range(256) if chr(byte) not in _LETTERS]
_BYTES = [
    bytes([ord(each) if ord(each) < 256 else _UNPRINTABLE[ord(each) - 256]]) for each in _LETTERS
]
_BYTES += [b"<user>", b"<end>"]


def decoded(tokens):
    return b"".join(_BYTES[token] for token in tokens if token >= 0)


def epoch(corpus):
    return list(islice(corpus.rows(), corpus.count()))


def ids(rows):
    return [tuple(row.input_ids.tolist()) for row in rows]


def learned(rows):
    return [decoded(row.labels.tolist()) for row in rows]


def documents(corpus):
    """Of data that fits in one row."""
    (text,) = learned(epoch(corpus))
    return text.decode().split("<end>")[:-1]


def chat(*turns):
    return [
        {"role": ("user", "assistant")[at % 2], "content": turn} for at, turn in enumerate(turns)
    ]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
