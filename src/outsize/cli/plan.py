"""`outsize plan`."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

from rich.console import Console

from outsize.cli import start, train
from outsize.cli.plan_view import describe_weights, plan_fields, show_tiers
from outsize.cli.start import format_rate
from outsize.cli.terminal import Terminal, make_console
from outsize.errors import BudgetError, InputError
from outsize.planner.catalog.machines import Machine
from outsize.planner.plan import Plan, Tier
from outsize.planner.training.plan import TrainPlan
from outsize.tools.advice import limits
from outsize.tools.advice.alternatives import Alternative, alternatives
from outsize.tools.advice.estimators import EngineEstimator, GenerationEstimator, TrainingEstimator
from outsize.tools.advice.plan_request import Estimator, Outcome, PlanRequest
from outsize.tools.advice.plot import plan_plot, speed_curve
from outsize.tools.estimators.estimate import EngineEstimate
from outsize.utils.units import format_size


@dataclass(frozen=True)
class _Report:
    estimator: Estimator
    outcome: Outcome
    fields: dict[str, Any]
    show: Callable[[Console], None]
    require: Callable[[], None]


def plan(
    plan_request: PlanRequest,
    engine: str | None,
    question: str | None,
    plot: Path | None,
    *,
    as_json: bool,
) -> None:
    terminal, console = Terminal(), make_console(stderr=False)
    console.quiet = as_json
    report = (
        _about_engine(engine, plan_request, terminal)
        if engine
        else _about_outsize(plan_request, terminal)
    )
    estimator, outcome, machine = report.estimator, report.outcome, plan_request.machine
    report.show(console)
    if machine:
        _show_machine(console, machine)
    fields = report.fields | {
        "hardware": machine and machine.name,
        "estimated": bool(machine and not machine.is_measured),
    }
    terminal.console.quiet = True  # what follows is about other jobs than the user's
    if question:
        fields["found"] = found = limits.find(question, estimator, plan_request, outcome)
        _show_limits(console, question, found)
    elif not engine:
        fields["alternatives"] = others = alternatives(estimator, plan_request, outcome)
        _show_alternatives(console, others, outcome)
    if plot:
        title = f"{plan_request.model} on {machine.name if machine else 'this machine'}"
        _write(
            plot, plan_plot(title, outcome.plan, speed_curve(estimator, plan_request, outcome.plan))
        )
    if as_json:
        print(json.dumps(fields, default=asdict))
    if not fields.get("found"):
        report.require()


def _about_outsize(plan_request: PlanRequest, terminal: Terminal) -> _Report:
    estimator = (
        TrainingEstimator(plan_request, terminal)
        if plan_request.train_config
        else GenerationEstimator(plan_request, terminal)
    )
    outcome = estimator.attempt(plan_request)
    own = outcome.plan
    formats = estimator.setup.quant_formats

    def show(console: Console) -> None:
        if not own.fits:
            return
        if isinstance(estimator, TrainingEstimator) and isinstance(own, TrainPlan):
            train.show_plan(console, estimator.setup, own, plan_request.loop_config.steps)
        elif isinstance(estimator, GenerationEstimator) and isinstance(own, Plan):
            start.show_plan(console, estimator.setup, estimator.workload, own)
        console.print(f"Run    {own.command}")

    def require() -> None:
        estimator.require(cast(Any, own))

    return _Report(estimator, outcome, plan_fields(own) | {"formats": formats}, show, require)


def _about_engine(name: str, plan_request: PlanRequest, terminal: Terminal) -> _Report:
    engine = EngineEstimator(name, plan_request, terminal)
    outcome = engine.attempt(plan_request)
    advice = outcome.plan
    assert isinstance(advice, EngineEstimate)
    command, way_out = (advice.command, "") if advice.fits else _way_out(plan_request, terminal)
    fields = plan_fields(advice) | {
        "engine": engine.name,
        "parameters": engine.model.parameters,
        "command": command,
    }

    def show(console: Console) -> None:
        console.print(f"{engine.model.name} in {engine.name}", style="bold")
        console.print(describe_weights(engine.model.parameters, advice.weights_bytes) + "\n")
        show_tiers(console, advice)
        console.print()
        if advice.fits:
            console.print(f"Speed  at best about {format_rate(advice.tokens_per_second)}")
            console.print(f"Flags  {advice.flags}\nRun    {advice.command}")
            for note in advice.notes:
                console.print(f"Note   {note}")

    def require() -> None:
        if not advice.fits:
            raise BudgetError(
                f"{engine.name} cannot fit {engine.model.name}: {_shortfall(advice)}. {way_out}"
            )

    return _Report(engine, outcome, fields | ({} if advice.fits else {"flags": ""}), show, require)


def _shortfall(advice: EngineEstimate) -> str:
    least, budget = advice.minimum, advice.budget
    tier = Tier.RAM if least.ram > budget.ram or not budget.vram else Tier.VRAM
    needed_bytes, budget_bytes = (
        (least.ram, budget.ram) if tier is Tier.RAM else (max(least.vram), min(budget.vram))
    )
    shares = ", ".join(
        f"{format_size(part.num_bytes)} for {part.name}"
        for part in advice.parts
        if part.tier is tier
    )
    where = "on a host" if tier is Tier.RAM else "on each GPU"
    return f"it needs {format_size(needed_bytes)} {where} ({shares}), and may use {format_size(budget_bytes)}"


def _way_out(plan_request: PlanRequest, terminal: Terminal) -> tuple[str, str]:
    """outsize's command for the same job, and a sentence about it."""
    try:
        estimator = (
            TrainingEstimator(plan_request, terminal)
            if plan_request.train_config
            else GenerationEstimator(plan_request, terminal)
        )
        own = estimator.attempt(plan_request).plan
        own = (
            own
            if own.fits
            else estimator.attempt(replace(plan_request.changed(ranks=1, parallel="auto"))).plan
        )
    except InputError as error:
        return "", f"Nor can outsize: {error}"
    if not own.fits:
        return "", "Nor can outsize. Leave out --engine to see what it needs."
    return own.command, f"outsize can, at about {format_rate(own.tokens_per_second)}: {own.command}"


