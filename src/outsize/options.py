"""The options that every job takes, and the way in which a setting is declared.

A setting is a field of a dataclass: `Options` here, `SamplingParams`, `TrainConfig` or
`LoopConfig`. The field is a keyword of the Python API. With a `CliFlag` in its annotation, it is a
flag of the commands too, so adding a setting takes one edit.
"""

import re
import shlex
from dataclasses import KW_ONLY, Field, dataclass, fields
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from outsize.errors import InputError

_DEFAULT_KEPT_SHARE = 0.4
_MIN_KEPT_TOKENS = 2  # Eviction keeps both much-attended and recent tokens, so one of each.


@dataclass(frozen=True)
class CliFlag:
    """How the command line offers a field. The flag's name, type and default are the field's."""

    panel: str
    """The heading that the flag is under in `--help`."""
    help: str
    _: KW_ONLY
    metavar: str | None = None
    """What stands for the value in `--help`. By default, that is the `choices`."""
    choices: tuple[str, ...] = ()
    is_size: bool = False
    """Whether the value is a size such as "1GiB", which Python may also give in bytes."""
    parse_as: Any = None
    """The type that the command line parses. By default, it is the first of the field's types."""


def cli_flag_of(setting: Field[Any]) -> CliFlag | None:
    """Return the `CliFlag` of a dataclass's field, or None if only Python can set the field."""
    if get_origin(setting.type) is not Annotated:
        return None
    cli_flag: CliFlag = get_args(setting.type)[1]
    return cli_flag


@dataclass(frozen=True, kw_only=True)
class Options:
    """The budget, and where and how the model runs. A budget that is left out is what is free."""

    ram: Annotated[
        str | int | None,
        CliFlag("Budget", "The peak of all ranks on a host, as 1GiB or 80%.", is_size=True),
    ] = None
    vram: Annotated[
        str | int | None,
        CliFlag("Budget", "On each GPU, CUDA's context included.", is_size=True),
    ] = None
    disk: Annotated[
        str | int | None,
        CliFlag("Budget", "Scratch space. Each budget's default is what is free.", is_size=True),
    ] = None
    scratch: Annotated[
        Path | str | None,
        CliFlag("Budget", "Where scratch files go. Default: ~/.cache/outsize.", metavar="DIR"),
    ] = None
    prompt_cache: Annotated[
        str | int | None,
        CliFlag("Budget", "Keep computed prompts on disk, across restarts.", is_size=True),
    ] = None
    """It is kept under `scratch`, and counts toward `disk`."""
    device: Annotated[
        str,
        CliFlag("Model", "auto uses a GPU if it can.", choices=("auto", "cpu", "cuda")),
    ] = "auto"
    dtype: Annotated[
        str,
        CliFlag(
            "Model",
            "float32, float16 or bfloat16. Weights stay as stored.",
            metavar="DTYPE",
            choices=("auto", "float32", "float16", "bfloat16"),
        ),
    ] = "auto"
    io: Annotated[
        str,
        CliFlag(
            "Model",
            "auto uses the page cache if weights stay in it.",
            choices=("auto", "direct", "cached"),
        ),
    ] = "auto"
    context: Annotated[
        int | None,
        CliFlag("Budget", "The longest prompt and answer, in tokens.", metavar="N"),
    ] = None
    tokenizer: Annotated[
        str | Path | None,
        CliFlag("Model", "Take the tokenizer from another model or folder.", metavar="NAME"),
    ] = None
    chat_template: Annotated[
        Path | str | None,
        CliFlag("Model", "A Jinja chat template in place of the model's.", metavar="FILE"),
    ] = None
    download_dir: Annotated[
        Path | str | None,
        CliFlag("Model", "Default: the Hugging Face cache.", metavar="DIR"),
    ] = None
    random_weights: Annotated[
        bool,
        CliFlag("Model", "Only a config is needed."),
    ] = False
    adapter: Annotated[
        str | Path | None,
        CliFlag("Model", "A LoRA adapter in PEFT's format.", metavar="DIR"),
    ] = None
    quantize: Annotated[
        str,
        CliFlag(
            "Lossy", "Round the weights, once, into a cache.", choices=("none", "int8", "int4")
        ),
    ] = "none"
    """The cache is kept under `scratch`."""
    kv_dtype: Annotated[
        str,
        CliFlag("Lossy", "int8 halves the KV cache.", choices=("auto", "int8")),
    ] = "auto"
    kv_evict: Annotated[
        str,
        CliFlag("Lossy", "h2o keeps only recent and much-attended keys.", choices=("none", "h2o")),
    ] = "none"
    kv_keep: Annotated[
        str | float | None,
        CliFlag("Lossy", "A share of the prompt (default 0.4) or tokens.", metavar="0.4|N"),
    ] = None
    """A share may also be written as "40%". Giving any value turns eviction on."""
    ranks: Annotated[
        int | None,
        CliFlag("Ranks", "GPUs or CPU processes. Default: the GPUs that help.", metavar="N"),
    ] = None
    parallel: Annotated[
        str,
        CliFlag("Ranks", "How generation splits a model.", choices=("auto", "tensor", "pipeline")),
    ] = "auto"
    draft: Annotated[
        str | Path,
        CliFlag(
            "Model", "A small model that drafts tokens. Lossless.", metavar="auto|none|mtp|MODEL"
        ),
    ] = "auto"
    """With "mtp", draft tokens come from the model's own multi-token head, and with "none" there
    are none. "auto" takes them from the text itself, and from that head if the plan gains."""

    def __post_init__(self) -> None:
        for name in ("quantize", "draft"):  # Python's callers may write None for "none".
            if getattr(self, name) is None:
                object.__setattr__(self, name, "none")
        require_choices(self)
        require_positive("context", self.context)
        require_positive("ranks", self.ranks)
        self.kept_tokens(prompt_tokens=1)  # This refuses a bad --kv-keep.
        if self.asks_for_drafts and self.evicts:
            raise InputError(
                "--draft cannot go with --kv-evict or --kv-keep, "
                "since a draft token would change what is kept."
            )
        if self.adapter and self.random_weights:
            raise InputError(
                "--adapter needs the weights that it was trained on, "
                "so it cannot go with random ones."
            )

    @property
    def evicts(self) -> bool:
        """Return whether tokens are evicted from the KV cache."""
        return self.kv_evict == "h2o" or self.kv_keep is not None

    @property
    def has_draft(self) -> bool:
        """Return whether `draft` names a draft model."""
        return self.asks_for_drafts and self.draft != "mtp"

    @property
    def asks_for_drafts(self) -> bool:
        """Return whether `draft` names a draft model, or the model's own head."""
        return self.draft not in ("auto", "none")

    @property
    def quantizes(self) -> bool:
        """Return whether outsize is to quantize the weights."""
        return self.quantize != "none"

    @property
    def is_lossy(self) -> bool:
        """Return whether the KV cache is rounded or evicted. This says nothing of the weights."""
        return self.evicts or self.kv_dtype != "auto"

    def kept_tokens(self, prompt_tokens: int) -> int | None:
        """Return how many tokens eviction keeps of a sequence with such a prompt, or None for all.

        That counts the much-attended tokens and the recent ones together.
        """
        if not self.evicts:
            return None
        keep = _DEFAULT_KEPT_SHARE if self.kv_keep is None else self.kv_keep
        text = str(keep).strip()
        if re.fullmatch(r"\d{1,9}", text) and int(text) >= _MIN_KEPT_TOKENS:
            return int(text)
        share = _parse_share(text)
        if share is None or not 0 < share <= 1:
            raise InputError(
                f"--kv-keep is {text}. "
                "Give a share of the prompt, such as 0.4, or 2 or more tokens."
            )
        return max(_MIN_KEPT_TOKENS, int(share * prompt_tokens))

    def flags(self) -> str:
        """Return these options as they would be typed, without those that have their defaults."""
        return as_flags(self)


