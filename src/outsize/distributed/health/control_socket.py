"""Carries small JSON messages between a watchdog and the health monitor, over TCP.

torch's own connections will not do, because they block and cannot say which rank has gone.
"""

import contextlib
import json
import socket
import threading
import time
from typing import Any

from outsize.utils.units import KiB, MiB

HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 30.0  # A peer that says nothing for longer than this has failed.
_MAX_MESSAGE_BYTES = 1 * MiB
_RECEIVE_BYTES = 64 * KiB

Message = dict[str, Any]


class ControlSocket:
    """One end of a connection, with a message on each line. Any thread may send; one receives."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(SILENCE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._send_lock = threading.Lock()
        self._unfinished_line = b""
        self._silent_seconds = 0.0

    def send(self, **message: object) -> None:
        """Send a message. One without fields only shows that this end is alive.

        A broken connection is left for `receive` to find, after whatever the peer said last.
        """
        with self._send_lock, contextlib.suppress(OSError):
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Message] | None:
        """Return the messages that have arrived. Call it when the socket is readable.

        Return None if the peer has gone, or speaks some other protocol.
        """
        try:
            data = self.socket.recv(_RECEIVE_BYTES)
            *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
            messages = [dict(json.loads(line)) for line in lines]
        except (OSError, ValueError, TypeError, RecursionError):
            return None
        if not data or len(self._unfinished_line) > _MAX_MESSAGE_BYTES:
            return None
        self._silent_seconds = 0.0
        return messages

    def count_heartbeat(self) -> None:
        """Add one heartbeat's time to the peer's silence.

        Unlike a clock, this leaves out any time for which this process was starved or suspended.
        """
        self._silent_seconds += HEARTBEAT_SECONDS

    @property
    def has_timed_out(self) -> bool:
        """Whether the peer has been silent for too long."""
        return self._silent_seconds > SILENCE_SECONDS

    @property
    def is_overdue(self) -> bool:
        """Whether the peer is over half of the way to timing out."""
        return self._silent_seconds > SILENCE_SECONDS / 2


class HeartbeatTimer:
    """Says when the next heartbeat is due. The first is due at once."""

    def __init__(self) -> None:
        self._due_time = 0.0

    def seconds_left(self) -> float:
        """Return the time until the next heartbeat, or 0 if it is due."""
        return max(0.0, self._due_time - time.monotonic())

    def restart_if_due(self) -> bool:
        """Return whether a heartbeat is due, and if it is, start timing the next."""
        if self.seconds_left() > 0:
            return False
        self._due_time = time.monotonic() + HEARTBEAT_SECONDS
        return True
