"""A thread of each rank that ends its process when the job fails, wherever the rank is stuck."""

import contextlib
import json
import os
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import NoReturn, Protocol

import psutil
import torch.distributed as dist

from outsize.distributed.addresses import host_of_rank_0
from outsize.distributed.health import control_socket
from outsize.distributed.health.activity import Activity
from outsize.distributed.health.control_socket import ControlSocket, HeartbeatTimer, Message
from outsize.distributed.health.failure import Failure, show_once_per_node, tell_supervisor
from outsize.distributed.health.monitor import HealthMonitor, RankStatus
from outsize.distributed.health.oom import OOM_CAUSE, OomCounter
from outsize.distributed.rank_info import RankInfo
from outsize.errors import OutsizeError

JOIN_SECONDS = 300.0  # Many ranks may be importing torch on a few cores, or from a network's disk.
_MONITOR_EXIT_SECONDS = 5.0
_FLUSH_SECONDS = 1.0
_INVITATION_KEY = "invitation"


class ChildRankOwner(Protocol):
    """A rank 0 that started the other ranks itself. A failure ends them, and not its process."""

    def find_failure(self) -> Failure | None:
        """Return the failure of a child that has ended or reported one, without waiting."""

    def end_workers(self, verdict: Failure) -> Failure:
        """Kill the children, and return the verdict with anything that their exit adds to it."""


