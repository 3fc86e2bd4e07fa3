"""`outsize explain`: reads a job's log, and says why it died and what to change."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from outsize.cli.terminal import Terminal, make_console
from outsize.errors import InputError
from outsize.planner.catalog.dimensions import Dimensions
from outsize.planner.catalog.machines import find_machine
from outsize.planner.catalog.models import find_model
from outsize.tools.explain.diagnosis import Diagnosis, diagnose
from outsize.tools.explain.verdict import Cause
from outsize.utils.text_files import open_text

_HEADINGS = {
    Cause.WEIGHTS: "The weights do not fit",
    Cause.KV_CACHE: "The KV cache does not fit",
    Cause.ATTENTION_SCORES: "The attention scores do not fit",
    Cause.LOGITS: "The logits do not fit",
    Cause.ACTIVATIONS: "The activations do not fit",
    Cause.OPTIMIZER_STATE: "The optimizer's state does not fit",
    Cause.HOST_RAM: "The host ran out of RAM",
    Cause.HOST_RAM_DUPLICATE_LOAD: "Each rank loaded its own copy of the model into RAM",
    Cause.OTHER_PROCESS: "Something else is using the GPU",
    Cause.FRAGMENTATION: "The GPU's memory is fragmented",
    Cause.PEER_ACCESS: "The GPUs cannot reach each other",
    Cause.SHARED_MEMORY: "Shared memory is too small",
    Cause.NOT_MEMORY: "It was not a lack of memory",
    Cause.UNKNOWN: "The log does not show the cause",
}


def explain(log: Path | None, model: str | None, hardware: str | None, *, as_json: bool) -> None:
    """Print the diagnosis of a log. `model` and `hardware` fill in what the log does not show."""
    if log is None and (sys.stdin is None or sys.stdin.isatty()):
        raise InputError("Give a log file, or pipe a log in: outsize explain crash.log")
    machine = None if hardware is None else find_machine(hardware)
    machine = machine and (machine.with_other_gpus or machine)
    with open_text(log or Path("-")) as file:
        dimensions = None if model is None else _find_dimensions(model)
        try:
            diagnosis = diagnose(file, model, dimensions, machine)
        except OSError as error:
            raise InputError(f"Cannot read {log or 'standard input'}: {error.strerror}.") from None
    if as_json:
        print(json.dumps(asdict(diagnosis)))
    else:
        _show(diagnosis)


def _find_dimensions(model: str) -> Dimensions | None:
    """Return a model's dimensions, or None if it is out of reach. The diagnosis can do without."""
    known_model = find_model(model)
    if known_model and not Path(model, "config.json").exists():
        return known_model.dimensions()

    # These load torch, which a model in the catalog does not need.
    from outsize.checkpoint.resolve import open_source
    from outsize.model.dimensions import read_dimensions

    terminal = Terminal()
    try:
        return read_dimensions(open_source(model, None, terminal))
    except InputError as error:
        is_path = model.startswith((".", "/", "~"))
        if is_path or not model.strip():
            raise
        terminal.warn(f"{error} This answer does without the model's dimensions.")
        return None


def _show(diagnosis: Diagnosis) -> None:
    """Print the causes, the likeliest first. A later one gets only the lines that are new."""
    console = make_console(stderr=False)
    names = [name for name in (diagnosis.engine, diagnosis.model, diagnosis.hardware) if name]
    if names:
        console.print(", ".join(names), style="dim")

    shown_lines: set[str] = set()
    for index, finding in enumerate(diagnosis.causes):
        all_lines = [*finding.evidence, *map(_label_fix, finding.fixes)]
        new_lines = [line for line in all_lines if line not in shown_lines]
        if not new_lines:
            continue
        shown_lines.update(new_lines)
        heading = _HEADINGS[finding.cause]
        if index > 0:
            heading = f"\nOr: {heading[0].lower()}{heading[1:]}"
        console.print(f"{heading} ({finding.confidence} confidence)", style="bold")
        for line in new_lines:
            console.print(f"  {line}", style=None if line in finding.evidence else "green")

    if diagnosis.question:
        console.print(f"\nTo be sure: {diagnosis.question}")


def _label_fix(fix: str) -> str:
    is_command = fix.startswith(("outsize ", "torchrun "))
    return f"Or run: {fix}" if is_command else f"Fix: {fix}"
