"""`outsize plan`, and the picture of a plan that `run` shows too."""

import json
from dataclasses import asdict, replace

from rich.console import Console
from rich.text import Text

from outsize.api import plan_answer
from outsize.cli.terminal import Terminal, make_console
from outsize.job import Preparation
from outsize.options import Options
from outsize.planner.plan import Plan, Tier
from outsize.units import format_seconds, format_size, size_flag

_BAR_WIDTH = 40
_LOOKS = {
    "runtime": ("▒", "bright_black"),
    "weights": ("█", "cyan"),
    "KV cache": ("▓", "magenta"),
    "working": ("▚", "yellow"),
    "read-ahead": ("░", "green"),
}


def plan(model: str, options: Options, prompt_tokens: int | None, max_new_tokens: int | None, *, as_json: bool) -> None:
    preparation = Preparation(model, options, Terminal(), planning_only=True)
    plan = plan_answer(preparation, prompt_tokens, max_new_tokens)
    if max_new_tokens:
        plan = replace(plan, command=f"{plan.command} --max-new-tokens {max_new_tokens}")
    if as_json:
        fields = asdict(replace(plan, layout=replace(plan.layout, homes=())))
        del fields["layout"]
        print(json.dumps(fields | {"parts": [{"tier": t, "name": name, "bytes": n} for t, name, n in plan.parts]}))
    elif plan.fits:
        console = make_console(stderr=False)
        show_plan(console, preparation, plan)
        console.print(f"Run    {plan.command}")
    preparation.require(plan)


def show_plan(console: Console, preparation: Preparation, plan: Plan) -> None:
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
    if disk_bytes := sum(part.num_bytes for part in plan.parts if part.tier is Tier.DISK):
        _show_tier(console, plan, Tier.DISK, plan.weights_bytes, f"{format_size(disk_bytes)} of the weights, streamed")
    least = " ".join([f"--ram {size_flag(plan.minimum.ram)}", *(f"--vram {size_flag(n)}" for n in plan.minimum.vram)])
    console.print(f"\nSpeed  about {format_rate(plan.tokens_per_second)}, limited by {plan.bottleneck}")
    console.print(
        f"First  token after about {format_seconds(plan.first_token_seconds)} ({plan.prompt_tokens:,} prompt tokens)"
    )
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
