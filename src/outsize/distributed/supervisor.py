"""Runs the ranks of one host, and waits for them. Imports no torch, since its RAM counts against the budget."""

import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from outsize.distributed.health.failure import INTERRUPTED, Failure
from outsize.distributed.processes import Child, Processes, describe_exit, local_variables
from outsize.distributed.rank_info import LOOPBACK
from outsize.errors import InputError

GRACE_SECONDS = 3.0  # after a failure, for the other ranks to end by themselves
_POLL_SECONDS = 0.05
_ECHO_SECONDS = (
    0.2  # a wrapper such as `timeout` or `uv run` may pass on the Ctrl-C that we got as well
)
_EXPLAINED = (2, 3, INTERRUPTED)  # a rank that exits with one of these has said why


def launch(command: Sequence[str], ranks: int, cores: int | None = None) -> int:
    """Runs `ranks` copies of `command`, which share `cores` (default: all), and returns the job's exit code.

    Call it from the main thread. The ranks have no standard input.
    """
    if ranks < 1:
        raise InputError(f"--ranks is {ranks}, and must be 1 or more.")
    with _free_port() as port, _Job() as job:
        for index in range(ranks):
            job.processes.start(index, command, local_variables(ranks, port, cores))
        failure = job.wait()
    if failure is None:
        return 0
    failure.show()
    return failure.exit_code if failure.exit_code in _EXPLAINED else 1


@contextlib.contextmanager
def _free_port() -> Iterator[int]:
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        port = holder.getsockname()[1]
        if (
            sys.platform != "linux"
        ):  # Linux lets rank 0 listen on a port that we keep others from being given
            holder.close()
        yield port


class _Job:
    """A terminal's signals reach the ranks only through us."""

    def __enter__(self) -> "_Job":
        self.processes = Processes()
        self._ranks = self.processes.children
        self._signal: int | None = None
        self._signalled_at = 0.0
        self._impatient = False
        handlers = {
            signal.SIGINT: self._stop,
            signal.SIGTERM: self._stop,
            signal.SIGTSTP: self._suspend,
        }
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            handlers[signal.SIGHUP] = self._stop
        self._handlers = {
            number: signal.signal(number, handler) for number, handler in handlers.items()
        }
        return self

    def __exit__(self, *_: object) -> None:
        self.processes.close()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def wait(self) -> Failure | None:
        passed_on, first, deadline = False, None, float("inf")
        while not self._impatient:
            if self._signal and not passed_on:
                passed_on = True
                for rank in self._ranks:
                    rank.process.send_signal(self._signal)
            self.processes.poll()
            if first is None and (first := next(filter(self._has_failed, self._ranks), None)):
                deadline = time.monotonic() + GRACE_SECONDS
            codes = [rank.code for rank in self._ranks]
            if (
                None not in codes
                or any(code and code < 0 for code in codes)
                or time.monotonic() > deadline
            ):
                first = first or next((rank for rank in self._ranks if rank.code), None)
                return self._explain(first) if first else None
            time.sleep(_POLL_SECONDS)
        return Failure("raised", 0, "", INTERRUPTED)

    def _has_failed(self, rank: Child) -> bool:
        if rank.verdict or rank.code is None:
            return rank.verdict is not None
        if not rank.came and any(other.came for other in self._ranks):
            return True  # they would wait for it in vain
        saved = rank.code in (INTERRUPTED, 128 + signal.SIGTERM) and bool(self._signal or rank.came)
        return rank.code != 0 and not saved

    def _explain(self, first: Child) -> Failure:
        """The ranks know best what was raised, and we know best how a process ended."""
        if verdict := next((rank.verdict for rank in (first, *self._ranks) if rank.verdict), None):
            first = self._ranks[verdict.rank]
            if verdict.kind != "lost" or first.code is None:
                return verdict
        elif killed := [rank for rank in self._ranks if rank.code and rank.code < 0]:
            first = killed[0]
        code = first.code or 0
        failure = Failure("lost", first.index, describe_exit(code, self.processes.oom))
        if code in _EXPLAINED:
            return replace(failure, cause="", exit_code=code)
        if self._signal and code in (-self._signal, 128 + self._signal):
            return replace(
                failure, cause="", exit_code=INTERRUPTED if self._signal == signal.SIGINT else 1
            )
        return failure

    def _stop(self, number: int, _: object) -> None:
        if self._signal is None:
            self._signal = signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
            self._signalled_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > _ECHO_SECONDS:
            self._impatient = True

    def _suspend(self, number: int, _: object) -> None:
        self.processes.pause()
        os.kill(os.getpid(), signal.SIGSTOP)
        self.processes.resume()
