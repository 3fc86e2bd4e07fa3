"""Rank 0's side of a job whose other ranks follow its orders. It may be a user's own process, such as a notebook."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch.distributed as dist

from outsize.distributed.health.failure import Failure
from outsize.distributed.health.watchdog import Watchdog
from outsize.distributed.processes import Processes, describe_exit, local_variables, python_command
from outsize.distributed.rank import Rank
from outsize.distributed.rank_info import LEADER, RankInfo
from outsize.distributed.store import new_local_store, open_store
from outsize.errors import BudgetError, InputError, OutsizeError, ReportedElsewhere
from outsize.utils.reporter import Advance, Reporter

NOTICE_SECONDS = 5.0  # for this rank's own thread to come upon a failure
_EXIT_SECONDS = 1.0  # between a rank's sockets closing and its exit code
_POLL_SECONDS = 0.2
_ERRORS = {kind.exit_code: kind for kind in (InputError, BudgetError)}


class Connection(NamedTuple):
    transport: str
    latency_seconds: float
    byte_rate: float
    """Of a sum over all ranks."""
    fault: str
    """What was wrong with the fastest transport, if this is another."""


class WorkerGroup:
    """One thread at a time may use it, inside a `phase`. After any exception in one, the other ranks are gone."""

    def __init__(self, place: RankInfo, processes: Processes | None, reporter: Reporter) -> None:
        self.place, self._processes, self._reporter = place, processes, reporter
        self._ending = ""
        self.connection: Connection | None = None
        self._outside_phases = threading.Event()
        self._watchdog = Watchdog(place, owner=self if processes else None)
        self.activity = self._watchdog.activity

    @classmethod
    def spawn(cls, count: int, cores: int | None, reporter: Reporter) -> Self:
        """Starts the other ranks on this host. They run a module of ours, and never the user's script."""
        processes, (place, store) = Processes(), new_local_store(count)
        command, variables = python_command("outsize.distributed.worker_main")
        try:
            for index in range(1, count):
                processes.start(
                    index,
                    command,
                    local_variables(count, place.port, cores) | variables | {LEADER: "1"},
                )
        except BaseException:
            processes.close()
            raise
        return cls(place, processes, reporter)._meet(lambda: store)

    @classmethod
    def join(cls, place: RankInfo, reporter: Reporter) -> Self:
        """With ranks that torchrun or Slurm started. A failure then ends this process too."""
        return cls(place, None, reporter)._meet(lambda: open_store(place))

    def _meet(self, find_store: Callable[[], dist.Store]) -> Self:
        with (
            self._reporter.phase(f"Starting {self.place.world_size} ranks"),
            self.phase("starting"),
        ):
            self._watchdog.meet(store := find_store())
            self._watchdog.wait_for_all()
            self.rank = self._unless_ended(lambda: Rank(self.place, store, self.activity))
        self._watchdog.is_joining = False
        return self

    def _unless_ended(self, make: Callable[[], Rank]) -> Rank:
        """Gloo notices a dead rank only once it is connected to it, so it connects in a thread that can be left."""
        made = Future[Rank]()

        def run() -> None:
            try:
                made.set_result(make())
            except Exception as error:
                made.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        while not wait([made], _POLL_SECONDS).done:
            self.raise_if_ended()
        return made.result()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """The job must keep moving in the block. Another rank's failure is raised from it."""
        self.raise_if_ended()
        self._watchdog.enter(name)
        self._outside_phases.clear()
        self.activity.has_deadline = True
        try:
            yield
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            self.activity.has_deadline = False
            self._outside_phases.set()

    @contextlib.contextmanager
    def showing(self, advance: Advance) -> Iterator[None]:
        """Of all ranks together. `advance` is called from another thread."""
        shown = 0.0

        def show(amount_done: float) -> None:
            nonlocal shown
            advance(max(0.0, amount_done - shown))
            shown = max(shown, amount_done)

        with self._watchdog.watching_progress(show):
            yield

    def tell(self, function: Callable[..., object], *arguments: object) -> None:
        """Has each other rank call it, as `follow` describes. Their `answers` must be taken, in the same order."""
        self.rank.mail.send(
            (self.activity.phase, function, arguments), range(1, self.place.world_size)
        )

    def answers(self) -> list[Any]:
        return [self.rank.mail.receive(other) for other in range(1, self.place.world_size)]

    def ask(self, function: Callable[..., object], *arguments: object) -> list[Any]:
        self.tell(function, *arguments)
        return self.answers()

    def everyone(self, function: Callable[..., object], *arguments: object) -> list[Any]:
        """Of a function that takes the `Rank`. This one calls it too."""
        self.tell(function, *arguments)
        return [function(self.rank, *arguments), *self.answers()]

    @property
    def has_ended(self) -> bool:
        return bool(self._ending)

    def raise_if_ended(self) -> None:
        if self._ending:
            raise OutsizeError(self._ending)

    def close(self) -> None:
        """Once every answer has been taken."""
        if not self._ending:
            with contextlib.suppress(OutsizeError), self.phase("ending"):
                self.rank.mail.send(None, range(1, self.place.world_size))
                self._watchdog.leave(None)
            self._ending = self._ending or "The other ranks have ended."
        if self._processes:
            self._processes.close()
        with contextlib.suppress(AttributeError):
            del self.rank  # with its threads and ports

    def _fail(self, error: BaseException) -> None:
        """Raises the job's first failure in place of `error`, unless that is `error`."""
        verdict = self._watchdog.leave(Failure.of(error, 0))
        self._ending = "The other ranks ended with an earlier failure. Load the model again."
        if verdict and not self._processes:
            raise ReportedElsewhere(verdict.exit_code) from error
        if verdict and (verdict.rank or verdict.kind != "raised"):
            failure = _ERRORS.get(verdict.exit_code, OutsizeError)(verdict.message)
            failure.__notes__ = [verdict.trace] if verdict.trace else []
            raise failure from None

    def find_failure(self) -> Failure | None:
        """For the watchdog: a rank can end before it has a line to the hub."""
        assert self._processes
        self._processes.poll()
        for child in self._processes.children:
            if child.verdict or child.code:
                return child.verdict or Failure("lost", child.index, "", phase="starting")
        return None

    def end_with(self, verdict: Failure) -> Failure:
        """For the watchdog: kills the other ranks, which frees this one from waiting for them."""
        assert self._processes
        if verdict.kind == "lost" and verdict.rank:
            with contextlib.suppress(TimeoutError):
                code = self._processes.children[verdict.rank - 1].wait(_EXIT_SECONDS)
                verdict = replace(verdict, cause=describe_exit(code, self._processes.oom))
        self._ending = verdict.message
        self._processes.close()
        threading.Thread(target=self._free_own_thread, args=[verdict], daemon=True).start()
        return verdict

    def _free_own_thread(self, verdict: Failure) -> None:
        with contextlib.suppress(AttributeError):  # there may be no links yet
            threading.Thread(target=self.rank.links.abort, daemon=True).start()
        if not self._outside_phases.wait(NOTICE_SECONDS):
            self._reporter.give_up(verdict.message, verdict.exit_code)
