"""`outsize plan`: shows what a job would do, and its alternatives or its limits."""

import json
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, Protocol

from rich.console import Console

from outsize.cli.figures import format_rate
from outsize.cli.machines_view import machine_notes, show_comparison
from outsize.cli.plan_view import describe_weights, show_tiers
from outsize.cli.start import show_generation_plan
from outsize.cli.terminal import Terminal, make_console
from outsize.cli.train import show_training_plan
from outsize.errors import BudgetError, InputError
from outsize.planner.catalog.machines import Machine
from outsize.planner.plan import Plan, Tier
from outsize.planner.training.plan import TrainPlan
from outsize.tools.advice.alternatives import Alternative, find_alternatives
from outsize.tools.advice.engine_estimator import EngineEstimator
from outsize.tools.advice.estimators import (
    GenerationEstimator,
    TrainingEstimator,
    estimator_for,
    request_workload,
)
from outsize.tools.advice.limits import Limit, find_limits
from outsize.tools.advice.plan_request import AnyPlan, Estimator, Outcome, PlanRequest
from outsize.tools.advice.plot import draw_plan, speed_curve
from outsize.tools.estimators.estimate import EngineEstimate
from outsize.utils.units import format_size

# The heading and the unit of the answers to each question of --find.
_LIMIT_WORDS = {
    "context": ("The longest context", " tokens"),
    "batch": ("The largest batch", " rows at once"),
    "hardware": ("The smallest hardware", ""),
}


class _Report(Protocol):
    """The plan for the user's own job, whichever engine it is for."""

    @property
    def estimator(self) -> Estimator:
        """Return what made the plan, which can plan variations of the job too."""

    @property
    def outcome(self) -> Outcome:
        """Return the plan, and whether it fits."""

    def json_fields(self) -> dict[str, Any]:
        """Return the plan as `--json` prints it."""

    def show(self, console: Console) -> None:
        """Print the plan."""

    def require(self) -> None:
        """Raise unless the plan can be carried out."""


def plan(
    request: PlanRequest, *, engine: str | None, find: str | None, plot: Path | None, as_json: bool
) -> None:
    """Print the plan for a job in outsize or in another `engine`, and raise if it does not fit.

    With `find`, the job's limits follow the plan. Without, outsize's alternatives do.
    """
    terminal = Terminal()
    console = make_console(stderr=False)
    console.quiet = as_json
    report = _make_report(request, engine, terminal)
    json_fields = report.json_fields() | _machine_fields(request.machine)
    report.show(console)
    if request.machine:
        _show_machine_notes(console, request.machine)

    terminal.console.quiet = True  # Any later warning is about another job than the user's.
    limits = []
    if find:
        limits = find_limits(find, report.estimator, request, report.outcome)
        json_fields["found"] = limits
        _show_limits(console, find, limits)
    elif not engine:
        alternatives = find_alternatives(report.estimator, request, report.outcome)
        json_fields["alternatives"] = alternatives
        _show_alternatives(console, alternatives, report.outcome)
    if plot:
        _write_plot(plot, report, request)

    if as_json:
        print(json.dumps(json_fields, default=asdict))
    if not limits:  # A limit that was found answers the question, even if this job does not fit.
        report.require()


def compare(
    request: PlanRequest, machines: Sequence[Machine], *, engine: str | None, as_json: bool
) -> None:
    """Print a row for the job on each machine, and raise if it fits none of them."""
    terminal = Terminal()
    reports = [_make_report(replace(request, machine=each), engine, terminal) for each in machines]
    if as_json:
        plans = [
            report.json_fields() | _machine_fields(machine)
            for machine, report in zip(machines, reports, strict=True)
        ]
        print(json.dumps({"plans": plans}, default=asdict))
    else:
        plans_by_machine = zip(machines, (report.outcome.plan for report in reports), strict=True)
        show_comparison(make_console(stderr=False), list(plans_by_machine))
    if not any(report.outcome.fits for report in reports):
        raise BudgetError("It fits none of these machines. Plan for one to see what it needs.")


