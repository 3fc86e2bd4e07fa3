"""A thread of rank 0 that hears from every rank's watchdog, and gives them all one verdict."""

import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

from outsize.distributed.health import control_socket as lines
from outsize.distributed.health.control_socket import ControlSocket, HeartbeatTimer, Message
from outsize.distributed.health.failure import Failure, Kind
from outsize.distributed.rank_info import RankInfo

# After an exception: to learn whether all ranks share it, or whether it came of losing a peer.
SETTLE_SECONDS = 3.0
STALL_SECONDS = 40.0  # with no rank getting anywhere
_LINGER_SECONDS = 2.0


@dataclass
class RankStatus:
    rank: int
    host: str
    pid: int
    calls: int = 0  # how many of the group's collectives it has entered
    has_left: bool = False
    # As its `Activity` has them:
    phase: str = ""
    has_deadline: bool = False
    is_waiting: bool = False
    exchanges: int = 0
    amount_done: float = 0.0

    def lost(self) -> Failure:
        return self._failure("lost", "ended without a word: it was killed, or crashed.")

    def silent(self) -> Failure:
        cause = f"has not answered for {lines.SILENCE_SECONDS:g} s: it is stopped or frozen, or its network is down."
        return self._failure("silent", cause)

    def stuck(self) -> Failure:
        if self.is_waiting:
            cause = f"has waited {STALL_SECONDS:g} s in an exchange that hangs. Check the links with outsize doctor."
            return self._failure("stuck", cause)
        return self._failure(
            "stuck", f"has made no progress for {STALL_SECONDS:g} s: its disk or device hangs."
        )

    def _failure(self, kind: Kind, cause: str) -> Failure:
        return Failure(kind, self.rank, cause, host=self.host, pid=self.pid, phase=self.phase)


class HealthMonitor:
    def __init__(self, place: RankInfo) -> None:
        self._world_size = place.world_size
        self._listener = lines.listen(place)
        self.port: int = self._listener.getsockname()[1]
        self.token = secrets.token_hex(16)  # so that a port scan cannot end a job
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._lines: set[ControlSocket] = set()
        self._members: dict[ControlSocket, RankStatus] = {}
        self._failures: dict[int, Failure] = {}  # each rank's first, in the order heard
        self._deadline = float("inf")
        self._stalled_seconds = 0.0  # counted in beats, so that a suspended job keeps its time
        self.on_progress: Callable[[float], None] | None = None
        """Gets the amount done by the ranks that are in rank 0's phase."""
        self.settled = threading.Event()
        """Set when every rank has come, or the job is over."""
        self.thread = threading.Thread(target=self._run, name="outsize-hub", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        pulse = HeartbeatTimer()
        while not self.is_over():
            self._listen(min(pulse.seconds_left(), max(0.0, self._deadline - time.monotonic())))
            if pulse.is_due():
                self._beat()
        verdict = self._verdict()
        self.settled.set()
        for line in self._members:
            line.send(verdict=verdict and asdict(verdict))
        # Closing first could reset a connection before the verdict has crossed it.
        deadline = time.monotonic() + _LINGER_SECONDS
        while self._lines and time.monotonic() < deadline:
            self._listen(0.1)
        self._selector.close()
        for connection in (self._listener, *(line.socket for line in self._lines)):
            connection.close()

    def _listen(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            if key.data is None:
                self._accept()
            elif (messages := key.data.receive()) is None:
                self._drop(key.data)
            else:
                for message in messages:
                    self._hear(key.data, message)

    def _accept(self) -> None:
        try:
            line = ControlSocket(self._listener.accept()[0])
        except OSError:
            return
        self._lines.add(line)
        self._selector.register(line.socket, selectors.EVENT_READ, line)

    def _drop(self, line: ControlSocket) -> None:
        self._lines.remove(line)
        self._selector.unregister(line.socket)
        line.socket.close()
        if member := self._members.get(line):
            self._note(member.lost())

    def _hear(self, line: ControlSocket, message: Message) -> None:
        if member := self._members.get(line):
            member.calls = max(member.calls, message.get("calls", 0))
            member.has_left |= message.get("has_left", False)
            vars(member).update(message.get("activity", {}))
            if message.get("has_moved") or not (member.rank or member.has_deadline):
                self._stalled_seconds = 0.0
            if "failure" in message:
                failure = Failure(**message["failure"])
                self._note(replace(failure, phase=failure.phase or member.phase))
        elif message.get("token") == self.token:
            member = RankStatus(**message["member"])
            if any(member.rank == other.rank for other in self._members.values()):
                cause = f"Two processes say that they are rank {member.rank}. Give each job a MASTER_PORT of its own."
                line.send(verdict=asdict(Failure("late", member.rank, cause, shared=True)))
            else:
                self._members[line] = member
                if len(self._members) == self._world_size:
                    self.settled.set()

    def _beat(self) -> None:
        calls = max((member.calls for member in self._members.values()), default=0)
        for line in list(self._lines):
            member = self._members.get(line)
            if line.stayed_silent():
                self._note(member.silent()) if member else self._drop(line)
            elif member and member.has_left and member.calls < calls:
                self._note(
                    Failure(
                        "raised",
                        member.rank,
                        "it finished while others wait for it.",
                        host=member.host,
                    )
                )
            elif member:
                line.send()
        self._watch_progress(sorted(self._members.values(), key=lambda member: member.rank))

    def _watch_progress(self, members: list[RankStatus]) -> None:
        if len(members) < self._world_size:  # joining has its own deadline
            return
        if on_progress := self.on_progress:
            on_progress(
                sum(member.amount_done for member in members if member.phase == members[0].phase)
            )
        self._stalled_seconds += lines.BEAT_SECONDS
        if (
            self._stalled_seconds > STALL_SECONDS
        ):  # those that wait are waiting for one that does not
            self._note(
                min(members, key=lambda member: (member.is_waiting, member.exchanges)).stuck()
            )

    def _note(self, failure: Failure) -> None:
        self._failures.setdefault(failure.rank, failure)
        self._deadline = min(
            self._deadline, time.monotonic() + (SETTLE_SECONDS if failure.kind == "raised" else 0)
        )

    def is_over(self) -> bool:
        ended = {member.rank for member in self._members.values() if member.has_left} | set(
            self._failures
        )
        return len(ended) == self._world_size or time.monotonic() >= self._deadline

    def _verdict(self) -> Failure | None:
        failures = sorted(
            self._failures.values(),
            key=lambda failure: (failure.kind == "raised", not failure.cause),
        )
        if not failures:
            return None
        first = failures[0]
        missing = sorted(
            set(range(self._world_size)) - {member.rank for member in self._members.values()}
        )
        if first.kind == "late" and missing:
            names = ", ".join(map(str, missing[:16])) + (", ..." if missing[16:] else "")
            who = f"Rank{'s' if missing[1:] else ''} {names} of {self._world_size} never came to {socket.gethostname()}"
            return replace(
                first,
                shared=True,
                cause=f"{who}. Check that every node started, and can reach that host.",
            )
        same = len(failures) == self._world_size and all(
            other.cause in (first.cause, "") for other in failures
        )
        return replace(first, shared=True) if same and first.kind == "raised" else first
