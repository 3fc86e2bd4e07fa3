"""A checkpoint on the Hugging Face hub, kept in the cache that transformers uses too."""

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

_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
    *SETTINGS_FILES,
    *TOKENIZER_FILES,
)
_SPARE_DISK_BYTES = 64 * MiB
_STALLED_SECONDS = 60


class HubSource(CheckpointSource):
    """Until `download`, weight files are read by range."""

    def __init__(self, repo: str, cache: Path, reporter: Reporter) -> None:
        self._root = cache / f"models--{repo.replace('/', '--')}"
        self._reporter = reporter
        self._remote: dict[str, RemoteFile] = {}
        self._kept_to: list[str] = []
        self._commit, self._listing = self._find(repo)
        super().__init__(repo, self._root / "snapshots" / self._commit)

    def fetch_text_files(self) -> None:
        """The config and the tokenizer."""
        self._start(
            [
                name
                for each in _SMALL_FILES
                for name in fnmatch.filter(self._listing, each)
                if "/" not in name
            ]
        )

    def keep_to(self, names: Collection[str]) -> None:
        """Makes these the weight files, for a format that needs no others."""
        self._kept_to = list(names)
        self._start([])

    def weight_files(self) -> list[str]:
        return self._kept_to or super().weight_files()

    def _start(self, small: Collection[str]) -> None:
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            for file in self._absent(small):
                self._fetch(file, lambda amount: None)
            main = self._root / "refs" / "main"
            if not main.exists() or main.read_text() != self._commit:
                main.parent.mkdir(exist_ok=True)
                main.write_text(self._commit)

    def _find(self, repo: str) -> tuple[str, set[str]]:
        """The newest commit and its files or, with no hub, what the cache has."""
        main = self._root / "refs" / "main"
        try:
            with _hub_errors(repo):
                info = HfApi().model_info(
                    repo, timeout=TIMEOUT_SECONDS / (6 if main.exists() else 2)
                )
                if not re.fullmatch(r"\w+", info.sha or ""):
                    raise InputError(f"The hub named no commit for {repo}. Is HF_ENDPOINT right?")
            return str(info.sha), {file.rfilename for file in info.siblings or []}
        except InputError:
            snapshot = (
                self._root / "snapshots" / main.read_text().strip() if main.exists() else None
            )
            if snapshot is None or not snapshot.is_dir():
                raise
            return snapshot.name, {
                entry.relative_to(snapshot).as_posix() for entry in snapshot.rglob("*")
            }

    def names(self) -> Collection[str]:
        return self._listing

    def _absent(self, names: Collection[str]) -> list[RemoteFile]:
        absent = [name for name in names if not (self.path / name).exists()]
        unknown = [name for name in absent if name not in self._remote]
        with _hub_errors(self.name), ThreadPoolExecutor(4) as pool:
            found = pool.map(lambda name: RemoteFile.find(self.name, self._commit, name), unknown)
            self._remote.update(zip(unknown, found, strict=True))
        return [self._remote[name] for name in absent]

    def _open(self, name: str) -> IO[bytes]:
        absent = self._absent([name])
        return absent[0].open() if absent else super()._open(name)

    def _blob(self, file: RemoteFile, suffix: str = "") -> Path:
        return self._root / "blobs" / (file.etag + suffix)

    def _fetched_bytes(self, file: RemoteFile) -> int:
        for path in (self._blob(file, ".incomplete"), self._blob(file)):
            if path.exists():
                return min(path.stat().st_size, file.num_bytes)
        return 0

    def download_bytes(self) -> int:
        return sum(
            file.num_bytes - self._fetched_bytes(file) for file in self._absent(self.weight_files())
        )

    def check_space(self) -> None:
        needed_bytes, free_bytes = self.download_bytes(), shutil.disk_usage(self._root).free
        if needed_bytes and needed_bytes + _SPARE_DISK_BYTES > free_bytes:
            raise BudgetError(
                f"{self.name} needs {format_size(needed_bytes + _SPARE_DISK_BYTES)} of disk for its download; "
                f"{self._root.parent} has {format_size(free_bytes)} free. Free some, or choose another --download-dir."
            )

    def download(self) -> bool:
        if files := self._absent(self.weight_files()):
            with (
                self._writing(),
                self._reporter.progress("Downloading", self.download_bytes()) as advance,
            ):
                for file in files:
                    self._fetch(file, advance)
        return bool(files)

    def _fetch(self, file: RemoteFile, advance: Advance) -> None:
        blob, link = self._blob(file), self.path / file.name
        blob.parent.mkdir(exist_ok=True)
        link.parent.mkdir(parents=True, exist_ok=True)
        with self._locked(file):
            if link.exists():
                return
            if not blob.exists():
                file.download(self._blob(file, ".incomplete"), advance)
                self._blob(file, ".incomplete").replace(blob)
            link.unlink(missing_ok=True)
            try:
                link.symlink_to(os.path.relpath(blob, link.parent))
            except OSError:  # Windows allows links only in developer mode
                blob.replace(link)

    @contextmanager
    def _locked(self, file: RemoteFile) -> Iterator[None]:
        """Takes the lock that the hub's client would, waiting only while its holder makes progress."""
        lock = FileLock(self._root.parent / ".locks" / self._root.name / f"{file.etag}.lock")
        Path(lock.lock_file).parent.mkdir(parents=True, exist_ok=True)
        seen_bytes: int | None = None
        while True:
            try:
                lock.acquire(timeout=1 if seen_bytes is None else _STALLED_SECONDS)
                break
            except Timeout:
                now_bytes = sum(
                    path.stat().st_size for path in self._root.glob(f"blobs/{file.etag}*")
                )
                if seen_bytes is None:
                    self._reporter.warn(
                        f"Waiting for another process that is downloading {file.name}."
                    )
                elif now_bytes == seen_bytes:
                    raise OutsizeError(
                        f"Another process holds {lock.lock_file}, and has stalled. End it."
                    ) from None
                seen_bytes = now_bytes
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"Cannot write to {self._root.parent}: {error.strerror}. "
                "Choose another --download-dir, or mend that and run the command again to resume."
            ) from None


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise InputError(
            f"{repo} is gated. Ask for access at {constants.ENDPOINT}/{repo}, then run `hf auth login`."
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
        raise InputError(
            f"{repo} is not a folder here, and the hub answered {error.response.status_code} for it. "
            "Check the spelling, or run `hf auth login` if it is private or gated."
        ) from None
    except httpx2.HTTPError as error:
        raise InputError(
            f"{repo} is not a folder here or in the download cache, and {constants.ENDPOINT} cannot be reached "
            f"({first_line(error)}). Check the network."
        ) from None
