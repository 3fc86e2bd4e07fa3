"""A thread of rank 0 that hears from every rank's watchdog, and gives them all one verdict.

A watchdog's first message has the monitor's "token" and the rank's "status". Later ones may have
"activity", "has_progressed", "num_collectives", "has_left" and "failure". The monitor sends empty
heartbeats, and at last a "verdict", which is None if the job ended well.
"""

import math
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

from outsize.distributed.addresses import listen
from outsize.distributed.health import control_socket
from outsize.distributed.health.control_socket import ControlSocket, HeartbeatTimer, Message
from outsize.distributed.health.failure import Failure, FailureKind
from outsize.distributed.rank_info import RankInfo

# After an exception, the monitor waits so long to learn whether all ranks share it, or whether it
# came of losing a peer.
SETTLE_SECONDS = 3.0
STALL_SECONDS = 40.0  # A job is stuck when no rank has made progress for so long.
_LINGER_SECONDS = 2.0  # The watchdogs get so long to take the verdict and hang up.
_LINGER_POLL_SECONDS = 0.1
_MAX_RANKS_NAMED = 16


@dataclass
class RankStatus:
    """What the monitor last heard from one rank."""

    rank: int
    host: str
    pid: int
    num_collectives: int = 0
    """How many of a `TrainGroup`'s collectives the rank has entered."""
    has_left: bool = False
    # The rest are copies of the fields of the rank's `Activity`.
    phase: str = ""
    has_deadline: bool = False
    is_waiting: bool = False
    num_exchanges: int = 0
    amount_done: float = 0.0

    def lost_failure(self) -> Failure:
        """Return the failure for this rank when its connection has closed."""
        return self._failure("lost", "ended without a word: it was killed, or crashed.")

    def silent_failure(self) -> Failure:
        """Return the failure for this rank when its heartbeats have stopped."""
        cause = (
            f"has not answered for {control_socket.SILENCE_SECONDS:g} s: "
            "it is stopped or frozen, or its network is down."
        )
        return self._failure("silent", cause)

    def stuck_failure(self) -> Failure:
        """Return the failure for this rank when it holds up the whole job."""
        if self.is_waiting:
            cause = (
                f"has waited {STALL_SECONDS:g} s in an exchange that hangs. "
                "Check the links with outsize doctor."
            )
        else:
            cause = f"has made no progress for {STALL_SECONDS:g} s: its disk or device hangs."
        return self._failure("stuck", cause)

    def left_early_failure(self) -> Failure:
        """Return the failure for this rank when it has skipped a collective that others are in."""
        return Failure("raised", self.rank, "it finished while others wait for it.", host=self.host)

    def _failure(self, kind: FailureKind, cause: str) -> Failure:
        return Failure(kind, self.rank, cause, host=self.host, pid=self.pid, phase=self.phase)


