"""A launcher like torchrun: it runs all the ranks of a job on this host, and waits for them.

It imports no torch, since its RAM counts against the budget.
"""

import contextlib
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

from outsize.distributed.addresses import LOOPBACK
from outsize.distributed.health.failure import INTERRUPTED_EXIT_CODE, Failure
from outsize.distributed.processes import (
    ChildRank,
    ChildRanks,
    describe_exit,
    local_job_environment,
)
from outsize.errors import BudgetError, InputError

GRACE_SECONDS = 3.0  # After a failure, the other ranks get so long to end by themselves.
_POLL_SECONDS = 0.05
# A wrapper such as `timeout` or `uv run` may pass on the Ctrl-C that we got as well. So a second
# one within this time is not the user's.
_SIGNAL_ECHO_SECONDS = 0.2
# A rank that exits with one of these has said why.
_EXPLAINED_EXIT_CODES = (InputError.exit_code, BudgetError.exit_code, INTERRUPTED_EXIT_CODE)
_SIGNAL_EXIT_BASE = 128  # By convention, a process that stops for signal n exits with 128 + n.


def launch(command: Sequence[str], ranks: int, cores: int | None = None) -> int:
    """Run `ranks` copies of `command`, and return the job's exit code.

    The ranks share `cores`, or else all of this host's, and have no standard input. Call this from
    the main thread.
    """
    if ranks < 1:
        raise InputError(f"--ranks is {ranks}, and must be 1 or more.")
    with _reserve_port() as port, _Supervisor() as supervisor:
        environment = local_job_environment(ranks, port, cores)
        for rank in range(ranks):
            supervisor.processes.start(rank, command, environment)
        failure = supervisor.wait()
    if failure is None:
        return 0
    failure.show()
    return failure.exit_code if failure.exit_code in _EXPLAINED_EXIT_CODES else 1


@contextlib.contextmanager
def _reserve_port() -> Iterator[int]:
    """Yield a free port for rank 0 to listen on."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        port = holder.getsockname()[1]
        # Only Linux lets rank 0 listen on a port that we hold to keep others from being given it.
        if sys.platform != "linux":
            holder.close()
        yield port


class _Supervisor:
    """Watches the ranks, and passes on a terminal's signals, which do not reach them directly."""

    def __init__(self) -> None:
        self.processes = ChildRanks()
        self._children = self.processes.children
        self._stop_signal: int | None = None
        self._stop_signal_time = 0.0
        self._has_forwarded_signal = False
        self._was_interrupted_twice = False

    def __enter__(self) -> Self:
        handlers = {
            signal.SIGINT: self._on_stop_signal,
            signal.SIGTERM: self._on_stop_signal,
            signal.SIGTSTP: self._on_suspend_signal,
        }
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # It is ignored under nohup.
            handlers[signal.SIGHUP] = self._on_stop_signal
        self._previous_handlers = {
            number: signal.signal(number, handler) for number, handler in handlers.items()
        }
        return self

    def __exit__(self, *_: object) -> None:
        self.processes.close()
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def wait(self) -> Failure | None:
        """Wait until the job is over, and return its failure if it has one."""
        first_failed = None
        deadline = math.inf
        while not self._was_interrupted_twice:
            self._forward_stop_signal()
            self.processes.poll()
            if first_failed is None:
                first_failed = next(filter(self._has_failed, self._children), None)
                if first_failed:
                    deadline = time.monotonic() + GRACE_SECONDS
            have_all_ended = all(child.exit_code is not None for child in self._children)
            was_any_killed = any(child.was_killed for child in self._children)
            if have_all_ended or was_any_killed or time.monotonic() > deadline:
                unsuccessful = (child for child in self._children if child.exit_code)
                culprit = first_failed or next(unsuccessful, None)
                return self._explain(culprit) if culprit else None
            time.sleep(_POLL_SECONDS)
        return Failure("raised", rank=0, cause="", exit_code=INTERRUPTED_EXIT_CODE)

    def _forward_stop_signal(self) -> None:
        if self._stop_signal and not self._has_forwarded_signal:
            self._has_forwarded_signal = True
            for child in self._children:
                child.process.send_signal(self._stop_signal)

    def _has_failed(self, child: ChildRank) -> bool:
        """Return whether this rank's state means that the others cannot finish."""
        if child.verdict:
            return True
        if child.exit_code is None:
            return False
        is_anyone_joining = any(other.has_begun_joining for other in self._children)
        if is_anyone_joining and not child.has_begun_joining:
            return True  # The others would wait for it in vain.
        # A rank that was asked to stop has saved its state, and the others need time for theirs.
        has_stopped = child.exit_code in (INTERRUPTED_EXIT_CODE, _SIGNAL_EXIT_BASE + signal.SIGTERM)
        if has_stopped and (self._stop_signal or child.has_begun_joining):
            return False
        return child.exit_code != 0

    def _explain(self, culprit: ChildRank) -> Failure:
        """Return the job's failure.

        The ranks know best what was raised, and we know best how a process ended.
        """
        verdicts = [child.verdict for child in (culprit, *self._children) if child.verdict]
        if verdicts:
            verdict = verdicts[0]
            culprit = self._children[verdict.rank]
            if verdict.kind != "lost" or culprit.exit_code is None:
                return verdict
        else:
            culprit = next((child for child in self._children if child.was_killed), culprit)

        exit_code = culprit.exit_code or 0
        cause = describe_exit(exit_code, self.processes.oom_counter)
        failure = Failure("lost", culprit.rank, cause)
        if exit_code in _EXPLAINED_EXIT_CODES:
            return replace(failure, cause="", exit_code=exit_code)
        stop_signal = self._stop_signal
        if stop_signal and exit_code in (-stop_signal, _SIGNAL_EXIT_BASE + stop_signal):
            job_exit_code = INTERRUPTED_EXIT_CODE if stop_signal == signal.SIGINT else 1
            return replace(failure, cause="", exit_code=job_exit_code)
        return failure

    def _on_stop_signal(self, number: int, _: object) -> None:
        """Have the first signal forwarded. A second Ctrl-C ends the job at once."""
        if self._stop_signal is None:
            self._stop_signal = signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
            self._stop_signal_time = time.monotonic()
            return
        is_echo = time.monotonic() - self._stop_signal_time <= _SIGNAL_ECHO_SECONDS
        if number == signal.SIGINT and not is_echo:
            self._was_interrupted_twice = True

    def _on_suspend_signal(self, number: int, _: object) -> None:
        """Suspend the ranks along with this process, for Ctrl-Z."""
        self.processes.pause()
        os.kill(os.getpid(), signal.SIGSTOP)
        self.processes.resume()
