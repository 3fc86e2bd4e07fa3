"""The entry point of the `outsize` command. It turns every way of ending into an exit code."""

import os
import signal
import sys
import traceback
from typing import NoReturn

from outsize.cli.commands import app
from outsize.cli.process import exit_now, exit_on_interrupt
from outsize.cli.streams import guard_streams
from outsize.errors import OutsizeError, ReportedElsewhere, first_line

_ENVIRONMENT_DEFAULTS = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_TELEMETRY": "1",  # It would cost a second request at every start.
    "TOKENIZERS_PARALLELISM": "false",
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16",  # oneDNN keeps code for every shape that it sees.
}


def main() -> NoReturn:
    """Run the command that `sys.argv` names, and end the process."""
    signal.signal(signal.SIGINT, exit_on_interrupt)
    for name, value in _ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    guard_streams()
    try:
        _run_command()
    except SystemExit as end:
        exit_now(end.code if isinstance(end.code, int) else 1)
    except ReportedElsewhere as error:
        exit_now(error.exit_code)
    except OutsizeError as error:
        notes = "".join(getattr(error, "__notes__", ()))
        print(f"{notes}error: {error}", file=sys.stderr)
        exit_now(error.exit_code)
    except BrokenPipeError:
        exit_now(1)
    except OSError as error:  # Something that the job relied on is full, gone or forbidden.
        place = f"{error.filename}: " if error.filename else ""
        print(f"error: {place}{error.strerror or first_line(error)}", file=sys.stderr)
        exit_now(1)
    except Exception:
        traceback.print_exc()
        exit_now(1)
    exit_now(0)


def _run_command() -> None:
    try:
        app(prog_name="outsize")
    except SystemExit:
        sys.stdout.flush()  # A command has not succeeded until its output is written.
        raise
