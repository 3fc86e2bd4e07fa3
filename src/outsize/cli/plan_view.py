"""The picture of a plan that every job shows before it starts."""

import sys
from dataclasses import fields
from typing import Any

from rich.console import Console
from rich.text import Text

from outsize.cli.terminal import Terminal
from outsize.errors import OutsizeError
from outsize.inference.startup.setup import Setup
from outsize.planner.inputs import MemoryUsage
from outsize.planner.plan import Plan, Tier
from outsize.planner.training.plan import TrainPlan
from outsize.tools.advice.plan_request import AnyPlan
from outsize.utils.units import format_size, size_flag

_BAR_WIDTH = 40
_LOOKS = {
    "runtime": ("▒", "bright_black"),
    "weights": ("█", "cyan"),
    "draft": ("▉", "blue"),
    "frozen weights": ("▉", "blue"),
    "moments": ("▓", "magenta"),
    "gradients": ("▞", "red"),
    "block inputs": ("▄", "bright_yellow"),
    "KV cache": ("▓", "magenta"),
    "working": ("▚", "yellow"),
    "activations": ("▚", "yellow"),
    "attention scores": ("▞", "red"),
    "logits": ("▄", "bright_yellow"),
    "gathered weights": ("░", "green"),
    "read-ahead": ("░", "green"),
}


def plan_fields(plan: AnyPlan) -> dict[str, Any]:
    values = {
        field.name: getattr(plan, field.name) for field in fields(plan) if field.name != "layout"
    }
    values["parts"] = [
        {"tier": tier, "name": name, "bytes": num_bytes} for tier, name, num_bytes in plan.parts
    ]
    return values


def ask(terminal: Terminal, worry: str) -> None:
    """Only at a terminal."""
    if sys.stdin.isatty() and terminal.console.is_terminal:
        terminal.console.print(f"{worry} Go on? [y/N] ", end="")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise OutsizeError("Stopped before any weights were read.")


def describe_peaks(planned: MemoryUsage, measured: MemoryUsage) -> str:
    tiers = zip(
        ("RAM", "VRAM"),
        (measured.ram, *sorted(measured.vram, reverse=True)),
        (planned.ram, *sorted(planned.vram, reverse=True)),
        strict=False,
    )
    return ", ".join(
        f"peak {tier} {format_size(used)} of {format_size(most)} planned"
        for tier, used, most in tiers
    )


def min_flags(plan: Plan | TrainPlan) -> str:
    return " ".join(
        [
            f"--ram {size_flag(plan.minimum.ram)}",
            *(f"--vram {size_flag(n)}" for n in sorted(plan.minimum.vram)[-1:]),
        ]
    )


def show_memory(console: Console, setup: Setup, plan: Plan | TrainPlan) -> None:
    ranks = plan.ranks
    hardware, dtype = (
        setup.environment.hardware,
        str(setup.traced_model.dtype).removeprefix("torch."),
    )
    processor = (
        f"{hardware.threads} CPU threads ({hardware.kernels or 'PyTorch'})"
        if ranks == 1
        else f"{ranks} CPU ranks"
    )
    processor = f"{ranks} x " * (ranks > 1) + hardware.gpu.name if hardware.gpu else processor
    console.print(setup.bundle.source.name, style="bold")
    formats = ", ".join(setup.quant_formats)
    weights = describe_weights(plan.parameters, plan.weights_bytes) + f" ({formats})" * bool(
        formats
    )
    console.print(f"{weights}, {dtype} on {processor}\n")
    show_tiers(console, plan)
    if setup.quant_cache_bytes:
        state = (
            "made earlier"
            if setup.made_quant_cache_bytes and not setup.environment.machine
            else "to make first"
        )
        console.print(
            f"Cache  {format_size(setup.quant_cache_bytes)} of {setup.options.quantize} weights on disk, {state}"
        )


def describe_weights(parameters: int, weights_bytes: int) -> str:
    count = (
        f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{round(parameters / 1e6, 2):.3g}M"
    )
    return f"{count} parameters, {format_size(weights_bytes)} of weights"


def show_tiers(console: Console, plan: AnyPlan) -> None:
    """GPUs that are used alike share a bar."""
    plans: list[AnyPlan] = (
        [member.plan for member in plan.layout.members] if isinstance(plan, Plan) else []
    )
    for own in {(own.planned_peak.vram, own.budget.vram): own for own in plans or [plan]}.values():
        for vram_bytes, max_bytes in zip(
            own.planned_peak.vram[:1], own.budget.vram[:1], strict=True
        ):
            _show_tier(
                console,
                own,
                Tier.VRAM,
                max_bytes,
                f"{format_size(vram_bytes)} of {format_size(max_bytes)}",
            )
    ram_caption = f"{format_size(plan.planned_peak.ram)} of {format_size(plan.budget.ram)}"
    _show_tier(console, plan, Tier.RAM, plan.budget.ram, ram_caption)
    if on_disk := {part.name: part.num_bytes for part in plan.parts if part.tier is Tier.DISK}:
        caption = ", ".join(
            f"{format_size(num_bytes)} of {name}" for name, num_bytes in on_disk.items()
        )
        full_bytes = sum(part.num_bytes for part in plan.parts if part.name in on_disk)
        _show_tier(console, plan, Tier.DISK, full_bytes, f"{caption}, streamed")


def _show_tier(console: Console, plan: AnyPlan, tier: Tier, full_bytes: int, caption: str) -> None:
    sizes = {part.name: part.num_bytes for part in plan.parts if part.tier is tier}
    bar, legend, total_bytes = Text(), Text(" " * 7), 0
    for name, (symbol, style) in _LOOKS.items():
        if name in sizes:
            total_bytes += sizes[name]
            bar.append(
                symbol * (min(_BAR_WIDTH, round(_BAR_WIDTH * total_bytes / full_bytes)) - len(bar)),
                style,
            )
            legend.append(symbol, style).append(f" {name} {format_size(sizes[name])}  ")
    bar.append("·" * (_BAR_WIDTH - len(bar)), "bright_black")
    console.print(
        Text.assemble(f"{'Disk' if tier is Tier.DISK else tier.name:7}", bar, f"  {caption}")
    )
    if tier is not Tier.DISK:
        legend.rstrip()
        console.print(legend)
