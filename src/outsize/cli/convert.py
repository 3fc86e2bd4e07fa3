"""`outsize convert`: writes any checkpoint that outsize reads as safetensors or as a GGUF."""

import json
import time
from pathlib import Path

from outsize.checkpoint.gguf.file_selection import is_gguf
from outsize.cli.figures import describe_peaks, peak_fields
from outsize.cli.terminal import LARGE_DOWNLOAD_BYTES, Terminal
from outsize.errors import InputError
from outsize.options import Options
from outsize.tools.convert.gguf_conversion import GGUF_FILE, GgufConversion
from outsize.tools.convert.safetensors_conversion import SafetensorsConversion
from outsize.tools.convert.staged_output import StagedOutput
from outsize.utils.units import format_seconds, format_size


def convert(
    model: str, options: Options, out: Path, *, as_gguf: bool = False, yes: bool, as_json: bool
) -> None:
    """Write a model into the folder `out`, which ends up complete or as it was.

    If `out` is named like a GGUF and is no folder, it becomes that one file.
    """
    terminal = Terminal()
    is_one_file = is_gguf(out.name) and not out.expanduser().is_dir()
    if is_one_file and not as_gguf:
        raise InputError(
            f"--out is {out}, and the result would be a folder of safetensors. "
            "To write a GGUF, add --format gguf."
        )
    output = StagedOutput(out, only=GGUF_FILE if is_one_file else None)
    conversion_class = GgufConversion if as_gguf else SafetensorsConversion
    with terminal.spinning("Planning"):
        conversion = conversion_class(model, options, terminal)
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
