"""The socket that the server listens on, and the key that lets a client in.

This module imports no torch, so that a port in use is reported at once.
"""

import base64
import errno
import ipaddress
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Self

from outsize.errors import InputError

_MAX_PORT = 65535


@dataclass(frozen=True)
class Listener:
    """A listening socket, with the API key if there is one."""

    sock: socket.socket
    key: str | None

    @classmethod
    @contextmanager
    def open(cls, host: str, port: int, key: str | None) -> Iterator[Self]:
        """Listen until the block ends. Port 0 takes any free one."""
        if key is not None:
            key = key.strip()
        if key == "":
            raise InputError("--api-key is empty. Give a key, or leave the flag out.")
        with _listen(host, port) as sock:
            yield cls(sock, key)

    @property
    def url(self) -> str:
        """Return the server's address, with the port that it really got."""
        host, port, *_ = self.sock.getsockname()
        return f"http://[{host}]:{port}" if _is_ipv6(host) else f"http://{host}:{port}"

    @property
    def is_open_to_all(self) -> bool:
        """Return whether other machines can use the server without a key."""
        host, *_ = self.sock.getsockname()
        return not self.key and not ipaddress.ip_address(host).is_loopback

    def is_authorized(self, authorization: bytes) -> bool:
        """Return whether an Authorization header has the key, or none is needed.

        The key is a bearer token or, so that a browser can ask for it, the password of HTTP Basic.
        """
        if self.key is None:
            return True
        scheme, _, given_key = authorization.partition(b" ")
        if scheme.lower() == b"basic":
            with suppress(ValueError):
                _user, _, given_key = base64.b64decode(given_key).partition(b":")
        return secrets.compare_digest(given_key.strip(), self.key.encode())


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= _MAX_PORT:
        raise InputError(f"--port is {port}, and must be from 0 to {_MAX_PORT}.")
    family = socket.AF_INET6 if _is_ipv6(host) else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(f"Port {port} on {host} is in use. Choose another --port.") from None
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None


def _is_ipv6(host: str) -> bool:
    return ":" in host
