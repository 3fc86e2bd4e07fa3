"""Lists the models that are on this machine, in every store that outsize knows, and frees them."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import scan_cache_dir

from outsize.checkpoint import ollama
from outsize.checkpoint.gguf import file_selection
from outsize.checkpoint.hub_address import HubAddress
from outsize.checkpoint.hub_cache import CachedRepo
from outsize.checkpoint.prompt_cache_dir import PromptCacheDir
from outsize.checkpoint.quantizer.cache_dir import QuantCacheDir
from outsize.errors import InputError
from outsize.utils.reporter import Reporter

_STAT_BLOCK_BYTES = 512


@dataclass(frozen=True)
class StoredModel:
    """Something that takes disk space, under the name that a command takes for it."""

    name: str
    bytes: int
    store: str
    """It is "hub", "ollama" or "outsize"."""
    note: str = ""


class ModelStore:
    """The hub's download cache, Ollama's store, and our own caches under `scratch`."""

    def __init__(self, hub_root: Path, scratch: Path) -> None:
        self._hub_root = hub_root
        self._quantized = QuantCacheDir(scratch)
        self._prompts = PromptCacheDir(scratch)

    def models(self) -> list[StoredModel]:
        """Return everything that is stored, store by store."""
        models = [_describe_repo(repo) for repo in CachedRepo.all_in(self._hub_root)]
        for model in ollama.list_models():
            models.append(StoredModel(model.name, model.size_bytes, "ollama"))
        for entry in self._quantized.entries():
            note = entry.problem or f"{entry.quantize} copy of {entry.model}"
            models.append(StoredModel(entry.name, entry.bytes, "outsize", note))
        if prompts_bytes := self._prompts.disk_bytes():
            name = self._prompts.folder.name
            models.append(StoredModel(name, prompts_bytes, "outsize", "computed prompts"))
        return models

    def find_removable(self, name: str) -> StoredModel:
        """Return what `name` stands for: a listed model, or one GGUF as in `org/repo:Q4_K_M`."""
        if name.startswith(ollama.PREFIX):
            ollama_name = name.removeprefix(ollama.PREFIX)
            raise InputError(f"{name} is Ollama's own. Remove it with `ollama rm {ollama_name}`.")
        models = {model.name: model for model in self.models()}
        if name in models:
            return models[name]
        address = HubAddress.parse(name)
        if address is None or address.repo not in models:
            raise InputError(
                f"{name} is not stored on this machine. Give a name that `outsize models` lists."
            )
        if address.name != address.repo:
            raise InputError(f"Revisions share their files, so remove all of {address.repo}.")
        if not address.tag:
            return models[address.repo]
        contents = {path.resolve() for path in self._gguf_links(address)}
        return StoredModel(address.tagged_name, sum(map(_disk_bytes, contents)), "hub")

    def remove(self, model: StoredModel, reporter: Reporter) -> None:
        """Delete a model that `find_removable` has returned."""
        if model.store == "outsize" and model.name == self._prompts.folder.name:
            self._prompts.clear()
            return
        if model.store == "outsize":
            with self._quantized.locked(reporter):
                (self._quantized.folder / model.name).unlink(missing_ok=True)
            return
        address = HubAddress.parse(model.name) or HubAddress(model.name)
        repo = CachedRepo(self._hub_root, address.repo)
        if address.tag:
            self._delete_files(repo, self._gguf_links(address))
        else:
            self._delete_files(repo, _snapshot_files(repo))
            shutil.rmtree(repo.folder)

    def _gguf_links(self, address: HubAddress) -> list[Path]:
        """Return the files of one GGUF model, in every snapshot that has them."""
        repo = CachedRepo(self._hub_root, address.repo)
        chosen = file_selection.choose_files(address.repo, _file_names(repo), address.tag)
        return [path for name in chosen for path in _copies(repo, name)]

    def _delete_files(self, repo: CachedRepo, paths: list[Path]) -> None:
        """Delete files through the hub's client, which knows the blobs that repositories share."""
        cache = scan_cache_dir(self._hub_root)
        root = self._hub_root.resolve()
        wanted = {root / path.relative_to(self._hub_root) for path in paths}
        revisions = [revision for each in cache.repos for revision in each.revisions]
        files = [file for each in revisions for file in each.files if file.file_path in wanted]
        cache.delete_files(*files).execute()
        for path in paths:  # The client passes over a repository that it finds damaged.
            if path.resolve().is_relative_to(repo.folder.resolve()):
                path.resolve().unlink(missing_ok=True)
            path.unlink(missing_ok=True)


def _snapshot_files(repo: CachedRepo) -> list[Path]:
    return [path for path in repo.folder.glob("snapshots/*/**/*") if path.is_file()]


def _file_names(repo: CachedRepo) -> set[str]:
    """Return the names of the files that any snapshot has."""
    commits = [path.name for path in repo.folder.glob("snapshots/*")]
    return {name for commit in commits for name in repo.cached_names(commit)}


def _copies(repo: CachedRepo, name: str) -> list[Path]:
    paths = [snapshot / name for snapshot in repo.folder.glob("snapshots/*")]
    return [path for path in paths if path.is_file()]


def _describe_repo(repo: CachedRepo) -> StoredModel:
    blobs = list(repo.folder.glob("blobs/*"))
    contents = {path.resolve() for path in [*blobs, *_snapshot_files(repo)]}
    names = _file_names(repo)
    notes = file_selection.model_tags(names)
    if any(path.suffix in (".outsize", ".incomplete") for path in blobs):
        notes.append("unfinished download")
    elif not notes and not file_selection.has_other_weights(names):
        notes.append("no weights")
    return StoredModel(repo.repo, sum(map(_disk_bytes, contents)), "hub", ", ".join(notes))


def _disk_bytes(path: Path) -> int:
    """Return a file's size, less the holes of an unfinished download."""
    with suppress(FileNotFoundError):
        status = path.stat()
        if path.suffix == ".outsize" and hasattr(status, "st_blocks"):
            return min(status.st_size, status.st_blocks * _STAT_BLOCK_BYTES)
        return status.st_size
    return 0
