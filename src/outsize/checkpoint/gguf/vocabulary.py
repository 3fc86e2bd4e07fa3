"""Reads a GGUF's tokens, and which of them are special."""

from collections.abc import Collection, Iterable
from enum import IntEnum
from itertools import chain, repeat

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
_STOP_TOKENS = (
    *END_OF_TURN_TOKENS,
    "<|eot|>",
    "<|flush|>",
    "<|calls|>",
    "</s>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "[e~[",
    "<|ifm|im_end|>",
)
_FILLING_TOKENS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
"""The tokens of fill-in-the-middle that end an answer, with the spellings of each."""
_PLAMO_END = "<|plamo:eos|>"


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type` that outsize tells apart."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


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


def _ids_by_spelling(metadata: GgufMetadata, spellings: Collection[str]) -> dict[str, int]:
    if not has_tokens(metadata):
        return {}
    return {
        token: token_id for token_id, token in enumerate(tokens(metadata)) if token in spellings
    }


def control_ids(metadata: GgufMetadata, spellings: Collection[str]) -> list[int]:
    """Return the ids of the control tokens that have one of these spellings."""
    token_ids = _ids_by_spelling(metadata, spellings).values()
    types = list(token_types(metadata)) if token_ids else []
    return [token_id for token_id in token_ids if types[token_id] == TokenType.CONTROL]


def config_stop_ids(metadata: GgufMetadata) -> list[int]:
    """Return the tokens that end a turn, which the config has as its `eos_token_id`.

    Stored digests of the config depend on these, so new spellings go in `stop_ids` alone.
    """
    found = _ids_by_spelling(metadata, END_OF_TURN_TOKENS)
    if "<|return|>" in found:  # gpt-oss's <|end|> closes one of a turn's messages.
        found.pop("<|end|>", None)
    stated_ids = [special_id(metadata, role) for role in ("eos", "eot", "eom")]
    return _distinct([*stated_ids, *found.values()])


def stop_ids(metadata: GgufMetadata) -> list[int]:
    """Return the ids of all the tokens that end an answer in llama.cpp.

    A file names a few. The others are known by their spelling.
    """
    filling_spellings = chain.from_iterable(_FILLING_TOKENS.values())
    found = _ids_by_spelling(metadata, {*_STOP_TOKENS, *filling_spellings, _PLAMO_END})
    token_ids = [special_id(metadata, role) for role in ("eos", "eot", "eom")]
    for role, spellings in _FILLING_TOKENS.items():
        stated_id = special_id(metadata, role)
        spelled_id = next((found[token] for token in spellings if token in found), None)
        token_ids.append(spelled_id if stated_id is None else stated_id)

    # In these vocabularies, <|end|> closes one of a turn's messages, and </s> is plain HTML.
    if "<|return|>" in found or "<|flush|>" in found:
        found.pop("<|end|>", None)
    if "<|tool_response>" in found or _PLAMO_END in found:
        found.pop("</s>", None)
    return _distinct([*token_ids, *(found[token] for token in _STOP_TOKENS if token in found)])


def _distinct(token_ids: Iterable[int | None]) -> list[int]:
    return [token_id for token_id in dict.fromkeys(token_ids) if token_id is not None]
