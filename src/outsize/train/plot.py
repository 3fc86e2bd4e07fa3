"""Draws the training and validation losses as an SVG."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from outsize.utils.integers import ceil_div, round_up
from outsize.utils.svg import document, ticks

_PLOT_WIDTH_PX = 640
_PLOT_HEIGHT_PX = 320
_LEFT_MARGIN_PX = 60
_RIGHT_MARGIN_PX = 30
_TOP_MARGIN_PX = 30
_BOTTOM_MARGIN_PX = 50
_LEGEND_SPACING_PX = 50
_MAX_POINTS = 600
_MAX_DOTTED_POINTS = 49  # A curve with more is drawn as a line alone.
_COLOURS = {"loss": "#1f77b4", "validation_loss": "#d95f02"}

_Curve = dict[int, float]
"""A loss for each step that is drawn."""


@dataclass(frozen=True)
class _Axes:
    """The ticks of both axes, which also set their ranges."""

    step_ticks: list[float]
    loss_ticks: list[float]

    def x(self, step: float) -> float:
        """Return how far from the picture's left edge a step is drawn."""
        return round(_LEFT_MARGIN_PX + _PLOT_WIDTH_PX * step / self.step_ticks[-1], 1)

    def y(self, loss: float) -> float:
        """Return how far from the picture's top edge a loss is drawn."""
        lowest = self.loss_ticks[0]
        highest = self.loss_ticks[-1]
        return round(_TOP_MARGIN_PX + _PLOT_HEIGHT_PX * (highest - loss) / (highest - lowest), 1)


def loss_plot(metrics: Iterable[Mapping[str, Any]], steps: int) -> str:
    """Return an SVG of the losses in `metrics`, for a run that is `steps` long."""
    curves = _average_curves(metrics, steps)
    losses = [loss for curve in curves.values() for loss in curve.values()]
    axes = _Axes(
        step_ticks=ticks(0, steps, 1),
        loss_ticks=ticks(min(losses, default=0.0), max(losses, default=0.0), 0.001),
    )
    shapes = _draw_loss_axis(axes) + _draw_step_axis(axes)
    for index, (name, curve) in enumerate(curves.items()):
        shapes += _draw_curve(axes, curve, _COLOURS[name])
        shapes.append(_draw_legend(index, name))
    width_px = _LEFT_MARGIN_PX + _PLOT_WIDTH_PX + _RIGHT_MARGIN_PX
    height_px = _TOP_MARGIN_PX + _PLOT_HEIGHT_PX + _BOTTOM_MARGIN_PX
    return document(width_px, height_px, shapes)


def _average_curves(metrics: Iterable[Mapping[str, Any]], num_steps: int) -> dict[str, _Curve]:
    """Return each metric's curve, averaging neighbouring steps if there are too many to show."""
    steps_per_point = ceil_div(num_steps, _MAX_POINTS)
    grouped: dict[str, dict[int, list[float]]] = {name: defaultdict(list) for name in _COLOURS}
    for fields in metrics:
        for name, losses_by_step in grouped.items():
            if isinstance(fields.get(name), float):
                step = min(num_steps, round_up(fields["step"], steps_per_point))
                losses_by_step[step].append(fields[name])
    curves = {}
    for name, losses_by_step in grouped.items():
        if losses_by_step:
            curves[name] = {step: fmean(losses) for step, losses in losses_by_step.items()}
    return curves


def _draw_loss_axis(axes: _Axes) -> list[str]:
    shapes = []
    label_x = _LEFT_MARGIN_PX - 8
    for loss in axes.loss_ticks:
        y = axes.y(loss)
        shapes.append(f'<path d="M{_LEFT_MARGIN_PX} {y}h{_PLOT_WIDTH_PX}" stroke="#ddd"/>')
        shapes.append(f'<text x="{label_x}" y="{y + 4}" text-anchor="end">{loss:g}</text>')
    return shapes


def _draw_step_axis(axes: _Axes) -> list[str]:
    def label(text: str, step: float, below_px: int) -> str:
        y = _TOP_MARGIN_PX + _PLOT_HEIGHT_PX + below_px
        return f'<text x="{axes.x(step)}" y="{y}" text-anchor="middle">{text}</text>'

    shapes = [label(f"{step:,.0f}", step, below_px=20) for step in axes.step_ticks]
    shapes.append(label("step", axes.step_ticks[-1] / 2, below_px=40))
    return shapes


def _draw_curve(axes: _Axes, curve: _Curve, colour: str) -> list[str]:
    points = [(axes.x(step), axes.y(loss)) for step, loss in curve.items()]
    line = " ".join(f"{x},{y}" for x, y in points)
    shapes = [f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>']
    if len(points) <= _MAX_DOTTED_POINTS:
        shapes += [f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in points]
    return shapes


def _draw_legend(index: int, name: str) -> str:
    x = _LEFT_MARGIN_PX + _LEGEND_SPACING_PX * index
    text = name.replace("_", " ")
    return f'<text x="{x}" y="18" fill="{_COLOURS[name]}">{text}</text>'
