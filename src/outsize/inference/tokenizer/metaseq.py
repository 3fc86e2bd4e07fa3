"""Builds a tokenizer from the vocabulary files that metaseq uses for OPT and BlenderBot 3.

Those files hold only a vocabulary and its merges. The special tokens are fixed in metaseq's code,
by id.
"""

from pathlib import Path
from typing import Any

import transformers

from outsize.checkpoint.source import read_json
from outsize.errors import InputError
from outsize.utils.units import MiB

# The file of merges that belongs to each vocabulary file. The unified file holds its own.
_MERGES_FILES = {
    "gpt2-vocab.json": "gpt2-merges.txt",
    "gpt2-unified.json": None,
    "vocab.json": "merges.txt",
}
VOCABULARY_FILES = tuple(_MERGES_FILES)

_SPECIAL_IDS = {"bos_token": 2, "pad_token": 1, "eos_token": 2, "unk_token": 3}
_NUM_RESERVED_IDS = 4
_MAX_VOCABULARY_BYTES = 32 * MiB
_MAX_UNMERGED_TOKENS = 1024  # Only bytes and special tokens exist without merges.


def load_tokenizer(vocabulary_path: Path) -> Any:
    """Return the transformers tokenizer for one of the `VOCABULARY_FILES`."""
    vocabulary, stored_merges = _read_vocabulary_and_merges(vocabulary_path)
    merges: Any = [
        tuple(merge.split() if isinstance(merge, str) else merge) for merge in stored_merges
    ]
    reserved = {
        token_id: token
        for token, token_id in vocabulary.items()
        if token_id in range(_NUM_RESERVED_IDS)
    }
    eos_token = reserved.get(_SPECIAL_IDS["eos_token"])
    if eos_token not in ("</s>", "<EOS>"):
        raise InputError(
            f"{vocabulary_path} is not metaseq's vocabulary: "
            f"its token 2 is {eos_token!r}, not '</s>'. "
            "Use the one in metaseq's projects/OPT/assets, or add --tokenizer facebook/opt-125m."
        )
    special_tokens = {role: reserved[token_id] for role, token_id in _SPECIAL_IDS.items()}
    return transformers.GPT2Tokenizer(
        vocab=vocabulary, merges=merges, add_bos_token=True, **special_tokens
    )


def _read_vocabulary_and_merges(vocabulary_path: Path) -> tuple[dict[str, int], list[Any]]:
    """Return the id of each token, and the merges. A merge is a pair, or a line of two tokens."""
    content = read_json(vocabulary_path, _MAX_VOCABULARY_BYTES)
    merges_name = _MERGES_FILES[vocabulary_path.name]
    if merges_name is None:
        return content["model"]["vocab"], content["model"]["merges"]

    merges_path = vocabulary_path.with_name(merges_name)
    if not merges_path.is_file():
        raise InputError(
            f"{vocabulary_path.parent} has {vocabulary_path.name} and lacks {merges_name}. "
            "Put that there too."
        )
    lines = merges_path.read_text(encoding="utf-8-sig").splitlines()
    merges = [line for line in lines if line.strip() and not line.startswith("#version")]
    if not merges and len(content) > _MAX_UNMERGED_TOKENS:
        raise InputError(f"{merges_path} is empty. Download it again.")
    return content, merges
