"""Draws speed against the budget, and memory by part, as one SVG."""

from collections.abc import Iterator, Sequence
from xml.sax.saxutils import escape

from outsize.planner.plan import Tier, total
from outsize.tools.advice.plan_request import AnyPlan, Estimator, PlanRequest
from outsize.utils.svg import document, ticks
from outsize.utils.units import GiB, format_size

_WIDTH, _HEIGHT, _LEFT, _TOP = 640, 240, 70, 60  # of the curve's area, and where it starts
_POINTS, _BAR_STEP = 12, 64
_COLOURS = "#8c8c8c", "#1f77b4", "#9467bd", "#e6ab02", "#2ca02c", "#d95f02", "#e377c2", "#17becf"


def speed_curve(
    estimator: Estimator, plan_request: PlanRequest, plan: AnyPlan
) -> list[tuple[int, float]]:
    """Of VRAM on a GPU, and else of RAM: from the least to the plan's budget, or on to where nothing streams."""
    name, least, asked = (
        ("vram", max(plan.minimum.vram), max(plan.budget.vram))
        if plan.budget.vram
        else ("ram", plan.minimum.ram, plan.budget.ram)
    )
    streamed_bytes = total(plan.parts, Tier.DISK) + (
        total(plan.parts, Tier.RAM) if plan.budget.vram else 0
    )
    most = max(
        asked,
        least + (asked - least + streamed_bytes // max(1, len(plan.budget.vram))) * 11 // 10,
        least + 1,
    )
    budgets = sorted({least + (most - least) * n // _POINTS for n in range(_POINTS + 1)} | {asked})
    plans = {
        budget: estimator.attempt(plan_request.settled(plan).changed(**{name: budget})).plan
        for budget in budgets
    }
    return [(budget, own.tokens_per_second) for budget, own in plans.items() if own.fits]


def plan_plot(title: str, plan: AnyPlan, curve: Sequence[tuple[int, float]]) -> str:
    tiers = [tier for tier in Tier if total(plan.parts, tier)]
    shapes = [
        f'<text x="{_LEFT}" y="24" font-weight="bold">{escape(title)}</text>',
        *_curve(plan, curve),
        *_bars(plan, tiers),
    ]
    return document(_LEFT + _WIDTH + 40, _TOP + _HEIGHT + 80 + _BAR_STEP * len(tiers), shapes)


def _curve(plan: AnyPlan, curve: Sequence[tuple[int, float]]) -> Iterator[str]:
    asked, what = (
        (max(plan.budget.vram), "VRAM on each GPU")
        if plan.budget.vram
        else (plan.budget.ram, "RAM")
    )
    across = ticks(0, max([asked, *(budget for budget, _ in curve)]) / GiB, 0.01)
    up = ticks(0, max((rate for _, rate in curve), default=1), 1e-4)

    def x(num_bytes: float) -> float:
        return round(_LEFT + _WIDTH * num_bytes / GiB / across[-1], 1)

    def y(rate: float) -> float:
        return round(_TOP + _HEIGHT * (1 - rate / up[-1]), 1)

    yield f'<text x="{_LEFT}" y="{_TOP - 12}">tokens/s, estimated</text>'
    for rate in up:
        yield f'<path d="M{_LEFT} {y(rate)}h{_WIDTH}" stroke="#ddd"/>'
        yield f'<text x="{_LEFT - 8}" y="{y(rate) + 4}" text-anchor="end">{rate:g}</text>'
    for size in across:
        yield f'<text x="{x(size * GiB)}" y="{_TOP + _HEIGHT + 20}" text-anchor="middle">{size:g}</text>'
    yield f'<text x="{_LEFT + _WIDTH / 2}" y="{_TOP + _HEIGHT + 40}" text-anchor="middle">{what}, GiB</text>'
    yield f'<path d="M{x(asked)} {_TOP}v{_HEIGHT}" stroke="#d95f02" stroke-dasharray="4"/>'
    yield f'<text x="{x(asked)}" y="{_TOP - 2}" text-anchor="middle" fill="#d95f02">budget</text>'
    points = " ".join(f"{x(budget)},{y(rate)}" for budget, rate in curve)
    yield f'<polyline points="{points}" fill="none" stroke="#1f77b4" stroke-width="2"/>'


def _bars(plan: AnyPlan, tiers: Sequence[Tier]) -> Iterator[str]:
    max_bytes = max(total(plan.parts, tier) for tier in tiers)
    colours = dict(zip(dict.fromkeys(part.name for part in plan.parts), _COLOURS * 2, strict=False))
    for row, tier in enumerate(tiers):
        left, top, legend = float(_LEFT), _TOP + _HEIGHT + 70 + _BAR_STEP * row, []
        label = "Disk" if tier is Tier.DISK else tier.name
        yield f'<text x="{_LEFT - 8}" y="{top + 17}" text-anchor="end">{label}</text>'
        for _, name, num_bytes in (part for part in plan.parts if part.tier is tier):
            width = _WIDTH * num_bytes / max_bytes
            yield f'<rect x="{left:.1f}" y="{top}" width="{width:.1f}" height="24" fill="{colours[name]}"/>'
            legend.append(f'<tspan fill="{colours[name]}">{name} {format_size(num_bytes)}</tspan>')
            left += width
        yield f'<text x="{_LEFT}" y="{top + 42}" font-size="11">{" · ".join(legend)}</text>'
