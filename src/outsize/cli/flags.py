"""The flags that several commands share. Each group is a dataclass, whose fields become a command's options."""

import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from outsize.errors import InputError
from outsize.options import Options, flag
from outsize.train.config import LoopConfig, TrainConfig
from outsize.utils.units import parse_size


def option(panel: str, text: str, metavar: str | None = None, *names: str) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A hub id, a folder or a weight file.", show_default=False)
]
MaxNewTokens = Annotated[int | None, option("Answer", "Default: the model's, or 512.", "N")]
Raw = Annotated[bool, option("Answer", "Skip the chat template.", None, "--raw")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask before a very slow job.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


@dataclass(frozen=True)
class JobFlags:
    ram: Annotated[
        str | None, option("Budget", "The peak of all ranks on a host, as 1GiB or 80%.", "SIZE")
    ] = None
    vram: Annotated[
        str | None, option("Budget", "On each GPU, CUDA's context included.", "SIZE")
    ] = None
    disk: Annotated[
        str | None,
        option("Budget", "Scratch space. Each budget's default is what is free.", "SIZE"),
    ] = None
    scratch: Annotated[
        Path | None, option("Budget", "Where scratch files go. Default: ~/.cache/outsize.", "DIR")
    ] = None
    context: Annotated[
        int | None, option("Budget", "The longest prompt and answer, in tokens.", "N")
    ] = None
    device: Annotated[str, option("Model", "auto uses a GPU if it can.", "auto|cpu|cuda")] = "auto"
    dtype: Annotated[
        str, option("Model", "float32, float16 or bfloat16. Weights stay as stored.", "DTYPE")
    ] = "auto"
    io: Annotated[
        str,
        option("Model", "auto uses the page cache if weights stay in it.", "auto|direct|cached"),
    ] = "auto"
    tokenizer: Annotated[
        str | None, option("Model", "Take the tokenizer from another model or folder.", "NAME")
    ] = None
    download_dir: Annotated[
        Path | None, option("Model", "Default: the Hugging Face cache.", "DIR")
    ] = None
    random_weights: Annotated[
        bool, option("Model", "Only a config is needed.", None, "--random-weights")
    ] = False
    adapter: Annotated[str | None, option("Model", "A LoRA adapter in PEFT's format.", "DIR")] = (
        None
    )
    draft: Annotated[
        str, option("Model", "A small model that guesses tokens. Lossless.", "auto|none|MODEL")
    ] = "auto"
    ranks: Annotated[
        int | None, option("Ranks", "GPUs or CPU processes. Default: the GPUs that help.", "N")
    ] = None
    parallel: Annotated[
        str, option("Ranks", "How generation splits a model.", "auto|tensor|pipeline")
    ] = "auto"
    quantize: Annotated[
        str, option("Lossy", "Round the weights, once, into a cache.", "none|int8|int4")
    ] = "none"
    kv_dtype: Annotated[str, option("Lossy", "int8 halves the KV cache.", "auto|int8")] = "auto"
    kv_evict: Annotated[
        str, option("Lossy", "h2o keeps only recent and much-attended keys.", "none|h2o")
    ] = "none"
    kv_keep: Annotated[
        str | None, option("Lossy", "A share of the prompt (default 0.4) or tokens.", "0.4|N")
    ] = None

    def options(self) -> Options:
        """Checks what it can before torch is imported."""
        for name in ("ram", "vram", "disk"):
            if (size := getattr(self, name)) is not None:
                parse_size(size, option=flag(name), total_bytes=0)
        return Options(**asdict(self))

    def without_draft(self) -> Options:
        """For a command that writes no answers."""
        if (options := self.options()).has_draft:
            raise InputError("--draft goes with run, batch and serve.")
        return options


@dataclass(frozen=True)
class AnswerFlags:
    max_new_tokens: MaxNewTokens = None
    temperature: Annotated[
        float | None, option("Answer", "0 is greedy. Default: the model's.", "T")
    ] = None
    top_p: Annotated[
        float | None, option("Answer", "Sample from the likeliest tokens that sum to P.", "P")
    ] = None
    top_k: Annotated[
        int | None, option("Answer", "Sample from the K likeliest tokens; 0 is all.", "K")
    ] = None
    min_p: Annotated[
        float | None, option("Answer", "Drop tokens under P times the likeliest.", "P")
    ] = None
    repetition_penalty: Annotated[
        float | None, option("Answer", "1 is none. Default: the model's.", "X")
    ] = None
    seed: Annotated[int | None, option("Answer", "Makes sampling repeat.", "N")] = None
    stop: Annotated[
        list[str] | None, option("Answer", "End before this text. May be given again.", "TEXT")
    ] = None
    ignore_eos: Annotated[
        bool, option("Answer", "Go on past the end-of-text token.", None, "--ignore-eos")
    ] = False
    no_think: Annotated[
        bool, option("Answer", "Turn a model's reasoning off.", None, "--no-think")
    ] = False

    def settings(self) -> dict[str, Any]:
        return asdict(self) | {"stop": self.stop or None}


@dataclass(frozen=True)
class TrainFlags:
    steps: Annotated[
        int | None, option("Training", "How many updates. Default: one epoch.", "N")
    ] = None
    epochs: Annotated[float | None, option("Training", "How many times through the data.", "N")] = (
        None
    )
    seq_len: Annotated[
        int | None, option("Training", "The tokens in a row. Default: 512.", "N")
    ] = None
    lr: Annotated[
        float | None, option("Training", "Default: 2e-5, with LoRA 2e-4, from scratch 3e-4.", "X")
    ] = None
    warmup_steps: Annotated[
        int | None, option("Training", "Then a cosine to a tenth. Default: 5%.", "N")
    ] = None
    weight_decay: Annotated[float | None, option("Training", "Of matrices. Default: 0.", "X")] = (
        None
    )
    betas: Annotated[
        tuple[float, float] | None, option("Training", "Default: 0.9 0.999.", "B1 B2")
    ] = None
    max_grad_norm: Annotated[
        float | None, option("Training", "Default: 1. With 0, no clipping.", "X")
    ] = None
    lora: Annotated[
        int | None, option("Training", "Train an adapter, and leave the model frozen.", "RANK")
    ] = None
    lora_alpha: Annotated[float | None, option("Training", "Default: twice the rank.", "X")] = None
    lora_targets: Annotated[
        str | None, option("Training", "As q_proj,v_proj. Default: all linear.", "NAMES")
    ] = None
    from_scratch: Annotated[
        bool, option("Training", "New weights, from the config.", None, "--from-scratch")
    ] = False
    validation: Annotated[
        float | None, option("Training", "The share held out. Default: 0.02.", "SHARE")
    ] = None
    save_every: Annotated[
        int | None, option("Training", "Steps between checkpoints. Default: 30 min.", "N")
    ] = None
    seed: Annotated[
        int | None, option("Training", "Of shuffling, dropout and new weights. Default: 0.", "N")
    ] = None

    def settings(self, batch: int | None) -> tuple[TrainConfig, LoopConfig]:
        given: dict[str, Any] = {
            name: value
            for name, value in (asdict(self) | {"batch": batch}).items()
            if value is not None
        }
        train_config, loop_config = (
            {f.name: given[f.name] for f in fields(kind) if f.name in given}
            for kind in (TrainConfig, LoopConfig)
        )
        return TrainConfig(**train_config), LoopConfig(**loop_config)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer a group's fields in place of the parameter that takes the group."""
    own = inspect.signature(command).parameters.values()
    groups = {
        p.name: p.annotation for p in own if p.annotation in (JobFlags, AnswerFlags, TrainFlags)
    }

    @wraps(command)
    def flattened(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(
                **{field: values.pop(field) for field in inspect.signature(group).parameters}
            )
        command(**values)

    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for each in own
        for parameter in (
            inspect.signature(groups[each.name]).parameters.values()
            if each.name in groups
            else [each]
        )
    ]
    flattened.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flattened.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flattened
