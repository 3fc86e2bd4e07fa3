"""Draws the loss as an SVG."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

from outsize.utils.svg import document, ticks

_WIDTH, _HEIGHT, _LEFT, _TOP = 640, 320, 60, 30  # of the plot's area, and where it starts
_MAX_POINTS = 600
_COLOURS = {"loss": "#1f77b4", "validation_loss": "#d95f02"}


def loss_plot(metrics: Iterable[Mapping[str, Any]], steps: int) -> str:
    """Neighbouring steps are averaged when there are more than it could show."""
    stride = -(-steps // _MAX_POINTS)
    groups: dict[str, dict[int, list[float]]] = {name: defaultdict(list) for name in _COLOURS}
    for fields in metrics:
        for name in (name for name in groups if isinstance(fields.get(name), float)):
            groups[name][min(steps, -(-fields["step"] // stride) * stride)].append(fields[name])
    curves = {
        name: {step: fmean(values) for step, values in own.items()}
        for name, own in groups.items()
        if own
    }
    losses = [loss for curve in curves.values() for loss in curve.values()] or [0.0]
    across, up = ticks(0, steps, 1), ticks(min(losses), max(losses), 0.001)

    def x(step: float) -> float:
        return round(_LEFT + _WIDTH * step / across[-1], 1)

    def y(loss: float) -> float:
        return round(_TOP + _HEIGHT * (up[-1] - loss) / (up[-1] - up[0]), 1)

    shapes = []
    for loss in up:
        shapes.append(f'<path d="M{_LEFT} {y(loss)}h{_WIDTH}" stroke="#ddd"/>')
        shapes.append(f'<text x="{_LEFT - 8}" y="{y(loss) + 4}" text-anchor="end">{loss:g}</text>')
    labels = [(x(step), 20, f"{step:,.0f}") for step in across] + [(x(across[-1] / 2), 40, "step")]
    shapes += [
        f'<text x="{at}" y="{_TOP + _HEIGHT + down}" text-anchor="middle">{text}</text>'
        for at, down, text in labels
    ]
    for number, (name, curve) in enumerate(curves.items()):
        colour, points = _COLOURS[name], [(x(step), y(loss)) for step, loss in curve.items()]
        line = " ".join(f"{a},{b}" for a, b in points)
        shapes.append(
            f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        )
        shapes += [
            f'<circle cx="{a}" cy="{b}" r="3" fill="{colour}"/>'
            for a, b in points
            if len(points) < 50
        ]
        shapes.append(
            f'<text x="{_LEFT + 50 * number}" y="18" fill="{colour}">{name.replace("_", " ")}</text>'
        )
    return document(_WIDTH + _LEFT + 30, _HEIGHT + _TOP + 50, shapes)
