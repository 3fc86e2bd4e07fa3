"""A thread of each rank that ends the process when the job has failed, whatever the main thread is stuck in."""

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

from outsize.distributed.health import control_socket as lines
from outsize.distributed.health.activity import Activity
from outsize.distributed.health.control_socket import ControlSocket, HeartbeatTimer, Message
from outsize.distributed.health.failure import Failure, show_once, tell_supervisor
from outsize.distributed.health.monitor import HealthMonitor, RankStatus
from outsize.distributed.health.oom import OOM_CAUSE, OomCounter
from outsize.distributed.rank_info import RankInfo
from outsize.errors import OutsizeError

JOIN_SECONDS = 300.0  # many ranks may be importing torch on a few cores, or from a network's disk


class ChildRankOwner(Protocol):
    """A rank 0 that started the other ranks itself. A failure ends them, and not its own process."""

    def find_failure(self) -> Failure | None: ...
    def end_with(self, verdict: Failure) -> Failure: ...


class Watchdog:
    """Watches the launcher and the deadline for joining from the start, and the other ranks after `connect`.

    One that `trusts_rank_0` lets it be silent: an `ChildRankOwner` may be suspended, or stopped in a debugger.
    """

    def __init__(
        self, place: RankInfo, *, owner: ChildRankOwner | None = None, trusts_rank_0: bool = False
    ) -> None:
        self.is_joining, self.activity = True, Activity()
        self._owner, self._trusts_rank_0 = owner, trusts_rank_0
        self.calls = 0  # the group counts its collectives here
        self._place = place
        self._started_at = time.time()
        self._joining_seconds = 0.0  # counted in beats, so that a suspended job keeps its time
        self._oom = OomCounter()
        self._hub: HealthMonitor | None = None
        self._line: ControlSocket | None = None
        self._own: Failure | None = None
        self._verdict: Failure | None = None
        self._woken = threading.Event()
        self._launcher = None
        with contextlib.suppress(psutil.Error):
            self._launcher = psutil.Process(place.launcher_pid) if place.launcher_pid else None
        tell_supervisor(None)
        self._thread = threading.Thread(target=self._run, name="outsize-watchdog", daemon=True)
        self._thread.start()

    def meet(self, store: dist.Store) -> None:
        if self._place.rank == 0:
            store.set("invitation", json.dumps(self.invite()))
        self.connect(json.loads(store.get("invitation")))

    def wait_for_all(self) -> None:
        """On rank 0. torch would wait for ever for a rank that has died."""
        assert self._hub
        self._hub.settled.wait()
        if self._hub.is_over():
            raise OutsizeError("The other ranks did not come.")

    def enter(self, phase: str) -> None:
        is_new = phase != self.activity.phase
        self.activity.begin(phase)
        if is_new and self._line:
            self._line.send(activity={"phase": phase, "amount_done": 0})

    @contextlib.contextmanager
    def watching_progress(self, on_progress: Callable[[float], None]) -> Iterator[None]:
        assert self._hub
        self._hub.on_progress = on_progress
        try:
            yield
        finally:
            self._hub.on_progress = None

    def invite(self) -> Message:
        """On rank 0: starts the hub, and returns what every rank needs to `connect`."""
        self._hub = HealthMonitor(self._place)
        return {"port": self._hub.port, "token": self._hub.token, "member": asdict(self._member())}

    def connect(self, invitation: Message) -> None:
        self._rank_0 = RankStatus(**invitation["member"])
        address = lines.host_of_rank_0(self._place) or self._rank_0.host, invitation["port"]
        try:
            line = ControlSocket(socket.create_connection(address, lines.SILENCE_SECONDS))
        except OSError as error:
            raise OutsizeError(
                f"Cannot reach rank 0 at {address[0]}:{address[1]}: {error.strerror or error}. "
                "It has ended, or a firewall is in the way; the ranks need all ports open between their hosts."
            ) from error
        line.send(token=invitation["token"], member=asdict(self._member()))
        self._line = line
        self._woken.set()

    def leave(self, failure: Failure | None) -> Failure | None:
        """Waits for the job's verdict, and returns it if it is this rank's own. Any other failure ends the process."""
        self._own = failure
        if self._line is None:
            self._verdict = failure and replace(failure, shared=not failure.trace)
            self._woken.set()
        elif failure:
            self._line.send(failure=asdict(failure))
        else:
            self._line.send(calls=self.calls, has_left=True)
        self._thread.join()
        return self._verdict

    def _member(self) -> RankStatus:
        return RankStatus(
            self._place.rank, socket.gethostname(), os.getpid(), phase=self.activity.phase
        )

    def _run(self) -> None:
        verdict = self._watch_alone() or (
            self._watch_with(self._line) if self._line else self._verdict
        )
        if verdict and self._owner:
            verdict = self._owner.end_with(verdict)
        elif verdict:
            self._announce(verdict)
        if self._line:
            self._line.socket.close()
        if self._hub:
            self._hub.thread.join(5)
        own = self._own
        if (
            verdict
            and not self._owner
            and not (own and verdict.kind == "raised" and own.cause in (verdict.cause, ""))
        ):
            _exit(verdict.exit_code)
        self._verdict = verdict

    def _watch_alone(self) -> Failure | None:
        while not self._woken.wait(lines.BEAT_SECONDS):
            if failure := self._check():
                return failure
        return None

    def _watch_with(self, line: ControlSocket) -> Failure | None:
        pulse = HeartbeatTimer()
        with selectors.DefaultSelector() as selector:
            selector.register(line.socket, selectors.EVENT_READ)
            while True:
                if selector.select(pulse.seconds_left()):
                    if (
                        messages := line.receive()
                    ) is None:  # a rank whose patience ran out first may have killed it
                        return self._rank_0.silent() if line.is_overdue else self._rank_0.lost()
                    for message in messages:
                        if "verdict" in message:
                            return Failure(**message["verdict"]) if message["verdict"] else None
                if pulse.is_due():
                    if not self._trusts_rank_0 and line.stayed_silent():
                        return self._rank_0.silent()
                    failure = self._check()
                    line.send(failure=asdict(failure)) if failure else line.send(
                        calls=self.calls, **self.activity.report()
                    )

    def _check(self) -> Failure | None:
        self._oom.poll()
        place = self._place
        if self._owner and (failure := self._owner.find_failure()):
            return failure
        if place.launcher_pid and not _is_alive(self._launcher):
            return Failure(
                "orphaned",
                place.rank,
                f"lost its launcher: process {place.launcher_pid} was killed.",
            )
        self._joining_seconds += lines.BEAT_SECONDS
        if not self.is_joining or self._joining_seconds < JOIN_SECONDS:
            return None
        if self._line:
            cause = "If a host has several networks, name the right one in GLOO_SOCKET_IFNAME."
            return Failure(
                "late",
                place.rank,
                f"could not connect to the others in {JOIN_SECONDS:g} s. {cause}",
            )
        cause = f"found no rank 0 at {place.address}:{place.port} in {JOIN_SECONDS:g} s."
        return Failure(
            "late", place.rank, f"{cause} Check that it started, and MASTER_ADDR and MASTER_PORT."
        )

    def _announce(self, verdict: Failure) -> None:
        if tell_supervisor(verdict):
            return
        is_near = verdict.host == socket.gethostname()
        if verdict.kind == "lost" and is_near and self._oom.rose():
            verdict = replace(verdict, cause=OOM_CAUSE)
        show_once(verdict, self._place, self._started_at)
        if verdict.kind == "silent" and is_near and self._launcher and verdict.pid != os.getpid():
            with contextlib.suppress(
                psutil.Error
            ):  # it cannot end itself, and torchrun would wait another 30 s
                if self._launcher in (silent := psutil.Process(verdict.pid)).parents():
                    silent.kill()


def _is_alive(process: psutil.Process | None) -> bool:
    try:
        return (
            process is not None
            and process.is_running()
            and process.status() != psutil.STATUS_ZOMBIE
        )
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)


def _exit(code: int) -> NoReturn:
    threading.Timer(1, os._exit, [code]).start()  # the flush may block
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    os._exit(code)
