"""Downloads from a stand-in hub that limits each connection's rate, beside the hub's own client.

The stand-in runs on the loopback interface. In the last case it also answers 429 and drops a
connection, and the download is killed half way.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks import peers, report
from benchmarks.measure import KiB, MiB

_REPO = "org/model"
_COMMIT = "c0ffee" + "0" * 34
_FILE_NAME = "model.safetensors"
_FILE_BYTES = 128 * MiB
_CONNECTION_RATE = 8 * MiB
_PIECE_BYTES = 256 * KiB
_TARGET_RATIO = 3


class _Hub(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.contents = os.urandom(_FILE_BYTES)
        self.checksum = hashlib.sha256(self.contents).hexdigest()
        self.faults: list[str] = []
        """What goes wrong with the next requests for the file: "429" or "drop"."""
        self.sent: list[tuple[float, int]] = []
        """When each piece was sent, and its size."""

    def sent_bytes(self) -> int:
        return sum(num_bytes for _, num_bytes in list(self.sent))


class _Handler(BaseHTTPRequestHandler):
    server: _Hub

    def log_message(self, *_: object) -> None:
        pass

    def _start(self, status: int, num_bytes: int, **headers: str) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(num_bytes))
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def do_HEAD(self) -> None:
        self._start(200, _FILE_BYTES, ETag=self.server.checksum, X_Repo_Commit=_COMMIT)

    def do_GET(self) -> None:
        if self.path.startswith("/api/"):
            listing = {"id": _REPO, "sha": _COMMIT, "siblings": [{"rfilename": _FILE_NAME}]}
            body = json.dumps(listing).encode()
            self._start(200, len(body))
            self.wfile.write(body)
            return
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        start, stop = int(first), int(last or _FILE_BYTES - 1) + 1
        fault = self.server.faults.pop() if self.server.faults and start else None
        if fault == "429":
            self._start(429, 0, Retry_After="1")
            return
        self._start(206 if "Range" in self.headers else 200, stop - start)
        with suppress(ConnectionError):
            self._send(start, (start + stop) // 2 if fault == "drop" else stop)

    def _send(self, start: int, stop: int) -> None:
        for position in range(start, stop, _PIECE_BYTES):
            piece = self.server.contents[position : min(stop, position + _PIECE_BYTES)]
            self.wfile.write(piece)
            self.server.sent.append((time.monotonic(), len(piece)))
            time.sleep(len(piece) / _CONNECTION_RATE)


def _start(hub: _Hub, arguments: list[str], cache: Path) -> subprocess.Popen[bytes]:
    environment = os.environ | {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    return subprocess.Popen([sys.executable, *arguments], env=environment, stdout=sys.stderr)


def _download(hub: _Hub, arguments: list[str], *, is_killed: bool = False) -> float:
    """Run a command that downloads the file, and return the seconds from first byte to done."""
    hub.sent.clear()
    with peers.temporary_folder() as cache:
        if is_killed:
            with _start(hub, arguments, cache) as process:
                while hub.sent_bytes() < _FILE_BYTES * 2 // 3 and process.poll() is None:
                    time.sleep(0.05)
                process.kill()
        if _start(hub, arguments, cache).wait() != 0:
            raise SystemExit("The download failed.")
        seconds = time.monotonic() - hub.sent[0][0]
        [path] = cache.glob(f"*/snapshots/*/{_FILE_NAME}")
        if path.read_bytes() != hub.contents:
            raise SystemExit("The downloaded file differs from the hub's.")
    return seconds


def main() -> None:
    """Time both clients, and print the table."""
    argparse.ArgumentParser(description=__doc__).parse_args()
    pull = ["-m", "outsize", "pull", _REPO]
    peer = ["-c", f"import huggingface_hub as h; h.hf_hub_download({_REPO!r}, {_FILE_NAME!r})"]
    with _Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        peer_seconds = _download(hub, peer)
        seconds = _download(hub, pull)
        hub.faults = ["429", "drop"]
        _download(hub, pull, is_killed=True)
        sent_share = hub.sent_bytes() / _FILE_BYTES
        hub.shutdown()
    ratio = peer_seconds / seconds
    report.print_table(
        ["outsize", "huggingface_hub", "Ratio", "Bytes sent after a 429, a drop and a kill"],
        [[f"{seconds:.1f} s", f"{peer_seconds:.1f} s", f"{ratio:.1f}x", f"{sent_share:.2f}x"]],
    )
    report.exit_with([ratio >= _TARGET_RATIO])


if __name__ == "__main__":
    main()
