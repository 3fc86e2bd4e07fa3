"""`outsize train`."""

import json
import os
import shlex
import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import typer
from rich.console import Console

from outsize.cli.plan_view import ask, describe_peaks, min_flags, show_memory
from outsize.cli.terminal import Terminal
from outsize.distributed.rank_info import RankInfo
from outsize.errors import OutsizeError
from outsize.options import Options
from outsize.planner.training.plan import TrainPlan
from outsize.train.config import LoopConfig, TrainConfig
from outsize.train.engine import Step, TrainEngine
from outsize.train.loop import Interrupted, TrainLoop
from outsize.train.output import OutputFolder, finite
from outsize.train.ranks import joined
from outsize.train.setup import TrainSetup, prepare_training
from outsize.utils.units import TiB, format_seconds, format_size

_SLOW_SECONDS = 24 * 3600
_WEARING_BYTES = 30 * TiB  # about a twentieth of what an SSD of 1 TB is rated for


def show_plan(console: Console, setup: TrainSetup, plan: TrainPlan, steps: int | None) -> None:
    show_memory(console, setup, plan)
    train_config, layout = setup.train_config, plan.layout
    mode = (
        f"LoRA of rank {train_config.lora}"
        if train_config.lora
        else "from scratch"
        if train_config.from_scratch
        else "all weights"
    )
    mode += f", {'on' if layout.tiers else 'sharded over'} {plan.ranks} ranks" * (plan.ranks > 1)
    mode += ", with CPU offload" * layout.offloads
    console.print(
        f"\nTrain  {mode}; {plan.batch} rows of {plan.seq_len:,} tokens a step, {layout.chunk_rows} at a time"
    )
    speed = f"about {format_seconds(plan.step_seconds)} a step, limited by {plan.bottleneck}"
    console.print(
        f"Speed  {speed}"
        + (f"; {format_seconds(steps * plan.step_seconds)} for {steps:,} steps" if steps else "")
    )
    in_all = f", {format_size(steps * plan.written_bytes_per_step)} in all" if steps else ""
    wear = f"{format_size(plan.written_bytes_per_step)} written to disk a step{in_all}"
    checkpoint = f"a checkpoint is {format_size(plan.checkpoint_bytes)}"
    console.print(
        f"Wear   {wear if plan.written_bytes_per_step else 'a step writes nothing to disk'}; {checkpoint}"
    )
    console.print(f"Least  {min_flags(plan)}")
    if plan.download_bytes:
        console.print(f"Fetch  {format_size(plan.download_bytes)} to download first")


def train(
    model: str,
    options: Options,
    train_config: TrainConfig,
    loop_config: LoopConfig,
    data: str | int,
    out: Path,
    place: RankInfo | None,
    *,
    yes: bool,
    as_json: bool,
) -> None:
    folder, terminal = OutputFolder(out), Terminal(quiet=bool(place and place.rank))
    with joined(place, options.device) as ranks, ExitStack() as stack:
        is_ours = ranks.gather(bool(folder.check()))[0]
        with terminal.spinning("Planning"):
            setup = prepare_training(model, options, train_config, terminal, ranks)
        if is_ours:  # so that the plan has the disk space that a killed run was using
            stack.enter_context(folder.claimed(ranks, setup.bundle.source.path))
        loop = TrainLoop(setup, data, loop_config, folder)
        _confirm(terminal, setup, loop, yes)
        if not is_ours:
            stack.enter_context(folder.claimed(ranks, setup.bundle.source.path, must_be_new=True))
        setup.download()
        with closing(loop.start()) as run:
            is_finished = _take_steps(loop, run, terminal, out)
            steps, measured = run.progress.step, run.measured_peak()
    if not is_finished:
        raise typer.Exit(130)
    if as_json and ranks.place.rank == 0:
        summary = {"steps": steps} | {name: finite(value) for name, value in loop.summary.items()}
        peaks = {"planned_peak": asdict(loop.plan.planned_peak), "measured_peak": asdict(measured)}
        print(json.dumps(summary | {"tokens_per_second": loop.tokens_per_second} | peaks))
    words = [f"{steps:,} steps", *_describe_losses(loop.summary)]
    words += [f"{loop.tokens_per_second:,.0f} tokens/s"] * bool(loop.tokens_per_second)
    terminal.console.print(
        ", ".join([*words, describe_peaks(loop.plan.planned_peak, measured)]), style="bright_black"
    )
    arguments = [model, "--adapter", str(out)] if train_config.lora else [str(out)]
    if options.quantizes:  # The adapter was trained on the quantized weights.
        arguments += ["--quantize", options.quantize]
    use = shlex.join(arguments)
    terminal.console.print(f"Try it with: outsize run {use}")
    size = format_size(loop.plan.checkpoint_bytes)
    terminal.console.print(
        f"{out / 'checkpoints'} ({size}) is needed only to train further.", style="bright_black"
    )


