"""Works out what the user means by MODEL."""

import re
from pathlib import Path

from huggingface_hub import constants

from outsize.checkpoint.gguf import file_selection
from outsize.checkpoint.gguf.source import GgufSource, HubGgufSource
from outsize.checkpoint.hub import HubSource
from outsize.checkpoint.metaseq.source import MetaseqSource, holds_metaseq
from outsize.checkpoint.source import FORMATS, CheckpointSource, refuse_other_formats
from outsize.errors import InputError
from outsize.utils.reporter import Reporter

_HUB_ID = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w([\w.-]{0,94}\w)?", re.ASCII)
_FILE_ON_THE_HUB = re.compile(
    r"([^/:]+/[^/:]+)/(?:(?:blob|resolve)/main/)?(.+\.gguf)(?:\?download=true)?", re.IGNORECASE
)
_STANDS_FOR_ITS_FOLDER = re.compile(
    r"^(config|tokenizer|(gpt2-)?vocab|gpt2-unified)\.json$|\.index\.json$|-\d+-of-\d+\.(safetensors|bin)$"
)


def open_source(
    model: str | Path, download_dir: str | Path | None, reporter: Reporter
) -> CheckpointSource:
    """A folder, a file in one, or a hub id. After a folder or a hub id, `:Q4_K_M` chooses among its GGUFs."""
    name, path = str(model), Path(model).expanduser()
    if not name.strip():
        raise InputError("The model's name is empty. Give a hub id or a folder.")
    if path.is_dir():
        folder = CheckpointSource(name, path.absolute())
        if not file_selection.has_other_weights(folder.names()) and file_selection.has_models(
            names := file_selection.local_names(path)
        ):
            return GgufSource(name, folder.path, file_selection.choose_files(name, names, None))
        return (
            MetaseqSource(name, folder.path, reporter) if holds_metaseq(folder.names()) else folder
        )
    if path.suffix == ".pt" and path.parent.is_dir():
        return MetaseqSource(name, path.absolute().parent, reporter, only=path.name)
    if path.exists():
        if file_selection.is_gguf(path.name):
            folder = CheckpointSource(name, path.absolute().parent)
            return GgufSource(
                name,
                folder.path,
                file_selection.parts_of(str(folder.path), path.name, folder.names()),
            )
        if _STANDS_FOR_ITS_FOLDER.search(path.name):
            return CheckpointSource(name, path.absolute().parent)
        if path.suffix in (".safetensors", ".bin"):
            return CheckpointSource(name, path.absolute().parent, only=path.name)
        refuse_other_formats(name, [path.name])
        raise InputError(f"{name} is not a checkpoint. outsize reads {FORMATS}.")
    place, _, tag = name.rpartition(":")
    if place and tag and (path := Path(place).expanduser()).is_dir():
        return GgufSource(
            name,
            path.absolute(),
            file_selection.choose_files(place, file_selection.local_names(path), tag),
        )
    repo, tag = _repo_and_tag(name)
    if isinstance(model, Path) or not _HUB_ID.fullmatch(repo):
        raise InputError(
            f"{name} does not exist, and is not a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    hub = HubSource(
        repo, Path(download_dir or constants.HF_HUB_CACHE).expanduser().absolute(), reporter
    )
    if tag or (
        not file_selection.has_other_weights(hub.names()) and file_selection.has_models(hub.names())
    ):
        return HubGgufSource(
            f"{repo}:{tag}" if tag else repo,
            hub,
            file_selection.choose_files(repo, hub.names(), tag),
        )
    hub.fetch_text_files()
    return hub


def _repo_and_tag(name: str) -> tuple[str, str]:
    address = re.sub(r"^(https://)?(huggingface\.co|hf\.co)/", "", name).rstrip("/")
    if address != name and (file := _FILE_ON_THE_HUB.fullmatch(address)):
        return file[1], file[2]
    repo, _, tag = address.partition(":")
    return ("", "") if file_selection.is_gguf(repo) and "/" not in repo else (repo, tag)
