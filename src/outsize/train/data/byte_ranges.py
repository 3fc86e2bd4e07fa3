"""Finds the places at which a UTF-8 file can be cut, so that a range of it can be read alone."""

import io
import re
from typing import IO

from outsize.utils.units import KiB

_SEARCH_BYTES = 8 * KiB
_COUNT_BYTES = 64 * KiB
_LINE_END = re.compile(rb"[\r\n]")
_SPACE_BETWEEN_WORDS = re.compile(rb"(?<=\S) \S")
# A cut before a line feed could split a CR LF, and one before a continuation byte a character.
_CHARACTER_START = re.compile(rb"[^\n\x80-\xbf]")


class BoundedReader:
    """Reads a file from its current position, as if it ended at byte `stop`."""

    def __init__(self, file: IO[bytes], stop: int) -> None:
        self._file = file
        self._stop = stop

    def read(self, num_bytes: int) -> bytes:
        """Return up to `num_bytes`, and nothing once the stop is reached."""
        return self._file.read(min(num_bytes, self._stop - self._file.tell()))


def next_word_boundary(file: IO[bytes], offset: int) -> int:
    """Return the offset of the next space between words or, with none near, of a character."""
    file.seek(offset)
    data = file.read(_SEARCH_BYTES)
    boundary = _SPACE_BETWEEN_WORDS.search(data) or _CHARACTER_START.search(data)
    return offset + (boundary.start() if boundary else len(data))


def next_line_start(file: IO[bytes], offset: int, limit: int) -> int:
    """Return where the first line at or after `offset` starts. The search gives up at `limit`."""
    # Starting one byte early finds a line that starts exactly at the offset.
    for block_start in range(offset - 1, limit, _SEARCH_BYTES):
        file.seek(block_start)
        data = file.read(_SEARCH_BYTES + 1)  # The extra byte shows whether an LF follows a last CR.
        line_end = _LINE_END.search(data, 0, _SEARCH_BYTES)
        if line_end:
            newline_bytes = 2 if data.startswith(b"\r\n", line_end.start()) else 1
            return block_start + line_end.start() + newline_bytes
    return limit


def count_lines(file: IO[bytes], stop: int) -> int:
    """Count the line ends (LF, CR or CR LF) from the current position up to byte `stop`."""
    reader = BoundedReader(file, stop)
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    num_lines = 0
    while data := reader.read(_COUNT_BYTES):
        # Latin-1 takes any bytes, and leaves the line ends as they are.
        num_lines += newlines.decode(data.decode("latin-1")).count("\n")
    return num_lines + newlines.decode("", final=True).count("\n")