def _make_report(request: PlanRequest, engine: str | None, terminal: Terminal) -> _Report:
    if engine:
        return _EngineReport(engine, request, terminal)
    return _OutsizeReport(request, terminal)


def _machine_fields(machine: Machine | None) -> dict[str, Any]:
    """Return what `--json` says of the machine. Only an unusual one has `hardware_notes`."""
    if machine is None:
        return {"hardware": None, "estimated": False}
    values: dict[str, Any] = {"hardware": machine.name, "estimated": not machine.is_measured}
    if notes := machine_notes(machine):
        values["hardware_notes"] = notes
    return values


class _OutsizeReport:
    """The plan that outsize itself would carry out, for generation or for training."""

    def __init__(self, request: PlanRequest, terminal: Terminal) -> None:
        self._request = request
        self.estimator = estimator_for(request, terminal)
        self.outcome = self.estimator.attempt(request)

    def json_fields(self) -> dict[str, Any]:
        """Return the plan as `--json` prints it."""
        return _plan_fields(self.outcome.plan) | {"formats": self.estimator.setup.quant_formats}

    def show(self, console: Console) -> None:
        """Print the plan and its command, if it fits."""
        estimator = self.estimator
        job_plan = self.outcome.plan
        if not job_plan.fits:
            return
        if isinstance(estimator, TrainingEstimator) and isinstance(job_plan, TrainPlan):
            show_training_plan(console, estimator.setup, job_plan, self._request.loop_config.steps)
        elif isinstance(estimator, GenerationEstimator) and isinstance(job_plan, Plan):
            workload = request_workload(estimator.setup, self._request)
            show_generation_plan(console, estimator.setup, workload, job_plan)
        console.print(f"Run    {job_plan.command}")

    def require(self) -> None:
        """Raise unless the plan can be carried out."""
        self.estimator.require(self.outcome.plan)


class _EngineReport:
    """An estimate of what another engine would do with the job."""

    def __init__(self, engine: str, request: PlanRequest, terminal: Terminal) -> None:
        self.estimator = EngineEstimator(engine, request, terminal)
        self.outcome = self.estimator.attempt(request)
        assert isinstance(self.outcome.plan, EngineEstimate)
        self._estimate = self.outcome.plan
        self._command = self._estimate.command
        self._fallback_advice = ""
        if not self._estimate.fits:
            self._command, self._fallback_advice = _outsize_fallback(request, terminal)

    def json_fields(self) -> dict[str, Any]:
        """Return the estimate as `--json` prints it. If it does not fit, the command is ours."""
        return _plan_fields(self._estimate) | {
            "engine": self.estimator.name,
            "parameters": self.estimator.model.parameters,
            "command": self._command,
            "flags": self._estimate.flags if self._estimate.fits else "",
        }

    def show(self, console: Console) -> None:
        """Print the engine's memory and, if the job fits, its speed and command."""
        estimate = self._estimate
        model = self.estimator.model
        console.print(f"{model.name} in {self.estimator.name}", style="bold")
        console.print(describe_weights(model.parameters, estimate.weights_bytes) + "\n")
        show_tiers(console, estimate)
        console.print()
        if not estimate.fits:
            return
        console.print(f"Speed  at best about {format_rate(estimate.tokens_per_second)}")
        console.print(f"Flags  {estimate.flags}")
        console.print(f"Run    {estimate.command}")
        for note in estimate.notes:
            console.print(f"Note   {note}")

    def require(self) -> None:
        """Raise unless the engine can fit the job."""
        if not self._estimate.fits:
            raise BudgetError(
                f"{self.estimator.name} cannot fit {self.estimator.model.name}: "
                f"{_describe_shortfall(self._estimate)}. {self._fallback_advice}"
            )