def _parse_share(text: str) -> Fraction | None:
    """Return the exact value of a text such as "0.4" or "40%", or None if it has another form."""
    if re.fullmatch(r"\d*\.\d+", text):
        return Fraction(text)
    if re.fullmatch(r"\d+(\.\d+)?%", text):
        return Fraction(text.removesuffix("%")) / 100
    return None


def flag(name: str) -> str:
    """Return the flag for a setting's name: `--top-p` for `top_p`."""
    return "--" + name.replace("_", "-")


def as_flags(settings: Any) -> str:
    """Return a dataclass of settings as it would be typed, without the fields at their defaults."""
    words = []
    for setting in fields(settings):
        value = getattr(settings, setting.name)
        if value is True:
            words.append(flag(setting.name))
        elif value != setting.default:
            words.append(flag(setting.name))
            words += _value_words(setting, value)
    return shlex.join(words)


def _value_words(setting: Field[Any], value: object) -> list[str]:
    """Return the words that follow a flag on the command line."""
    if isinstance(value, tuple):
        return [str(item) for item in value]
    cli_flag = cli_flag_of(setting)
    if cli_flag and cli_flag.is_size and isinstance(value, int):
        return [f"{value}B"]
    return [str(value)]


def require_choices(settings: Any) -> None:
    """Raise unless every field of a dataclass that lists its choices has one of them."""
    for setting in fields(settings):
        cli_flag = cli_flag_of(setting)
        value = getattr(settings, setting.name)
        if cli_flag and cli_flag.choices and value not in cli_flag.choices:
            choices = ", ".join(cli_flag.choices)
            raise InputError(f"{flag(setting.name)} is {value!r}, and must be one of {choices}.")


def require_positive(name: str, value: int | None) -> None:
    """Raise unless the setting `name` is left out, or is a whole number of at least 1."""
    if value is not None and (not isinstance(value, int) or value < 1):
        raise InputError(f"{flag(name)} is {value!r}, and must be a whole number of at least 1.")
