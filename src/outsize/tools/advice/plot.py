"""Draws `plan --plot`: speed against the budget, and memory by part, as one SVG."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from xml.sax.saxutils import escape

from outsize.planner.plan import Tier, total
from outsize.tools.advice.plan_request import AnyPlan, Estimator, PlanRequest
from outsize.utils.svg import document, ticks
from outsize.utils.units import GiB, format_size

# The area of the curve. The bars lie below it, and are as wide.
_LEFT_PIXELS = 70
_TOP_PIXELS = 60
_WIDTH_PIXELS = 640
_HEIGHT_PIXELS = 240
_BOTTOM_PIXELS = _TOP_PIXELS + _HEIGHT_PIXELS
_BAR_PITCH_PIXELS = 64

_NUM_INTERVALS = 12  # The curve has so many between its smallest budget and its largest.
_CURVE_COLOUR = "#1f77b4"
_BUDGET_COLOUR = "#d95f02"
_PART_COLOURS = (
    "#8c8c8c",
    "#1f77b4",
    "#9467bd",
    "#e6ab02",
    "#2ca02c",
    "#d95f02",
    "#e377c2",
    "#17becf",
)


@dataclass(frozen=True)
class SpeedPoint:
    """The estimated speed of a job at one budget."""

    budget_bytes: int
    tokens_per_second: float


def speed_curve(estimator: Estimator, request: PlanRequest, plan: AnyPlan) -> list[SpeedPoint]:
    """Plan the job again at a range of budgets: of VRAM on a GPU, and otherwise of RAM."""
    option_name = "vram" if plan.budget.vram else "ram"
    same_split = request.with_split_of(plan)
    curve = []
    for budget_bytes in _budgets_to_try(plan):
        variation = same_split.with_options(**{option_name: budget_bytes})
        other_plan = estimator.attempt(variation).plan
        if other_plan.fits:
            curve.append(SpeedPoint(budget_bytes, other_plan.tokens_per_second))
    return curve


def _budgets_to_try(plan: AnyPlan) -> list[int]:
    """Return budgets from the plan's minimum to its own, and on until nothing would be streamed."""
    budget_bytes = _budget_bytes(plan)
    if plan.budget.vram:
        min_bytes = max(plan.minimum.vram)
        off_gpu_bytes = total(plan.parts, Tier.DISK) + total(plan.parts, Tier.RAM)
        streamed_bytes = off_gpu_bytes // len(plan.budget.vram)
    else:
        min_bytes = plan.minimum.ram
        streamed_bytes = total(plan.parts, Tier.DISK)
    # A tenth more shows where the curve levels off.
    to_resident_bytes = (budget_bytes + streamed_bytes - min_bytes) * 11 // 10
    range_bytes = max(budget_bytes - min_bytes, to_resident_bytes, 1)
    budgets = {min_bytes + range_bytes * n // _NUM_INTERVALS for n in range(_NUM_INTERVALS + 1)}
    return sorted(budgets | {budget_bytes})


def _budget_bytes(plan: AnyPlan) -> int:
    """Return the plan's own value of the budget that the curve varies."""
    return max(plan.budget.vram) if plan.budget.vram else plan.budget.ram


def draw_plan(title: str, plan: AnyPlan, curve: Sequence[SpeedPoint]) -> str:
    """Return an SVG of the speed curve, above a bar for each tier that the plan uses."""
    tiers = [tier for tier in Tier if total(plan.parts, tier)]
    shapes = [
        _text(_LEFT_PIXELS, 24, escape(title), 'font-weight="bold"'),
        *_draw_curve(plan, curve),
        *_draw_bars(plan, tiers),
    ]
    width = _LEFT_PIXELS + _WIDTH_PIXELS + 40
    height = _BOTTOM_PIXELS + 80 + _BAR_PITCH_PIXELS * len(tiers)
    return document(width, height, shapes)


def _draw_curve(plan: AnyPlan, curve: Sequence[SpeedPoint]) -> Iterator[str]:
    """Yield the shapes of the axes, of a line at the plan's budget, and of the curve."""
    budget_bytes = _budget_bytes(plan)
    max_bytes = max([budget_bytes, *(point.budget_bytes for point in curve)])
    max_rate = max((point.tokens_per_second for point in curve), default=1)
    gib_ticks = ticks(0, max_bytes / GiB, 0.01)
    rate_ticks = ticks(0, max_rate, 1e-4)

    def x_of(num_bytes: float) -> float:
        return round(_LEFT_PIXELS + _WIDTH_PIXELS * num_bytes / GiB / gib_ticks[-1], 1)

    def y_of(rate: float) -> float:
        return round(_TOP_PIXELS + _HEIGHT_PIXELS * (1 - rate / rate_ticks[-1]), 1)

    yield _text(_LEFT_PIXELS, _TOP_PIXELS - 12, "tokens/s, estimated")
    for rate in rate_ticks:
        yield f'<path d="M{_LEFT_PIXELS} {y_of(rate)}h{_WIDTH_PIXELS}" stroke="#ddd"/>'
        yield _text(_LEFT_PIXELS - 8, y_of(rate) + 4, f"{rate:g}", 'text-anchor="end"')

    centred = 'text-anchor="middle"'
    for gib in gib_ticks:
        yield _text(x_of(gib * GiB), _BOTTOM_PIXELS + 20, f"{gib:g}", centred)
    axis_label = "VRAM on each GPU, GiB" if plan.budget.vram else "RAM, GiB"
    yield _text(_LEFT_PIXELS + _WIDTH_PIXELS / 2, _BOTTOM_PIXELS + 40, axis_label, centred)

    budget_line = f"M{x_of(budget_bytes)} {_TOP_PIXELS}v{_HEIGHT_PIXELS}"
    yield f'<path d="{budget_line}" stroke="{_BUDGET_COLOUR}" stroke-dasharray="4"/>'
    yield _text(x_of(budget_bytes), _TOP_PIXELS - 2, "budget", centred, f'fill="{_BUDGET_COLOUR}"')

    points = " ".join(f"{x_of(each.budget_bytes)},{y_of(each.tokens_per_second)}" for each in curve)
    yield f'<polyline points="{points}" fill="none" stroke="{_CURVE_COLOUR}" stroke-width="2"/>'


def _draw_bars(plan: AnyPlan, tiers: Sequence[Tier]) -> Iterator[str]:
    """Yield the shapes of a bar and a legend for each tier. A part has the same colour in all."""
    full_width_bytes = max(total(plan.parts, tier) for tier in tiers)
    part_names = dict.fromkeys(part.name for part in plan.parts)
    colours = dict(zip(part_names, cycle(_PART_COLOURS)))
    for row, tier in enumerate(tiers):
        top = _BOTTOM_PIXELS + 70 + _BAR_PITCH_PIXELS * row
        label = "Disk" if tier is Tier.DISK else tier.name
        yield _text(_LEFT_PIXELS - 8, top + 17, label, 'text-anchor="end"')

        left = float(_LEFT_PIXELS)
        legend = []
        for part in plan.parts:
            if part.tier is not tier:
                continue
            width = _WIDTH_PIXELS * part.num_bytes / full_width_bytes
            fill = f'fill="{colours[part.name]}"'
            yield f'<rect x="{left:.1f}" y="{top}" width="{width:.1f}" height="24" {fill}/>'
            legend.append(f"<tspan {fill}>{part.name} {format_size(part.num_bytes)}</tspan>")
            left += width
        yield _text(_LEFT_PIXELS, top + 42, " · ".join(legend), 'font-size="11"')


def _text(x: float, y: float, markup: str, *attributes: str) -> str:
    """Return an SVG text element. The caller escapes `markup` if it needs that."""
    all_attributes = " ".join([f'x="{x}"', f'y="{y}"', *attributes])
    return f"<text {all_attributes}>{markup}</text>"
