"""Small JSON messages over TCP, apart from torch's connections, which block and cannot say who has gone."""

import contextlib
import json
import socket
import threading
import time
from typing import Any

from outsize.distributed.rank_info import LOOPBACK, RankInfo

BEAT_SECONDS = 1.0
SILENCE_SECONDS = 30.0
_LONGEST_BYTES = 1 << 20

Message = dict[str, Any]


def host_of_rank_0(place: RankInfo) -> str | None:
    return (
        LOOPBACK
        if place.local_size == place.world_size and not place.agent_store
        else place.address
    )


def listen(place: RankInfo, port: int = 0) -> socket.socket:
    """On loopback alone if that will do. A name will not: it may mean loopback here, and this host elsewhere."""
    if host_of_rank_0(place) in (LOOPBACK, "localhost"):
        return socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(
        ("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )


class ControlSocket:
    """Any thread may send, and one receives."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(SILENCE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._sending = threading.Lock()
        self._unread = b""
        self._silent_seconds = 0.0

    def send(self, **message: object) -> None:
        """A broken line is found by `receive`, after whatever the other end said last."""
        with self._sending, contextlib.suppress(OSError):
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Message] | None:
        """Call it when the socket is readable. None when the other end has gone, or speaks something else."""
        try:
            data = self.socket.recv(65536)
            *lines, self._unread = (self._unread + data).split(b"\n")
            messages = [dict(json.loads(line)) for line in lines]
        except (OSError, ValueError, TypeError, RecursionError):
            return None
        if not data or len(self._unread) > _LONGEST_BYTES:
            return None
        self._silent_seconds = 0.0
        return messages

    def stayed_silent(self) -> bool:
        """Call it once a beat. Counting beats leaves out the time that this process was itself starved or suspended."""
        self._silent_seconds += BEAT_SECONDS
        return self._silent_seconds > SILENCE_SECONDS

    @property
    def is_overdue(self) -> bool:
        return self._silent_seconds > SILENCE_SECONDS / 2


class HeartbeatTimer:
    def __init__(self) -> None:
        self._next = 0.0

    def seconds_left(self) -> float:
        return max(0.0, self._next - time.monotonic())

    def is_due(self) -> bool:
        if self.seconds_left():
            return False
        self._next = time.monotonic() + BEAT_SECONDS
        return True
