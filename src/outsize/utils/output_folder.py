"""Claims a folder for a job's output, so that it overwrites no user's files and no other job's."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from outsize.errors import InputError

# Systems and tools leave these behind, so a folder with nothing else is as good as empty.
_IGNORED_NAMES = frozenset({".DS_Store", "lost+found", ".gitkeep"})


def list_contents(folder: Path, ignored: Collection[str]) -> list[str]:
    """Return the sorted names in `folder`, or none if it does not exist.

    `ignored` names the job's own working files, which do not count as contents.
    """
    try:
        names = {path.name for path in folder.iterdir()}
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(
            f"Cannot use {folder} for the output: {error.strerror}. Choose an empty or new folder."
        ) from None
    return sorted(names.difference(_IGNORED_NAMES, ignored))


def require_empty(folder: Path, contents: list[str]) -> None:
    """Raise `InputError` if `list_contents` found anything in `folder`."""
    if contents:
        raise InputError(
            f"{folder} holds something else ({contents[0]}). Choose an empty or new folder."
        )


@contextmanager
def preparing(folder: Path) -> Iterator[None]:
    """Report a failure to set up the output in `folder` as a bad choice of folder."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another folder for the output."
        ) from None


@contextmanager
def lock_folder(folder: Path, lock_path: Path, activity: str) -> Iterator[None]:
    """Keep other processes from claiming `folder` until the block ends. This never waits.

    The folder of `lock_path` is created if it is missing. `activity`, such as "training", is for
    the error that the second process gets.
    """
    with preparing(folder):
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(lock_path, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"Another process is {activity} into {folder}.") from None
    try:
        yield
    finally:
        lock.release()
