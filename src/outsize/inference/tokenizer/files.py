"""Loads a tokenizer from the files in a folder or from a GGUF, and puts it in another."""

from pathlib import Path
from typing import Any

import transformers
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

from outsize.checkpoint.atomic_io import copy_files, matching_files
from outsize.checkpoint.gguf import tokenizer as gguf
from outsize.checkpoint.gguf.source import GgufSource
from outsize.checkpoint.source import (
    TOKENIZER_FILES,
    CheckpointSource,
    read_json,
    refuse_lfs_pointer,
)
from outsize.errors import InputError, first_line
from outsize.utils.units import MiB

_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")
_METASEQ_MERGES = {
    "gpt2-vocab.json": "gpt2-merges.txt",
    "gpt2-unified.json": None,
    "vocab.json": "merges.txt",
}
_MAX_UNMERGED_TOKENS = 1024  # bytes and special tokens
_METASEQ_IDS = {"bos_token": 2, "pad_token": 1, "eos_token": 2, "unk_token": 3}


class TokenizerFiles:
    def __init__(self, source: CheckpointSource, config: PreTrainedConfig, *, own: bool) -> None:
        self.folder, self._name, self._config, self._own = source.path, source.name, config, own
        self._gguf = source.metadata if isinstance(source, GgufSource) else None
        if self._gguf and not gguf.has_tokenizer(self._gguf):  # files beside it may have one
            self._gguf = None
        self._metaseq = self._first_of(*_METASEQ_MERGES) if config.model_type == "opt" else None
        if self._first_of("tokenizer_config.json", "tokenizer.json") or (
            self._first_of("config.json") and self._first_of("vocab.json")
        ):  # transformers' files, which it reads itself
            self._metaseq = None

    def _first_of(self, *names: str) -> Path | None:
        return next((path for name in names if (path := self.folder / name).is_file()), None)

    def load(self) -> Any:
        """None if there are no files."""
        try:
            if self._gguf:
                return gguf.build_tokenizer(self._gguf)
            if not (path := self._metaseq or self._first_of(*_VOCABULARY_FILES)):
                return None
            with path.open("rb") as file:
                refuse_lfs_pointer(path, file.read(64))
            return (
                _load_metaseq(path)
                if self._metaseq
                else _load(path.parent, self._config if self._own else None)
            )
        except InputError:
            raise
        except Exception as error:  # each library and format fails in its own way
            message = f"Cannot load the tokenizer of {self._name}: {first_line(error).rstrip('.')}."
            raise InputError(f"{message} Name another with --tokenizer.") from None

    def save(self, loaded: Any, folder: Path) -> None:
        """As `AutoTokenizer` reads it."""
        if self._metaseq or self._gguf:
            loaded.save_pretrained(folder)
        else:
            copy_files(self.folder, TOKENIZER_FILES, folder)

    def max_saved_bytes(self) -> int:
        if self._gguf:
            return gguf.max_saved_bytes(self._gguf)
        if self._metaseq:
            return 16 * self._metaseq.stat().st_size  # its merges join it, and all is indented
        return sum(path.stat().st_size for path in matching_files(self.folder, TOKENIZER_FILES))

    def absence(self) -> str:
        if self._config.model_type == "opt":
            return (
                f"{self._name} has no tokenizer files. Put metaseq's gpt2-vocab.json and gpt2-merges.txt in "
                f"{self.folder}, or add --tokenizer facebook/opt-125m, which every OPT and BlenderBot 3 shares."
            )
        return f"{self._name} has no tokenizer files. Name a model or folder that does with --tokenizer."


def _load(folder: Path, config: PreTrainedConfig | None) -> Any:
    try:
        return AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False, local_files_only=True
        )
    except Exception as error:  # the class that the files name may be the checkpoint's own, or gone from transformers
        try:
            return PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
        except Exception:
            raise error from None


def _read_metaseq(path: Path) -> tuple[dict[str, int], list[Any]]:
    fields = read_json(path, 32 * MiB)
    if not (name := _METASEQ_MERGES[path.name]):
        return fields["model"]["vocab"], fields["model"]["merges"]
    if not path.with_name(name).is_file():
        raise InputError(f"{path.parent} has {path.name} and lacks {name}. Put that there too.")
    lines = path.with_name(name).read_text(encoding="utf-8-sig").splitlines()
    merges = [line for line in lines if line.strip() and not line.startswith("#version")]
    if not merges and len(fields) > _MAX_UNMERGED_TOKENS:
        raise InputError(f"{path.with_name(name)} is empty. Download it again.")
    return fields, merges


def _load_metaseq(path: Path) -> Any:
    """Its files hold only the vocabulary and merges. The special tokens are in its code, by number."""
    vocabulary, pairs = _read_metaseq(path)
    merges: Any = [tuple(pair.split() if isinstance(pair, str) else pair) for pair in pairs]
    first = {number: token for token, number in vocabulary.items() if number in range(4)}
    if first.get(2) not in ("</s>", "<EOS>"):
        raise InputError(
            f"{path} is not metaseq's vocabulary: its token 2 is {first.get(2)!r}, not '</s>'. "
            "Use the one in metaseq's projects/OPT/assets, or add --tokenizer facebook/opt-125m."
        )
    special = {name: first[number] for name, number in _METASEQ_IDS.items()}
    return transformers.GPT2Tokenizer(
        vocab=vocabulary, merges=merges, add_bos_token=True, **special
    )
