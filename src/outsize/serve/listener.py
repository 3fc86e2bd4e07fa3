"""Where the server listens, and who may come in. It opens before torch is imported, so a port in use shows at once."""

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


@dataclass(frozen=True)
class Listener:
    sock: socket.socket
    key: str | None

    @classmethod
    @contextmanager
    def open(cls, host: str, port: int, key: str | None) -> Iterator[Self]:
        if key is not None and not key.strip():
            raise InputError("--api-key is empty. Give a key, or leave the flag out.")
        if not 0 <= port < 1 << 16:
            raise InputError(f"--port is {port}, and must be from 0 to 65535.")
        try:
            sock = socket.create_server(
                (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise InputError(
                    f"Port {port} on {host} is in use. Choose another --port."
                ) from None
            raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
        with sock:
            yield cls(sock, key and key.strip())

    @property
    def url(self) -> str:
        host, port, *_ = self.sock.getsockname()
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    @property
    def is_open_to_all(self) -> bool:
        return not self.key and not ipaddress.ip_address(self.sock.getsockname()[0]).is_loopback

    def admits(self, authorization: bytes) -> bool:
        """The key as a bearer token or, so that a browser can ask for it, as the password of HTTP Basic."""
        scheme, _, given = authorization.partition(b" ")
        if scheme.lower() == b"basic":
            with suppress(ValueError):
                given = base64.b64decode(given).partition(b":")[2]
        return self.key is None or secrets.compare_digest(given.strip(), self.key.encode())
