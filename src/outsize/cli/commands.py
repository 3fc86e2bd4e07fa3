"""The commands, with their arguments and flags.

Each checks what it can, and only then imports the module that does its work. That module loads
torch, so `--help` and most mistakes do not wait for it. A command's docstring is its help.
"""

import os
import signal
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from outsize.cli.answer_flags import AnswerFlags, read_schema_file
from outsize.cli.flags import (
    JobFlags,
    LoopFlags,
    SamplingFlags,
    TrainFlags,
    TrainFlagsWithoutBatch,
    make_options,
    option_for,
    panel_option,
    with_flag_groups,
)
from outsize.cli.process import exit_now, importing_quickly, lead_or_follow
from outsize.distributed.rank_info import find_rank_info
from outsize.distributed.supervisor import launch
from outsize.errors import InputError
from outsize.inference.sampling_params import SamplingParams
from outsize.options import Options, flag, require_positive
from outsize.planner.catalog.machines import find_machines
from outsize.serve.listener import Listener
from outsize.tools.batch.prompt_template import PromptTemplate
from outsize.train.config import LoopConfig, TrainConfig, training_ranks
from outsize.train.data.columns import parse_fields
from outsize.utils.host_limits import core_quota
from outsize.utils.quick_imports import defer_unused_imports

ModelName = Annotated[
    str,
    Argument(
        metavar="MODEL", help="A hub id, a folder, a file or ollama:NAME.", show_default=False
    ),
]
Raw = Annotated[bool, panel_option("Answer", "Skip the chat template.", "--raw")]
System = Annotated[str | None, panel_option("Answer", "The system message.", metavar="TEXT")]
Schema = Annotated[
    Path | None, panel_option("Answer", "Hold every answer to this JSON schema.", metavar="FILE")
]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask before a very slow job.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
DownloadDir = Annotated[Path | None, Option(metavar="DIR", help="Default: the Hugging Face cache.")]

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def _root(
    show_version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """Run and train language models too large for the machine, inside a hard memory budget."""
    if show_version:
        print(f"outsize {version('outsize')}")
        raise typer.Exit
    try:
        Path.cwd()
    except FileNotFoundError:  # Importing torch would end the process, and blame its own files.
        raise InputError("The current folder has been deleted. Change to another.") from None


@app.command("run")
@with_flag_groups
def run_command(
    model: ModelName,
    job_flags: JobFlags,
    sampling_flags: SamplingFlags,
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="Without one: standard input, or a chat.")
    ] = None,
    prompt_file: Annotated[
        Path | None,
        panel_option("Answer", "Add a file's text to the prompt; - is a pipe.", metavar="F"),
    ] = None,
    system: System = None,
    schema: Schema = None,
    raw: Raw = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Answer a prompt, or chat."""
    options = lead_or_follow(make_options(job_flags))
    flags = AnswerFlags(
        raw=raw, sampling=sampling_flags, system=system, schema=read_schema_file(schema)
    )
    with importing_quickly():
        from outsize.cli.run import RunInput, run

    run_input = RunInput(prompt=prompt, prompt_file=prompt_file, flags=flags)
    run(model, options, run_input, yes=yes, as_json=as_json)


@app.command("batch")
@with_flag_groups
def batch_command(
    model: ModelName,
    job_flags: JobFlags,
    sampling_flags: SamplingFlags,
    out: Annotated[
        Path | None,
        Option(
            "--out", "-o", metavar="OUT.jsonl", help="The results. An unfinished one continues."
        ),
    ] = None,
    prompts: Annotated[
        Path | None, Argument(metavar="IN", help="JSON Lines, CSV, or a prompt on each line.")
    ] = None,
    prompt_template: Annotated[
        str | None,
        panel_option("Tables", "Fill prompts from columns: 'Classify: {text}'.", metavar="TEXT"),
    ] = None,
    keep_columns: Annotated[
        bool, panel_option("Tables", "Carry the input's columns along.", "--keep-columns")
    ] = False,
    export: Annotated[
        Path | None,
        panel_option("Tables", "Write a table, in the input's order.", metavar="FILE.csv"),
    ] = None,
    synthetic: Annotated[
        int | None,
        panel_option("Answer", "N rows of random tokens in place of a file.", metavar="N"),
    ] = None,
    prompt_tokens: Annotated[
        int | None, panel_option("Answer", "The length of those rows. Default: 64.", metavar="N")
    ] = None,
    system: System = None,
    schema: Schema = None,
    raw: Raw = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Answer a file of prompts, as fast as the budget allows."""
    options = lead_or_follow(make_options(job_flags))
    flags = AnswerFlags(
        raw=raw, sampling=sampling_flags, system=system, schema=read_schema_file(schema)
    )
    template = None if prompt_template is None else PromptTemplate(prompt_template)
    with importing_quickly():
        from outsize.cli.batch import BatchInput, BatchOutput, batch

    batch_input = BatchInput(
        path=prompts,
        num_synthetic_rows=synthetic,
        prompt_tokens=prompt_tokens,
        template=template,
        flags=flags,
    )
    output = BatchOutput.from_flags(batch_input, out, export, keeps_columns=keep_columns)
    batch(model, options, batch_input, output, yes=yes, as_json=as_json)


