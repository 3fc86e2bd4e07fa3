"""The commands and their flags, and how the process ends."""

import contextlib
import os
import signal
import sys
import traceback
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from outsize.errors import InputError, OutsizeError
from outsize.options import Options, flag
from outsize.units import parse_size

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _option(panel: str, text: str, metavar: str | None = None, *names: str) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


ModelName = Annotated[str, Argument(metavar="MODEL", help="A hub id, a folder or a weight file.", show_default=False)]
Ram = Annotated[
    str | None, _option("Budget", "The whole process's peak, as 1GiB or 80%. Default: what is free.", "SIZE")
]
Vram = Annotated[str | None, _option("Budget", "GPU memory, CUDA's context included. Default: what is free.", "SIZE")]
Disk = Annotated[str | None, _option("Budget", "Scratch space. Default: what is free.", "SIZE")]
Scratch = Annotated[Path | None, _option("Budget", "Where scratch files go. Default: ~/.cache/outsize.", "DIR")]
Context = Annotated[int | None, _option("Budget", "The longest prompt and answer, in tokens, to plan for.", "N")]
Device = Annotated[str, _option("Model", "auto uses a GPU if it can.", "auto|cpu|cuda")]
Dtype = Annotated[str, _option("Model", "auto, float32, float16 or bfloat16. Weights stay as stored.", "DTYPE")]
Io = Annotated[str, _option("Model", "auto uses the page cache only if the weights stay in it.", "auto|direct|cached")]
TokenizerName = Annotated[str | None, _option("Model", "Take the tokenizer from another model or folder.", "NAME")]
DownloadDir = Annotated[Path | None, _option("Model", "Default: the Hugging Face cache.", "DIR")]
RandomWeights = Annotated[
    bool, _option("Model", "Use random weights; only a config is needed.", None, "--random-weights")
]
MaxNewTokens = Annotated[int | None, _option("Answer", "Default: the model's, or 512, or what --context leaves.", "N")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask before a very slow job.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


def _options(arguments: dict[str, Any]) -> Options:
    """Checks what it can before torch is imported."""
    for name in ("ram", "vram", "disk"):
        if arguments[name] is not None:
            parse_size(arguments[name], option=flag(name), total_bytes=0)
    return Options(**{field.name: arguments[field.name] for field in fields(Options)})


@app.callback(invoke_without_command=True)
def _root(show_version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    """Run language models too large for the machine, inside a hard memory budget."""
    if show_version:
        print(f"outsize {version('outsize')}")
        raise typer.Exit


@app.command()
def run(
    model: ModelName,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="Without one: standard input, or a chat.")] = None,
    ram: Ram = None,
    vram: Vram = None,
    disk: Disk = None,
    scratch: Scratch = None,
    context: Context = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    io: Io = "auto",
    tokenizer: TokenizerName = None,
    download_dir: DownloadDir = None,
    random_weights: RandomWeights = False,
    prompt_file: Annotated[
        Path | None, _option("Answer", "Read the prompt from a file; - is standard input.", "F")
    ] = None,
    raw: Annotated[bool, _option("Answer", "Skip the chat template.", None, "--raw")] = False,
    max_new_tokens: MaxNewTokens = None,
    temperature: Annotated[float | None, _option("Answer", "0 is greedy. Default: the model's.", "T")] = None,
    top_p: Annotated[float | None, _option("Answer", "Sample from the likeliest tokens that sum to P.", "P")] = None,
    top_k: Annotated[int | None, _option("Answer", "Sample from the K likeliest tokens; 0 is all.", "K")] = None,
    min_p: Annotated[float | None, _option("Answer", "Drop tokens under P times the likeliest.", "P")] = None,
    repetition_penalty: Annotated[float | None, _option("Answer", "1 is none. Default: the model's.", "X")] = None,
    seed: Annotated[int | None, _option("Answer", "Makes sampling repeat.", "N")] = None,
    stop: Annotated[list[str] | None, _option("Answer", "End before this text. May be given again.", "TEXT")] = None,
    ignore_eos: Annotated[bool, _option("Answer", "Go on past the end-of-text token.", None, "--ignore-eos")] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Answer a prompt, or chat."""
    arguments = dict(locals())
    options = _options(arguments)
    from outsize.cli.run import Request, run
    from outsize.generate.sampling import Sampling

    settings = {field.name: arguments[field.name] for field in fields(Sampling)} | {"stop": stop or None}
    run(model, options, Request(prompt, prompt_file, raw, settings), yes=yes, as_json=as_json)


@app.command()
def plan(
    model: ModelName,
    ram: Ram = None,
    vram: Vram = None,
    disk: Disk = None,
    scratch: Scratch = None,
    context: Context = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    io: Io = "auto",
    tokenizer: TokenizerName = None,
    download_dir: DownloadDir = None,
    random_weights: RandomWeights = False,
    prompt_tokens: Annotated[int | None, _option("Answer", "The prompt's length. Default: 64.", "N")] = None,
    max_new_tokens: MaxNewTokens = None,
    job: Annotated[str, Option(metavar="run", help="The job to plan.", show_default=False)] = "run",
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Show what `run` would do, without reading or downloading weights."""
    options = _options(locals())
    if job != "run":
        raise InputError(f"--job is {job!r}, and the only job is run.")
    from outsize.cli.plan import plan

    plan(model, options, prompt_tokens, max_new_tokens, as_json=as_json)


@app.command()
def doctor(as_json: Json = False) -> None:
    """Show the machine as outsize sees it, and check the kernels."""
    from outsize.cli.doctor import doctor

    doctor(as_json=as_json)


def _exit(code: int) -> NoReturn:
    """At once: nothing is left to clean up, and unloading torch would take a second."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


def _interrupt(*_: object) -> NoReturn:
    """A raised KeyboardInterrupt could be swallowed by a library, or wait for a thread."""
    if os.isatty(2):
        os.write(2, b"\x1b[?25h\n")  # a progress bar may have hidden the cursor
    os._exit(130)


def main() -> NoReturn:
    signal.signal(signal.SIGINT, _interrupt)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16")  # it keeps code for every shape that it sees
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="outsize")
    except SystemExit as end:
        _exit(end.code if isinstance(end.code, int) else 1)
    except OutsizeError as error:
        print(f"error: {error}", file=sys.stderr)
        _exit(error.exit_code)
    except Exception:
        traceback.print_exc()
        _exit(1)
    _exit(0)