def _show_machine(console: Console, machine: Machine) -> None:
    if machine.is_measured:
        return console.print(f"Note   Speeds come from the rates in {machine.name}.")
    unverified = f" Unverified: {machine.unverified}." * bool(machine.unverified)
    console.print(
        f"Note   Speeds are estimates, from the nominal rates of {machine.name}.{unverified}"
    )
    if machine.ram_is_assumed:
        size = format_size(machine.hardware.cpu.total_bytes)
        console.print(f"Note   A host is taken to have {size} of RAM. Give --ram if it has not.")


def _show_alternatives(console: Console, others: list[Alternative], outcome: Outcome) -> None:
    for other in others:
        ratio = f" ({other.tokens_per_second / outcome.plan.tokens_per_second:.2g}x)" * outcome.fits
        console.print(
            f"\nOr     {other.name}: about {format_rate(other.tokens_per_second)}{ratio}, {other.quality}"
        )
        console.print(f"       {other.command}")


def _show_limits(console: Console, question: str, found: list[limits.Limit]) -> None:
    title, unit = {
        "context": ("longest", " tokens"),
        "batch": ("largest", " rows at once"),
        "hardware": ("smallest", ""),
    }[question]
    console.print(f"\nThe {title} {question}{'' if found else ': none fits'}", style="bold")
    for limit in found:
        value = f"{limit.value:,}" if isinstance(limit.value, int) else limit.value
        how = "all resident" if limit.is_resident else "with streaming"
        console.print(
            f"  {value}{unit}, {how}: about {format_rate(limit.tokens_per_second)}\n    {limit.command}"
        )


def _write(path: Path, svg: str) -> None:
    try:
        path.write_text(svg, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
