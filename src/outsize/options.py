"""What the user asks for. The command line's flags and the Python API's keywords both end up here."""

import shlex
from dataclasses import dataclass, fields
from pathlib import Path

from outsize.errors import InputError

CHOICES = {
    "device": ("auto", "cpu", "cuda"),
    "dtype": ("auto", "float32", "float16", "bfloat16"),
    "io": ("auto", "direct", "cached"),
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

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{flag(name)} is {getattr(self, name)!r}, and must be one of {', '.join(choices)}.")
        require_positive("context", self.context)

    def flags(self) -> str:
        """These options as they would be typed, defaults left out."""
        words = []
        for field in fields(self):
            value = getattr(self, field.name)
            if value is True:
                words.append(flag(field.name))
            elif value != field.default:
                in_bytes = isinstance(value, int) and field.name != "context"
                words += [flag(field.name), f"{value}B" if in_bytes else str(value)]
        return shlex.join(words)
