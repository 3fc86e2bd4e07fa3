"""Times `outsize run` from the command to the first token, beside an earlier version's source."""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import outsize
from benchmarks import report

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TARGET_RATIO = 0.6


def _seconds_to_first_token(source: Path) -> float:
    """Run the outsize that is in the folder `source`, and wait for its first byte of output."""
    command = [sys.executable, "-m", "outsize", "run", _MODEL, "Hi", "--max-new-tokens", "2"]
    environment = os.environ | {"PYTHONPATH": str(source)}
    start = time.monotonic()
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.monotonic() - start
        process.stdout.read()
    if process.returncode:
        raise SystemExit(f"The outsize in {source} failed.")
    return seconds


def main() -> None:
    """Time both versions in turn, and print the medians."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("earlier", type=Path, help="the other version's src/, with its kernels")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    sources = [Path(outsize.__file__).parents[1], arguments.earlier]
    for source in sources:
        compileall.compile_dir(source, quiet=1)  # pip does this as it installs.
        _seconds_to_first_token(source)  # The first run downloads, and measures the machine.
    rounds = [list(map(_seconds_to_first_token, sources)) for _ in range(arguments.rounds)]
    seconds, earlier_seconds = map(statistics.median, zip(*rounds, strict=True))
    ratio = seconds / earlier_seconds
    report.print_table(
        ["This version", "The earlier one", "Ratio"],
        [[f"{seconds:.2f} s", f"{earlier_seconds:.2f} s", f"{ratio:.2f}x"]],
    )
    report.exit_with([ratio <= _TARGET_RATIO])


if __name__ == "__main__":
    main()
