"""What the tests of every kind of data share. The tokenizer has a token for each byte."""

import json
from itertools import cycle, islice

import tokenizers

USER = 256
END = 257


def _bytes_by_token():
    """Undo the byte-level alphabet, in which letters from 256 on stand for unprintable bytes."""
    codes = sorted(map(ord, tokenizers.pre_tokenizers.ByteLevel.alphabet()))
    unprintable = [byte for byte in range(256) if byte not in codes]
    values = [code if code < 256 else unprintable[code - 256] for code in codes]
    return [*(bytes([value]) for value in values), b"<user>", b"<end>"]


_BYTES = _bytes_by_token()


def decoded(tokens):
    return b"".join(_BYTES[token] for token in tokens if token >= 0)


def epoch(dataset):
    return list(islice(dataset.rows(), dataset.count()))


def ids(rows):
    return [tuple(row.input_ids.tolist()) for row in rows]


def learned(rows):
    """Return, for each row, the text of the tokens that have a loss."""
    return [decoded(row.labels.tolist()) for row in rows]


def documents(dataset):
    """Return the texts of a dataset that fits in one row."""
    (text,) = learned(epoch(dataset))
    return text.decode().split("<end>")[:-1]


def chat(*turns):
    """Return messages in which the user and the assistant take turns."""
    roles = cycle(["user", "assistant"])
    return [{"role": next(roles), "content": turn} for turn in turns]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
