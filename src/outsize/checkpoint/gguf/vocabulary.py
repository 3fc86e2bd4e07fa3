"""Reads a GGUF's tokens, and which of them are special."""

from collections.abc import Iterable
from enum import IntEnum
from itertools import repeat

from outsize.checkpoint.gguf.metadata import GgufArray, GgufMetadata

_TOKENS_KEY = "tokenizer.ggml.tokens"
_TOKEN_TYPES_KEY = "tokenizer.ggml.token_type"

_SENTENCEPIECE_DEFAULT_IDS = {"unknown": 0, "bos": 1, "eos": 2}

END_OF_TURN_TOKENS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<EOT>",
    "<｜end▁of▁sentence｜>",  # noqa: RUF001
)


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type` that outsize tells apart."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


def has_tokens(metadata: GgufMetadata) -> bool:
    """Return whether the file has a vocabulary."""
    return _TOKENS_KEY in metadata.values


def tokens(metadata: GgufMetadata) -> GgufArray:
    """Return the text of each token, in order of id."""
    return metadata.array(_TOKENS_KEY, of_strings=True)


def token_types(metadata: GgufMetadata) -> Iterable[int]:
    """Return the type of each token, in order of id."""
    num_tokens = len(tokens(metadata))
    if _TOKEN_TYPES_KEY not in metadata.values:
        return repeat(TokenType.NORMAL, num_tokens)
    return metadata.array(_TOKEN_TYPES_KEY, length=num_tokens)


def special_id(metadata: GgufMetadata, role: str) -> int | None:
    """Return the id of the token with a role such as "bos", or None if there is none."""
    is_sentencepiece = metadata.get("tokenizer.ggml.model", str, "") == "llama"
    default_ids = _SENTENCEPIECE_DEFAULT_IDS if is_sentencepiece else {}
    token_id: int = metadata.get(f"tokenizer.ggml.{role}_token_id", int, default_ids.get(role, -1))
    # An id outside the vocabulary is how some converters say that there is none.
    if token_id < 0:
        return None
    if has_tokens(metadata) and token_id >= len(tokens(metadata)):
        return None
    return token_id


def config_stop_ids(metadata: GgufMetadata) -> list[int]:
    """Return the ids of the tokens that end an answer.

    A file names one end of text. As in llama.cpp, the others are known by their spelling.
    """
    ids_by_spelling = {}
    if has_tokens(metadata):
        for token_id, token in enumerate(tokens(metadata)):
            if token in END_OF_TURN_TOKENS:
                ids_by_spelling[token] = token_id
    if "<|return|>" in ids_by_spelling:  # gpt-oss's <|end|> closes one of a turn's messages.
        ids_by_spelling.pop("<|end|>", None)
    stated_ids = [special_id(metadata, role) for role in ("eos", "eot", "eom")]
    distinct_ids = dict.fromkeys([*stated_ids, *ids_by_spelling.values()])
    return [token_id for token_id in distinct_ids if token_id is not None]
