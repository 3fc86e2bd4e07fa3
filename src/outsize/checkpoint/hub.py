"""A checkpoint on the Hugging Face hub, kept in the same cache that transformers uses."""

import fnmatch
import os
import re
import shutil
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import IO

from filelock import FileLock, Timeout
from huggingface_hub import HfApi, ModelInfo, constants

from outsize.checkpoint.download import Download
from outsize.checkpoint.hub_cache import CachedRepo
from outsize.checkpoint.hub_requests import TIMEOUT_SECONDS, explain_hub_errors, with_retries
from outsize.checkpoint.quant_formats.methods import SETTINGS_FILES
from outsize.checkpoint.remote_file import RemoteFile
from outsize.checkpoint.source import TOKENIZER_FILES, CheckpointSource
from outsize.errors import BudgetError, InputError, OutsizeError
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
_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin")
_SPARE_DISK_BYTES = 64 * MiB
_LOOKUP_THREADS = 4
_LISTING_TIMEOUT_SECONDS = TIMEOUT_SECONDS / 2
_CACHED_LISTING_TIMEOUT_SECONDS = TIMEOUT_SECONDS / 6
"""The hub gets less time to answer when the cache can answer instead."""
_QUIET_WAIT_SECONDS = 1
"""How long to wait for a lock before saying so."""
_STALLED_SECONDS = 60
"""How long a lock's holder may download nothing."""


def list_revision(cache: CachedRepo, revision: str, reporter: Reporter) -> tuple[str, set[str]]:
    """Return the commit that a revision stands for on the hub, and the names of its files.

    If the cache could answer instead, the hub gets one short attempt.
    """
    is_offline = constants.HF_HUB_OFFLINE
    names = None if is_offline else cache.read_listing(revision)
    if names:
        return revision, names

    def ask(timeout_seconds: float) -> ModelInfo:
        named = None if revision == constants.DEFAULT_REVISION else revision
        return HfApi().model_info(cache.repo, revision=named, timeout=timeout_seconds)

    with explain_hub_errors(cache.repo, revision):
        if _has_cached_weights(cache, revision):
            info = ask(_CACHED_LISTING_TIMEOUT_SECONDS)
        else:
            info = with_retries(lambda: ask(_LISTING_TIMEOUT_SECONDS), reporter)
    if not re.fullmatch(r"\w+", info.sha or ""):
        raise InputError(f"The hub named no commit for {cache.repo}. Is HF_ENDPOINT right?")
    names = {file.rfilename for file in info.siblings or []}
    if revision == info.sha:
        cache.write_listing(revision, names)
    return str(info.sha), names


def _has_cached_weights(cache: CachedRepo, revision: str) -> bool:
    for commit in cache.commits_for(revision):
        if any(name.endswith(_WEIGHT_SUFFIXES) for name in cache.cached_names(commit)):
            return True
    return False


