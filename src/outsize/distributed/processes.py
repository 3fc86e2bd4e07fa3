"""Starts ranks as child processes that cannot outlive this one, and tells how each ended.

It imports no torch.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

import psutil

from outsize.distributed.addresses import LOOPBACK
from outsize.distributed.health.failure import SUPERVISOR_PIPE_VARIABLE, Failure
from outsize.distributed.health.oom import OOM_CAUSE, OomCounter
from outsize.distributed.rank_info import SUPERVISOR_PID_VARIABLE
from outsize.errors import InputError, OutsizeError
from outsize.utils.units import KiB

# This shell leads the ranks' process group. It kills the group when its pipe from this process
# closes, which happens however this process ends.
_GUARD_SCRIPT = "trap '' HUP INT TERM; read -r _; kill -s KILL 0"
_READ_BYTES = 64 * KiB


def threads_each(ranks: int, cores: int | None) -> int:
    """Return the threads for each of `ranks` that share `cores`, or else all of this host's.

    OMP_NUM_THREADS overrides it.
    """
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    limits = [cores, psutil.cpu_count(logical=False)]
    if sys.platform == "linux":
        limits.append(len(os.sched_getaffinity(0)))
    num_cores = min((limit for limit in limits if limit), default=1)
    return max(1, num_cores // ranks)


def local_job_environment(num_ranks: int, port: int, cores: int | None) -> dict[str, str]:
    """Return the environment for the ranks of a job on this host alone, with torchrun's names."""
    defaults = {
        "OMP_NUM_THREADS": str(threads_each(num_ranks, cores)),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")
    }
    overrides = {
        "WORLD_SIZE": str(num_ranks),
        "LOCAL_WORLD_SIZE": str(num_ranks),
        "GROUP_RANK": "0",
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        SUPERVISOR_PID_VARIABLE: str(os.getpid()),
    }
    return defaults | inherited | overrides


def python_command(module: str) -> tuple[list[str], dict[str, str]]:
    """Return the command that runs `module`, and variables that give it our import path."""
    import_path = os.pathsep.join(folder or os.curdir for folder in sys.path)
    return [sys.executable, "-P", "-m", module], {"PYTHONPATH": import_path}


def describe_exit(exit_code: int, oom_counter: OomCounter) -> str:
    """Finish the sentence "The rank ...". A negative code is a signal's, as in `subprocess`."""
    if exit_code == -signal.SIGKILL and oom_counter.has_risen():
        return OOM_CAUSE
    if exit_code < 0:
        return f"was killed by {_signal_name(-exit_code)}."
    if exit_code == 0:
        return "exited with code 0 before the others."
    return f"exited with code {exit_code}."


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


class ChildRank:
    """One rank's process, with the pipe on which it reports through `tell_supervisor`."""

    def __init__(
        self, rank: int, command: Sequence[str], environment: dict[str, str], process_group: int
    ) -> None:
        self.rank = rank
        self.has_begun_joining = False
        self.verdict: Failure | None = None
        """The job's failure, if this rank has reported one."""
        self._unfinished_line = b""
        self._pipe, write_end = os.pipe()
        os.set_blocking(self._pipe, False)
        own_variables = {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            SUPERVISOR_PIPE_VARIABLE: f"{write_end}:{os.fstat(write_end).st_ino}",
        }
        try:
            self.process = subprocess.Popen(
                command,
                env=environment | own_variables,
                stdin=subprocess.DEVNULL,
                pass_fds=[write_end],
                process_group=process_group,
            )
        except OSError as error:
            os.close(self._pipe)
            raise OutsizeError(
                f"Cannot start rank {rank} as {command[0]}: {error.strerror}."
            ) from error
        finally:
            os.close(write_end)

    @property
    def exit_code(self) -> int | None:
        """None if the process was still running when it was last polled."""
        return self.process.returncode

    @property
    def was_killed(self) -> bool:
        """Whether a signal ended the process."""
        return self.exit_code is not None and self.exit_code < 0

    def poll(self) -> None:
        """Update the exit code, and read what the rank has reported, without waiting."""
        # This comes first, so that the last report of a rank that has ended is read too.
        self.process.poll()
        received = self._unfinished_line
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._pipe, _READ_BYTES):
                received += data
        *lines, self._unfinished_line = received.split(b"\n")
        for line in lines:
            fields = json.loads(line)
            self.has_begun_joining = True
            self.verdict = Failure(**fields) if fields else None

    def wait(self, timeout_seconds: float) -> int | None:
        """Wait for the process to end, and return its exit code, or None if it has not."""
        try:
            return self.process.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            return None

    def close(self) -> None:
        """Kill the process if it is still running, and close its pipe."""
        self.process.kill()
        self.process.wait()
        os.close(self._pipe)


class ChildRanks:
    """The ranks that this process starts.

    They have no standard input. They have a process group of their own, so a terminal's signals do
    not reach them.
    """

    def __init__(self) -> None:
        if sys.platform == "win32":
            raise InputError(
                "--ranks needs Linux or macOS. On Windows, start the ranks with torchrun."
            )
        self.children: list[ChildRank] = []
        self.oom_counter = OomCounter()
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD_SCRIPT], stdin=subprocess.PIPE, process_group=0
        )

    def start(self, rank: int, command: Sequence[str], environment: dict[str, str]) -> None:
        """Start one more rank."""
        self.children.append(ChildRank(rank, command, environment, self._guard.pid))

    def poll(self) -> None:
        """Update what is known of every rank, without waiting."""
        self.oom_counter.poll()
        for child in self.children:
            child.poll()

    def pause(self) -> None:
        """Suspend every rank."""
        self._signal_group(signal.SIGSTOP)
        # The guard must stay awake, since this process may be killed while it is suspended.
        self._guard.send_signal(signal.SIGCONT)

    def resume(self) -> None:
        """Undo `pause`."""
        self._signal_group(signal.SIGCONT)

    def close(self) -> None:
        """Kill the ranks that are left, and whatever they started. Calling it again is harmless."""
        if self._guard.returncode is not None:
            return
        self._signal_group(signal.SIGKILL)
        for child in self.children:
            child.close()  # This also kills one that has left the group.
        self._guard.communicate()

    def _signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, number)
