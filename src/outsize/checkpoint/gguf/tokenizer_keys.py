"""Describes a transformers tokenizer in a GGUF's keys, so that llama.cpp gives the same ids."""

import json
from collections.abc import Collection
from typing import Any

from outsize.checkpoint.gguf.metadata import GgufMetadata
from outsize.checkpoint.gguf.pretokenizers import PRE_TOKENIZERS
from outsize.checkpoint.gguf.settings import Keys
from outsize.checkpoint.gguf.tokenizer import (
    BYTE_LEVEL_MODEL,
    GEMMA_4_MODEL,
    SENTENCEPIECE_MODEL,
    SENTENCEPIECE_SPACE,
    SPECIAL_TOKEN_ROLES,
    byte_level_pre_tokenizer,
)
from outsize.checkpoint.gguf.vocabulary import TokenType
from outsize.errors import InputError

_PROBE = (
    "It's DON'T we'LL camelCase HTTPServer x2 1 22 333 4444 1234567 3.14 a/b ./c?!\n\n/d `e` $f+g"
    "  two   three \t\n \r\n naïve e\u0301a हिन्दी Привет 语言model かな 한국어 🙂, end  "
)
"""Text on which the pre-tokenizers differ."""
_DECOMPOSED = "e\u0301"
_UNMERGED_SCORE = -1e9
_UNUSED_MERGE = "  "
"""llama.cpp needs a list of merges, which cannot be empty. This one joins no tokens."""


def copied_tokenizer_keys(metadata: GgufMetadata) -> Keys:
    """Return the keys of a GGUF's own tokenizer, without its chat templates."""
    return {
        key: value for key, value in metadata.values.items() if key.startswith("tokenizer.ggml.")
    }


def chat_template_keys(template: str | dict[str, str] | None) -> Keys:
    """Return the keys for a tokenizer's chat template, or for its several named ones."""
    named = dict(template) if isinstance(template, dict) else {"default": template or ""}
    keys: Keys = {"tokenizer.chat_template": named.pop("default", "")}
    keys |= {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
    keys["tokenizer.chat_templates"] = list(named)
    return {key: value for key, value in keys.items() if value}


def tokenizer_keys(
    tokenizer: Any, vocabulary_size: int, eos_ids: Collection[int], *, is_gemma_4: bool
) -> Keys:
    """Return the keys for a tokenizer. `eos_ids` are the tokens that end the model's answers."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model = json.loads(backend.model.__getstate__()) if backend else {}
    if backend is None or model.get("type") != "BPE":
        raise _cannot_describe("is not a BPE tokenizer")
    tokens, token_types = _tokens_and_types(backend, model, vocabulary_size)
    merges = [" ".join(merge) if isinstance(merge, list) else merge for merge in model["merges"]]

    keys: Keys = {"tokens": tokens, "token_type": token_types}
    if not model.get("byte_fallback") or _has_byte_alphabet(model):
        keys |= _byte_level_keys(backend, model) | {"merges": merges or [_UNUSED_MERGE]}
    else:
        first_token = backend.encode("a", add_special_tokens=False).tokens[0]
        keys["add_space_prefix"] = first_token.startswith(SENTENCEPIECE_SPACE)
        if is_gemma_4:
            keys |= {"model": GEMMA_4_MODEL, "merges": merges}
        else:
            keys |= {"model": SENTENCEPIECE_MODEL, "scores": _scores(tokens, merges)}
    keys |= _special_keys(tokenizer, eos_ids)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _cannot_describe(problem: str) -> InputError:
    return InputError(
        f"The model's tokenizer {problem}, so outsize cannot put it in a GGUF. "
        "Write safetensors, and use llama.cpp's converter."
    )


def _has_byte_alphabet(model: dict[str, Any]) -> bool:
    return "<0x00>" not in model["vocab"]


def _tokens_and_types(
    backend: Any, model: dict[str, Any], vocabulary_size: int
) -> tuple[list[str], list[int]]:
    """Return a token for each row of the embedding, with placeholders for those that pad it."""
    added = backend.get_added_tokens_decoder()
    by_id = {token_id: token for token, token_id in model["vocab"].items()}
    by_id |= {token_id: token.content for token_id, token in added.items()}
    tokens = []
    token_types = []
    for token_id in range(vocabulary_size):
        token = by_id.get(token_id)
        if token is None:
            token, token_type = f"[PAD{token_id}]", TokenType.UNUSED
        elif model.get("byte_fallback") and len(token) == 6 and token.startswith("<0x"):
            token_type = TokenType.BYTE
        elif token_id in added:
            is_control = added[token_id].special
            token_type = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
        else:
            token_type = TokenType.NORMAL
        tokens.append(token)
        token_types.append(int(token_type))
    return tokens, token_types


def _byte_level_keys(backend: Any, model: dict[str, Any]) -> Keys:
    """Name the pre-tokenizer of llama.cpp's that cuts text as this tokenizer's does."""
    normalize = backend.normalizer.normalize_str if backend.normalizer else str
    composes = normalize(_DECOMPOSED) != _DECOMPOSED
    if normalize(_PROBE).replace("\u00e9", _DECOMPOSED) != _PROBE:
        raise _cannot_describe("changes text before cutting it")

    def words(pre_tokenizer: Any) -> list[str]:
        return [word for word, _ in pre_tokenizer.pre_tokenize_str(_PROBE)]

    expected = words(backend.pre_tokenizer) if backend.pre_tokenizer else []
    names = [
        name
        for name, rule in PRE_TOKENIZERS.items()
        if words(byte_level_pre_tokenizer(rule)) == expected
    ]
    if not names:
        raise _cannot_describe("cuts text into words in a way that outsize does not know")
    prefers_whole_words = bool(model.get("ignore_merges"))
    alike = [n for n in names if PRE_TOKENIZERS[n].prefers_whole_words == prefers_whole_words]
    keys: Keys = {"model": BYTE_LEVEL_MODEL, "pre": (alike or names)[0]}
    if composes:
        keys["normalizer.nfc"] = True
    return keys


def _scores(tokens: list[str], merges: list[str]) -> list[float]:
    """Return SentencePiece's scores, under which the earliest merge makes the best token."""
    scores: dict[str, float] = {}
    for rank, merge in enumerate(merges):
        scores.setdefault(merge.replace(" ", ""), -float(rank))
    return [scores.get(token, _UNMERGED_SCORE) for token in tokens]


def _special_keys(tokenizer: Any, eos_ids: Collection[int]) -> Keys:
    keys: Keys = {}
    for name, role in SPECIAL_TOKEN_ROLES.items():
        token_id = getattr(tokenizer, f"{name}_id")
        if token_id is not None:
            keys[f"{role}_token_id"] = token_id
    # A file has room for three tokens that end an answer. llama.cpp knows others by spelling.
    free_roles = [role for role in ("eos", "eot", "eom") if f"{role}_token_id" not in keys]
    other_ids = sorted(set(eos_ids) - {keys.get("eos_token_id")})
    keys |= {f"{role}_token_id": each for role, each in zip(free_roles, other_ids, strict=False)}

    plain_ids = tokenizer.encode("a", add_special_tokens=False)
    token_ids = tokenizer.encode("a")
    keys["add_bos_token"] = token_ids[0] != plain_ids[0]
    keys["add_eos_token"] = token_ids[-1] != plain_ids[-1]
    if keys["add_bos_token"]:
        keys["bos_token_id"] = token_ids[0]
    return keys
