"""Builds a transformers tokenizer from a GGUF's vocabulary, which gives llama.cpp's ids."""

from collections.abc import Iterator
from typing import Any

import transformers
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    normalizers,
    pre_tokenizers,
    processors,
)
from tokenizers.models import BPE

from outsize.checkpoint.gguf import vocabulary
from outsize.checkpoint.gguf.metadata import GgufArray, GgufMetadata
from outsize.checkpoint.gguf.pretokenizers import PRE_TOKENIZERS, PreTokenizerRule
from outsize.checkpoint.gguf.vocabulary import TokenType
from outsize.errors import InputError

BYTE_LEVEL_MODEL = "gpt2"
SENTENCEPIECE_MODEL = "llama"
GEMMA_4_MODEL = "gemma4"
"""Like SentencePiece's, but with its merges listed."""
SENTENCEPIECE_SPACE = "▁"

SPECIAL_TOKEN_ROLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
}
"""transformers' name for each special token, and GGUF's."""

_PHI_3_UNSTRIPPED_TOKENS = ("<unk>", "<s>", "<|endoftext|>")
_MAX_MERGED_CHARACTERS = 256
"""Finding a token's merges takes time that grows with the square of its length."""
_SAVED_BYTES_PER_TOKEN = 256
"""In an indented tokenizer.json, with its merges."""


def has_tokenizer(metadata: GgufMetadata) -> bool:
    """Return whether the file holds a tokenizer."""
    return vocabulary.has_tokens(metadata)


def max_saved_bytes(metadata: GgufMetadata) -> int:
    """Return an upper bound on the size of the tokenizer once transformers has saved it."""
    return _SAVED_BYTES_PER_TOKEN * len(vocabulary.tokens(metadata))


def build_tokenizer(metadata: GgufMetadata) -> Any:
    """Return the file's tokenizer as a `PreTrainedTokenizerFast`."""
    model = metadata.get("tokenizer.ggml.model", str)
    if model not in (BYTE_LEVEL_MODEL, SENTENCEPIECE_MODEL, GEMMA_4_MODEL):
        raise _unsupported(metadata, f"a tokenizer of the kind {model[:40]!r}")
    # transformers copies what it is given by way of JSON, so it gets an empty one to be filled.
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(BPE()))
    backend = tokenizer.backend_tokenizer
    tokens = list(vocabulary.tokens(metadata))
    if model == BYTE_LEVEL_MODEL:
        rule = _pre_tokenizer_rule(metadata)
        _set_up_byte_level(backend, metadata, tokens, rule)
        adds_bos_by_default = rule.adds_bos
    else:
        _set_up_sentencepiece(backend, metadata, tokens)
        adds_bos_by_default = True

    special_ids = _special_ids(metadata)
    backend.add_tokens(list(_added_tokens(metadata, tokens)))
    for name, token_id in special_ids.items():
        setattr(tokenizer, name, tokens[token_id])
    backend.post_processor = _post_processor(metadata, tokens, special_ids, adds_bos_by_default)
    tokenizer.chat_template = _chat_template(metadata)
    return tokenizer


def _unsupported(metadata: GgufMetadata, what: str) -> InputError:
    return InputError(
        f"{metadata.path} has {what}, which outsize does not read. "
        "Name the original with --tokenizer."
    )


def _pre_tokenizer_rule(metadata: GgufMetadata) -> PreTokenizerRule:
    name = metadata.get("tokenizer.ggml.pre", str, "default")
    if name not in PRE_TOKENIZERS:
        raise _unsupported(metadata, f"the pre-tokenizer {name[:40]!r}")
    return PRE_TOKENIZERS[name]


def _set_up_byte_level(
    backend: Any, metadata: GgufMetadata, tokens: list[str], rule: PreTokenizerRule
) -> None:
    """Make `backend` a byte-level BPE tokenizer, like GPT-2's."""
    token_ids = {token: token_id for token_id, token in enumerate(tokens)}
    stated_merges = metadata.array("tokenizer.ggml.merges", of_strings=True)
    merges = list(_parse_merges(stated_merges, tokens, token_ids))
    backend.model = BPE(token_ids, merges, ignore_merges=rule.prefers_whole_words)
    if metadata.get("tokenizer.ggml.normalizer.nfc", bool, False):
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = byte_level_pre_tokenizer(rule)
    backend.decoder = decoders.ByteLevel()


def byte_level_pre_tokenizer(rule: PreTokenizerRule) -> Any:
    """Return the step that cuts a text into words by `rule`, and spells out their bytes."""
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*splits, to_bytes])


def _parse_merges(
    merges: GgufArray, tokens: list[str], token_ids: dict[str, int]
) -> Iterator[tuple[str, str]]:
    """Yield each merge that joins two tokens into a third."""
    for merge in merges:
        left, _, right = merge.partition(" ")
        if left in token_ids and right in token_ids and left + right in token_ids:
            # Sharing the vocabulary's own strings takes a third of the memory.
            yield tokens[token_ids[left]], tokens[token_ids[right]]


