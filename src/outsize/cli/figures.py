"""The figures that several commands print: speeds, and planned and measured peaks of memory."""

from dataclasses import asdict
from typing import Any

from outsize.planner.inputs import MemoryUsage
from outsize.utils.units import format_size


def format_rate(tokens_per_second: float) -> str:
    """Return a speed in tokens a second or, if it is less than 1, in seconds a token."""
    if tokens_per_second >= 1:
        return f"{tokens_per_second:.1f} tokens/s"
    return f"{1 / tokens_per_second:.1f} s/token"


def describe_peaks(planned: MemoryUsage, measured: MemoryUsage) -> str:
    """Return words that set the measured peaks of RAM and of the fullest GPU beside the plan's."""
    text = f"peak RAM {format_size(measured.ram)} of {format_size(planned.ram)} planned"
    if measured.vram and planned.vram:
        measured_size = format_size(max(measured.vram))
        planned_size = format_size(max(planned.vram))
        text += f", peak VRAM {measured_size} of {planned_size} planned"
    return text


def peak_fields(planned: MemoryUsage, measured: MemoryUsage) -> dict[str, Any]:
    """Return the two peaks as `--json` prints them."""
    return {"planned_peak": asdict(planned), "measured_peak": asdict(measured)}
