"""What a rank is doing, and whether it is making progress. Every heartbeat carries this."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import psutil

from outsize.utils.reporter import Advance, Reporter


class Activity:
    """One rank's state. The thread that does the rank's work writes it, and the watchdog reads."""

    def __init__(self) -> None:
        self.phase = ""
        self.has_deadline = False
        """On rank 0, whether the job must keep moving. Between requests it need not."""
        self.is_waiting = False
        """Whether it is waiting for other ranks."""
        self.num_exchanges = 0
        self.amount_done = 0.0
        """How much of this phase is done, in the unit of its progress bar."""
        self.work_done: Callable[[], float] | None = None
        """A count that replaces the thread's CPU time as the sign of progress.

        That is needed while waiting for a GPU, where even a stuck thread spins.
        """
        self._cpu_seconds: Callable[[], float] = time.process_time
        self._previous_signs: tuple[object, ...] = ()

    def begin(self, phase: str) -> None:
        """Start a phase, whose work the calling thread does."""
        self.phase = phase
        self.amount_done = 0.0
        if hasattr(time, "pthread_getcpuclockid"):
            thread_clock = time.pthread_getcpuclockid(threading.get_ident())
            self._cpu_seconds = lambda: time.clock_gettime(thread_clock)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark a block that waits for other ranks. Finishing it counts as one exchange."""
        self.is_waiting = True
        try:
            yield
        finally:
            self.is_waiting = False
        self.num_exchanges += 1

    def heartbeat_fields(self) -> dict[str, object]:
        """Return this rank's part of a heartbeat. The keys of "activity" are `RankStatus`'s."""
        return {
            "activity": {
                "phase": self.phase,
                "has_deadline": self.has_deadline,
                "is_waiting": self.is_waiting,
                "num_exchanges": self.num_exchanges,
                "amount_done": self.amount_done,
            },
            "has_progressed": self._has_progressed(),
        }

    def _has_progressed(self) -> bool:
        """Return whether any sign of progress has changed since the previous call."""
        measure_work = self.work_done or self._cpu_seconds
        work = 0.0
        with contextlib.suppress(OSError):  # The thread may have ended.
            work = measure_work()
        # Even a slow read is progress, as long as the disk delivers some bytes.
        bytes_read = 0
        with contextlib.suppress(AttributeError, psutil.Error):
            bytes_read = psutil.Process().io_counters().read_bytes
        signs = (self.phase, self.num_exchanges, self.amount_done, work, bytes_read)
        has_changed = signs != self._previous_signs
        self._previous_signs = signs
        return has_changed


class ActivityReporter(Reporter):
    """Adds one rank's progress to the whole job's.

    `check` is called at every advance, and should raise if the job has ended.
    """

    def __init__(self, activity: Activity, check: Callable[[], None] = lambda: None) -> None:
        self._activity = activity
        self._check = check

    def warn(self, message: str) -> None:
        """Drop the warning, since rank 0 gives the job's warnings."""

    @contextlib.contextmanager
    def progress(self, label: str, total: int, unit: str = "bytes") -> Iterator[Advance]:
        """Yield a function that adds to the amount that the heartbeats report."""

        def advance(amount: float) -> None:
            self._activity.amount_done += amount
            self._check()

        yield advance
