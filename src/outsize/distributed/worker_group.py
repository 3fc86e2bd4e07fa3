"""Rank 0's side of an inference job: it calls functions on the other ranks, its workers.

Rank 0 may be a user's own process, such as a notebook. The workers' side is in worker_main.py.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch.distributed as dist

from outsize.distributed.health.failure import Failure
from outsize.distributed.health.watchdog import Watchdog
from outsize.distributed.processes import (
    ChildRanks,
    describe_exit,
    local_job_environment,
    python_command,
)
from outsize.distributed.rank import Rank
from outsize.distributed.rank_info import STARTED_BY_RANK_0_VARIABLE, RankInfo
from outsize.distributed.store import new_local_store, open_store
from outsize.errors import BudgetError, InputError, OutsizeError, ReportedElsewhere
from outsize.utils.reporter import Advance, Reporter

_NOTICE_SECONDS = 5.0  # Rank 0's own thread gets so long to notice that the job has failed.
_EXIT_SECONDS = 1.0  # A rank's sockets may close so long before its exit code is known.
_POLL_SECONDS = 0.2
_ERRORS_BY_EXIT_CODE = {InputError.exit_code: InputError, BudgetError.exit_code: BudgetError}


class Connection(NamedTuple):
    """The transport that the ranks exchange tensors over, and its speed in a sum over them all."""

    transport: str
    latency_seconds: float
    byte_rate: float
    fault: str
    """What was wrong with the fastest transport, if this is another."""


class WorkerGroup:
    """The workers of a job, as rank 0 sees them. Create it with `spawn` or `join`.

    One thread at a time may use it, and only inside a `phase`. After any exception in a phase, the
    workers are gone.
    """

    rank: Rank
    """Rank 0 itself. It exists from when all ranks have come until `close`."""

    def __init__(
        self, rank_info: RankInfo, processes: ChildRanks | None, reporter: Reporter
    ) -> None:
        self.place = rank_info
        self.connection: Connection | None = None
        self._processes = processes
        self._reporter = reporter
        self._worker_ranks = range(1, rank_info.world_size)
        self._end_message = ""
        self._is_between_phases = threading.Event()
        self._watchdog = Watchdog(rank_info, owner=self if processes else None)
        self.activity = self._watchdog.activity

    @classmethod
    def spawn(cls, count: int, cores: int | None, reporter: Reporter) -> Self:
        """Start workers on this host, to make `count` ranks that share `cores`.

        The workers run a module of ours, and never the user's script.
        """
        processes = ChildRanks()
        rank_info, store = new_local_store(count)
        command, python_variables = python_command("outsize.distributed.worker_main")
        try:
            environment = local_job_environment(count, rank_info.port, cores) | python_variables
            environment[STARTED_BY_RANK_0_VARIABLE] = "1"
            for rank in range(1, count):
                processes.start(rank, command, environment)
        except BaseException:
            processes.close()
            raise
        group = cls(rank_info, processes, reporter)
        group._wait_for_workers(lambda: store)
        return group

    @classmethod
    def join(cls, rank_info: RankInfo, reporter: Reporter) -> Self:
        """Lead workers that torchrun or Slurm started. A failure then ends this process too."""
        group = cls(rank_info, None, reporter)
        group._wait_for_workers(lambda: open_store(rank_info))
        return group

    def _wait_for_workers(self, get_store: Callable[[], dist.Store]) -> None:
        label = f"Starting {self.place.world_size} ranks"
        with self._reporter.phase(label), self.phase("starting"):
            store = get_store()
            self._watchdog.connect_through(store)
            self._watchdog.wait_for_all_ranks()
            self.rank = self._create_rank_unless_ended(store)
        self._watchdog.is_joining = False

    def _create_rank_unless_ended(self, store: dist.Store) -> Rank:
        """Connect in a thread that can be abandoned.

        Gloo notices a dead rank only once it is connected to it.
        """
        future = Future[Rank]()

        def create() -> None:
            try:
                future.set_result(Rank(self.place, store, self.activity))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=create, daemon=True).start()
        while not wait([future], _POLL_SECONDS).done:
            self.raise_if_ended()
        return future.result()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Mark a block in which the job must keep moving. A worker's failure is raised from it.

        `name` says in error messages what the job was doing, such as "loading".
        """
        self.raise_if_ended()
        self._watchdog.begin_phase(name)
        self._is_between_phases.clear()
        self.activity.has_deadline = True
        try:
            yield
        except BaseException as error:
            self._end_after(error)
            raise
        finally:
            self.activity.has_deadline = False
            self._is_between_phases.set()

    @contextlib.contextmanager
    def showing(self, advance: Advance) -> Iterator[None]:
        """Feed the progress of all ranks together to `advance`, which another thread calls."""
        amount_shown = 0.0

        def show(amount_done: float) -> None:
            nonlocal amount_shown
            advance(max(0.0, amount_done - amount_shown))
            amount_shown = max(amount_shown, amount_done)

        with self._watchdog.watching_progress(show):
            yield

    def tell(self, function: Callable[..., object], *arguments: object) -> None:
        """Have every worker call `function`, as worker_main.py describes, and do not wait.

        Each call must be matched by one of `answers`, in the same order.
        """
        self.rank.rpc.send((self.activity.phase, function, arguments), self._worker_ranks)

    def answers(self) -> list[Any]:
        """Wait for the workers' results of the oldest unanswered call, and return them."""
        return [self.rank.rpc.receive(rank) for rank in self._worker_ranks]

    def ask(self, function: Callable[..., object], *arguments: object) -> list[Any]:
        """Have every worker call `function`, and return their results."""
        self.tell(function, *arguments)
        return self.answers()

    def call_on_all_ranks(self, function: Callable[..., object], *arguments: object) -> list[Any]:
        """Call a function that takes a `Rank`, here and on every worker. Return all the results."""
        self.tell(function, *arguments)
        own_result = function(self.rank, *arguments)
        return [own_result, *self.answers()]

    @property
    def has_ended(self) -> bool:
        """Whether the workers are gone, after a failure or `close`."""
        return bool(self._end_message)

    def raise_if_ended(self) -> None:
        """Raise an error that says why the workers are gone, if they are."""
        if self._end_message:
            raise OutsizeError(self._end_message)

    def close(self) -> None:
        """End the workers. The results of all calls must have been taken."""
        if not self.has_ended:
            with contextlib.suppress(OutsizeError), self.phase("ending"):
                self.rank.rpc.send(None, self._worker_ranks)
                self._watchdog.leave(None)
            self._end_message = self._end_message or "The other ranks have ended."
        if self._processes:
            self._processes.close()
        with contextlib.suppress(AttributeError):
            del self.rank  # This frees its threads and ports.

    def _end_after(self, error: BaseException) -> None:
        """End the job, and raise its first failure in place of `error`, unless that is `error`."""
        verdict = self._watchdog.leave(Failure.from_exception(error, rank=0))
        self._end_message = "The other ranks ended with an earlier failure. Load the model again."
        if verdict is None:
            return
        if not self._processes:
            raise ReportedElsewhere(verdict.exit_code) from error
        is_own_error = verdict.rank == 0 and verdict.kind == "raised"
        if not is_own_error:
            error_class = _ERRORS_BY_EXIT_CODE.get(verdict.exit_code, OutsizeError)
            first_error = error_class(verdict.message)
            first_error.__notes__ = [verdict.traceback] if verdict.traceback else []
            raise first_error from None

    def find_failure(self) -> Failure | None:
        """Look for a worker that ended before it could connect to the health monitor.

        This and `end_workers` implement `ChildRankOwner`, and run in the watchdog's thread.
        """
        assert self._processes
        self._processes.poll()
        for child in self._processes.children:
            if child.verdict:
                return child.verdict
            if child.exit_code:
                return Failure("lost", child.rank, cause="", phase="starting")
        return None

    def end_workers(self, verdict: Failure) -> Failure:
        """Kill the workers, which frees rank 0 from waiting for them.

        Return the verdict, with the way that its rank exited if that says more.
        """
        assert self._processes
        if verdict.kind == "lost" and verdict.rank != 0:
            child = self._processes.children[verdict.rank - 1]
            exit_code = child.wait(_EXIT_SECONDS)
            if exit_code is not None:
                cause = describe_exit(exit_code, self._processes.oom_counter)
                verdict = replace(verdict, cause=cause)
        self._end_message = verdict.message
        self._processes.close()
        threading.Thread(target=self._unblock_rank_0, args=[verdict], daemon=True).start()
        return verdict

    def _unblock_rank_0(self, verdict: Failure) -> None:
        """Abort rank 0's exchange, and report the failure from here if it stays stuck anyway."""
        with contextlib.suppress(AttributeError):  # There may be no communicator yet.
            threading.Thread(target=self.rank.links.abort, daemon=True).start()
        if not self._is_between_phases.wait(_NOTICE_SECONDS):
            self._reporter.give_up(verdict.message, verdict.exit_code)
