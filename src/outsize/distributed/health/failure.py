"""Why a job ended, and how each node comes to print that just once. Imports no torch."""

import contextlib
import json
import os
import socket
import sys
import tempfile
import time
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from traceback import format_exception
from typing import Literal, Self

from outsize.distributed.rank_info import RankInfo
from outsize.errors import OutsizeError, ReportedElsewhere, first_line

INTERRUPTED_EXIT_CODE = 130
SUPERVISOR_PIPE_VARIABLE = "OUTSIZE_SUPERVISOR_PIPE"  # It holds "descriptor:inode".

_MAX_TRACEBACK_CHARACTERS = 20_000
_STDERR = 2
_SHOW_CURSOR_AND_CLEAR_LINE = "\x1b[?25h\r\x1b[K"
_TIMESTAMP_BYTES = 20

FailureKind = Literal[
    "raised",  # The rank raised an exception.
    "lost",  # Its process ended without reporting anything.
    "silent",  # Its heartbeats stopped.
    "stuck",  # It sends heartbeats, but makes no progress.
    "orphaned",  # Its launcher was killed.
    "late",  # The ranks did not all connect in time.
]


@dataclass(frozen=True)
class Failure:
    """What went wrong on one rank."""

    kind: FailureKind
    rank: int
    cause: str
    """The end of the error message. It is empty when nothing should be printed."""
    exit_code: int = 1
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    traceback: str = ""
    """It is set only for an unexpected exception."""
    shared: bool = False
    """Whether the cause is the whole job's, so that naming one rank would mislead."""
    phase: str = ""

    @classmethod
    def from_exception(cls, error: BaseException, rank: int) -> Self:
        """Describe an exception that was raised in this process."""
        if isinstance(error, ReportedElsewhere):
            return cls("raised", rank, cause="", exit_code=error.exit_code)
        if isinstance(error, OutsizeError):
            return cls("raised", rank, cause=str(error), exit_code=error.exit_code)
        if isinstance(error, KeyboardInterrupt):
            return cls("raised", rank, cause="", exit_code=INTERRUPTED_EXIT_CODE)
        if isinstance(error, SystemExit) and isinstance(error.code, int):
            cause = "" if error.code == INTERRUPTED_EXIT_CODE else f"exit code {error.code}"
            return cls("raised", rank, cause=cause, exit_code=error.code)
        cause = f"{type(error).__name__}: {first_line(error)}"
        traceback = "".join(format_exception(error))[-_MAX_TRACEBACK_CHARACTERS:]
        return cls("raised", rank, cause=cause, traceback=traceback)

    @property
    def message(self) -> str:
        """The error message, such as "rank 1 on gpu07, while loading, was killed by SIGKILL."."""
        if self.shared:
            return self.cause
        subject = f"rank {self.rank} on {self.host}"
        if self.phase:
            subject += f", while {self.phase},"
        if self.kind == "raised":
            return f"{subject} failed: {self.cause}"
        return f"{subject} {self.cause}"

    def show(self) -> None:
        """Print the failure in one write, bypassing `sys.stderr`, which a stuck thread may lock."""
        text = ""
        if os.isatty(_STDERR):  # A progress bar may have hidden the cursor.
            text += _SHOW_CURSOR_AND_CLEAR_LINE
        if self.cause:
            text += f"{self.traceback}error: {self.message}\n"
        with contextlib.suppress(OSError):
            os.write(_STDERR, text.encode(errors="replace"))


def tell_supervisor(failure: Failure | None) -> bool:
    """Report a failure to the outsize process that started this rank, or with None, that it joins.

    Return False if no such process is listening.
    """
    if sys.platform == "win32" or SUPERVISOR_PIPE_VARIABLE not in os.environ:
        return False
    fields = asdict(failure) if failure else None
    try:
        descriptor, inode = map(int, os.environ[SUPERVISOR_PIPE_VARIABLE].split(":"))
        if os.fstat(descriptor).st_ino != inode:
            return False  # A rank's own child inherits the variable, but not the pipe.
        with open(descriptor, "w", closefd=False) as pipe:
            pipe.write(json.dumps(fields) + "\n")
    except (OSError, ValueError):
        return False
    return True


def show_once_per_node(failure: Failure, rank_info: RankInfo, since: float) -> None:
    """Print a failure, unless a rank of this node has printed one after the time `since`.

    No rank is appointed to do it, as that might be the dead one. Instead they take turns at a file
    that holds the time of the last printing. If that file fails, twice is better than never.
    """
    if sys.platform == "win32" or rank_info.local_size == 1:
        failure.show()
        return
    import fcntl

    try:
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        descriptor = os.open(_timestamp_path(rank_info), flags, 0o600)
    except OSError:
        failure.show()
        return
    try:
        with contextlib.suppress(OSError, ValueError):  # A new file holds no time.
            # Waiting here also keeps the other ranks alive: torchrun ends all when one exits.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            last_shown_time = float(os.read(descriptor, _TIMESTAMP_BYTES))
            if since <= last_shown_time <= time.time():
                return
        failure.show()
        with contextlib.suppress(OSError):
            os.pwrite(descriptor, f"{time.time():{_TIMESTAMP_BYTES}.6f}".encode(), 0)
    finally:
        os.close(descriptor)


def _timestamp_path(rank_info: RankInfo) -> Path:
    """Return a path that is the same for the ranks of one job on one node."""
    job = f"{rank_info.address} {rank_info.port} {rank_info.node}"
    identity = f"{os.getuid()} {socket.gethostname()} {job}"
    return Path(tempfile.gettempdir(), f"outsize-failed-{zlib.crc32(identity.encode()):08x}")
