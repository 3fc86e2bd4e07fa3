"""A checkpoint on the Hugging Face hub, kept in the same cache that transformers uses.

In that cache, a repository has `blobs/` with the files' contents, `snapshots/COMMIT/` with links to
them under their own names, and `refs/main` with the newest commit.
"""

import fnmatch
import os
import re
import shutil
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import httpx2
from filelock import FileLock, Timeout
from huggingface_hub import HfApi, constants, errors

from outsize.checkpoint.quant_formats.methods import SETTINGS_FILES
from outsize.checkpoint.remote_file import TIMEOUT_SECONDS, RemoteFile
from outsize.checkpoint.source import TOKENIZER_FILES, CheckpointSource
from outsize.errors import BudgetError, InputError, OutsizeError, first_line
from outsize.utils.reporter import Advance, Reporter
from outsize.utils.units import MiB, format_size

_TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
    *SETTINGS_FILES,
    *TOKENIZER_FILES,
)
_SPARE_DISK_BYTES = 64 * MiB
_LOOKUP_THREADS = 4
_LISTING_TIMEOUT_SECONDS = TIMEOUT_SECONDS / 2
_CACHED_LISTING_TIMEOUT_SECONDS = TIMEOUT_SECONDS / 6
"""The hub gets less time to answer when the cache can answer instead."""
_QUIET_WAIT_SECONDS = 1
"""How long to wait for a lock before saying so."""
_STALLED_SECONDS = 60
"""How long a lock's holder may download nothing."""


class HubSource(CheckpointSource):
    """A repository on the hub. Until `download` is called, its weight files are read by range."""

    def __init__(self, repo: str, cache: Path, reporter: Reporter) -> None:
        self._repo_folder = cache / f"models--{repo.replace('/', '--')}"
        self._main_ref = self._repo_folder / "refs" / "main"
        self._reporter = reporter
        self._remote_files: dict[str, RemoteFile] = {}
        self._chosen_files: list[str] = []
        self._commit, self._file_names = self._list_files(repo)
        super().__init__(repo, self._repo_folder / "snapshots" / self._commit)

    def _list_files(self, repo: str) -> tuple[str, set[str]]:
        """Return the newest commit and its files or, with no answer from the hub, the cache's."""
        is_cached = self._main_ref.exists()
        timeout = _CACHED_LISTING_TIMEOUT_SECONDS if is_cached else _LISTING_TIMEOUT_SECONDS
        try:
            return _list_files_on_hub(repo, timeout)
        except InputError:
            snapshot = self._cached_snapshot()
            if snapshot is None:
                raise
            names = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")}
            return snapshot.name, names

    def _cached_snapshot(self) -> Path | None:
        if not self._main_ref.exists():
            return None
        snapshot = self._repo_folder / "snapshots" / self._main_ref.read_text().strip()
        return snapshot if snapshot.is_dir() else None

    def fetch_text_files(self) -> None:
        """Download the config, the tokenizer and the other small files that describe the model."""
        top_level = [name for name in self._file_names if "/" not in name]
        names = []
        for pattern in _TEXT_FILES:
            names += fnmatch.filter(top_level, pattern)
        self._create_snapshot(names)

    def choose_weight_files(self, names: Collection[str]) -> None:
        """Make these the weight files, for a format such as GGUF that needs no text files."""
        self._chosen_files = list(names)
        self._create_snapshot([])

    def _create_snapshot(self, names: Collection[str]) -> None:
        """Make this commit's folder with these files in it, and record it as the newest."""
        with self._explain_write_errors():
            self.path.mkdir(parents=True, exist_ok=True)
            for file in self._missing_files(names):
                self._fetch(file, advance=lambda num_bytes: None)
            if not self._main_ref.exists() or self._main_ref.read_text() != self._commit:
                self._main_ref.parent.mkdir(exist_ok=True)
                self._main_ref.write_text(self._commit)

    def names(self) -> Collection[str]:
        """Return the names of all the repository's files, downloaded or not."""
        return self._file_names

    def weight_files(self) -> list[str]:
        """Return the names of the files that hold the weights."""
        return self._chosen_files or super().weight_files()

    def open_file(self, name: str) -> IO[bytes]:
        """Open a file in the cache or, if it is not there, on the hub."""
        missing = self._missing_files([name])
        if missing:
            return missing[0].open()
        return super().open_file(name)

    def download_bytes(self) -> int:
        """Return how much of the weight files is still to be downloaded."""
        missing = self._missing_files(self.weight_files())
        return sum(file.num_bytes - self._downloaded_bytes(file) for file in missing)

    def check_space(self) -> None:
        """Raise `BudgetError` if the cache's disk has no room for the download."""
        download_bytes = self.download_bytes()
        needed_bytes = download_bytes + _SPARE_DISK_BYTES
        free_bytes = shutil.disk_usage(self._repo_folder).free
        if download_bytes and needed_bytes > free_bytes:
            raise BudgetError(
                f"{self.name} needs {format_size(needed_bytes)} of disk for its download; "
                f"{self._repo_folder.parent} has {format_size(free_bytes)} free. "
                "Free some, or choose another --download-dir."
            )

    def download(self) -> bool:
        """Download the weight files that the cache lacks. Return whether there were any."""
        missing = self._missing_files(self.weight_files())
        if not missing:
            return False
        with (
            self._explain_write_errors(),
            self._reporter.progress("Downloading", self.download_bytes()) as advance,
        ):
            for file in missing:
                self._fetch(file, advance)
        return True

    def _missing_files(self, names: Collection[str]) -> list[RemoteFile]:
        """Return those of the named files that the snapshot lacks. Each is looked up only once."""

        def look_up(name: str) -> RemoteFile:
            return RemoteFile.find(self.name, self._commit, name)

        missing = [name for name in names if not (self.path / name).exists()]
        unknown = [name for name in missing if name not in self._remote_files]
        with _explain_hub_errors(self.name), ThreadPoolExecutor(_LOOKUP_THREADS) as pool:
            for file in pool.map(look_up, unknown):
                self._remote_files[file.name] = file
        return [self._remote_files[name] for name in missing]

    def _blob_path(self, file: RemoteFile) -> Path:
        return self._repo_folder / "blobs" / file.etag

    def _partial_path(self, file: RemoteFile) -> Path:
        return self._repo_folder / "blobs" / f"{file.etag}.incomplete"

    def _downloaded_bytes(self, file: RemoteFile) -> int:
        for path in (self._partial_path(file), self._blob_path(file)):
            if path.exists():
                return min(path.stat().st_size, file.num_bytes)
        return 0

    def _fetch(self, file: RemoteFile, advance: Advance) -> None:
        """Download a file's blob unless the cache has it, and link it into the snapshot."""
        blob = self._blob_path(file)
        link = self.path / file.name
        blob.parent.mkdir(exist_ok=True)
        link.parent.mkdir(parents=True, exist_ok=True)
        with self._locked(file):
            if link.exists():  # Another process has fetched it.
                return
            if not blob.exists():
                partial = self._partial_path(file)
                file.download(partial, advance)
                partial.replace(blob)
            link.unlink(missing_ok=True)
            try:
                link.symlink_to(os.path.relpath(blob, link.parent))
            except OSError:  # Windows allows links only in developer mode.
                blob.replace(link)

    @contextmanager
    def _locked(self, file: RemoteFile) -> Iterator[None]:
        """Hold the lock that the hub's own client would take for this file."""
        lock_folder = self._repo_folder.parent / ".locks" / self._repo_folder.name
        lock_folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(lock_folder / f"{file.etag}.lock")
        if not _try_acquire(lock, _QUIET_WAIT_SECONDS):
            self._wait_for_other_process(lock, file)
        try:
            yield
        finally:
            lock.release()

    def _wait_for_other_process(self, lock: FileLock, file: RemoteFile) -> None:
        """Acquire a lock that another process holds, waiting only while its download grows."""
        seen_bytes = self._bytes_in_any_blob(file)
        self._reporter.warn(f"Waiting for another process that is downloading {file.name}.")
        while not _try_acquire(lock, _STALLED_SECONDS):
            current_bytes = self._bytes_in_any_blob(file)
            if current_bytes == seen_bytes:
                raise OutsizeError(
                    f"Another process holds {lock.lock_file}, and has stalled. End it."
                )
            seen_bytes = current_bytes

    def _bytes_in_any_blob(self, file: RemoteFile) -> int:
        """Return how much of a file is on disk, under whatever suffix a client has given it."""
        return sum(path.stat().st_size for path in self._repo_folder.glob(f"blobs/{file.etag}*"))

    @contextmanager
    def _explain_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"Cannot write to {self._repo_folder.parent}: {error.strerror}. "
                "Choose another --download-dir, or mend that and run the command again to resume."
            ) from None