def _plan_fields(job_plan: AnyPlan) -> dict[str, Any]:
    """Return the public fields of a plan, which are all but its layout."""
    names = [field.name for field in fields(job_plan) if field.name != "layout"]
    values = {name: getattr(job_plan, name) for name in names}
    values["uncalibrated"] = bool(job_plan.planned_peak.vram)
    values["parts"] = [
        {"tier": part.tier, "name": part.name, "bytes": part.num_bytes} for part in job_plan.parts
    ]
    return values


def _describe_shortfall(estimate: EngineEstimate) -> str:
    """Return words for what an engine needs in the tier that is too small, and for what it has."""
    if estimate.minimum.ram > estimate.budget.ram or not estimate.budget.vram:
        tier = Tier.RAM
        where = "on a host"
        needed_bytes = estimate.minimum.ram
        budget_bytes = estimate.budget.ram
    else:
        tier = Tier.VRAM
        where = "on each GPU"
        needed_bytes = max(estimate.minimum.vram)
        budget_bytes = min(estimate.budget.vram)
    parts = [part for part in estimate.parts if part.tier is tier]
    breakdown = ", ".join(f"{format_size(part.num_bytes)} for {part.name}" for part in parts)
    return (
        f"it needs {format_size(needed_bytes)} {where} ({breakdown}), "
        f"and may use {format_size(budget_bytes)}"
    )


def _outsize_fallback(request: PlanRequest, terminal: Terminal) -> tuple[str, str]:
    """Return outsize's command for a job that another engine cannot fit, and a sentence on it."""
    try:
        estimator = estimator_for(request, terminal)
        job_plan = estimator.attempt(request).plan
        if not job_plan.fits:
            job_plan = estimator.attempt(request.on_one_rank()).plan
    except InputError as error:
        return "", f"Nor can outsize: {error}"
    if not job_plan.fits:
        return "", "Nor can outsize. Leave out --engine to see what it needs."
    rate = format_rate(job_plan.tokens_per_second)
    return job_plan.command, f"outsize can, at about {rate}: {job_plan.command}"


def _show_machine_notes(console: Console, machine: Machine) -> None:
    """Say where the figures for another machine come from."""
    if machine.is_measured:
        console.print(f"Note   Speeds come from the rates in {machine.name}.")
        return
    note = f"Speeds are estimates, from the nominal rates of {machine.name}."
    if machine.unverified:
        note += f" Unverified: {machine.unverified}."
    console.print(f"Note   {note}")
    for note in machine_notes(machine):
        console.print(f"Note   {note}")
    if machine.ram_is_assumed:
        size = format_size(machine.hardware.cpu.total_bytes)
        console.print(f"Note   A host is taken to have {size} of RAM. Give --ram if it has not.")


def _show_alternatives(console: Console, alternatives: list[Alternative], outcome: Outcome) -> None:
    for alternative in alternatives:
        speed = format_rate(alternative.tokens_per_second)
        if outcome.fits:
            speedup = alternative.tokens_per_second / outcome.plan.tokens_per_second
            speed += f" ({speedup:.2g}x)"
        console.print(f"\nOr     {alternative.name}: about {speed}, {alternative.quality}")
        console.print(f"       {alternative.command}")


def _show_limits(console: Console, question: str, limits: list[Limit]) -> None:
    heading, unit = _LIMIT_WORDS[question]
    if not limits:
        heading += ": none fits"
    console.print(f"\n{heading}", style="bold")
    for limit in limits:
        value = f"{limit.value:,}" if isinstance(limit.value, int) else limit.value
        placement = "all resident" if limit.is_resident else "with streaming"
        console.print(f"  {value}{unit}, {placement}: about {format_rate(limit.tokens_per_second)}")
        console.print(f"    {limit.command}")


def _write_plot(path: Path, report: _Report, request: PlanRequest) -> None:
    machine_name = request.machine.name if request.machine else "this machine"
    curve = speed_curve(report.estimator, request, report.outcome.plan)
    svg = draw_plan(f"{request.model} on {machine_name}", report.outcome.plan, curve)
    try:
        path.write_text(svg, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