class HealthMonitor:
    """Listens for the ranks' watchdogs from the moment that it is created until the job is over."""

    def __init__(self, rank_info: RankInfo) -> None:
        self._world_size = rank_info.world_size
        self._listener = listen(rank_info)
        self.port: int = self._listener.getsockname()[1]
        self.token = secrets.token_hex(16)
        """A watchdog must send this, so that a port scan cannot end a job."""
        self.on_progress: Callable[[float], None] | None = None
        """At each heartbeat, it gets the amount done by the ranks that are in rank 0's phase."""
        self.joining_is_over = threading.Event()
        """It is set when every rank has come, or when the job is over."""

        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._connections: set[ControlSocket] = set()
        self._statuses: dict[ControlSocket, RankStatus] = {}
        self._failures: dict[int, Failure] = {}  # It has each rank's first, in the order heard.
        self._verdict_deadline = math.inf
        # This is counted in heartbeats, so that a suspended job keeps its time.
        self._stalled_seconds = 0.0
        self.thread = threading.Thread(target=self._run, name="outsize-monitor", daemon=True)
        self.thread.start()

    def is_over(self) -> bool:
        """Return whether it is time for the verdict."""
        finished_ranks = {status.rank for status in self._statuses.values() if status.has_left}
        ended_ranks = finished_ranks | set(self._failures)
        return len(ended_ranks) == self._world_size or time.monotonic() >= self._verdict_deadline

    def _run(self) -> None:
        timer = HeartbeatTimer()
        while not self.is_over():
            seconds_to_verdict = max(0.0, self._verdict_deadline - time.monotonic())
            self._poll_sockets(min(timer.seconds_left(), seconds_to_verdict))
            if timer.restart_if_due():
                self._check_ranks()
                self._check_progress()

        verdict = self._choose_verdict()
        self.joining_is_over.set()
        for connection in self._statuses:
            connection.send(verdict=asdict(verdict) if verdict else None)
        self._close()

    def _close(self) -> None:
        # Closing first could reset a connection before the verdict has crossed it.
        deadline = time.monotonic() + _LINGER_SECONDS
        while self._connections and time.monotonic() < deadline:
            self._poll_sockets(_LINGER_POLL_SECONDS)
        self._selector.close()
        self._listener.close()
        for connection in self._connections:
            connection.socket.close()

    def _poll_sockets(self, timeout_seconds: float) -> None:
        """Wait for new connections and messages, and handle them."""
        for key, _ in self._selector.select(timeout_seconds):
            if key.fileobj is self._listener:
                self._accept()
            else:
                self._receive(key.data)

    def _accept(self) -> None:
        try:
            accepted, _ = self._listener.accept()
            connection = ControlSocket(accepted)
        except OSError:
            return
        self._connections.add(connection)
        self._selector.register(connection.socket, selectors.EVENT_READ, connection)

    def _receive(self, connection: ControlSocket) -> None:
        messages = connection.receive()
        if messages is None:
            self._drop(connection)
            return
        for message in messages:
            if status := self._statuses.get(connection):
                self._update_status(status, message)
            elif message.get("token") == self.token:
                self._register_rank(connection, RankStatus(**message["status"]))

    def _drop(self, connection: ControlSocket) -> None:
        self._connections.remove(connection)
        self._selector.unregister(connection.socket)
        connection.socket.close()
        if status := self._statuses.get(connection):
            self._record_failure(status.lost_failure())

    def _register_rank(self, connection: ControlSocket, status: RankStatus) -> None:
        """Admit a rank to the job, or turn it away if another process has its number."""
        if any(other.rank == status.rank for other in self._statuses.values()):
            cause = (
                f"Two processes say that they are rank {status.rank}. "
                "Give each job a MASTER_PORT of its own."
            )
            connection.send(verdict=asdict(Failure("late", status.rank, cause, shared=True)))
            return
        self._statuses[connection] = status
        if len(self._statuses) == self._world_size:
            self.joining_is_over.set()

    def _update_status(self, status: RankStatus, message: Message) -> None:
        status.num_collectives = max(status.num_collectives, message.get("num_collectives", 0))
        status.has_left |= message.get("has_left", False)
        for name, value in message.get("activity", {}).items():
            setattr(status, name, value)
        is_job_idle = status.rank == 0 and not status.has_deadline
        if message.get("has_progressed") or is_job_idle:
            self._stalled_seconds = 0.0
        if "failure" in message:
            failure = Failure(**message["failure"])
            self._record_failure(replace(failure, phase=failure.phase or status.phase))

    def _check_ranks(self) -> None:
        """Find the ranks that are silent or have left too early, and send the rest a heartbeat."""
        max_collectives = max((each.num_collectives for each in self._statuses.values()), default=0)
        for connection in list(self._connections):
            connection.count_heartbeat()
            status = self._statuses.get(connection)
            if status is None:
                if connection.has_timed_out:
                    self._drop(connection)
            elif connection.has_timed_out:
                self._record_failure(status.silent_failure())
            elif status.has_left and status.num_collectives < max_collectives:
                self._record_failure(status.left_early_failure())
            else:
                connection.send()

    def _check_progress(self) -> None:
        """Report the job's progress, and fail the job if it has made none for too long."""
        if len(self._statuses) < self._world_size:  # Joining has a deadline of its own.
            return
        statuses = sorted(self._statuses.values(), key=lambda status: status.rank)
        if on_progress := self.on_progress:
            phase = statuses[0].phase
            on_progress(sum(status.amount_done for status in statuses if status.phase == phase))
        self._stalled_seconds += control_socket.HEARTBEAT_SECONDS
        if self._stalled_seconds > STALL_SECONDS:
            # The ranks that wait are waiting for one that does not, or for the one furthest behind.
            culprit = min(statuses, key=lambda status: (status.is_waiting, status.num_exchanges))
            self._record_failure(culprit.stuck_failure())

    def _record_failure(self, failure: Failure) -> None:
        self._failures.setdefault(failure.rank, failure)
        delay_seconds = SETTLE_SECONDS if failure.kind == "raised" else 0
        self._verdict_deadline = min(self._verdict_deadline, time.monotonic() + delay_seconds)

    def _choose_verdict(self) -> Failure | None:
        """Return the failure that best explains why the job ended, or None if it ended well."""
        failures = list(self._failures.values())
        if not failures:
            return None
        # An exception may be a mere result of another kind of failure, so those come first. Next
        # come the ones that have something to say, and then the earliest.
        verdict = min(failures, key=lambda failure: (failure.kind == "raised", not failure.cause))

        present_ranks = {status.rank for status in self._statuses.values()}
        missing_ranks = [rank for rank in range(self._world_size) if rank not in present_ranks]
        if verdict.kind == "late" and missing_ranks:
            return replace(verdict, shared=True, cause=self._describe_missing(missing_ranks))

        have_all_failed = len(failures) == self._world_size
        have_same_cause = all(failure.cause in (verdict.cause, "") for failure in failures)
        if verdict.kind == "raised" and have_all_failed and have_same_cause:
            return replace(verdict, shared=True)
        return verdict

    def _describe_missing(self, ranks: list[int]) -> str:
        noun = "Rank" if len(ranks) == 1 else "Ranks"
        numbers = ", ".join(map(str, ranks[:_MAX_RANKS_NAMED]))
        if len(ranks) > _MAX_RANKS_NAMED:
            numbers += ", ..."
        return (
            f"{noun} {numbers} of {self._world_size} never came to {socket.gethostname()}. "
            "Check that every node started, and can reach that host."
        )
