"""A GGUF's tokens, and which of them are special."""

from collections.abc import Iterable
from itertools import repeat

from outsize.checkpoint.gguf.header import GgufArray, GgufMetadata

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
TOKENS = "tokenizer.ggml.tokens"

_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
ENDS_OF_TURNS = (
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
    "<｜end▁of▁sentence｜>",
)


def tokens(metadata: GgufMetadata) -> GgufArray:
    return metadata.array(TOKENS, of_text=True)


def token_types(metadata: GgufMetadata) -> Iterable[int]:
    key, count = "tokenizer.ggml.token_type", len(tokens(metadata))
    return metadata.array(key, length=count) if key in metadata.values else repeat(NORMAL, count)


def special_id(metadata: GgufMetadata, role: str) -> int | None:
    """An id outside the vocabulary is how some converters say that there is none."""
    usual = _SENTENCEPIECE_IDS if metadata.get("tokenizer.ggml.model", str, "") == "llama" else {}
    found: int = metadata.get(f"tokenizer.ggml.{role}_token_id", int, usual.get(role, -1))
    return (
        found
        if found >= 0 and (TOKENS not in metadata.values or found < len(tokens(metadata)))
        else None
    )


def stop_ids(metadata: GgufMetadata) -> list[int]:
    """A file names one end of text. As in llama.cpp, the other tokens that end a turn are known by their spelling."""
    ends = {}
    if TOKENS in metadata.values:
        ends = {token: at for at, token in enumerate(tokens(metadata)) if token in ENDS_OF_TURNS}
    if "<|return|>" in ends:  # gpt-oss's <|end|> closes one message of several in a turn
        ends.pop("<|end|>", None)
    stated = [special_id(metadata, role) for role in ("eos", "eot", "eom")]
    return [at for at in dict.fromkeys([*stated, *ends.values()]) if at is not None]
