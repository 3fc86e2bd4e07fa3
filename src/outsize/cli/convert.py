"""`outsize convert`: any checkpoint that outsize reads, as standard safetensors."""

import json
import time
from dataclasses import asdict
from pathlib import Path

from outsize.cli.plan_view import ask, describe_peaks
from outsize.cli.terminal import Terminal
from outsize.options import Options
from outsize.tools.convert.conversion import Conversion
from outsize.tools.convert.staged_output import StagedOutput
from outsize.utils.units import GiB, format_seconds, format_size

_LARGE_DOWNLOAD_BYTES = 50 * GiB


def convert(model: str, options: Options, out: Path, *, yes: bool, as_json: bool) -> None:
    terminal, draft = Terminal(), StagedOutput(out)
    with terminal.spinning("Planning"):
        conversion = Conversion(model, options, terminal)
    with draft.claimed():
        conversion.require(draft.folder)
        if (
            not yes
            and (download_bytes := conversion.source.download_bytes()) > _LARGE_DOWNLOAD_BYTES
        ):
            ask(terminal, f"The download is {format_size(download_bytes)}.")
        start = time.perf_counter()
        planned, measured = conversion.planned_peak, conversion.write(draft.folder)
        draft.publish()
    seconds, weights_bytes = time.perf_counter() - start, conversion.weights_bytes
    terminal.console.print(describe_peaks(planned, measured), style="bright_black")
    report = {"out": str(draft.out), "weights_bytes": weights_bytes, "seconds": seconds}
    report |= {"planned_peak": asdict(planned), "measured_peak": asdict(measured)}
    line = f"Wrote {format_size(weights_bytes)} of weights to {out} in {format_seconds(seconds)}"
    print(json.dumps(report) if as_json else line)
