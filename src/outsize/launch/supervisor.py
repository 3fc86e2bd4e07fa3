"""Runs the ranks of one host, and waits for them. Imports no torch, since its RAM counts against the budget."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import psutil

from outsize.errors import InputError, OutsizeError
from outsize.launch.failure import INTERRUPTED, SUPERVISOR_PIPE, Failure
from outsize.launch.oom import OOM_CAUSE, OomCounter
from outsize.launch.place import LOOPBACK, SUPERVISOR_PID

GRACE_SECONDS = 3.0  # after a failure, for the other ranks to end by themselves
_POLL_SECONDS = 0.05
_ECHO_SECONDS = 0.2  # a wrapper such as `timeout` or `uv run` may pass on the Ctrl-C that we got as well
_EXPLAINED = (2, 3, INTERRUPTED)  # a rank that exits with one of these has said why
# Leads the ranks' process group, and kills it when the pipe from us closes, however we end.
_GUARD = "trap '' HUP INT TERM; read -r _; kill -s KILL 0"


def launch(command: Sequence[str], ranks: int, cores: int | None = None) -> int:
    """Runs `ranks` copies of `command`, which share `cores` (default: all), and returns the job's exit code.

    Call it from the main thread. The ranks have no standard input.
    """
    if ranks < 1:
        raise InputError(f"--ranks is {ranks}, and must be 1 or more.")
    if sys.platform == "win32":
        raise InputError("--ranks needs Linux or macOS. On Windows, start the ranks with torchrun.")
    with _free_port() as port, _Job() as job:
        shared = _variables(ranks, port, cores)
        for index in range(ranks):
            job.start(command, shared | {"RANK": str(index), "LOCAL_RANK": str(index)})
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
        if sys.platform != "linux":  # Linux lets rank 0 listen on a port that we keep others from being given
            holder.close()
        yield port


def _variables(ranks: int, port: int, cores: int | None) -> dict[str, str]:
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else None
    cores = min((count for count in (cores, allowed, psutil.cpu_count(logical=False)) if count), default=1)
    defaults = {
        "OMP_NUM_THREADS": max(1, cores // ranks),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")}
    ours = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "GROUP_RANK": 0, SUPERVISOR_PID: os.getpid()}
    ours_and_theirs = {**defaults, **inherited, **ours, "MASTER_ADDR": LOOPBACK, "MASTER_PORT": port}
    return {name: str(value) for name, value in ours_and_theirs.items()}


class _Rank:
    def __init__(self, command: Sequence[str], variables: dict[str, str], process_group: int) -> None:
        self.index = int(variables["RANK"])
        self.came = False  # it has begun to join the others
        self.verdict: Failure | None = None
        self._unread = b""
        self.pipe, theirs = os.pipe()
        os.set_blocking(self.pipe, False)
        variables = variables | {SUPERVISOR_PIPE: f"{theirs}:{os.fstat(theirs).st_ino}"}
        try:
            self.process = subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, pass_fds=[theirs], process_group=process_group
            )
        except OSError as error:
            os.close(self.pipe)
            raise OutsizeError(f"Cannot start rank {self.index} as {command[0]}: {error.strerror}.") from error
        finally:
            os.close(theirs)

    def poll(self) -> None:
        self.process.poll()  # first, so that the last words of a rank that has ended are read too
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self.pipe, 65536):
                self._unread += data
        *lines, self._unread = self._unread.split(b"\n")
        for fields in map(json.loads, lines):
            self.came, self.verdict = True, fields and Failure(**fields)

    @property
    def code(self) -> int | None:
        return self.process.returncode


class _Job:
    """The ranks have a process group of their own, so a terminal's signals reach them only through us."""

    def __enter__(self) -> "_Job":
        self._ranks: list[_Rank] = []
        self._oom = OomCounter()
        self._signal: int | None = None
        self._signalled_at = 0.0
        self._impatient = False
        self._guard = subprocess.Popen(["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0)
        handlers = {signal.SIGINT: self._stop, signal.SIGTERM: self._stop, signal.SIGTSTP: self._suspend}
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            handlers[signal.SIGHUP] = self._stop
        self._handlers = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        return self

    def __exit__(self, *_: object) -> None:
        self._signal_all(signal.SIGKILL)
        for rank in self._ranks:
            rank.process.kill()  # in case it left the group
            rank.process.wait()
            os.close(rank.pipe)
        self._guard.communicate()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def start(self, command: Sequence[str], variables: dict[str, str]) -> None:
        self._ranks.append(_Rank(command, variables, self._guard.pid))

    def wait(self) -> Failure | None:
        passed_on, first, deadline = False, None, float("inf")
        while not self._impatient:
            if self._signal and not passed_on:
                passed_on = True
                for rank in self._ranks:
                    rank.process.send_signal(self._signal)
            self._oom.poll()
            for rank in self._ranks:
                rank.poll()
            if first is None and (first := next(filter(self._has_failed, self._ranks), None)):
                deadline = time.monotonic() + GRACE_SECONDS
            codes = [rank.code for rank in self._ranks]
            if None not in codes or any(code and code < 0 for code in codes) or time.monotonic() > deadline:
                first = first or next((rank for rank in self._ranks if rank.code), None)
                return self._explain(first) if first else None
            time.sleep(_POLL_SECONDS)
        return Failure("raised", 0, "", INTERRUPTED)

    def _has_failed(self, rank: _Rank) -> bool:
        if rank.verdict or rank.code is None:
            return rank.verdict is not None
        if not rank.came and any(other.came for other in self._ranks):
            return True  # they would wait for it in vain
        saved = rank.code in (INTERRUPTED, 128 + signal.SIGTERM) and bool(self._signal or rank.came)
        return rank.code != 0 and not saved

    def _explain(self, first: _Rank) -> Failure:
        """The ranks know best what was raised, and we know best how a process ended."""
        if verdict := next((rank.verdict for rank in (first, *self._ranks) if rank.verdict), None):
            first = self._ranks[verdict.rank]
            if verdict.kind != "lost" or first.code is None:
                return verdict
        elif killed := [rank for rank in self._ranks if rank.code and rank.code < 0]:
            first = killed[0]
        code = first.code or 0
        failure = Failure("lost", first.index, f"exited with code {code}{'' if code else ' before the others'}.")
        if code in _EXPLAINED:
            return replace(failure, cause="", exit_code=code)
        if self._signal and code in (-self._signal, 128 + self._signal):
            return replace(failure, cause="", exit_code=INTERRUPTED if self._signal == signal.SIGINT else 1)
        if code == -signal.SIGKILL and self._oom.rose():
            return replace(failure, cause=OOM_CAUSE)
        if code < 0:
            name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
            return replace(failure, cause=f"was killed by {name}.")
        return failure

    def _stop(self, number: int, _: object) -> None:
        if self._signal is None:
            self._signal = signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
            self._signalled_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > _ECHO_SECONDS:
            self._impatient = True

    def _suspend(self, number: int, _: object) -> None:
        self._signal_all(signal.SIGSTOP)
        self._guard.send_signal(signal.SIGCONT)  # we may be killed in our sleep
        os.kill(os.getpid(), signal.SIGSTOP)
        self._signal_all(signal.SIGCONT)

    def _signal_all(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, number)
