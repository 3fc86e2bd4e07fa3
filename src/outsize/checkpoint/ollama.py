"""Finds models in Ollama's store, which are GGUFs under other names, and reads their settings.

The store has a manifest for each model, at `manifests/HOST/NAMESPACE/NAME/TAG`. It lists the
model's layers, and each of those is a file in `blobs/`. Nothing here writes to the store.
"""

import difflib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from outsize.checkpoint.source import read_json
from outsize.errors import InputError

PREFIX = "ollama:"
"""What starts the name of a model in the store."""

_DEFAULT_PARTS = ("registry.ollama.ai", "library")
"""The host and the namespace that a name may leave out."""
_DEFAULT_TAG = "latest"
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
"""Where Ollama's installer for Linux has its service keep models."""
_MEDIA_TYPE_PREFIX = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-](?P<hex>[0-9a-fA-F]{64})")


class OllamaLayer(NamedTuple):
    """One file of a model."""

    kind: str
    """Such as "model", "params" or "system"."""
    path: Path


@dataclass(frozen=True)
class OllamaModel:
    """A model in the store."""

    name: str
    """As outsize takes it: `ollama:NAME:TAG`."""
    manifest_path: Path
    layers: tuple[OllamaLayer, ...]

    @property
    def size_bytes(self) -> int:
        """The size of its files. Other models may share some of them."""
        return sum(layer.path.stat().st_size for layer in self.layers if layer.path.is_file())

    def paths_of(self, kind: str) -> list[Path]:
        """Return the files of all its layers of one kind."""
        return [layer.path for layer in self.layers if layer.kind == kind]


def store_folder() -> Path:
    """Return the folder in which Ollama keeps its models. It need not exist."""
    if stated := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return Path(stated).expanduser().absolute()
    own_store = Path.home() / ".ollama" / "models"
    if not _manifests(own_store) and _manifests(_SERVICE_STORE):
        return _SERVICE_STORE
    return own_store


def list_models() -> list[OllamaModel]:
    """Return the store's models in order of name, without any whose manifest is damaged."""
    store = store_folder()
    models = []
    for name, path in _manifests(store).items():
        try:
            models.append(_read_manifest(name, path, store))
        except InputError:  # Naming this model gives the reason.
            continue
    return models


def find_model(name: str) -> OllamaModel:
    """Return the model that `ollama:NAME` or `ollama:NAME:TAG` names, in any case."""
    store = store_folder()
    manifests = _manifests(store)
    if not manifests:
        raise InputError(
            f"Ollama has no models in {store}. Run `ollama pull {name.removeprefix(PREFIX)}`, "
            "or set OLLAMA_MODELS to the folder that has them."
        )
    *folders, last = name.removeprefix(PREFIX).strip().lower().split("/")
    model, _, tag = last.partition(":")
    wanted = _short_name([*folders, model, tag or _DEFAULT_TAG])
    for known, path in manifests.items():
        if known.lower() == wanted:
            return _read_manifest(known, path, store)
    nearest = difflib.get_close_matches(wanted, manifests, n=5, cutoff=0)
    raise InputError(
        f"{store} has no {wanted}. It has {', '.join(nearest)}. "
        f"Choose one, or run `ollama pull {wanted.removeprefix(PREFIX)}`."
    )


def _manifests(store: Path) -> dict[str, Path]:
    """Return each model's manifest, by the model's name."""
    folder = store / "manifests"
    try:
        paths = [path for path in folder.glob("*/*/*/[!.]*") if path.is_file()]
    except OSError:
        return {}
    return dict(sorted((_short_name(list(path.relative_to(folder).parts)), path) for path in paths))


def _short_name(parts: list[str]) -> str:
    """Join a host, namespace, name and tag as `ollama list` does. The first two are optional."""
    *folders, model, tag = parts
    host, namespace = _DEFAULT_PARTS
    if len(folders) == 2 and folders[0] == host:
        folders = folders[1:]
    if folders == [namespace]:
        folders = []
    return f"{PREFIX}{'/'.join([*folders, model])}:{tag}"


def _read_manifest(name: str, path: Path, store: Path) -> OllamaModel:
    damaged = InputError(f"{path} is not a manifest of Ollama's. Pull the model again.")
    entries = read_json(path).get("layers") or []  # A model that runs in the cloud has none.
    if not isinstance(entries, list):
        raise damaged
    layers = []
    for entry in entries:
        digest = _DIGEST.fullmatch(str(entry.get("digest"))) if isinstance(entry, dict) else None
        if digest is None:
            raise damaged
        media_type = str(entry.get("mediaType")).partition(";")[0]
        blob = store / "blobs" / f"sha256-{digest['hex']}"
        layers.append(OllamaLayer(media_type.removeprefix(_MEDIA_TYPE_PREFIX), blob))
    return OllamaModel(name, path, tuple(layers))
