"""`outsize train`: shows the plan, runs the training loop, and saves before it stops."""

import json
import os
import re
import shlex
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer
from rich.console import Console

from outsize.checkpoint.gguf.writing import all_fields, family_of_config
from outsize.cli.data_view import show_counts
from outsize.cli.figures import describe_peaks, peak_fields
from outsize.cli.plan_view import minimum_budget_flags, show_download, show_memory
from outsize.cli.process import INTERRUPTED_EXIT_CODE, STDERR_FD
from outsize.cli.terminal import Terminal
from outsize.distributed.rank_info import RankInfo
from outsize.errors import InputError, OutsizeError
from outsize.options import Options, flag
from outsize.planner.inputs import MemoryUsage
from outsize.planner.training.plan import TrainPlan
from outsize.train.config import LoopConfig, TrainConfig
from outsize.train.engine import Step, TrainEngine
from outsize.train.loop import Interrupted, TrainLoop
from outsize.train.output import OutputFolder, finite
from outsize.train.ranks import joined
from outsize.train.setup import TrainSetup, prepare_training
from outsize.utils.units import TiB, format_seconds, format_size

# The command asks before it starts a run that takes longer, or writes more, than these.
_SLOW_RUN_SECONDS = 24 * 3600
_WEARING_BYTES = 30 * TiB  # That is about a twentieth of what an SSD of 1 TB is rated for.


@dataclass(frozen=True, kw_only=True)
class TrainInput:
    """What `train` is to learn from, how, and where the result goes."""

    data: str | int
    """A path or a hub id, or else a number of synthetic rows."""
    fields: Mapping[str, str]
    """The data's own column for each usual name."""
    out: Path
    train_config: TrainConfig
    loop_config: LoopConfig


def train(
    model: str,
    options: Options,
    train_input: TrainInput,
    rank_info: RankInfo | None,
    *,
    yes: bool,
    as_json: bool,
) -> None:
    """Train into a folder, or go on from its checkpoint. Every rank calls it, and rank 0 prints."""
    folder = OutputFolder(train_input.out)
    is_first_rank = rank_info is None or rank_info.rank == 0
    terminal = Terminal(quiet=not is_first_rank)
    with joined(rank_info, options.device) as ranks, ExitStack() as stack:
        holds_a_run = ranks.gather(bool(folder.check()))[0]
        with terminal.spinning("Planning"):
            setup = prepare_training(model, options, train_input.train_config, terminal, ranks)
        source_path = setup.bundle.source.path

        # A folder that holds a run is claimed first, so that the plan has the disk space that a
        # killed run was using. A new one is made only once the job is sure to start.
        if holds_a_run:
            stack.enter_context(folder.claimed(ranks, source_path))
        loop = TrainLoop(
            setup, train_input.data, train_input.fields, train_input.loop_config, folder
        )
        _show_and_confirm(terminal, setup, loop, yes=yes)
        if not holds_a_run:
            stack.enter_context(folder.claimed(ranks, source_path, must_be_new=True))

        setup.download()
        with closing(loop.start()) as engine:
            is_finished = _take_steps(loop, engine, terminal, train_input.out)
            num_steps = engine.progress.step
            measured_peak = engine.measured_peak()
    if not is_finished:
        raise typer.Exit(INTERRUPTED_EXIT_CODE)

    if as_json and is_first_rank:
        _print_json(loop, num_steps, measured_peak)
    _show_closing_line(terminal, loop, num_steps, measured_peak)
    _show_next_commands(terminal.console, model, setup, train_input.out)
    checkpoint_size = format_size(loop.plan.checkpoint_bytes)
    terminal.note(
        f"{train_input.out / 'checkpoints'} ({checkpoint_size}) is needed only to train further."
    )


