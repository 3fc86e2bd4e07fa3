"""Progress bars and warnings. They go to standard error, so that standard output holds only the result."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich import progress
from rich.console import Console
from rich.status import Status

from outsize.distributed.health.failure import Failure
from outsize.utils.reporter import Advance, Reporter
from outsize.utils.units import GiB, format_seconds, format_size

_PLAIN_SECONDS = 30


def make_console(*, stderr: bool) -> Console:
    """Names and messages are shown as they are, never read as markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


class Terminal(Reporter):
    def __init__(self, *, quiet: bool = False) -> None:
        self.console = make_console(stderr=True)
        self.console.quiet = quiet
        self._warned: set[str] = set()
        self._spinner: Status | None = None
        self._phases: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.console.print(f"warning: {message}", style="yellow")

    def give_up(self, message: str, exit_code: int) -> None:
        Failure("raised", 0, message, shared=True).show()
        os._exit(exit_code)

    @contextmanager
    def spinning(self, label: str) -> Iterator[None]:
        if outer := self._spinner:
            earlier = outer.status
            outer.update(label)
            yield
            outer.update(earlier)
            return
        try:
            with self.console.status(label) as self._spinner:
                yield
        finally:
            self._spinner = None

    @contextmanager
    def phase(self, label: str) -> Iterator[None]:
        """A log file gets a line, the first time."""
        if not self.console.is_terminal and label not in self._phases:
            self._phases.add(label)
            self.console.print(label)
        with self.spinning(label):
            yield

    @contextmanager
    def progress(self, label: str, total: int, unit: str = "bytes") -> Iterator[Advance]:
        if not self.console.is_terminal:
            if total >= (GiB if unit == "bytes" else 256):
                self.console.print(
                    f"{label}: {format_size(total) if unit == 'bytes' else f'{total:,} {unit}'}"
                )
            yield self._plain_progress(total, unit) if unit != "bytes" else lambda amount: None
            return
        amounts: list[progress.ProgressColumn] = [
            progress.TextColumn(f"{{task.completed:,.0f}}/{total:,} {unit}")
        ]
        if unit == "bytes":
            amounts = [progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()]
        columns = [
            progress.TextColumn(label),
            progress.BarColumn(),
            *amounts,
            progress.TimeRemainingColumn(),
        ]
        with progress.Progress(
            *columns,
            console=self.console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            speed_estimate_period=600,
        ) as bar:
            task = bar.add_task(label, total=total)
            yield lambda amount: bar.advance(task, amount)

    @contextmanager
    def steps(self, done: int, total: int) -> Iterator[Callable[[int, str], None]]:
        """Yields a function that takes the step just done, and a few words on it."""
        start, shown_at = time.monotonic(), -float("inf")
        columns = (
            progress.TextColumn("Training"),
            progress.BarColumn(),
            progress.TextColumn("{task.description}"),
        )
        is_live = self.console.is_terminal
        with (
            progress.Progress(*columns, console=self.console, transient=True, auto_refresh=False)
            if is_live
            else nullcontext() as bar
        ):
            task = bar.add_task(f"{done:,}/{total:,}", total=total, completed=done) if bar else None

            def show(step: int, words: str) -> None:
                nonlocal shown_at
                now = time.monotonic()
                left = format_seconds((now - start) * (total - step) / (step - done))
                text = f"{step:,}/{total:,}, {words}" + f", about {left} left" * (step < total)
                if bar and task is not None:
                    bar.update(task, completed=step, description=text, refresh=True)
                elif now - shown_at > _PLAIN_SECONDS:
                    shown_at = now
                    self.console.print(f"Step {text}")

            yield show

    def _plain_progress(self, total: int, unit: str) -> Advance:
        """For a log file: a line now and then."""
        start = shown_at = time.monotonic()
        done = 0.0

        def advance(amount: float) -> None:
            nonlocal done, shown_at
            done, now = done + amount, time.monotonic()
            if now - shown_at > _PLAIN_SECONDS and 0 < done < total:
                shown_at, left = now, format_seconds((now - start) * (total - done) / done)
                self.console.print(f"{done:,.0f} of {total:,} {unit}, about {left} left")

        return advance