def _describe_losses(summary: dict[str, Any]) -> Iterator[str]:
    loss, first, last = (
        summary.get(name) for name in ("loss", "first_validation_loss", "validation_loss")
    )
    if loss is not None:
        yield f"loss {loss:.3f}"
    if last is not None:
        yield f"validation loss {last:.3f}" + ("" if first is None else f" from {first:.3f}")


def _confirm(terminal: Terminal, setup: TrainSetup, loop: TrainLoop, yes: bool) -> None:
    plan, steps = loop.plan, max(0, loop.steps - loop.saved_step)
    show_plan(terminal.console, setup, plan, steps)
    terminal.console.print(
        f"\nResuming after step {loop.saved_step:,}." if loop.saved_step and steps else ""
    )
    if not steps:
        terminal.warn(
            f"This run has taken {loop.saved_step:,} steps already. To go on, raise --steps or --epochs."
        )
    if plan.batch < plan.ranks:
        terminal.warn(
            f"--batch is {plan.batch}, so some of the {plan.ranks} ranks have no row to work on."
        )
    if yes or plan.ranks > 1:
        return
    if steps * plan.written_bytes_per_step > _WEARING_BYTES:
        ask(
            terminal,
            f"This will write {format_size(steps * plan.written_bytes_per_step)}, which wears an SSD.",
        )
    elif steps * plan.step_seconds > _SLOW_SECONDS:
        ask(terminal, f"This will take about {format_seconds(steps * plan.step_seconds)}.")


def _take_steps(loop: TrainLoop, run: TrainEngine, terminal: Terminal, out: Path) -> bool:
    """Whether it got to the end."""

    def resuming() -> str:
        return (
            f"Step {loop.saved_step:,} is safe in {out}, and the same command continues."
            if loop.saved_step
            else ""
        )

    with (
        _stop_requests(terminal) as requests,
        terminal.steps(run.progress.step, loop.steps) as show,
    ):

        def on_step(step: Step) -> None:
            show(step.step, f"loss {step.loss:.3f}")

        try:
            loop.train(run, lambda: bool(requests), on_step)
        except Interrupted:
            terminal.console.print(f"Stopped. {resuming()}".strip())
            return False
        except OutsizeError as error:
            raise type(error)(f"{error} {resuming()}".strip()) from None
    return True


@contextmanager
def _stop_requests(terminal: Terminal) -> Iterator[list[int]]:
    """The first Ctrl-C or SIGTERM only asks. A second Ctrl-C ends the process at once."""
    requests, earlier = (
        list[int](),
        {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)},
    )

    def request(number: int, _: object) -> None:
        if not requests and not terminal.console.quiet:
            os.write(2, b"\nSaving first. Press Ctrl-C again to stop at once.\n")
        requests.append(number)
        signal.signal(signal.SIGINT, earlier[signal.SIGINT])

    for number in earlier:
        signal.signal(number, request)
    try:
        yield requests
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
