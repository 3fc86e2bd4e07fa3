"""What the plots share. A plotting library would take 60 MiB of a budget."""

import math
from collections.abc import Iterable


def ticks(low: float, high: float, min_step: float) -> list[float]:
    rough = max((high - low) / 5, min_step)
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return [step * n for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


def document(width: int, height: int, shapes: Iterable[str]) -> str:
    size = f'width="{width}" height="{height}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join(
        [opening, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"]
    )
