"""Child ranks that cannot outlive this process, and how each ended. Imports no torch."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

import psutil

from outsize.distributed.health.failure import SUPERVISOR_PIPE, Failure
from outsize.distributed.health.oom import OOM_CAUSE, OomCounter
from outsize.distributed.rank_info import LOOPBACK, SUPERVISOR_PID
from outsize.errors import InputError, OutsizeError

# Leads the ranks' process group, and kills it when the pipe from us closes, however we end.
_GUARD = "trap '' HUP INT TERM; read -r _; kill -s KILL 0"


def threads_each(ranks: int, cores: int | None) -> int:
    """For ranks that share `cores` (default: all), unless OMP_NUM_THREADS says."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        return int(asked)
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else None
    cores = min(
        (count for count in (cores, allowed, psutil.cpu_count(logical=False)) if count), default=1
    )
    return max(1, cores // ranks)


def local_variables(ranks: int, port: int, cores: int | None) -> dict[str, str]:
    """The environment of a job on this host alone."""
    defaults = {
        "OMP_NUM_THREADS": threads_each(ranks, cores),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")
    }
    ours = {
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
        "GROUP_RANK": 0,
        SUPERVISOR_PID: os.getpid(),
    }
    ours_and_theirs = {
        **defaults,
        **inherited,
        **ours,
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": port,
    }
    return {name: str(value) for name, value in ours_and_theirs.items()}


def python_command(module: str) -> tuple[list[str], dict[str, str]]:
    """With the variables that let it import what this process can."""
    path = os.pathsep.join(folder or os.curdir for folder in sys.path)
    return [sys.executable, "-P", "-m", module], {"PYTHONPATH": path}


def describe_exit(code: int, oom: OomCounter) -> str:
    if code == -signal.SIGKILL and oom.rose():
        return OOM_CAUSE
    if code < 0:
        return f"was killed by {next((known.name for known in signal.Signals if known == -code), f'signal {-code}')}."
    return f"exited with code {code}{'' if code else ' before the others'}."


class Child:
    def __init__(
        self, index: int, command: Sequence[str], variables: dict[str, str], process_group: int
    ) -> None:
        self.index = index
        self.came = False  # it has begun to join the others
        self.verdict: Failure | None = None
        self._unread = b""
        self.pipe, theirs = os.pipe()
        os.set_blocking(self.pipe, False)
        own = {
            "RANK": str(index),
            "LOCAL_RANK": str(index),
            SUPERVISOR_PIPE: f"{theirs}:{os.fstat(theirs).st_ino}",
        }
        try:
            self.process = subprocess.Popen(
                command,
                env=variables | own,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs],
                process_group=process_group,
            )
        except OSError as error:
            os.close(self.pipe)
            raise OutsizeError(
                f"Cannot start rank {index} as {command[0]}: {error.strerror}."
            ) from error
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

    def wait(self, seconds: float) -> int:
        try:
            return self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise TimeoutError from None

    @property
    def code(self) -> int | None:
        return self.process.returncode


class Processes:
    """They have a process group of their own, so a terminal's signals do not reach them, and no standard input."""

    def __init__(self) -> None:
        if sys.platform == "win32":
            raise InputError(
                "--ranks needs Linux or macOS. On Windows, start the ranks with torchrun."
            )
        self.children: list[Child] = []
        self.oom = OomCounter()
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0
        )

    def start(self, index: int, command: Sequence[str], variables: dict[str, str]) -> None:
        self.children.append(Child(index, command, variables, self._guard.pid))

    def poll(self) -> None:
        self.oom.poll()
        for child in self.children:
            child.poll()

    def pause(self) -> None:
        self._signal_all(signal.SIGSTOP)
        self._guard.send_signal(signal.SIGCONT)  # we may be killed in our sleep

    def resume(self) -> None:
        self._signal_all(signal.SIGCONT)

    def close(self) -> None:
        """Kills those that are left."""
        if self._guard.returncode is None:
            self._signal_all(signal.SIGKILL)
            for child in self.children:
                child.process.kill()  # in case it left the group
                child.process.wait()
                os.close(child.pipe)
            self._guard.communicate()

    def _signal_all(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, number)
