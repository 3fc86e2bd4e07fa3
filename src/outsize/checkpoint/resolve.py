"""Works out which checkpoint the user means by a path or a hub id."""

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

_HUB_ID = re.compile(
    r"(?!.*(--|\.\.))"  # The hub forbids these anywhere.
    r"(\w[\w.-]{0,95}/)?"  # The owner.
    r"\w([\w.-]{0,94}\w)?",  # The repository.
    re.ASCII,
)
_HUB_URL_PREFIX = re.compile(r"^(https://)?(huggingface\.co|hf\.co)/")
_GGUF_URL_PATH = re.compile(
    r"(?P<repo>[^/:]+/[^/:]+)/(?:(?:blob|resolve)/main/)?(?P<file>.+\.gguf)(?:\?download=true)?",
    re.IGNORECASE,
)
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

    It is a folder, a file in one, or a hub id. After a folder or a hub id, a tag such as `:Q4_K_M`
    chooses among its GGUFs.
    """
    name = str(model)
    path = Path(model).expanduser()
    if not name.strip():
        raise InputError("The model's name is empty. Give a hub id or a folder.")
    if path.is_dir():
        return _open_folder(name, path, reporter)
    if path.suffix == ".pt" and path.parent.is_dir():
        # It need not exist: `reshard.pt` stands for `reshard-model_part-0.pt` and the rest.
        return MetaseqSource(name, path.absolute().parent, reporter, only=path.name)
    if path.exists():
        return _open_file(name, path.absolute())
    tagged_folder = _open_tagged_folder(name)
    if tagged_folder:
        return tagged_folder

    repo, tag = _parse_hub_address(name)
    if isinstance(model, Path) or not _is_hub_id(repo):
        raise InputError(
            f"{name} does not exist, and is not a hub id such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    cache = Path(download_dir or constants.HF_HUB_CACHE).expanduser().absolute()
    return _open_repository(repo, tag, cache, reporter)


def _open_folder(name: str, path: Path, reporter: Reporter) -> CheckpointSource:
    source = CheckpointSource(name, path.absolute())
    if not file_selection.has_other_weights(source.names()):
        nested_names = file_selection.list_folder(path)
        if file_selection.has_models(nested_names):
            files = file_selection.choose_files(name, nested_names, tag=None)
            return GgufSource(name, source.path, files)
    if holds_metaseq(source.names()):
        return MetaseqSource(name, source.path, reporter)
    return source


def _open_file(name: str, path: Path) -> CheckpointSource:
    folder = path.parent
    if file_selection.is_gguf(path.name):
        siblings = CheckpointSource(name, folder).names()
        files = file_selection.all_parts(str(folder), path.name, siblings)
        return GgufSource(name, folder, files)
    if _STANDS_FOR_ITS_FOLDER.search(path.name):
        return CheckpointSource(name, folder)
    if path.suffix in (".safetensors", ".bin"):
        return CheckpointSource(name, folder, only=path.name)
    refuse_other_formats(name, [path.name])
    raise InputError(f"{name} is not a checkpoint. outsize reads {FORMATS}.")


def _open_tagged_folder(name: str) -> GgufSource | None:
    """Open the GGUF that `FOLDER:TAG` chooses, or return None if `name` is not of that form."""
    folder_name, _, tag = name.rpartition(":")
    if not folder_name or not tag:
        return None
    folder = Path(folder_name).expanduser()
    if not folder.is_dir():
        return None
    files = file_selection.choose_files(folder_name, file_selection.list_folder(folder), tag)
    return GgufSource(name, folder.absolute(), files)


def _open_repository(repo: str, tag: str, cache: Path, reporter: Reporter) -> CheckpointSource:
    hub = HubSource(repo, cache, reporter)
    names = hub.names()
    has_only_ggufs = not file_selection.has_other_weights(names) and file_selection.has_models(
        names
    )
    if tag or has_only_ggufs:
        name = f"{repo}:{tag}" if tag else repo
        return HubGgufSource(name, hub, file_selection.choose_files(repo, names, tag))
    hub.fetch_text_files()
    return hub


def _parse_hub_address(name: str) -> tuple[str, str]:
    """Split a hub id or a URL into a repository and a tag, which is empty if there is none.

    The tag of a URL that names a GGUF is that file's name.
    """
    address = _HUB_URL_PREFIX.sub("", name).rstrip("/")
    gguf_url = _GGUF_URL_PATH.fullmatch(address)
    if gguf_url and address != name:
        return gguf_url["repo"], gguf_url["file"]
    repo, _, tag = address.partition(":")
    return repo, tag


def _is_hub_id(repo: str) -> bool:
    is_local_gguf = file_selection.is_gguf(repo) and "/" not in repo
    return not is_local_gguf and _HUB_ID.fullmatch(repo) is not None
