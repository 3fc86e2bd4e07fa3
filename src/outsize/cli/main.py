"""The commands and their flags, and how the process ends."""

import os
import signal
import sys
import traceback
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from outsize.cli.flags import (
    AnswerFlags,
    JobFlags,
    Json,
    MaxNewTokens,
    ModelName,
    Raw,
    TrainFlags,
    Yes,
    option,
    with_groups,
)
from outsize.cli.process import exit_now, interrupt, lasting, lead_or_follow
from outsize.distributed.rank_info import find_rank_info
from outsize.distributed.supervisor import launch
from outsize.errors import InputError, OutsizeError, ReportedElsewhere
from outsize.options import Options, as_flags, require_positive
from outsize.planner.catalog.machines import find_machine
from outsize.serve.listener import Listener
from outsize.train.config import training_ranks
from outsize.utils.host_limits import core_quota

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def _root(
    show_version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """Run and train language models too large for the machine, inside a hard memory budget."""
    if show_version:
        print(f"outsize {version('outsize')}")
        raise typer.Exit


@app.command()
@with_groups
def run(
    model: ModelName,
    flags: JobFlags,
    answer: AnswerFlags,
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="Without one: standard input, or a chat.")
    ] = None,
    prompt_file: Annotated[
        Path | None, option("Answer", "Read the prompt from a file, or - for a pipe.", "F")
    ] = None,
    raw: Raw = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Answer a prompt, or chat."""
    options = lead_or_follow(flags.options())
    from outsize.cli.run import RunInput, run

    run(
        model,
        options,
        RunInput(prompt, prompt_file, raw, answer.settings()),
        yes=yes,
        as_json=as_json,
    )


@app.command()
@with_groups
def batch(
    model: ModelName,
    flags: JobFlags,
    answer: AnswerFlags,
    out: Annotated[
        Path,
        Option(
            "--out", "-o", metavar="OUT.jsonl", help="The results. An unfinished one continues."
        ),
    ],
    prompts: Annotated[
        Path | None, Argument(metavar="IN", help="JSON Lines, CSV, or a prompt on each line.")
    ] = None,
    synthetic: Annotated[
        int | None, option("Answer", "N rows of random tokens in place of a file.", "N")
    ] = None,
    prompt_tokens: Annotated[
        int | None, option("Answer", "The length of those rows. Default: 64.", "N")
    ] = None,
    raw: Raw = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Answer a file of prompts, as fast as the budget allows."""
    options = lead_or_follow(flags.options())
    from outsize.cli.batch import BatchInput, batch

    source = BatchInput(prompts, synthetic, prompt_tokens)
    batch(model, options, source, out, raw, answer.settings(), yes=yes, as_json=as_json)


