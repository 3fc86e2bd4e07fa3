"""Picks one model's files out of the GGUFs in a folder or a repository."""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from outsize.errors import InputError

_SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"^\.|mmproj|(^|\.)imatrix[^-]*$", re.IGNORECASE)
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(UD-)?([IT]?Q\d\w*|BF16|FP?16|FP?32|MXFP4\w*)", re.IGNORECASE
)
_OTHER_WEIGHTS = ".safetensors", ".bin", ".pt"
_MAX_LISTED = 40


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def local_names(folder: Path) -> list[str]:
    """What is in a folder and in those just below it, as a repository would list it."""
    names: list[str] = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        below = Path(parent).relative_to(folder)
        folders[:] = [] if below.parts else [name for name in folders if not name.startswith(".")]
        names += [(below / name).as_posix() for name in files]
    return names


def _first_files(names: Collection[str]) -> list[str]:
    """One for each model."""
    paths = [PurePosixPath(name) for name in names if is_gguf(name)]
    inside = [path for path in paths if not path.is_absolute() and ".." not in path.parts]
    return sorted({_part(str(path), 1) for path in inside if not _NOT_A_MODEL.search(path.name)})


def has_models(names: Collection[str]) -> bool:
    return bool(_first_files(names))


def has_other_weights(names: Collection[str]) -> bool:
    """Those come first. A config.json does not count, since many repositories of GGUFs have one."""
    return any(name.endswith(_OTHER_WEIGHTS) and "/" not in name for name in names)


def _part(name: str, number: int) -> str:
    return _SPLIT.sub(rf"\g<stem>-{number:05}-of-\g<count>\g<suffix>", name)


def parts_of(model: str, name: str, names: Collection[str]) -> list[str]:
    """Every file of the set that this one is in."""
    split, present = _SPLIT.fullmatch(name), set(names)
    parts = [_part(name, number + 1) for number in range(int(split["count"]))] if split else []
    if missing := [part for part in parts if part not in present]:
        others = f" and {len(missing) - 1} more" * (len(missing) > 1)
        raise InputError(
            f"{model} lacks {missing[0]}{others}, of its {len(parts)} parts. Put them all in one folder."
        )
    return parts or [name]


def _matching(firsts: list[str], tag: str) -> list[str]:
    """Q4_K is not Q4_K_M, and F16 is not BF16."""
    word = re.compile(rf"(?<![a-z0-9]){re.escape(_part(tag, 1))}(?![a-z0-9_])", re.IGNORECASE)
    found = [name for name in firsts if word.search(name)]
    exact = [
        name for name in found if _part(tag, 1).lower() in (name.lower(), _label(name).lower())
    ]
    return exact or found


def _label(name: str) -> str:
    found = [match[0] for match in _QUANTIZATION.finditer(name)]
    return found[-1] if found else name


def choose_files(place: str, names: Collection[str], tag: str | None) -> list[str]:
    """`tag` is a quantization's name, or a file's."""
    if not (firsts := _first_files(names)):
        raise InputError(f"{place} has no GGUF files, so there is no {tag} to choose.")
    found = _matching(firsts, tag) if tag else firsts
    if len(found) == 1:
        return parts_of(place, found[0], names)
    labels = [
        _label(name) if _matching(firsts, _label(name)) == [name] else name
        for name in (found or firsts)[:200]
    ]
    listed = ", ".join(labels[:_MAX_LISTED]) + " and more" * (len(labels) > _MAX_LISTED)
    problem = f"has {len(found)} GGUF models" if found else f"has no {tag}. It has"
    raise InputError(f"{place} {problem}: {listed}. Choose one, as in {place}:{labels[0]}.")
