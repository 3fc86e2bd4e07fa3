"""What the user asks for. The command line's flags and the Python API's keywords both end up here."""

import re
import shlex
from dataclasses import dataclass, fields
from fractions import Fraction
from pathlib import Path
from typing import Any

from outsize.errors import InputError

_TYPICAL_KEPT_SHARE = 0.4
CHOICES = {
    "device": ("auto", "cpu", "cuda"),
    "dtype": ("auto", "float32", "float16", "bfloat16"),
    "io": ("auto", "direct", "cached"),
    "parallel": ("auto", "tensor", "pipeline"),
    "quantize": ("none", "int8", "int4"),
    "kv_dtype": ("auto", "int8"),
    "kv_evict": ("none", "h2o"),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require_positive(name: str, value: int | None) -> None:
    if value is not None and (not isinstance(value, int) or value < 1):
        raise InputError(f"{flag(name)} is {value!r}, and must be a whole number of at least 1.")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The budget, and where and how the model runs. A budget left out is what is free."""

    ram: str | int | None = None
    vram: str | int | None = None
    disk: str | int | None = None
    scratch: str | Path | None = None
    device: str = "auto"
    dtype: str = "auto"
    io: str = "auto"
    context: int | None = None
    tokenizer: str | Path | None = None
    download_dir: str | Path | None = None
    random_weights: bool = False
    adapter: str | Path | None = None
    quantize: str = "none"
    """Rounds the weights to 8 or 4 bits, once, into a cache under `scratch`."""
    kv_dtype: str = "auto"
    kv_evict: str = "none"
    kv_keep: str | float | None = None
    """A share of the prompt's length (0.4, "40%") or a whole number of tokens. It turns eviction on."""
    ranks: int | None = None
    """One for each GPU, or CPU processes. By default, the GPUs that help."""
    parallel: str = "auto"
    draft: str | Path = "auto"
    """A small model that guesses tokens. `auto` guesses only from the text itself, and `none` not at all."""

    def __post_init__(self) -> None:
        for name in ("quantize", "draft"):
            if getattr(self, name) is None:
                object.__setattr__(self, name, "none")
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(
                    f"{flag(name)} is {getattr(self, name)!r}, and must be one of {', '.join(choices)}."
                )
        require_positive("context", self.context)
        require_positive("ranks", self.ranks)
        self.kept_tokens(1)
        if self.has_draft and self.evicts:
            raise InputError(
                "--draft cannot go with --kv-evict or --kv-keep, since a guess would change what is kept."
            )
        if self.adapter and self.random_weights:
            raise InputError(
                "--adapter needs the weights that it was trained on, so it cannot go with random ones."
            )

    @property
    def evicts(self) -> bool:
        return self.kv_evict == "h2o" or self.kv_keep is not None

    @property
    def has_draft(self) -> bool:
        return self.draft not in ("auto", "none")

    @property
    def quantizes(self) -> bool:
        return self.quantize != "none"

    @property
    def is_lossy(self) -> bool:
        """Of the KV cache alone."""
        return self.evicts or self.kv_dtype != "auto"

    def kept_tokens(self, prompt_tokens: int) -> int | None:
        """The slots, heavy and recent together, of a sequence with such a prompt."""
        if not self.evicts:
            return None
        text = str(_TYPICAL_KEPT_SHARE if self.kv_keep is None else self.kv_keep).strip()
        if re.fullmatch(r"\d{1,9}", text) and int(text) >= 2:
            return int(text)
        if re.fullmatch(r"\d*\.\d+|\d+(\.\d+)?%", text):
            share = Fraction(text.rstrip("%")) / (100 if text.endswith("%") else 1)
            if 0 < share <= 1:
                return max(2, int(share * prompt_tokens))
        raise InputError(
            f"--kv-keep is {text}. Give a share of the prompt, such as 0.4, or 2 or more tokens."
        )

    def flags(self) -> str:
        return as_flags(self)


def as_flags(settings: Any) -> str:
    """A dataclass's fields as they would be typed, defaults left out."""
    words = []
    for field in fields(settings):
        value = getattr(settings, field.name)
        if value is True:
            words.append(flag(field.name))
        elif value != field.default:
            in_bytes = isinstance(value, int) and field.name in ("ram", "vram", "disk")
            words += [
                flag(field.name),
                *map(
                    str, value if isinstance(value, tuple) else [f"{value}B" if in_bytes else value]
                ),
            ]
    return shlex.join(words)
