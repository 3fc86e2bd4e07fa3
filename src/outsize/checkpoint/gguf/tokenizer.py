"""Builds transformers' tokenizer from a GGUF's vocabulary, to give the ids that llama.cpp gives."""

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
from outsize.checkpoint.gguf.header import GgufArray, GgufMetadata
from outsize.checkpoint.gguf.pretokenizers import WORD_RULES
from outsize.errors import InputError

_SPACE = "▁"
_TEMPLATE = "tokenizer.chat_template"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_MAX_PIECE_CHARACTERS = 256
_SAVED_BYTES_PER_TOKEN = 256  # with its merges, indented


def has_tokenizer(metadata: GgufMetadata) -> bool:
    return vocabulary.TOKENS in metadata.values


def max_saved_bytes(metadata: GgufMetadata) -> int:
    return _SAVED_BYTES_PER_TOKEN * len(vocabulary.tokens(metadata))


def build_tokenizer(metadata: GgufMetadata) -> Any:
    kind = metadata.get("tokenizer.ggml.model", str)
    if kind not in ("gpt2", "llama"):
        raise _unread(metadata, f"a tokenizer of the kind {kind[:40]!r}")
    # transformers copies what it is given by way of JSON, so it gets an empty one, which is filled afterwards.
    wrapper = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(BPE()))
    backend, tokens = wrapper.backend_tokenizer, list(vocabulary.tokens(metadata))
    usually_adds_bos = (_fill_byte_level if kind == "gpt2" else _fill_sentencepiece)(
        backend, metadata, tokens
    )
    named = {
        name: at
        for name, role in _ROLES.items()
        if (at := vocabulary.special_id(metadata, role)) is not None
    }
    backend.add_tokens(list(_added_tokens(metadata, tokens)))
    for name, at in named.items():
        setattr(wrapper, name, tokens[at])
    adds_bos = (
        metadata.get("tokenizer.ggml.add_bos_token", bool, usually_adds_bos)
        and "bos_token" in named
    )
    adds_eos = metadata.get("tokenizer.ggml.add_eos_token", bool, False) and "eos_token" in named
    pieces = ["bos_token"] * adds_bos + ["$A"] + ["eos_token"] * adds_eos
    marks = [
        {"id": name, "ids": [named[name]], "tokens": [tokens[named[name]]]}
        for name in pieces
        if name in named
    ]
    backend.post_processor = processors.TemplateProcessing(
        single=pieces, pair=[*pieces, "$B"], special_tokens=marks
    )
    wrapper.chat_template = _chat_template(metadata)
    return wrapper


def _unread(metadata: GgufMetadata, what: str) -> InputError:
    return InputError(
        f"{metadata.path} has {what}, which outsize does not read. Name the original with --tokenizer."
    )


def _fill_byte_level(backend: Any, metadata: GgufMetadata, tokens: list[str]) -> bool:
    """Returns whether a text starts with a mark, where the file does not say."""
    name = metadata.get("tokenizer.ggml.pre", str, "default")
    if not (rule := WORD_RULES.get(name)):
        raise _unread(metadata, f"the pre-tokenizer {name[:40]!r}")
    ids = {token: at for at, token in enumerate(tokens)}
    merges = list(
        _stated_merges(metadata.array("tokenizer.ggml.merges", of_text=True), tokens, ids)
    )
    backend.model = BPE(ids, merges, ignore_merges=rule.prefers_whole_words)
    if metadata.get("tokenizer.ggml.normalizer.nfc", bool, False):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    return rule.adds_bos


def _stated_merges(
    merges: GgufArray, tokens: list[str], ids: dict[str, int]
) -> Iterator[tuple[str, str]]:
    """Made of the vocabulary's own strings, which takes a third of the memory."""
    for merge in merges:
        left, _, right = merge.partition(" ")
        if left in ids and right in ids and left + right in ids:
            yield tokens[ids[left]], tokens[ids[right]]


def _fill_sentencepiece(backend: Any, metadata: GgufMetadata, tokens: list[str]) -> bool:
    ids, unknown = (
        {token: at for at, token in enumerate(tokens)},
        vocabulary.special_id(metadata, "unknown"),
    )
    merges = list(_scored_merges(metadata, tokens, ids))
    fallback = {} if unknown is None else {"unk_token": tokens[unknown]}
    backend.model = BPE(ids, merges, fuse_unk=True, byte_fallback=True, **fallback)
    has_prefix = metadata.get("tokenizer.ggml.add_space_prefix", bool, True)
    backend.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * has_prefix, normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * has_prefix])
    return True


def _scored_merges(
    metadata: GgufMetadata, tokens: list[str], ids: dict[str, int]
) -> Iterator[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token of the highest score."""
    scores = list(metadata.array("tokenizer.ggml.scores", length=len(tokens)))
    kinds = list(vocabulary.token_types(metadata))
    for at in sorted(range(len(tokens)), key=lambda at: (-scores[at], -len(tokens[at]))):
        token = tokens[at]
        if kinds[at] == vocabulary.NORMAL and len(token) <= _MAX_PIECE_CHARACTERS:
            for cut in range(len(token) - 1, 0, -1):
                if (left := ids.get(token[:cut])) is not None and (
                    right := ids.get(token[cut:])
                ) is not None:
                    yield tokens[left], tokens[right]


def _added_tokens(metadata: GgufMetadata, tokens: list[str]) -> Iterator[AddedToken]:
    """Those that are found in a text before it is cut into words. Control tokens are left out of answers."""
    name = metadata.get("general.name", str, "").lower()
    takes_spaces = (
        "phi-3" in name or "phi3" in name
    )  # no key says so, and llama.cpp goes by the name too
    for token, kind in zip(tokens, vocabulary.token_types(metadata), strict=True):
        is_control = (
            kind in (vocabulary.UNKNOWN, vocabulary.CONTROL) or token in vocabulary.ENDS_OF_TURNS
        )
        if token and (is_control or kind == vocabulary.USER_DEFINED):
            rstrip = takes_spaces and token not in ("<unk>", "<s>", "<|endoftext|>")
            yield AddedToken(token, special=is_control, normalized=False, rstrip=rstrip)


def _chat_template(metadata: GgufMetadata) -> str | dict[str, str] | None:
    usual, for_tools = (
        metadata.get(_TEMPLATE, str, None),
        metadata.get(f"{_TEMPLATE}.tool_use", str, None),
    )
    return {"default": usual, "tool_use": for_tools} if usual and for_tools else usual or None
