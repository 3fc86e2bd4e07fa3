"""Finds a checkpoint's tokenizer, loads it, and saves it to another folder."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

from outsize.checkpoint.atomic_io import copy_files, matching_files
from outsize.checkpoint.gguf import tokenizer as gguf
from outsize.checkpoint.gguf.source import GgufSource
from outsize.checkpoint.source import TOKENIZER_FILES, CheckpointSource, refuse_lfs_pointer
from outsize.errors import InputError, first_line
from outsize.inference.tokenizer import metaseq

_VOCABULARY_FILES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "tekken.json",
    "tiktoken.model",
)
_LFS_HEADER_BYTES = 64
# When metaseq's vocabulary is saved, its merges join it and everything is indented.
_SAVED_BYTES_PER_METASEQ_BYTE = 16


class TokenizerFiles:
    """Where a tokenizer is stored: in a GGUF's metadata, in metaseq's files or in transformers'.

    `own` says that `source` is the model that `config` describes, and not one that only lends its
    tokenizer. The config then helps transformers to choose the tokenizer's class.
    """

    def __init__(self, source: CheckpointSource, config: PreTrainedConfig, *, own: bool) -> None:
        self.folder = source.path
        self._model_name = source.name
        self._config = config
        self._is_models_own = own

        # A GGUF without a tokenizer may still have tokenizer files beside it.
        self.gguf_metadata = None
        if isinstance(source, GgufSource) and gguf.has_tokenizer(source.metadata):
            self.gguf_metadata = source.metadata
        self._metaseq_vocabulary = None
        if config.model_type == "opt" and not self._has_transformers_files():
            self._metaseq_vocabulary = self._first_existing(*metaseq.VOCABULARY_FILES)

    def load(self) -> Any:
        """Return the transformers tokenizer, or None if there are no tokenizer files."""
        try:
            return self._load()
        except InputError:
            raise
        except Exception as error:  # Each library and format fails in its own way.
            problem = first_line(error).rstrip(".")
            raise InputError(
                f"Cannot load the tokenizer of {self._model_name}: {problem}. "
                "Name another with --tokenizer."
            ) from None

    def save(self, backend: Any, folder: Path) -> None:
        """Write files for `AutoTokenizer` into `folder`. `backend` is what `load` returned."""
        if self._metaseq_vocabulary or self.gguf_metadata:
            backend.save_pretrained(folder)
        else:
            copy_files(self.folder, TOKENIZER_FILES, folder)

    def max_saved_bytes(self) -> int:
        """Return the most disk space that `save` takes."""
        if self.gguf_metadata:
            return gguf.max_saved_bytes(self.gguf_metadata)
        if self._metaseq_vocabulary:
            return _SAVED_BYTES_PER_METASEQ_BYTE * self._metaseq_vocabulary.stat().st_size
        return sum(path.stat().st_size for path in matching_files(self.folder, TOKENIZER_FILES))

    def absence(self) -> str:
        """Return a message that says that the files are missing, and how to supply them."""
        if self._config.model_type == "opt":
            remedy = (
                f"Put metaseq's gpt2-vocab.json and gpt2-merges.txt in {self.folder}, "
                "or add --tokenizer facebook/opt-125m, which every OPT and BlenderBot 3 shares."
            )
        else:
            remedy = "Name a model or folder that does with --tokenizer."
        return f"{self._model_name} has no tokenizer files. {remedy}"

    def _load(self) -> Any:
        if self.gguf_metadata:
            return gguf.build_tokenizer(self.gguf_metadata)
        vocabulary_path = self._metaseq_vocabulary or self._first_existing(*_VOCABULARY_FILES)
        if vocabulary_path is None:
            return None
        with vocabulary_path.open("rb") as file:
            refuse_lfs_pointer(vocabulary_path, file.read(_LFS_HEADER_BYTES))
        if self._metaseq_vocabulary:
            return metaseq.load_tokenizer(vocabulary_path)
        return _load_pretrained(self.folder, self._config if self._is_models_own else None)

    def _has_transformers_files(self) -> bool:
        """Return whether transformers can read the folder. metaseq has a vocab.json too."""
        if self._first_existing("tokenizer_config.json", "tokenizer.json"):
            return True
        return all((self.folder / name).is_file() for name in ("config.json", "vocab.json"))

    def _first_existing(self, *names: str) -> Path | None:
        paths = (self.folder / name for name in names)
        return next((path for path in paths if path.is_file()), None)


def _load_pretrained(folder: Path, config: PreTrainedConfig | None) -> Any:
    """Load a tokenizer from transformers' files, without running any code of the checkpoint's."""
    try:
        return AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False, local_files_only=True
        )
    except Exception as error:
        # The class that the files name may be the checkpoint's own, or gone from transformers.
        try:
            return PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
        except Exception:
            raise error from None
