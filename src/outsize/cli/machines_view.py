"""Prints what `outsize plan` has to say about other machines."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from outsize.cli.figures import format_rate
from outsize.planner.catalog.machines import Machine
from outsize.tools.advice.plan_request import AnyPlan
from outsize.utils.units import format_size


def machine_notes(machine: Machine) -> list[str]:
    """Return a sentence on each way in which a machine differs from a host with NVIDIA's cards."""
    notes = []
    if machine.unified_bytes:
        notes.append(
            f"The CPU and GPU of {machine.name} share one memory of "
            f"{format_size(machine.unified_bytes)}, which is counted once."
        )
    if machine.with_other_gpus:
        notes.append(
            f"On {machine.name}, outsize itself would use only the CPU. "
            "llama.cpp and Ollama can use its GPU."
        )
    return notes


def show_comparison(console: Console, plans: Sequence[tuple[Machine, AnyPlan]]) -> None:
    """Print a table with a row for each machine, and then the notes on them."""
    table = Table(box=None, pad_edge=False)
    for heading in ("Machine", "Fits", "Speed", "Limited by", "VRAM", "RAM"):
        table.add_column(heading, overflow="fold")
    for machine, plan in plans:
        memory = plan.planned_peak if plan.fits else plan.minimum
        table.add_row(
            machine.name,
            "yes" if plan.fits else "no",
            format_rate(plan.tokens_per_second) if plan.fits else "",
            plan.bottleneck if plan.fits else "too little memory",
            format_size(sum(memory.vram)) if memory.vram else "",
            format_size(memory.ram),
        )
    console.print(table)

    console.print("\nNote   Speeds are estimates. Where the job does not fit, memory is its least.")
    for machine, _ in plans:
        for note in machine_notes(machine):
            console.print(f"Note   {note}")
