"""Works out what the user means by MODEL."""

import re
from pathlib import Path

from huggingface_hub import constants

from outsize.checkpoint.folder import FORMATS, Folder, refuse_other_formats
from outsize.checkpoint.hub import HubFolder
from outsize.checkpoint.metaseq.folder import MetaseqFolder, holds_metaseq
from outsize.errors import InputError
from outsize.reporter import Reporter

_HUB_ID = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w([\w.-]{0,94}\w)?", re.ASCII)
_STANDS_FOR_ITS_FOLDER = re.compile(
    r"^(config|tokenizer|(gpt2-)?vocab|gpt2-unified)\.json$|\.index\.json$|-\d+-of-\d+\.(safetensors|bin)$"
)


def open_source(model: str | Path, download_dir: str | Path | None, reporter: Reporter) -> Folder:
    """A folder, a file in one, or a hub id."""
    name, path = str(model), Path(model).expanduser()
    if not name.strip():
        raise InputError("The model's name is empty. Give a hub id or a folder.")
    if path.is_dir():
        folder = Folder(name, path.absolute())
        return MetaseqFolder(name, folder.path, reporter) if holds_metaseq(folder.names()) else folder
    if path.suffix == ".pt" and path.parent.is_dir():
        return MetaseqFolder(name, path.absolute().parent, reporter, only=path.name)
    if path.exists():
        if _STANDS_FOR_ITS_FOLDER.search(path.name):
            return Folder(name, path.absolute().parent)
        if path.suffix in (".safetensors", ".bin"):
            return Folder(name, path.absolute().parent, only=path.name)
        refuse_other_formats(name, [path.name])
        raise InputError(f"{name} is not a checkpoint. outsize reads {FORMATS}.")
    repo = re.sub(r"^https://(huggingface\.co|hf\.co)/", "", name).rstrip("/")
    if isinstance(model, Path) or not _HUB_ID.fullmatch(repo):
        raise InputError(f"{name} does not exist, and is not a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    return HubFolder(repo, Path(download_dir or constants.HF_HUB_CACHE).expanduser().absolute(), reporter)
