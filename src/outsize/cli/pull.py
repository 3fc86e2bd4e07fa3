"""`outsize pull`: downloads a model without running it."""

import json
import time
from pathlib import Path

from outsize.checkpoint.resolve import open_source
from outsize.checkpoint.source import FORMATS
from outsize.cli.terminal import LARGE_DOWNLOAD_BYTES, Terminal
from outsize.errors import InputError
from outsize.utils.units import format_seconds, format_size


def pull(model: str, download_dir: Path | None, *, yes: bool, as_json: bool) -> None:
    """Fetch the files that running `model` would fetch, so that it then works offline."""
    terminal = Terminal()
    with terminal.spinning("Looking up the model"):
        source = open_source(model, download_dir, terminal)
        if not source.weight_files():
            raise InputError(f"{model} has no weights to download ({FORMATS}).")
        download_bytes = source.download_bytes()
    source.check_space()
    if download_bytes > LARGE_DOWNLOAD_BYTES and not yes:
        terminal.confirm(f"The download is {format_size(download_bytes)}.")
    started_at = time.perf_counter()
    source.download()
    seconds = time.perf_counter() - started_at

    if as_json:
        report = {"path": str(source.path), "download_bytes": download_bytes, "seconds": seconds}
        print(json.dumps(report))
    elif download_bytes:
        size = format_size(download_bytes)
        print(f"Downloaded {size} in {format_seconds(seconds)}, to {source.path}")
    else:
        print(f"{model} is already on this machine, in {source.path}")