@app.command()
@with_groups
def serve(
    model: ModelName,
    flags: JobFlags,
    host: Annotated[
        str, option("Server", "Default: 127.0.0.1, this machine alone.", "H")
    ] = "127.0.0.1",
    port: Annotated[int, option("Server", "Default: 8000. With 0, any free one.", "P")] = 8000,
    api_key: Annotated[
        str | None, option("Server", "Guards all but /health. Or set OUTSIZE_API_KEY.", "KEY")
    ] = None,
    queue: Annotated[int, option("Server", "Requests that may wait. Default: 128.", "N")] = 128,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Serve OpenAI's and metaseq's HTTP APIs, and a page to chat on."""
    require_positive("queue", queue)
    signal.signal(
        signal.SIGTERM, signal.SIG_IGN
    )  # torchrun sends it to every rank, and rank 0 needs them to drain
    options = lead_or_follow(flags.options())
    signal.signal(signal.SIGTERM, lambda *_: exit_now(0))  # until there are requests to finish
    with Listener.open(
        host, port, api_key if api_key is not None else os.environ.get("OUTSIZE_API_KEY") or None
    ) as listener:
        from outsize.cli.serve import serve

        serve(model, options, listener, queue, yes=yes, as_json=as_json)


@app.command("eval")
@with_groups
def evaluate(
    model: ModelName,
    flags: JobFlags,
    text_file: Annotated[
        Path, Argument(metavar="TEXT_FILE", help="Scored in windows of --context, or 2,048 tokens.")
    ],
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Measure perplexity, and what a lossy option costs."""
    options = lead_or_follow(replace(flags.without_draft(), draft="none"))
    from outsize.cli.evaluate import evaluate

    evaluate(model, text_file, options, yes=yes, as_json=as_json)


@app.command()
@with_groups
def train(
    model: ModelName,
    flags: JobFlags,
    training: TrainFlags,
    out: Annotated[
        Path, Option("--out", "-o", metavar="DIR", help="The result. An unfinished run continues.")
    ],
    data: Annotated[
        str | None, Option(metavar="PATH", help="Text, JSON Lines, Parquet, litdata or a hub id.")
    ] = None,
    synthetic: Annotated[
        int | None, Option(metavar="N", help="N rows of random tokens in place of --data.")
    ] = None,
    rows: Annotated[
        int | None,
        option("Training", "Rows in a step, over all ranks. Default: 8.", "N", "--batch"),
    ] = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Fine-tune a model, or train a new one."""
    options, (train_config, loop_config), place = (
        flags.without_draft(),
        training.settings(rows),
        find_rank_info(),
    )
    require_positive("synthetic", synthetic)
    if bool(data) == bool(synthetic):
        raise InputError("Give either --data PATH or --synthetic N.")
    if place is None and (ranks := training_ranks(options)) > 1:
        raise typer.Exit(
            launch([sys.executable, "-m", "outsize", *sys.argv[1:]], ranks, core_quota())
        )
    from outsize.cli.train import train

    train(
        model,
        options,
        train_config,
        loop_config,
        data or synthetic or 0,
        out,
        place,
        yes=yes,
        as_json=as_json,
    )


@app.command()
@with_groups
def plan(
    model: ModelName,
    flags: JobFlags,
    training: TrainFlags,
    prompt_tokens: Annotated[
        int | None, option("Answer", "The prompt's length. Default: 64.", "N")
    ] = None,
    max_new_tokens: MaxNewTokens = None,
    rows: Annotated[
        int | None, option("Answer", "N such prompts, or rows a step.", "N", "--batch")
    ] = None,
    job: Annotated[str, option("Advice", "The job to plan.", "run|train")] = "run",
    hardware: Annotated[
        str | None, option("Advice", "As 4xt4, g5.12xlarge or a doctor --json file.", "NAME")
    ] = None,
    engine: Annotated[
        str | None, option("Advice", "Plan for vllm or transformers instead.", "NAME")
    ] = None,
    find: Annotated[
        str | None, option("Advice", "The most or least that fits.", "context|batch|hardware")
    ] = None,
    plot: Annotated[Path | None, option("Advice", "Draw speed and memory, as SVG.", "FILE")] = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Show what a job would do, here or elsewhere, without reading or downloading weights."""
    options = flags.without_draft() if job == "train" or engine else flags.options()
    if job not in ("run", "train"):
        raise InputError(f"--job is {job!r}, and must be run or train.")
    if job == "train" and (prompt_tokens or max_new_tokens):
        raise InputError("--job train takes --seq-len, not --prompt-tokens or --max-new-tokens.")
    if job == "run" and (stray := as_flags(training)):
        raise InputError(f"{stray.split()[0]} goes with --job train.")
    if find not in (None, "context", "batch", "hardware"):
        raise InputError(f"--find is {find!r}, and must be context, batch or hardware.")
    if plot and plot.suffix.lower() != ".svg":
        raise InputError(f"--plot draws SVG, so its file must end in .svg, and is {plot}.")
    machine, (train_config, loop_config) = (
        None if hardware is None else find_machine(hardware, options.ram),
        training.settings(rows),
    )
    with lasting():
        from outsize.cli.plan import plan
        from outsize.tools.advice.plan_request import PlanRequest

    plan_request = PlanRequest(
        model,
        options,
        machine,
        prompt_tokens,
        max_new_tokens,
        rows,
        train_config if job == "train" else None,
        loop_config,
    )
    plan(plan_request, engine, find, plot, as_json=as_json)


@app.command()
def explain(
    log: Annotated[
        Path | None, Argument(metavar="[LOG]", help="Without one: standard input.")
    ] = None,
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="If the log does not name it.")
    ] = None,
    hardware: Annotated[
        str | None, Option(metavar="NAME", help="If the log does not show it.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Say why a job ran out of memory, and what to change."""
    from outsize.cli.explain import explain

    explain(log, model, hardware, as_json=as_json)


@app.command()
@with_groups
def convert(
    model: ModelName,
    flags: JobFlags,
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="A new or empty folder.")],
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Write a model as safetensors, with any --adapter merged in, and quantized if asked."""
    options = flags.without_draft()
    from outsize.cli.convert import convert

    convert(model, options, out, yes=yes, as_json=as_json)


@app.command()
def cache(
    clear: Annotated[
        str | None, Option(metavar="NAME|MODEL|all", help="Delete one, a model's, or all.")
    ] = None,
    scratch: Annotated[
        Path | None, Option(metavar="DIR", help="Default: ~/.cache/outsize.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List or clear the quantized weights that --quantize keeps."""
    from outsize.cli.cache import cache

    cache(scratch, clear, as_json=as_json)


@app.command()
def doctor(
    ranks: Annotated[
        int | None, Option(metavar="N", help="Check the links between N. Default: all GPUs.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the machine as outsize sees it, and check the kernels and the links between ranks."""
    options = lead_or_follow(Options(ranks=ranks))
    from outsize.cli.doctor import doctor

    doctor(options.ranks, as_json=as_json)


def main() -> NoReturn:
    signal.signal(signal.SIGINT, interrupt)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault(
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16"
    )  # it keeps code for every shape that it sees
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="outsize")
    except SystemExit as end:
        exit_now(end.code if isinstance(end.code, int) else 1)
    except ReportedElsewhere as error:
        exit_now(error.exit_code)
    except OutsizeError as error:
        print(*getattr(error, "__notes__", ()), f"error: {error}", sep="", file=sys.stderr)
        exit_now(error.exit_code)
    except Exception:
        traceback.print_exc()
        exit_now(1)
    exit_now(0)
