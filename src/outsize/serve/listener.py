"""The socket that the server listens on, and the key and the origins that let a client in.

This module imports no torch, so that a port in use is reported at once.
"""

import base64
import errno
import ipaddress
import secrets
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from outsize.errors import InputError

_MAX_PORT = 65535
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


@dataclass(frozen=True)
class Listener:
    """A listening socket, with the API key if there is one."""

    sock: socket.socket
    key: str | None
    origins: tuple[str, ...] = ()
    """The other sites whose pages may use the server. `*` stands for all."""

    @classmethod
    @contextmanager
    def open(
        cls, host: str, port: int, key: str | None, origins: Sequence[str] = ()
    ) -> Iterator[Self]:
        """Listen until the block ends. Port 0 takes any free one."""
        if key is not None:
            key = key.strip()
        if key == "":
            raise InputError("--api-key is empty. Give a key, or leave the flag out.")
        checked_origins = tuple(map(_read_origin, origins))
        with _listen(host, port) as sock:
            yield cls(sock, key, checked_origins)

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

    def is_authorized(self, headers: Mapping[bytes, bytes]) -> bool:
        """Return whether a request's headers have the key, or none is needed.

        The key is a bearer token, Anthropic's X-Api-Key or, so that a browser can ask for it, the
        password of HTTP Basic.
        """
        if self.key is None:
            return True
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"basic":
            with suppress(ValueError):
                _user, _, token = base64.b64decode(token).partition(b":")
        given_keys = (token, headers.get(b"x-api-key", b""))
        return any(secrets.compare_digest(key.strip(), self.key.encode()) for key in given_keys)

    def allows_origin(self, headers: Mapping[bytes, bytes]) -> bool:
        """Return False if a browser says that a request is from a page that is not allowed."""
        if headers.get(b"sec-fetch-site") not in (b"cross-site", b"same-site"):
            return True
        origin = headers.get(b"origin", b"").decode("latin-1")
        return origin in self.origins or "*" in self.origins


def _read_origin(given: str) -> str:
    """Return an origin as browsers write it, with no path and no default port."""
    origin = given.strip().rstrip("/").lower()
    with suppress(ValueError):
        parts = urlsplit(origin)
        if parts.hostname and "*" not in origin and origin == f"{parts.scheme}://{parts.netloc}":
            return origin.removesuffix(_DEFAULT_PORTS.get(parts.scheme, ""))
    if origin == "*":
        return origin
    raise InputError(
        f"--allow-origin is {given!r}, and must be * or a scheme with a host and no path, "
        "such as http://localhost:3000."
    )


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
