"""The file that holds the master weights and moments whose tier is the disk.

It has the layout of a checkpoint's state file, so saving can be a rename. The renamed file is then
only read, and the next update moves the state, piece by piece, into a new one.
"""

from contextlib import suppress
from pathlib import Path

from outsize.checkpoint.scratch_file import ScratchFile

WORKING_FILE = "working.bin"


class StateFile:
    """The current state file, and the one before it while pieces may still be read from that.

    With a `working_folder` the file is made there, with a name, so that it can be renamed into a
    checkpoint. Otherwise it is a nameless file in `scratch_folder`.
    """

    def __init__(self, num_bytes: int, scratch_folder: Path, working_folder: Path | None) -> None:
        self._num_bytes = num_bytes
        self._scratch_folder = scratch_folder
        self._working_folder = working_folder
        self._current: ScratchFile | None = None
        self._renamed: ScratchFile | None = None

    def open(self) -> ScratchFile:
        """Return the current file, which is created if there is none."""
        if self._current is None:
            folder = self._working_folder or self._scratch_folder
            name = WORKING_FILE if self._working_folder else None
            self._current = ScratchFile(folder, self._num_bytes, name=name)
        return self._current

    def is_current(self, file: ScratchFile) -> bool:
        """Return whether `file` is the one that updates are written to."""
        return file is self._current

    @property
    def needs_successor(self) -> bool:
        """Return whether the file has become a checkpoint, and no new one has been opened."""
        return self._renamed is not None and self._current is None

    def begin_saving(self, path: Path) -> ScratchFile:
        """Return the file that will become `path`: the current one, if a rename can move it."""
        if self._current and self._working_folder:
            is_same_disk = self._working_folder.stat().st_dev == path.parent.stat().st_dev
            if is_same_disk:
                return self._current
        return ScratchFile(path.parent, self._num_bytes, name=path.name)

    def end_saving(self, file: ScratchFile, path: Path) -> None:
        """Put the file from `begin_saving` safely on disk at `path`, once it has every piece."""
        file.flush()
        if not self.is_current(file):
            file.close()
            return
        assert file.location
        file.location.replace(path)
        self._close_renamed()
        self._renamed = file
        self._current = None

    def _close_renamed(self) -> None:
        renamed = self._renamed
        self._renamed = None
        if renamed:
            renamed.close()

    def disk_bytes(self) -> int:
        """Return the disk space that the current file takes."""
        return self._current.disk_bytes() if self._current else 0

    def close(self) -> None:
        """Close the files, and remove the current one."""
        self._close_renamed()
        if self._current is None:
            return
        self._current.close()
        if self._current.location:
            with suppress(OSError):
                self._current.location.unlink()