class HubSource(CheckpointSource):
    """One commit of a repository. Until `download` is called, its weight files are read by range.

    `revision` is the branch or tag that led to the commit, or else the commit itself.
    """

    def __init__(
        self,
        name: str,
        cache: CachedRepo,
        revision: str,
        commit: str,
        file_names: Collection[str],
        reporter: Reporter,
    ) -> None:
        super().__init__(name, cache.snapshot(commit))
        self._cache = cache
        self._revision = revision
        self._commit = commit
        self._file_names = file_names
        self._reporter = reporter
        self._remote_files: dict[str, RemoteFile] = {}
        self._chosen_files: list[str] = []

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
        """Make this commit's folder with these files in it."""
        with self._explain_write_errors():
            self.path.mkdir(parents=True, exist_ok=True)
            for file in self._missing_files(names):
                self._fetch(file, advance=lambda num_bytes: None)
            # An earlier snapshot may have the weights, so the ref leaves it only in `download`.
            if self._cache.commit_of(self._revision) is None:
                self._cache.set_commit(self._revision, self._commit)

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
        free_bytes = shutil.disk_usage(self._cache.folder).free
        if download_bytes and needed_bytes > free_bytes:
            raise BudgetError(
                f"{self.name} needs {format_size(needed_bytes)} of disk for its download; "
                f"{self._cache.root} has {format_size(free_bytes)} free. "
                "Free some, or choose another --download-dir."
            )

    def download(self) -> bool:
        """Download the weight files that the cache lacks. Return whether there were any."""
        missing = self._missing_files(self.weight_files())
        with self._explain_write_errors():
            if missing:
                with self._reporter.progress("Downloading", self.download_bytes()) as advance:
                    for file in missing:
                        self._fetch(file, advance)
            self._cache.set_commit(self._revision, self._commit)
        return bool(missing)

    def _missing_files(self, names: Collection[str]) -> list[RemoteFile]:
        """Return those of the named files that the snapshot lacks. Each is looked up only once."""

        def look_up(name: str) -> RemoteFile:
            return RemoteFile.find(self._cache.repo, self._commit, name, self._reporter)

        missing = [name for name in names if not (self.path / name).exists()]
        unknown = [name for name in missing if name not in self._remote_files]
        with (
            explain_hub_errors(self._cache.repo, self._revision),
            ThreadPoolExecutor(_LOOKUP_THREADS) as pool,
        ):
            for file in pool.map(look_up, unknown):
                self._remote_files[file.name] = file
        return [self._remote_files[name] for name in missing]

    def _downloaded_bytes(self, file: RemoteFile) -> int:
        blob = self._cache.blob(file.etag)
        return file.num_bytes if blob.exists() else Download(file, blob).done_bytes()

    def _fetch(self, file: RemoteFile, advance: Advance) -> None:
        """Download a file's blob unless the cache has it, and link it into the snapshot."""
        blob = self._cache.blob(file.etag)
        link = self.path / file.name
        blob.parent.mkdir(exist_ok=True)
        link.parent.mkdir(parents=True, exist_ok=True)
        with self._locked(file):
            if link.exists():  # Another process has fetched it.
                return
            if not blob.exists():
                Download(file, blob).complete(advance)
            link.unlink(missing_ok=True)
            try:
                link.symlink_to(os.path.relpath(blob, link.parent))
            except OSError:  # Windows allows links only in developer mode.
                blob.replace(link)

    @contextmanager
    def _locked(self, file: RemoteFile) -> Iterator[None]:
        """Hold the lock that the hub's own client would take for this file."""
        lock_path = self._cache.lock_path(file.etag)
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(lock_path)
        if not _try_acquire(lock, _QUIET_WAIT_SECONDS):
            self._wait_for_other_process(lock, file)
        try:
            yield
        finally:
            lock.release()

    def _wait_for_other_process(self, lock: FileLock, file: RemoteFile) -> None:
        """Acquire a lock that another process holds, waiting only while its download grows."""
        seen_progress = self._progress_of_others(file)
        self._reporter.warn(f"Waiting for another process that is downloading {file.name}.")
        while not _try_acquire(lock, _STALLED_SECONDS):
            progress = self._progress_of_others(file)
            if progress == seen_progress:
                raise OutsizeError(
                    f"Another process holds {lock.lock_file}, and has stalled. End it."
                )
            seen_progress = progress

    def _progress_of_others(self, file: RemoteFile) -> set[tuple[int, int]]:
        """Return the size and time of a file's partial copies, whichever client has named them."""
        progress = set()
        for path in self._cache.folder.glob(f"blobs/{file.etag}*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                progress.add((status.st_size, status.st_mtime_ns))
        return progress

    @contextmanager
    def _explain_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"Cannot write to {self._cache.root}: {error.strerror}. "
                "Choose another --download-dir, or mend that and run the command again to resume."
            ) from None


def _try_acquire(lock: FileLock, timeout_seconds: float) -> bool:
    try:
        lock.acquire(timeout=timeout_seconds)
    except Timeout:
        return False
    return True
