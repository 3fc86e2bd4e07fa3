"""The plan that every job that generates shows as it starts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console

from outsize.cli.plan_view import ask, min_flags, show_memory
from outsize.cli.terminal import Terminal
from outsize.inference.loaded_model import LoadedModel
from outsize.inference.startup.engine_builder import EngineBuilder, open_builder
from outsize.inference.startup.setup import Setup
from outsize.inference.startup.workload import Workload
from outsize.options import Options
from outsize.planner.plan import Plan
from outsize.utils.units import GiB, format_seconds, format_size

_SLOW_FIRST_TOKEN_SECONDS = 600
_SLOW_TOKEN_SECONDS = 10
_SLOW_BATCH_SECONDS = 12 * 3600
_LARGE_DOWNLOAD_BYTES = 50 * GiB


@contextmanager
def prepared(model: str, options: Options, terminal: Terminal) -> Iterator[EngineBuilder]:
    """Open a model for generation behind a spinner, and end any other ranks with the block."""
    with ExitStack() as stack:
        with terminal.spinning("Planning"):
            builder = stack.enter_context(open_builder(model, options, terminal))
        yield builder


def start_model(
    builder: EngineBuilder, workload: Workload, terminal: Terminal, yes: bool
) -> LoadedModel:
    """Show the plan for a workload, and load the model by it. The caller closes the model."""
    return LoadedModel(builder, workload, confirmed_plan(builder, workload, terminal, yes))


def confirmed_plan(
    builder: EngineBuilder, workload: Workload, terminal: Terminal, yes: bool
) -> Plan:
    """Shows the plan and, at a terminal, asks before a very slow job."""
    plan, worry = builder.plan(workload), None
    builder.require(plan)
    show_plan(terminal.console, builder.setup, workload, plan)
    terminal.console.print()
    if workload.rows > 1 and (seconds := _batch_seconds(workload, plan)) > _SLOW_BATCH_SECONDS:
        worry = f"This will take up to {format_seconds(seconds)}."
    elif (
        workload.rows == 1
        and plan.tokens_per_second < 1 / _SLOW_TOKEN_SECONDS
        and not workload.scores
    ):
        worry = f"Each token will take about {format_seconds(1 / plan.tokens_per_second)}."
    elif plan.first_token_seconds > _SLOW_FIRST_TOKEN_SECONDS and not workload.is_open:
        worry = f"The first token will take about {format_seconds(plan.first_token_seconds)}."
    elif plan.download_bytes > _LARGE_DOWNLOAD_BYTES:
        worry = f"The download is {format_size(plan.download_bytes)}."
    if worry and not yes:
        ask(terminal, worry)
    return plan


def _batch_seconds(workload: Workload, plan: Plan) -> float:
    return workload.rows * workload.typical_answer / plan.tokens_per_second


def show_plan(console: Console, setup: Setup, workload: Workload, plan: Plan) -> None:
    show_memory(console, setup, plan)
    console.print()
    if plan.ranks > 1:
        console.print(f"Split  {_describe_split(plan)}")
    first = format_seconds(plan.first_token_seconds)
    if workload.scores and not workload.is_served:
        console.print(f"Speed  about {first} for each {plan.prompt_tokens:,} tokens")
    else:
        console.print(
            f"Speed  about {format_rate(plan.tokens_per_second)}, limited by {plan.bottleneck}"
        )
    if plan.layout.draft and workload.rows == 1:
        console.print(f"Draft  {setup.options.draft}: {_describe_gain(plan)}")
    if workload.is_served:
        console.print(f"Batch  up to {plan.batch} answers at once, which share that speed")
    elif workload.rows > 1:
        time = format_seconds(_batch_seconds(workload, plan))
        console.print(f"Batch  {plan.batch} of {workload.rows:,} rows at once; up to {time} in all")
    elif not workload.scores:
        console.print(f"First  token after about {first} ({plan.prompt_tokens:,} prompt tokens)")
    console.print(f"Least  {min_flags(plan)}, for a context of {plan.context_tokens:,} tokens")
    if plan.download_bytes:
        console.print(f"Fetch  {format_size(plan.download_bytes)} to download first")


def _describe_gain(plan: Plan) -> str:
    if plan.tokens_per_pass > 1:
        return f"about {plan.tokens_per_pass:.1f} tokens a pass, if it guesses as well as a small relative does"
    return "it is too slow beside this model to gain anything, and takes memory"


def _describe_split(plan: Plan) -> str:
    stages = sorted((role.blocks for role, _, _ in plan.layout.members if role.blocks), key=min)
    if not stages:
        return f"every block is sliced {plan.ranks} ways (tensor parallel)"
    return f"a pipeline of {' + '.join(str(len(blocks)) for blocks in stages)} blocks"


def format_rate(tokens_per_second: float) -> str:
    return (
        f"{tokens_per_second:.1f} tokens/s"
        if tokens_per_second >= 1
        else f"{1 / tokens_per_second:.1f} s/token"
    )
