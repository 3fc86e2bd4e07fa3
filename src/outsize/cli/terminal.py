"""Progress bars, warnings and questions.

They go to standard error, so that standard output holds only the result. When standard error is a
log file, a plain line now and then takes the place of a bar.
"""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    ProgressColumn,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)
from rich.status import Status

from outsize.cli.streams import is_interactive
from outsize.distributed.health.failure import Failure
from outsize.errors import OutsizeError
from outsize.utils.reporter import Advance, Reporter
from outsize.utils.units import GiB, format_seconds, format_size

LARGE_DOWNLOAD_BYTES = 50 * GiB  # A command asks before it downloads more.

_LOG_INTERVAL_SECONDS = 30
# A log file does not hear of a smaller task.
_MIN_LOGGED_BYTES = GiB
_MIN_LOGGED_ITEMS = 256

ShowStep = Callable[[int, str], None]
"""Takes the number of the training step that has just ended, and a few words about it."""


def make_console(*, stderr: bool) -> Console:
    """Return a console that shows names and messages as they are, never as markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


class Terminal(Reporter):
    """The command line's reporter. A quiet one prints nothing but a job's failure."""

    def __init__(self, *, quiet: bool = False) -> None:
        self.console = make_console(stderr=True)
        self.console.quiet = quiet
        self._shown_warnings: set[str] = set()
        self._logged_phases: set[str] = set()
        self._spinner: Status | None = None

    def warn(self, message: str) -> None:
        """Print a warning, unless the same one has been printed before."""
        if message not in self._shown_warnings:
            self._shown_warnings.add(message)
            self.console.print(f"warning: {message}", style="yellow")

    def forget_warnings(self) -> None:
        """Let each warning be printed once more, as for a new answer."""
        self._shown_warnings.clear()

    def note(self, message: str) -> None:
        """Print a remark in grey, such as a job's closing figures."""
        self.console.print(message, style="bright_black")

    def give_up(self, message: str, exit_code: int) -> None:
        """Print why the job has failed, and end the process, whose main thread is stuck."""
        Failure("raised", 0, message, shared=True).show()
        os._exit(exit_code)

    def confirm(self, concern: str) -> None:
        """State a concern, and raise unless the user agrees to go on. A script is not asked."""
        if not is_interactive() or not self.console.is_terminal:
            return
        # rich's Confirm would refuse "yes" and "no", and raise EOFError at Ctrl-D.
        self.console.print(f"{concern} Go on? [y/N] ", end="")
        reply = sys.stdin.readline().strip().lower()
        if reply not in ("y", "yes"):
            raise OutsizeError("Stopped before any weights were read.")

    @contextmanager
    def spinning(self, label: str) -> Iterator[None]:
        """Show a spinner during the block. Inside another one, only the label changes."""
        outer_spinner = self._spinner
        if outer_spinner:
            outer_label = outer_spinner.status
            outer_spinner.update(label)
            yield
            outer_spinner.update(outer_label)
            return
        try:
            with self.console.status(label) as spinner:
                self._spinner = spinner
                yield
        finally:
            self._spinner = None

    @contextmanager
    def phase(self, label: str) -> Iterator[None]:
        """Show a spinner for a task of unknown length. A log file gets a line, the first time."""
        if not self.console.is_terminal and label not in self._logged_phases:
            self._logged_phases.add(label)
            self.console.print(label)
        with self.spinning(label):
            yield

    @contextmanager
    def progress(self, label: str, total: int, unit: str = "bytes") -> Iterator[Advance]:
        """Show a bar during the block, and yield a function that adds to the amount done."""
        if not self.console.is_terminal:
            yield self._start_logged_progress(label, total, unit)
            return
        with Progress(
            TextColumn(label),
            BarColumn(),
            *_amount_columns(total, unit),
            TimeRemainingColumn(),
            console=self.console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            speed_estimate_period=600,
        ) as bar:
            task = bar.add_task(label, total=total)
            yield lambda amount: bar.advance(task, amount)

    def _start_logged_progress(self, label: str, total: int, unit: str) -> Advance:
        """Announce a large task in a log file, and return a function that logs its progress."""
        if unit == "bytes":
            if total >= _MIN_LOGGED_BYTES:
                self.console.print(f"{label}: {format_size(total)}")
            return lambda amount: None

        if total >= _MIN_LOGGED_ITEMS:
            self.console.print(f"{label}: {total:,} {unit}")
        started_at = time.monotonic()
        logged_at = started_at
        done = 0.0

        def advance(amount: float) -> None:
            nonlocal done, logged_at
            done += amount
            now = time.monotonic()
            if now - logged_at > _LOG_INTERVAL_SECONDS and 0 < done < total:
                logged_at = now
                time_left = format_seconds((now - started_at) * (total - done) / done)
                self.console.print(f"{done:,.0f} of {total:,} {unit}, about {time_left} left")

        return advance

    @contextmanager
    def training_progress(self, first_step: int, total_steps: int) -> Iterator[ShowStep]:
        """Show a bar for training from `first_step` on, and yield a function that updates it."""
        started_at = time.monotonic()
        logged_at = -math.inf

        def describe(step: int, words: str) -> str:
            text = f"{step:,}/{total_steps:,}, {words}"
            if step < total_steps:
                seconds_per_step = (time.monotonic() - started_at) / (step - first_step)
                text += f", about {format_seconds(seconds_per_step * (total_steps - step))} left"
            return text

        def log_step(step: int, words: str) -> None:
            nonlocal logged_at
            now = time.monotonic()
            if now - logged_at > _LOG_INTERVAL_SECONDS:
                logged_at = now
                self.console.print(f"Step {describe(step, words)}")

        if not self.console.is_terminal:
            yield log_step
            return

        columns = (TextColumn("Training"), BarColumn(), TextColumn("{task.description}"))
        with Progress(*columns, console=self.console, transient=True, auto_refresh=False) as bar:
            description = f"{first_step:,}/{total_steps:,}"
            task = bar.add_task(description, total=total_steps, completed=first_step)

            def draw_step(step: int, words: str) -> None:
                bar.update(task, completed=step, description=describe(step, words), refresh=True)

            yield draw_step


def _amount_columns(total: int, unit: str) -> list[ProgressColumn]:
    """Return the columns of a progress bar that say how much is done."""
    if unit == "bytes":
        return [DownloadColumn(binary_units=True), TransferSpeedColumn()]
    return [TextColumn(f"{{task.completed:,.0f}}/{total:,} {unit}")]
