"""`outsize plan`, and the picture of a plan that every job shows before it starts."""

import json
import sys
from dataclasses import asdict, replace

from rich.console import Console
from rich.text import Text

from outsize.api import Model
from outsize.cli.terminal import Terminal, make_console
from outsize.errors import OutsizeError
from outsize.job import Preparation
from outsize.options import Options
from outsize.planner.inputs import Footprint
from outsize.planner.plan import Plan, Tier
from outsize.units import GiB, format_seconds, format_size, size_flag
from outsize.workload import Workload

_SLOW_FIRST_TOKEN_SECONDS = 600
_SLOW_TOKEN_SECONDS = 10
_SLOW_BATCH_SECONDS = 12 * 3600
_LARGE_DOWNLOAD_BYTES = 50 * GiB
_BAR_WIDTH = 40
_LOOKS = {
    "runtime": ("▒", "bright_black"),
    "weights": ("█", "cyan"),
    "KV cache": ("▓", "magenta"),
    "working": ("▚", "yellow"),
    "read-ahead": ("░", "green"),
}


def plan(
    model: str, options: Options, prompt_tokens: int | None, max_new_tokens: int | None, rows: int | None, *,
    as_json: bool,
) -> None:  # fmt: skip
    preparation = Preparation(model, options, Terminal(), planning_only=True)
    workload = preparation.workload(prompt_tokens, max_new_tokens, rows)
    plan = preparation.plan(workload)
    if max_new_tokens:
        plan = replace(plan, command=f"{plan.command} --max-new-tokens {max_new_tokens}")
    if as_json:
        fields = asdict(replace(plan, layout=replace(plan.layout, homes=())))
        del fields["layout"]
        print(json.dumps(fields | {"parts": [{"tier": t, "name": name, "bytes": n} for t, name, n in plan.parts]}))
    elif plan.fits:
        console = make_console(stderr=False)
        _show_plan(console, preparation, workload, plan)
        console.print(f"Run    {plan.command}")
    preparation.require(plan)


def start_model(preparation: Preparation, workload: Workload, terminal: Terminal, yes: bool) -> Model:
    """Shows the plan and, at a terminal, asks before a very slow job."""
    plan, worry = preparation.plan(workload), None
    preparation.require(plan)
    _show_plan(terminal.console, preparation, workload, plan)
    terminal.console.print()
    if workload.rows > 1 and (seconds := _batch_seconds(workload, plan)) > _SLOW_BATCH_SECONDS:
        worry = f"This will take up to {format_seconds(seconds)}."
    elif workload.rows == 1 and plan.tokens_per_second < 1 / _SLOW_TOKEN_SECONDS and not workload.scores:
        worry = f"Each token will take about {format_seconds(1 / plan.tokens_per_second)}."
    elif plan.first_token_seconds > _SLOW_FIRST_TOKEN_SECONDS and not workload.is_open:
        worry = f"The first token will take about {format_seconds(plan.first_token_seconds)}."
    elif plan.download_bytes > _LARGE_DOWNLOAD_BYTES:
        worry = f"The download is {format_size(plan.download_bytes)}."
    if worry and not yes and sys.stdin.isatty() and terminal.console.is_terminal:
        terminal.console.print(f"{worry} Go on? [y/N] ", end="")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise OutsizeError("Stopped before any weights were read.")
    return Model(preparation, workload, plan)


def _batch_seconds(workload: Workload, plan: Plan) -> float:
    return workload.rows * workload.usual_answer / plan.tokens_per_second


def describe_peaks(planned: Footprint, measured: Footprint) -> str:
    tiers = zip(("RAM", "VRAM"), (measured.ram, *measured.vram), (planned.ram, *planned.vram), strict=False)
    return ", ".join(f"peak {tier} {format_size(used)} of {format_size(most)} planned" for tier, used, most in tiers)


def _show_plan(console: Console, preparation: Preparation, workload: Workload, plan: Plan) -> None:
    hardware, dtype = preparation.hardware, str(preparation.blueprint.dtype).removeprefix("torch.")
    processor = (
        hardware.gpu.name if hardware.gpu else f"{hardware.threads} CPU threads ({hardware.kernels or 'PyTorch'})"
    )
    count = f"{plan.parameters / 1e9:.1f}B" if plan.parameters >= 1e9 else f"{plan.parameters / 1e6:.0f}M"
    console.print(preparation.source.name, style="bold")
    console.print(f"{count} parameters, {format_size(plan.weights_bytes)} of weights, {dtype} on {processor}\n")
    for vram_bytes, budget_bytes in zip(plan.planned_peak.vram, plan.budget.vram, strict=True):
        _show_tier(console, plan, Tier.VRAM, budget_bytes, f"{format_size(vram_bytes)} of {format_size(budget_bytes)}")
    ram_caption = f"{format_size(plan.planned_peak.ram)} of {format_size(plan.budget.ram)}"
    _show_tier(console, plan, Tier.RAM, plan.budget.ram, ram_caption)
    if on_disk := {part.name: part.num_bytes for part in plan.parts if part.tier is Tier.DISK}:
        caption = ", ".join(f"{format_size(num_bytes)} of {name}" for name, num_bytes in on_disk.items())
        _show_tier(console, plan, Tier.DISK, plan.weights_bytes + on_disk.get("KV cache", 0), f"{caption}, streamed")
    least = " ".join([f"--ram {size_flag(plan.minimum.ram)}", *(f"--vram {size_flag(n)}" for n in plan.minimum.vram)])
    first = format_seconds(plan.first_token_seconds)
    if workload.scores:
        console.print(f"\nSpeed  about {first} for each {plan.prompt_tokens:,} tokens")
    else:
        console.print(f"\nSpeed  about {format_rate(plan.tokens_per_second)}, limited by {plan.bottleneck}")
    if workload.rows > 1:
        time = format_seconds(_batch_seconds(workload, plan))
        console.print(f"Batch  {plan.batch} of {workload.rows:,} rows at once; up to {time} in all")
    elif not workload.scores:
        console.print(f"First  token after about {first} ({plan.prompt_tokens:,} prompt tokens)")
    console.print(f"Least  {least}, for a context of {plan.context_tokens:,} tokens")
    if plan.download_bytes:
        console.print(f"Fetch  {format_size(plan.download_bytes)} to download first")


def format_rate(tokens_per_second: float) -> str:
    return f"{tokens_per_second:.1f} tokens/s" if tokens_per_second >= 1 else f"{1 / tokens_per_second:.1f} s/token"


def _show_tier(console: Console, plan: Plan, tier: Tier, full_bytes: int, caption: str) -> None:
    sizes = {part.name: part.num_bytes for part in plan.parts if part.tier is tier}
    bar, legend, total_bytes = Text(), Text(" " * 7), 0
    for name, (symbol, style) in _LOOKS.items():
        if name in sizes:
            total_bytes += sizes[name]
            bar.append(symbol * (min(_BAR_WIDTH, round(_BAR_WIDTH * total_bytes / full_bytes)) - len(bar)), style)
            legend.append(symbol, style).append(f" {name} {format_size(sizes[name])}  ")
    bar.append("·" * (_BAR_WIDTH - len(bar)), "bright_black")
    console.print(Text.assemble(f"{'Disk' if tier is Tier.DISK else tier.name:7}", bar, f"  {caption}"))
    if tier is not Tier.DISK:
        legend.rstrip()
        console.print(legend)