def _set_up_sentencepiece(backend: Any, metadata: GgufMetadata, tokens: list[str]) -> None:
    """Make `backend` a BPE tokenizer that does what SentencePiece's does."""
    token_ids = {token: token_id for token_id, token in enumerate(tokens)}
    unknown_id = vocabulary.special_id(metadata, "unknown")
    is_gemma_4 = metadata.get("tokenizer.ggml.model", str) == GEMMA_4_MODEL
    if is_gemma_4:
        stated_merges = metadata.array("tokenizer.ggml.merges", of_strings=True)
        merges = list(_parse_merges(stated_merges, tokens, token_ids))
    else:
        merges = list(_merges_by_score(metadata, tokens, token_ids))
    options = {} if unknown_id is None else {"unk_token": tokens[unknown_id]}
    backend.model = BPE(token_ids, merges, fuse_unk=True, byte_fallback=True, **options)

    normalizer_steps: list[Any] = [normalizers.Replace(" ", SENTENCEPIECE_SPACE)]
    decoder_steps: list[Any] = [
        decoders.Replace(SENTENCEPIECE_SPACE, " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
    ]
    if metadata.get("tokenizer.ggml.add_space_prefix", bool, not is_gemma_4):
        normalizer_steps.insert(0, normalizers.Prepend(SENTENCEPIECE_SPACE))
        decoder_steps.append(decoders.Strip(" ", 1, 0))
    backend.normalizer = normalizers.Sequence(normalizer_steps)
    backend.decoder = decoders.Sequence(decoder_steps)


def _merges_by_score(
    metadata: GgufMetadata, tokens: list[str], token_ids: dict[str, int]
) -> Iterator[tuple[str, str]]:
    """Yield every way to make a token of two others, best first.

    SentencePiece has no merges. It joins the two neighbours that make the highest-scoring token.
    """
    scores = list(metadata.array("tokenizer.ggml.scores", length=len(tokens)))
    token_types = list(vocabulary.token_types(metadata))

    def best_then_longest(token_id: int) -> tuple[float, int]:
        return -scores[token_id], -len(tokens[token_id])

    for token_id in sorted(range(len(tokens)), key=best_then_longest):
        token = tokens[token_id]
        if token_types[token_id] != TokenType.NORMAL or len(token) > _MAX_MERGED_CHARACTERS:
            continue
        for left_length in range(len(token) - 1, 0, -1):
            left_id = token_ids.get(token[:left_length])
            if left_id is None:
                continue
            right_id = token_ids.get(token[left_length:])
            if right_id is not None:
                yield tokens[left_id], tokens[right_id]


def _special_ids(metadata: GgufMetadata) -> dict[str, int]:
    """Return the ids of the special tokens that the file has, under transformers' names."""
    special_ids = {}
    for name, role in SPECIAL_TOKEN_ROLES.items():
        token_id = vocabulary.special_id(metadata, role)
        if token_id is not None:
            special_ids[name] = token_id
    return special_ids


def _added_tokens(metadata: GgufMetadata, tokens: list[str]) -> Iterator[AddedToken]:
    """Yield the tokens that are found in a text before it is cut into words.

    Control tokens are marked as special, which leaves them out of answers.
    """
    # Phi-3's swallow the spaces after them. No key says so, and llama.cpp goes by the name too.
    model_name = metadata.get("general.name", str, "").lower()
    is_phi_3 = "phi-3" in model_name or "phi3" in model_name
    control_types = (TokenType.UNKNOWN, TokenType.CONTROL)
    for token, token_type in zip(tokens, vocabulary.token_types(metadata), strict=True):
        is_control = token_type in control_types or token in vocabulary.END_OF_TURN_TOKENS
        if token and (is_control or token_type == TokenType.USER_DEFINED):
            strips_spaces = is_phi_3 and token not in _PHI_3_UNSTRIPPED_TOKENS
            yield AddedToken(token, special=is_control, normalized=False, rstrip=strips_spaces)


def _post_processor(
    metadata: GgufMetadata,
    tokens: list[str],
    special_ids: dict[str, int],
    adds_bos_by_default: bool,
) -> Any:
    """Return the step that puts BOS and EOS around a text, as far as the file asks for them."""
    adds_bos = metadata.get("tokenizer.ggml.add_bos_token", bool, adds_bos_by_default)
    adds_eos = metadata.get("tokenizer.ggml.add_eos_token", bool, False)
    template = ["$A"]
    if adds_bos and "bos_token" in special_ids:
        template.insert(0, "bos_token")
    if adds_eos and "eos_token" in special_ids:
        template.append("eos_token")
    special_tokens = []
    for name in template:
        if name in special_ids:
            token_id = special_ids[name]
            special_tokens.append({"id": name, "ids": [token_id], "tokens": [tokens[token_id]]})
    return processors.TemplateProcessing(
        single=template, pair=[*template, "$B"], special_tokens=special_tokens
    )


def _chat_template(metadata: GgufMetadata) -> str | dict[str, str] | None:
    """Return the chat template, or both by name if the file has another for tool use."""
    default: str | None = metadata.get("tokenizer.chat_template", str, None)
    tool_use: str | None = metadata.get("tokenizer.chat_template.tool_use", str, None)
    if default and tool_use:
        return {"default": default, "tool_use": tool_use}
    return default or None