def _try_acquire(lock: FileLock, timeout_seconds: float) -> bool:
    try:
        lock.acquire(timeout=timeout_seconds)
    except Timeout:
        return False
    return True


def _list_files_on_hub(repo: str, timeout_seconds: float) -> tuple[str, set[str]]:
    """Return a repository's newest commit, and the names of its files."""
    with _explain_hub_errors(repo):
        info = HfApi().model_info(repo, timeout=timeout_seconds)
    if not re.fullmatch(r"\w+", info.sha or ""):
        raise InputError(f"The hub named no commit for {repo}. Is HF_ENDPOINT right?")
    return str(info.sha), {file.rfilename for file in info.siblings or []}


@contextmanager
def _explain_hub_errors(repo: str) -> Iterator[None]:
    """Turn the errors of the hub's client into `InputError`s that say what to do."""
    try:
        yield
    except errors.GatedRepoError:
        raise InputError(
            f"{repo} is gated. Ask for access at {constants.ENDPOINT}/{repo}, "
            "then run `hf auth login`."
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"{repo} is not a folder here, and the hub has no such model. "
            "Check the spelling, or run `hf auth login` if it is private."
        ) from None
    except errors.OfflineModeIsEnabled:
        raise InputError(
            f"{repo} is not a folder here or in the download cache, and HF_HUB_OFFLINE is set."
        ) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        raise InputError(
            f"{repo} is not a folder here, and the hub answered {status} for it. "
            "Check the spelling, or run `hf auth login` if it is private or gated."
        ) from None
    except httpx2.HTTPError as error:
        raise InputError(
            f"{repo} is not a folder here or in the download cache, and {constants.ENDPOINT} "
            f"cannot be reached ({first_line(error)}). Check the network."
        ) from None
