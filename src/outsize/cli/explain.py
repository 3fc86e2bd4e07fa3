"""`outsize explain`: why a job died, and what to change."""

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
}


def explain(log: Path | None, model: str | None, hardware: str | None, *, as_json: bool) -> None:
    if log is None and (sys.stdin is None or sys.stdin.isatty()):
        raise InputError("Give a log file, or pipe a log in: outsize explain crash.log")
    machine = None if hardware is None else find_machine(hardware)
    with open_text(log or Path("-")) as file:
        dimensions = None if model is None else _dimensions(model)
        try:
            diagnosis = diagnose(file, model, dimensions, machine)
        except OSError as error:
            raise InputError(f"Cannot read {log or 'standard input'}: {error.strerror}.") from None
    if as_json:
        print(json.dumps(asdict(diagnosis)))
    else:
        _show(diagnosis)


def _dimensions(name: str) -> Dimensions | None:
    """Only a model that is not bundled needs torch. One that is out of reach leaves the rest of the answer."""
    if (known := find_model(name)) and not Path(name, "config.json").exists():
        return known.dimensions()
    from outsize.checkpoint.resolve import open_source
    from outsize.model.dimensions import read_dimensions

    terminal = Terminal()
    try:
        return read_dimensions(open_source(name, None, terminal))
    except InputError as error:
        if not name.strip() or name.startswith((".", "/", "~")):
            raise
        terminal.warn(f"{error} This answer does without the model's dimensions.")
        return None


def _show(diagnosis: Diagnosis) -> None:
    """A runner-up gets only what the causes above it have not said."""
    console, said = make_console(stderr=False), set[str]()
    if known := [name for name in (diagnosis.engine, diagnosis.model, diagnosis.hardware) if name]:
        console.print(", ".join(known), style="dim")
    for number, finding in enumerate(diagnosis.causes):
        lines = [
            line for line in (*finding.evidence, *map(_labelled, finding.fixes)) if line not in said
        ]
        said.update(lines)
        if lines:
            heading = _HEADINGS[finding.cause]
            heading = f"\nOr: {heading[0].lower()}{heading[1:]}" if number else heading
            console.print(f"{heading} ({finding.confidence} confidence)", style="bold")
        for line in lines:
            console.print(f"  {line}", style=None if line in finding.evidence else "green")
    if diagnosis.question:
        console.print(f"\nTo be sure: {diagnosis.question}")


def _labelled(fix: str) -> str:
    return f"Or run: {fix}" if fix.startswith(("outsize ", "torchrun ")) else f"Fix: {fix}"