class Watchdog:
    """Watches the job on behalf of one rank, until that rank calls `leave`.

    It watches the launcher and the deadline for joining from the start, and the other ranks after
    `connect`. With `trusts_rank_0`, it lets rank 0 be silent, since a `ChildRankOwner` may be
    suspended or stopped in a debugger.
    """

    _rank_0: RankStatus
    """It is known after `connect`."""

    def __init__(
        self,
        rank_info: RankInfo,
        *,
        owner: ChildRankOwner | None = None,
        trusts_rank_0: bool = False,
    ) -> None:
        self.activity = Activity()
        self.is_joining = True
        """The rank clears this once it is connected to the others, which lifts that deadline."""
        self.num_collectives = 0
        """A `TrainGroup` counts its collectives here, so that a rank that skips one is noticed."""
        self._rank_info = rank_info
        self._owner = owner
        self._trusts_rank_0 = trusts_rank_0
        self._start_time = time.time()
        # This is counted in heartbeats, so that a suspended job keeps its time.
        self._joining_seconds = 0.0
        self._oom_counter = OomCounter()
        self._launcher = _find_process(rank_info.launcher_pid)
        self._monitor: HealthMonitor | None = None
        self._connection: ControlSocket | None = None
        self._own_failure: Failure | None = None
        self._verdict: Failure | None = None
        self._has_connected_or_left = threading.Event()
        tell_supervisor(None)
        self._thread = threading.Thread(target=self._run, name="outsize-watchdog", daemon=True)
        self._thread.start()

    def start_monitor(self) -> Message:
        """On rank 0, start the health monitor, and return the invitation that `connect` takes."""
        self._monitor = HealthMonitor(self._rank_info)
        return {
            "port": self._monitor.port,
            "token": self._monitor.token,
            "rank_0": asdict(self._own_status()),
        }

    def connect(self, invitation: Message) -> None:
        """Connect to the health monitor. Rank 0 does so too."""
        self._rank_0 = RankStatus(**invitation["rank_0"])
        host = host_of_rank_0(self._rank_info) or self._rank_0.host
        port = invitation["port"]
        try:
            tcp_socket = socket.create_connection((host, port), control_socket.SILENCE_SECONDS)
            connection = ControlSocket(tcp_socket)
        except OSError as error:
            raise OutsizeError(
                f"Cannot reach rank 0 at {host}:{port}: {error.strerror or error}. "
                "It has ended, or a firewall is in the way; "
                "the ranks need all ports open between their hosts."
            ) from error
        connection.send(token=invitation["token"], status=asdict(self._own_status()))
        self._connection = connection
        self._has_connected_or_left.set()

    def connect_through(self, store: dist.Store) -> None:
        """Start the health monitor on rank 0, pass its invitation through `store`, and connect."""
        if self._rank_info.rank == 0:
            store.set(_INVITATION_KEY, json.dumps(self.start_monitor()))
        self.connect(json.loads(store.get(_INVITATION_KEY)))

    def wait_for_all_ranks(self) -> None:
        """On rank 0, wait for all to connect. torch would wait for ever for one that has died."""
        assert self._monitor
        self._monitor.joining_is_over.wait()
        if self._monitor.is_over():
            raise OutsizeError("The other ranks did not come.")

    def begin_phase(self, phase: str) -> None:
        """Note what the calling thread is about to do, and tell the monitor if that is new."""
        is_new = phase != self.activity.phase
        self.activity.begin(phase)
        if is_new and self._connection:
            self._connection.send(activity={"phase": phase, "amount_done": 0})

    @contextlib.contextmanager
    def watching_progress(self, on_progress: Callable[[float], None]) -> Iterator[None]:
        """On rank 0, have the monitor's thread pass the job's amount done to `on_progress`."""
        assert self._monitor
        self._monitor.on_progress = on_progress
        try:
            yield
        finally:
            self._monitor.on_progress = None

    def leave(self, failure: Failure | None) -> Failure | None:
        """Report that this rank has finished or failed, and wait for the job's verdict.

        Return the verdict if it is this rank's own failure, or if the rank owns the others. Any
        other failure ends the process. None means that the job ended well.
        """
        self._own_failure = failure
        if self._connection is None:
            if failure:
                # An expected error this early is about the job's set-up, and not about this rank.
                self._verdict = replace(failure, shared=not failure.traceback)
            else:
                self._verdict = None
            self._has_connected_or_left.set()
        elif failure:
            self._connection.send(failure=asdict(failure))
        else:
            self._connection.send(num_collectives=self.num_collectives, has_left=True)
        self._thread.join()
        return self._verdict

    def _own_status(self) -> RankStatus:
        return RankStatus(
            rank=self._rank_info.rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            phase=self.activity.phase,
        )

    def _run(self) -> None:
        """Wait for the verdict, and act on it. This is the watchdog's thread."""
        verdict = self._wait_for_verdict()
        if verdict and self._owner:
            verdict = self._owner.end_workers(verdict)
        elif verdict:
            self._announce(verdict)
        if self._connection:
            self._connection.socket.close()
        if self._monitor:
            self._monitor.thread.join(_MONITOR_EXIT_SECONDS)
        if verdict and not self._owner and not self._is_own_exception(verdict):
            _exit_process(verdict.exit_code)
        self._verdict = verdict

    def _is_own_exception(self, verdict: Failure) -> bool:
        """Return whether the verdict is an exception that this rank is waiting to raise."""
        own = self._own_failure
        return own is not None and verdict.kind == "raised" and own.cause in (verdict.cause, "")

    def _wait_for_verdict(self) -> Failure | None:
        while not self._has_connected_or_left.wait(control_socket.HEARTBEAT_SECONDS):
            if failure := self._find_local_failure():
                return failure
        if self._connection is None:  # The rank has left without ever connecting.
            return self._verdict
        return self._exchange_heartbeats(self._connection)

    def _exchange_heartbeats(self, connection: ControlSocket) -> Failure | None:
        """Keep in touch with the monitor until it gives a verdict, or until it is gone itself."""
        timer = HeartbeatTimer()
        with selectors.DefaultSelector() as selector:
            selector.register(connection.socket, selectors.EVENT_READ)
            while True:
                is_readable = selector.select(timer.seconds_left())
                messages = connection.receive() if is_readable else []
                if messages is None:
                    # A silent rank 0 may have been killed by a rank whose patience ran out first.
                    if connection.is_overdue:
                        return self._rank_0.silent_failure()
                    return self._rank_0.lost_failure()
                for message in messages:
                    if "verdict" in message:
                        return Failure(**message["verdict"]) if message["verdict"] else None
                if timer.restart_if_due():
                    if not self._trusts_rank_0:
                        connection.count_heartbeat()
                    if connection.has_timed_out:
                        return self._rank_0.silent_failure()
                    self._send_heartbeat(connection)

    def _send_heartbeat(self, connection: ControlSocket) -> None:
        if failure := self._find_local_failure():
            connection.send(failure=asdict(failure))
        else:
            fields = self.activity.heartbeat_fields()
            connection.send(num_collectives=self.num_collectives, **fields)

    def _find_local_failure(self) -> Failure | None:
        """Check what the monitor cannot see. Call it once for each heartbeat."""
        self._oom_counter.poll()
        failure = self._owner.find_failure() if self._owner else None
        if failure:
            return failure
        launcher_pid = self._rank_info.launcher_pid
        if launcher_pid and not _is_alive(self._launcher):
            cause = f"lost its launcher: process {launcher_pid} was killed."
            return Failure("orphaned", self._rank_info.rank, cause)
        self._joining_seconds += control_socket.HEARTBEAT_SECONDS
        if self.is_joining and self._joining_seconds >= JOIN_SECONDS:
            return Failure("late", self._rank_info.rank, self._explain_lateness())
        return None

    def _explain_lateness(self) -> str:
        if self._connection:
            return (
                f"could not connect to the others in {JOIN_SECONDS:g} s. "
                "If a host has several networks, name the right one in GLOO_SOCKET_IFNAME."
            )
        return (
            f"found no rank 0 at {self._rank_info.address}:{self._rank_info.port} "
            f"in {JOIN_SECONDS:g} s. Check that it started, and MASTER_ADDR and MASTER_PORT."
        )

    def _announce(self, verdict: Failure) -> None:
        """Have the verdict printed: by our supervisor if there is one, or else by this node."""
        if tell_supervisor(verdict):
            return
        is_on_this_host = verdict.host == socket.gethostname()
        if verdict.kind == "lost" and is_on_this_host and self._oom_counter.has_risen():
            verdict = replace(verdict, cause=OOM_CAUSE)
        show_once_per_node(verdict, self._rank_info, since=self._start_time)
        if verdict.kind == "silent" and is_on_this_host:
            # It cannot end itself, and torchrun would wait for it for another 30 s.
            self._kill_if_sibling(verdict.pid)

    def _kill_if_sibling(self, pid: int) -> None:
        """Kill another process, but only if this rank's launcher started it."""
        if self._launcher is None or pid == os.getpid():
            return
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if self._launcher in process.parents():
                process.kill()


def _find_process(pid: int | None) -> psutil.Process | None:
    try:
        return psutil.Process(pid) if pid else None
    except psutil.Error:
        return None


def _is_alive(process: psutil.Process | None) -> bool:
    if process is None:
        return False
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.AccessDenied:
        return True
    except psutil.Error:
        return False


def _exit_process(exit_code: int) -> NoReturn:
    """Flush standard output, and end the process without waiting for any other thread."""
    threading.Timer(_FLUSH_SECONDS, os._exit, [exit_code]).start()  # The flush may block.
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    os._exit(exit_code)
