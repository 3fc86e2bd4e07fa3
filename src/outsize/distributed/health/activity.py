"""What a rank is doing, and whether it is getting anywhere. Its watchdog reports this with every beat."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import psutil

from outsize.utils.reporter import Advance, Reporter


class Activity:
    """The thread that does the rank's work writes it, and the watchdog reads it."""

    def __init__(self) -> None:
        self.phase = ""
        self.has_deadline = False
        """On rank 0: whether the job must keep moving. Between requests it need not."""
        self.is_waiting = False
        self.exchanges = 0
        self.amount_done = 0.0
        """Of this phase, in its progress bar's unit."""
        self.work_done: Callable[[], float] | None = None
        """A count that stands in for the thread's CPU time, where a stuck thread would spin: waiting for a GPU."""
        self._clock: Callable[[], float] = time.process_time
        self._last: tuple[object, ...] = ()

    def begin(self, phase: str) -> None:
        self.phase, self.amount_done = phase, 0.0
        if hasattr(time, "pthread_getcpuclockid"):
            clock = time.pthread_getcpuclockid(threading.get_ident())
            self._clock = lambda: time.clock_gettime(clock)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """For other ranks."""
        self.is_waiting = True
        try:
            yield
        finally:
            self.is_waiting = False
        self.exchanges += 1

    def report(self) -> dict[str, object]:
        names = "phase", "has_deadline", "is_waiting", "exchanges", "amount_done"
        return {
            "activity": {name: getattr(self, name) for name in names},
            "has_moved": self._has_moved(),
        }

    def _has_moved(self) -> bool:
        """Since the last call. A slow read counts, by the bytes that the disk has given."""
        work = read_bytes = 0.0
        with contextlib.suppress(OSError):  # the thread may have ended
            work = (self.work_done or self._clock)()
        with contextlib.suppress(AttributeError, psutil.Error):
            read_bytes = psutil.Process().io_counters().read_bytes
        last, self._last = (
            self._last,
            (self.phase, self.exchanges, self.amount_done, work, read_bytes),
        )
        return last != self._last


class ActivityReporter(Reporter):
    """Adds a rank's progress to the job's. Warnings are rank 0's to give. `check` raises if the job has ended."""

    def __init__(self, activity: Activity, check: Callable[[], None] = lambda: None) -> None:
        self._activity, self._check = activity, check

    def warn(self, message: str) -> None:
        pass

    @contextlib.contextmanager
    def progress(self, label: str, total: int, unit: str = "bytes") -> Iterator[Advance]:
        def advance(amount: float) -> None:
            self._activity.amount_done += amount
            self._check()

        yield advance
