"""Works out which checkpoint the user means by a path or a hub id."""

import re
from contextlib import suppress
from pathlib import Path

from outsize.checkpoint import ollama
from outsize.checkpoint.gguf import file_selection
from outsize.checkpoint.gguf.source import GgufSource, HubGgufSource
from outsize.checkpoint.hub import HubSource, list_revision
from outsize.checkpoint.hub_address import HubAddress
from outsize.checkpoint.hub_cache import CachedRepo, cache_root
from outsize.checkpoint.metaseq.source import MetaseqSource, holds_metaseq
from outsize.checkpoint.ollama_source import OllamaSource
from outsize.checkpoint.source import FORMATS, CheckpointSource, refuse_other_formats
from outsize.errors import InputError
from outsize.utils.reporter import Reporter

_STANDS_FOR_ITS_FOLDER = re.compile(
    r"^(config|tokenizer|(gpt2-)?vocab|gpt2-unified)\.json$"
    r"|\.index\.json$"
    r"|-\d+-of-\d+\.(safetensors|bin)$"
)
"""A config, a tokenizer, an index or one shard is of no use without the files beside it."""


def open_source(
    model: str | Path, download_dir: str | Path | None, reporter: Reporter
) -> CheckpointSource:
    """Open the checkpoint that `model` names, without reading or downloading any weights.

    It is a folder, a file in one, `ollama:NAME:TAG` or a hub id.

    After a folder or a hub id, a tag such as `:Q4_K_M` chooses among its GGUFs. After a hub id,
    `@REVISION` names a branch, a tag or a commit.
    """
    name = str(model)
    path = Path(model).expanduser()
    if not name.strip():
        raise InputError("The model's name is empty. Give a hub id or a folder.")
    if path.is_dir():
        return _open_folder(name, path, reporter)
    if file_selection.starts_as_gguf(path):
        return _open_gguf(name, path.absolute(), reporter)
    if path.suffix == ".pt" and path.parent.is_dir():
        # It need not exist: `reshard.pt` stands for `reshard-model_part-0.pt` and the rest.
        return MetaseqSource(name, path.absolute().parent, reporter, only=path.name)
    if path.exists():
        return _open_file(name, path.absolute(), reporter)
    if isinstance(model, str) and name.lower().startswith(ollama.PREFIX):
        return OllamaSource(ollama.find_model(ollama.PREFIX + name.partition(":")[2]), reporter)
    tagged_folder = _open_tagged_folder(name, reporter)
    if tagged_folder:
        return tagged_folder

    address = None if isinstance(model, Path) else HubAddress.parse(name)
    if address is None:
        raise InputError(
            f"{name} does not exist, and is not a hub id such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    return _open_repository(address, CachedRepo(cache_root(download_dir), address.repo), reporter)


def _open_folder(name: str, path: Path, reporter: Reporter) -> CheckpointSource:
    source = CheckpointSource(name, path.absolute())
    if not file_selection.has_other_weights(source.names()):
        nested_names = file_selection.list_folder(path)
        if file_selection.has_models(nested_names):
            files = file_selection.choose_files(name, nested_names, tag=None)
            return GgufSource(name, source.path, files, reporter)
    if "config.json" not in source.names():
        unnamed = file_selection.find_by_content(name, source.path, source.names())
        if unnamed:
            return _open_gguf(name, unnamed, reporter)
    if holds_metaseq(source.names()):
        return MetaseqSource(name, source.path, reporter)
    return source


def _open_file(name: str, path: Path, reporter: Reporter) -> CheckpointSource:
    folder = path.parent
    if file_selection.is_gguf(path.name):
        return _open_gguf(name, path, reporter)
    if _STANDS_FOR_ITS_FOLDER.search(path.name):
        return CheckpointSource(name, folder)
    if path.suffix in (".safetensors", ".bin"):
        return CheckpointSource(name, folder, only=path.name)
    refuse_other_formats(name, [path.name])
    raise InputError(f"{name} is not a checkpoint. outsize reads {FORMATS}.")


def _open_gguf(name: str, path: Path, reporter: Reporter) -> GgufSource:
    folder = path.parent
    siblings = CheckpointSource(name, folder).names()
    files = file_selection.all_parts(str(folder), path.name, siblings)
    return GgufSource(name, folder, files, reporter)


def _open_tagged_folder(name: str, reporter: Reporter) -> GgufSource | None:
    """Open the GGUF that `FOLDER:TAG` chooses, or return None if `name` is not of that form."""
    folder_name, _, tag = name.rpartition(":")
    if not folder_name or not tag:
        return None
    folder = Path(folder_name).expanduser()
    if not folder.is_dir():
        return None
    files = file_selection.choose_files(folder_name, file_selection.list_folder(folder), tag)
    return GgufSource(name, folder.absolute(), files, reporter)


def _open_repository(
    address: HubAddress, cache: CachedRepo, reporter: Reporter
) -> CheckpointSource:
    """Open what the hub has now or, if that fails, what the cache has."""
    try:
        commit, names = list_revision(cache, address.revision, reporter)
    except InputError as error:
        return _open_cached(address, cache, reporter, error)
    hub = HubSource(address.name, cache, address.revision, commit, names, reporter)
    return _open_commit(address, hub, reporter)


def _open_commit(address: HubAddress, hub: HubSource, reporter: Reporter) -> CheckpointSource:
    names = hub.names()
    has_other_weights = file_selection.has_other_weights(names)
    if address.tag or (file_selection.has_models(names) and not has_other_weights):
        files = file_selection.choose_files(hub.name, names, address.tag)
        return HubGgufSource(address.tagged_name, hub, files, reporter)
    hub.fetch_text_files()
    return hub


def _open_cached(
    address: HubAddress, cache: CachedRepo, reporter: Reporter, hub_error: InputError
) -> CheckpointSource:
    """Open the newest snapshot that has the weights or, failing that, one that has a config."""
    commits = cache.commits_for(address.revision)

    def open_snapshot(commit: str) -> CheckpointSource:
        names = cache.cached_names(commit)
        hub = HubSource(address.name, cache, commit, commit, names, reporter)
        return _open_commit(address, hub, reporter)

    for commit in commits:
        with suppress(InputError):
            source = open_snapshot(commit)
            if source.weight_files():
                if commit != cache.commit_of(address.revision):
                    reporter.warn(f"Using commit {commit[:7]} of {address.repo}, which is cached.")
                return source
    for commit in commits:
        names = cache.cached_names(commit)
        if file_selection.has_models(names) or (names and not address.tag):
            return open_snapshot(commit)
    raise hub_error
