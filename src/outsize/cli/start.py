"""The start that `run`, `batch`, `serve` and `eval` share: plan, show the plan, ask, and load."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console

from outsize.cli.figures import format_rate
from outsize.cli.plan_view import minimum_budget_flags, show_download, show_memory
from outsize.cli.terminal import LARGE_DOWNLOAD_BYTES, Terminal
from outsize.inference.loaded_model import LoadedModel
from outsize.inference.startup.engine_builder import EngineBuilder, open_builder
from outsize.inference.startup.setup import Setup
from outsize.inference.startup.workload import Workload
from outsize.model.compatibility import ExecutionMode
from outsize.model.config import other_modalities
from outsize.options import Options
from outsize.planner.plan import Plan
from outsize.utils.units import format_seconds, format_size

# A command asks before it starts a job that is slower than these.
_SLOW_FIRST_TOKEN_SECONDS = 600
_SLOW_TOKEN_SECONDS = 10
_SLOW_BATCH_SECONDS = 12 * 3600
_SLOW_PATH_COSTS = {
    ExecutionMode.GENERAL: "each sequence runs its own forward, and copies its cache at each step",
    ExecutionMode.OWN_ATTENTION: "PyTorch attends, and each sequence copies its cache at each step",
    ExecutionMode.UNCHUNKED: "PyTorch attends, and a whole prompt has to fit in memory at once",
}


@contextmanager
def open_for_generation(
    model: str, options: Options, terminal: Terminal
) -> Iterator[EngineBuilder]:
    """Open a model behind a spinner, and end any other ranks with the block."""
    with ExitStack() as stack:
        with terminal.spinning("Planning"):
            builder = stack.enter_context(open_builder(model, options, terminal))
        yield builder


def start_model(
    builder: EngineBuilder, workload: Workload, terminal: Terminal, *, yes: bool
) -> LoadedModel:
    """Show the plan for a workload, and load the model by it. The caller closes the model."""
    plan = confirmed_plan(builder, workload, terminal, yes=yes)
    return LoadedModel(builder, workload, plan)


def confirmed_plan(
    builder: EngineBuilder, workload: Workload, terminal: Terminal, *, yes: bool
) -> Plan:
    """Return a plan that fits, once it is shown. Unless `yes`, ask before a very slow job."""
    plan = builder.plan(workload)
    builder.require(plan)
    show_generation_plan(terminal.console, builder.setup, workload, plan)
    terminal.console.print()
    concern = _find_concern(workload, plan)
    if concern and not yes:
        terminal.confirm(concern)
    return plan


def _find_concern(workload: Workload, plan: Plan) -> str | None:
    """Return a sentence on what makes the job very slow, if anything does."""
    if workload.rows > 1 and _batch_seconds(workload, plan) > _SLOW_BATCH_SECONDS:
        return f"This will take up to {format_seconds(_batch_seconds(workload, plan))}."
    is_one_answer = workload.rows == 1 and not workload.scores
    if is_one_answer and plan.tokens_per_second < 1 / _SLOW_TOKEN_SECONDS:
        return f"Each token will take about {format_seconds(1 / plan.tokens_per_second)}."
    if plan.first_token_seconds > _SLOW_FIRST_TOKEN_SECONDS and not workload.is_open:
        return f"The first token will take about {format_seconds(plan.first_token_seconds)}."
    if plan.download_bytes > LARGE_DOWNLOAD_BYTES:
        return f"The download is {format_size(plan.download_bytes)}."
    return None


def _batch_seconds(workload: Workload, plan: Plan) -> float:
    """Return how long all the rows take if none of the answers stops early."""
    return workload.rows * workload.typical_answer / plan.tokens_per_second


def show_generation_plan(console: Console, setup: Setup, workload: Workload, plan: Plan) -> None:
    """Print a plan's memory, its speed, and the smallest budget that the job could have."""
    show_memory(console, setup, plan)
    console.print()
    if plan.ranks > 1:
        console.print(f"Split  {_describe_split(plan)}")

    prefill_time = format_seconds(plan.first_token_seconds)
    prompt_tokens = f"{plan.prompt_tokens:,}"
    if workload.scores and not workload.is_served:
        console.print(f"Speed  about {prefill_time} for each {prompt_tokens} tokens")
    else:
        rate = format_rate(plan.tokens_per_second)
        console.print(f"Speed  about {rate}, limited by {plan.bottleneck}")
    if left_out := other_modalities(setup.bundle.config):
        console.print(f"Input  text only: the model's {' and '.join(left_out)} is not loaded")
    if plan.planned_peak.vram:
        console.print("       uncalibrated, since outsize has not been timed on any GPU")
    mode = setup.traced_model.mode
    if mode is not ExecutionMode.PACKED:
        console.print(f"Mode   {mode}, not the fast path: {_SLOW_PATH_COSTS[mode]}")
    if plan.layout.has_mtp_head:
        console.print("Draft  the model's own multi-token head")
    if plan.layout.draft and workload.rows == 1:
        console.print(f"Draft  {setup.options.draft}: {_describe_draft_gain(plan)}")

    if workload.is_served:
        console.print(f"Batch  up to {plan.batch} answers at once, which share that speed")
    elif workload.rows > 1:
        total_time = format_seconds(_batch_seconds(workload, plan))
        console.print(
            f"Batch  {plan.batch} of {workload.rows:,} rows at once; up to {total_time} in all"
        )
    elif not workload.scores:
        console.print(f"First  token after about {prefill_time} ({prompt_tokens} prompt tokens)")

    console.print(
        f"Least  {minimum_budget_flags(plan)}, for a context of {plan.context_tokens:,} tokens"
    )
    show_download(console, plan)


def _describe_draft_gain(plan: Plan) -> str:
    if plan.tokens_per_pass > 1:
        return (
            f"about {plan.tokens_per_pass:.1f} tokens a pass, "
            "if it drafts as well as a small relative does"
        )
    return "it is too slow beside this model to gain anything, and takes memory"


def _describe_split(plan: Plan) -> str:
    shard_specs = [member.shard_spec for member in plan.layout.members]
    stages = [shard_spec.blocks for shard_spec in shard_specs if shard_spec.blocks]
    if not stages:
        return f"every block is sliced {plan.ranks} ways (tensor parallel)"
    stage_lengths = [str(len(blocks)) for blocks in sorted(stages, key=min)]
    return f"a pipeline of {' + '.join(stage_lengths)} blocks"
