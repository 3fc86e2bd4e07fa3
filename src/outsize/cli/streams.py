"""Makes the standard streams safe to use when they are closed, full or left unread."""

import io
import os
import struct
import sys
from typing import TYPE_CHECKING, TextIO

from outsize.errors import OutsizeError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class OutputError(OutsizeError):
    """Standard output cannot be written to."""


class _OutputFile(io.FileIO):
    """Standard output. A failure to write ends the command with a message."""

    def write(self, data: "ReadableBuffer") -> int:
        try:
            return super().write(data)
        except BrokenPipeError:  # The reader has seen enough, as `head` has, and needs no message.
            raise
        except OSError as error:
            reason = "it is closed" if sys.__stdout__ is None else error.strerror
            raise OutputError(f"Cannot write to standard output: {reason}.") from None


class _LogFile(io.FileIO):
    """Standard error. A job goes on if its progress cannot be shown."""

    def write(self, data: "ReadableBuffer") -> int:
        try:
            return super().write(data)
        except OSError:
            return memoryview(data).nbytes


def guard_streams() -> None:
    """Set up standard output and error. Streams that a caller has redirected stay as they are."""
    for descriptor, stream in enumerate((sys.stdin, sys.stdout, sys.stderr)):
        if stream is None:
            # Otherwise the next file to be opened would get this number. Writes to it still fail.
            os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)
    if sys.stdout is sys.__stdout__:
        sys.stdout = _reopen(sys.stdout, _OutputFile(1, "w", closefd=False), "replace")
    if sys.stderr is sys.__stderr__:
        sys.stderr = _reopen(sys.stderr, _LogFile(2, "w", closefd=False), "backslashreplace")


def _reopen(stream: TextIO | None, file: io.FileIO, errors: str) -> TextIO:
    if isinstance(stream, io.TextIOWrapper) and sys.platform == "win32" and file.isatty():
        stream.reconfigure(errors=errors)  # A Windows console is no plain file.
        return stream
    encoding = stream.encoding if stream else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(file), encoding, errors, line_buffering=True)


def is_interactive() -> bool:
    """Return whether standard input is a terminal."""
    return sys.stdin is not None and sys.stdin.isatty()


def has_waiting_input() -> bool:
    """Return whether a pipe or a file on standard input has bytes. It never reads or waits."""
    if sys.platform == "win32" or sys.stdin is None or is_interactive():
        return False
    import fcntl
    import termios

    try:
        [num_bytes] = struct.unpack("i", fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    except OSError:  # It is a device, such as /dev/null.
        return False
    return bool(num_bytes > 0)
