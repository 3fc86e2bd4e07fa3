"""The parts that our SVG plots share. A plotting library would take 60 MiB of a budget."""

import math
from collections.abc import Iterable

_INTERVALS_PER_AXIS = 5


def ticks(low: float, high: float, min_step: float) -> list[float]:
    """Return at least two round, evenly spaced values that span an axis from `low` to `high`."""
    rough_step = max((high - low) / _INTERVALS_PER_AXIS, min_step)
    power_of_ten = 10 ** math.floor(math.log10(rough_step))
    round_steps = [power_of_ten * factor for factor in (1, 2, 5, 10)]
    step = next(step for step in round_steps if step >= rough_step)
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)
    return [step * index for index in range(first, last + 1)]


def document(width: int, height: int, shapes: Iterable[str]) -> str:
    """Return the text of an SVG file that draws `shapes` on a white background."""
    opening_tag = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13">'
    )
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([opening_tag, background, *shapes, "</svg>\n"])