def show_training_plan(
    console: Console, setup: TrainSetup, plan: TrainPlan, num_steps: int | None
) -> None:
    """Print a plan's memory, speed and writes to disk, with totals if `num_steps` is known."""
    show_memory(console, setup, plan)
    unit = "pairs of rows" if setup.train_config.is_dpo else "rows"
    console.print(
        f"\nTrain  {_describe_mode(setup.train_config, plan)}; {plan.batch} {unit} of "
        f"{plan.seq_len:,} tokens a step, {plan.layout.chunk_rows} at a time"
    )
    speed = f"about {format_seconds(plan.step_seconds)} a step, limited by {plan.bottleneck}"
    if num_steps:
        speed += f"; {format_seconds(num_steps * plan.step_seconds)} for {num_steps:,} steps"
    console.print(f"Speed  {speed}")
    console.print(
        f"Wear   {_describe_writes(plan, num_steps)}; "
        f"a checkpoint is {format_size(plan.checkpoint_bytes)}"
    )
    console.print(f"Least  {minimum_budget_flags(plan)}")
    show_download(console, plan)


def _describe_mode(train_config: TrainConfig, plan: TrainPlan) -> str:
    """Return words for what is trained, and for how the ranks share it."""
    if train_config.lora:
        mode = f"LoRA of rank {train_config.lora}"
    elif train_config.from_scratch:
        mode = "from scratch"
    else:
        mode = "all weights"
    if train_config.is_dpo:
        mode += ", by DPO"
    if plan.ranks > 1:
        is_sharded = not plan.layout.tiers
        mode += f", sharded over {plan.ranks} ranks" if is_sharded else f", on {plan.ranks} ranks"
    if plan.layout.offloads:
        mode += ", with CPU offload"
    return mode


def _describe_writes(plan: TrainPlan, num_steps: int | None) -> str:
    if not plan.written_bytes_per_step:
        return "a step writes nothing to disk"
    writes = f"{format_size(plan.written_bytes_per_step)} written to disk a step"
    if num_steps:
        writes += f", {format_size(num_steps * plan.written_bytes_per_step)} in all"
    return writes


def _show_and_confirm(terminal: Terminal, setup: TrainSetup, loop: TrainLoop, *, yes: bool) -> None:
    """Show the plan. Unless `yes`, ask before a run that is very long or would wear an SSD."""
    plan = loop.plan
    steps_left = max(0, loop.total_steps - loop.saved_step)
    show_training_plan(terminal.console, setup, plan, steps_left)
    if loop.survey:
        show_counts(terminal.console, loop.survey)
    terminal.console.print()
    if loop.saved_step and steps_left:
        terminal.console.print(f"Resuming after step {loop.saved_step:,}.")
    if not steps_left:
        terminal.warn(
            f"This run has taken {loop.saved_step:,} steps already. "
            "To go on, raise --steps or --epochs."
        )
    if plan.batch < plan.ranks:
        terminal.warn(
            f"--batch is {plan.batch}, so some of the {plan.ranks} ranks have no row to work on."
        )

    if yes or plan.ranks > 1:
        return
    written_bytes = steps_left * plan.written_bytes_per_step
    seconds = steps_left * plan.step_seconds
    if written_bytes > _WEARING_BYTES:
        terminal.confirm(f"This will write {format_size(written_bytes)}, which wears an SSD.")
    elif seconds > _SLOW_RUN_SECONDS:
        terminal.confirm(f"This will take about {format_seconds(seconds)}.")


def _take_steps(loop: TrainLoop, engine: TrainEngine, terminal: Terminal, out: Path) -> bool:
    """Train behind a progress bar. Return False if a signal stopped the run before its end."""
    with (
        _catching_stop_signals(terminal) as should_stop,
        terminal.training_progress(engine.progress.step, loop.total_steps) as show_step,
    ):

        def on_step(step: Step) -> None:
            show_step(step.step, f"loss {step.loss:.3f}")

        try:
            loop.train(engine, should_stop, on_step)
        except Interrupted:
            terminal.console.print(_with_resume_advice("Stopped.", loop, out))
            return False
        except OutsizeError as error:
            raise type(error)(_with_resume_advice(str(error), loop, out)) from None
    return True


