"""`outsize convert`: writes any checkpoint that outsize reads as standard safetensors."""

import json
import time
from pathlib import Path

from outsize.cli.figures import describe_peaks, peak_fields
from outsize.cli.terminal import LARGE_DOWNLOAD_BYTES, Terminal
from outsize.options import Options
from outsize.tools.convert.conversion import Conversion
from outsize.tools.convert.staged_output import StagedOutput
from outsize.utils.units import format_seconds, format_size


def convert(model: str, options: Options, out: Path, *, yes: bool, as_json: bool) -> None:
    """Write a model into the folder `out`, which ends up complete or as it was."""
    terminal = Terminal()
    output = StagedOutput(out)
    with terminal.spinning("Planning"):
        conversion = Conversion(model, options, terminal)
    with output.claimed():
        conversion.require(output.folder)
        if not yes:
            _confirm_large_download(terminal, conversion.source.download_bytes())
        started_at = time.perf_counter()
        planned_peak = conversion.planned_peak
        measured_peak = conversion.write(output.folder)
        output.publish()
    seconds = time.perf_counter() - started_at

    terminal.note(describe_peaks(planned_peak, measured_peak))
    if as_json:
        report = {
            "out": str(output.out),
            "weights_bytes": conversion.weights_bytes,
            "seconds": seconds,
            **peak_fields(planned_peak, measured_peak),
        }
        print(json.dumps(report))
    else:
        size = format_size(conversion.weights_bytes)
        print(f"Wrote {size} of weights to {out} in {format_seconds(seconds)}")


def _confirm_large_download(terminal: Terminal, download_bytes: int) -> None:
    if download_bytes > LARGE_DOWNLOAD_BYTES:
        terminal.confirm(f"The download is {format_size(download_bytes)}.")