@app.command("serve")
@with_flag_groups
def serve_command(
    model: ModelName,
    job_flags: JobFlags,
    host: Annotated[
        str, panel_option("Server", "Default: 127.0.0.1, this machine alone.", metavar="H")
    ] = "127.0.0.1",
    port: Annotated[
        int, panel_option("Server", "Default: 8000. With 0, any free one.", metavar="P")
    ] = 8000,
    api_key: Annotated[
        str | None,
        panel_option("Server", "Guards all but /health. Or set OUTSIZE_API_KEY.", metavar="KEY"),
    ] = None,
    queue: Annotated[
        int, panel_option("Server", "Requests that may wait. Default: 128.", metavar="N")
    ] = 128,
    allow_origin: Annotated[
        list[str] | None,
        panel_option("Server", "Lets this site's pages in. May be repeated.", metavar="ORIGIN"),
    ] = None,
    think: Annotated[
        str | None,
        panel_option("Server", "Default reasoning: on, off, low, medium or high.", metavar="LEVEL"),
    ] = None,
    no_think: Annotated[
        bool, Option("--no-think", help="The same as --think off.", rich_help_panel="Server")
    ] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Serve OpenAI's, Anthropic's and metaseq's HTTP APIs, and a page to chat on."""
    level = SamplingParams(think=think, no_think=no_think).thinking_level
    require_positive("queue", queue)
    # torchrun sends SIGTERM to every rank, and rank 0 needs the others to finish its requests.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    options = lead_or_follow(make_options(job_flags))
    # Until the model is loaded, there are no requests to finish.
    signal.signal(signal.SIGTERM, lambda *_: exit_now(0))
    if api_key is None:
        api_key = os.environ.get("OUTSIZE_API_KEY") or None
    from outsize.serve.app import App

    with Listener.open(host, port, api_key, allow_origin or ()) as listener:
        http_app = App(listener)
        with http_app.listening():  # It answers during the long import of torch.
            with importing_quickly():
                from outsize.cli.serve import serve

            serve(model, options, http_app, queue_size=queue, think=level, yes=yes, as_json=as_json)


@app.command("eval")
@with_flag_groups
def eval_command(
    model: ModelName,
    job_flags: JobFlags,
    text_file: Annotated[
        Path, Argument(metavar="TEXT_FILE", help="Scored in windows of --context, or 2,048 tokens.")
    ],
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Measure perplexity, and what a lossy option costs."""
    options = make_options(job_flags, takes_draft=False)
    options = lead_or_follow(replace(options, draft="none"))
    with importing_quickly():
        from outsize.cli.evaluate import evaluate

    evaluate(model, text_file, options, yes=yes, as_json=as_json)


@app.command("train")
@with_flag_groups
def train_command(
    model: ModelName,
    job_flags: JobFlags,
    loop_flags: LoopFlags,
    train_flags: TrainFlags,
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="DIR", help="The result. An unfinished run continues."),
    ] = None,
    data: Annotated[
        str | None, Option(metavar="PATH", help="Text, JSON, CSV, Parquet, litdata or a hub id.")
    ] = None,
    fields: Annotated[
        str | None, Option(metavar="ROLE=COLUMN,...", help="As instruction=question,output=answer.")
    ] = None,
    preview: Annotated[
        int | None, Option(metavar="N", help="Show what N examples teach, and train nothing.")
    ] = None,
    synthetic: Annotated[
        int | None, Option(metavar="N", help="N rows of random tokens in place of --data.")
    ] = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Fine-tune a model, or train a new one."""
    options = make_options(job_flags, takes_draft=False)
    train_config = TrainConfig(**train_flags)
    loop_config = LoopConfig(**loop_flags)
    rank_info = find_rank_info()
    require_positive("synthetic", synthetic)
    source = data or synthetic
    if not source or (data and synthetic):
        raise InputError("Give either --data PATH or --synthetic N.")
    columns = parse_fields(fields)
    if columns and synthetic:
        raise InputError("--fields goes with --data.")
    if preview is not None:
        require_positive("preview", preview)
        from outsize.cli.data_view import show_preview
        from outsize.cli.terminal import Terminal
        from outsize.train.preview import preview_data

        found = preview_data(model, options, train_config, source, columns, preview, Terminal())
        show_preview(found, as_json=as_json)
        return
    if out is None:
        raise InputError("Give --out DIR for the result, or --preview N to see the data first.")
    if rank_info is None:
        _relaunch_if_several_ranks(options)
    from outsize.cli.train import TrainInput, train

    train_input = TrainInput(
        data=source, fields=columns, out=out, train_config=train_config, loop_config=loop_config
    )
    train(model, options, train_input, rank_info, yes=yes, as_json=as_json)


def _relaunch_if_several_ranks(options: Options) -> None:
    """If training takes several ranks, run this command on each, and exit when they have."""
    num_ranks = training_ranks(options)
    if num_ranks > 1:
        same_command = [sys.executable, "-m", "outsize", *sys.argv[1:]]
        exit_code = launch(same_command, num_ranks, core_quota())
        raise typer.Exit(exit_code)


@app.command("plan")
@with_flag_groups
def plan_command(
    model: ModelName,
    job_flags: JobFlags,
    loop_flags: LoopFlags,
    train_flags: TrainFlagsWithoutBatch,
    prompt_tokens: Annotated[
        int | None, panel_option("Answer", "The prompt's length. Default: 64.", metavar="N")
    ] = None,
    max_new_tokens: Annotated[int | None, option_for(SamplingParams, "max_new_tokens")] = None,
    batch: Annotated[
        int | None, panel_option("Answer", "N such prompts, or rows a step.", metavar="N")
    ] = None,
    job: Annotated[str, panel_option("Advice", "The job to plan.", metavar="run|train")] = "run",
    hardware: Annotated[
        list[str] | None,
        panel_option("Advice", "As rtx-5070, 4xt4 or m4-pro. Repeat to compare.", metavar="NAME"),
    ] = None,
    engine: Annotated[
        str | None,
        panel_option("Advice", "Plan for llama.cpp, ollama, vllm or transformers.", metavar="NAME"),
    ] = None,
    find: Annotated[
        str | None,
        panel_option("Advice", "The most or least that fits.", metavar="context|batch|hardware"),
    ] = None,
    plot: Annotated[
        Path | None, panel_option("Advice", "Draw speed and memory, as SVG.", metavar="FILE")
    ] = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Show what a job would do, here or elsewhere, without reading or downloading weights."""
    options = make_options(job_flags, takes_draft=job != "train" and not engine)
    has_lengths = bool(prompt_tokens or max_new_tokens)
    _require_flags_suit_job(job, has_lengths, loop_flags | train_flags)
    if find not in (None, "context", "batch", "hardware"):
        raise InputError(f"--find is {find!r}, and must be context, batch or hardware.")
    if plot and plot.suffix.lower() != ".svg":
        raise InputError(f"--plot draws SVG, so its file must end in .svg, and is {plot}.")
    machines = find_machines(hardware or [], options.ram)
    if len(machines) > 1 and (find or plot):
        raise InputError("--find and --plot are for one machine. Give --hardware once.")
    if batch is not None:
        train_flags["batch"] = batch
    train_config = TrainConfig(**train_flags)
    loop_config = LoopConfig(**loop_flags)
    if job == "run":  # The plan counts this process's RAM, so it imports what the job would.
        defer_unused_imports()
    with importing_quickly():
        from outsize.cli.plan import compare, plan
        from outsize.tools.advice.plan_request import PlanRequest

    request = PlanRequest(
        model=model,
        options=options,
        machine=machines[0] if machines else None,
        prompt_tokens=prompt_tokens,
        new_tokens=max_new_tokens,
        num_rows=batch,
        train_config=train_config if job == "train" else None,
        loop_config=loop_config,
    )
    if len(machines) > 1:
        compare(request, machines, engine=engine, as_json=as_json)
    else:
        plan(request, engine=engine, find=find, plot=plot, as_json=as_json)


def _require_flags_suit_job(job: str, has_lengths: bool, training_flags: dict[str, Any]) -> None:
    """Refuse the flags of generation in a plan for training, and the other way round."""
    if job not in ("run", "train"):
        raise InputError(f"--job is {job!r}, and must be run or train.")
    if job == "train" and has_lengths:
        raise InputError("--job train takes --seq-len, not --prompt-tokens or --max-new-tokens.")
    if job == "run" and training_flags:
        first_name = next(iter(training_flags))
        raise InputError(f"{flag(first_name)} goes with --job train.")


@app.command("explain")
def explain_command(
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


@app.command("convert")
@with_flag_groups
def convert_command(
    model: ModelName,
    job_flags: JobFlags,
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="A new or empty folder.")],
    file_format: Annotated[
        Literal["safetensors", "gguf"],
        Option("--format", help="A GGUF runs in llama.cpp and Ollama."),
    ] = "safetensors",
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Write a model as safetensors or GGUF, with any --adapter merged, and quantized if asked."""
    options = make_options(job_flags, takes_draft=False)
    from outsize.cli.convert import convert

    convert(model, options, out, as_gguf=file_format == "gguf", yes=yes, as_json=as_json)


@app.command("pull")
def pull_command(
    model: ModelName, download_dir: DownloadDir = None, yes: Yes = False, as_json: Json = False
) -> None:
    """Download a model without running it."""
    from outsize.cli.pull import pull

    pull(model, download_dir, yes=yes, as_json=as_json)


@app.command("models")
def models_command(
    remove: Annotated[
        str | None, Option(metavar="NAME", help="Delete one, or one GGUF as in org/repo:Q4_K_M.")
    ] = None,
    download_dir: DownloadDir = None,
    scratch: Annotated[
        Path | None, Option(metavar="DIR", help="Default: ~/.cache/outsize.")
    ] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask before deleting.")] = False,
    as_json: Json = False,
) -> None:
    """List the models on this machine with their sizes, or remove one."""
    from outsize.cli.models import models

    models(download_dir, scratch, remove, yes=yes, as_json=as_json)


@app.command("cache")
def cache_command(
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


@app.command("doctor")
def doctor_command(
    ranks: Annotated[
        int | None, Option(metavar="N", help="Check the links between N. Default: all GPUs.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the machine as outsize sees it, and check the kernels and the links between ranks."""
    options = lead_or_follow(Options(ranks=ranks))
    from outsize.cli.doctor import doctor

    doctor(options.ranks, as_json=as_json)
