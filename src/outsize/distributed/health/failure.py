"""Why a job ended, and how each node comes to say so once."""

import contextlib
import json
import os
import socket
import sys
import tempfile
import time
import traceback
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from outsize.distributed.rank_info import RankInfo
from outsize.errors import OutsizeError, ReportedElsewhere, first_line

INTERRUPTED = 130
SUPERVISOR_PIPE = "OUTSIZE_SUPERVISOR_PIPE"

Kind = Literal["raised", "lost", "silent", "stuck", "orphaned", "late"]


@dataclass(frozen=True)
class Failure:
    kind: Kind
    rank: int
    cause: str  # empty when there is nothing to say
    exit_code: int = 1
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    trace: str = ""
    shared: bool = False  # the cause is the whole job's, so naming one rank would mislead
    phase: str = ""

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        if isinstance(error, OutsizeError):
            return cls(
                "raised",
                rank,
                "" if isinstance(error, ReportedElsewhere) else str(error),
                error.exit_code,
            )
        if isinstance(error, KeyboardInterrupt):
            return cls("raised", rank, "", INTERRUPTED)
        if isinstance(error, SystemExit) and isinstance(error.code, int):
            return cls(
                "raised",
                rank,
                "" if error.code == INTERRUPTED else f"exit code {error.code}",
                error.code,
            )
        trace = "".join(traceback.format_exception(error))[-20_000:]
        return cls("raised", rank, f"{type(error).__name__}: {first_line(error)}", trace=trace)

    @property
    def message(self) -> str:
        if self.shared:
            return self.cause
        who = f"rank {self.rank} on {self.host}" + f", while {self.phase}," * bool(self.phase)
        return f"{who} {'failed: ' if self.kind == 'raised' else ''}{self.cause}"

    def show(self) -> None:
        """In one write, past `sys.stderr`, whose lock a stuck thread may hold."""
        clear = (
            "\x1b[?25h\r\x1b[K" if os.isatty(2) else ""
        )  # a progress bar may have hidden the cursor
        text = f"{self.trace}error: {self.message}\n" if self.cause else ""
        with contextlib.suppress(OSError):
            os.write(2, (clear + text).encode(errors="replace"))


def tell_supervisor(failure: Failure | None) -> bool:
    """None says that this rank is joining. False when no supervisor of ours is listening."""
    if sys.platform == "win32" or SUPERVISOR_PIPE not in os.environ:
        return False
    with contextlib.suppress(OSError, ValueError):
        descriptor, inode = map(int, os.environ[SUPERVISOR_PIPE].split(":"))
        if (
            os.fstat(descriptor).st_ino == inode
        ):  # a rank's child inherits the variable, but not the pipe
            with open(descriptor, "w", closefd=False) as pipe:
                pipe.write(json.dumps(failure and asdict(failure)) + "\n")
            return True
    return False


def show_once(failure: Failure, place: RankInfo, since: float) -> None:
    """Shows it unless a rank of this node has done so after `since`. No rank is chosen, as it might be the dead one."""
    with contextlib.ExitStack() as stack:
        note = None
        if sys.platform != "win32" and place.local_size > 1:
            import fcntl

            node = zlib.crc32(
                f"{os.getuid()} {socket.gethostname()} {place.address} {place.port} {place.node}".encode()
            )
            with contextlib.suppress(OSError, ValueError):  # twice is better than never
                path = Path(tempfile.gettempdir(), f"outsize-failed-{node:08x}")
                note = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                stack.callback(os.close, note)
                fcntl.flock(
                    note, fcntl.LOCK_EX
                )  # also keeps the others alive: torchrun ends all when one exits
                if since <= float(os.read(note, 20)) <= time.time():
                    return
        failure.show()
        if note is not None:
            with contextlib.suppress(OSError):
                os.pwrite(note, f"{time.time():20.6f}".encode(), 0)