def _with_resume_advice(message: str, loop: TrainLoop, out: Path) -> str:
    if not loop.saved_step:
        return message
    return f"{message} Step {loop.saved_step:,} is safe in {out}, and the same command continues."


@contextmanager
def _catching_stop_signals(terminal: Terminal) -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether Ctrl-C or SIGTERM has asked for a stop.

    Only the first Ctrl-C is caught. A second one ends the process at once.
    """
    earlier_handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}
    is_asked_to_stop = False

    def ask_to_stop(*_: object) -> None:
        nonlocal is_asked_to_stop
        if not is_asked_to_stop and not terminal.console.quiet:
            os.write(STDERR_FD, b"\nSaving first. Press Ctrl-C again to stop at once.\n")
        is_asked_to_stop = True
        signal.signal(signal.SIGINT, earlier_handlers[signal.SIGINT])

    for signal_number in earlier_handlers:
        signal.signal(signal_number, ask_to_stop)
    try:
        yield lambda: is_asked_to_stop
    finally:
        for signal_number, handler in earlier_handlers.items():
            signal.signal(signal_number, handler)


def _print_json(loop: TrainLoop, num_steps: int, measured_peak: MemoryUsage) -> None:
    losses = {name: finite(loss) for name, loss in loop.losses.items()}
    summary = {
        "steps": num_steps,
        **losses,
        "tokens_per_second": loop.tokens_per_second,
        **peak_fields(loop.plan.planned_peak, measured_peak),
    }
    print(json.dumps(summary))


def _show_closing_line(
    terminal: Terminal, loop: TrainLoop, num_steps: int, measured_peak: MemoryUsage
) -> None:
    figures = [f"{num_steps:,} steps", *_describe_losses(loop.losses)]
    if loop.tokens_per_second:
        figures.append(f"{loop.tokens_per_second:,.0f} tokens/s")
    figures.append(describe_peaks(loop.plan.planned_peak, measured_peak))
    terminal.note(", ".join(figures))


def _describe_losses(losses: dict[str, Any]) -> Iterator[str]:
    loss = losses.get("loss")
    if loss is not None:
        yield f"loss {loss:.3f}"
    validation_loss = losses.get("validation_loss")
    first_validation_loss = losses.get("first_validation_loss")
    if validation_loss is not None and first_validation_loss is not None:
        yield f"validation loss {validation_loss:.3f} from {first_validation_loss:.3f}"
    elif validation_loss is not None:
        yield f"validation loss {validation_loss:.3f}"


def _show_next_commands(console: Console, model: str, setup: TrainSetup, out: Path) -> None:
    """Print the commands that run what has been trained, here and in Ollama."""
    options = setup.options
    result = [str(out)]
    if setup.lora:  # An adapter needs the model as it was in training.
        result = [model, "--adapter", str(out)]
        for name in ("tokenizer", "chat_template"):
            if value := getattr(options, name):
                result += [flag(name), str(value)]
        if options.quantizes:
            result += ["--quantize", options.quantize]
    console.print(f"Try it with: outsize run {shlex.join(result)}")
    if not _can_be_gguf(setup):
        return

    trained = out.resolve() if out.name in ("", "..") else out
    exported = trained.with_name(f"{trained.name}-gguf")
    convert = ["outsize", "convert", *result, "--format", "gguf", "--out", str(exported)]
    ollama_name = "-".join(re.findall(r"[a-z0-9]+", trained.name.lower())) or "tuned"
    create = ["ollama", "create", ollama_name, "-f", str(exported / "Modelfile")]
    console.print(f"In Ollama:   {shlex.join(convert)}")
    console.print(f"             {shlex.join(create)}")
    console.print(f"             ollama run {ollama_name}")


def _can_be_gguf(setup: TrainSetup) -> bool:
    fields = all_fields(setup.bundle.config.get_text_config(decoder=True))
    try:
        family_of_config(setup.bundle.source.name, fields)
    except InputError:
        return False
    return setup.tokenizer.exists
