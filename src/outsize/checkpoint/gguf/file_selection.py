"""Picks one model's files out of the GGUFs in a folder or a repository.

Those often hold a model in many quantizations, of which the large ones are split into parts.
"""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from outsize.checkpoint.gguf.metadata import MAGIC
from outsize.errors import InputError

_PART_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"^\.|mmproj|(^|\.)imatrix[^-]*$", re.IGNORECASE)
"""Hidden files, vision projectors and importance matrices."""
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(UD-)?([IT]?Q\d\w*|BF16|FP?16|FP?32|MXFP4\w*)", re.IGNORECASE
)
_OTHER_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")
_MAX_LISTED_MODELS = 40


def is_gguf(name: str) -> bool:
    """Return whether a file's name is that of a GGUF."""
    return name.lower().endswith(".gguf")


def starts_as_gguf(path: Path) -> bool:
    """Return whether `path` is a file whose first bytes are a GGUF's, whatever its name."""
    try:
        if not path.is_file():  # Reading a pipe could wait for ever.
            return False
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except (OSError, ValueError):
        return False


def find_by_content(location: str, folder: Path, names: Collection[str]) -> Path | None:
    """Return a folder's one GGUF that is not named as such, or None. Raise if it has several."""
    candidates = [name for name in names if not is_gguf(name) and not _NOT_A_MODEL.search(name)]
    found = sorted(name for name in candidates if starts_as_gguf(folder / name))
    if len(found) > 1:
        raise InputError(
            f"{location} has {len(found)} GGUF files. Name one, as in {folder / found[0]}."
        )
    return folder / found[0] if found else None


def list_folder(folder: Path) -> list[str]:
    """Return the files in a folder and in those just below it, as a repository would list them."""
    names: list[str] = []
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        relative_parent = Path(parent).relative_to(folder)
        # os.walk descends only into those that are left in this list.
        if relative_parent.parts:
            subfolders.clear()
        else:
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        names.extend((relative_parent / name).as_posix() for name in files)
    return names


def has_models(names: Collection[str]) -> bool:
    """Return whether any of these files is a GGUF model."""
    return bool(_first_parts(names))


def model_tags(names: Collection[str]) -> list[str]:
    """Return the tag that chooses each of the GGUF models among these files."""
    models = _first_parts(names)
    return [_shortest_tag(name, models) for name in models]


def has_other_weights(names: Collection[str]) -> bool:
    """Return whether there are weights in another format, which are preferred to GGUFs.

    A config.json does not count, since many repositories of GGUFs have one.
    """
    return any(name.endswith(_OTHER_WEIGHT_SUFFIXES) and "/" not in name for name in names)


def choose_files(location: str, names: Collection[str], tag: str | None) -> list[str]:
    """Return the parts of the one model that `tag` picks, or raise `InputError` with the choices.

    `tag` is the name of a quantization or of a file. It is not needed if there is only one model.
    `location` is the folder or repository that holds `names`.
    """
    models = _first_parts(names)
    if not models:
        raise InputError(f"{location} has no GGUF files, so there is no {tag} to choose.")
    matches = _matching_models(models, tag) if tag else models
    if len(matches) == 1:
        return all_parts(location, matches[0], names)

    choices = matches or models
    tags = [_shortest_tag(name, models) for name in choices[:_MAX_LISTED_MODELS]]
    listing = ", ".join(tags)
    if len(choices) > _MAX_LISTED_MODELS:
        listing += " and more"
    problem = f"has {len(matches)} GGUF models" if matches else f"has no {tag}. It has"
    raise InputError(f"{location} {problem}: {listing}. Choose one, as in {location}:{tags[0]}.")


def all_parts(location: str, name: str, names: Collection[str]) -> list[str]:
    """Return every file of the model that `name` is a part of. All must be among `names`."""
    match = _PART_NAME.fullmatch(name)
    num_parts = int(match["count"]) if match else 0
    if num_parts == 0:
        return [name]
    parts = [_part_name(name, number) for number in range(1, num_parts + 1)]
    present = set(names)
    missing = [part for part in parts if part not in present]
    if missing:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise InputError(
            f"{location} lacks {missing[0]}{others}, of its {num_parts} parts. "
            "Put them all in one folder."
        )
    return parts


def _part_name(name: str, number: int) -> str:
    """Return the name of another part of the same model, or `name` if the model is not split."""
    return _PART_NAME.sub(rf"\g<stem>-{number:05}-of-\g<count>\g<suffix>", name)


def _first_parts(names: Collection[str]) -> list[str]:
    """Return the name of each model's first or only file, in order."""
    first_parts = set()
    for name in filter(is_gguf, names):
        path = PurePosixPath(name)
        leaves_folder = path.is_absolute() or ".." in path.parts
        if not leaves_folder and not _NOT_A_MODEL.search(path.name):
            first_parts.add(_part_name(str(path), 1))
    return sorted(first_parts)


def _matching_models(models: list[str], tag: str) -> list[str]:
    """Return the models that have `tag` as a whole word: Q4_K is not Q4_K_M, nor F16 BF16.

    If it is the whole name or quantization of some, only those are returned.
    """
    tag = _part_name(tag, 1)
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9_])", re.IGNORECASE)
    matches = [name for name in models if word.search(name)]
    exact = [name for name in matches if tag.lower() in (name.lower(), _quantization(name).lower())]
    return exact or matches


def _quantization(name: str) -> str:
    """Return the last quantization in a file's name, or the whole name if it has none."""
    found = [match[0] for match in _QUANTIZATION.finditer(name)]
    return found[-1] if found else name


def _shortest_tag(name: str, models: list[str]) -> str:
    """Return a model's quantization if that is enough to choose it, or else its file's name."""
    quantization = _quantization(name)
    return quantization if _matching_models(models, quantization) == [name] else name
